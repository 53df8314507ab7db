"""Bounded samples that keep rare batches."""

from collections.abc import Callable

import numpy as np

from adae._data.rows import Block, stored_values

SAMPLE_BYTES = 2**27
#: With many levels, a sample grows until each has this many rows.
ROWS_PER_LEVEL = 100
PROBED_ROWS = 64


def sample_rows(
    levels: np.ndarray, size: int, rng: np.random.Generator, first: np.ndarray | None = None
) -> np.ndarray:
    """Sorted row numbers: those in `first`, then a draw that gives each level half an even share or more."""
    if len(levels) <= size:
        return np.arange(len(levels))
    sizes = np.maximum(np.bincount(levels), 1)
    boost = np.maximum(1, len(levels) / (2 * len(sizes) * sizes)).astype(np.float32)
    keys = rng.random(len(levels), np.float32) / boost[levels]
    if first is not None:
        keys[first] = -1
    return np.sort(np.argpartition(keys, size)[:size])


def rows_for_each_level(levels: np.ndarray, size: int) -> int:
    return max(size, ROWS_PER_LEVEL * (int(levels.max()) + 1))


def rows_within_budget(block: Block) -> int:
    """How many rows like these fit a sample's memory."""
    bytes_per_row = min(8 * np.count_nonzero(stored_values(block)) / block.shape[0], 4 * block.shape[1])
    return max(int(SAMPLE_BYTES / max(bytes_per_row, 1)), 100)


def probed_budget(take: Callable[[np.ndarray], Block], rows: np.ndarray | range) -> int:
    """`rows_within_budget`, judged by reading only the first few of `rows`."""
    return rows_within_budget(take(np.asarray(rows[:PROBED_ROWS])))
