"""Rows of an embedding, and of the uncorrected one that it is compared with."""

import numpy as np
from anndata import AnnData

from adae._common import DEFAULT_SEED, option
from adae._data.inputs import choose_genes, choose_matrix
from adae._data.rows import Rows, dense, filled
from adae._runtime import own_state

N_COMPONENTS = 50


def obsm_rows(adata: AnnData, key: str, rows: np.ndarray) -> np.ndarray:
    return dense(Rows(choose_matrix(adata, obsm=key)[0]).take(rows))


def embedding_rows(adata: AnnData, key: str, rows: np.ndarray) -> np.ndarray:
    points = obsm_rows(adata, key, rows)
    if n_unusable := int((~np.isfinite(points)).any(axis=1).sum()):
        raise ValueError(
            f"obsm[{key!r}] has NaN or infinite values in {n_unusable} of the {len(rows)} rows read. "
            f"Drop those rows, or choose other embeddings with {option('use_rep')}."
        )
    return points


def uncorrected_rows(adata: AnnData, key: str | None, rows: np.ndarray) -> np.ndarray | None:
    if key is not None or "X_pca" in adata.obsm:
        return embedding_rows(adata, "X_pca" if key is None else key, rows)
    if not adata.n_vars or adata.X is None:
        return None
    return principal_components(adata, rows)


def principal_components(adata: AnnData, rows: np.ndarray) -> np.ndarray:
    """A plain PCA of the log values in `rows`, on the variable genes."""
    from adae._recipes.features import uncorrected_components
    from adae._recipes.fitting import log_values  # loads torch

    rng, matrix = np.random.default_rng(DEFAULT_SEED), Rows(adata.X).take(rows)
    with own_state():
        values = log_values(matrix, adata.obs_names[rows], adata.var_names, choose_genes(adata, "auto"), rng)
        if min(values.shape) <= N_COMPONENTS:
            return dense(filled(values))
        return uncorrected_components(values, slice(None), N_COMPONENTS, None, rng)
