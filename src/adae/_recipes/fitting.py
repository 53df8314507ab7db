"""From a matrix of any size to a model: choose the scale, genes and recipe, and fit a sample."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from adae._common import option
from adae._data.columns import Column
from adae._data.design import Design
from adae._data.genes import SHALLOW_GENE_LIMIT, Genes, select
from adae._data.rows import Block, Rows, compact
from adae._data.sampling import rows_within_budget, sample_rows
from adae._data.scale import Scale
from adae._data.source import Source
from adae._data.survey import SAMPLE_ROWS, Survey
from adae._mapping.novelty import Reference
from adae._model.model import Model, embed_block, judged_genes, reads_levels
from adae._numerics.linear import CPU
from adae._numerics.protection import protected_covariates
from adae._options import Options, Settings
from adae._recipes import cells, cohort, metcc, paper
from adae._recipes.choice import choose_settings
from adae._recipes.sample import Fitted, Sample, rows_to_learn_from
from adae._stages.projection import Projection

MIN_ROWS = 4
SELECTION_ROWS, REFERENCE_ROWS = 20_000, 8000
#: Cells are learnt from up to this many rows, in up to this many times the memory of another sample.
MAX_CELLS, CELL_BUDGETS = 150_000, 4
MAX_SAMPLES, MIN_SAMPLE_ROWS, SAMPLE_VALUES = 10_000, 500, 2**25
#: The dense tables of a fit have up to this many rows, and a column for each gene.
TABLE_ROWS, MAX_TABLE_VALUES = 1200, 100_000_000

RECIPES: dict[str, Callable[[Sample], Fitted]] = {
    "cells": cells.fit,
    "cohort": cohort.fit,
    "paper": paper.fit,
    "metcc": metcc.fit,
    "metcc_paper": metcc.fit,
}


def open_training_rows(
    rows: Rows,
    row_names: pd.Index,
    gene_names: pd.Index,
    mask: np.ndarray | None,
    confounders: Sequence[Column],
    options: Options,
    rng: np.random.Generator,
) -> tuple[Source, Settings]:
    if rows.n_rows < MIN_ROWS:
        raise ValueError(f"The input has {rows.n_rows} rows; a fit needs at least {MIN_ROWS}.")
    if mask is None and options.preset:
        mask = np.ones(rows.n_columns, bool)
    height = max(min(rows.n_rows, TABLE_ROWS), Design.of(confounders).width)
    if mask is not None and height * mask.sum() > MAX_TABLE_VALUES:
        raise ValueError(
            f"{mask.sum():,} genes are too many to fit on; with these rows and levels the limit is "
            f"{MAX_TABLE_VALUES // height:,}. Choose fewer with {option('mask_var')}, or let the model."
        )
    selects = mask is None and rows.n_columns > SHALLOW_GENE_LIMIT
    survey = Survey.of(
        rows, row_names, gene_names, confounders, rng, SELECTION_ROWS if selects else SAMPLE_ROWS
    )
    genes = Genes.choose(survey, Scale.detect(survey.sample, options.normalize, rows.n_rows), mask)
    genes = replace(genes, standardize_rows=options.method == "metcc" and bool(options.preset))
    source = Source.open(survey, genes, is_new=False)
    settings = choose_settings(options, rows.n_rows, source.take(survey.chosen), survey.levels[survey.chosen])
    if settings.recipe == "cells":
        scale = genes.scale.for_cells(survey, select(survey.sample, genes.counted))
        source = source.on_scale(scale)
    return source, settings


def log_values(
    matrix: Block,
    row_names: pd.Index,
    gene_names: pd.Index,
    mask: np.ndarray | None,
    rng: np.random.Generator,
    *,
    normalize: bool | None = None,
    fitted: np.ndarray | slice = slice(None),
    confounders: Sequence[Column] = (),
    standardize_rows: bool = False,
) -> Block:
    """All rows of a small `matrix` on the usual log scale, in the genes that the `fitted` rows choose."""
    columns = [column.take(fitted) for column in confounders]
    survey = Survey.of(Rows(matrix[fitted]), row_names[fitted], gene_names, columns, rng, SELECTION_ROWS)
    genes = Genes.choose(survey, Scale.detect(survey.sample, normalize), mask)
    if survey.rows.n_rows < matrix.shape[0]:  # the other rows may be of batches with gaps of their own
        survey = Survey.of(Rows(matrix), row_names, gene_names, confounders, rng, SELECTION_ROWS)
    read = Source.open(survey, replace(genes, standardize_rows=standardize_rows), is_new=False).read
    return compact(read(matrix, survey.levels))


def draw_sample(
    source: Source,
    settings: Settings,
    method: str,
    protected: Sequence[Column],
    label: Column | None,
    rng: np.random.Generator,
    device: torch.device,
) -> tuple[Sample, np.ndarray]:
    """The recipe's sample, and its rows in the source."""
    survey = source.survey
    size = int(np.clip(SAMPLE_VALUES // len(source.read.genes.used), MIN_SAMPLE_ROWS, MAX_SAMPLES))
    if settings.recipe == "cells":
        size = min(
            MAX_CELLS,
            CELL_BUDGETS * rows_within_budget(source.take(survey.chosen[:: len(survey.chosen) // 200 + 1])),
        )
    rows = rows_to_learn_from(survey.levels, label, size, size if method == "metcc" else size // 2, rng)
    values, design = source.take(rows), Design.of(survey.confounders)
    # Without an adversary the confounders are only recorded.
    confounders = [] if method == "autoencoder" else [column.take(rows) for column in survey.confounders]
    protected = [column.take(rows) for column in protected]
    label = None if label is None else label.take(rows)
    classes = next((column for column in (*protected, label) if column and column.is_categorical), None)
    matrix = design.matrix([column.values for column in confounders], len(rows))
    protected, covariates = protected_covariates(values, protected, confounders, matrix, rng)
    return Sample(
        values, design, confounders, protected, covariates, label, classes, settings, rng, device
    ), rows


def fit_model(
    source: Source,
    settings: Settings,
    method: str,
    protected: Sequence[Column],
    label: Column | None,
    rng: np.random.Generator,
    device: torch.device,
    on_projection: Callable[[Projection], None],
) -> Model:
    sample, rows = draw_sample(source, settings, method, protected, label, rng, device)
    stages, history, settings = RECIPES[settings.recipe](replace(sample, on_projection=on_projection))
    seen = [*([label] if label else []), *protected]
    model = Model(
        method=method,
        settings=settings,
        genes=source.read.genes,
        design=sample.design,
        stages=tuple(stages),
        history=history,
        labels=tuple(column.name for column in seen),
        continuous_labels=tuple(column.name for column in seen if not column.is_categorical),
        fingerprints=np.unique(source.survey.rows.map(source.read.fingerprints, subset=rows))
        if seen
        else None,
    )
    levels = source.survey.levels[rows]
    sample = sample.take(chosen := sample_rows(levels, REFERENCE_ROWS, rng))
    codes = [column.values for column in sample.confounders] if reads_levels(model) else []
    values = judged_genes(model, sample.values, codes)
    embedding = embed_block(model, CPU, sample.values, *codes)
    return replace(
        model, reference=Reference.of(values, embedding, levels[chosen], settings.recipe == "cells", rng)
    )
