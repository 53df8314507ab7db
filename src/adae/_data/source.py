"""A matrix as a model reads it. The training rows and every query are opened this one way."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from adae._common import logger, option
from adae._data.genes import Genes, absent_genes, detection_rates, select
from adae._data.rows import Block, compact, dense, logged, row_totals, stack, unlogged, with_values
from adae._data.scale import Scale
from adae._data.survey import Survey

# Between species the correlation of detection rates is above 0.5; under shuffled names it is 0.
MIN_LIKENESS = 0.2


@dataclass(frozen=True)
class Reader:
    """Turns raw blocks into log-scale values of the used genes, with NaN where a batch lacks one.

    `places` are the model's genes in the matrix. The other arrays have a row for each level.
    """

    genes: Genes
    places: np.ndarray
    gaps: sparse.csr_array
    covered: np.ndarray
    log_bases: np.ndarray
    gains: np.ndarray

    def __call__(self, block: Block, levels: np.ndarray) -> Block:
        values = self.logged(select(block, self.places[self.genes.used].clip(0)), block, levels)
        if self.gaps.nnz:
            values = values + self.gaps[levels]
        if self.genes.standardize_rows:
            masked = np.ma.masked_invalid(dense(values))
            masked = (masked - masked.mean(axis=1)[:, None]) / (masked.std(axis=1)[:, None] + 1e-12)
            return masked.astype(np.float32).filled(np.nan)
        return values

    def logged(self, values: Block, block: Block, levels: np.ndarray) -> Block:
        """`values`, some or all columns of the raw `block`, on the log scale."""
        scale = self.genes.scale
        if scale.log_base is None:
            return scale.apply(values, None if scale.total is None else self.totals(block, levels))
        return logged(unlogged(values, self.log_bases[levels]), self.gains[levels], overwrite=True)

    def totals(self, block: Block, levels: np.ndarray) -> np.ndarray:
        """Extra genes must not dilute a row, nor missing ones inflate it."""
        return row_totals(_counted(block, self.genes, self.places)) / self.covered[levels]

    def fingerprints(self, block: Block) -> np.ndarray:
        """A 64-bit hash of each raw row, by which a supervised model knows its training rows."""
        columns = self.places[self.genes.used]
        values = sparse.csr_array(select(block, columns.clip(0)))
        bits = (np.nan_to_num(values.data) + np.float32(0)).view(np.uint32).astype(np.uint64)
        bits *= np.uint64(0x9E3779B97F4A7C15)
        keys = np.random.PCG64(0).random_raw(len(columns)) | np.uint64(1)
        return with_values(values, bits ^ (bits >> np.uint64(32))) @ (keys * (columns >= 0))


@dataclass(frozen=True)
class Source:
    survey: Survey
    read: Reader

    @classmethod
    def open(cls, survey: Survey, genes: Genes, *, is_new: bool) -> Source:
        """Match the genes, and settle each batch's scale and gaps. Refuses what cannot be read rightly."""
        places, n_levels = genes.places(survey.gene_names), int(survey.levels.max()) + 1
        genes.require_coverage(places < 0, survey.gene_names, "the new data")
        shared = _counted(survey.sample, genes, places)
        genes.scale.require_fit_for(survey, shared, is_new=is_new)
        aligned, patterns = select(survey.sample, places.clip(0)), [places < 0]
        pattern = np.zeros(n_levels, int)
        for level, rows in survey.batches().items():
            is_absent = patterns[0] | absent_genes(
                aligned[rows], genes.detection, genes.detection * (places >= 0)
            )
            if (is_absent > patterns[0])[genes.counted].any():
                genes.require_coverage(is_absent, survey.gene_names, survey.name(level))
                pattern[level] = len(patterns)
                patterns.append(is_absent)
        gaps = np.array(patterns)[:, genes.used]
        if is_new:
            _require_likeness(select(aligned, genes.used), genes.detection[genes.used], gaps.sum(axis=0) == 0)
        if gaps.any():
            message = "Only some of the model's genes (%d%%) have values; the rest are imputed."
            logger.warning(message, 100 * (1 - gaps.mean(axis=1).max()))
        covered = 1 - (np.array(patterns) @ genes.share / (genes.share.sum() or 1))[pattern].clip(max=0.99)
        bases, gains = genes.scale.by_level(survey, shared, covered)
        filler = sparse.csr_array(np.where(gaps, np.float32(np.nan), np.float32(0)))[pattern]
        return cls(survey, Reader(genes, places, filler, covered, bases, gains))

    def on_scale(self, scale: Scale) -> Source:
        """This source, for a model that refines the scale on which it was opened."""
        read, genes = self.read, replace(self.read.genes, scale=scale)
        shared = _counted(self.survey.sample, genes, read.places)
        bases, gains = scale.by_level(self.survey, shared, read.covered)
        return Source(self.survey, replace(read, genes=genes, log_bases=bases, gains=gains))

    def map(self, function: Callable[..., Any], *aligned: Any) -> Any:
        """`function(values, *parts of aligned)` for every block, joined as by `Rows.map`."""
        return self.survey.rows.map(partial(_after, self.read, function), self.survey.levels, *aligned)

    def take(self, subset: np.ndarray) -> Block:
        """The values of some sorted rows."""
        survey = self.survey
        if np.array_equal(subset, survey.chosen):
            return compact(self.read(survey.sample, survey.levels[subset]))
        blocks = survey.rows.apply(partial(_after, self.read, compact), survey.levels[subset], subset=subset)
        return compact(stack(list(blocks)))


def _after(read: Reader, function: Callable[..., Any], block: Block, levels: np.ndarray, *parts: Any) -> Any:
    return function(read(block, levels), *parts)


def _counted(block: Block, genes: Genes, places: np.ndarray) -> Block:
    columns = np.sort(places[genes.counted])
    return select(block, columns[columns >= 0])


def _require_likeness(sample: Block, detection: np.ndarray, is_present: np.ndarray) -> None:
    ours, theirs = detection[is_present], detection_rates(sample)[is_present]
    # The rates tell nothing where they are all alike, or where a few rows or genes leave them to chance.
    if min(sample.shape[0], len(ours)) < 100 or ours.std() < 0.05 or not theirs.std():
        return
    if (likeness := np.corrcoef(ours, theirs)[0, 1]) < MIN_LIKENESS:
        raise ValueError(
            f"The genes that the new rows detect are not those that the reference detects (correlation "
            f"{likeness:.2f}). Check that the gene names belong to these columns, or match by another "
            f"column with {option('gene_symbols')}."
        )
