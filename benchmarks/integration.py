"""Integration of real single cells: python benchmarks/integration.py DATA [METHOD] [PART ...].

scib    The scores of scib-metrics 0.5.10, and the detail that survives inside each label.
purity  Do populations found on only one side survive? Each case keeps some labels only in one group of
        batches and others only in the rest. Their purity is the share of 15 neighbours with the same label.
"""

import native_blas  # noqa: F401

# isort: split
import time
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from common import CELL_METHODS, command_line, embed, markdown, neighbours, pca, with_mean
from real_data import single_cell
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

MAX_SCORED_CELLS = 6000
BENCHMARK = [
    "aml_vangalen",
    "cellbench_lines",
    "cellbench_rnamix",
    "kang_ifnb",
    "pancreas_baron_human_mouse",
    "worm_packer",
]
HUMAN = ["human1", "human2", "human3", "human4"]
PLATES = ["sc_celseq2_5cl_p1", "sc_celseq2_5cl_p2", "sc_celseq2_5cl_p3"]
#: The data set, one group of batches, the labels kept only there, and those kept only elsewhere.
CASES = {
    "b_vs_nk": ("kang_ifnb", ["CTRL"], ["B", "B Activated"], ["NK"]),
    "cd16_vs_dc": ("kang_ifnb", ["CTRL"], ["CD16 Mono"], ["DC"]),
    "mono_vs_t": ("kang_ifnb", ["CTRL"], ["CD14 Mono"], ["CD4 Naive T", "CD4 Memory T"]),
    "cell_lines": ("cellbench_lines", PLATES, ["H1975"], ["H2228"]),
    "alpha_vs_delta": ("pancreas_baron_human_mouse", HUMAN, ["alpha"], ["delta"]),
    "ductal_vs_beta": ("pancreas_baron_human_mouse", ["human1", "human3", "mouse1"], ["ductal"], ["beta"]),
}


def detail(obs: pd.DataFrame, embedding: np.ndarray, uncorrected: np.ndarray) -> float:
    """Rank agreement of distances inside one label of one batch, before and after.

    scIB rewards collapsing each label to a point; this falls when a method does.
    """
    groups = obs.groupby(["batch", "label"], observed=True).indices.values()
    groups = [rows[:200] for rows in groups if len(rows) >= 30]
    return float(np.mean([spearmanr(pdist(embedding[r]), pdist(uncorrected[r]))[0] for r in groups]))


def scib(adata: ad.AnnData, embedding: np.ndarray) -> dict[str, float]:
    import jax
    from scib_metrics.benchmark import Benchmarker
    from scib_metrics.nearest_neighbors import NeighborsResults

    def exact_neighbours(points: np.ndarray, k: int) -> NeighborsResults:
        distances, indices = neighbours(points, k)
        return NeighborsResults(indices=indices, distances=distances)

    rows = np.random.default_rng(0).permutation(adata.n_obs)[:MAX_SCORED_CELLS]
    obs = adata.obs[["batch", "label"]].iloc[rows]
    spaces = {"after": np.asarray(embedding, np.float32)[rows], "before": pca(adata.X)[rows]}
    bench = Benchmarker(
        ad.AnnData(obs=obs, obsm=spaces),
        batch_key="batch",
        label_key="label",
        embedding_obsm_keys=["after"],
        pre_integrated_embedding_obsm_key="before",
        progress_bar=False,
    )
    bench.prepare(exact_neighbours)
    bench.benchmark()
    jax.clear_caches()  # One compiled kernel per label size exhausts the memory maps.
    result = bench.get_results(min_max_scale=False).loc["after"]
    return {
        "total": float(result["Total"]),
        "bio": float(result["Bio conservation"]),
        "batch": float(result["Batch correction"]),
        "detail": detail(obs, spaces["after"], spaces["before"]),
    }


def score_scib(folder: Path, method: str, names: list[str]) -> pd.DataFrame:
    rows = {}
    for name in names:
        adata = single_cell(folder, name)
        start = time.perf_counter()
        embedding = embed(method, adata)
        seconds = time.perf_counter() - start
        rows[name] = scib(adata, embedding) | {"seconds": seconds}
    return with_mean(rows)


def purity(method: str, adata: ad.AnnData, case: str) -> float:
    _, group, only_here, only_there = CASES[case]
    here, label = adata.obs["batch"].isin(group), adata.obs["label"]
    adata = adata[~(label.isin(only_here) & ~here | label.isin(only_there) & here)].copy()
    labels = adata.obs["label"].to_numpy(str)
    same = (labels[neighbours(embed(method, adata), 16)[1][:, 1:]] == labels[:, None]).mean(axis=1)
    return float(np.mean([same[labels == watched].mean() for watched in only_here + only_there]))


def score_purity(folder: Path, method: str, names: list[str]) -> pd.DataFrame:
    cases = {case: name for case, (name, *_) in CASES.items() if name in names}
    return with_mean(
        {case: {"purity": purity(method, single_cell(folder, name), case)} for case, name in cases.items()}
    )


PARTS = {"scib": score_scib, "purity": score_purity}

if __name__ == "__main__":
    arguments = command_line(__doc__, CELL_METHODS, PARTS)
    for part in arguments.parts or PARTS:
        table = PARTS[part](arguments.data, arguments.method, arguments.sets or BENCHMARK)
        print(markdown(table, part), end="\n\n", flush=True)
