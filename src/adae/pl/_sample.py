"""A bounded sample of rows, before and after the correction."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from adae._common import Keys, as_list, slot_names
from adae._data.columns import Column, read_columns
from adae._metrics.reference import embedding_rows, uncorrected_rows

if TYPE_CHECKING:
    from adae._model.model import Model

MAX_ROWS = 10_000
ROWS_PER_LEVEL = 15


def require_anndata(adata: AnnData) -> None:
    if not isinstance(adata, AnnData):
        raise TypeError(f"Expected an AnnData, not {type(adata).__name__}.")


def read_model(adata: AnnData, key: str | None) -> Model:
    from adae._model.model import Model  # loads torch

    require_anndata(adata)
    return Model.from_anndata(adata, key=key)


def embedding_key(adata: AnnData, key: str | None) -> str:
    require_anndata(adata)
    name = slot_names(key)[0]
    if name not in adata.obsm:
        raise ValueError(
            f"There is no embedding in obsm[{name!r}]; obsm has {list(adata.obsm)}. "
            "Run adae.tl.fit first, or give its key_added as key=."
        )
    return name


def read_as_fitted(
    adata: AnnData, names: Keys, model: Model | None, categorical: Keys | None, continuous: Keys | None
) -> list[Column]:
    """Columns of `obs`, each as the kind that the caller names, or else that it had in the fit."""
    as_levels, as_numbers = as_list(categorical), as_list(continuous)
    for variable in model.design.variables if model else ():
        if variable.name in as_list(names) and variable.name not in as_levels + as_numbers:
            (as_numbers if variable.levels is None else as_levels).append(variable.name)
    return read_columns(adata.obs, names, categorical=as_levels, continuous=as_numbers)


def draw_rows(n_rows: int, columns: list[Column], max_rows: int, rng: np.random.Generator) -> np.ndarray:
    """Sorted rows, drawn uniformly once a few of each level are in, so that no small batch goes unseen."""
    if n_rows <= max_rows:
        return np.arange(n_rows)
    order, is_optional = rng.permutation(n_rows), np.ones(n_rows, bool)
    for column in columns:
        if column.levels:
            quota = min(ROWS_PER_LEVEL, max_rows // (2 * len(columns) * len(column.levels)))
            codes = pd.Series(column.values[order])
            is_optional &= codes.groupby(codes).cumcount().to_numpy() >= quota
    return np.sort(order[np.argsort(is_optional, kind="stable")[:max_rows]])


def before_and_after(
    adata: AnnData, name: str, reference: str | None, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """These rows in the audit's uncorrected reference, and in `obsm[name]`."""
    after, before = embedding_rows(adata, name, rows), uncorrected_rows(adata, reference, rows)
    if before is None:
        raise ValueError(
            "There is neither X nor obsm['X_pca'] to compare with. Name an uncorrected embedding in "
            f"reference=; obsm has {list(adata.obsm)}."
        )
    return before, after
