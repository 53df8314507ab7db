"""An expression table with its sample sheet as an AnnData, and new values in that table's shape."""

import re
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from adae._common import logger
from adae._io.delimited import read_cells
from adae._io.formulas import unescape
from adae._io.numbers import as_numbers, by_spelling, doubt
from adae._io.sheet import Sheet, bare, is_counter

FEATURE_COUNTS_COLUMNS = ("Chr", "Start", "End", "Strand", "Length")
#: What HTSeq and STAR call the reads that they gave to no gene.
UNASSIGNED = re.compile(r"__\w+|N_(unmapped|multimapping|noFeature|ambiguous)")
EXACT_IN_FLOAT32 = 2**24
#: Numeric gene IDs match a few of any column's values.
CHANCE_SHARE = 0.02


class Table:
    """Columns of values and columns of annotation. `adata` is samples by genes, whichever way they lie."""

    def __init__(self, path: Path, sheet: Sheet) -> None:
        first = next(blocks := read_cells(path))
        self._header = pd.Index([unescape(heading) for heading in first.columns], dtype=object)
        self._has_sample_columns, key, named_by, self._is_value = _layout(self._header, first, sheet, path)
        values, notes, examples = [], [], dict[str, str]()
        for block in chain([first], blocks):
            numbers, is_text = as_numbers(cells := block.to_numpy()[:, self._is_value])
            for row, column in np.argwhere(is_text):
                raise ValueError(
                    f"{path}, line {block.index[row]}, column {self._header[self._is_value][column]!r}: "
                    f"{cells[row, column][:40]!r} is not a number. Correct it or empty the cell."
                )
            values.append(numbers if (abs(numbers) > EXACT_IN_FLOAT32).any() else numbers.astype(np.float32))
            notes.append(block.to_numpy()[:, ~self._is_value])
            examples |= by_spelling(cells)
        if unclear := doubt(examples.values(), first.attrs["separator"]):
            raise ValueError(f"In {path}, {unclear}. Save it as CSV with decimal points and no grouping.")
        self._values = np.concatenate(values)
        self._notes = pd.DataFrame(np.vstack(notes), columns=np.flatnonzero(~self._is_value)).map(unescape)
        self.adata = self._annotated(named_by, sheet, key, path)

    def holding(self, matrix: Any) -> pd.DataFrame:
        """The table with these values of `adata`'s shape; whole numbers if it held whole counts."""
        matrix, values = matrix.toarray() if sparse.issparse(matrix) else matrix, self._values.copy()
        are_counts = not ((values < 0) | (values % 1 > 0)).any()
        values[self._is_read] = matrix.T if self._has_sample_columns else matrix
        table = pd.DataFrame(values, columns=np.flatnonzero(self._is_value))
        table = pd.concat([table.round().astype("Int64") if are_counts else table, self._notes], axis=1)
        return table.sort_index(axis=1).set_axis(self._header, axis=1)

    def _annotated(self, named_by: int, sheet: Sheet, key: str, path: Path) -> AnnData:
        names, headings = list(self._notes[named_by]), list(self._header[self._is_value])
        notes = self._notes.loc[:, (self._notes != "").any()].drop(columns=named_by, errors="ignore")
        # HDF5 keys cannot hold the slash of a heading such as m/z.
        notes.columns = [self._header[place].replace("/", "_") or f"column {place + 1}" for place in notes]
        notes = notes.loc[:, ~notes.columns.duplicated()].set_axis(pd.Index(names))
        self._is_read = np.array([not (self._has_sample_columns and UNASSIGNED.fullmatch(n)) for n in names])
        with np.errstate(over="ignore"):  # the fit names the genes with infinite values
            values = self._values[self._is_read].astype(np.float32, copy=False)
        if self._has_sample_columns:
            adata = AnnData(values.T.copy(), sheet.obs(headings, key, path), notes[self._is_read])
        else:
            adata = AnnData(values, sheet.obs(names, key, path), pd.DataFrame(index=headings))
            for name in notes.columns.difference(adata.obs.columns):
                adata.obs[name] = notes[name].array
        others = np.nansum(adata.X[:, :-1], axis=1, dtype=np.float64)
        if adata.n_vars > 3 and others.any() and np.allclose(adata.X[:, -1], others, rtol=1e-4):
            raise ValueError(f"{adata.var_names[-1]!r} in {path} is the total of the other genes. Remove it.")
        axis = "columns" if self._has_sample_columns else "rows"
        logger.info("Read %d samples and %d features from %s, with samples in %s.", *adata.shape, path, axis)
        if aside := [*notes.columns, *notes.index[~self._is_read]]:
            logger.warning("Read as annotation, not as values (%d): %s.", len(aside), ", ".join(aside[:12]))
        return adata


def _layout(header: pd.Index, block: pd.DataFrame, sheet: Sheet, path: Path) -> tuple[bool, str, int, Any]:
    """Whether samples are columns, the sheet's column of them, the column of names, and those of values."""
    numbers, is_text = as_numbers(head := block.to_numpy())
    has_numbers = ~np.isnan(numbers).all(axis=0)
    filled = np.flatnonzero((head != "").any(axis=0) | (header != ""))[:3]
    places = [place for place in filled if header[place] or not is_counter(list(head[:, place]))][:2]
    if len(places) < 2:
        raise ValueError(f"{path} needs a column of names, then values. Separate them by commas or tabs.")
    axes = [header[places[0] + 1 :], *([*map(unescape, head[:, place])] for place in places)]
    axis, key = sheet.find(axes, path, CHANCE_SHARE)
    # R's row numbers have gaps once rows are filtered.
    is_numbered = not header[places[0]] and has_numbers[places[0]] and is_text[:, places[1]].all()
    named_by = places[axis - 1] if axis else places[int(is_numbered)]
    is_numeric = (has_numbers | ~is_text.any(axis=0)) & (header != "") & (np.arange(len(header)) > named_by)
    if axis:
        is_gene = [not (name in sheet.cells or UNASSIGNED.fullmatch(name)) for name in header]
        return False, key, named_by, is_numeric & is_gene
    is_sample = pd.notna(np.array(sheet.listed(header, key), object))
    if is_sample[named_by] and is_sample[named_by := is_text.all(axis=0).argmax()]:
        raise ValueError(f"{path} starts with a sample. Put a column of gene names before it.")
    # A column named like the samples is one that the sheet has left out, and the sheet will refuse it.
    shapes = {re.sub(r"\d+", "0", bare(name)) for name in [*header[is_sample], *sheet.cells[key]]}
    for place in np.flatnonzero(is_numeric & ~is_sample & ~header.isin(FEATURE_COUNTS_COLUMNS)):
        is_sample[place] = bool(get_close_matches(re.sub(r"\d+", "0", bare(header[place])), shapes, 1, 0.7))
    return True, key, named_by, is_sample
