"""Each stage and loss, switched off: python benchmarks/ablation.py DATA [cells|cohort].

Cells
  scIB total       The audit's, as the mean over four real sets.
  Species mixing   The mixing of labels.py between human and mouse pancreas, fitted by donor.
  Purity           The mean of integration.py's three cases in kang_ifnb.
  Leiden ARI       That of resolution.py, as the mean over the four sets.
  Mixtures         The same on cellbench_rnamix, whose samples differ in depth by design.
  Seeds            The agreement of resolution.py on the pancreas.
  Types of 60      Those resolved in a simulated atlas of 30,000 cells.
Cohort
  Study accuracy   That of cohorts.py on breast_3study.
  Unseen           The same among rows that the fit did not see.
  Tumour R²        A ridge's R² of the tumour fraction among the cancers of cfdna_griffin.
  Age R²           The forest's of cohorts.py, in tcga_glioma_methylation.
  Single           The accuracy of cohorts.py with one sample a call, on breast_3study.
  Classes          The silhouette of three simulated, distinct classes whose mix differs between studies.

Every figure is from one seed.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
from cohorts import NUMBER_FOLDS, age, deployment, study_accuracies
from common import embed, markdown
from integration import CASES, purity
from labels import mixing
from real_data import bulk, read, single_cell
from resolution import atlas, leiden, resolution, seed_agreement
from sklearn.linear_model import RidgeCV
from sklearn.metrics import silhouette_score
from sklearn.model_selection import cross_val_score
from tqdm.auto import tqdm

from adae._data.groups import renumber
from adae._metrics.neighbours import nearest
from adae._metrics.reference import principal_components
from adae._metrics.scib import N_NEIGHBOURS, scib_scores
from adae._recipes import cells, cohort
from adae._recipes.fitting import RECIPES

PANCREAS = "pancreas_baron_human_mouse"
CELL_SETS = ["cellbench_lines", "kang_ifnb", PANCREAS, "worm_packer"]
#: The parameters that each row changes.
CELL_CHANGES = {
    "Default": {},
    "No centroid axes": {"centroid_rounds": 0},
    "No shrinkage": {"shrinkage": 0},
    "No matched shift": {"matched_shift": False},
    "No whitening": {"whitening": 0},
    "No depth whitening": {"depth_whitening": 0},
    "No local whitening": {"local_whitening": 0},
    "No residual axes": {"residual": 0},
    "No adversary": {"contest": cells.PARAMETERS.contest._replace(categorical=0, continuous=0)},
    "No metric loss": {"metric": 0},
    "No soft clusters": {"soft_passes": 0},
    "No damping": {"damping": 0},
    "500 gene clusters": {},
    "strength=3": {},
}
COHORT_CHANGES = {
    "Default": {},
    "No robust weights": {"robust": False},
    "No matching of spreads": {"spread": 0},
    "No discount of genes that differ by study": {"between": 0},
    "No adversary": {"contest": cohort.PARAMETERS.contest._replace(categorical=0, continuous=0)},
    "No search for classes": {"find_classes": False},
}
#: These are options of `fit`, and no parameters of a recipe.
METHODS = {"500 gene clusters": "adae_clusters", "strength=3": "adae_strong"}

Scorer = Callable[[str], dict[str, float]]


def scib_total(adata: ad.AnnData) -> Callable[[np.ndarray], float]:
    """The audit's total of an embedding, without its slow probes."""
    rows = np.flatnonzero(adata.obs[["batch", "label"]].notna().all(axis=1))
    batches, labels = (renumber(adata.obs[key].cat.codes.to_numpy(int)[rows]) for key in ("batch", "label"))
    before = principal_components(adata, rows)

    def total(embedding: np.ndarray) -> float:
        points, rng = embedding[rows], np.random.default_rng(0)
        return scib_scores(points, nearest(points, N_NEIGHBOURS), batches, labels, before, False, rng)[
            "total"
        ]

    return total


