"""Array steps that the baselines share."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from adae._data.columns import Column
from adae._data.rows import BLOCK_VALUES


def gene_blocks(values: np.ndarray, depth: int = 1) -> Iterator[tuple[slice, np.ndarray]]:
    """Float64 copies of a few genes at a time; fewer where the work holds `depth` numbers per value."""
    width = max(1, BLOCK_VALUES // (len(values) * max(depth, 1)))
    for start in range(0, values.shape[1], width):
        genes = slice(start, start + width)
        yield genes, values[:, genes].astype(np.float64)


def nonzero(divisor: np.ndarray) -> np.ndarray:
    return np.where(divisor > 0, divisor, 1)


def encode(column: Column, levels: tuple[str, ...] | None) -> np.ndarray:
    """A continuous column as it is, or an indicator for each of `levels`. Rows of no such level are NaN."""
    if levels is None:
        return column.values[:, None]
    codes = pd.Categorical(column.as_series()).set_categories(levels).codes[:, None]
    return np.where(codes >= 0, codes == np.arange(len(levels)), np.nan)
