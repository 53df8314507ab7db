"""Label transfer to each batch left out in turn: python benchmarks/mapping.py DATA.

Beside `transform` run symphonypy, and a joint fit that saw the left-out batch. All three vote alike.
"""

import logging

import anndata as ad
import harmonypy
import numpy as np
import pandas as pd
import scanpy as sc
import symphonypy
from common import command_line, markdown
from real_data import single_cell
from sklearn.neighbors import KNeighborsClassifier

import adae

DATA_SETS = ["pancreas_baron_human_mouse", "kang_donors", "cellbench_lines"]


def symphony(reference: ad.AnnData, query: ad.AnnData) -> tuple[np.ndarray, np.ndarray]:
    reference, query = reference.copy(), query.copy()
    reference.X = reference.X.toarray()
    reference.var["highly_variable"] = reference.X.std(axis=0) > 0
    sc.pp.scale(reference, max_value=10)
    sc.pp.pca(reference, n_comps=30)
    # symphonypy's own wrapper reads harmonypy's matrices in the orientation they had before 2.0.
    result = harmonypy.run_harmony(reference.obsm["X_pca"], reference.obs, "batch", verbose=False)
    members, corrected = np.asarray(result.R).T, np.asarray(result.Z_corr)
    reference.obsm["X_pca_harmony"] = corrected
    reference.uns["harmony"] = {
        "Nr": members.sum(axis=1),
        "C": members @ corrected,
        "K": len(members),
        "sigma": np.full(len(members), 0.1),
        "ref_basis_loadings": "PCs",
        "ref_basis_adjusted": "X_pca_harmony",
        "converged": True,
        "R": members,
    }
    symphonypy.tl.map_embedding(query, reference, key="batch")
    return corrected, query.obsm["X_pca_harmony"]


def accuracies(adata: ad.AnnData) -> pd.Series:
    joint = adae.tl.fit(adata, "batch", progress=False, copy=True).obsm["X_adae"]
    scores = []
    for batch in adata.obs["batch"].unique():
        is_query = (adata.obs["batch"] == batch).to_numpy()
        reference, query = adata[~is_query].copy(), adata[is_query].copy()
        spaces = {"symphonypy": symphony(reference, query), "joint fit": (joint[~is_query], joint[is_query])}
        adae.tl.fit(reference, "batch", progress=False)
        adae.tl.transfer_labels(query, reference, "label")
        truth = query.obs["label"].to_numpy(str)
        row = {"adae": np.mean(query.obs["label_predicted"].to_numpy(str) == truth)}
        for name, (known, new) in spaces.items():
            voters = KNeighborsClassifier(15, weights="distance").fit(
                known, reference.obs["label"].to_numpy(str)
            )
            row[name] = voters.score(new, truth)
        scores.append(row)
    return pd.DataFrame(scores).mean()


if __name__ == "__main__":
    logging.getLogger("symphonypy").setLevel(logging.ERROR)
    arguments = command_line(__doc__, ["adae"])
    table = {name: accuracies(single_cell(arguments.data, name)) for name in arguments.sets or DATA_SETS}
    print(markdown(pd.DataFrame(table).T, "Data"))
