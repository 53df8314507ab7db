"""Writing results: the format follows the name, and no output lands on an input."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from adae._common import logger
from adae._files import atomic_path
from adae._io.formulas import escape

TEXT_FORMATS = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz")


def has_format(path: Path, *endings: str) -> bool:
    return path.name.lower().endswith(endings)


@contextmanager
def staged(output: Path | None, *others: Path | None, formats: tuple[str, ...] = ("",)) -> Iterator[Any]:
    """Scratch for `output`, if any, which must be none of the `others`. Enter it first, to fail early."""
    if output is None:
        yield None
        return
    if not has_format(output, *formats):
        raise ValueError(f"Cannot write this as {output}. End its name with {' or '.join(formats[:3])}.")
    for other in filter(None, others):
        if output.resolve().is_relative_to(other.resolve()):
            raise ValueError(f"Writing {output} would change {other}, which is in use. Choose another name.")
    with atomic_path(output) as scratch:
        yield scratch
    logger.info("Wrote %s.", output)


def write_table(table: Any, target: Path | TextIO) -> None:
    """Write a DataFrame's columns: CSV where the name says so, and otherwise TSV."""
    texts: set[str] = set()

    def as_text(value: object) -> object:
        if not isinstance(value, str):
            return value
        texts.add(value)
        return escape(value)

    table = table.rename(columns=as_text)
    for place, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":
            table.isetitem(place, table.iloc[:, place].astype(object).map(as_text))
    if escaped := sorted(text for text in texts if escape(text) != text):
        message = "%d names, such as %r, are written after an apostrophe, so that no spreadsheet runs them."
        logger.warning(message, len(escaped), escaped[0])
    # A spreadsheet set to another separator would split such a text, and could run the rest of it.
    has_separator = any(separator in text for text in texts for separator in "\t;,")
    table.to_csv(
        target,
        sep="," if isinstance(target, Path) and has_format(target, ".csv", ".csv.gz") else "\t",
        index=False,
        na_rep="NA",
        quoting=csv.QUOTE_NONNUMERIC if has_separator else csv.QUOTE_MINIMAL,
    )
