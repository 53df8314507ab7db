"""The fitted model and its one stored format."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from anndata import AnnData
from anndata.io import read_elem, write_elem

from adae._common import slot_names
from adae._core.adjustment import Adjustment
from adae._core.closing import Pass
from adae._core.features import Features
from adae._core.networks import Network
from adae._core.settings import Settings
from adae._core.storage import from_plain, to_plain
from adae._core.training import History
from adae._data.design import Design
from adae._data.genes import Genes
from adae._files import atomic_path

FORMAT = "adae-model"
FORMAT_VERSION = 1
HDF5_SIGNATURE = b"\x89HDF"


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A fitted model: all that :func:`adae.tl.transform` needs, and no row of the training data.

    Get one from :meth:`from_anndata` or :meth:`load`. `method`, `settings` and `history` say how it was
    fitted; the other fields are the stages of the embedding and are not public.
    """

    method: str
    settings: Settings
    genes: Genes
    design: Design
    features: Features
    encoder: Network
    history: History
    adjustment: Adjustment | None = None
    closing: tuple[Pass, ...] = ()
    damping: np.ndarray | None = None
    labels: tuple[str, ...] = ()
    fingerprints: np.ndarray | None = None
    layer: str | None = None
    obsm: str | None = None

    def __repr__(self) -> str:
        return (
            f"Model(method={self.method!r}, recipe={self.settings.recipe!r}, confounders={self.confounders}, "
            f"n_genes={len(self.genes.used)}, n_latent={self.settings.n_latent})"
        )

    @property
    def confounders(self) -> list[str]:
        """The names of the `obs` columns that were removed."""
        return [variable.name for variable in self.design.variables]

    @classmethod
    def from_anndata(cls, adata: AnnData, *, key: str | None = None) -> Model:
        """The model that :func:`adae.tl.fit` left in `adata.uns`; `key` is that call's `key_added`."""
        name = slot_names(key)[1]
        if name not in adata.uns:
            raise ValueError(
                f"There is no model in uns[{name!r}]. Run adae.tl.fit first, or give its key_added as key=."
            )
        return cls.from_dict(adata.uns[name], source=f"uns[{name!r}]")

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, key: str | None = None) -> Model:
        """Read a file that :meth:`save` wrote, or only the model of a fitted h5ad file."""
        path = Path(path).expanduser()
        with path.open("rb") as file:
            if file.read(4) != HDF5_SIGNATURE:
                raise ValueError(f"{path} is not an adae model: it is not an HDF5 file.")
        try:
            with h5py.File(path, "r") as file:
                places = [place for place in ("model", f"uns/{slot_names(key)[1]}") if place in file]
                stored = read_elem(file[places[0]]) if places and "format" in file[places[0]] else None
        except (OSError, RuntimeError, KeyError) as error:
            raise ValueError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from error
        return cls.from_dict(stored, source=str(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HDF5 file. A file already at `path` is replaced only once the new one is complete."""
        # Built in memory: HDF5 crashes the process when a write to a full disk fails.
        image = io.BytesIO()
        with h5py.File(image, "w") as file:
            write_elem(file, "model", self.to_dict())
        with atomic_path(path) as scratch:
            scratch.write_bytes(image.getvalue())

    def to_dict(self) -> dict[str, Any]:
        """The stored form: nested dicts of arrays and scalars."""
        return {"format": FORMAT, "format_version": FORMAT_VERSION, **to_plain(self)}

    @classmethod
    def from_dict(cls, stored: Any, *, source: str = "The mapping") -> Model:
        """The inverse of :meth:`to_dict`; `source` names the value in error messages."""
        if not isinstance(stored, Mapping) or str(stored.get("format")) != FORMAT:
            raise ValueError(f"{source} is not an adae model. Models come from adae.tl.fit or Model.save.")
        try:
            if (version := int(stored["format_version"])) > FORMAT_VERSION:
                raise ValueError(
                    f"{source} is in a newer format (version {version}); this adae reads up to "
                    f"version {FORMAT_VERSION}. Upgrade adae."
                )
            return from_plain(cls, stored)
        except KeyError as error:
            raise ValueError(
                f"{source} is damaged: it lacks {error}. Fit or save the model again."
            ) from error
