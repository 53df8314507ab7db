"""The cells of a text table or a workbook, as text, without the titles and empty lines around them."""

import csv
import gzip
import io
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO
from zipfile import BadZipFile

import numpy as np
import pandas as pd

#: Names and titles hold spaces too, so a space needs twice the evidence.
SEPARATORS = {"\t": 1, ";": 1, ",": 1, " ": 0.5}
HEAD_LINES, BLOCK_CELLS = 30, 2_000_000
GEO_METADATA = ("!Series_", "!Sample_", "!series_matrix_")


def read_cells(path: Path) -> Iterator[pd.DataFrame]:
    """Blocks of lines under the file's header, indexed by line number, with the separator in `attrs`."""
    try:
        with _open(path) as file:
            yield from _read_blocks(file, path)
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it again; in Excel, as 'CSV UTF-8'.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile, BadZipFile) as error:
        raise ValueError(f"{path} is truncated or is not what its name says ({error}).") from error
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(f"{path} has a line with too many cells or a stray quote ({error}).") from error


def _open(path: Path) -> IO[str]:
    if path.suffix.lower() == ".xlsx":
        sheet = pd.read_excel(path, header=None, dtype=object, na_filter=False, engine="openpyxl")
        return io.StringIO(sheet.to_csv(header=False, index=False, quoting=csv.QUOTE_ALL))
    return (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig")


def _read_blocks(file: IO[str], path: Path) -> Iterator[pd.DataFrame]:
    numbered = ((n, line) for n, line in enumerate(file, 1) if not line.lstrip('"').startswith(GEO_METADATA))
    text = dict(islice(numbered, HEAD_LINES))
    separator = max(SEPARATORS, key=lambda mark: SEPARATORS[mark] * _n_alike(_split(text, mark)))
    head = _split(text, separator)
    width = max(map(_filled_width, head.values()), default=0)
    # Titles and comments above the header are narrow.
    start = next((n for n, row in head.items() if 2 * _filled_width(row) > width or len(row) == width - 1), 0)
    if start == max(head, default=0):
        raise ValueError(f"{path} needs a header and at least one line below it.")
    header, names = head[start], range(max(map(len, head.values())) + 1)
    file.seek(0)
    next(islice(file, start - 1, None))
    # Only the Python engine tells a line that is cut short from one that ends in empty cells.
    read = partial(pd.read_csv, engine="python", dtype=object, na_filter=False, skip_blank_lines=False)
    height = max(HEAD_LINES, BLOCK_CELLS // len(names))
    for block in read(file, sep=separator, names=names, skipinitialspace=True, chunksize=height):
        cells = np.frompyfunc(lambda cell: (cell or "").strip(), 1, 1)(raw := block.to_numpy())
        is_kept = (cells != "").any(axis=1) & (cells[:, 0] != "!series_matrix_table_end")
        raw, cells, lines = raw[is_kept], cells[is_kept], block.index[is_kept] + start + 1
        if block.index[0] == 0:
            has_end = any(cells[:, len(header)]) or text[max(head)].rstrip().endswith('""')
            if has_end and pd.notna(raw[:, len(header)]).mean() > 0.5:
                header = ["", *header]  # R writes no heading above its row names
            header = header[: _filled_width(header)]
        for row in np.flatnonzero(pd.isna(raw[:, len(header) - 1]) | (cells[:, len(header) :] != "").any(1)):
            raise ValueError(
                f"{path}, line {lines[row]}: {_filled_width(cells[row])} cells, starting with "
                f"{cells[row, 0][:40]!r}, where the header has {len(header)}. Complete or remove the line."
            )
        block = pd.DataFrame(cells[:, : len(header)], lines, header, dtype=object)
        block.attrs["separator"] = separator
        yield block


def _split(text: dict[int, str], separator: str) -> dict[int, list[str]]:
    numbers, reader = list(text), csv.reader(text.values(), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(numbers[reader.line_num - 1], [cell.strip() for cell in row]) for row in reader]
    except csv.Error:  # the wrong separator makes one huge cell of a long line
        return {}
    return {number: cells for number, cells in rows if any(cells)}


def _n_alike(lines: dict[int, list[str]]) -> int:
    """How many lines have the commonest number of cells, or one fewer as R's header does."""
    widths = Counter(len(cells) for cells in lines.values() if len(cells) > 1)
    return max((count + (width - 1 in widths) for width, count in widths.items()), default=0)


def _filled_width(cells: list[str]) -> int:
    return next((place for place in range(len(cells), 0, -1) if cells[place - 1]), 0)
