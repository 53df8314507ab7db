"""A query's embedding and novelty, in one streamed pass."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from adae._data.rows import Block
from adae._data.sampling import sample_rows
from adae._mapping.novelty import (
    GROUP_STEEPNESS,
    GROUP_WEIGHTS,
    HALF_NOVEL,
    ROW_WEIGHTS,
    ROWS_PER_GROUP,
    SAMPLE_ROWS,
    Groups,
    as_novelty,
)
from adae._mapping.query import Query
from adae._model.model import Model, embed_block, judged_genes, projection, reads_levels
from adae._numerics.linear import CPU

#: Restoring little structure only inflates noise. Shuffled counts get a gain of 0.2 to 0.4, and a tenth of
#: the depth 0.5 to 0.7.
HALF_NOVEL_GAIN = 0.3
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
        groups, members, misfit = reference.misfit_of_cells(values, embedding, levels, n_levels, rng)
        by_group = (misfit / reference.usual_of_groups @ GROUP_WEIGHTS.T).astype(np.float32)
        misplacement = reference.misplacement_of_levels(embedding, members, levels, n_levels)
        by_level = as_novelty(misplacement / reference.usual_of_groups[1])
        design = model.design.matrix(sampled, len(rows))
        gains = np.prod([stage.gains(design) for stage in model.stages], axis=0)
        faintness = (gains < 1) * as_novelty(HALF_NOVEL * HALF_NOVEL_GAIN / gains)
        by_level[levels] = np.maximum(by_level[levels], faintness)
        scorer = partial(_score_cells, groups, by_group, by_level)
    device = CPU if survey.rows.is_distributed else device
    return query.source.map(partial(_embed_and_score, model, device, scorer), survey.levels, *codes)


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
    own = as_novelty(groups.average(by_group, values, levels).max(axis=1), GROUP_STEEPNESS)
    return own + (1 - own) * by_level[levels]


def _score_rows(
    model: Model, values: Block, embedding: np.ndarray, _: np.ndarray, *codes: np.ndarray
) -> np.ndarray:
    if (reference := model.reference) is None:
        return np.full(len(embedding), np.nan, np.float32)
    usual, start = np.tile(reference.usual_of_rows, (len(embedding), 1)), 0
    for variable, column in zip(model.design.variables, codes, strict=False):
        if variable.levels is not None and (is_unknown := column < 0).any():
            # A row whose level is unknown still has its batch effect, so as much misfit again is usual.
            levels = slice(start, start + variable.width)
            usual[is_unknown] += projection(model).unknown_effect(levels, reference.weight)
        start += variable.width
    misfit = reference.misfit_of_rows(judged_genes(model, values, codes), embedding)
    return as_novelty((ROW_WEIGHTS * misfit / usual).max(axis=1))
