"""The audit's scIB scores and time beside scib-metrics': python benchmarks/audit_agreement.py DATA.

The sets must hold raw counts. Both tools score the same cells, with exact neighbours, in a PCA and in the
default fit.
"""

import native_blas  # noqa: F401

# isort: split
import time

import jax
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from common import command_line
from real_data import read
from scib_metrics.benchmark import Benchmarker
from scib_metrics.nearest_neighbors import NeighborsResults
from sklearn.neighbors import NearestNeighbors

import adae

DATA_SETS = ["cellbench_lines", "worm_packer"]
MAX_CELLS = 6000
KEYS = ["X_pca", "X_adae"]


def embedded(adata: AnnData) -> AnnData:
    adata = adata[adata.obs[["batch", "label"]].notna().all(axis=1)].copy()
    adae.tl.fit(adata, confounder="batch")
    adata.X = adata.X.astype(np.float32)
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.pca(adata)
    rows = np.random.default_rng(0).permutation(adata.n_obs)[:MAX_CELLS]
    obs = adata.obs[["batch", "label"]].iloc[rows]
    return AnnData(obs=obs, obsm={key: adata.obsm[key][rows] for key in KEYS})


def exact_neighbours(points: np.ndarray, k: int) -> NeighborsResults:
    distances, indices = NearestNeighbors(n_neighbors=k).fit(points).kneighbors(points)
    # Rounding leaves a row a little away from itself, which UMAP's graph takes for its nearest neighbour.
    distances[:, 0] = 0
    return NeighborsResults(indices, distances)


def peer_scores(adata: AnnData) -> pd.DataFrame:
    """The scores of scib-metrics, under the audit's names."""
    peer = Benchmarker(
        adata, "batch", "label", KEYS, pre_integrated_embedding_obsm_key="X_pca", progress_bar=False
    )
    peer.prepare(exact_neighbours)
    peer.benchmark()
    return peer.get_results().loc[KEYS].astype(float).rename(columns=lambda c: c.lower().replace(" ", "_"))


def compare(adata: AnnData) -> pd.DataFrame:
    """Our scores minus theirs, a row per embedding, and each tool's seconds for all embeddings."""
    start = time.perf_counter()
    ours = adae.tl.audit(adata, "batch", label="label", use_rep=KEYS)
    middle = time.perf_counter()
    theirs = peer_scores(adata)
    end = time.perf_counter()
    jax.clear_caches()
    return (ours[theirs.columns] - theirs).assign(audit_seconds=middle - start, scib_seconds=end - middle)


if __name__ == "__main__":
    arguments = command_line(__doc__, ["adae"])
    names = arguments.sets or DATA_SETS
    table = pd.concat({name: compare(embedded(read(arguments.data, name))) for name in names})
    print(table.round(3).to_string())
    print("\nLargest difference:", table.iloc[:, :-2].abs().max().round(3).to_string(), sep="\n")
    print(
        f"\nscib-metrics took {table['scib_seconds'].sum() / table['audit_seconds'].sum():.1f} times as long."
    )
