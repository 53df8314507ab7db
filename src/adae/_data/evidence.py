"""What the values of some rows say about their scale. No single value or row decides."""

import numpy as np
import pandas as pd
from scipy import sparse

from adae._data.rows import Block

# No logged measurement comes near this.
MAX_LOG_VALUE = 50
LOG_BASES = (np.e, 2.0, 10.0)


def summarise(block: Block) -> pd.DataFrame:
    """The non-zero values of each row that has some, indexed by row."""
    block = sparse.csr_array(block, copy=True)
    np.nan_to_num(block.data, copy=False)
    block.eliminate_zeros()
    values, counts = block.data, np.diff(block.indptr)
    rows = np.flatnonzero(counts)
    starts, counts = block.indptr[rows], counts[rows]
    smallest = np.minimum.reduceat(values, starts)
    is_larger = values > np.repeat(smallest, counts)
    # Up to 2, log2 of a count is whole as well.
    is_whole = values == np.rint(values)
    columns = {
        "detected": counts,
        "zeros": block.shape[1] - counts,
        "total": np.add.reduceat(values, starts, dtype=np.float64),
        "smallest": smallest,
        "second": np.minimum.reduceat(np.where(is_larger, values, np.inf), starts),
        "largest": np.maximum.reduceat(values, starts),
        "fractions": np.add.reduceat(~is_whole, starts, dtype=int),
        "whole_lead": np.add.reduceat((values > 2) * (2 * is_whole.view(np.int8) - 1), starts, dtype=int),
    }
    return pd.DataFrame(columns, index=rows)


def are_counts(rows: pd.DataFrame) -> bool | None:
    """Whether the values are linear amounts (counts, TPM, abundances) or not; `None` where it is unclear."""
    if rows.empty:
        return None
    if (rows["smallest"] < 0).mean() > 0.5:
        return False
    largest, mean = rows["largest"].median(), (rows["total"] / rows["detected"]).median()
    # Quantifiers such as kallisto share some reads between genes; the other counts stay whole.
    if rows["whole_lead"].sum() > 0:
        # Measurements far from zero are not counts, though whole.
        return True if rows["zeros"].any() or rows["smallest"].median() < mean / 2 else None
    if _lattice_error(rows, None) < min(1e-4, *(_lattice_error(rows, base) for base in LOG_BASES)):
        return True
    # Abundances sum to 1 or 100, or to less once rare features are filtered out.
    low, high = rows["total"].quantile([0.5, 0.95])
    if log_base(rows):
        return False
    if largest > MAX_LOG_VALUE or high < 1.02 or (50 < low <= high < 102 and largest > MAX_LOG_VALUE / 4):
        return True if largest > 5 * mean else None
    return False if rows["fractions"].any() else None


def log_base(rows: pd.DataFrame) -> float | None:
    """The base in which normalised counts were logged; `None` where the values are not logged counts."""
    error, base = min((_lattice_error(rows, base), base) for base in LOG_BASES)
    return float(base) if error < 0.02 else None


def depth(rows: pd.DataFrame) -> float | None:
    """The typical total of a row in counts, where one count can be told among the linear values."""
    if rows["whole_lead"].sum() > 0 and (rows["smallest"] <= 1).mean() > 0.5:
        return float(rows["total"].median())
    return float((rows["total"] / rows["smallest"]).median()) if _lattice_error(rows, None) < 0.02 else None


def zeros_stand_apart(rows: pd.DataFrame) -> bool:
    """Whether a gap parts zero from the log intensities, so that it can only mean "not measured"."""
    low, high = rows["smallest"].median(), rows["largest"].median()
    # Logged counts have such a gap too, but are mostly zeros, or lie on a lattice.
    is_dense = 0 < rows["zeros"].sum() < 1.5 * rows["detected"].sum()
    return bool(is_dense and rows["fractions"].any() and low > high / 3 and not log_base(rows))


def _lattice_error(rows: pd.DataFrame, base: float | None) -> float:
    """How far the two smallest values of a typical row are from being one count and two."""
    first, second = (rows[name].to_numpy(np.float64) for name in ("smallest", "second"))
    # Rounded numbers lie on a lattice too, but on the same one in every row.
    if len(np.unique(first)) < max(2, min(len(first) / 2, 20)) or first.min() < 0:
        return np.inf
    if base is not None:
        first, second = (np.expm1(np.minimum(x, MAX_LOG_VALUE) * np.log(base)) for x in (first, second))
    return float(np.median(abs(second / first - 2)))
