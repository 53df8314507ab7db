"""Statistics of each gene within each batch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from adae._baselines.arrays import nonzero
from adae._data.columns import Column
from adae._data.groups import renumber

#: Centring fewer rows would put one at the origin, or make two mirror each other.
MIN_BATCH_ROWS = 3


class Batches:
    """Rows grouped by the levels of `columns`. Those that lack one form a last group without statistics."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.codes = codes = renumber(*(column.values for column in columns), keep_missing=True)
        rows = np.flatnonzero(codes >= 0)
        shape = (codes.max() + 2, len(codes))
        self._members = sparse.csr_array((np.ones(len(rows)), (codes[rows], rows)), shape=shape)
        self.n_groups = shape[0]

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
