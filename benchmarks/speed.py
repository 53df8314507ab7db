"""`fit` beside PCA + Harmony: python benchmarks/speed.py [DATA] [--cells N ...].

The cells are those of aml_vangalen in DATA, or without DATA those of the shipped pancreas. They are drawn
with replacement, counted again with Poisson noise and log-normalised. Each time runs from that sparse matrix
to the embedding, after a first call that pays for imports and compilation. `transform` maps the same cells
with every batch renamed. Up to 100,000 cells, a time is the median of three calls.
"""

import native_blas  # noqa: F401

# isort: split
import argparse
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from common import markdown_rows
from real_data import read
from scipy import sparse
from workloads import fit, harmony, measure

import adae

SIZES = [3000, 10_000, 30_000, 100_000, 1_000_000]
HEADING = ["Cells", "`fit`", "PCA + Harmony", "Times faster", "`transform`, all batches unseen"]


def resampled(source: ad.AnnData, n_cells: int) -> ad.AnnData:
    rng = np.random.default_rng(0)
    rows = np.sort(rng.integers(source.n_obs, size=n_cells))
    values, obs = sparse.csr_matrix(source.X, dtype=np.float32)[rows], source.obs.iloc[rows]
    scale = np.repeat(1e4 / obs["total_counts"].to_numpy(np.float32), np.diff(values.indptr))
    values.data = np.log1p(rng.poisson(values.data).astype(np.float32) * scale)
    values.eliminate_zeros()
    return ad.AnnData(values, obs=obs.set_axis(pd.RangeIndex(n_cells).astype(str)), var=source.var[[]])


def race(adata: ad.AnnData) -> list[float]:
    """The seconds of `fit`, of PCA + Harmony and of `transform`."""
    reference, peer, query = (ad.AnnData(adata.X, obs=adata.obs.copy(), var=adata.var) for _ in range(3))
    query.obs["batch"] = query.obs["batch"].cat.rename_categories("new {}".format)
    calls = partial(fit, reference), partial(harmony, peer), partial(adae.tl.transform, query, reference)
    return [measure(call)["seconds"] for call in calls]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path, help="a folder with aml_vangalen.h5ad, at any depth")
    parser.add_argument("--cells", nargs="+", type=int, default=SIZES, metavar="N", help="%(default)s")
    arguments = parser.parse_args()
    source = read(arguments.data, "aml_vangalen") if arguments.data else adae.datasets.pancreas()
    race(resampled(source, 2000))
    print(markdown_rows([HEADING]), flush=True)
    for n_cells in arguments.cells:
        adata = resampled(source, n_cells)
        ours, theirs, mapping = np.median(
            [race(adata) for _ in range(3 if n_cells <= 100_000 else 1)], axis=0
        )
        print(
            f"| {n_cells:,} | {ours:.1f} s | {theirs:.1f} s | {theirs / ours:.1f} | {mapping:.1f} s |",
            flush=True,
        )
