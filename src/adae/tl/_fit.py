"""`adae.tl.fit`."""

import logging
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields, replace

import numpy as np
from anndata import AnnData
from tqdm.auto import tqdm

from adae._common import DEFAULT_SEED, Keys, Seed, as_list, logger, option, require_one
from adae._data.columns import (
    Column,
    level_name,
    read_columns,
    require_classes,
    require_one_role,
    require_variation,
    without_level,
)
from adae._data.inputs import MaskVar, choose_genes, choose_matrix, require_writable
from adae._data.rows import Rows
from adae._data.separability import nesting, require_separable
from adae._data.source import Source
from adae._model.final_pass import FinalPass
from adae._options import Loss, Method, Options, Preset, Regime, Settings
from adae._recipes.fitting import fit_model, open_training_rows
from adae._runtime import Device, choose_device, own_state, progress_bar
from adae.tl._slots import write_result

#: Three passes over the rows, the linear stages, and the training.
N_PARTS = 5


def fit(
    adata: AnnData,
    confounder: Keys | None = None,
    *,
    method: Method = Options.method,
    label: str | None = None,
    protect: Keys | None = None,
    unlabelled: object = None,
    preset: Preset | None = None,
    strength: float = Options.strength,
    n_latent: int | None = None,
    n_clusters: int | None = None,
    n_steps: int | None = None,
    dropout: float | None = None,
    loss: Loss | None = None,
    variational: bool = Options.variational,
    regime: Regime | None = None,
    categorical: Keys | None = None,
    continuous: Keys | None = None,
    normalize: bool | None = None,
    layer: str | None = None,
    obsm: str | None = None,
    mask_var: MaskVar = "auto",
    key_added: str | None = None,
    rng: Seed = DEFAULT_SEED,
    device: Device = None,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Learn an embedding that is free of the confounders, and embed every row.

    Parameters
    ----------
    adata
        Counts or log-scale values: dense, sparse, backed, zarr or Dask.
    confounder
        One or more `obs` columns to remove, categorical or continuous.
    method
        `"adae"`; `"autoencoder"`, the same without any correction; or `"metcc"`, which learns from `label`.
    label
        An `obs` column of classes, such as cell types, which guides the default method and trains METCC.
        It may be missing for most rows, and wrong for some.
    protect
        `obs` columns of biology that must stay although it is unevenly spread over the confounders,
        or although each donor has one condition. It stays as far as the data support an effect.
    unlabelled
        A value of `label` or `protect` that counts as missing, such as `"Unknown"`.
    preset
        `"paper"` gives the published network, loss and schedule of `method`.
    strength
        How hard to correct, from 0 (not at all) to 10. Higher values leak less and keep less signal.
    n_latent
        Dimensions of the embedding: by default 50 for a cohort, and from 24 to 128 for cells, by the
        size of the data. Never more than the data have. From 40 up, 16 of those of up to 30,000 cells are
        residual axes, which steady graph clustering.
    n_clusters
        Gene clusters: by default 1,000 for a cohort and none for cells. Fewer genes are not clustered.
    n_steps
        Training steps; for AD-AE's `preset="paper"`, alternations.
    dropout
        Dropout rate of the hidden layers.
    loss
        For METCC, `"triplet"` (the default) or `"contrastive"`.
    variational
        Train a variational autoencoder; the embedding is its posterior mean.
    regime
        `"cells"` or `"cohort"`, to overrule the choice made from size, sparsity and cluster structure.
    categorical, continuous
        Columns to read as that kind, whatever their values suggest.
    normalize
        Whether to scale rows to one total and log them. By default, where the values look like counts.
    layer, obsm
        Use this layer, or this embedding, in place of `X`.
    mask_var
        The genes to use: a boolean `var` column or array, or `None` for all. By default
        `var["highly_variable"]` if it exists, and otherwise the model's own choice.
    key_added
        Write `obsm[key_added]` and `uns[key_added]`.
    rng
        A seed or a generator. The same seed gives the same result on one CPU machine.
    device
        Where to train and embed: `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`. By default CUDA if it works.
    progress
        Show a progress bar, and a line with the recipe, scale, genes and column kinds that were chosen.
    copy
        Return a changed copy and leave `adata` as it is.

    Returns
    -------
    `None`, or the copy. Writes `obsm["X_adae"]` (float32) and the model with its loss history in
    `uns["adae"]`.
    """
    given = locals()
    options = Options(**{field.name: given[field.name] for field in fields(Options)})
    matrix, names = choose_matrix(adata, layer, obsm)
    require_writable(adata, key_added, obsm, copy=copy)
    if obsm is not None and normalize is None:
        options = replace(options, normalize=False)
    rows, mask = Rows(matrix), choose_genes(adata, mask_var, obsm)
    _require_roles(options, as_list(confounder), label, as_list(protect))
    confounders = read_columns(adata.obs, confounder, categorical=categorical, continuous=continuous)
    seen = [*as_list(label), *as_list(protect)]
    given_kinds = [[key for key in as_list(keys) if key in seen] for keys in (categorical, continuous)]
    table = without_level(adata.obs, seen, unlabelled)
    labels, protected = (
        read_columns(table, keys, categorical=given_kinds[0], continuous=given_kinds[1])
        for keys in (label, protect)
    )
    _require_design(confounders, labels, protected)
    generator, device = np.random.default_rng(rng), choose_device(device)

    with own_state(), progress_bar(N_PARTS, show=progress):
        source, settings = open_training_rows(
            rows, adata.obs_names, names, mask, confounders, options, generator
        )
        _announce(source, settings, [*confounders, *labels, *protected], progress=progress)
        with closing(FinalPass(source, settings.n_latent, device)) as final:
            guide = next(iter(labels), None)
            model = fit_model(source, settings, method, protected, guide, generator, device, final.start)
            embedding = final.finish(model)
    settings = replace(model.settings, n_latent=embedding.shape[1])
    model = replace(
        model,
        settings=settings,
        layer=layer,
        obsm=obsm,
        unlabelled=None if unlabelled is None else level_name(unlabelled),
    )
    return write_result(adata, embedding, model, key_added, supervised_by=model.labels, copy=copy)


def _require_roles(options: Options, confounders: list[str], label: str | None, protected: list[str]) -> None:
    method, metcc = options.method, option("method", "metcc")
    if method == "adae" and not confounders:
        raise ValueError(
            f"Name the obs column to remove, as in {option('confounder', 'batch')}, or use "
            f"{option('method', 'autoencoder')}."
        )
    require_one("label", label)
    if method == "metcc" and label is None:
        raise ValueError(f"{metcc} learns from labels: name their obs column with {option('label')}.")
    if label is not None and (method == "autoencoder" or (method == "adae" and options.preset)):
        raise ValueError(
            f"{option('label')} guides the default method and {metcc}, but no other. Leave it out."
        )
    if method != "adae" and protected:
        raise ValueError(
            f"{option('protect')} is for {option('method', 'adae')}: {method!r} subtracts nothing."
        )
    require_one_role(confounders, protected, "protected")
    require_one_role(confounders, label, "the label")


def _require_design(confounders: list[Column], labels: list[Column], protected: list[Column]) -> None:
    for column in confounders:
        require_variation(column, "confounder", min_levels=1)
        if not column.varies:
            logger.warning(
                "%r has one level: there is nothing to remove, but later batches can be aligned.", column.name
            )
    for column in protected:
        require_variation(column, "protected column")
        # Donors may be nested in a condition, but no coarser confounder may be the condition itself.
        others = [c for c in confounders if nesting(column, [c]) is None]
        for candidate in [others] if len(others) == len(confounders) else [[c] for c in others]:
            require_separable(column, candidate)
    require_classes(labels, "A label")
    for column in labels:
        require_variation(column, "label")


def _announce(source: Source, settings: Settings, columns: Sequence[Column], *, progress: bool) -> None:
    """Say in one line what was decided: to the logger if it shows it, and otherwise beside the bar."""
    genes = source.read.genes
    kinds = [
        f"{c.name!r} {'continuous' if c.levels is None else f'with {len(c.levels)} levels'}" for c in columns
    ]
    parts = [
        f"{settings.recipe} recipe",
        str(genes.scale),
        f"{len(genes.used)} of {len(genes.names)} genes",
        *kinds,
    ]
    logger.info("%s", line := f"Fitting: {'; '.join(parts)}.")
    if progress and not logger.isEnabledFor(logging.INFO):
        tqdm.write(line, file=sys.stderr)
