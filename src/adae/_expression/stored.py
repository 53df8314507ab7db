"""Where `tl.attribute` keeps its attributions in an AnnData."""

import numpy as np
from anndata import AnnData

from adae._common import slot_names


def write_attributions(
    adata: AnnData, key: str | None, attributions: np.ndarray, moved: np.ndarray | None
) -> None:
    in_varm, in_var = _slots(key)
    adata.varm[in_varm] = attributions
    if moved is not None:
        adata.var[in_var] = moved
    elif in_var in adata.var.columns:
        del adata.var[in_var]  # it belongs to an earlier model or to other rows


def read_attributions(adata: AnnData, key: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Genes by latent dimensions; and how far the confounders moved each gene, if they moved any."""
    in_varm, in_var = _slots(key)
    if in_varm not in adata.varm:
        raise ValueError(f"There is no varm[{in_varm!r}]. Run adae.tl.attribute first.")
    moved = np.asarray(adata.var[in_var]) if in_var in adata.var.columns else None
    return np.asarray(adata.varm[in_varm]), moved


def _slots(key: str | None) -> tuple[str, str]:
    prefix = slot_names(key)[1]
    return f"{prefix}_attribution", f"{prefix}_moved"
