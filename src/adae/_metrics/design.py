"""What the table of labels and confounders allows, whatever the embedding."""

import numpy as np

from adae._data.columns import Column
from adae._data.groups import as_codes, is_known, members, renumber
from adae._data.separability import nesting
from adae._metrics.probes import FULL_WEIGHT_ROWS

N_BINS, MAX_BINS = 4, 20


def as_groups(column: Column) -> Column:
    """A categorical column as it is, and a continuous one as its quartiles, each named by its range."""
    if column.is_categorical:
        return column
    codes = renumber(as_codes(column.values, N_BINS), keep_missing=True)
    parts = [column.values[rows] for rows in members(codes) if codes[rows[0]] >= 0]
    names = [f"Q{i + 1}: {part.min():.4g} to {part.max():.4g}" for i, part in enumerate(parts)]
    return Column(column.name, codes, tuple(names))


def as_strata(column: Column, confounders: list[Column]) -> np.ndarray:
    """Codes of rows alike in `column`. Batches still differ inside a quartile, so the bins are narrower."""
    n_bins = column.known.sum() // FULL_WEIGHT_ROWS
    if (donor := nesting(column, confounders)) is not None:  # a bin needs two donors to compare
        n_bins = min(n_bins, len(donor.levels or ()) // 2)
    return as_codes(column.values, N_BINS * np.clip(n_bins // N_BINS, 1, MAX_BINS // N_BINS))


def entanglement(first: np.ndarray, second: np.ndarray) -> float:
    """How well one of two columns tells the other: 0 if they are independent, 1 if either fixes the other.

    NaN where one of them does not vary in the rows that have both.
    """
    both = is_known(first) & is_known(second)
    n_bins = int(np.clip(both.sum() // 2, 2, MAX_BINS))
    first, second = (renumber(as_codes(values[both], n_bins)) for values in (first, second))
    if not (first.any() and second.any()):
        return np.nan
    return float(np.clip(max(_explained(first, second), _explained(second, first)), 0, 1))


def batches_per_label(batches: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each code of `labels`, the number of batches in which it occurs."""
    both = is_known(batches) & is_known(labels)
    examples = np.unique(renumber(labels[both], batches[both]), return_index=True)[1]
    return np.bincount(labels[both][examples], minlength=labels.max() + 1)


def _explained(codes: np.ndarray, groups: np.ndarray) -> float:
    """Goodman and Kruskal's tau, adjusted as R² is, so that many small groups explain nothing by chance."""
    n_rows, sizes, n_codes = len(codes), np.bincount(groups), codes.max() + 1
    if len(sizes) == n_rows:
        return 1.0
    cells, counts = np.unique(groups * n_codes + codes, return_counts=True)
    within = n_rows - (counts**2 / sizes[cells // n_codes]).sum()
    overall = n_rows - (np.bincount(codes) ** 2).sum() / n_rows
    return 1 - (within / (n_rows - len(sizes))) / (overall / (n_rows - 1))
