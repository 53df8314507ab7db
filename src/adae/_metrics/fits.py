"""What the fits stored in an AnnData knew of its columns."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from adae._common import Keys, as_list, slot_names
from adae._data.columns import Column, read_column, read_columns
from adae._data.inputs import require_anndata
from adae._metrics.design import entanglement
from adae._metrics.reference import obsm_rows
from adae._metrics.verdict import MAX_ENTANGLEMENT

if TYPE_CHECKING:
    from adae._model.model import Model


def read_model(adata: AnnData, key: str | None) -> Model:
    from adae._model.model import Model  # loads torch

    require_anndata(adata)
    return Model.from_anndata(adata, key=key)


def column_kinds(model: Model) -> dict[str, bool]:
    """Whether each column of the fit was categorical. Format 1 kept that for the confounders only."""
    names = () if model.reference is None else model.labels
    labels = {name: name not in model.continuous_labels for name in names}
    return labels | {variable.name: variable.levels is not None for variable in model.design.variables}


def fits_behind(adata: AnnData, embedding: str) -> list[str]:
    """The keys of `uns` in which `fit` or `transform` stored what made `obsm[embedding]`."""
    names = [model for key, model in map(slot_names, (None, embedding)) if key == embedding]
    return [name for name in names if isinstance(adata.uns.get(name), Mapping)]


def read_as_fitted(
    adata: AnnData, names: Keys, embeddings: Keys, categorical: Keys | None, continuous: Keys | None
) -> list[Column]:
    """Columns of `obs`, each as the kind named, or else that it had in a fit, that of `embeddings` first."""
    as_levels, as_numbers = as_list(categorical), as_list(continuous)
    keys = as_list([*as_list(embeddings), *adata.obsm])
    for key in (fit for embedding in keys for fit in fits_behind(adata, embedding)):
        with suppress(ValueError):  # another tool's entry
            for name, is_categorical in column_kinds(read_model(adata, key)).items():
                if name in as_list(names) and name not in as_levels + as_numbers:
                    (as_levels if is_categorical else as_numbers).append(name)
    return read_columns(adata.obs, names, categorical=as_levels, continuous=as_numbers)


def columns_seen(adata: AnnData, points: np.ndarray, rows: np.ndarray) -> list[str]:
    """The `label` and `protect` columns of the fits whose embedding has these `points` in `rows`."""
    names = []
    for key in adata.obsm:
        seen = [
            str(name) for fit in fits_behind(adata, key) for name in adata.uns[fit].get("supervised_by", ())
        ]
        if seen and np.array_equal(points, obsm_rows(adata, key, rows)):
            names += seen
    return as_list(names)


def why_label_is_seen(adata: AnnData, label: Column, seen: list[str]) -> str:
    """How a fit that has `seen` these columns knew the label; or ""."""
    for name in seen:
        if name == label.name:
            return f"The fit saw {name!r}"
        if name not in adata.obs.columns:
            return f"The fit saw {name!r}, which is no longer in obs and may be this label"
        column = read_column(adata.obs, name)
        # NaN, from too small an overlap, does not clear the label.
        is_cleared = entanglement(column.values, label.values) < MAX_ENTANGLEMENT
        if (column.known & label.known).any() and not is_cleared:
            return f"The fit saw {name!r}, which groups the rows as {label.name!r} does"
    return ""
