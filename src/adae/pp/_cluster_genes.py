"""`adae.pp.cluster_genes`."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from adae._common import DEFAULT_SEED, Seed
from adae._core import features
from adae._core.embedding import Projector, block_threads, own_torch_state
from adae._core.preparation import prepare
from adae._data.inputs import MaskVar, choose_genes, choose_matrix
from adae._data.rows import Rows, dense
from adae._options import Options


def cluster_genes(
    adata: AnnData,
    n_clusters: int | None = None,
    *,
    normalize: bool | None = None,
    layer: str | None = None,
    mask_var: MaskVar = "auto",
    key_added: str | None = None,
    rng: Seed = DEFAULT_SEED,
    copy: bool = False,
) -> AnnData | None:
    """Group co-expressed genes by k-means++, as :func:`adae.tl.fit` does before it trains.

    Parameters
    ----------
    adata
        Counts or log-scale values.
    n_clusters
        The most clusters to make: by default 1,000. Where there are no more
        genes than that, each is its own cluster.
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
    rows, generator = Rows(matrix, block_threads()), np.random.default_rng(rng)
    options = Options(n_clusters=n_clusters, normalize=normalize)
    with own_torch_state():
        pool = prepare(rows, names, choose_genes(adata, mask_var), [], None, options, generator)
        mean, deviations = features.centre_and_fill(dense(pool.values[pool.training]))
        scaled = deviations * features.gene_weights(features.variances(deviations), floor=1)
        clusters = features.cluster_genes(scaled, pool.settings.n_clusters, generator)
        averaging = features.Features(mean, 1 / np.bincount(clusters)[clusters], clusters, None)
        project, read = Projector(averaging), pool.genes.reader()
        offset = (mean @ averaging.projection()).astype(np.float32)
        means = rows.map(lambda block: project(read(block)).numpy() + offset)
    codes = np.full(adata.n_vars, -1)
    codes[pool.genes.used] = clusters
    adata = adata.copy() if copy else adata
    adata.obsm[key_added or "X_gene_clusters"] = means
    adata.var[key_added or "gene_cluster"] = pd.Categorical.from_codes(codes, np.arange(means.shape[1]))
    return adata if copy else None
