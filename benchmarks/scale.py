"""Large inputs beside PCA + Harmony: python benchmarks/scale.py [million batches wide disk].

`disk` writes 17 GB to the temporary folder.
"""

import native_blas  # noqa: F401

# isort: split
import argparse
import tempfile
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from sklearn.neighbors import NearestNeighbors
from workloads import RARE, atlas, fit, harmony, logged, measure, wide_atlas

import adae


def race(adata: ad.AnnData) -> pd.DataFrame:
    times = {"fit": measure(lambda: fit(adata))}
    query = ad.AnnData(adata.X, obs=adata.obs, var=adata.var)
    times["transform"] = measure(lambda: adae.tl.transform(query, adata))
    times["PCA + Harmony"] = measure(lambda: harmony(adata))
    table = pd.DataFrame(times).T
    table["times faster"] = table.loc["PCA + Harmony", "seconds"] / table["seconds"]
    keys = {"fit": "X_adae", "PCA + Harmony": "X_harmony"}
    scores = adae.tl.audit(adata, "batch", label="label", use_rep=list(keys.values()))
    is_rare = (adata.obs["label"] == RARE).to_numpy()
    for name, key in keys.items():
        table.loc[name, "scIB total"] = scores.loc[key, "total"]
        if is_rare.any():
            search = NearestNeighbors(n_neighbors=16, algorithm="brute").fit(adata.obsm[key])
            table.loc[name, "rare purity"] = is_rare[
                search.kneighbors(adata.obsm[key][is_rare])[1][:, 1:]
            ].mean()
    return table


def from_disk() -> pd.DataFrame:
    million, times = logged(atlas(1_000_000)), {}
    million.X.indptr = million.X.indptr.astype(np.int64)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cells.h5")
        for n_copies in (1, 10):
            with h5py.File(path, "w") as file:
                ad.io.write_elem(file, "X", million.X, dataset_kwargs={"indptr_dtype": np.int64})
                for _ in range(n_copies - 1):
                    ad.io.sparse_dataset(file["X"]).append(million.X)
            obs = pd.concat([million.obs] * n_copies, ignore_index=True).rename(index=str)
            with h5py.File(path) as file:
                adata = ad.AnnData(ad.io.sparse_dataset(file["X"]), obs=obs)
                times[f"{n_copies} million"] = measure(lambda adata=adata: fit(adata))
            times[f"{n_copies} million"]["output MB"] = adata.obsm["X_adae"].nbytes / 1e6
    return pd.DataFrame(times).T


CASES = {
    "million": lambda: race(logged(atlas(1_000_000, rare_share=0.0005))),
    "batches": lambda: race(logged(atlas(200_000, n_batches=1000))),
    "wide": lambda: race(wide_atlas(150_000)),
    "disk": from_disk,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="case", help="by default all")
    cases = parser.parse_args().cases
    if unknown := [case for case in cases if case not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    for warm_up in (fit, harmony):
        warm_up(wide_atlas(2000))
    for case in cases or CASES:
        print(f"\n{case}\n{CASES[case]().round(3).to_string()}", flush=True)
