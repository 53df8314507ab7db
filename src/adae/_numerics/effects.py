"""Least-squares effects of the confounders' levels. Every linear correction is one of these."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from adae._data.rows import Block, dense, gene_means

# A level of n rows keeps n² / (n² + 4) of its effect: half at 2 rows, 96% at 10.
SMALL_LEVEL_PRIOR = 4.0


class Covariates(NamedTuple):
    """Protected columns as numbers, with the `share` of each one's effect that is to stay.

    The effect of one that `is_nested` in the levels is taken between them, and of the others within them.
    """

    values: np.ndarray
    share: np.ndarray
    is_nested: np.ndarray

    @classmethod
    def whole(cls, values: np.ndarray) -> Covariates:
        return cls(values, np.ones(values.shape[1], np.float32), np.zeros(values.shape[1], bool))

    def take(self, rows: np.ndarray) -> Covariates:
        return self._replace(values=self.values[rows])


class Regression:
    """A ridge regression on the columns of a sparse `design`, set up once for any number of values.

    What the `protected` covariates explain is not credited to the levels. `prior_rows` shrinks further, as
    if each level had that many more rows with no effect.
    """

    def __init__(
        self,
        design: sparse.csr_array,
        protected: Covariates | None = None,
        weights: np.ndarray | None = None,
        prior_rows: float = 0.0,
        *,
        shrink_small: bool = True,
    ) -> None:
        self.design, self._protected = design, None
        self._weights = (
            np.ones(design.shape[0], np.float32) if weights is None else weights.astype(np.float32)
        )
        sizes = design.sum(axis=0)
        # A lone row's effect would be the row itself, which the model must neither erase nor store.
        scaled = (
            design.data
            * (sizes > 1.5 * shrink_small)[design.indices]
            * np.repeat(self._weights, np.diff(design.indptr))
        )
        # With wider indices, SciPy would copy those of the values to match.
        pattern = design.indices.astype(np.int32), design.indptr.astype(np.int32)
        self._weighted = sparse.csr_array((scaled, *pattern), shape=design.shape).T.tocsr()
        ridge = sparse.diags_array(
            (SMALL_LEVEL_PRIOR if shrink_small else 1e-3) / np.maximum(sizes, 1) + prior_rows
        )
        self._solver = (
            splu((self._weighted @ design + ridge).astype(np.float64).tocsc()) if len(sizes) else None
        )
        if protected is not None:
            values = protected.values - np.average(protected.values, axis=0, weights=self._weights)
            overlap = self.effects(values)
            distinct = (values - design @ overlap * ~protected.is_nested) * self._weights[:, None]
            inverse = np.linalg.inv(distinct.T @ values + 1e-4 * np.eye(values.shape[1]))
            self._protected = (
                values,
                overlap,
                (protected.share[:, None] * inverse @ distinct.T).astype(np.float32),
            )

    def effects(self, values: Block, mean: np.ndarray | None = None) -> np.ndarray:
        """Design columns by value columns: what each level adds to `values`, which lie around `mean` or 0."""
        if self._solver is None:
            return np.zeros((0, values.shape[1]), np.float32)
        sums = np.asarray(dense(self._weighted @ values), np.float64)
        if mean is not None:
            sums -= np.outer(self._weighted.sum(axis=1), mean)
        effects = self._solver.solve(sums).astype(np.float32)
        if self._protected is not None:
            _, overlap, estimator = self._protected
            slopes = estimator @ values
            effects -= overlap @ (slopes if mean is None else slopes - np.outer(estimator.sum(axis=1), mean))
        return effects

    def residuals(self, values: np.ndarray) -> np.ndarray:
        """The values less their mean and the levels' effects."""
        values = values - gene_means(values)
        return values - self.design @ self.effects(values)

    def unexplained(self, residuals: np.ndarray) -> np.ndarray:
        """Residuals without the protected effects too."""
        if self._protected is None:
            return residuals
        return residuals - self._protected[0] @ (self._protected[2] @ residuals)


def widen(effects: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """Effects with a row of zeros for each new design column."""
    wide = np.zeros((len(is_new), *effects.shape[1:]), np.float32)
    wide[~is_new] = effects
    return wide
