"""Embeddings of single-cell and bulk omics that are free of confounders."""

from __future__ import annotations

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adae import datasets, pl, pp, tl
    from adae._model.model import Model
    from adae._report import report
    from adae.estimators import ADAE, METCC

__version__ = version("adae")
__all__ = ["ADAE", "METCC", "Model", "datasets", "pl", "pp", "report", "tl"]

_HOMES = {"ADAE": "estimators", "METCC": "estimators", "Model": "_model.model", "report": "_report"}


def __getattr__(name: str) -> Any:
    # Imported on first use: torch and scanpy take seconds to load.
    if name in _HOMES:
        return getattr(import_module(f"adae.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"adae.{name}")
    raise AttributeError(f"module 'adae' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
