"""`adae.tl.fit`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from anndata import AnnData

from adae._common import DEFAULT_SEED, Keys, Seed, as_list
from adae._core.embedding import block_threads, choose_device, embed, own_torch_state
from adae._core.fitting import Fit
from adae._core.preparation import prepare
from adae._data.columns import Column, read_columns, require_variation
from adae._data.design import Design
from adae._data.inputs import MaskVar, choose_genes, choose_matrix, require_writable
from adae._data.rows import Rows
from adae._data.separability import require_separable
from adae._options import Loss, Method, Options, Preset, Regime
from adae.tl._slots import write_result


def fit(
    adata: AnnData,
    confounder: Keys | None = None,
    *,
    method: Method = Options.method,
    label: str | None = None,
    protect: Keys | None = None,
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
    device: str | torch.device | None = None,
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
        For METCC, the `obs` column of classes. Rows without one are embedded all the same.
    protect
        `obs` columns of biology that must stay although it is unevenly spread over the confounders.
    preset
        `"paper"` gives the published network, loss and schedule of `method`.
    strength
        How hard to correct, from 0 (not at all) to 10. Higher values leak less and keep less signal.
    n_latent
        Dimensions of the embedding: by default 32 for cells and 50 for a cohort.
    n_clusters
        Gene clusters: by default 1,000. Fewer genes are not clustered.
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
        Where to train and embed: by default CUDA if there is one.
    progress
        Show a progress bar.
    copy
        Return a changed copy and leave `adata` as it is.

    Returns
    -------
    `None`, or the copy. Writes `obsm["X_adae"]` (float32) and the model with its loss history in
    `uns["adae"]`.
    """
    options = Options(**{name: value for name, value in locals().items() if name in Options.__annotations__})
    matrix, names = choose_matrix(adata, layer, obsm)
    require_writable(adata, key_added, obsm, copy=copy)
    if obsm is not None and normalize is None:
        options = replace(options, normalize=False)
    rows = Rows(matrix, block_threads())
    mask = choose_genes(adata, mask_var, obsm)
    if obsm is not None:
        mask = np.ones(rows.n_columns, bool)
    _require_roles(method, as_list(confounder), label, as_list(protect))
    confounders, protected = (
        read_columns(adata.obs, keys, categorical=categorical, continuous=continuous)
        for keys in (confounder, protect)
    )
    for column in confounders:
        require_variation(column, "confounder")
    Design.of(confounders)  # refuses too many levels before any row is read
    for column in protected:
        require_variation(column, "protected column")
        require_separable(column, confounders)
    classes = None if label is None else _read_label(adata, label)
    generator, device = np.random.default_rng(rng), choose_device(device)

    with own_torch_state():
        pool = prepare(rows, names, mask, confounders, classes, options, generator)
        model = Fit(method, pool, confounders, protected, classes, generator, device, progress).run()
        read, seen = model.genes.reader(), (*as_list(label), *as_list(protect))
        fingerprints = np.unique(rows.map(read.fingerprints, subset=pool.rows)) if seen else None
        model = replace(model, labels=seen, fingerprints=fingerprints, layer=layer, obsm=obsm)
        del pool
        embedding = embed(model, rows, read, [column.values for column in confounders], device)
    return write_result(adata, embedding, model, key_added, supervised_by=seen, copy=copy)


def _require_roles(method: str, confounders: list[str], label: str | None, protected: list[str]) -> None:
    if method == "adae" and not confounders:
        raise ValueError(
            "Name the obs column to remove, as in confounder='batch', or use method='autoencoder'."
        )
    if method == "metcc" and label is None:
        raise ValueError("method='metcc' learns from labels: name their obs column with label=.")
    if method != "metcc" and label is not None:
        raise ValueError(f"label= is for method='metcc'. To keep this biology, use protect={label!r}.")
    if method != "adae" and protected:
        raise ValueError(
            f"protect= is for method='adae'; method={method!r} subtracts nothing to protect from."
        )
    if both := [key for key in (*protected, label) if key in confounders]:
        raise ValueError(f"{both} cannot be both removed as a confounder and kept. Name each column once.")


def _read_label(adata: AnnData, label: str) -> Column:
    (column,) = read_columns(adata.obs, label)
    if not column.is_categorical:
        raise ValueError(
            f"METCC needs classes, but the label {label!r} is continuous. Bin it, for instance with "
            "pandas.qcut, or convert it with .astype('category')."
        )
    require_variation(column, "label")
    return column