def cell_scorer(folder: Path) -> Scorer:
    sets, simulated = {name: single_cell(folder, name) for name in CELL_SETS}, atlas(30_000, n_lineages=6)
    totals = {name: scib_total(adata) for name, adata in sets.items()}
    mixtures = single_cell(folder, "cellbench_rnamix")
    cases = [case for case, (name, *_) in CASES.items() if name == "kang_ifnb"]

    def scores(method: str) -> dict[str, float]:
        embeddings = {name: embed(method, adata) for name, adata in sets.items()}
        return {
            "scIB total": np.mean([totals[name](embeddings[name]) for name in sets]),
            "Species mixing": mixing(embeddings[PANCREAS], sets[PANCREAS].obs, "species"),
            "Purity": np.mean([purity(method, sets["kang_ifnb"], case) for case in cases]),
            "Leiden ARI": np.mean([leiden(sets[name], embeddings[name])["ARI"] for name in sets]),
            "Mixtures": leiden(mixtures, embed(method, mixtures))["ARI"],
            "Seeds": seed_agreement(method, sets[PANCREAS], embeddings[PANCREAS]),
            "Types of 60": resolution(embed(method, simulated), simulated.obs)["resolved"],
        }

    return scores


def distinct_classes() -> ad.AnnData:
    """Three studies of 100 samples, each with 80 of its own favourite class and 10 of each other one."""
    rng, batch = np.random.default_rng(0), np.repeat(np.arange(3), 100)
    label = (batch + np.tile(np.repeat(np.arange(3), [80, 10, 10]), 3)) % 3
    classes, studies = rng.normal(0, 0.7, (2, 3, 1000))
    values = rng.normal(8, 1, (len(batch), 1000)) + classes[label] + studies[batch]
    obs = pd.DataFrame({"batch": batch, "label": label}).astype(str).astype("category")
    return ad.AnnData(values.astype(np.float32), obs=obs.rename(index=str))


def tumour_fraction(points: np.ndarray, obs: pd.DataFrame) -> float:
    fraction = obs["tumor_fraction"].to_numpy(float)
    rows, probe = (obs["label"] == "cancer").to_numpy() & ~np.isnan(fraction), RidgeCV(np.logspace(-1, 4, 8))
    return cross_val_score(probe, points[rows] / points.std(), fraction[rows], cv=NUMBER_FOLDS).mean()


def cohort_scorer(folder: Path) -> Scorer:
    breast, simulated = bulk(folder, "breast_3study"), distinct_classes()
    plasma, gliomas = read(folder, "cfdna_griffin"), read(folder, "tcga_glioma_methylation")

    def scores(method: str) -> dict[str, float]:
        return {name.capitalize(): value for name, value in study_accuracies(method, breast).items()} | {
            "Tumour R²": tumour_fraction(embed(method, plasma), plasma.obs),
            "Age R²": age(method, gliomas)["forest R²"],
            "Single": deployment(method, breast)["single"],
            "Classes": silhouette_score(embed(method, simulated), simulated.obs["label"]),
        }

    return scores


PARTS = {"cells": (cells, CELL_CHANGES, cell_scorer), "cohort": (cohort, COHORT_CHANGES, cohort_scorer)}


def run(folder: Path, part: str) -> pd.DataFrame:
    recipe, changes, scorer = PARTS[part]
    scores, rows = scorer(folder), {}
    for name, change in tqdm(changes.items(), part, disable=None):
        changed = partial(recipe.fit, parameters=replace(recipe.PARAMETERS, **change))
        with patch.dict(RECIPES, {part: changed}):
            rows[name] = scores(METHODS.get(name, "adae"))
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with the h5ad files, at any depth")
    parser.add_argument("part", nargs="?", choices=PARTS, help="by default both")
    arguments = parser.parse_args()
    for part in [arguments.part] if arguments.part else PARTS:
        print(markdown(run(arguments.data, part), part.capitalize()), end="\n\n", flush=True)
