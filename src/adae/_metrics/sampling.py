"""Which rows are scored, so that the work does not grow with the data."""

import numpy as np

from adae._data.groups import group_sizes, is_coded, is_known, members, renumber

MAX_ROWS, PROBE_ROWS, MAX_LEVELS = 10_000, 4000, 32


def metric_rows(batches: np.ndarray, max_rows: int, rng: np.random.Generator) -> np.ndarray:
    """Sorted rows with a known batch: all of them, or `max_rows` drawn uniformly.

    Spread over very many batches, a sample would have too few rows of each to compare. It then comes
    from `MAX_LEVELS` batches, or as many more as it takes to fill it.
    """
    rows = np.flatnonzero(batches >= 0)
    if len(rows) > max_rows:
        sizes = np.bincount(batches[rows])
        levels = _draw_levels(sizes, rng)
        n_needed = int(np.searchsorted(np.cumsum(sizes[levels]), max_rows)) + 1
        rows = rows[np.isin(batches[rows], levels[: max(MAX_LEVELS, n_needed)])]
        rows = np.sort(rng.choice(rows, max_rows, replace=False))
    return rows


def probe_rows(target: np.ndarray, strata: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Sorted rows that a probe can learn from and be tested on, spread evenly over levels and strata."""
    strata = np.zeros(len(target), int) if strata is None else strata
    rows = np.flatnonzero(is_known(target) & (strata >= 0))
    rows = rows[group_sizes(probe_cells(target[rows], strata[rows])) >= 2]
    rows = rows[_varies(target[rows], strata[rows])]
    if is_coded(target) and len(rows):
        rows = rows[np.isin(target[rows], _draw_levels(np.bincount(target[rows]), rng)[:MAX_LEVELS])]
    if len(rows) > PROBE_ROWS:
        cells = members(probe_cells(target[rows], strata[rows]))
        cap = max(2, _equal_share(np.array([len(cell) for cell in cells]), PROBE_ROWS))
        drawn = [rng.choice(cell, min(cap, len(cell)), replace=False) for cell in cells]
        rows = rows[np.sort(np.concatenate(drawn))]
    return rows[_varies(target[rows], strata[rows])]


def probe_cells(target: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """The groups that are sampled and split into folds evenly: each level within each stratum."""
    return renumber(strata, target) if is_coded(target) else renumber(strata)


def largest(sizes: np.ndarray, n_kept: int) -> np.ndarray:
    """A mask of the `n_kept` largest of `sizes`; of equal ones, the first."""
    return np.argsort(np.argsort(-sizes, kind="stable")) < n_kept


def _draw_levels(sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The levels in random order, a large one likelier to come early."""
    return rng.choice(len(sizes), np.count_nonzero(sizes), replace=False, p=sizes / sizes.sum())


def _varies(target: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """For each row, whether its stratum holds more than one value."""
    example = np.zeros(strata.max(initial=0) + 1, target.dtype)
    example[strata] = target
    return np.bincount(strata, target != example[strata])[strata] > 0


def _equal_share(sizes: np.ndarray, total: int) -> int:
    """The largest cap on each of `sizes` that keeps their sum within `total`."""
    sizes = np.sort(sizes)
    left = total - (np.cumsum(sizes) - sizes)
    return int((left // np.arange(len(sizes), 0, -1)).max())
