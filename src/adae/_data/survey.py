"""One checking pass over every row, which collects a sample on the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd
from scipy import sparse

from adae._common import logger, option
from adae._data.columns import Column
from adae._data.design import joint_levels
from adae._data.groups import members
from adae._data.rows import Block, Rows, compact, stack, stored_values
from adae._data.sampling import probed_budget, sample_rows

SAMPLE_ROWS = 3000
#: Fewer rows tell too little of a batch's scale, or of the genes that it lacks.
MIN_BATCH_ROWS = 10


@dataclass(frozen=True)
class Survey:
    """Checked `rows`, the joint `levels` of the confounders, and the raw `sample` at the `chosen` rows."""

    rows: Rows
    row_names: pd.Index
    gene_names: pd.Index
    confounders: Sequence[Column]
    levels: np.ndarray
    chosen: np.ndarray
    sample: Block
    n_negative: int
    #: The value furthest from zero, and its row and column.
    extreme: tuple[float, int, int]

    @classmethod
    def of(
        cls,
        rows: Rows,
        row_names: pd.Index,
        gene_names: pd.Index,
        confounders: Sequence[Column],
        rng: np.random.Generator,
        size: int = SAMPLE_ROWS,
    ) -> Survey:
        """Refuses infinite values, and reports NaN."""
        levels = joint_levels(confounders, rows.n_rows)
        budget = probed_budget(rows.take, range(rows.n_rows))
        chosen, is_chosen = sample_rows(levels, min(size, budget), rng), np.zeros(rows.n_rows, bool)
        is_chosen[chosen] = True
        # A matrix on disk gives up its sample in this same pass.
        found = rows.apply(_inspect, is_chosen & (not rows.is_in_memory), np.arange(rows.n_rows))
        parts, n_negative, n_nan, infinite, extremes = zip(*found, strict=True)
        if len(columns := np.concatenate(infinite)):
            raise ValueError(
                f"The input has {len(columns)} infinite values (or values beyond float32), in genes such as "
                f"{gene_names[np.unique(columns)[:5]].tolist()}. They often come from log(0): use log1p, or "
                "set them to NaN."
            )
        if (share := sum(n_nan) / rows.n_rows / rows.n_columns) == 1:
            raise ValueError(f"All values of the input are NaN. Choose another input with {option('layer')}.")
        if share:
            logger.warning("%d values (%.3g%%) are NaN and are imputed.", sum(n_nan), 100 * share)
        sample = compact(rows.take(chosen) if rows.is_in_memory else stack([*chain(*parts)]))
        extreme = max(extremes, key=lambda place: abs(place[0]))
        return cls(rows, row_names, gene_names, confounders, levels, chosen, sample, sum(n_negative), extreme)

    def batches(self) -> dict[int, np.ndarray]:
        """For each level that is large enough to judge, its rows of the sample."""
        levels = self.levels[self.chosen]
        return {int(levels[rows[0]]): rows for rows in members(levels) if len(rows) >= MIN_BATCH_ROWS}

    def name(self, level: int) -> str:
        """The level as a message calls it."""
        row = np.argmax(self.levels == level)
        named = [f"{c.name} {c.as_series()[row]!r}" for c in self.confounders if c.is_categorical]
        return ", ".join(named) or "the input"


def _inspect(block: Block, is_chosen: np.ndarray, numbers: np.ndarray) -> tuple:
    values, n_nan, infinite = stored_values(block), 0, np.empty(0, int)
    sample = [compact(block[np.flatnonzero(is_chosen)])] if is_chosen.any() else []
    if not values.size:
        return sample, 0, 0, infinite, (0.0, 0, 0)
    low, high = values.argmin(), values.argmax()
    if not np.isfinite([values.flat[low], values.flat[high]]).all():
        n_nan, places = int(np.isnan(values).sum()), np.nonzero(np.isinf(values))[-1]
        infinite, values = block.indices[places] if sparse.issparse(block) else places, np.nan_to_num(values)
        low, high = values.argmin(), values.argmax()
    place = low if -values.flat[low] > values.flat[high] else high
    if sparse.issparse(block):
        row, column = np.searchsorted(block.indptr, place, side="right") - 1, block.indices[place]
    else:
        row, column = divmod(place, block.shape[1])
    n_negative = int((values < 0).sum()) if values.flat[low] < 0 else 0
    return sample, n_negative, n_nan, infinite, (float(values.flat[place]), int(numbers[row]), int(column))
