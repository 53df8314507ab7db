"""The rule that picks a recipe, and its settings, from the data."""

import numpy as np
import torch

from adae._data.groups import indicator
from adae._data.rows import Block, dense, filled
from adae._numerics.deviations import Deviations
from adae._numerics.effects import Regression
from adae._numerics.linear import principal_axes, unit_rows
from adae._options import Options, Regime, Settings
from adae._recipes.cells import n_dimensions

DEFAULTS = {
    "cohort": Settings("cohort", n_latent=50, n_steps=200, n_clusters=1000),
    "paper": Settings("paper", n_latent=100, n_steps=200, n_clusters=1000, dropout=0.1),
    # The published glioma network, which the paper uses where there are under 1,000 samples.
    "small paper": Settings("paper", n_latent=50, n_steps=200, n_clusters=500),
    "metcc": Settings("metcc", n_latent=16, n_steps=300, dropout=0.3, loss="triplet"),
    "metcc_paper": Settings("metcc_paper", n_latent=16, n_steps=100, dropout=0.5, loss="triplet"),
}
#: A stronger adversary takes longer to settle, so these are multiplied by a `strength` above 1.
CELL_STEPS = 100

MIN_CELLS, MIN_EMBEDDED_CELLS, MANY_CELLS, MAX_COHORT = 100, 2000, 3000, 20_000
FEW_FEATURES, MANY_GENES = 200, 1000
SPARSE_SHARE, SPARSE_SKEW, SOME_CLUSTERS = 0.4, 2.0, 0.9


def choose_settings(options: Options, n_rows: int, values: Block, levels: np.ndarray) -> Settings:
    """The recipe for `n_rows` like this sample, with the caller's options laid over it."""
    if options.method == "metcc":
        settings = DEFAULTS["metcc_paper" if options.preset else "metcc"]
    elif options.preset:
        settings = DEFAULTS["paper" if n_rows >= 1000 else "small paper"]
    elif (options.regime or choose_regime(n_rows, values, levels)) == "cells":
        n_steps = round(CELL_STEPS * max(options.strength, 1))
        settings = Settings("cells", n_dimensions(n_rows, values.shape[1], options.n_clusters), n_steps)
    else:
        settings = DEFAULTS["cohort"]
    return settings.overruled_by(options)


def choose_regime(n_rows: int, values: Block, levels: np.ndarray) -> Regime:
    """`cells` where rows are noisy and have near neighbours; `cohort` where each is one of a kind."""
    if n_rows > MAX_COHORT or (n_rows >= MIN_EMBEDDED_CELLS and values.shape[1] <= FEW_FEATURES):
        return "cells"
    step = values.shape[0] // 1000 + 1
    rows, levels = filled(dense(values[::step])), levels[::step]
    rows = rows[:, np.ptp(rows, axis=0) > 0]
    if n_rows < MIN_CELLS or not rows.size:
        return "cohort"
    # Most of a cell's genes go undetected. Scaling and regression move those zeros, but the skew stays.
    centred = rows - rows.mean(axis=0)
    skew = (centred * centred * centred).mean(axis=0) / (centred.std(axis=0) ** 3 + 1e-30)
    if np.mean(rows == rows.min(axis=0)) <= SPARSE_SHARE and np.median(skew) <= SPARSE_SKEW:
        return "cohort"
    is_large = n_rows >= MANY_CELLS or values.shape[1] >= MANY_GENES
    return "cells" if is_large or _looseness(rows, levels) < SOME_CLUSTERS else "cohort"


def _looseness(rows: np.ndarray, levels: np.ndarray) -> float:
    """Cosine distance to 10 neighbours, over that in a normal cloud of like shape. 1: no clusters."""
    scaled = Deviations.standardised(rows).within(Regression(indicator(levels)))
    rng = np.random.default_rng(0)
    points = scaled @ principal_axes(scaled, 30, rng, n_rounds=2).first(30).directions

    def distance(points: np.ndarray) -> float:
        directions = torch.from_numpy(unit_rows(points))
        return 1 - float((directions @ directions.T).topk(11).values[:, 1:].mean())

    cloud = rng.standard_normal(points.shape, np.float32) * points.std(axis=0)
    return distance(points) / max(distance(cloud), 1e-6) if points.shape[1] >= 5 else 1.0
