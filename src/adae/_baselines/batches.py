"""Statistics of each gene within each batch, and the centring and standardising by them."""

from collections.abc import Sequence

import numpy as np

from adae._baselines.arrays import gene_blocks, nonzero
from adae._data.columns import Column
from adae._data.groups import indicator, renumber
from adae._data.rows import filled, gene_means

#: Centring fewer rows would put one at the origin, or make two mirror each other.
MIN_BATCH_ROWS = 3


class Batches:
    """Rows grouped by the levels of `columns`. Those that lack one form a last group without statistics."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.codes = renumber(*(column.values for column in columns), keep_missing=True)
        self.n_groups = self.codes.max() + 2
        self._members = indicator(self.codes, self.n_groups).T.astype(np.float64)

    def counts(self, values: np.ndarray) -> np.ndarray:
        """Batches by genes: the number of known values, or 0 where they are too few to use."""
        counts = self._members @ ~np.isnan(values)
        return np.where(counts >= MIN_BATCH_ROWS, counts, 0)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Batches by genes: the mean of the known values, or NaN where they are too few."""
        counts = self.counts(values)
        sums = self._members @ np.where(np.isnan(values), 0, values)
        return np.where(counts > 0, sums / nonzero(counts), np.nan)

    def deviations(self, values: np.ndarray) -> np.ndarray:
        """Each value less its batch's mean; NaN in the rows that take no part in any estimate."""
        return values - self.means(values)[self.codes]


def centered(values: np.ndarray, batches: Batches, *, scale: bool = False) -> np.ndarray:
    """Subtract each batch's gene means and, with `scale`, divide by its standard deviations.

    Where a batch has none, the overall means and the pooled deviations take their place.
    """
    result = np.empty(values.shape, np.float32)
    for genes, block in gene_blocks(values):
        deviations = batches.deviations(block)
        rest = np.where(np.isnan(deviations), block - gene_means(block), deviations)
        if scale:
            variances = batches.means(deviations**2)
            variances = np.where(np.isnan(variances), gene_means(deviations**2), variances)
            rest /= np.sqrt(nonzero(variances))[batches.codes]
        result[:, genes] = filled(rest)
    return result
