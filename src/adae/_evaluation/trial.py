"""A bounded sample of the data, on which a named method is fitted to some rows and embeds them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique

import adae
from adae import _baselines as baselines
from adae._common import Keys, as_list, logger, require_key, slot_names
from adae._data.columns import Column, read_column, read_columns, require_variation, without_level
from adae._data.design import joint_levels
from adae._data.groups import renumber
from adae._data.inputs import MaskVar, choose_genes, choose_matrix
from adae._data.rows import Block, Rows, dense
from adae._data.sampling import rows_within_budget, sample_rows
from adae._evaluation.prediction import draw_folds
from adae._options import Composition, Method, Options, Preset
from adae._recipes.choice import DEFAULTS, MAX_COHORT
from adae._recipes.features import uncorrected_components
from adae._recipes.fitting import log_values
from adae._runtime import Device, own_state

MIN_ROWS, MAX_ROWS = 20, 5000
ROWS_PER_LEVEL = 50
#: A trial keeps every gene, so it may take this many times the memory of a fit's sample.
BUDGETS = 4
OPTION_NAMES = [
    field.name for field in fields(Options) if field.name not in ("method", "preset", "normalize")
]


@dataclass(frozen=True)
class Approach:
    """An optional linear `correction`, then `method` of `fit`; PCA where there is none."""

    method: Method | None = None
    preset: Preset | None = None
    correction: str | None = None

    @property
    def is_supervised(self) -> bool:
        return self.method == "metcc"


BATCH_CORRECTIONS = {
    "center": baselines.center,
    "standardize": baselines.standardize,
    "combat": lambda values, batches: baselines.combat(values, batches, []),
}
APPROACHES = {
    "pca": Approach(),
    "autoencoder": Approach("autoencoder"),
    "adae": Approach("adae"),
    "metcc": Approach("metcc"),
    "pca_paper": Approach(None, "paper"),
    "autoencoder_paper": Approach("autoencoder", "paper"),
    "adae_paper": Approach("adae", "paper"),
    "metcc_paper": Approach("metcc", "paper"),
    **{name: Approach("autoencoder", "paper", name) for name in BATCH_CORRECTIONS},
    "hcp": Approach(correction="hcp"),
}


@dataclass(frozen=True)
class Trial:
    """Raw `values` and columns of the sampled rows, out of `n_rows` in all."""

    values: Block
    n_rows: int
    names: pd.Index
    mask: np.ndarray | None
    normalize: bool | None
    confounders: Sequence[Column]
    labels: Sequence[Column]
    protected: Sequence[Column]
    subjects: np.ndarray | None
    composition: Composition
    device: Device

    @classmethod
    def draw(
        cls,
        adata: AnnData,
        confounder: Keys | None,
        label: Keys | None,
        *,
        protect: Keys | None,
        groups: str | None,
        unlabelled: object,
        categorical: Keys | None,
        continuous: Keys | None,
        normalize: bool | None,
        layer: str | None,
        obsm: str | None,
        mask_var: MaskVar,
        rng: np.random.Generator,
        device: Device,
        composition: Composition = "unknown",
        needed_levels: Sequence[str] = (),
        **_: Any,
    ) -> Trial:
        """Takes the keywords of the evaluation functions by name, and ignores the others."""
        matrix, names = choose_matrix(adata, layer, obsm)
        rows, mask = Rows(matrix), choose_genes(adata, mask_var, obsm)
        if obsm is not None:
            normalize = bool(normalize)
        if rows.n_rows < MIN_ROWS:
            raise ValueError(f"The input has {rows.n_rows} rows; holding some out needs at least {MIN_ROWS}.")
        if both := [key for key in as_list(label) if key in as_list(confounder)]:
            raise ValueError(f"{both} cannot be both the label and a confounder. Name each column once.")
        roles = {"confounder": confounder, "label": label, "protected column": protect}
        kinds, table = {"categorical": categorical, "continuous": continuous}, adata.obs
        labelled = without_level(
            table,
            [*as_list(label), *as_list(protect), *as_list(categorical), *as_list(continuous)],
            unlabelled,
        )
        columns = [
            read_columns(labelled if role != "confounder" else table, keys, **kinds)
            for role, keys in roles.items()
        ]
        for role, part in zip(roles, columns, strict=True):
            for column in part:
                require_variation(column, role)
        budget = BUDGETS * rows_within_budget(rows.take(np.arange(min(64, rows.n_rows))))
        size = int(np.clip(budget, MIN_ROWS, MAX_ROWS))
        chosen = _choose_rows(rows.n_rows, size, columns[0], columns[1], needed_levels, rng)
        confounders, labels, protected = ([column.take(chosen) for column in part] for part in columns)
        values, names = rows.take(chosen), make_index_unique(names.astype(str))
        subjects = None if groups is None else read_column(adata.obs, groups, True).values[chosen]
        return cls(
            values,
            rows.n_rows,
            names,
            mask,
            normalize,
            confounders,
            labels,
            protected,
            subjects,
            composition,
            device,
        )

    def folds(
        self, target: np.ndarray, n_folds: int, rng: np.random.Generator, rows: Any = slice(None)
    ) -> np.ndarray:
        """A fold for each of `rows`, spread evenly over the `target`. A subject's rows share theirs."""
        if self.subjects is None:
            return draw_folds(target[rows], n_folds, rng)
        subjects = self.subjects[rows]
        _, first, codes = np.unique(
            np.where(subjects < 0, -1 - np.arange(len(subjects)), subjects), True, True
        )
        if len(first) < n_folds:
            raise ValueError(f"groups= names {len(first)} subjects here, but {n_folds} folds need as many.")
        return draw_folds(target[rows][first], n_folds, rng)[codes]

    def is_supervised(self, approach: Approach) -> bool:
        """Whether the fit sees labels, so that it must not see the rows that are scored."""
        return approach.is_supervised or (approach.method == "adae" and bool(self.protected))

    def approaches(self, methods: Keys, options: Mapping[str, Any]) -> dict[str, Approach]:
        """The named methods, refused before any is trained if one does not suit the columns or `options`."""
        if not as_list(methods):
            raise ValueError(f"methods is empty. Name some of {list(APPROACHES)}.")
        for key in options:
            require_key(key, OPTION_NAMES, "the options that can be passed to fit")
        for name in as_list(methods):
            require_key(name, APPROACHES, "the methods")
            approach = APPROACHES[name]
            Options(
                method=approach.method or "autoencoder",
                preset=approach.preset,
                normalize=self.normalize,
                **options,
            )
            if (approach.correction or approach.method == "adae") and not self.confounders:
                raise ValueError(f"The method {name!r} removes a confounder. Name its obs column.")
            if approach.is_supervised and not self.labels:
                raise ValueError(
                    f"The method {name!r} learns from labels: name their obs column with label=."
                )
            if approach.is_supervised:
                require_classes(self.labels, f"The method {name!r}")
            if approach.correction in BATCH_CORRECTIONS:
                require_classes(self.confounders, f"The method {name!r}")
        return {name: APPROACHES[name] for name in as_list(methods)}

    def embed(
        self,
        approach: Approach,
        fitted: np.ndarray,
        seed: int,
        options: Mapping[str, Any],
        label: Column | None = None,
    ) -> np.ndarray:
        """Every row's embedding by a model of the rows marked in `fitted`. Only METCC is given `label`."""
        if approach.correction is not None:
            values = self._corrected(approach.correction, fitted, seed)
            names, mask = pd.RangeIndex(values.shape[1]).astype(str), np.ones(values.shape[1], bool)
            corrected = replace(self, values=values, names=names, mask=mask, normalize=False)
            return corrected.embed(replace(approach, correction=None), fitted, seed, options)
        if approach.method is None:
            # The floor stops a gene that few fitted rows express from ruling the other rows.
            values, floor = self.log_values(fitted, seed, approach.preset), None if approach.preset else 0.1
            n_axes = options.get("n_latent") or DEFAULTS["cohort"].n_latent
            with own_state():
                return uncorrected_components(values, fitted, n_axes, floor, np.random.default_rng(seed))
        return self._learned(approach, fitted, seed, options, label if approach.is_supervised else None)

    def log_values(self, fitted: np.ndarray, seed: int, preset: Preset | None = None) -> np.ndarray:
        """All rows on the log scale, in the genes that a fit to the `fitted` rows would use.

        With `preset`, each row is standardised as in METCC's paper.
        """
        mask = np.ones(len(self.names), bool) if preset and self.mask is None else self.mask
        keywords: dict[str, Any] = {
            "normalize": self.normalize,
            "fitted": fitted,
            "confounders": self.confounders,
        }
        rng, row_names = np.random.default_rng(seed), pd.RangeIndex(len(fitted))
        return dense(
            log_values(
                self.values, row_names, self.names, mask, rng, standardize_rows=bool(preset), **keywords
            )
        )

    def _corrected(self, correction: str, fitted: np.ndarray, seed: int) -> np.ndarray:
        """A linear correction must see a batch to correct it. It reads expression, and never a label."""
        values = self.log_values(fitted, seed)
        if correction in BATCH_CORRECTIONS:
            return BATCH_CORRECTIONS[correction](values, baselines.Batches(self.confounders))
        seen = fitted.copy()
        for column in self.confounders:
            if column.is_categorical:
                seen |= ~np.isin(column.values, column.values[fitted])
        model = baselines.fit_hcp(values[seen], [column.take(seen) for column in self.confounders], rng=seed)
        return model.apply(values, list(self.confounders))

    def _learned(
        self,
        approach: Approach,
        fitted: np.ndarray,
        seed: int,
        options: Mapping[str, Any],
        label: Column | None,
    ) -> np.ndarray:
        assert approach.method is not None
        confounders, protected = self.confounders, self.protected if approach.method == "adae" else []
        if approach.method != "adae":
            # The published METCC knows no confounder, and neither method needs one that does not vary here.
            confounders = [c for c in confounders if not approach.preset and c.take(fitted).varies]
        if self.n_rows > MAX_COHORT and Options(method=approach.method, preset=approach.preset).has_regime:
            # The sample is to be treated as the whole would be.
            options = {"regime": "cells", **options}
        columns = [*confounders, *protected, *([label] if label else [])]
        reference = self._as_anndata(fitted, columns)
        adae.tl.fit(
            reference,
            [column.name for column in confounders],
            method=approach.method,
            label=label.name if label else None,
            protect=[column.name for column in protected],
            preset=approach.preset,
            continuous=[column.name for column in columns if not column.is_categorical],
            normalize=self.normalize,
            mask_var="auto" if self.mask is None else self.mask,
            rng=seed,
            device=self.device,
            progress=False,
            **options,
        )
        key = slot_names(None)[0]
        embedding = np.empty((len(fitted), reference.obsm[key].shape[1]), np.float32)
        embedding[fitted] = reference.obsm[key]
        if not fitted.all():
            query = self._as_anndata(~fitted, confounders)
            adae.tl.transform(query, reference, composition=self.composition, rng=seed, device=self.device)
            embedding[~fitted] = query.obsm[key]
        return embedding

    def _as_anndata(self, rows: np.ndarray, columns: Sequence[Column]) -> AnnData:
        obs = pd.DataFrame(
            {c.name: c.take(rows).as_series() for c in columns}, np.flatnonzero(rows).astype(str)
        )
        return AnnData(self.values[rows], obs=obs, var=pd.DataFrame(index=self.names))


