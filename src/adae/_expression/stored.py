"""The attributions that `tl.attribute` left in an AnnData."""

import numpy as np
from anndata import AnnData

from adae._common import slot_names


def read_attributions(adata: AnnData, key: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Genes by latent dimensions; and how far the confounders moved each gene, if they moved any."""
    prefix = slot_names(key)[1]
    if f"{prefix}_attribution" not in adata.varm:
        raise ValueError(f"There is no varm['{prefix}_attribution']. Run adae.tl.attribute first.")
    moved = np.asarray(adata.var[f"{prefix}_moved"]) if f"{prefix}_moved" in adata.var.columns else None
    return np.asarray(adata.varm[f"{prefix}_attribution"]), moved
