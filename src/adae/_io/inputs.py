"""Choosing a reader by the file's name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from anndata import AnnData

from adae._common import logger
from adae._io.outputs import TEXT_FORMATS, has_format
from adae._io.sheet import Sheet
from adae._io.stores import open_store
from adae._io.tables import Table


class Input(NamedTuple):
    """The data, and the open store or the table that they came from."""

    adata: AnnData
    store: Any = None
    table: Table | None = None


@contextmanager
def open_input(path: Path, sheet: Sheet | None = None) -> Iterator[Input]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if has_format(path, *TEXT_FORMATS, ".xlsx"):
        if sheet is None:
            raise ValueError(f"{path} is a table, so it needs a sample sheet: add --samples SHEET.")
        table = Table(path, sheet)
        yield Input(table.adata, table=table)
    elif has_format(path, ".h5", ".mtx", ".mtx.gz") or any(path.glob("*matrix.mtx*")):
        yield Input(_read_10x(path, sheet))
    elif has_format(path, ".h5mu"):
        raise ValueError(f'{path} is a MuData. Save one modality, as in mdata["rna"].write_h5ad("rna.h5ad").')
    elif not (path.is_dir() or has_format(path, ".h5ad")):
        raise ValueError(f"Cannot read {path}: give h5ad, zarr, 10x data, or a .csv, .tsv or .xlsx table.")
    elif sheet is not None:
        raise ValueError(f"--samples is for tables and 10x data; {path} has its own obs. Leave it out.")
    else:
        with open_store(path) as (adata, store):
            yield Input(adata, store)


def _read_10x(path: Path, sheet: Sheet | None) -> AnnData:
    import scanpy

    readers = getattr(scanpy, "io", scanpy)  # newer releases have moved them
    matrix, *others = sorted(path.glob("*matrix.mtx*")) or [path]
    if others:
        raise ValueError(f"{path} holds several matrices. Name one, as in {matrix}.")
    try:
        if has_format(matrix, ".h5"):
            adata = readers.read_10x_h5(matrix)
            adata.var_names_make_unique()
        else:
            adata = readers.read_10x_mtx(matrix.parent, prefix=matrix.name.partition("matrix.mtx")[0])
    except Exception as error:  # scanpy raises a bare Exception for a file that lacks a part
        raise ValueError(f"{path} cannot be read as Cell Ranger's output ({error}).") from error
    if sheet is None:
        return adata
    _, key = sheet.find([adata.obs_names], path)
    # A sheet of cells usually lists those that passed quality control.
    listed = adata[adata.obs_names.isin(sheet.cells[key])]
    logger.warning("The sheet lists %d of %d barcodes; only those are read.", len(listed), len(adata))
    obs = sheet.obs((listed if len(listed) else adata).obs_names, key, path)
    return AnnData(adata.X.tocsr()[adata.obs_names.get_indexer(obs.index)], obs, adata.var)
