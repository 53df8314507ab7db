"""What the confounders do to each gene: a shift and a spread of log values, or a factor on sparse amounts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from adae._data.design import Design
from adae._data.groups import indicator, renumber
from adae._data.rows import BLOCK_VALUES, Block, dense, filled, gene_means, stored_values, with_values
from adae._expression.shrinkage import shrinkage
from adae._numerics.effects import Covariates
from adae._numerics.moments import level_moments

SPREAD_FLOOR = 0.05
N_SCALING_ROUNDS = 8
#: A level's factor in one state is drawn to its overall one as if by this many more counts.
PRIOR_COUNTS = 10.0
MAX_LOCAL_FACTORS = 30_000_000
#: A fit that would weigh less than this in an average is not made.
MIN_WEIGHT = 0.01


class Observed(NamedTuple):
    """A sample of all genes. Levels are brought to their average over the `is_target` rows."""

    values: Block
    design: Design
    matrix: sparse.csr_array
    is_target: np.ndarray

    def relative(self, effects: np.ndarray) -> np.ndarray:
        """Each confounder's effects less their average over the target rows."""
        bounds = np.cumsum([variable.width for variable in self.design.variables])[:-1]
        weights = np.split(self.matrix[self.is_target].sum(axis=0), bounds)
        parts = zip(np.split(effects, bounds), weights, strict=True)
        return np.concatenate([part - weight / max(weight.sum(), 1) @ part for part, weight in parts])

    def bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        """A few genes at a time, so that the sample is never dense whole."""
        values = self.values.tocsc() if sparse.issparse(self.values) else self.values
        for start in range(0, values.shape[1], width := max(1, BLOCK_VALUES // values.shape[0])):
            yield slice(start, start + width), np.ascontiguousarray(dense(values[:, start : start + width]))


@dataclass(frozen=True)
class Shifts:
    """By design column and gene. `log_spread` acts around the `mean`."""

    mean: np.ndarray
    location: np.ndarray
    log_spread: np.ndarray

    @classmethod
    def estimate(cls, observed: Observed, protected: Covariates | None, *, has_spread: bool) -> Shifts:
        matrix, sizes, n_genes = observed.matrix, observed.matrix.sum(axis=0), observed.values.shape[1]
        mean, variance, kurtosis = np.zeros((3, n_genes), np.float32)
        location, spread = np.zeros((2, len(sizes), n_genes), np.float32)
        for genes, values in observed.bands():
            mean[genes] = gene_means(values)
            values = values - mean[genes]
            location[:, genes], spread[:, genes], variance[genes] = level_moments(values, matrix, protected)
            squares = np.square(values - matrix @ location[:, genes])
            squares /= (1 + matrix @ spread[:, genes]).clip(0.1)
            kurtosis[genes] = gene_means(np.square(squares / (gene_means(squares) + 1e-12) - 1))
        location *= shrinkage(location * np.sqrt(sizes[:, None] / (variance + 1e-12)), sizes)
        spread *= shrinkage(spread * np.sqrt(sizes[:, None] / kurtosis.clip(2)), sizes) * has_spread
        relative = observed.relative(location)
        mean += (matrix[observed.is_target] @ (location - relative)).mean(axis=0)
        return cls(mean, relative, observed.relative(np.log(np.sqrt((1 + spread).clip(0)) + SPREAD_FLOOR)))

    def remove(self, values: Block, matrix: sparse.csr_array, share: float) -> np.ndarray:
        values = dense(values)
        residuals = values - self.mean - matrix @ self.location
        corrected = self.mean + residuals * np.exp(-(matrix @ self.log_spread))
        return values + share * (corrected - values)


@dataclass(frozen=True)
class Factors:
    """Log factors by design column and gene, and `local` ones by design column, state and gene.

    A factor leaves an undetected gene undetected. Each is what a level holds over what its states would.
    """

    overall: np.ndarray
    local: np.ndarray | None

    @classmethod
    def estimate(
        cls, observed: Observed, states: np.ndarray, protected: Sequence[tuple[float, np.ndarray]]
    ) -> Factors:
        """`protected` holds each column's codes, after the share of its effect that is to stay.

        A fit within a column's values keeps all of its effect, and one across them none. So the fits that
        protect more and more columns, the best supported first, are averaged to keep those shares.
        """
        protected = sorted(protected, key=lambda pair: -pair[0])
        weights = -np.diff([1, *(share for share, _ in protected), 0]).astype(np.float32)
        weights[weights < MIN_WEIGHT] = 0
        overall: Any = 0
        local: Any = 0
        for n_protected in np.flatnonzero(weights):
            strata = renumber(states, *(codes for _, codes in protected[:n_protected]))
            fit, weight = cls._within(observed, states, strata), weights[n_protected] / weights.sum()
            overall += weight * fit.overall
            local = None if fit.local is None else local + weight * fit.local
        return cls(overall, local)

    @classmethod
    def _within(cls, observed: Observed, states: np.ndarray, strata: np.ndarray) -> Factors:
        """Iterative proportional fitting of sums of linear values. `strata` split the states further."""
        values, matrix = filled(observed.values), observed.matrix
        squares = gene_means(with_values(values, np.square(stored_values(values))))
        # A sum tells as much as this many counts would; that allows for normalised and overdispersed values.
        per_count = (squares + 1e-12) / (gene_means(values) + 1e-12)
        kinds = kinds_of_rows(matrix)
        kind_design = matrix[np.unique(kinds, return_index=True)[1]]
        table, n_terms = dense(indicator(kinds).T @ indicator(strata)), len(observed.design.variables)
        by_level, by_stratum = (dense(part.T @ values) / per_count for part in (matrix, indicator(strata)))
        overall = np.zeros_like(by_level)
        for _ in range(N_SCALING_ROUNDS * n_terms):
            factors = np.exp(kind_design @ overall)
            rates = by_stratum / (table.T @ factors)
            expected = kind_design.T @ (factors * (table @ rates))
            overall += np.log((by_level + 0.5) / (expected + 0.5 * np.exp(overall))) / n_terms
        sizes = matrix.sum(axis=0)
        overall *= shrinkage(overall * np.sqrt(expected / np.exp(overall).clip(max=1)), sizes)
        overall *= (sizes > 1.5)[:, None]
        local, n_states = None, int(states.max()) + 1
        if n_terms == 1 and 1 < n_states <= MAX_LOCAL_FACTORS / overall.size:
            crossed, factors = _crossed(matrix, states, n_states), np.exp(kind_design @ overall)
            rates = by_stratum / (table.T @ factors)
            expected = (crossed.T @ indicator(strata) @ rates).reshape(len(sizes), n_states, -1)
            expected *= np.exp(overall)[:, None]
            found = (dense(crossed.T @ values) / per_count).reshape(expected.shape)
            local = np.log((found + PRIOR_COUNTS) / (expected + PRIOR_COUNTS))
        return cls(observed.relative(overall), local)

    def remove(
        self, values: Block, matrix: sparse.csr_array, states: np.ndarray, share: float
    ) -> sparse.csr_array:
        values = sparse.csr_array(values)
        rows, genes = np.repeat(np.arange(values.shape[0]), np.diff(values.indptr)), values.indices
        columns, weights = (part.reshape(values.shape[0], -1) for part in (matrix.indices, matrix.data))
        effect = np.zeros(values.nnz, np.float32)
        for column, weight in zip(columns.T, weights.T, strict=True):
            local = 0 if self.local is None else self.local[column[rows], states[rows], genes]
            effect += weight[rows] * (self.overall[column[rows], genes] + local)
        return with_values(values, values.data * np.exp(-share * effect))


def kinds_of_rows(matrix: sparse.csr_array) -> np.ndarray:
    """A code for rows with the same levels, and continuous values that are near each other."""
    columns, weights = (part.reshape(matrix.shape[0], -1).T for part in (matrix.indices, matrix.data))
    return renumber(*columns, *np.rint(8 * weights).astype(int))


def _crossed(matrix: sparse.csr_array, states: np.ndarray, n_states: int) -> sparse.csr_array:
    columns = matrix.indices * n_states + np.repeat(states, np.diff(matrix.indptr))
    shape = len(states), matrix.shape[1] * n_states
    return sparse.csr_array((matrix.data, columns, matrix.indptr), shape)
