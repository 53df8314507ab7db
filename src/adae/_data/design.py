"""Confounders as a sparse design matrix.

A categorical confounder has a column per level. A continuous one has a column per knot, and a row's
weight is split between the two knots around its value, so both kinds are handled as levels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from adae._data.columns import Column
from adae._data.groups import as_codes, renumber

MAX_LEVELS = 20_000
ROWS_FOR_A_CURVE = 100


@dataclass(frozen=True)
class Variable:
    name: str
    levels: tuple[str, ...] | None = None
    knots: np.ndarray | None = None

    @classmethod
    def of(cls, column: Column) -> Variable:
        if column.levels is not None:
            if len(column.levels) > MAX_LEVELS:
                raise ValueError(
                    f"{column.name!r} has {len(column.levels)} levels; the limit is {MAX_LEVELS}. "
                    "Use a coarser column, such as the study in place of the sample."
                )
            return cls(column.name, column.levels, None)
        values = column.values[column.known]
        n_knots = 4 if len(values) >= ROWS_FOR_A_CURVE else 2
        knots = np.unique(np.quantile(values, np.linspace(0, 1, n_knots).clip(0.005, 0.995)))
        return cls(column.name, None, knots if len(knots) > 1 else np.array([values.min(), values.max()]))

    @property
    def width(self) -> int:
        return len(self.levels if self.knots is None else self.knots)  # type: ignore[arg-type]

    def slots(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.knots is None:
            return values.clip(0)[:, None], (values >= 0)[:, None]
        place = np.interp(np.nan_to_num(values), self.knots, np.arange(self.width))
        lower = place.astype(int).clip(max=self.width - 2)
        weight = np.stack([lower + 1 - place, place - lower], axis=1) * ~np.isnan(values)[:, None]
        return np.stack([lower, lower + 1], axis=1), weight


@dataclass(frozen=True)
class Design:
    variables: tuple[Variable, ...] = ()

    @classmethod
    def of(cls, columns: Sequence[Column]) -> Design:
        return cls(tuple(Variable.of(column) for column in columns))

    @property
    def width(self) -> int:
        return sum(variable.width for variable in self.variables)

    @property
    def is_continuous(self) -> np.ndarray:
        """Which design columns are knots."""
        return np.array([v.levels is None for v in self.variables for _ in range(v.width)], bool)

    def slots(self, values: Sequence[np.ndarray], n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the design columns that it uses and their weights. A missing value weighs nothing.

        `values` has an array for each variable, or none at all for a model that reads no confounder.
        """
        columns, weights, start = [np.zeros((n_rows, 0))], [np.zeros((n_rows, 0))], 0
        for variable, column in zip(self.variables, values, strict=False):
            places, shares = variable.slots(column)
            columns.append(places + start)
            weights.append(shares)
            start += variable.width
        return np.hstack(columns).astype(np.int64), np.hstack(weights).astype(np.float32)

    def matrix(self, values: Sequence[np.ndarray], n_rows: int) -> sparse.csr_array:
        columns, weights = self.slots(values, n_rows)
        starts = np.arange(len(columns) + 1) * columns.shape[1]
        return sparse.csr_array((weights.ravel(), columns.ravel(), starts), shape=(len(columns), self.width))

    def extend(self, columns: Sequence[Column]) -> tuple[Design, list[np.ndarray], np.ndarray]:
        """This design with the unseen levels of `columns`, their values in it, and which columns are new."""
        variables, values, is_new = [], [], []
        for variable, column in zip(self.variables, columns, strict=True):
            extended, codes = variable, column.values
            if variable.levels is not None and column.levels is not None:
                levels = tuple(dict.fromkeys(variable.levels + column.levels))
                extended = Variable.of(replace(column, levels=levels))
                lookup = pd.Index(levels, dtype=object).get_indexer(pd.Index(column.levels, dtype=object))
                codes = np.append(lookup, -1).astype(np.int32)[codes]
            variables.append(extended)
            values.append(codes)
            is_new.append(np.arange(extended.width) >= variable.width)
        return Design(tuple(variables)), values, np.concatenate(is_new)


def joint_levels(columns: Sequence[Column], n_rows: int, n_bins: int = 1) -> np.ndarray:
    """A code from 0 for each combination of levels; continuous columns count as `n_bins` quantile bins."""
    if not columns:
        return np.zeros(n_rows, np.int64)
    return renumber(*(as_codes(column.values, n_bins) for column in columns))
