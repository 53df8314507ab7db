"""Write the fixtures of the current model format to tests/formats. Those of released formats never change."""

from pathlib import Path

import anndata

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

# A model that carries labels and has taken on a batch, in the query's `uns` and as a file of its own.
if not (path := folder / f"v{VERSION}_mapped.h5ad").exists():
    reference = anndata.read_h5ad(folder / f"v{VERSION}_cells.h5ad")
    query = anndata.AnnData(reference.X, obs=reference.obs.assign(batch="new"), var=reference.var)[::2].copy()
    adae.tl.transfer_labels(query, adae.Model.from_anndata(reference, labels="label"), "label")
    query.write_h5ad(path)
    adae.Model.from_anndata(query).save(path.with_suffix(".h5"))
