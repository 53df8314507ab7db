"""How much of a protected column's apparent effect the data support."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse, stats
from scipy.linalg import orth

from adae._common import logger
from adae._data.columns import Column
from adae._data.design import Design
from adae._data.groups import group_means, indicator, renumber
from adae._data.rows import Block
from adae._data.separability import nesting
from adae._numerics.deviations import Deviations
from adae._numerics.effects import Covariates, Regression

N_NULL_CONTRASTS, MAX_CONTRASTS = 48, 32
CONFIDENCE = 0.975


def protected_covariates(
    values: Block,
    protected: Sequence[Column],
    confounders: Sequence[Column],
    design: sparse.csr_array,
    rng: np.random.Generator,
) -> tuple[list[Column], Covariates | None]:
    """The columns that have an effect, and their covariates.

    Where a label follows the batches, the noise in its estimated effect would be written into the
    difference between them (Nygaard et al. 2016). So only what exceeds that noise is kept.
    """
    if not (protected := [column for column in protected if column.varies]):
        return [], None
    scaled, supported, parts = Deviations.standardised(values), [], []
    for column in protected:
        numbers, units = Design.of([column]).matrix([column.values], design.shape[0]).toarray(), None
        known, regression = column.known, Regression(design[column.known])
        mean = numbers[known].mean(axis=0)
        # An unlabelled row takes the mix of labels in its batch.
        numbers[~known] = mean + design[~known] @ regression.effects(numbers[known] - mean)
        if (nest := nesting(column, confounders)) is not None:
            units = renumber(np.where(known, nest.values, -1), keep_missing=True)
        if share := _supported_share(scaled, numbers, known, regression, units, rng):
            supported.append(column)
            parts.append(
                (numbers, np.full(numbers.shape[1], share), np.full(numbers.shape[1], units is not None))
            )
        if share < 0.5:
            logger.warning(
                "The effect of %r %s the spread of the %s, so %.0f%% of it is protected.",
                column.name,
                "barely exceeds" if share else "does not exceed",
                "rows" if nest is None else f"levels of {nest.name!r}",
                100 * share,
            )
    return supported, Covariates(*map(np.hstack, zip(*parts, strict=True))) if parts else None


def _supported_share(
    scaled: Deviations,
    numbers: np.ndarray,
    known: np.ndarray,
    regression: Regression,
    units: np.ndarray | None,
    rng: np.random.Generator,
) -> float:
    """From an F test against random contrasts of the rows within levels, or else of the `units` of rows."""
    numbers = numbers[known] if units is None else group_means(numbers, units)
    numbers = numbers @ rng.standard_normal((numbers.shape[1], min(numbers.shape[1], MAX_CONTRASTS)))
    drawn = np.c_[numbers, rng.standard_normal((len(numbers), N_NULL_CONTRASTS))].astype(np.float32)
    drawn = regression.residuals(regression.residuals(drawn)) if units is None else drawn - drawn.mean(axis=0)
    own, null = np.split(drawn.astype(np.float64), [numbers.shape[1]], axis=1)
    own = orth(own, 1e-4)
    null = orth(null - own @ (own.T @ null), 1e-4)
    if not (n_own := own.shape[1]) or (n_null := null.shape[1]) < 2:
        return 0.0
    if units is None:
        to_rows = sparse.eye_array(len(known), format="csr")[:, known]
    else:
        to_rows = indicator(units) / indicator(units).sum(axis=0)
    effects = scaled.T @ (to_rows @ np.c_[own, null]).astype(np.float32)
    gram = effects[:, n_own:].T.astype(np.float64) @ effects[:, n_own:]
    noise = gram.trace() / n_null
    # Correlated genes count as fewer: the contrasts' effects are then further from orthogonal.
    n_dimensions = max(noise**2 / np.square(gram[np.triu_indices(n_null, 1)]).mean(), 1)
    critical = stats.f.ppf(CONFIDENCE, n_own * n_dimensions, n_null * n_dimensions)
    ratio = np.square(effects[:, :n_own]).sum() / n_own / noise
    return float(max(1 - (critical / ratio) ** 4, 0))
