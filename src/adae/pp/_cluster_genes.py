"""`adae.pp.cluster_genes`."""

import numpy as np
import pandas as pd
from anndata import AnnData

from adae._common import DEFAULT_SEED, Keys, Seed
from adae._data.columns import read_columns
from adae._data.groups import indicator
from adae._data.inputs import MaskVar, choose_genes, choose_matrix, require_writable
from adae._data.rows import Rows, dense, filled, gene_means
from adae._numerics.linear import CPU
from adae._options import Options
from adae._recipes import cells, cohort, features
from adae._recipes.fitting import draw_sample, open_training_rows
from adae._runtime import own_state

N_CLUSTERS = 1000


def cluster_genes(
    adata: AnnData,
    n_clusters: int | None = None,
    *,
    confounder: Keys | None = None,
    normalize: bool | None = None,
    layer: str | None = None,
    mask_var: MaskVar = "auto",
    key_added: str | None = None,
    rng: Seed = DEFAULT_SEED,
    copy: bool = False,
) -> AnnData | None:
    """Group co-expressed genes by k-means++, exactly as :func:`adae.tl.fit` does with the same arguments.

    Parameters
    ----------
    adata
        Counts or log-scale values.
    n_clusters
        The most clusters to make: by default 1,000. Where there are no more genes than that, each is its
        own cluster.
    confounder
        `obs` columns whose effects are removed first, so that no cluster is a batch's signature.
    normalize, layer, mask_var, rng, copy
        As in :func:`adae.tl.fit`.
    key_added
        Write `var[key_added]` and `obsm[key_added]`.

    Returns
    -------
    `None`, or the copy. Writes `var["gene_cluster"]` (categorical; missing for unused genes) and
    `obsm["X_gene_clusters"]`, each row's mean log-scale value in each cluster.
    """
    matrix, names = choose_matrix(adata, layer)
    require_writable(adata, key_added, None, copy=copy)
    confounders, generator = read_columns(adata.obs, confounder), np.random.default_rng(rng)
    options = Options(n_clusters=N_CLUSTERS if n_clusters is None else n_clusters, normalize=normalize)
    mask = choose_genes(adata, mask_var)
    with own_state():
        source, settings = open_training_rows(
            Rows(matrix), adata.obs_names, names, mask, confounders, options, generator
        )
        sample, _ = draw_sample(source, settings, "adae", [], None, generator, CPU)
        scaled = cells.scaled_genes(sample) if settings.recipe == "cells" else cohort.adjusted(sample)[2]
        clusters = features.cluster_genes(scaled, settings.n_clusters, generator)
        mean = gene_means(sample.values)
        averaging = indicator(clusters) / indicator(clusters).sum(axis=0)
        means = source.map(lambda values: dense(filled(values, mean) @ averaging))
    codes = np.full(adata.n_vars, -1)
    codes[source.read.genes.used] = clusters
    adata = adata.copy() if copy else adata
    adata.obsm[key_added or "X_gene_clusters"] = means
    adata.var[key_added or "gene_cluster"] = pd.Categorical.from_codes(codes, np.arange(means.shape[1]))
    return adata if copy else None
