"""Choosing the matrix and the genes of an AnnData, and checking that it can take a result."""

from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from adae._common import option, require_key, slot_names

#: A boolean column of `var`, a mask, `None` for every gene, or "auto": `highly_variable` if it exists.
MaskVar: TypeAlias = str | np.ndarray | pd.Series | Literal["auto"] | None


def require_anndata(adata: AnnData) -> None:
    if hasattr(adata, "mod"):
        raise TypeError(f'A MuData holds the modalities {list(adata.mod)}. Give one, as in mdata["rna"].')
    if not isinstance(adata, AnnData):
        raise TypeError(f"Expected an AnnData, not {type(adata).__name__}. For plain arrays use adae.ADAE.")


def choose_matrix(adata: AnnData, layer: str | None = None, obsm: str | None = None) -> tuple[Any, pd.Index]:
    """The matrix that `layer=` or `obsm=` names, and the names of its columns."""
    require_anndata(adata)
    if layer is not None and obsm is not None:
        raise ValueError(f"Both {option('layer', layer)} and {option('obsm', obsm)} are given. Choose one.")
    if obsm is not None:
        require_key(obsm, adata.obsm, "obsm")
        matrix = adata.obsm[obsm]
        names = matrix.columns if isinstance(matrix, pd.DataFrame) else pd.RangeIndex(matrix.shape[-1])
        return matrix, names.astype(str)
    if layer is not None:
        require_key(layer, adata.layers, "layers")
        return adata.layers[layer], adata.var_names
    matrix = adata.X
    if matrix is None:
        raise ValueError(
            f"adata.X is None. Choose the input with {option('layer')} (one of {list(adata.layers)}) or "
            f"{option('obsm')}."
        )
    return matrix, adata.var_names


def choose_genes(adata: AnnData, mask_var: MaskVar, obsm: str | None = None) -> np.ndarray | None:
    """The mask that `mask_var=` names, or `None` where it leaves the choice to the model."""
    is_auto = isinstance(mask_var, str) and mask_var == "auto"
    if obsm is not None:
        if not is_auto and mask_var is not None:
            raise ValueError(
                f"{option('mask_var')} selects genes, which {option('obsm')} lacks. Leave one out."
            )
        return np.ones(adata.obsm[obsm].shape[-1], bool)
    if mask_var is None:
        return np.ones(adata.n_vars, bool)
    if is_auto:
        if "highly_variable" not in adata.var.columns:
            return None
        mask_var = "highly_variable"
    name = "mask_var"
    if isinstance(mask_var, str):
        require_key(mask_var, adata.var.columns, "var")
        name, mask_var = f"var[{mask_var!r}]", adata.var[mask_var]
    remedy = f" {option('mask_var', None)} uses every gene."
    return checked_mask(mask_var, name, adata.n_vars, "genes", remedy)


def checked_mask(values: Any, name: str, size: int, unit: str, remedy: str = "") -> np.ndarray:
    """`values` as a boolean mask that selects at least one of `size` rows or genes."""
    mask = np.asarray(values)
    if mask.shape != (size,) or pd.api.types.infer_dtype(mask, skipna=False) != "boolean":
        raise ValueError(
            f"{name} must hold True or False for each of the {size} {unit}, with none missing; "
            f"it has {mask.size} values of type {mask.dtype}.{remedy}"
        )
    if not mask.any():
        raise ValueError(f"{name} selects none of the {size} {unit}.{remedy}")
    return mask.astype(bool)


def require_writable(adata: AnnData, key: str | None, obsm: str | None, *, copy: bool) -> None:
    """Refuse, before the work is done, a result that could not be stored or would replace its own input."""
    if key is not None and (not isinstance(key, str) or not key or "/" in key):
        raise ValueError(f"The key {key!r} cannot be saved in an h5ad file. Use a name without '/'.")
    if obsm == slot_names(key)[0] and not copy:
        raise ValueError(f"The result would replace its input, obsm[{obsm!r}]. Choose another key_added.")
    if adata.isbacked and (copy or adata.is_view):
        raise ValueError(
            "A backed AnnData can be neither copied nor written to through a view. "
            "Call this in place on the whole object, or on adata.to_memory()."
        )
