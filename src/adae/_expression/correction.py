"""Corrected values on the input's own scale, with its zeros, its range and its sums."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit, logit

from adae._data.columns import Column, read_column, without_level
from adae._data.design import Design
from adae._data.genes import select
from adae._data.groups import as_codes, group_means, indicator, renumber
from adae._data.rows import (
    BLOCK_VALUES,
    Block,
    dense,
    logged,
    per_value,
    row_totals,
    stack,
    stored_values,
    unlogged,
    with_values,
)
from adae._data.source import Reader
from adae._expression.effects import Factors, Observed, Shifts, kinds_of_rows
from adae._mapping.query import Query
from adae._metrics.fits import column_kinds
from adae._model.model import Model, embed_block
from adae._numerics.classes import distinct_classes
from adae._numerics.deviations import Deviations
from adae._numerics.effects import Covariates, Regression
from adae._numerics.linear import CPU, kmeans, nearest
from adae._numerics.protection import protected_covariates
from adae._stages.base import without_levels

N_STATES, ROWS_PER_STATE = 16, 100
#: No logit is taken of a proportion nearer than this to 0 or 1.
EDGE = 1e-6
#: The effects of the levels are held for as many genes at a time as give this many values.
BAND_VALUES = 2**24


@dataclass(frozen=True)
class Correction:
    """For one band of `genes`. `states` are centres in the embedding.

    Without negative input, zeros stay and no value goes below.
    """

    model: Model
    read: Reader
    genes: slice
    effects: Shifts | Factors
    states: np.ndarray | None
    has_floor: bool
    are_proportions: bool

    def __call__(self, block: Block, levels: np.ndarray, *codes: np.ndarray) -> Block:
        """The corrected band of these rows, sparse if the `block` is and its zeros stay."""
        height = max(1, BLOCK_VALUES // block.shape[1])
        if isinstance(self.effects, Shifts) and block.shape[0] > height:
            # A sparse block is tall; its dense temporaries must stay small.
            parts = [slice(start, start + height) for start in range(0, block.shape[0], height)]
            return stack([self(block[rows], levels[rows], *(c[rows] for c in codes)) for rows in parts])
        values, scale = self.on_log_scale(block, levels, *codes)[1], self.model.genes.scale
        if self.are_proportions:
            values = expit(values).clip(EDGE, 1 - EDGE)
        elif scale.total is not None:
            values = unlogged(values)
        elif scale.log_base is not None:
            values = logged(unlogged(values), np.full(len(levels), 1 / scale.gain))
            values = with_values(values, stored_values(values) / np.float32(np.log(scale.log_base)))
        if self.has_floor and isinstance(self.effects, Shifts):
            raw = dense(block[:, self.genes])
            values = np.where((raw == 0) | (self.are_proportions & (raw == 1)), raw, values.clip(0))
        return sparse.csr_array(values) if sparse.issparse(block) and self.has_floor else dense(values)

    def on_log_scale(self, block: Block, levels: np.ndarray, *codes: np.ndarray) -> tuple[Block, Block]:
        """The band before and after, on the scale on which the effects were estimated."""
        model, before = self.model, _logged(self.read, block, self.genes, levels, self.are_proportions)
        matrix, share = model.design.matrix(codes, len(levels)), model.settings.share_removed
        if isinstance(self.effects, Shifts):
            return dense(before), self.effects.remove(before, matrix, share)
        states = np.zeros(len(levels), int)
        if self.effects.local is not None and self.states is not None:
            states = nearest(_whole_embedding(model, self.read(block, levels), codes), self.states)
        return before, logged(self.effects.remove(unlogged(before), matrix, states, share), np.ones(1))


def corrected_values(query: Query, anchor: Query | None, rng: np.random.Generator) -> Block:
    """All rows and genes of the query. Counts keep each row's sum."""
    rows, aligned, bands = query.source.survey.rows, (query.source.survey.levels, *query.codes()), []
    for correction in corrections(query, anchor, rng):
        is_sparse = rows.is_sparse and correction.has_floor
        bands.append(
            stack(list(rows.apply(correction, *aligned))) if is_sparse else rows.map(correction, *aligned)
        )
    if len(bands) > 1:
        bands = [sparse.hstack(bands, "csr") if is_sparse else np.hstack(bands)]
    if query.model.genes.scale.total is not None:
        stored_values(bands[0])[:] *= per_value(
            bands[0], rows.map(row_totals) / (row_totals(bands[0]) + 1e-30)
        )
    return sparse.csr_matrix(bands[0]) if is_sparse else bands[0]


