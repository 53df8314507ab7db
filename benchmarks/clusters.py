"""Are Leiden's clusters real? python benchmarks/clusters.py DATA [METHOD].

Each cell's molecules are split at random into two halves, whose sampling noise is independent. The method
and scanpy's Leiden see the first half. A logistic regression on the second half then tells each cluster from
its nearest one, in cross-validation. Depth is regressed out of that half first, so a cluster of noise or of
shallow cells scores near 0.5. A cluster is confirmed at an AUROC of 0.8. A cluster of one batch passes too:
integration.py measures those. The figures are means over three seeds.
"""

import anndata as ad
import numpy as np
import pandas as pd
from common import CELL_METHODS, command_line, embed, markdown, neighbours, with_mean
from real_data import single_cell
from resolution import leiden_clusters
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from workloads import logged

COUNTED = [
    "aml_vangalen",
    "cellbench_lines",
    "cellbench_rnamix",
    "kang_donors",
    "kang_ifnb",
    "pancreas_baron_human_mouse",
    "worm_packer",
]
CONFIRMED_AUROC = 0.8


def halves(source: ad.AnnData, rng: np.random.Generator) -> list[ad.AnnData]:
    counts = source.layers["counts"]
    first = counts.copy()
    first.data = rng.binomial(counts.data.round().astype(int), 0.5).astype(np.float32)
    parts = []
    for half in (first, counts - first):
        half.eliminate_zeros()
        obs = source.obs[["batch", "label"]].assign(depth=np.log1p(half.sum(axis=1).A1))
        parts.append(logged(ad.AnnData(half.copy(), obs=obs, layers={"counts": half})))
    return parts


def separation(held_out: ad.AnnData, is_first: np.ndarray) -> float:
    """The AUROC between the two clusters that `held_out` holds."""
    depth = held_out.obs["depth"].to_numpy() - held_out.obs["depth"].mean()
    values, nuisance = held_out.X.toarray(), np.c_[depth, depth**2]
    values -= LinearRegression().fit(nuisance, values).predict(nuisance)
    points = PCA(np.clip(len(values) // 10, 2, 50), svd_solver="randomized", random_state=0).fit_transform(
        values
    )
    folds = StratifiedKFold(min(5, is_first.sum(), (~is_first).sum()), shuffle=True, random_state=0)
    classifier = LogisticRegression(C=0.1, max_iter=500)
    return cross_val_score(classifier, points / points.std(), is_first, cv=folds, scoring="roc_auc").mean()


def score(method: str, source: ad.AnnData, seed: int) -> dict[str, float]:
    seen, held_out = halves(source, np.random.default_rng(seed))
    embedding = np.asarray(embed(method, seen, seed))
    clusters = leiden_clusters(embedding)
    centres = pd.DataFrame(embedding).groupby(clusters).mean().to_numpy()
    scores = []
    for pair in neighbours(centres, 2)[1]:
        rows = np.isin(clusters, pair)
        scores.append(separation(held_out[rows], clusters[rows] == pair[0]))
    n_confirmed = (np.array(scores) >= CONFIRMED_AUROC).sum()
    return {"clusters": len(scores), "confirmed": n_confirmed, "unconfirmed": len(scores) - n_confirmed}


if __name__ == "__main__":
    arguments = command_line(__doc__, CELL_METHODS)
    table = {}
    for name in arguments.sets or COUNTED:
        adata = single_cell(arguments.data, name)
        table[name] = pd.DataFrame([score(arguments.method, adata, seed) for seed in range(3)]).mean()
    print(markdown(with_mean(table), "Data"))
