"""Write the fixtures of the current model format to tests/formats. Those of released formats never change."""

from pathlib import Path

import adae
from adae._model.format2 import VERSION

RECIPES = {
    "cells": {"confounder": ["batch", "age"], "regime": "cells"},
    "cells_guided": {"confounder": "batch", "regime": "cells", "label": "label"},
    "cohort": {"confounder": ["batch", "age"], "regime": "cohort", "protect": "label"},
    "paper": {"confounder": "batch", "preset": "paper"},
    "metcc_paper": {"method": "metcc", "label": "label", "preset": "paper"},
}

folder = Path(__file__).parents[1] / "tests" / "formats"
for recipe, options in RECIPES.items():
    path = folder / f"v{VERSION}_{recipe}.h5ad"
    if not path.exists():
        kind = "single_cell" if recipe.startswith("cells") else "bulk"
        adata = adae.datasets.simulate(kind, n_obs=120, n_vars=40)
        del adata.layers["truth"], adata.obsm["truth"]
        adae.tl.fit(adata, n_latent=4, n_clusters=12, n_steps=20, **options)
        adata.write_h5ad(path)
