"""Every default, by recipe, and the rule that picks a recipe from the data."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from adae._core.features import centre_and_fill, gene_weights, variances
from adae._core.linear import principal_axes, unit_rows
from adae._data.groups import group_means
from adae._data.rows import Block, dense
from adae._options import Options, Regime


@dataclass(frozen=True)
class Settings:
    """The settings of one fit. The last five are weights of losses; zero leaves a loss out."""

    recipe: str
    n_latent: int
    n_clusters: int | None
    n_hidden: int
    n_steps: int
    minibatch: int
    learning_rate: float
    activation: str = "silu"
    dropout: float = 0.0
    noise: float = 0.0
    n_adversary_hidden: int = 64
    strength: float = 1.0
    variational: bool = False
    loss: str | None = None
    reconstruction: float = 0.0
    metric: float = 0.0
    anchor: float = 0.0
    categorical_adversary: float = 0.0
    continuous_adversary: float = 0.0

    @property
    def share_removed(self) -> float:
        """How much of each estimated effect is subtracted. Strength beyond 1 acts on the adversary."""
        return min(self.strength, 1.0)


# fmt: off
RECIPES = {
    "cells": Settings(
        "cells", n_latent=32, n_clusters=1000, n_hidden=64, n_steps=160, minibatch=256, learning_rate=1.2e-2,
        noise=0.9, reconstruction=3.0, metric=1.0, categorical_adversary=0.1, continuous_adversary=0.3,
    ),
    "cohort": Settings(
        "cohort", n_latent=50, n_clusters=1000, n_hidden=128, n_steps=120, minibatch=256, learning_rate=5e-3,
        reconstruction=0.1, anchor=1.0, categorical_adversary=0.02, continuous_adversary=0.15,
    ),
    # The published breast cancer network; λ and the schedule are those of the authors' scripts.
    "paper": Settings(
        "paper", n_latent=100, n_clusters=1000, n_hidden=500, n_steps=200, minibatch=128, learning_rate=1e-3,
        activation="relu", dropout=0.1, n_adversary_hidden=100,
        reconstruction=1.0, categorical_adversary=0.1, continuous_adversary=1.0,
    ),
    "metcc": Settings(
        "metcc", n_latent=16, n_clusters=None, n_hidden=128, n_steps=300, minibatch=256, learning_rate=3e-3,
        activation="relu", dropout=0.3, noise=1.2, loss="triplet", metric=1.0,
    ),
}
# fmt: on
RECIPES["metcc_paper"] = replace(
    RECIPES["metcc"], recipe="metcc_paper", noise=0.0, dropout=0.5, n_steps=100, learning_rate=1e-3
)
# The published glioma network, which the paper uses where there are under 1,000 samples.
SMALL_PAPER = replace(RECIPES["paper"], n_latent=50, n_clusters=500, dropout=0.0, n_adversary_hidden=50)

# Regression leaves much of a continuous confounder in a cohort, and the adversary needs longer for it.
CONTINUOUS_COHORT_STEPS = 600

MIN_CELLS, MIN_EMBEDDED_CELLS, MANY_CELLS, MAX_COHORT = 100, 2000, 3000, 20_000
SPARSE_SHARE, FEW_FEATURES, MANY_GENES = 0.4, 200, 1000
CLEAR_CLUSTERS, SOME_CLUSTERS = 0.65, 0.9


def choose_settings(
    options: Options,
    n_rows: int,
    values: Block,
    levels: np.ndarray,
    has_continuous: bool,
    rng: np.random.Generator,
) -> Settings:
    """The recipe for these data, with the caller's options laid over it."""
    if options.method == "metcc":
        recipe = RECIPES["metcc_paper" if options.preset else "metcc"]
    elif options.preset:
        recipe = RECIPES["paper"] if n_rows >= 1000 else SMALL_PAPER
    else:
        recipe = RECIPES[options.regime or choose_regime(n_rows, values, levels, rng)]
        if recipe.recipe == "cohort" and has_continuous:
            recipe = replace(recipe, n_steps=CONTINUOUS_COHORT_STEPS)
    kinds = {"n_latent": int, "n_clusters": int, "n_steps": int, "dropout": float, "loss": str}
    kinds |= {"strength": float, "variational": bool}
    given = {
        name: kind(value) for name, kind in kinds.items() if (value := getattr(options, name)) is not None
    }
    return replace(recipe, **given)


def choose_regime(n_rows: int, values: Block, levels: np.ndarray, rng: np.random.Generator) -> Regime:
    """`cells` where rows have near neighbours to be matched with; `cohort` where each is one of a kind."""
    if n_rows > MAX_COHORT:
        return "cells"
    chosen = np.sort(rng.permutation(values.shape[0])[:1500])
    rows = dense(values[chosen])
    # Scaling moves a gene's zeros, but they stay tied at its minimum.
    is_sparse = np.mean(rows == np.fmin.reduce(rows, axis=0)) > SPARSE_SHARE
    is_cell_like = is_sparse or (n_rows >= MIN_EMBEDDED_CELLS and rows.shape[1] <= FEW_FEATURES)
    if is_cell_like and (n_rows >= MANY_CELLS or (rows.shape[1] >= MANY_GENES and n_rows >= MIN_CELLS)):
        return "cells"
    limit = SOME_CLUSTERS if is_cell_like else CLEAR_CLUSTERS
    return "cells" if looseness(rows, levels[chosen], rng) < limit else "cohort"


def looseness(rows: np.ndarray, levels: np.ndarray, rng: np.random.Generator) -> float:
    """Cosine distance to 10 neighbours, over that in a normal cloud of like shape. 1: no clusters."""
    deviations = centre_and_fill(rows)[1]
    deviations *= gene_weights(variances(deviations), floor=1)
    deviations -= group_means(deviations, levels)[levels]
    points = deviations @ unit_rows(principal_axes(deviations, 30, rng, n_rounds=1).T).T
    if len(points) < MIN_CELLS or points.shape[1] < 5:
        return 1.0

    def distance(points: np.ndarray) -> float:
        directions = torch.from_numpy(unit_rows(points))
        return 1 - float((directions @ directions.T).topk(11).values[:, 1:].mean())

    return distance(points) / max(
        distance(rng.standard_normal(points.shape, np.float32) * points.std(axis=0)), 1e-6
    )
