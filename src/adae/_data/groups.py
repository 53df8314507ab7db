"""Rows grouped by integer codes, where -1 is missing. Floats, with NaN for missing, are measurements."""

import numpy as np
import pandas as pd
from scipy import sparse


def is_coded(values: np.ndarray) -> bool:
    return values.dtype.kind == "i"


def is_known(values: np.ndarray) -> np.ndarray:
    return values >= 0 if is_coded(values) else ~np.isnan(values)


def renumber(*codes: np.ndarray, keep_missing: bool = False) -> np.ndarray:
    """A code from 0 up, without gaps, for each combination of `codes` that occurs.

    A missing value counts as a level of its own, unless `keep_missing` leaves its row at -1.
    """
    combined = np.zeros(len(codes[0]), np.int64)
    rows = np.all([column >= 0 for column in codes], axis=0) if keep_missing else slice(None)
    for column in codes:
        pairs = combined[rows] * (int(column.max(initial=0)) + 2) + column[rows]
        combined[:] = -1
        combined[rows] = pd.factorize(pairs, sort=True)[0]
    return combined


def as_codes(values: np.ndarray, n_bins: int) -> np.ndarray:
    """Codes as they are; numbers cut into `n_bins` of equal size, equal numbers staying together."""
    if is_coded(values):
        return values
    known, codes = is_known(values), np.full(len(values), -1)
    codes[known] = (pd.Series(values[known]).rank() - 0.5) * n_bins // max(known.sum(), 1)
    return codes


def members(codes: np.ndarray) -> list[np.ndarray]:
    """The row numbers of each code that occurs, in the order of the codes."""
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)


def group_sizes(codes: np.ndarray) -> np.ndarray:
    """For each row, how many rows share its code."""
    return np.bincount(codes)[codes]


def indicator(codes: np.ndarray, n_levels: int | None = None) -> sparse.csr_array:
    """Rows by levels, with a one for each row's code and nothing for a missing one."""
    shape = (len(codes), max(int(codes.max()), 0) + 1 if n_levels is None else n_levels)
    ones = (codes >= 0).astype(np.float32)
    return sparse.csr_array((ones, codes.clip(0), np.arange(len(codes) + 1)), shape=shape)


def group_means(values: np.ndarray, codes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """A row for each code from 0 to the largest; zero where a code is unused. Float32 stays float32."""
    if values.ndim == 1:
        return group_means(values[:, None], codes, weights)[:, 0]
    weights = (codes >= 0) * (np.float32(1) if weights is None else weights)
    totals = np.bincount(codes := codes.clip(0), weights)
    sums = sparse.csc_array((weights, codes, np.arange(len(codes) + 1)), (len(totals), len(codes))) @ values
    return (sums / np.maximum(totals, 1e-12)[:, None]).astype(np.result_type(values, np.float32))


def group_medians(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """For each row, the median of those that share its code."""
    return pd.Series(values).groupby(codes).transform("median").to_numpy()
