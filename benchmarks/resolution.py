"""Are fine and rare cell types resolved? python benchmarks/resolution.py [DATA] [METHOD] [PART ...].

atlas   120 simulated types, many of them rare. `recall` is the mean over types of how often a cell's
        15 nearest cells in other batches vote for its type; `resolved` counts the types at 0.7 or more.
real    The same recall on real data, with the authors' labels.
rare    The same recall for one real type cut to 30 cells among about 11,000.
seeds   The share of 30 nearest neighbours that survive another seed and another order of the rows.
null    One real batch split at random: the share of neighbours that agree between two such splits.
gaps    One simulated population with a gradient: the k-means silhouette, less that of its PCA.
leiden  The clusters that scanpy's Leiden finds by default in real data, and their ARI with the labels.

The parts `atlas` and `gaps` are simulated, and need no DATA.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from common import CELL_METHODS, command_line, embed, markdown, neighbours, pca, with_mean
from real_data import single_cell
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.neighbors import KNeighborsClassifier
from workloads import logged

REAL = [
    "aml_vangalen",
    "covid_pbmc_pcs",
    "kang_donors",
    "kang_ifnb",
    "pancreas_baron_human_mouse",
    "seqfish_embryo",
]
RARE_TYPES, N_RARE_CELLS = ["B cells", "Dendritic cells", "FCGR3A+ Monocytes"], 30
CLUSTERED = sorted({*REAL, "cellbench_lines", "cellbench_rnamix", "worm_packer"})
SEEDS = ["aml_vangalen", "kang_donors", "pancreas_baron_human_mouse"]
N_GENES, BLOCK_CELLS, RESOLVED_RECALL = 2000, 2000, 0.7


def sequenced(log_means: np.ndarray, depths: np.ndarray, rng: np.random.Generator) -> sparse.csr_matrix:
    rates = np.exp(log_means)
    rates *= (depths / rates.sum(axis=1))[:, None]
    return sparse.csr_matrix(rng.poisson(rates).astype(np.float32))


def stacked(blocks: Iterable[sparse.csr_matrix]) -> sparse.csr_matrix:
    """Like `sparse.vstack`, which would hold the matrix twice."""
    data, indices, lengths = bytearray(), bytearray(), [[0]]
    for block in blocks:
        data += block.data.tobytes()
        indices += block.indices.tobytes()
        lengths.append(np.diff(block.indptr))
    starts = np.concatenate(lengths).cumsum()
    arrays = np.frombuffer(data, np.float32), np.frombuffer(indices, np.int32), starts
    return sparse.csr_matrix(arrays, shape=(len(starts) - 1, N_GENES))


def annotated(counts: sparse.csr_matrix, keep_counts: bool, **obs: np.ndarray) -> ad.AnnData:
    table = pd.DataFrame({key: pd.Categorical(values.astype(str)) for key, values in obs.items()})
    layers = {"counts": counts.copy()} if keep_counts else None
    return logged(ad.AnnData(counts, obs=table.rename(index=str), layers=layers))


def atlas(
    n_cells: int = 100_000,
    n_lineages: int = 12,
    n_subtypes: int = 10,
    n_batches: int = 20,
    depth: float = 800,
    keep_counts: bool = False,
) -> ad.AnnData:
    """Lineages of close subtypes. Batches differ in gene effects (partly by lineage), depth and make-up."""
    rng, n_markers = np.random.default_rng(0), 15
    base = rng.normal(-1.5, 1.3, N_GENES)
    lineages = base + (rng.random((n_lineages, N_GENES)) < 0.08) * rng.normal(1, 1.2, (n_lineages, N_GENES))
    types = np.repeat(lineages, n_subtypes, axis=0)
    for profile in types:
        markers = rng.choice(np.flatnonzero(profile > -1.5), n_markers, replace=False)
        profile[markers] += rng.normal(1.6, 0.3, n_markers)
    abundance = (1 + rng.permutation(len(types))) ** -0.8
    labels = []

    def blocks() -> Iterator[sparse.csr_matrix]:
        for _ in range(n_batches):
            shares = abundance * rng.gamma(2, 1, len(types))
            label = rng.choice(len(types), n_cells // n_batches, p=shares / shares.sum())
            effect = rng.normal(0, 0.35, N_GENES) + rng.normal(0, 0.15, (n_lineages, N_GENES))
            depths = rng.lognormal(np.log(depth) + rng.normal(0, 0.3), 0.35, len(label))
            labels.append(label)
            for start in range(0, len(label), BLOCK_CELLS):
                rows = slice(start, start + BLOCK_CELLS)
                yield sequenced(types[label[rows]] + effect[label[rows] // n_subtypes], depths[rows], rng)

    counts, batch = stacked(blocks()), np.repeat(np.arange(n_batches), n_cells // n_batches)
    return annotated(counts, keep_counts, batch=batch, label=np.concatenate(labels))


def recall(embedding: np.ndarray, obs: pd.DataFrame, among: np.ndarray | None = None) -> pd.Series:
    """By label, over at most 100 of its cells (of those in the mask `among`)."""
    label, batch = obs["label"].to_numpy(str), obs["batch"].to_numpy(str)
    shuffled = np.random.default_rng(0).permutation(len(obs) if among is None else np.flatnonzero(among))
    asked = shuffled[pd.Series(label[shuffled]).groupby(label[shuffled]).cumcount() < 100]
    is_right = np.zeros(len(obs), bool)
    for own in np.unique(batch[asked]):
        rows, voters = asked[batch[asked] == own], batch != own
        vote = KNeighborsClassifier(15, algorithm="brute").fit(embedding[voters], label[voters])
        is_right[rows] = vote.predict(embedding[rows]) == label[rows]
    return pd.Series(is_right[asked]).groupby(label[asked]).mean()


def agreement(one: np.ndarray, other: np.ndarray) -> float:
    first, second = (neighbours(points, 31)[1][:, 1:] for points in (one, other))
    return float((first[:, :, None] == second[:, None, :]).any(axis=2).mean())


def resolution(embedding: np.ndarray, obs: pd.DataFrame) -> dict[str, float]:
    by_type = recall(embedding, obs)
    return {"recall": by_type.mean(), "resolved": (by_type >= RESOLVED_RECALL).sum()}


def seed_agreement(method: str, adata: ad.AnnData, embedding: np.ndarray) -> float:
    """`embedding` is that of the first seed."""
    order = np.random.default_rng(0).permutation(adata.n_obs)
    return agreement(embedding[order], embed(method, adata[order].copy(), seed=1))


def score_atlas(method: str) -> dict[str, float]:
    adata = atlas(keep_counts=method == "scvi")
    return resolution(embed(method, adata), adata.obs)


def score_real(folder: Path, method: str, names: list[str] | None) -> dict[str, float]:
    scores = {}
    for name in names or REAL:
        adata = single_cell(folder, name)
        scores[name] = recall(embed(method, adata), adata.obs).mean()
    return scores


def score_rare(folder: Path, method: str, names: list[str] | None) -> dict[str, float]:
    """The types are those of `kang_donors`, so `names` is ignored."""
    whole, scores = single_cell(folder, "kang_donors"), {}
    for label in RARE_TYPES:
        members, found = np.flatnonzero(whole.obs["label"] == label), []
        for seed in range(3):
            dropped = np.random.default_rng(seed).permutation(members)[N_RARE_CELLS:]
            adata = whole[~np.isin(np.arange(whole.n_obs), dropped)].copy()
            found.append(recall(embed(method, adata, seed), adata.obs)[label])
        scores[label] = np.mean(found)
    return scores


def score_seeds(folder: Path, method: str, names: list[str] | None) -> dict[str, float]:
    scores = {}
    for name in names or SEEDS:
        adata = single_cell(folder, name)
        scores[name] = seed_agreement(method, adata, embed(method, adata))
    return scores


def score_null(folder: Path, method: str, names: list[str] | None) -> dict[str, float]:
    scores = {}
    for name in names or SEEDS:
        adata, results = single_cell(folder, name), []
        adata = adata[adata.obs["batch"] == adata.obs["batch"].mode()[0]].copy()
        for seed in range(2):
            adata.obs["batch"] = pd.Categorical(np.random.default_rng(seed).choice(["a", "b"], adata.n_obs))
            results.append(embed(method, adata))
        scores[name] = agreement(*results)
    return scores


def leiden_clusters(embedding: np.ndarray) -> np.ndarray:
    adata = ad.AnnData(np.asarray(embedding))
    sc.pp.neighbors(adata, use_rep="X", transformer="sklearn")
    sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
    return adata.obs["leiden"].cat.codes.to_numpy()


def leiden(source: ad.AnnData, embedding: np.ndarray) -> dict[str, float]:
    labels, clusters = source.obs["label"].astype(str), leiden_clusters(embedding)
    return {
        "labels": labels.nunique(),
        "clusters": clusters.max() + 1,
        "ARI": adjusted_rand_score(labels, clusters),
    }


def score_leiden(folder: Path, method: str, names: list[str] | None) -> pd.DataFrame:
    return with_mean(
        {name: leiden(a := single_cell(folder, name), embed(method, a)) for name in names or CLUSTERED}
    )


def score_gaps(method: str) -> dict[str, float]:
    rng, n_cells, scores = np.random.default_rng(0), 3000, {}
    base, direction = rng.normal(-1.5, 1.3, N_GENES), (rng.random(N_GENES) < 0.1) * rng.normal(0, 1, N_GENES)
    for name, slope, spread in [("nothing", 0, 0.1), ("depth", 0, 0.7), ("trajectory", 0.5, 0.3)]:
        log_means = base + slope * rng.normal(size=(n_cells, 1)) * direction
        counts = sequenced(log_means, rng.lognormal(7, spread, n_cells), rng)
        adata = annotated(counts, True, batch=rng.integers(3, size=n_cells))
        ours, plain = (
            max(silhouette_score(points, KMeans(k, random_state=0).fit_predict(points)) for k in (2, 4, 8))
            for points in (embed(method, adata), pca(adata.X))
        )
        scores[name] = ours - plain
    return scores | {"worst": max(scores.values())}


SIMULATED = {"atlas": score_atlas, "gaps": score_gaps}
MEASURED = {
    "real": score_real,
    "rare": score_rare,
    "seeds": score_seeds,
    "null": score_null,
    "leiden": score_leiden,
}

if __name__ == "__main__":
    arguments = command_line(__doc__, CELL_METHODS, SIMULATED | MEASURED, needs_data=False)
    if arguments.data is None and MEASURED.keys() & arguments.parts:
        raise SystemExit(f"The parts {', '.join(MEASURED)} need a data folder as the first argument.")
    for part in arguments.parts or (SIMULATED | MEASURED if arguments.data else SIMULATED):
        if part == "leiden":
            print(markdown(score_leiden(arguments.data, arguments.method, arguments.sets), part), flush=True)
            continue
        if part in SIMULATED:
            scores = SIMULATED[part](arguments.method)
        else:
            scores = MEASURED[part](arguments.data, arguments.method, arguments.sets)
            scores["mean"] = np.mean(list(scores.values()))
        print(part, {key: round(float(value), 3) for key, value in scores.items()}, flush=True)
