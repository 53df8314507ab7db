"""A query's embedding and novelty, in one streamed pass."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from adae._data.rows import Block
from adae._data.sampling import sample_rows
from adae._mapping.novelty import ROWS_PER_GROUP, SAMPLE_ROWS, STEEPNESS, Groups, as_novelty
from adae._mapping.query import Query
from adae._model.model import Model, embed_block, judged_genes, projection, reads_levels
from adae._numerics.linear import CPU, squared_lengths
from adae._stages.level_shift import LevelShift
from adae._stages.location_scale import LocationScale

#: Shuffled counts get a gain of 0.2 to 0.3; other species and a tenth of the depth get 0.4 to 0.7.
HALF_NOVEL_GAIN = 0.25
#: From a block's values, its embedding, its joint levels and its confounders to its novelty.
Scorer = Callable[..., np.ndarray]


def embed_and_score(
    query: Query, device: torch.device, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The novelty is NaN for a model of format 1, which holds no centroids to judge by."""
    model, survey = query.model, query.source.survey
    codes, scorer = query.codes() if reads_levels(model) else [], partial(_score_rows, model)
    are_cells = model.settings.recipe == "cells" and survey.rows.n_rows >= ROWS_PER_GROUP
    if (reference := model.reference) is not None and are_cells:
        rows = sample_rows(survey.levels, SAMPLE_ROWS, rng)
        values, n_levels = query.source.take(rows), int(survey.levels.max()) + 1
        levels, sampled = survey.levels[rows], [column[rows] for column in codes]
        embedding = embed_block(model, CPU, values, *sampled)
        groups, *misfits = reference.misfit_of_cells(values, embedding, levels, n_levels, rng)
        by_group, by_level = (as_novelty(misfit, reference.usual_of_groups) for misfit in misfits)
        by_level[levels] = np.maximum(by_level[levels], _faintness(model, sampled, len(rows)))
        scorer = partial(_score_cells, groups, by_group, by_level)
    device = CPU if survey.rows.is_distributed else device
    return query.source.map(partial(_embed_and_score, model, device, scorer), survey.levels, *codes)


def _faintness(model: Model, codes: list[np.ndarray], n_rows: int) -> np.ndarray:
    """The novelty that a level's gain implies: restoring so little structure only inflates noise."""
    for stage in model.stages:
        if isinstance(stage, LevelShift) and stage.log_gain is not None:
            gains = np.exp(model.design.matrix(codes, n_rows) @ stage.log_gain[:, 0])
            return (gains < 1) / (1 + (gains / HALF_NOVEL_GAIN) ** STEEPNESS)
    return np.zeros(n_rows)


def _embed_and_score(
    model: Model, device: torch.device, scorer: Scorer, values: Block, levels: np.ndarray, *codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    embedding = embed_block(model, device, values, *codes)
    return embedding, scorer(values, embedding, levels, *codes)


def _score_cells(
    groups: Groups,
    by_group: np.ndarray,
    by_level: np.ndarray,
    values: Block,
    _: np.ndarray,
    levels: np.ndarray,
    *__: np.ndarray,
) -> np.ndarray:
    return np.maximum(by_group[groups.of(values, levels)], by_level[levels])


def _score_rows(
    model: Model, values: Block, embedding: np.ndarray, _: np.ndarray, *codes: np.ndarray
) -> np.ndarray:
    if (reference := model.reference) is None:
        return np.full(len(embedding), np.nan, np.float32)
    usual = np.tile(reference.usual_of_rows, (len(embedding), 1))
    if isinstance(first := projection(model), LocationScale):
        # A row whose level is unknown still has its batch effect, so as much misfit again is usual.
        variables = model.design.variables
        effects = np.split(first.location, np.cumsum([variable.width for variable in variables]))
        for variable, column, effect in zip(variables, codes, effects, strict=False):
            if variable.levels is not None and (is_unknown := column < 0).any():
                sizes = [squared_lengths(e).sum() for e in (effect * reference.weight, effect @ first.matrix)]
                usual[is_unknown] += (
                    np.array(sizes) * (len(effect) + 1) / max(len(effect) ** 2 - len(effect), 1)
                )
    return as_novelty(reference.misfit_of_rows(judged_genes(model, values, codes), embedding), usual)
