"""Corrected values on the input's own scale, with its zeros, its range and its sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit, logit

from adae._common import MAX_VALUES
from adae._data.columns import Column, read_column, without_level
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
from adae._expression.effects import Factors, Observed, Shifts
from adae._mapping.query import Query
from adae._metrics.fits import column_kinds
from adae._model.model import Model, embed_block
from adae._numerics.classes import distinct_classes
from adae._numerics.deviations import Deviations
from adae._numerics.effects import Covariates, Regression
from adae._numerics.linear import CPU, kmeans, nearest
from adae._numerics.protection import protected_covariates

N_STATES, ROWS_PER_STATE = 16, 100
#: No logit is taken of a proportion nearer than this to 0 or 1.
EDGE = 1e-6


@dataclass(frozen=True)
class Correction:
    """`states` are centres in the embedding. Without negative input, zeros stay and none goes below."""

    model: Model
    read: Reader
    effects: Shifts | Factors
    states: np.ndarray | None
    has_floor: bool
    are_proportions: bool

    @classmethod
    def estimate(cls, query: Query, anchor: Query | None, rng: np.random.Generator) -> Correction:
        """Towards the average of the `anchor`'s batches, or else of the query's own."""
        parts, model, survey = (
            [query] if anchor is None else [query, anchor],
            query.model,
            query.source.survey,
        )
        if (size := 4 * model.design.width * survey.rows.n_columns) > 2 * MAX_VALUES:
            raise ValueError(
                f"The effects of {model.design.width:,} levels on {survey.rows.n_columns:,} genes would take "
                f"{size * 4 / 1e9:.1f} GB. Keep fewer genes, or fit a coarser confounder."
            )
        has_floor, scale = not any(part.source.survey.n_negative for part in parts), model.genes.scale
        are_proportions = has_floor and not scale.are_counts and not scale.log_base and survey.extreme[0] <= 1
        is_cells = model.settings.recipe == "cells"
        is_sparse = (
            is_cells
            and has_floor
            and not scale.zeros_are_missing
            and (scale.are_counts or sparse.issparse(survey.sample) or bool(scale.log_base))
        )
        correction = cls(model, query.source.read, None, None, has_floor, are_proportions and not is_sparse)  # type: ignore[arg-type]
        found = [correction._sample(part, survey.gene_names) for part in parts]
        values, used = (stack([part[i] for part in found]) for i in (0, 1))
        codes = [np.concatenate(column) for column in zip(*(part[2] for part in found), strict=True)]
        matrix = model.design.matrix(codes, values.shape[0])
        is_target = np.concatenate(
            [np.full(len(part.source.survey.chosen), part is parts[-1]) for part in parts]
        )
        confounders = [
            Column(v.name, column, v.levels) for v, column in zip(model.design.variables, codes, strict=True)
        ]
        protected, covariates = protected_covariates(used, _protected(parts), confounders, matrix, rng)

        states, centres = np.zeros(len(is_target), int), None
        if is_cells:
            embedding = _whole_embedding(model, used, codes)
            states = kmeans(embedding, min(N_STATES, len(states) // ROWS_PER_STATE + 1), rng)
            centres = group_means(embedding, states)
        elif not protected and not model.design.is_continuous.any():
            classes = distinct_classes(
                Deviations.standardised(used), Regression(matrix), renumber(*codes), rng
            )
            states = states if classes is None else classes
        if is_sparse:
            strata = renumber(states, *(as_codes(column.values, 3) for column in protected))
            effects = Factors.estimate(
                Observed(unlogged(values), model.design, matrix, is_target), states, strata
            )
            return replace(correction, effects=effects, states=centres)
        if states.any():
            own = Covariates.whole(indicator(states).toarray())
            covariates = (
                own if covariates is None else Covariates(*map(np.hstack, zip(own, covariates, strict=True)))
            )
        shifts = Shifts.estimate(
            Observed(values, model.design, matrix, is_target), covariates, has_spread=not is_cells
        )
        return replace(correction, effects=shifts)

    def __call__(self, block: Block, levels: np.ndarray, *codes: np.ndarray) -> Block:
        """The corrected rows, sparse if the `block` is and its zeros stay."""
        if isinstance(self.effects, Shifts) and block.shape[0] > (
            height := max(1, BLOCK_VALUES // block.shape[1])
        ):
            # A sparse block is tall; its dense temporaries must stay small.
            bands = [slice(start, start + height) for start in range(0, block.shape[0], height)]
            return stack([self(block[rows], levels[rows], *(c[rows] for c in codes)) for rows in bands])
        values, scale = self.on_log_scale(block, levels, *codes)[1], self.model.genes.scale
        if self.are_proportions:
            values = expit(values).clip(EDGE, 1 - EDGE)
        elif scale.total is not None:
            values = unlogged(values)
        elif scale.log_base is not None:
            values = logged(unlogged(values), np.full(len(levels), 1 / scale.gain))
            values = with_values(values, stored_values(values) / np.float32(np.log(scale.log_base)))
        if self.has_floor and isinstance(self.effects, Shifts):
            raw = dense(block)
            values = np.where((raw == 0) | (self.are_proportions & (raw == 1)), raw, values.clip(0))
        if scale.total is not None:
            values = with_values(
                values,
                stored_values(values) * per_value(values, row_totals(block) / (row_totals(values) + 1e-30)),
            )
        return sparse.csr_array(values) if sparse.issparse(block) and self.has_floor else dense(values)

    def on_log_scale(self, block: Block, levels: np.ndarray, *codes: np.ndarray) -> tuple[Block, Block]:
        """The rows before and after, on the scale on which the effects were estimated."""
        model, before = self.model, self._logged(self.read, block, levels)
        matrix, share = model.design.matrix(codes, len(levels)), model.settings.share_removed
        if isinstance(self.effects, Shifts):
            return dense(before), self.effects.remove(before, matrix, share)
        states = np.zeros(len(levels), int)
        if self.effects.local is not None and self.states is not None:
            states = nearest(_whole_embedding(model, self.read(block, levels), codes), self.states)
        return before, logged(self.effects.remove(unlogged(before), matrix, states, share), np.ones(1))

    def _logged(self, read: Reader, block: Block, levels: np.ndarray) -> Block:
        return (
            logit(dense(block).clip(EDGE, 1 - EDGE))
            if self.are_proportions
            else read.logged(block, block, levels)
        )

    def _sample(self, part: Query, names: pd.Index) -> tuple[Block, Block, list[np.ndarray]]:
        """All genes in the order of `names`, the used genes, and the confounders."""
        survey, read = part.source.survey, part.source.read
        values = self._logged(read, survey.sample, survey.levels[survey.chosen])
        if not survey.gene_names.equals(names):
            values = values[:, survey.gene_names.get_indexer(names)]
        return values, part.source.take(survey.chosen), [column[survey.chosen] for column in part.codes()]


def _whole_embedding(model: Model, used: Block, codes: Sequence[np.ndarray]) -> np.ndarray:
    """With all of each level's shift removed, whatever the strength: what is left would pass for biology."""
    if (share := model.settings.share_removed) < 1:
        shift = replace(model.stages[1], location=model.stages[1].location / share)  # type: ignore[type-var, attr-defined]
        model = replace(model, stages=(model.stages[0], shift, *model.stages[2:4]))
    return embed_block(model, CPU, used, *codes)


def _protected(parts: Sequence[Query]) -> list[Column]:
    """The fit's labels at the sampled rows, as the kinds they had."""
    columns, model = [], parts[0].model
    for name in model.labels:
        is_categorical, values = column_kinds(model).get(name), []
        for part in parts:
            chosen = part.source.survey.chosen
            has_column = name in part.adata.obs.columns
            column = read_column(part.adata.obs, name, is_categorical).take(chosen) if has_column else None
            values.append(
                np.full(len(chosen), None) if column is None else np.asarray(column.as_series(), object)
            )
        table = without_level(pd.DataFrame({name: np.concatenate(values)}), [name], model.unlabelled)
        columns.append(read_column(table, name, is_categorical))
    return columns