def require_classes(columns: Sequence[Column], user: str) -> None:
    for column in columns:
        if not column.is_categorical:
            raise ValueError(
                f"{user} needs classes, but {column.name!r} is continuous. Bin it, for instance with "
                f"pandas.qcut, or pass categorical={column.name!r} if its numbers are codes."
            )


def require_folds(label: Column, n_folds: int) -> None:
    """Refuse a label that could not be learned and scored in every fold."""
    known = label.values[label.known]
    if len(known) < MIN_ROWS or (label.is_categorical and np.sum(np.bincount(known) >= n_folds) < 2):
        raise ValueError(
            f"The label {label.name!r} has too few rows to hold some out: {len(known)} have a value. It "
            f"takes {MIN_ROWS}, and where they are classes, two classes of {n_folds} rows. Label more rows "
            "or merge classes."
        )


def _choose_rows(
    n_rows: int,
    size: int,
    confounders: Sequence[Column],
    labels: Sequence[Column],
    needed_levels: Sequence[str],
    rng: np.random.Generator,
) -> np.ndarray:
    """Labelled rows first, and no level starved. Of very many levels, only as many as get enough rows."""
    if n_rows <= size:
        return np.arange(n_rows)
    logger.warning("The scores are those of a sample of %d of the %d rows.", size, n_rows)
    levels = joint_levels(confounders, n_rows)
    is_labelled = np.any([np.zeros(n_rows, bool), *(label.known for label in labels)], axis=0)
    sizes, rank = np.bincount(levels), rng.random(levels.max() + 1)
    rank[levels[is_labelled]] -= 1
    for column in confounders:
        codes = [code for code, level in enumerate(column.levels or ()) if level in needed_levels]
        rank[levels[np.isin(column.values, codes)]] = -2
    order = rank.argsort()
    n_to_fill = int(np.searchsorted(np.cumsum(sizes[order]), size)) + 1
    rows = np.flatnonzero(
        np.isin(levels, order[: max(size // ROWS_PER_LEVEL, n_to_fill, len(needed_levels))])
    )
    levels, labelled = renumber(levels[rows]), np.flatnonzero(is_labelled[rows])
    return rows[sample_rows(levels, size, rng, first=labelled[sample_rows(levels[labelled], size, rng)])]
