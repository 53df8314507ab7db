"""Rerun the experiments of the AD-AE and METCC papers, and print the tables of docs/papers.md.

    python benchmarks/papers.py DATA --output RESULTS

DATA holds breast_3study, tcga_glioma, cfdna_griffin and crc_microbiome as h5ad files. Each result of an
experiment, method and seed is one file under RESULTS, so a stopped run resumes where it was.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from common import markdown_rows
from real_data import read
from tqdm.auto import tqdm

import adae
from adae._evaluation.prediction import draw_folds, neighbours, outcomes, score
from adae._files import atomic_path
from adae._metrics.probes import leakage

DATA_SETS = ("breast_3study", "tcga_glioma", "cfdna_griffin", "crc_microbiome")
#: The largest study, and the one on another platform.
HELD_OUT, OTHER_STUDIES = "SCANB", ("EXPO", "VDX")
#: Side experiments and the long schedules have fewer seeds.
N_SEEDS, N_FEW_SEEDS = 5, 3
NETWORKS = ("autoencoder_paper", "adae_paper", "adae")
BATCH_METHODS = ("pca", "center", "standardize", "combat", *NETWORKS)
METCC_METHODS = ("pca_paper", "pca", "hcp", "metcc_paper", "metcc")
SWEEPS = {"n_latent": (10, 150), "n_clusters": (50, 200)}
#: The λ of 1 that the paper states, where the preset has the 0.1 of its authors' scripts.
STATED_WEIGHT = "adae_paper strength=10"
#: The alternations of the authors' glioma scripts, where the preset has the 200 of their breast script.
LONG_SEX, LONG_AGE = "adae_paper n_steps=3000", "adae_paper n_steps=5000"
SAME_MIX = "adae composition=reference"
COLOURS = {"batch": "Study", "label": "ER status", "grade": "Grade"}


@dataclass(frozen=True)
class Experiment:
    """`run(data, method, seed)` gives rows of a `column` heading and its `value`."""

    title: str
    data_set: str
    run: Callable[[ad.AnnData, str, int], pd.DataFrame]
    methods: Sequence[str]
    n_seeds: int = N_SEEDS

    def seeds(self, method: str) -> range:
        return range(N_FEW_SEEDS if method in (LONG_SEX, LONG_AGE) else self.n_seeds)


def split_settings(method: str) -> tuple[str, dict[str, Any]]:
    """A method with changed settings is spelt as in `adae n_latent=10`."""
    name, *settings = method.split()
    pairs = (setting.split("=") for setting in settings)
    return name, {key: int(value) if value.isdigit() else value for key, value in pairs}


def breast_embedding(adata: ad.AnnData, method: str, seed: int, fitted: np.ndarray) -> np.ndarray:
    name, options = split_settings(method)
    name, _, preset = name.partition("_")
    reference, composition = adata[fitted].copy(), options.pop("composition", "unknown")
    adae.tl.fit(reference, "batch", method=name, preset=preset or None, rng=seed, progress=False, **options)
    return adae.tl.transform(adata, reference, composition=composition, rng=seed, copy=True).obsm["X_adae"]


def fitted_rows(adata: ad.AnnData, figure: int) -> np.ndarray:
    return (adata.obs["batch"] != HELD_OUT).to_numpy() | (figure == 4)


def mixing(figure: int, adata: ad.AnnData, method: str, seed: int) -> pd.DataFrame:
    """What figures 4 and 5 show by eye: whether the studies mix, and whether neighbours share ER status."""
    fitted = fitted_rows(adata, figure)
    embedding = breast_embedding(adata, method, seed, fitted)
    batch, label = (adata.obs[key].cat.codes.to_numpy() for key in ("batch", "label"))
    test = draw_folds(label, 2, np.random.default_rng(seed)) == 0 if fitted.all() else ~fitted
    wanted, domain = outcomes(label), batch if fitted.all() else fitted.astype(int)
    predicted = neighbours(embedding, wanted, (label >= 0) & ~test)
    others = outcomes(domain)
    values = {
        "Leakage": leakage(embedding, domain, rng=seed).value,
        "Neighbours of own study": (neighbours(embedding, others, np.ones_like(test)) * others).sum(1).mean(),
        "ER, kNN AUROC": score("auroc", predicted, wanted, (label >= 0) & test),
    }
    return pd.DataFrame({"column": list(values), "value": list(values.values())})


def transfer(
    adata: ad.AnnData, domain: str, label: list[str], method: str, seed: int, **keywords: Any
) -> pd.DataFrame:
    return adae.tl.generalization(
        adata, domain, label, methods=method, n_seeds=1, metric="pr_auc", rng=seed, progress=False, **keywords
    )


def breast(
    adata: ad.AnnData,
    method: str,
    seed: int,
    held_out: Sequence[str] = (HELD_OUT,),
    scores: Sequence[str] = ("internal", "external", "gap"),
) -> pd.DataFrame:
    name, options = split_settings(method)
    composition = options.pop("composition", "unknown")
    keywords = {"held_out": held_out, "continuous": "grade", "composition": composition, "options": options}
    table = transfer(adata, "batch", ["label", "grade"], name, seed, **keywords)
    table = table.melt(["domain", "label"], scores, ignore_index=False).sort_index(kind="stable")
    heading = table["label"].map({"label": "ER", "grade": "Grade"}) + ", " + table["variable"]
    return table.assign(column=heading if len(held_out) == 1 else table["domain"] + ": " + heading)


def glioma(domain: str, adata: ad.AnnData, method: str, seed: int) -> pd.DataFrame:
    name, options = split_settings(method)
    table = transfer(adata, domain, ["label"], name, seed, fit_on_all=True, options=options)
    return table.assign(column="To " + table["domain"], value=table["external"])


def metcc(adata: ad.AnnData, method: str, seed: int) -> pd.DataFrame:
    table = adae.tl.cross_validate(adata, "label", ["batch", "age"], methods=method, rng=seed, progress=False)
    heading = table["target"].replace("batch", "study").str.capitalize()
    heading += table["classifier"].map({"knn": ", kNN", "logistic": ", LR"})
    return table.assign(column=heading, value=table["score"])


def label_only(adata: ad.AnnData, method: str, seed: int, *, shuffled: bool) -> pd.DataFrame:
    if shuffled:
        adata = adata.copy()
        adata.obs["label"] = np.random.default_rng(seed).permutation(adata.obs["label"])
    table = adae.tl.cross_validate(adata, "label", methods=method, rng=seed, progress=False)
    heading = table["classifier"].map({"knn": "Label, kNN", "logistic": "Label, LR"})
    return table.assign(column=heading, value=table["score"])


def experiments() -> dict[str, Experiment]:
    swept = [f"{m} {key}={value}" for key, values in SWEEPS.items() for value in values for m in NETWORKS]
    external = partial(breast, scores=["external"])
    elsewhere = partial(external, held_out=OTHER_STUDIES)
    found = {
        "figure4": Experiment(
            "All studies fitted", "breast_3study", partial(mixing, 4), [*NETWORKS, STATED_WEIGHT]
        ),
        "figure5": Experiment(
            f"{HELD_OUT} held out", "breast_3study", partial(mixing, 5), (*NETWORKS, SAME_MIX)
        ),
        "figure6": Experiment(f"{HELD_OUT} held out", "breast_3study", breast, (*BATCH_METHODS, SAME_MIX)),
        "figure7": Experiment(
            "Across sexes", "tcga_glioma", partial(glioma, "sex"), (*BATCH_METHODS, LONG_SEX)
        ),
        "figure8": Experiment(
            "Across ages", "tcga_glioma", partial(glioma, "age"), ("pca", *NETWORKS, LONG_AGE)
        ),
        "studies": Experiment(
            "Other studies held out", "breast_3study", elsewhere, (*NETWORKS, SAME_MIX), N_FEW_SEEDS
        ),
        "sweeps": Experiment(
            "One setting changed", "breast_3study", external, [*swept, STATED_WEIGHT], N_FEW_SEEDS
        ),
    }
    for name in DATA_SETS[2:]:
        short, plain, shuffled = name.split("_")[0], *(partial(label_only, shuffled=s) for s in (False, True))
        found[f"{short}_tables"] = Experiment("METCC's tables 1 and 2", name, metcc, METCC_METHODS)
        found[f"{short}_label_only"] = Experiment("No confounder given", name, plain, ["metcc"], N_FEW_SEEDS)
        found[f"{short}_shuffled"] = Experiment(
            "Shuffled labels", name, shuffled, METCC_METHODS[-2:], N_FEW_SEEDS
        )
    return found


def result_path(output: Path, experiment: str, method: str, seed: int) -> Path:
    return output / experiment / f"{method.replace(' ', '-')}-{seed}.csv"


def markdown(results: pd.DataFrame) -> str:
    """Methods by headings: the mean and standard deviation over seeds."""
    headings = results["column"].unique()
    lines = [["Method", *headings, "Seeds"]]
    for method, rows in results.groupby("method", sort=False):
        summary = rows.groupby("column")["value"].agg(["mean", "std"]).loc[headings]
        cells = [f"{mean:.3f} ± {spread:.3f}".removesuffix(" ± nan") for mean, spread in summary.to_numpy()]
        lines.append([f"`{method}`", *cells, str(rows["seed"].nunique())])
    return markdown_rows(lines)


def draw(adata: ad.AnnData, figure: int, path: Path) -> None:
    """UMAPs of the first seed: a row for each method and a column for each colouring."""
    canvas, axes = plt.subplots(len(NETWORKS), len(COLOURS), figsize=(8, 7.5), layout="constrained")
    fitted = fitted_rows(adata, figure)
    for method, row in zip(NETWORKS, axes, strict=True):
        shown = ad.AnnData(obs=adata.obs, obsm={"latent": breast_embedding(adata, method, 0, fitted)})
        sc.pp.neighbors(shown, use_rep="latent")
        sc.tl.umap(shown)
        order = np.random.default_rng(0).permutation(adata.n_obs)
        for (key, title), ax in zip(COLOURS.items(), row, strict=True):
            values = pd.Categorical(adata.obs[key].convert_dtypes())
            colours = np.array([*(f"C{i}" for i in range(len(values.categories))), "lightgrey"])
            for rows, marker in ((order[fitted[order]], "o"), (order[~fitted[order]], "+")):
                points = shown.obsm["X_umap"][rows].T
                size, width = (7, 0) if marker == "o" else (14, 0.7)
                ax.scatter(*points, s=size, c=colours[values.codes[rows]], marker=marker, linewidths=width)
            ax.set(xticks=[], yticks=[])
            if method == NETWORKS[0]:
                ax.set_title(title)
            if method == NETWORKS[-1]:
                keys = [plt.Line2D([], [], marker="s", linestyle="", color=colour) for colour in colours[:-1]]
                place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": 3, "frameon": False}
                ax.legend(keys, values.categories, columnspacing=0.5, handletextpad=0, **place)
        row[0].set_ylabel(method)
    with atomic_path(path) as scratch:
        canvas.savefig(scratch, dpi=90)
    plt.close(canvas)


def parse(names: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    methods = list(dict.fromkeys(BATCH_METHODS + METCC_METHODS))
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument(
        "--experiments", nargs="*", choices=names, default=names, metavar="NAME", help="%(choices)s"
    )
    parser.add_argument(
        "--methods", nargs="*", choices=methods, default=methods, metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--seeds", type=int, default=N_SEEDS, help="the most seeds to run")
    parser.add_argument("--redo", action="store_true", help="replace stored results of the chosen methods")
    parser.add_argument("--pictures", type=Path, help="also draw figures 4 and 5 into this folder")
    arguments = parser.parse_args()
    if missing := [name for name in DATA_SETS if not any(arguments.data.rglob(f"{name}.h5ad"))]:
        parser.error(f"{arguments.data} has no h5ad file for {', '.join(missing)}.")
    return arguments


def main() -> None:
    known = experiments()
    arguments = parse(list(known))
    path = partial(result_path, arguments.output)
    # Seed by seed, so that a stopped run has every experiment.
    jobs = [
        (name, method, seed)
        for seed in range(arguments.seeds)
        for name in arguments.experiments
        for method in known[name].methods
        if seed in known[name].seeds(method) and split_settings(method)[0] in arguments.methods
    ]
    for name, method, seed in tqdm([job for job in jobs if arguments.redo or not path(*job).exists()]):
        result = known[name].run(read(arguments.data, known[name].data_set), method, seed)
        path(name, method, seed).parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path(name, method, seed)) as scratch:
            result[["column", "value"]].to_csv(scratch, index=False)
    for name in arguments.experiments:
        stored = [
            pd.read_csv(path(name, method, seed)).assign(method=method, seed=seed)
            for method in known[name].methods
            for seed in known[name].seeds(method)
            if path(name, method, seed).exists()
        ]
        if stored:
            print(
                f"\n## {name}: {known[name].title}, {known[name].data_set}\n\n{markdown(pd.concat(stored))}"
            )
    if arguments.pictures is not None:
        arguments.pictures.mkdir(parents=True, exist_ok=True)
        for figure in (4, 5):
            draw(read(arguments.data, "breast_3study"), figure, arguments.pictures / f"figure{figure}.png")


if __name__ == "__main__":
    main()
