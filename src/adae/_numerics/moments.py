"""Each level's location and spread, gene by gene."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from adae._data.groups import group_medians
from adae._data.rows import gene_means
from adae._numerics.effects import Covariates, Regression
from adae._numerics.linear import squared_lengths

SPREAD_PRIOR_ROWS = 3.0
N_REFILLS = 8


class Moments(NamedTuple):
    """By design column and gene. `spread` is a level's variance relative to the pooled `variance`, less 1."""

    location: np.ndarray
    spread: np.ndarray
    variance: np.ndarray


def level_moments(
    deviations: np.ndarray,
    design: sparse.csr_array,
    protected: Covariates | None = None,
    *,
    weights: np.ndarray | None = None,
    variance: np.ndarray | None = None,
) -> Moments:
    """From centred values, which may hold NaN. Given a reference's `variance`, none is shrunk."""
    is_missing = np.isnan(deviations)
    regression = Regression(design, protected, weights, shrink_small=variance is None)
    location = regression.effects(np.nan_to_num(deviations))
    for _ in range(N_REFILLS * is_missing.any()):
        location = regression.effects(np.where(is_missing, design @ location, deviations))
    residuals = regression.unexplained(np.nan_to_num(deviations - design @ location))
    squares = np.square(residuals) * (1 if weights is None else weights[:, None])
    # The fewer a level's rows, the nearer they lie to their own mean.
    leverage = design @ (1 / np.maximum(design.sum(axis=0), 2))
    squares = np.where(is_missing, np.nan, squares / (1 - leverage.clip(max=0.5))[:, None])
    variance = gene_means(squares) if variance is None else variance
    excess = np.nan_to_num(squares / np.where(variance > 0, variance, np.nan) - 1)
    return Moments(location, Regression(design, prior_rows=SPREAD_PRIOR_ROWS).effects(excess), variance)


def typicality(residuals: np.ndarray, levels: np.ndarray, limit: float = 1.0) -> np.ndarray:
    """A weight of 1 up to `limit` times the level's median squared distance, falling with it beyond.

    Severe cases and failed arrays lie far out. They must neither set a level's spread nor be pulled in.
    """
    distances = squared_lengths(np.nan_to_num(residuals)) + 1e-12
    return np.minimum(limit * group_medians(distances, levels) / distances, 1).astype(np.float32)
