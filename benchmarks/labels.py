"""What do few, one-sided or wrong cell types buy? python benchmarks/labels.py DATA [METHOD].

none    No labels: the figure to beat.
some    A random fifth of the cells keep their label.
side    Only the first half of the batches are labelled.
wrong   Every cell is labelled, but 30% carry the label of a random other cell.

`recall` is resolution.py's, asked only of the cells whose label was withheld or replaced; `gain` is its
change from no labels, on those cells. `mixing` is the share of other-batch cells among a cell's 15
neighbours of its own type, over the share that chance would give.

The method `adae` gets the labels as `label=`, and `adae_protect` as `protect=`. `scanvi` is scVI with no
labels, and otherwise scANVI trained for 20 more epochs from that model.
"""

from collections.abc import Callable
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from common import command_line, embed, fitted, neighbours, trained_scvi, unlabelled
from real_data import single_cell
from resolution import recall

BENCHMARK = ["aml_vangalen", "kang_ifnb", "pancreas_baron_human_mouse", "worm_packer"]
ROLES = {"adae": "label", "adae_protect": "protect"}

Guide = Callable[[pd.Series], np.ndarray]


def given_labels(obs: pd.DataFrame, case: str) -> tuple[pd.Series, np.ndarray]:
    """The labels that the method sees, and the cells for which they are not the truth."""
    rng, label = np.random.default_rng(0), obs["label"]
    if case == "wrong":
        is_hidden = rng.random(len(obs)) < 0.3
        return label.mask(is_hidden, rng.permutation(label.to_numpy())), is_hidden
    batch = obs["batch"].cat.codes.to_numpy()
    is_hidden = rng.random(len(obs)) < 0.8 if case == "some" else batch > batch.max() / 2
    return label.mask(is_hidden), is_hidden


def start_adae(method: str, source: ad.AnnData) -> tuple[np.ndarray, Guide]:
    """The embedding with no labels, and a function that gives the one with labels."""

    def guided(given: pd.Series) -> np.ndarray:
        adata = unlabelled(source)
        adata.obs["given"] = given
        return fitted(adata, **{ROLES[method]: "given"})

    return embed("adae", source), guided


def start_scanvi(method: str, source: ad.AnnData) -> tuple[np.ndarray, Guide]:
    from scvi.model import SCANVI

    plain = trained_scvi(source)

    def guided(given: pd.Series) -> np.ndarray:
        adata = plain.adata.copy()
        adata.obs["given"] = given.astype(object).fillna("withheld")
        model = SCANVI.from_scvi_model(plain, "withheld", labels_key="given", adata=adata)
        model.train(max_epochs=20, enable_progress_bar=False)
        return model.get_latent_representation()

    return plain.get_latent_representation(), guided


def mixing(embedding: np.ndarray, obs: pd.DataFrame, key: str = "batch") -> float:
    found, expected = 0.0, 0.0
    for rows in obs.groupby("label", observed=True).indices.values():
        batch = obs[key].cat.codes.to_numpy()[rows]
        if len(rows) >= 50:
            found += (batch[neighbours(embedding[rows], 16)[1][:, 1:]] != batch[:, None]).mean()
            expected += 1 - np.square(np.bincount(batch) / len(rows)).sum()
    return found / expected


def run(folder: Path, method: str, names: list[str]) -> pd.DataFrame:
    rows = {}
    for name in names:
        adata = single_cell(folder, name)
        plain, guided = (start_adae if method in ROLES else start_scanvi)(method, adata)
        rows[name, "none"] = {"recall": recall(plain, adata.obs).mean(), "mixing": mixing(plain, adata.obs)}
        for case in ("some", "side", "wrong"):
            given, is_hidden = given_labels(adata.obs, case)
            embedding = guided(given)
            after, before = (recall(points, adata.obs, is_hidden).mean() for points in (embedding, plain))
            rows[name, case] = {
                "recall": after,
                "gain": after - before,
                "mixing": mixing(embedding, adata.obs),
            }
    table = pd.DataFrame(rows).T
    return pd.concat([table, pd.concat({"mean": table.groupby(level=1, sort=False).mean()})])


if __name__ == "__main__":
    arguments = command_line(__doc__, [*ROLES, "scanvi"])
    print(run(arguments.data, arguments.method, arguments.sets or BENCHMARK).round(3).to_string())
