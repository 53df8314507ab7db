"""Write the fixtures of the current model format to tests/formats. Those of released formats never change."""

from pathlib import Path

import adae
from adae._model.format2 import VERSION

RECIPES = {
    "cells": {"confounder": ["batch", "age"], "regime": "cells"},
    "cells_guided": {"confounder": "batch", "regime": "cells", "label": "label"},
    "cells_wide": {"confounder": "batch", "regime": "cells", "n_latent": None, "n_clusters": None},
    "cohort": {"confounder": ["batch", "age"], "regime": "cohort", "protect": "label"},
    "paper": {"confounder": "batch", "preset": "paper"},
    "metcc_paper": {"method": "metcc", "label": "label", "preset": "paper"},
}

folder = Path(__file__).parents[1] / "tests" / "formats"
for recipe, options in RECIPES.items():
    path = folder / f"v{VERSION}_{recipe}.h5ad"
    if not path.exists():
        kind = "single_cell" if recipe.startswith("cells") else "bulk"
        n_obs, n_vars = (130, 140) if recipe == "cells_wide" else (120, 40)  # enough for residual axes
        adata = adae.datasets.simulate(kind, n_obs=n_obs, n_vars=n_vars)
        del adata.layers["truth"], adata.obsm["truth"]
        adae.tl.fit(adata, **{"n_latent": 4, "n_clusters": 12, "n_steps": 20} | options)
        adata.write_h5ad(path)
