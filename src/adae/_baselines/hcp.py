"""Hidden covariates with prior (Mostafavi et al. 2013).

With genes Y and covariates F centred and scaled to unit sum of squares, it minimises

    |Y - Z B|² + prior |Z - F U|² + |B|² + penalty |U|²

over the factors Z, their loadings B and the weights U. The paper's weight on |B|² is fixed at 1: rescaling
Z against B turns any other value into a change of the two that remain.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from adae._baselines.arrays import encode, nonzero
from adae._baselines.batches import MIN_BATCH_ROWS
from adae._common import DEFAULT_SEED, Seed, logger, require_count
from adae._data.columns import Column
from adae._data.rows import gene_means

EXTRA_FACTORS = 10
PRIOR_WEIGHT = 0.1
PENALTY = 0.01
MAX_ITERATIONS = 500
TOLERANCE = 1e-8
#: Rounds in which `HCP.apply` refills a row's missing values from its factors.
REFILLS = 20


@dataclass(frozen=True)
class _Scaler:
    mean: np.ndarray
    norm: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> _Scaler:
        mean = gene_means(values)
        return cls(mean, np.sqrt(len(values) * gene_means((values - mean) ** 2)))

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Unit sum of squares over the training rows. Missing values and constant columns become 0."""
        scaled = values - self.mean
        scaled *= (self.norm > 0) / nonzero(self.norm)
        return np.nan_to_num(scaled, copy=False)


@dataclass(frozen=True)
class HCP:
    """A fitted model, which corrects each row on its own."""

    genes: _Scaler
    covariates: _Scaler
    levels: list[tuple[str, ...] | None]
    #: B, whose rows are orthogonal.
    loadings: np.ndarray
    #: U.
    weights: np.ndarray
    prior: float

    def factors(self, values: np.ndarray, confounders: list[Column]) -> np.ndarray:
        """The best Z for these rows. A missing value or an unseen level counts as the training mean."""
        scaled, missing = self.genes.apply(values), np.isnan(values)
        expected = self.covariates.apply(_covariates(confounders, self.levels)) @ self.weights
        precision = (self.loadings**2).sum(axis=1) + self.prior
        factors = expected
        for _ in range(REFILLS if missing.any() else 1):
            _refill(scaled, missing, factors, self.loadings)
            factors = (scaled @ self.loadings.T + self.prior * expected) / precision
        return factors

    def apply(self, values: np.ndarray, confounders: list[Column]) -> np.ndarray:
        """`values` less Z B, on their own scale. `confounders` are in the order of the fit."""
        removed = self.factors(values, confounders) @ (self.loadings * self.genes.norm)
        result = np.subtract(values, removed, out=removed).astype(np.float32)
        np.copyto(result, self.genes.mean, where=np.isnan(values))
        return result


def fit_hcp(
    values: np.ndarray,
    confounders: list[Column],
    *,
    n_factors: int | None = None,
    prior_weight: float = PRIOR_WEIGHT,
    penalty: float = PENALTY,
    rng: Seed = DEFAULT_SEED,
) -> HCP:
    """Alternate exact steps for (Z, U) and for B. `prior` is `prior_weight` for each gene that varies."""
    if n_factors is not None:
        require_count("n_factors", n_factors, 1)
    for name, weight in {"prior_weight": prior_weight, "penalty": penalty}.items():
        if not 0 < weight < np.inf:
            raise ValueError(f"{name}={weight} must be a finite number above 0.")
    levels = [_usable_levels(column) for column in confounders]
    raw = _covariates(confounders, levels)
    genes, covariates = _Scaler.fit(values), _Scaler.fit(raw)
    scaled, missing = genes.apply(values), np.isnan(values)
    prior = _Prior(covariates.apply(raw), prior_weight * max(int(np.count_nonzero(genes.norm)), 1), penalty)
    n_factors = min(n_factors or raw.shape[1] + EXTRA_FACTORS, *values.shape)

    start = np.random.default_rng(rng).standard_normal((len(values), n_factors))
    factors, previous = prior.solve(start, np.ones(n_factors)), np.inf
    for _ in range(MAX_ITERATIONS):
        loadings = np.linalg.solve(factors.T @ factors + np.eye(n_factors), factors.T @ scaled)
        loadings = _rebalance(factors, loadings, prior)
        projected, sizes = scaled @ loadings.T, (loadings**2).sum(axis=1)
        factors = prior.solve(projected, sizes)
        objective = np.vdot(scaled, scaled) - np.vdot(factors, projected) + sizes.sum()
        if previous - objective <= TOLERANCE * objective:
            break
        previous = objective
        _refill(scaled, missing, factors, loadings)
    else:
        logger.warning("HCP stopped after %d iterations, while its objective still fell.", MAX_ITERATIONS)
    return HCP(genes, covariates, levels, loadings, prior.weights(factors), prior.weight)


class _Prior:
    """The terms in U at their minimum: trace(Z' M Z), where M is `weight` but for the span of F."""

    def __init__(self, covariates: np.ndarray, weight: float, penalty: float) -> None:
        self.weight = weight
        self._basis, singular, directions = np.linalg.svd(covariates, full_matrices=False)
        damped = singular**2 + penalty / weight
        self._eigenvalues = (penalty / damped)[:, None]
        self._to_weights = directions.T * (singular / damped)

    def gram(self, factors: np.ndarray) -> np.ndarray:
        """Z' M Z."""
        inside, outside = self._split(factors)
        return inside.T @ (self._eigenvalues * inside) + self.weight * outside.T @ outside

    def solve(self, targets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Z such that M Z + Z diag(sizes) = targets."""
        inside, outside = self._split(targets)
        return self._basis @ (inside / (self._eigenvalues + sizes)) + outside / (self.weight + sizes)

    def weights(self, factors: np.ndarray) -> np.ndarray:
        return self._to_weights @ (self._basis.T @ factors)

    def _split(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inside = self._basis.T @ columns
        return inside, columns - self._basis @ inside


def _rebalance(factors: np.ndarray, loadings: np.ndarray, prior: _Prior) -> np.ndarray:
    """The B of the cheapest way to write the product Z B. Plain alternation only creeps towards it."""
    basis, triangle = np.linalg.qr(loadings.T)
    costs, rotation = np.linalg.eigh(prior.gram(factors @ triangle.T))
    return (basis @ rotation * np.maximum(costs, 0) ** 0.25).T


def _refill(scaled: np.ndarray, missing: np.ndarray, factors: np.ndarray, loadings: np.ndarray) -> None:
    """Put the model's own prediction in the gaps, so that they carry no error."""
    if missing.any():
        np.copyto(scaled, factors @ loadings, where=missing)


def _usable_levels(column: Column) -> tuple[str, ...] | None:
    if column.levels is None:
        return None
    sizes = np.bincount(column.values[column.known], minlength=len(column.levels))
    return tuple(level for level, size in zip(column.levels, sizes, strict=True) if size >= MIN_BATCH_ROWS)


def _covariates(confounders: list[Column], levels: list[tuple[str, ...] | None]) -> np.ndarray:
    return np.hstack([encode(column, kept) for column, kept in zip(confounders, levels, strict=True)])
