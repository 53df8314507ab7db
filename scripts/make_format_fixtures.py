"""Write the fixtures of the current model format to tests/formats. Those of released formats never change."""

from pathlib import Path

from adae._core.model import FORMAT_VERSION

import adae

RECIPES = {
    "cells": {"confounder": ["batch", "age"], "regime": "cells"},
    "cohort": {"confounder": ["batch", "age"], "regime": "cohort", "protect": "label"},
    "paper": {"confounder": "batch", "preset": "paper"},
    "metcc_paper": {"method": "metcc", "label": "label", "preset": "paper"},
}

folder = Path(__file__).parents[1] / "tests" / "formats"
folder.mkdir(exist_ok=True)
for recipe, options in RECIPES.items():
    path = folder / f"v{FORMAT_VERSION}_{recipe}.h5ad"
    if not path.exists():
        adata = adae.datasets.simulate("single_cell" if recipe == "cells" else "bulk", n_obs=120, n_vars=40)
        del adata.layers["truth"], adata.obsm["truth"]
        adae.tl.fit(adata, n_latent=4, n_clusters=12, n_steps=20, **options)
        adata.write_h5ad(path)
