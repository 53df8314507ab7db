"""From a matrix of any size to its genes, its settings and a bounded pool of rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from adae._common import logger
from adae._core.sampling import novel_rows, sample_rows
from adae._core.settings import Settings, choose_settings
from adae._data.columns import Column
from adae._data.design import joint_levels
from adae._data.genes import SHALLOW_GENE_LIMIT, Genes, gene_shares, variable_genes
from adae._data.rows import Block, Rows
from adae._data.scale import Scale
from adae._data.survey import one_layout, rows_within_budget, sample, survey
from adae._options import Options

MIN_ROWS = 4
PILOT_ROWS, SELECTION_ROWS = 3000, 20_000
POOL_ROWS, POOL_ROWS_PER_LEVEL = 60_000, 100
TRAINING_ROWS = {"cells": 4000}
DEFAULT_TRAINING_ROWS, MIN_SAMPLE_ROWS = 10_000, 500
MAX_TRAINING_VALUES = 2**25


@dataclass(frozen=True)
class Pool:
    """Log-scale `values` of the used genes at `rows`, and which of those rows the network trains on."""

    genes: Genes
    settings: Settings
    rows: np.ndarray
    values: Block
    training: np.ndarray


def prepare(
    rows: Rows,
    names: pd.Index,
    mask: np.ndarray | None,
    confounders: Sequence[Column],
    label: Column | None,
    options: Options,
    rng: np.random.Generator,
) -> Pool:
    if rows.n_rows < MIN_ROWS:
        raise ValueError(f"The input has {rows.n_rows} rows; a fit needs at least {MIN_ROWS}.")
    levels = joint_levels(confounders, rows.n_rows)
    selects = mask is None and options.preset is None and rows.n_columns > SHALLOW_GENE_LIMIT
    budget = max(rows_within_budget(rows.take(np.arange(min(64, rows.n_rows)))), 100)
    pilot_rows = sample_rows(levels, min(budget, SELECTION_ROWS if selects else PILOT_ROWS), rng)
    surveyed = survey(rows, names, pilot_rows)
    scale = Scale.detect(surveyed.sample, options.normalize)
    surveyed.require_fit_for(scale)
    if scale.total is not None:
        logger.info(
            "The input is read as counts: rows are scaled to a total of %g, then logged.", scale.total
        )
    if selects:
        used = variable_genes(scale.apply(surveyed.sample), levels[pilot_rows])
        logger.info("Using the %d of %d genes that vary most within batches.", len(used), rows.n_columns)
    else:
        used = np.arange(rows.n_columns) if mask is None else np.flatnonzero(mask)
    share = gene_shares(surveyed.sample) if scale.total is not None else np.zeros(rows.n_columns, np.float32)
    genes = Genes(
        tuple(map(str, names)), used, share, scale, options.method == "metcc" and bool(options.preset)
    )
    pilot = one_layout(genes.reader()(surveyed.sample))
    del surveyed
    has_continuous = not all(column.is_categorical for column in confounders)
    settings = choose_settings(options, rows.n_rows, pilot, levels[pilot_rows], has_continuous, rng)

    n_training = TRAINING_ROWS.get(settings.recipe, DEFAULT_TRAINING_ROWS)
    n_training = n_pool = max(min(n_training, MAX_TRAINING_VALUES // len(used)), MIN_SAMPLE_ROWS)
    if settings.recipe == "cells":
        wanted = max(POOL_ROWS, POOL_ROWS_PER_LEVEL * (int(levels.max()) + 1))
        n_pool = max(min(wanted, 2 * rows_within_budget(pilot)), n_training)
    if label is None:
        pool_rows = sample_rows(levels, n_pool, rng)
    else:
        pool_rows = np.flatnonzero(label.known)
        pool_rows = pool_rows[sample_rows(label.values[pool_rows], n_pool, rng)]
        # Unlabelled rows fill what room is left: they still shape the principal components.
        pool_rows = sample_rows(levels, n_pool, rng, first=pool_rows)
    values = pilot if np.array_equal(pool_rows, pilot_rows) else sample(rows, genes.reader(), pool_rows)
    novel = novel_rows(values, rng) if len(pool_rows) > n_training else None
    return Pool(
        genes, settings, pool_rows, values, sample_rows(levels[pool_rows], n_training, rng, first=novel)
    )
