"""Opening an AnnData as a fitted model reads it, and adding its unseen levels to the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

import numpy as np
import pandas as pd
from anndata import AnnData

from adae._common import logger, require_key
from adae._data.columns import Column, read_column
from adae._data.groups import group_sizes, renumber
from adae._data.inputs import choose_matrix
from adae._data.rows import Rows
from adae._data.sampling import probed_budget, rows_for_each_level, sample_rows
from adae._data.source import Source
from adae._data.survey import SAMPLE_ROWS, Survey
from adae._model.model import Model, reads_levels
from adae._options import Composition
from adae._stages.base import Slots, Unseen, extend

ALIGNMENT_ROWS = 4000
#: The level of a query that has no batch column; later ones are numbered.
UNNAMED = "query"
#: A study's true mean varies by this share of the rows' variance, as when nine in ten are cases.
CASE_MIX = {"unknown": 0.5, "reference": 0.0}


@dataclass(frozen=True)
class Query:
    """The `confounders` are those that `obs` has or the model needs, with the levels that occur here."""

    adata: AnnData
    model: Model
    source: Source
    confounders: Sequence[Column]

    @classmethod
    def open(
        cls,
        adata: AnnData,
        model: Model,
        layer: str | None,
        rng: np.random.Generator,
        *,
        is_mapped: bool = False,
        size: int = SAMPLE_ROWS,
    ) -> Query:
        obsm = model.obsm if layer is None else None
        if layer is None and model.layer is not None and model.layer in getattr(adata, "layers", ()):
            layer = model.layer
        matrix, names = choose_matrix(adata, layer, obsm)
        if obsm is not None and len(names) != len(model.genes.names):
            raise ValueError(
                f"obsm[{obsm!r}] has {len(names)} columns, but the model reads {len(model.genes.names)}."
            )
        # A query's model remembers its column of names, which the reference need not have.
        gene_symbols = model.gene_symbols
        if gene_symbols is not None and obsm is None and (not is_mapped or gene_symbols in adata.var.columns):
            require_key(gene_symbols, adata.var.columns, "var")
            names = pd.Index(np.asarray(adata.var[gene_symbols], str))
        confounders = _confounders(adata, model, is_mapped=is_mapped)
        survey = Survey.of(Rows(matrix), adata.obs_names, names, confounders, rng, size)
        return cls(adata, model, Source.open(survey, model.genes, is_new=True), confounders)

    def codes(self) -> list[np.ndarray]:
        """The confounders in the model's design. A level that it lacks counts as missing."""
        if not self.confounders:
            return []
        pairs = zip(self.model.design.variables, self.model.design.extend(self.confounders)[1], strict=True)
        return [codes if v.levels is None else np.where(codes < v.width, codes, -1) for v, codes in pairs]

    def has_unseen_levels(self) -> bool:
        pairs = zip(self.confounders, self.codes(), strict=True)
        return any((column.known & (codes < 0)).any() for column, codes in pairs if column.levels)

    def aligned(
        self, composition: Composition, known: Column | None, rng: np.random.Generator, min_rows: int
    ) -> Query:
        """With the model extended to the levels of `min_rows` or more. What it knew does not change."""
        model = self.model
        if not reads_levels(model):
            return self
        columns = [
            _without_small_levels(*pair, min_rows)
            for pair in zip(self.confounders, self.codes(), strict=True)
        ]
        design, values, is_new = model.design.extend(columns)
        if not is_new.any():
            return self
        pairs = zip(model.design.variables, values, strict=True)
        rows = np.flatnonzero(
            np.any([codes >= v.width for v, codes in pairs if v.levels is not None], axis=0)
        )
        logger.info("Aligning %d unseen levels (%d rows) to the reference.", is_new.sum(), len(rows))
        survey = self.source.survey
        levels = renumber(survey.levels[rows])
        budget = 4 * probed_budget(self.source.take, survey.chosen)
        size, first = min(rows_for_each_level(levels, ALIGNMENT_ROWS), budget), None
        if known is not None:
            first = np.flatnonzero(known.known[rows])[: size // 2]
        chosen = sample_rows(levels, size, rng, first=first)
        rows, values = rows[chosen], [codes[rows[chosen]] for codes in values]
        unseen = Unseen(
            design.matrix(values, len(rows)),
            Slots.of(design, values, len(rows)),
            is_new,
            levels[chosen],
            None if known is None else known.take(rows),
            CASE_MIX[composition],
            model.settings.share_removed,
        )
        stages = extend(model.stages, self.source.take(rows), unseen)
        return replace(self, model=replace(model, design=design, stages=stages))


def _confounders(adata: AnnData, model: Model, *, is_mapped: bool) -> list[Column]:
    if not reads_levels(model) and (
        model.method == "autoencoder" or not set(model.confounders) <= set(adata.obs.columns)
    ):
        return []
    columns = []
    for variable in model.design.variables:
        if variable.name in adata.obs.columns or variable.levels is None:
            columns.append(column := read_column(adata.obs, variable.name, variable.levels is not None))
            if (n_missing := int((~column.known).sum())) and reads_levels(model):
                logger.warning(
                    "%d rows have no value for %r and are not corrected for it.", n_missing, column.name
                )
            continue
        names = (f"{UNNAMED} {number}" for number in range(1, variable.width + 2))
        level = next(name for name in names if name not in variable.levels)
        if is_mapped and variable.levels[-1].startswith(UNNAMED):
            level = variable.levels[-1]
        nearest = get_close_matches(variable.name, list(map(str, adata.obs.columns)), cutoff=0.6)
        hint = f" Rename {nearest[0]!r} if it holds the batches." if nearest else ""
        logger.warning("obs has no %r, so the rows are taken as one batch, %r.%s", variable.name, level, hint)
        columns.append(Column(variable.name, np.zeros(adata.n_obs, np.int32), (level,)))
    return columns


def _without_small_levels(column: Column, codes: np.ndarray, min_rows: int) -> Column:
    if column.levels is None:
        return column
    values = np.where((codes < 0) & (group_sizes(column.values + 1) < min_rows), -1, column.values)
    levels = tuple(column.levels[code] for code in np.unique(values[values >= 0]))
    return Column(column.name, renumber(values, keep_missing=True), levels)
