"""Writing an embedding and its model to an AnnData."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData

from adae._common import slot_names
from adae._model.model import Model


def novelty_key(key: str | None) -> str:
    return f"{slot_names(key)[1]}_novelty"


def write_result(
    adata: AnnData,
    embedding: np.ndarray,
    model: Model,
    key: str | None,
    *,
    supervised_by: Sequence[str],
    copy: bool,
    novelty: np.ndarray | None = None,
) -> AnnData | None:
    """`supervised_by` names the columns whose values the fit saw for some of these rows."""
    stored = model.to_dict()
    if supervised_by:
        stored["supervised_by"] = np.array(supervised_by, dtype=object)
    adata = adata.copy() if copy else adata
    embedding_key, model_key = slot_names(key)
    adata.obsm[embedding_key] = embedding
    adata.uns[model_key] = stored
    if novelty is not None:
        adata.obs[novelty_key(key)] = novelty
    elif novelty_key(key) in adata.obs.columns:
        del adata.obs[novelty_key(key)]  # it belongs to an earlier model
    return adata if copy else None
