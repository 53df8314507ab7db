"""Columns of `obs` as checked categorical codes or continuous values."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from adae._common import Keys, as_list, logger, option, require_key
from adae._data.groups import is_known

MAX_CODED_LEVELS, ROWS_PER_CODE = 12, 20
MEASURE_WORDS = frozenset({"age", "bmi", "years", "days", "weeks", "months", "counts", "genes", "reads"})
CODE_WORDS = frozenset({"batch", "donor", "id", "lane", "patient", "plate", "run", "sample", "site", "study"})


@dataclass(frozen=True)
class Column:
    """Codes into `levels`, with -1 for missing; or, with no levels, numbers with NaN for missing."""

    name: str
    values: np.ndarray
    levels: tuple[str, ...] | None

    @property
    def is_categorical(self) -> bool:
        return self.levels is not None

    @property
    def known(self) -> np.ndarray:
        return is_known(self.values)

    @property
    def varies(self) -> bool:
        return bool(self.known.any() and np.ptp(self.values[self.known]))

    def as_series(self) -> pd.Categorical | np.ndarray:
        return self.values if self.levels is None else pd.Categorical.from_codes(self.values, self.levels)

    def take(self, rows: np.ndarray | slice) -> Column:
        return replace(self, values=self.values[rows])


def read_columns(
    obs: pd.DataFrame, keys: Keys | None, *, categorical: Keys | None = None, continuous: Keys | None = None
) -> list[Column]:
    """Read each column as the kind that the caller names, or else that its values imply."""
    forced = dict.fromkeys(as_list(categorical), True)
    for key in as_list(continuous):
        if key in forced:
            raise ValueError(f"{key!r} is named in both {option('categorical')} and {option('continuous')}.")
        forced[key] = False
    for key in forced:
        require_key(key, obs.columns, "obs")
    return [read_column(obs, key, forced.get(key)) for key in as_list(keys)]


def read_column(obs: pd.DataFrame, key: str, is_categorical: bool | None = None) -> Column:
    series = _series(obs, key)
    if is_categorical is None:
        is_categorical = _implies_categorical(key, series)
    return _as_codes(key, series) if is_categorical else Column(key, _as_numbers(key, series), None)


def _series(obs: pd.DataFrame, key: str) -> pd.Series:
    require_key(key, obs.columns, "obs")
    series = obs[key]
    if not isinstance(series, pd.Series):
        if isinstance(series, pd.DataFrame):
            raise ValueError(f"obs has {series.shape[1]} columns named {key!r}. Rename or drop all but one.")
        series = obs[[key]].to_memory()[key]  # a lazily read table
    return series.infer_objects() if series.dtype == object else series


def without_level(obs: pd.DataFrame, keys: Sequence[str], value: object) -> pd.DataFrame:
    """A table of the columns `keys`, in which `value` is missing."""
    table = pd.DataFrame({key: _series(obs, key) for key in keys})
    for key in keys if value is not None else ():
        codes, distinct = pd.factorize(table[key])
        is_named = np.array([level_name(found) == level_name(value) for found in distinct] + [False])
        table[key] = table[key].mask(is_named[codes])
    return table


def require_variation(column: Column, role: str, min_levels: int = 2) -> None:
    """Refuse a column that says nothing, or that names every row; log its missing values."""
    known = column.values[column.known]
    n_distinct = len(column.levels) if column.levels is not None else len(pd.unique(known))
    if n_distinct < (min_levels if column.is_categorical else 2):
        raise ValueError(
            f"The {role} {column.name!r} has {'only one level' if n_distinct else 'no values'} in "
            f"{len(column.values)} rows; at least 2 levels are needed. Choose a column that varies."
        )
    if column.is_categorical and n_distinct == len(known):
        raise ValueError(
            f"The {role} {column.name!r} has a level per row ({n_distinct} levels), like an ID column. "
            f"Choose a column that groups the rows, or name it in {option('continuous')} if it is measured."
        )
    if n_missing := (n_rows := len(column.values)) - len(known):
        logger.warning("%d of %d rows have no value for the %s %r.", n_missing, n_rows, role, column.name)


def require_classes(
    columns: Sequence[Column], user: str, remedy: str = "Bin it, for instance with pandas.qcut"
) -> None:
    """Refuse a continuous column, in the name of the `user` that cannot take it."""
    for column in columns:
        if not column.is_categorical:
            raise ValueError(
                f"{user} needs classes, but {column.name!r} is continuous. {remedy}, or pass "
                f"{option('categorical', column.name)} if its numbers are codes."
            )


def require_one_role(confounders: Keys | None, keys: Keys | None, role: str) -> None:
    """Refuse a confounder that is also among `keys`, the columns that are to stay."""
    for key in as_list(keys):
        if key in as_list(confounders):
            raise ValueError(f"{key!r} cannot be both a confounder and {role}. Name each column once.")


def _implies_categorical(key: str, series: pd.Series) -> bool:
    if pd.api.types.is_bool_dtype(series) or not pd.api.types.is_numeric_dtype(series):
        return True
    distinct = pd.unique(_as_numbers(key, series))
    distinct = distinct[~np.isnan(distinct)]
    if not len(distinct) or (distinct != np.round(distinct)).any():
        return False
    words = set(map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(key))))
    if words & (MEASURE_WORDS | CODE_WORDS):
        are_codes = not words & MEASURE_WORDS
    else:
        counts_up = distinct.min() in (0, 1) and len(distinct) >= 0.9 * distinct.max()
        # Levels that are well filled remove a measurement too, whereas a curve through codes removes nothing.
        are_filled = series.value_counts().median() >= ROWS_PER_CODE
        are_codes = bool(len(distinct) <= MAX_CODED_LEVELS or counts_up or are_filled)
    kind, other = ("categorical", "continuous") if are_codes else ("continuous", "categorical")
    logger.warning("%r holds whole numbers and is read as %s; %s overrules.", key, kind, option(other, key))
    return are_codes


def _as_numbers(key: str, series: pd.Series) -> np.ndarray:
    numbers = pd.to_numeric(series, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    unusable = ~np.isfinite(numbers) & series.notna().to_numpy()
    if unusable.any():
        raise ValueError(
            f"{key!r} is continuous, but {unusable.sum()} of its values are not finite numbers, such as "
            f"{str(series[unusable].iloc[0])!r}. Correct them or set them to NaN."
        )
    return numbers


def _as_codes(key: str, series: pd.Series) -> Column:
    codes, distinct = pd.factorize(series)
    names = [level_name(value) for value in distinct]
    levels = sorted(set(names) - {""})
    lookup = np.append(pd.Index(levels, dtype=object).get_indexer(pd.Index(names, dtype=object)), -1)
    return Column(key, lookup.astype(np.int32)[codes], tuple(levels))


def level_name(value: object) -> str:
    """One spelling for 1, 1.0 and "1", so that levels match between tables. Blank text is missing."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).strip()
