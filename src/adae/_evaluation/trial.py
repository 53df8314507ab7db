"""A bounded sample of the data, and the folds in which methods are compared on it."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique

from adae._common import Keys, Seed, as_list, logger
from adae._data.columns import (
    Column,
    read_column,
    read_columns,
    require_one_role,
    require_variation,
    without_level,
)
from adae._data.design import joint_levels
from adae._data.groups import renumber
from adae._data.inputs import MaskVar, choose_genes, choose_matrix
from adae._data.rows import Rows, dense
from adae._data.sampling import probed_budget, sample_rows
from adae._evaluation.prediction import draw_folds
from adae._options import Composition, require_composition
from adae._recipes.fitting import log_values
from adae._runtime import Device

MIN_ROWS, MAX_ROWS = 20, 5000
ROWS_PER_LEVEL = 50
#: A trial keeps every gene, so it may take this many times the memory of a fit's sample.
BUDGETS = 4


class Trial:
    """Raw `values` and columns of the sampled rows, out of `n_rows` in all.

    It takes the arguments of an evaluation function by name, and ignores those that it does not know.
    """

    def __init__(
        self,
        *,
        adata: AnnData,
        confounder: Keys | None,
        label: Keys | None,
        protect: Keys | None,
        groups: str | None,
        unlabelled: object,
        categorical: Keys | None,
        continuous: Keys | None,
        normalize: bool | None,
        layer: str | None,
        obsm: str | None,
        mask_var: MaskVar,
        rng: Seed,
        device: Device,
        n_folds: int,
        composition: Composition = "unknown",
        held_out: Sequence[str] | None = None,
        **_: Any,
    ) -> None:
        require_composition(composition)
        matrix, names = choose_matrix(adata, layer, obsm)
        rows = Rows(matrix)
        if rows.n_rows < MIN_ROWS:
            raise ValueError(f"The input has {rows.n_rows} rows; holding some out needs at least {MIN_ROWS}.")
        self.n_rows, self.n_folds = rows.n_rows, n_folds
        self.names = make_index_unique(names.astype(str))
        self.mask = choose_genes(adata, mask_var, obsm)
        self.normalize = normalize if obsm is None else bool(normalize)
        self.composition, self.device = composition, device
        self.rng = np.random.default_rng(rng)

        def read(table: pd.DataFrame, keys: Keys | None, role: str) -> list[Column]:
            columns = read_columns(table, keys, categorical=categorical, continuous=continuous)
            for column in columns:
                require_variation(column, role)
            return columns

        require_one_role(confounder, label, "the label")
        named = [key for keys in (label, protect, categorical, continuous) for key in as_list(keys)]
        labelled = without_level(adata.obs, named, unlabelled)
        confounders = read(adata.obs, confounder, "confounder")
        labels = read(labelled, label, "label")
        protected = read(labelled, protect, "protected column")

        chosen = _choose_rows(rows, confounders, labels, held_out or (), self.rng)
        self.values = rows.take(chosen)
        self.confounders = [column.take(chosen) for column in confounders]
        self.labels = [column.take(chosen) for column in labels]
        self.protected = [column.take(chosen) for column in protected]
        self.subjects = None if groups is None else read_column(adata.obs, groups, True).values[chosen]
        for column in self.labels:
            _require_folds(column, n_folds)

    def folds(self, target: np.ndarray, rng: np.random.Generator, rows: Any = slice(None)) -> np.ndarray:
        """A fold for each of `rows`, spread evenly over the `target`. A subject's rows share theirs."""
        if self.subjects is None:
            return draw_folds(target[rows], self.n_folds, rng)
        subjects = self.subjects[rows]
        # A row without a subject stands alone.
        subjects = np.where(subjects < 0, -1 - np.arange(len(subjects)), subjects)
        _, first, codes = np.unique(subjects, return_index=True, return_inverse=True)
        if len(first) < self.n_folds:
            raise ValueError(
                f"groups= names {len(first)} subjects here, but {self.n_folds} folds need as many."
            )
        return draw_folds(target[rows][first], self.n_folds, rng)[codes]

    def log_values(self, fitted: np.ndarray, seed: int, *, standardize_rows: bool = False) -> np.ndarray:
        """All rows on the log scale, in the genes that a fit to the `fitted` rows would use.

        Standardised rows are those of METCC's paper, which uses every gene.
        """
        values = log_values(
            self.values,
            pd.RangeIndex(len(fitted)),
            self.names,
            np.ones(len(self.names), bool) if standardize_rows and self.mask is None else self.mask,
            np.random.default_rng(seed),
            normalize=self.normalize,
            fitted=fitted,
            confounders=self.confounders,
            standardize_rows=standardize_rows,
        )
        return dense(values)

    def with_values(self, values: np.ndarray) -> Trial:
        """The same rows with other log values, every gene of which is used."""
        trial = copy(self)
        trial.values, trial.normalize = values, False
        trial.names = pd.RangeIndex(values.shape[1]).astype(str)
        trial.mask = np.ones(values.shape[1], bool)
        return trial

    def as_anndata(self, rows: np.ndarray, columns: Sequence[Column]) -> AnnData:
        obs = {column.name: column.take(rows).as_series() for column in columns}
        row_names = np.flatnonzero(rows).astype(str)
        return AnnData(self.values[rows], pd.DataFrame(obs, row_names), pd.DataFrame(index=self.names))


def _require_folds(label: Column, n_folds: int) -> None:
    """Refuse a label that could not be learned and scored in every fold."""
    known = label.values[label.known]
    if len(known) < MIN_ROWS or (label.is_categorical and np.sum(np.bincount(known) >= n_folds) < 2):
        raise ValueError(
            f"The label {label.name!r} has too few rows to hold some out: {len(known)} have a value. It "
            f"takes {MIN_ROWS}, and where they are classes, two classes of {n_folds} rows. Label more rows "
            "or merge classes."
        )


def _choose_rows(
    rows: Rows,
    confounders: Sequence[Column],
    labels: Sequence[Column],
    needed_levels: Sequence[str],
    rng: np.random.Generator,
) -> np.ndarray:
    """Labelled rows first, and no level starved. Of very many levels, only as many as get enough rows."""
    n_rows = rows.n_rows
    budget = BUDGETS * probed_budget(rows.take, range(n_rows))
    size = int(np.clip(budget, MIN_ROWS, MAX_ROWS))
    if n_rows <= size:
        return np.arange(n_rows)
    logger.warning("The scores are those of a sample of %d of the %d rows.", size, n_rows)
    levels = joint_levels(confounders, n_rows)
    is_labelled = np.any([np.zeros(n_rows, bool), *(label.known for label in labels)], axis=0)

    # The needed levels come first, then those with a labelled row, then the others, each in random order.
    rank = rng.random(levels.max() + 1)
    rank[levels[is_labelled]] -= 1
    for column in confounders:
        codes = [code for code, level in enumerate(column.levels or ()) if level in needed_levels]
        rank[levels[np.isin(column.values, codes)]] = -2
    order = rank.argsort()
    n_to_fill = int(np.searchsorted(np.cumsum(np.bincount(levels)[order]), size)) + 1
    n_levels = max(size // ROWS_PER_LEVEL, n_to_fill, len(needed_levels))
    kept = np.flatnonzero(np.isin(levels, order[:n_levels]))

    levels = renumber(levels[kept])
    labelled = np.flatnonzero(is_labelled[kept])
    return kept[sample_rows(levels, size, rng, first=labelled[sample_rows(levels[labelled], size, rng)])]
