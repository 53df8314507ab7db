"""Centred and weighted genes as a linear operator, so that sparse rows stay sparse."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from adae._data.groups import indicator
from adae._data.rows import Block, dense, filled, gene_means, stored_values, with_values
from adae._numerics.effects import Regression
from adae._numerics.linear import product


def gene_weights(variance: np.ndarray, floor: float | None) -> np.ndarray:
    """One over each gene's spread, where `floor` times the mean variance keeps quiet genes quiet.

    With no `floor`, every gene that varies weighs the same.
    """
    if not variance.any():
        raise ValueError(f"None of the {len(variance)} genes varies between the rows. Choose another input.")
    spread = np.ones_like(variance) if floor is None else np.sqrt(variance + floor * variance.mean())
    return np.divide(1, spread, out=np.zeros_like(spread), where=variance > 0).astype(np.float32)


class Deviations(LinearOperator):
    """`(values - design @ offsets) * weight`. The design's last column is all ones, for the genes' `mean`."""

    def __init__(
        self,
        values: Block,
        design: sparse.csr_array,
        offsets: np.ndarray,
        weight: np.ndarray,
        mean: np.ndarray,
    ) -> None:
        super().__init__(np.float32, values.shape)
        self.values, self.design, self.offsets, self.weight, self.mean = values, design, offsets, weight, mean

    @classmethod
    def standardised(cls, values: Block, floor: float | None = 1.0) -> Deviations:
        """Each gene less its mean, which also stands in for NaN, and weighted as in `gene_weights`."""
        plain = cls.around(values, mean := gene_means(values), np.ones_like(mean))
        squares = gene_means(with_values(plain.values, np.square(stored_values(plain.values))))
        plain.weight = gene_weights((squares - plain.offsets[0] ** 2).clip(0), floor)
        return plain

    @classmethod
    def around(cls, values: Block, mean: np.ndarray, weight: np.ndarray) -> Deviations:
        values, offset = filled(values, mean), mean
        if not sparse.issparse(values):
            # Dense rows may lie far from zero, where subtracting the mean last would lose precision.
            values, offset = values - mean, np.zeros_like(mean)
        ones = sparse.csr_array(np.ones((values.shape[0], 1), np.float32))
        return cls(values, ones, offset[None], weight, mean)

    def within(self, regression: Regression, share: float = 1.0) -> Deviations:
        """With that `share` of the levels' effects removed too."""
        offsets = np.r_[share * regression.effects(self.values, self.offsets[-1]), self.offsets]
        design = sparse.hstack([regression.design, self.design], format="csr")
        return Deviations(self.values, design, offsets, self.weight, self.mean)

    def take(self, rows: np.ndarray) -> Deviations:
        if len(rows) == self.shape[0]:
            return self
        return Deviations(self.values[rows], self.design[rows], self.offsets, self.weight, self.mean)

    def summed(self, clusters: np.ndarray, weights: np.ndarray) -> Deviations:
        """With a column for each cluster of genes."""
        summing = sparse.csr_array(indicator(clusters).multiply((self.weight * weights)[:, None]))
        ones = np.ones(summing.shape[1], np.float32)
        return Deviations(
            self.values @ summing, self.design, self.offsets @ summing, ones, self.mean @ summing
        )

    def squared_lengths(self) -> np.ndarray:
        """Of rows that have had no level's effect removed."""
        (offset,), weight = self.offsets, self.weight**2
        squares = with_values(self.values, np.square(stored_values(self.values)))
        return squares @ weight - 2 * (self.values @ (offset * weight)) + offset**2 @ weight

    def means(self, codes: np.ndarray, n_codes: int | None = None) -> np.ndarray:
        """A row for each code from 0 up. Rows at -1 are left out."""
        members = indicator(codes, n_codes)
        if sparse.issparse(self.values):
            # Adding up repeated places takes a third of the time of a product of sparse matrices.
            places = np.repeat(codes.astype(np.int32) + 1, np.diff(self.values.indptr)), self.values.indices
            shape = members.shape[1] + 1, self.shape[1]
            sums = sparse.coo_array((self.values.data, places), shape=shape).toarray()[1:]
        else:
            sums = members.T @ self.values
        sums -= dense(members.T @ self.design) @ self.offsets
        return sums * self.weight / np.maximum(members.sum(axis=0), 1)[:, None]

    def _matmat(self, matrix: np.ndarray) -> np.ndarray:
        matrix = matrix * self.weight[:, None]
        return product(self.design, -self.offsets @ matrix, add_to=product(self.values, matrix))

    def _rmatmat(self, matrix: np.ndarray) -> np.ndarray:
        sums = product(self._by_gene, matrix, height=256) - self.offsets.T @ (self.design.T @ matrix)
        return sums * self.weight[:, None]

    def _rmatvec(self, vector: np.ndarray) -> np.ndarray:
        # SciPy 1.14 does not derive this from `_rmatmat`.
        return self._rmatmat(vector.reshape(-1, 1))

    def _transpose(self) -> LinearOperator:
        return self.H

    @cached_property
    def _by_gene(self) -> Block:
        return self.values.T.tocsr() if sparse.issparse(self.values) else self.values.T
