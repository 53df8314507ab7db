"""Inputs of any size, made from the shipped pancreas cells, and a stopwatch that also watches memory."""

import gc
import threading
import time
from collections.abc import Callable

import anndata as ad
import numpy as np
import pandas as pd
import psutil
import scanpy as sc
from scipy import sparse

import adae

RARE = "planted"


def measure(call: Callable[[], object]) -> dict[str, float]:
    """Wall time, and the peak of resident memory above its level at the start."""
    gc.collect()
    process, is_done = psutil.Process(), threading.Event()
    levels = [process.memory_info().rss]

    def watch() -> None:
        while not is_done.wait(0.02):
            levels.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    try:
        call()
    finally:
        seconds = time.perf_counter() - start
        is_done.set()
        watcher.join()
    return {"seconds": seconds, "peak MB": (max(levels) - levels[0]) / 1e6}


def atlas(n_cells: int, *, n_batches: int | None = None, rare_share: float = 0.0) -> ad.AnnData:
    """Pancreas cells drawn with replacement and counted again with Poisson noise, as raw counts.

    `n_batches` splits the six donors further, each part with its own gene factors. `rare_share` of the
    cells become a new population: ductal cells with their genes shuffled.
    """
    rng, source = np.random.default_rng(0), adae.datasets.pancreas()
    rows = rng.integers(source.n_obs, size=n_cells)
    rare = rng.choice(n_cells, int(rare_share * n_cells), replace=False)
    rows[rare] = rng.choice(np.flatnonzero(source.obs["label"] == "ductal"), len(rare))
    counts = sparse.csr_matrix(source.X, dtype=np.float32)[rows]
    obs = source.obs[["batch", "label"]].iloc[rows].set_axis(pd.RangeIndex(n_cells).astype(str))
    if len(rare):
        shuffled = rng.permutation(source.n_vars)
        for row in rare:
            span = slice(*counts.indptr[row : row + 2])
            counts.indices[span] = shuffled[counts.indices[span]]
        obs["label"] = obs["label"].cat.add_categories(RARE)
        obs.iloc[rare, 1] = RARE
    if n_batches is not None:
        parts = -(-n_batches // 6)
        batch = (obs["batch"].cat.codes.to_numpy(int) * parts + rng.integers(parts, size=n_cells)) % n_batches
        factors = rng.lognormal(0, 0.3, (n_batches, source.n_vars)).astype(np.float32)
        counts.data *= factors[np.repeat(batch.astype(np.int16), np.diff(counts.indptr)), counts.indices]
        obs["batch"] = pd.Categorical(batch)
    counts.data = rng.poisson(counts.data).astype(np.float32)
    counts.eliminate_zeros()
    counts.has_sorted_indices = False
    counts.sort_indices()
    return ad.AnnData(counts, obs=obs, var=source.var[[]])


def wide_atlas(n_cells: int) -> ad.AnnData:
    """The same cells with 18,000 more genes of background counts: about 2,000 non-zeros a cell."""
    rng, adata = np.random.default_rng(1), atlas(n_cells)
    background = sparse.csr_matrix(
        rng.poisson(rng.lognormal(-2.7, 1.1, 18_000), (5000, 18_000)), dtype=np.float32
    )
    counts = sparse.hstack([adata.X, background[rng.integers(5000, size=n_cells)]], format="csr")
    return ad.AnnData(counts, obs=adata.obs)


def logged(adata: ad.AnnData) -> ad.AnnData:
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    return adata


def fit(adata: ad.AnnData, **options: object) -> None:
    adae.tl.fit(adata, "batch", progress=False, **options)


def harmony(adata: ad.AnnData) -> None:
    """PCA and Harmony, after the usual preparation where the input is raw counts of all genes."""
    import harmonypy

    if adata.n_vars > 2000:
        sc.pp.highly_variable_genes(logged(adata), n_top_genes=2000)
    sc.pp.pca(adata, n_comps=50)
    result = harmonypy.run_harmony(adata.obsm["X_pca"], adata.obs, "batch", verbose=False)
    adata.obsm["X_harmony"] = np.asarray(result.Z_corr)
