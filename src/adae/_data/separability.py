"""Whether the biology to protect can be told from the confounders at all."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from adae._common import option
from adae._data.columns import Column
from adae._data.groups import renumber

TABLE_ROWS = 12
TABLE_COLUMNS = 8
#: Differences below this share of a column's range are rounding.
ROUNDING = 1e-5
MIN_NESTED_LEVELS = 4


def require_separable(protected: Column, confounders: list[Column]) -> None:
    """Refuse a protected column that one confounder determines, or all of them together."""
    if protected.name in [confounder.name for confounder in confounders]:
        raise ValueError(f"{protected.name!r} is both protected and a confounder. Name it in one role only.")
    candidates = [[confounder] for confounder in confounders] + [confounders] * (len(confounders) > 1)
    for candidate in candidates:
        target, *causes = _complete_rows([protected, *candidate])
        if target.varies and _determines(causes, target):
            names = " and ".join(repr(cause.name) for cause in causes)
            raise ValueError(
                f"The protected column {protected.name!r} is fully determined by {names} in all "
                f"{len(target.values)} rows that have these values, so one cannot be kept while the other is "
                f"removed. Leave it out of {option('protect')}, or add samples that break the tie.\n"
                f"{cross_table(protected, candidate)}"
            )


def nesting(protected: Column, confounders: Sequence[Column]) -> Column | None:
    """The confounder whose levels each hold one protected value, with several levels to each value."""
    for confounder in sorted((c for c in confounders if c.levels), key=lambda c: -len(c.levels or ())):
        target, cause = _complete_rows([protected, confounder])
        if target.varies and _determines([cause], target):
            by_level = target.values[np.unique(cause.values, return_index=True)[1]]
            n_levels = np.unique(by_level, return_counts=True)[1].min()
            if n_levels >= 2 if target.is_categorical else len(by_level) >= MIN_NESTED_LEVELS:
                return confounder
    return None


def cross_table(protected: Column, confounders: list[Column]) -> str:
    """Counts by level as short text; for continuous columns, their ranges by level."""
    columns = _complete_rows([*confounders, protected])
    frame = pd.DataFrame({column.name: column.as_series() for column in columns})
    groups = [column.name for column in columns if column.is_categorical]
    if not groups:
        table = frame.drop_duplicates()
    elif len(groups) < len(columns):
        table = frame.groupby(groups, observed=True).agg(["min", "max"])
    else:
        shown = frame[renumber(*(column.values for column in columns[:-1])) <= TABLE_ROWS]
        table = shown.groupby(groups, observed=True).size().unstack(fill_value=0)
    is_cut = table.shape[0] > TABLE_ROWS or table.shape[1] > TABLE_COLUMNS
    text = table.iloc[:TABLE_ROWS, :TABLE_COLUMNS].to_string(index=bool(groups))
    return text + "\n(cut short)" * is_cut


def _complete_rows(columns: list[Column]) -> list[Column]:
    known = np.logical_and.reduce([column.known for column in columns])
    return [column.take(known) for column in columns]


def _determines(causes: list[Column], target: Column) -> bool:
    n_rows = len(target.values)
    categorical = [cause for cause in causes if cause.is_categorical]
    numbers = [cause.values for cause in causes if not cause.is_categorical]
    if len(causes) == 1 and numbers and _follows_order(target, numbers[0]):
        return True
    cells = renumber(*(cause.values for cause in categorical)) if categorical else np.zeros(n_rows, int)
    sizes = np.bincount(cells)
    # Crossing confounders until most rows stand alone would explain any column.
    if len(causes) > 1 and len(sizes) + len(numbers) > n_rows / 2:
        return False
    residual, *within = (v - (np.bincount(cells, v) / sizes)[cells] for v in [target.values, *numbers])
    if within:
        design = np.column_stack([values / (values.std() or 1) for values in within])
        residual = residual - design @ np.linalg.lstsq(design, residual)[0]
    return bool(np.abs(residual).max() <= ROUNDING * np.ptp(target.values))


def _follows_order(target: Column, numbers: np.ndarray) -> bool:
    """Whether each level holds its own interval of `numbers`, or a continuous target is monotone in them."""
    order = np.argsort(numbers)
    steps = np.diff(target.values[order])
    if steps[np.diff(numbers[order]) == 0].any():
        return False
    if target.is_categorical:
        return np.count_nonzero(steps) == len(pd.unique(target.values)) - 1
    return bool((steps >= 0).all() or (steps <= 0).all())
