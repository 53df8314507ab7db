"""h5ad and zarr, read and written with the expression matrices left on disk."""

import errno
import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import h5py
import zarr
from anndata import AnnData, read_h5ad, read_zarr, settings
from anndata.abc import CSCDataset, CSRDataset
from anndata.io import read_elem, sparse_dataset, write_elem

from adae._data.rows import BLOCK_VALUES

ANNOTATIONS = ("obs", "var", "obsm", "varm", "obsp", "varp", "uns")
HEADER_BYTES = 2**16


@contextmanager
def open_store(path: Path) -> Iterator[tuple[AnnData, Any]]:
    """The AnnData at `path` and its root group. `X` and the layers can be read until the block ends."""
    root: Any
    with ExitStack() as stack:
        try:
            root = zarr.open_group(path, mode="r") if path.is_dir() else stack.enter_context(h5py.File(path))
            if "obs" not in root or "var" not in root:
                raise ValueError("it has no obs and var")
            if root.attrs.get("encoding-type") == "anndata":
                parts = {name: read_elem(root[name]) for name in ANNOTATIONS if name in root}
                layers = {name: _open_matrix(root["layers"][name]) for name in root.get("layers", ())}
                adata = AnnData(_open_matrix(root["X"]) if "X" in root else None, layers=layers, **parts)
            else:  # the layout before anndata 0.8, which some R converters still write
                adata = read_zarr(path) if path.is_dir() else read_h5ad(path)
        except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"{path} cannot be read as an AnnData ({error}). Is it complete?") from error
        yield adata, root


def _open_matrix(node: Any) -> Any:
    encoding = node.attrs.get("encoding-type")
    if encoding in ("csr_matrix", "csc_matrix"):
        return sparse_dataset(node)
    return node if encoding == "array" else read_elem(node)


def write_h5ad(adata: AnnData, path: Path, store: Any = None) -> None:
    """Write `adata`, and whatever else its `store` holds, such as `raw` and the groups of other tools.

    HDF5 can crash the process when a write fails, so it writes only to memory or to space set aside.
    """
    annotations = AnnData(**{name: getattr(adata, name) for name in ANNOTATIONS})
    annotations.strings_to_categoricals()
    # Newer anndata lists X among the layers, under None.
    parts = {f"layers/{name}": layer for name, layer in adata.layers.items() if name is not None}
    parts |= {name: store[name] for name in store or () if name not in (*ANNOTATIONS, "X", "layers")}
    parts |= {} if adata.X is None else {"X": adata.X}
    image = io.BytesIO()
    # Files written under pandas 3 have nullable strings, which anndata otherwise refuses to write back.
    with h5py.File(image, "w") as file, settings.override(allow_write_nullable_strings=True):
        write_elem(file, "/", annotations)
        for name in ("X", "raw"):
            file.pop(name, None)
        on_disk = dict(pair for name, part in parts.items() for pair in _write_loaded(part, file, name))
        if store is not None:
            _copy_attributes(store, file)
            file.visititems(partial(_copy_attributes_if_alike, store))
    path.write_bytes(image.getvalue())
    if not on_disk:
        return
    is_hdf5 = isinstance(store, h5py.File)
    n_bytes = store.id.get_filesize() if is_hdf5 else sum(array.nbytes for array in on_disk.values())
    _reserve(path, n_bytes + HEADER_BYTES * len(on_disk))
    with h5py.File(path, "r+") as file:
        for name, node in on_disk.items():
            if is_hdf5:
                file.copy(node, name)
                continue
            target = file.create_dataset(name, node.shape, node.dtype)
            height = max(node.chunks[0], BLOCK_VALUES // max(prod(node.shape[1:]), 1))
            for start in range(0, node.shape[0], height):
                target[start : start + height] = node[start : start + height]
            _copy_attributes(node, target)


def _write_loaded(part: Any, file: h5py.File, name: str) -> Iterator[tuple[str, Any]]:
    """Write what is small or in memory, and yield the rest with its place in the file."""
    part = part.group if isinstance(part, CSRDataset | CSCDataset) else part
    is_zarr_array = isinstance(part, zarr.Array)
    if isinstance(part, h5py.HLObject) or (is_zarr_array and part.ndim and part.dtype.kind in "biuf"):
        yield name, part
    elif isinstance(part, zarr.Group):
        _copy_attributes(part, file.create_group(name))
        for key in part:
            yield from _write_loaded(part[key], file, f"{name}/{key}")
    else:
        parent, _, key = name.rpartition("/")
        write_elem(file[parent or "/"], key, read_elem(part) if is_zarr_array else part)


def _copy_attributes(source: Any, target: h5py.HLObject) -> None:
    for key in set(source.attrs).difference(target.attrs):
        try:
            target.attrs[key] = source.attrs[key]
        except (TypeError, ValueError):  # zarr's attributes may nest, and HDF5's may not
            target.attrs[key] = json.dumps(source.attrs[key])


def _copy_attributes_if_alike(store: Any, name: str, target: h5py.HLObject) -> None:
    """The attributes of another encoding would misdescribe the element as it is now written."""
    if name in store and store[name].attrs.get("encoding-type") == target.attrs.get("encoding-type"):
        _copy_attributes(store[name], target)


def _reserve(path: Path, n_bytes: int) -> None:
    """Set space aside at the end of the file. HDF5 cuts off what it has not used."""
    if hasattr(os, "posix_fallocate"):
        with path.open("rb+") as file:
            os.posix_fallocate(file.fileno(), path.stat().st_size, n_bytes)
    elif shutil.disk_usage(path.parent).free < n_bytes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
