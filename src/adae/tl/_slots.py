"""Reading a fitted model from an AnnData, and writing one to it."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
from anndata import AnnData

from adae._common import slot_names
from adae._data.columns import Column, read_column
from adae._model.model import Model


def write_result(
    adata: AnnData,
    embedding: np.ndarray,
    model: Model,
    key: str | None,
    *,
    supervised_by: Sequence[str],
    copy: bool,
) -> AnnData | None:
    """`supervised_by` names the columns whose values the fit saw for some of these rows."""
    stored = deepcopy(model.to_dict())
    if supervised_by:
        stored["supervised_by"] = np.array(supervised_by, dtype=object)
    adata = adata.copy() if copy else adata
    embedding_key, model_key = slot_names(key)
    adata.obsm[embedding_key] = embedding
    adata.uns[model_key] = stored
    return adata if copy else None


def model_confounders(adata: AnnData, model: Model) -> list[Column]:
    """The model's confounders in `adata`, each read as the kind it had in the fit."""
    return [read_column(adata.obs, v.name, v.levels is not None) for v in model.design.variables]