def corrections(query: Query, anchor: Query | None, rng: np.random.Generator) -> Iterator[Correction]:
    """For each band of genes in turn, towards the average of the `anchor`'s batches or else the query's."""
    parts = [query] if anchor is None else [query, anchor]
    model, survey, scale = query.model, query.source.survey, query.model.genes.scale
    has_floor = not any(part.source.survey.n_negative for part in parts)
    is_cells = model.settings.recipe == "cells"
    are_amounts = scale.are_counts or bool(scale.log_base)
    has_zeros = has_floor and not scale.zeros_are_missing and (are_amounts or sparse.issparse(survey.sample))
    takes_factors = is_cells and has_zeros
    are_proportions = has_floor and not are_amounts and not takes_factors and survey.extreme[0] <= 1

    logs, used_genes, columns = zip(
        *(_sample(part, survey.gene_names, are_proportions) for part in parts), strict=True
    )
    values, used = stack(list(logs)), stack(list(used_genes))
    codes = [np.concatenate(column) for column in zip(*columns, strict=True)]
    matrix = model.design.matrix(codes, values.shape[0])
    is_target = np.arange(values.shape[0]) >= values.shape[0] - logs[-1].shape[0]
    del logs, used_genes
    confounders = [Column(v.name, c, v.levels) for v, c in zip(model.design.variables, codes, strict=True)]
    protected, covariates = protected_covariates(used, _protected(parts), confounders, matrix, rng)
    shares = [] if covariates is None else _shares(protected, covariates)

    states, centres = np.zeros(len(is_target), int), None
    if is_cells:
        embedding = _whole_embedding(model, used, codes)
        states = kmeans(embedding, min(N_STATES, len(states) // ROWS_PER_STATE + 1), rng)
        centres = group_means(embedding, states)
    elif not protected and not model.design.is_continuous.any():
        classes = distinct_classes(Deviations.standardised(used), Regression(matrix), renumber(*codes), rng)
        states = states if classes is None else classes
    if states.any():
        own = Covariates.whole(indicator(states).toarray())
        covariates = Covariates(*map(np.hstack, zip(own, covariates, strict=True))) if covariates else own

    n_genes, height = values.shape[1], max(model.design.width, kinds_of_rows(matrix).max() + 1)
    for band in np.array_split(np.arange(n_genes), min(n_genes * height // BAND_VALUES + 1, n_genes)):
        genes = slice(band[0], band[-1] + 1)
        observed = Observed(values[:, genes], model.design, matrix, is_target)
        effects: Shifts | Factors
        if takes_factors:
            effects = Factors.estimate(observed._replace(values=unlogged(observed.values)), states, shares)
        else:
            effects = Shifts.estimate(observed, covariates, has_spread=not is_cells)
        yield Correction(model, query.source.read, genes, effects, centres, has_floor, are_proportions)


def _logged(read: Reader, block: Block, genes: slice, levels: np.ndarray, are_proportions: bool) -> Block:
    values = select(block, np.arange(block.shape[1])[genes])
    return (
        logit(dense(values).clip(EDGE, 1 - EDGE)) if are_proportions else read.logged(values, block, levels)
    )


def _sample(part: Query, names: pd.Index, are_proportions: bool) -> tuple[Block, Block, list[np.ndarray]]:
    """All genes in the order of `names`, the used genes, and the confounders."""
    survey = part.source.survey
    values = _logged(
        part.source.read, survey.sample, slice(None), survey.levels[survey.chosen], are_proportions
    )
    if not survey.gene_names.equals(names):
        values = values[:, survey.gene_names.get_indexer(names)]
    return values, part.source.take(survey.chosen), [column[survey.chosen] for column in part.codes()]


def _shares(protected: Sequence[Column], covariates: Covariates) -> list[tuple[float, np.ndarray]]:
    """Each column's supported share, and its values as codes."""
    ends = np.cumsum([variable.width for variable in Design.of(protected).variables])
    return [
        (covariates.share[end - 1], as_codes(c.values, 3)) for end, c in zip(ends, protected, strict=True)
    ]


def _whole_embedding(model: Model, used: Block, codes: Sequence[np.ndarray]) -> np.ndarray:
    """With all of each level's shift removed, whatever the strength: what is left would pass for biology."""
    if (share := model.settings.share_removed) < 1:
        shift = replace(model.stages[1], location=model.stages[1].location / share)  # type: ignore[type-var, attr-defined]
        model = replace(model, stages=(model.stages[0], shift, *without_levels(model.stages[2:])))
    return embed_block(model, CPU, used, *codes)


def _protected(parts: Sequence[Query]) -> list[Column]:
    """The fit's labels at the sampled rows, as the kinds they had."""
    columns, model = [], parts[0].model
    for name in model.labels:
        is_categorical, values = column_kinds(model).get(name), []
        for part in parts:
            chosen = part.source.survey.chosen
            if name in part.adata.obs.columns:
                column = read_column(part.adata.obs, name, is_categorical).take(chosen)
                values.append(np.asarray(column.as_series(), object))
            else:
                values.append(np.full(len(chosen), None))
        table = without_level(pd.DataFrame({name: np.concatenate(values)}), [name], model.unlabelled)
        columns.append(read_column(table, name, is_categorical))
    return columns
