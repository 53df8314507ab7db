"""`correct` and `attribute` against a simulated truth: python benchmarks/explain.py [DATA].

DATA holds kang_ifnb.h5ad, at any depth: raw counts, with the stimulation in obs["batch"].
"""

import argparse
from pathlib import Path

import anndata
import numpy as np
from scipy import sparse
from sklearn.metrics import roc_auc_score

import adae

SEEDS = (0, 1, 2)
CASES = {
    "linear, even": {},
    "nonlinear": {"nonlinear": True},
    "uneven": {"imbalance": 0.6},
    "nonlinear, uneven": {"nonlinear": True, "imbalance": 0.6},
}


def on_log_scale(matrix, kind):
    """What an analysis would go on with: counts are normalised by their own totals and logged."""
    values = matrix.toarray() if sparse.issparse(matrix) else matrix
    return values if kind == "bulk" else np.log1p(values / values.sum(axis=1, keepdims=True) * 1e4)


def measure(kind, case, seed, protect):
    """The errors of no correction, ComBat and `correct`; then the AUROCs of `attribute`'s two scores."""
    adata = adae.datasets.simulate(kind, rng=seed, **CASES[case])
    logged = anndata.AnnData(on_log_scale(adata.X, kind), obs=adata.obs)
    adae.pp.combat(logged, "batch", protect=protect)
    adae.tl.fit(adata, "batch", protect=protect, rng=seed, progress=False)
    adae.tl.correct(adata)
    adae.tl.attribute(adata)
    truth = on_log_scale(adata.layers["truth"], kind)
    results = (logged.X, logged.layers["combat"], on_log_scale(adata.layers["adae_corrected"], kind))
    return [
        *(np.sqrt(np.mean(np.square(result - truth))) for result in results),
        roc_auc_score(adata.var["biology"], adata.varm["adae_attribution"].sum(axis=1)),
        roc_auc_score(adata.var["confounded"], adata.var["adae_moved"]),
    ]


def simulations():
    print(
        "| Data | Confounding | Uncorrected | ComBat | `correct` | Seeds won | Biology AUROC | Moved AUROC |"
    )
    print("|---" * 8 + "|")
    for kind in ("single_cell", "bulk"):
        for case, protect in [*((case, None) for case in CASES), ("uneven", "label")]:
            runs = np.array([measure(kind, case, seed, protect) for seed in SEEDS])
            figures = [f"{mean:.3f}" for mean in runs.mean(axis=0)]
            figures.insert(3, f"{(runs[:, 2] < runs[:, 1]).sum()} of {len(SEEDS)}")
            print(
                "|", " | ".join([kind, case + ", label protected" * bool(protect), *figures]), "|", flush=True
            )


def interferon(path):
    adata = anndata.read_h5ad(path)
    adae.tl.fit(adata, "batch", progress=False)
    adae.tl.attribute(adata)
    print("Moved most in kang_ifnb:", ", ".join(adata.var["adae_moved"].nlargest(10).index))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="without it, only the simulations run")
    if (folder := parser.parse_args().folder) is not None:
        if (found := next(folder.rglob("kang_ifnb.h5ad"), None)) is None:
            parser.error(f"{folder} holds no kang_ifnb.h5ad")
        interferon(found)
    simulations()
