"""A query's embedding and novelty, in one streamed pass."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from adae._data.rows import Block
from adae._data.sampling import sample_rows
from adae._mapping.novelty import ROWS_PER_GROUP, SAMPLE_ROWS, Groups, as_novelty
from adae._mapping.query import Query
from adae._model.model import Model, embed_block, judged_genes, reads_levels
from adae._numerics.linear import CPU

#: From a block's values, its embedding, its joint levels and its confounders to its novelty.
Scorer = Callable[..., np.ndarray]


def embed_and_score(
    query: Query, device: torch.device, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The novelty is NaN for a model of format 1, which holds no centroids to judge by."""
    model, survey = query.model, query.source.survey
    codes, scorer = query.codes() if reads_levels(model) else [], partial(_score_rows, model)
    if (
        model.reference is not None
        and model.settings.recipe == "cells"
        and survey.rows.n_rows >= ROWS_PER_GROUP
    ):
        rows = sample_rows(survey.levels, SAMPLE_ROWS, rng)
        values, n_levels = query.source.take(rows), int(survey.levels.max()) + 1
        embedding = embed_block(model, CPU, values, *(column[rows] for column in codes))
        groups, *misfits = model.reference.misfit_of_cells(
            values, embedding, survey.levels[rows], n_levels, rng
        )
        scorer = partial(
            _score_cells, groups, *(as_novelty(misfit, model.reference.usual_of_groups) for misfit in misfits)
        )
    device = CPU if survey.rows.is_distributed else device
    embedding, novelty = query.source.map(
        partial(_embed_and_score, model, device, scorer), survey.levels, *codes
    )
    return embedding, novelty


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
    return as_novelty(
        reference.misfit_of_rows(judged_genes(model, values, codes), embedding), reference.usual_of_rows
    )
