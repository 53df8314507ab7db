"""Model files, and models inside h5ad files and zarr folders."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import h5py
import zarr
from anndata import AnnData
from anndata.io import read_elem, write_elem

from adae._common import MODEL_KEY, option
from adae._files import atomic_path
from adae._model.format2 import FORMAT


def read(path: str | os.PathLike[str], key: str) -> Any:
    """The stored model, or `None` where the file holds none."""
    with _opened(path) as store:
        places = [place for place in ("model", f"uns/{key}") if f"{place}/format" in store]
        if places:
            return read_elem(store[places[0]])
        if others := _model_keys(store):
            choices = " or ".join(option("key", None if name == MODEL_KEY else name) for name in others)
            raise ValueError(f"{path} has no model in uns[{key!r}]. Use {choices}.")
        return None


def _model_keys(store: Any) -> list[str]:
    names = [name for name in store.get("uns", ()) if f"uns/{name}/format" in store]
    return sorted(name for name in names if str(read_elem(store[f"uns/{name}/format"])) == FORMAT)


def read_annotated(path: str | os.PathLike[str], key: str) -> AnnData | None:
    """Only `obs` and one embedding of a fitted file; `None` for a model file."""
    with _opened(path) as store:
        if f"obsm/{key}" not in store:
            return None
        return AnnData(obs=read_elem(store["obs"]), obsm={key: read_elem(store[f"obsm/{key}"])})


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    path = Path(path).expanduser()
    if path.is_dir() and not any((path / name).exists() for name in ("zarr.json", ".zgroup")):
        raise ValueError(f"{path} is not an adae model: it is a folder, but no zarr store.")
    if not path.is_dir() and not h5py.is_hdf5(path):
        path.open("rb").close()  # a missing or unreadable file has its own error
        raise ValueError(f"{path} is not an adae model: it is not an HDF5 file.")
    try:
        with nullcontext(zarr.open_group(path, mode="r")) if path.is_dir() else h5py.File(path, "r") as store:
            yield store
    except (OSError, RuntimeError, KeyError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from error


def write(path: str | os.PathLike[str], stored: dict[str, Any]) -> None:
    require_replaceable(path)
    # Built in memory: HDF5 crashes the process when a write to a full disk fails.
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        write_elem(file, "model", stored)
    with atomic_path(path) as scratch:
        scratch.write_bytes(image.getvalue())


def require_replaceable(path: str | os.PathLike[str]) -> None:
    path = Path(path).expanduser()
    if not path.is_file() or not path.stat().st_size:
        return
    try:
        with h5py.File(path, "r") as file:
            is_model = list(file) == ["model"] and "model/format_version" in file
    except OSError:
        is_model = False
    if not is_model:
        raise FileExistsError(
            f"{path} exists and is not a model file, so it is not replaced. Choose another name."
        )
