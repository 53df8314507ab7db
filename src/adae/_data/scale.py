"""The scale of a model's input, and how each batch of a matrix is brought to it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from adae._common import logger, option
from adae._data import evidence
from adae._data.evidence import MAX_LOG_VALUE
from adae._data.rows import Block, dense, logged, row_totals, stored_values, unlogged
from adae._data.survey import MIN_BATCH_ROWS, Survey

# Rows that detect this many genes are as deep as bulk samples.
DEEP_GENES = 8000
SHALLOW_TOTAL, DEEP_TOTAL = 1e4, 1e6
# Beyond this depth a cell's counts are reads of the same few molecules.
MAX_CELL_TOTAL = 1e5


@dataclass(frozen=True)
class Scale:
    """How values are brought to the model's log scale.

    With a `total`, that is `log1p(x / row total * total)`. With a `log_base`, the values are logged counts,
    and it is `log1p(gain * (log_base ** x - 1))`; `usual_totals` are then the lowest, the median and the
    highest total of an unlogged row. Otherwise the values are used as they are.
    """

    are_counts: bool
    total: float | None = None
    log_base: float | None = None
    gain: float = 1.0
    usual_totals: np.ndarray | None = None
    zeros_are_missing: bool = False
    #: Whether the caller overruled the evidence, which is then not held against new rows either.
    is_given: bool = False
    #: The rows of the fit. A few new rows of centred values may be as extreme as any of those.
    n_rows: int | None = None

    @classmethod
    def detect(cls, sample: Block, normalize: bool | None = None, n_rows: int | None = None) -> Scale:
        rows = evidence.summarise(sample)
        are_counts = bool(evidence.are_counts(rows))
        if not (are_counts if normalize is None else normalize):
            is_gapped = normalize is None and not rows.empty and evidence.zeros_stand_apart(rows)
            return cls(are_counts, zeros_are_missing=is_gapped, is_given=normalize is not None, n_rows=n_rows)
        total = DEEP_TOTAL if rows["detected"].median() >= DEEP_GENES else SHALLOW_TOTAL
        return cls(are_counts, total, is_given=not are_counts)

    def for_cells(self, survey: Survey, sample: Block) -> Scale:
        """With the pseudocount at one count of a typical cell, where the noise is alike in all genes."""
        rows = evidence.summarise(sample)
        if self.total is not None:
            return replace(self, total=min(evidence.depth(rows) or self.total, MAX_CELL_TOTAL))
        is_usual = _usual_batch(rows, survey)
        if self.is_given or (base := evidence.log_base(rows[is_usual])) is None:
            return self
        linear = evidence.summarise(unlogged(sample, base))
        totals = linear["total"].reindex(rows.index[is_usual]).quantile([0.01, 0.5, 0.99]).to_numpy()
        scale = replace(self, log_base=base, usual_totals=totals.astype(np.float32))
        bases, gains = scale.by_level(survey, sample, np.ones(survey.levels.max() + 1), say=False)
        levels = survey.levels[survey.chosen[rows.index]]
        one_count = np.median(gains[levels] * (bases[levels] ** rows["smallest"] - 1))
        return replace(scale, gain=float(min(1 / one_count, MAX_CELL_TOTAL / totals[1])))

    def by_level(
        self, survey: Survey, sample: Block, covered: np.ndarray, *, say: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each level's log base and gain. `covered` is the share of a row's total that its genes hold."""
        bases, gains = np.full(len(covered), self.log_base or np.e), np.full(len(covered), self.gain)
        if self.log_base is None or self.usual_totals is None:
            return bases, gains
        # Make-up alone moves the total of a subset of the genes: allow twice the range that the fit saw.
        low, usual, high = self.usual_totals
        low, high = 0.999 * low**2 / usual, 1.001 * high**2 / usual
        rows, everyone = evidence.summarise(sample), np.arange(sample.shape[0])
        groups: list[tuple[int | slice, np.ndarray]] = [(slice(None), everyone), *survey.batches().items()]
        for level, members in groups:
            base = evidence.log_base(rows[rows.index.isin(members)]) or self.log_base
            totals = row_totals(unlogged(sample[members], base))
            total = np.median(totals[totals > 0]) / covered[level].mean() if totals.any() else usual
            is_usual = low <= total <= high
            if len(members) >= MIN_BATCH_ROWS:
                bases[level], gains[level] = base, self.gain * (1 if is_usual else usual / total)
            elif not low / 3 <= total <= 3 * high:
                raise ValueError(
                    f"The model was fitted on logs of rows that total about {usual:.4g}, but these "
                    f"{len(members)} rows total {total:.4g}, and are too few to convert. Normalise and log "
                    f"them as the reference was, or give at least {MIN_BATCH_ROWS} rows."
                )
        if say and (is_odd := (bases != self.log_base) | (abs(np.log(gains / self.gain)) > 0.5)).any():
            names = [survey.name(level) for level in np.flatnonzero(is_odd)[:5]]
            logger.warning("Another log base or total is converted in: %s.", "; ".join(names))
        return bases, gains

    def apply(self, block: Block, totals: np.ndarray | None = None) -> Block:
        """The block on the log scale. Give `totals` where the block holds only some of the genes."""
        if self.zeros_are_missing:
            return np.where((values := dense(block)) == 0, np.nan, values)
        if self.total is None:
            return block
        totals = row_totals(block) if totals is None else totals
        return logged(block, self.total / np.where(totals > 0, totals, 1))

    def require_fit_for(self, survey: Survey, sample: Block, *, is_new: bool) -> None:
        """Refuse a batch that is plainly on another scale, and values that this scale cannot hold."""
        rows = evidence.summarise(sample)
        kinds = ("log or scaled values", "counts")
        groups = {level: rows[rows.index.isin(members)] for level, members in survey.batches().items()}
        odd = [level for level, part in groups.items() if evidence.are_counts(part) == (not self.are_counts)]
        if not self.is_given and is_new and evidence.are_counts(rows) == (not self.are_counts):
            raise ValueError(
                f"The model was fitted on {kinds[self.are_counts]}, but the new rows look like "
                f"{kinds[not self.are_counts]} (non-zero values from {_span(rows)}). Prepare them as the "
                f"reference was prepared, or choose the matching layer with {option('layer')}."
            )
        if not self.is_given and odd:
            others = "; ".join(survey.name(level) for level in [k for k in groups if k not in odd][:5])
            raise ValueError(
                f"The rows of {others or 'most batches'} look like {kinds[self.are_counts]}, but those of "
                f"{'; '.join(map(survey.name, odd[:5]))} look like {kinds[not self.are_counts]} (non-zero "
                f"values from {_span(groups[odd[0]])}). Bring all batches to one scale."
            )
        if self.total is not None and survey.n_negative:
            lowest = np.nanmin(stored_values(survey.sample), initial=0)
            example = f", such as {lowest:.6g}" if lowest else ""
            raise ValueError(
                f"The input is read as counts, but {survey.n_negative} of its values are negative{example}. "
                f"Set missing values to NaN, or fit with {option('normalize', False)} if they are not counts."
            )
        (value, row, column), n_rows = survey.extreme, max(survey.rows.n_rows, self.n_rows or 0)
        if not (self.is_given or self.are_counts) and abs(value) > _largest_plausible(sample, n_rows):
            raise ValueError(
                f"The input is read as log values, but row {survey.row_names[row]!r} holds {value:.6g} "
                f"for {survey.gene_names[column]!r}. Log every row, set codes for missing values to NaN, or "
                f"fit with {option('normalize', False)} if the value is right."
            )

    def __str__(self) -> str:
        if self.total is not None:
            return f"counts, scaled to a total of {self.total:.0f} and logged"
        if self.log_base is not None:
            return "logged counts"
        return "values used as they are" + self.zeros_are_missing * ", with zero as missing"


def _usual_batch(rows: pd.DataFrame, survey: Survey) -> np.ndarray:
    """A mask of the largest batch that peaks as most rows do; another log base or total moves the peak."""
    peak = rows["largest"].median()
    batches = sorted(survey.batches().values(), key=len, reverse=True) or [rows.index]
    alike = (batch for batch in batches if abs(rows["largest"].reindex(batch).median() - peak) < 1)
    return rows.index.isin(next(alike, batches[0]))


def _span(rows: pd.DataFrame) -> str:
    return f"{rows['smallest'].min():.4g} to {rows['largest'].max():.4g}"


def _largest_plausible(sample: Block, n_rows: int) -> float:
    values = stored_values(sample).ravel()[:: max(1, stored_values(sample).size // 100_003)]
    values = values[abs(values) > 0]
    if not values.size:
        return np.inf
    # A z-score reaches the root of the number of rows; components and residuals are centred too.
    centred = 3 * np.sqrt(n_rows) * ((values < 0).mean() > 0.25)
    return float(max(MAX_LOG_VALUE, 10 * np.median(abs(values)), centred))
