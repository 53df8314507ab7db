"""A bounded sample of the data, on which a named method is fitted to some rows and embeds them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from anndata.utils import make_index_unique

from adae import _baselines as baselines
from adae._common import Keys, as_list, logger, require_key, slot_names
from adae._core.features import centre_and_fill, gene_weights, rotated_features, variances
from adae._core.preparation import prepare
from adae._core.sampling import sample_rows
from adae._core.settings import MAX_COHORT, RECIPES
from adae._data.columns import Column, read_columns, require_variation
from adae._data.design import joint_levels
from adae._data.groups import renumber
from adae._data.inputs import MaskVar, choose_genes, choose_matrix
from adae._data.rows import Block, Rows, dense
from adae._data.survey import rows_within_budget
from adae._options import Method, Options, Preset
from adae.tl._fit import fit
from adae.tl._transform import transform

MIN_ROWS, MAX_ROWS = 20, 5000
ROWS_PER_LEVEL = 50
#: A trial keeps every gene, so it may take this many times the memory of a fit's sample.
BUDGETS = 4
OPTION_NAMES = ("n_latent", "n_clusters", "n_steps", "dropout", "strength", "loss", "variational", "regime")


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
    device: str | torch.device | None

    @classmethod
    def draw(
        cls,
        adata: AnnData,
        confounder: Keys | None,
        label: Keys | None,
        protect: Keys | None = None,
        *,
        categorical: Keys | None,
        continuous: Keys | None,
        normalize: bool | None,
        layer: str | None,
        obsm: str | None,
        mask_var: MaskVar,
        rng: np.random.Generator,
        device: str | torch.device | None,
        needed_levels: Sequence[str] = (),
    ) -> Trial:
        matrix, names = choose_matrix(adata, layer, obsm)
        rows, mask = Rows(matrix), choose_genes(adata, mask_var, obsm)
        if obsm is not None:
            mask, normalize = np.ones(rows.n_columns, bool), bool(normalize)
        if rows.n_rows < MIN_ROWS:
            raise ValueError(f"The input has {rows.n_rows} rows; holding some out needs at least {MIN_ROWS}.")
        if both := [key for key in as_list(label) if key in as_list(confounder)]:
            raise ValueError(f"{both} cannot be both the label and a confounder. Name each column once.")
        roles = {"confounder": confounder, "label": label, "protected column": protect}
        columns = [
            read_columns(adata.obs, keys, categorical=categorical, continuous=continuous)
            for keys in roles.values()
        ]
        for role, part in zip(roles, columns, strict=True):
            for column in part:
                require_variation(column, role)
        budget = BUDGETS * rows_within_budget(rows.take(np.arange(min(64, rows.n_rows))))
        size = int(np.clip(budget, MIN_ROWS, MAX_ROWS))
        chosen = _choose_rows(rows.n_rows, size, columns[0], columns[1], needed_levels, rng)
        confounders, labels, protected = ([column.take(chosen) for column in part] for part in columns)
        values, names = rows.take(chosen), make_index_unique(names.astype(str))
        return cls(values, rows.n_rows, names, mask, normalize, confounders, labels, protected, device)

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
            return self._components(approach.preset, fitted, seed, options.get("n_latent"))
        return self._learned(approach, fitted, seed, options, label if approach.is_supervised else None)

    def log_values(self, fitted: np.ndarray, seed: int, preset: Preset | None = None) -> np.ndarray:
        """All rows on the log scale, in the genes that a fit to the `fitted` rows would use.

        With `preset`, each row is standardised as in METCC's paper.
        """
        confounders = [column.take(fitted) for column in self.confounders]
        options = Options(method="metcc", preset=preset, normalize=self.normalize)
        rows, rng = Rows(self.values[fitted]), np.random.default_rng(seed)
        genes = prepare(rows, self.names, self.mask, confounders, None, options, rng).genes
        return dense(genes.reader()(self.values))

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

    def _components(
        self, preset: Preset | None, fitted: np.ndarray, seed: int, n_latent: int | None
    ) -> np.ndarray:
        values = self.log_values(fitted, seed, preset)
        mean, deviations = centre_and_fill(values[fitted])
        # The floor stops a gene that few fitted rows express from ruling the other rows.
        weight = gene_weights(variances(deviations), floor=0.1)
        weight = weight if preset is None else np.sign(weight)
        n_latent, rng = n_latent or RECIPES["cohort"].n_latent, np.random.default_rng(seed)
        features = rotated_features(mean, deviations, weight, None, n_latent, rng)
        return np.nan_to_num(values - mean) @ features.projection()

    def _learned(
        self,
        approach: Approach,
        fitted: np.ndarray,
        seed: int,
        options: Mapping[str, Any],
        label: Column | None,
    ) -> np.ndarray:
        assert approach.method is not None
        confounders = self.confounders
        if approach.method != "adae":
            # The published METCC knows no confounder, and neither method needs one that does not vary here.
            confounders = [c for c in confounders if not approach.preset and varies(c, fitted)]
        if self.n_rows > MAX_COHORT and Options(method=approach.method, preset=approach.preset).has_regime:
            # The sample is to be treated as the whole would be.
            options = {"regime": "cells", **options}
        columns = [*confounders, *self.protected, *([label] if label else [])]
        reference = self._as_anndata(fitted, columns)
        fit(
            reference,
            [column.name for column in confounders],
            method=approach.method,
            label=label.name if label else None,
            protect=[column.name for column in self.protected],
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
            transform(query, reference, rng=seed, device=self.device)
            embedding[~fitted] = query.obsm[key]
        return embedding

    def _as_anndata(self, rows: np.ndarray, columns: Sequence[Column]) -> AnnData:
        obs = pd.DataFrame(index=np.flatnonzero(rows).astype(str))
        for column in columns:
            values, levels = column.values[rows], column.levels
            obs[column.name] = values if levels is None else pd.Categorical.from_codes(values, list(levels))
        return AnnData(self.values[rows], obs=obs, var=pd.DataFrame(index=self.names))


def varies(column: Column, rows: np.ndarray) -> bool:
    return len(np.unique(column.values[rows & column.known])) > 1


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
