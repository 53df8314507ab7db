"""Reading the real sets of a data folder. Each has obs["batch"], obs["label"] and uns["values"]."""

from pathlib import Path

import anndata as ad
import numpy as np
import scanpy as sc

N_CELL_GENES, N_BULK_FEATURES = 2000, 5000


def read(folder: Path, name: str) -> ad.AnnData:
    """The file of that name, at any depth. Relative abundances are logged, and other values left alone."""
    if (path := next(folder.rglob(f"{name}.h5ad"), None)) is None:
        raise SystemExit(f"{folder} holds no {name}.h5ad.")
    adata = ad.read_h5ad(path)
    if adata.uns["values"] == "relative_abundance":
        adata.X = np.log10(adata.X + 1e-5)
    return adata


def single_cell(folder: Path, name: str) -> ad.AnnData:
    """Log-normalised values of the variable genes, with their counts in a layer."""
    adata = read(folder, name)
    if adata.uns["values"] != "counts":
        return adata
    adata.layers["counts"] = adata.X.copy()
    # A file cut to its variable genes has each cell's total over all genes in `obs`.
    totals = np.asarray(adata.obs.get("total_counts", adata.X.sum(axis=1))).ravel()
    adata.X = adata.X.multiply((1e4 / np.maximum(totals, 1))[:, None]).tocsr().astype(np.float32)
    sc.pp.log1p(adata)
    if adata.n_vars > N_CELL_GENES:
        sc.pp.highly_variable_genes(adata, n_top_genes=N_CELL_GENES, batch_key="batch")
        adata = adata[:, adata.var["highly_variable"]].copy()
    return adata


def bulk(folder: Path, name: str) -> ad.AnnData:
    """Log-scale values of the most variable features."""
    adata = read(folder, name)
    if adata.uns["values"] == "counts":
        adata.X = np.log1p(adata.X / adata.X.sum(axis=1, keepdims=True) * 1e6)
        adata = adata[:, adata.X.mean(axis=0) > 1].copy()
    variance = adata.X.var(axis=0)
    return adata[:, np.argsort(-variance)[: min(N_BULK_FEATURES, (variance > 0).sum())]].copy()
