"""Adding unseen levels to a fitted model, without labels and without touching what it knows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from adae._common import logger
from adae._core import closing
from adae._core.adjustment import Adjustment, gene_locations, gene_spreads, widen
from adae._core.effects import level_effects
from adae._core.embedding import Embedder, Projector, tensor_slots
from adae._core.fitting import CLOSING_ROWS
from adae._core.landmarks import place
from adae._core.preparation import MAX_TRAINING_VALUES, POOL_ROWS_PER_LEVEL
from adae._core.sampling import sample_rows
from adae._data.columns import Column
from adae._data.design import joint_levels
from adae._data.genes import Reader
from adae._data.rows import Block, Rows, dense
from adae._model.model import Model


def with_unseen_levels(
    model: Model, rows: Rows, read: Reader, confounders: Sequence[Column], rng: np.random.Generator
) -> tuple[Model, list[np.ndarray]]:
    """The model extended to the levels of `confounders`, and their values in its design."""
    assert model.adjustment is not None
    design, values, is_new = model.design.extend(confounders)
    if not is_new.any():
        return model, values
    is_unseen = np.zeros(rows.n_rows, bool)
    for variable, codes in zip(model.design.variables, values, strict=True):
        if variable.levels is not None:
            is_unseen |= codes >= variable.width
    logger.info("Aligning %d unseen levels (%d rows) to the reference.", is_new.sum(), is_unseen.sum())
    side = model.encoder.side
    adjustment = model.adjustment.widened(is_new)
    model = replace(
        model,
        design=design,
        adjustment=adjustment,
        closing=tuple(closing.widened(step, is_new) for step in model.closing),
        encoder=replace(model.encoder, side=None if side is None else widen(side, is_new)),
    )

    unseen = np.flatnonzero(is_unseen)
    levels = joint_levels([column.take(unseen) for column in confounders], len(unseen))
    size = max(CLOSING_ROWS, POOL_ROWS_PER_LEVEL * int(is_new.sum()))
    by_gene = adjustment.spread is not None
    chosen = sample_rows(
        levels, min(size, MAX_TRAINING_VALUES // len(read.present)) if by_gene else size, rng
    )
    subset, levels = unseen[chosen], levels[chosen]
    sampled = [column[subset] for column in values]
    matrix, slots = design.matrix(sampled), tensor_slots(design, sampled)
    new = matrix[:, np.flatnonzero(is_new)]

    if by_gene:
        block = rows.map(lambda block: dense(read(block)), subset=subset)
        _place_samples(model, adjustment, block, read.present, matrix, is_new, levels)
        features = Projector(model.features, adjustment, read.present)(block, slots)
    else:
        project = Projector(model.features, None, read.present)
        points = (
            rows.map(lambda block: project(read(block)).numpy(), subset=subset) - matrix @ adjustment.location
        )
        landmark, weights = place(points, levels, adjustment.landmarks, adjustment.reach)
        effects = level_effects(new, points - adjustment.landmarks[landmark], weights=weights)
        adjustment.location[is_new] = model.settings.share_removed * effects
        features = torch.from_numpy(points - new @ adjustment.location[is_new])

    # Centring a cohort's embedding once more would undo the allowance made for its classes.
    for done, step in enumerate(() if by_gene and len(adjustment.landmarks) > 1 else model.closing, start=1):
        so_far = Embedder(replace(model, closing=model.closing[:done], damping=None))
        embedding = so_far.encode(features, slots).numpy()
        fitted = closing.fit_pass(
            embedding, new, step.centres, model.settings.share_removed, means=step.means
        )
        step.shifts[is_new] = fitted.shifts
    return model, values


def _place_samples(
    model: Model,
    adjustment: Adjustment,
    block: np.ndarray,
    present: np.ndarray,
    matrix: Block,
    is_new: np.ndarray,
    levels: np.ndarray,
) -> None:
    """Fill in the new levels' location and spread, gene by gene, around the classes their samples fall in."""
    assert adjustment.spread is not None and adjustment.variance is not None
    deviations = np.full((len(block), len(present)), np.nan, np.float32)
    deviations[:, present] = block
    is_missing = np.isnan(deviations)
    deviations = np.nan_to_num(deviations - model.features.mean - matrix @ adjustment.location)
    projection, new = model.features.projection() * present[:, None], matrix[:, np.flatnonzero(is_new)]
    classes = place(
        deviations @ projection, levels, adjustment.landmarks @ projection, adjustment.reach
    ).landmark
    deviations = np.where(is_missing, 0, deviations - adjustment.landmarks[classes])
    location = gene_locations(new, deviations, is_missing, None)
    known_variance = adjustment.variance * (1 + matrix @ adjustment.spread).clip(0.1)
    spread = gene_spreads(new, deviations - new @ location, is_missing, known_variance)
    adjustment.location[is_new] = model.settings.share_removed * location
    adjustment.spread[is_new] = model.settings.share_removed * spread
