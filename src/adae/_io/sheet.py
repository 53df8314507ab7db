"""The sample sheet: finding the samples in it by name, and giving its columns their types."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pandas as pd

from adae._common import logger, option
from adae._io.delimited import read_cells
from adae._io.formulas import unescape
from adae._io.numbers import MISSING, as_numbers, doubt

#: Codes that would not survive as numbers: 007, and the plate well 1E2.
CODE = re.compile(r"0\d+|\d+E\d+")
ORNAMENT = re.compile(r"[\s%]|,(?=\d{3})")
FEW_LEVELS = 12
REWRITTEN = "Excel drops leading zeros, and R rewrites names unless check.names=FALSE"


class Sheet:
    """A sheet's cells. `guessed` columns get their kind from their values; `named` ones may hold names."""

    def __init__(self, path: Path, guessed: Sequence[str] = (), named: Sequence[str] = ()) -> None:
        self.path, self._guessed, self._named = path, guessed, named
        blocks = list(read_cells(path))
        self.cells, self._separator = pd.DataFrame(), blocks[0].attrs["separator"]
        for place, (heading, cells) in enumerate(pd.concat(blocks).map(unescape).map(_composed).items()):
            # Matching on row numbers would be matching by position.
            if not heading and (is_counter(list(cells)) or not any(cells)):
                continue
            if heading in self.cells:
                raise ValueError(f"{path} has two columns named {heading!r}. Rename or remove one.")
            self.cells[heading or f"column {place + 1}"] = cells

    def find(self, axes: Sequence[Sequence[str]], source: Path, chance: float = 0) -> tuple[int, str]:
        """Which of these lists of names holds the samples, and which column of the sheet has them."""
        known = {key: _clues(cells) for key, cells in self.cells.items()}
        shares: dict[tuple[int, str], float] = {}
        for axis, names in enumerate(axes):
            clues = _clues(reading for name in names for reading in _readings(name))
            shares |= {(axis, key): len(clues & known[key]) / max(2 * len(names), 1) for key in known}
        if (best := max(shares.values(), default=0)) <= chance:
            raise ValueError(
                f"No column of {self.path} holds the sample names of {source}, which has names like "
                f"{' and '.join(str(list(names[:3])) for names in axes)}. The sheet starts with "
                f"{self.cells.to_numpy()[0, :4].tolist()}. Of a workbook, only the first sheet is read."
            )
        (axis, key), *others = (pair for pair, share in shares.items() if share == best)
        for other_axis, other in others:
            if axis == 0 < other_axis:
                raise ValueError(f"Both the rows and the columns of {source} are in the sheet. Rename one.")
            if other_axis == axis and not self.cells[other].equals(self.cells[key]):
                raise ValueError(f"{key!r} and {other!r} list the samples in different orders. Remove one.")
        return axis, key

    def listed(self, names: Sequence[str], key: str) -> list[str | None]:
        """Each name as the column `key` lists it. A BAM file stands for the sample that its path names."""
        known = set(self.cells[key]) - {""}
        return [next((name for name in _readings(text) if name in known), None) for text in names]

    def obs(self, names: Sequence[str], key: str, source: Path) -> pd.DataFrame:
        """The lines of these samples, in this order."""
        listed = pd.Index(self.listed(names, key))
        if absent := [name for name, is_absent in zip(names, listed.isna(), strict=True) if is_absent]:
            unused = {bare(name): name for name in set(self.cells[key]).difference(listed)}
            remedy = "Add them to the sheet, or remove them from the table."
            for name in [name for name in absent if name and bare(name) in unused][:1]:
                remedy = f"The sheet has {unused[bare(name)]!r} for {name!r}: {REWRITTEN}. Spell them alike."
            raise ValueError(
                f"{len(absent)} of the {len(names)} samples of {source} are not in the column {key!r} of "
                f"{self.path}, such as {absent[:3]}. {remedy}"
            )
        rows = self.cells[self.cells[key].isin(listed)].set_index(key)
        for index, path in ((listed, source), (rows.index, self.path)):
            if len(repeated := index[index.duplicated()].unique()):
                examples = f"{len(repeated)} samples, such as {list(repeated[:3])},"
                raise ValueError(f"{examples} occur more than once in {path}. Remove or rename them.")
        if n_unused := len(self.cells) - len(rows):
            logger.info("%d lines of %s name no sample of %s and are left out.", n_unused, self.path, source)
        columns = {name: self._typed(name, cells.to_numpy()) for name, cells in rows.loc[listed].items()}
        index = [own if _composed(own) == name else name for own, name in zip(names, listed, strict=True)]
        return pd.DataFrame(columns, index)

    def _typed(self, name: str, cells: np.ndarray) -> object:
        values, is_text = as_numbers(cells)
        levels = np.array(sorted(set(cells).difference(MISSING)), object)
        if is_text.any() or any(map(CODE.fullmatch, levels)) or doubt(levels, self._separator):
            if name in self._guessed:
                _refuse_spoilt_measurement(name, levels, len(cells))
            return pd.Categorical([None if cell in MISSING else cell for cell in cells])
        spelt = [None if cell in MISSING else re.sub(r"\.0*$", "", cell.replace(",", ".")) for cell in cells]
        if pd.Series(values).nunique() < len(set(spelt) - {None}) <= max(FEW_LEVELS, len(cells) / 3):
            logger.warning("%r is read as names, because it spells a number in two ways.", name)
        elif not (name in self._named and any(re.search(r"\.\d*0$", text or "") for text in spelt)):
            return values
        return pd.Categorical(spelt)


def _refuse_spoilt_measurement(name: str, levels: np.ndarray, n_rows: int) -> None:
    """A stray cell, such as '>89', would turn a measurement into a level per value."""
    plain = np.array([ORNAMENT.sub("", level) for level in levels], object)
    numbers = [text for text in plain[~as_numbers(plain)[1]] if not CODE.fullmatch(text)]
    has_fractions = not all(number.lstrip("+-").isdigit() for number in numbers)
    is_measured = has_fractions or len(numbers) > min(FEW_LEVELS, n_rows / 3)
    if is_measured and 2 * len(numbers) > len(levels) and not all(map(str.isdigit, levels)):
        raise ValueError(
            f"The sheet's column {name!r} looks like a measurement, but "
            f"{levels[as_numbers(levels)[1].argmax()]!r} is not a plain number. Correct it or empty the "
            f"cell; if these are names, use {option('categorical', name)}."
        )


def is_counter(cells: list[str]) -> bool:
    """Whether these are the row numbers that R and pandas put before a table."""
    return any(cells == [str(start + i) for i in range(len(cells))] for start in (0, 1))


def bare(name: str) -> str:
    """What is left of a name however R or Excel rewrites it."""
    return re.sub(r"^x?0*(?=\d)|[\W_]", "", name.lower())


def _clues(names: Iterable[str]) -> set[tuple[bool, str]]:
    """Two for each name, so that one which R or Excel has rewritten still matches by half."""
    return {clue for name in names if name for clue in ((True, name), (False, bare(name)))}


def _readings(text: str) -> list[str]:
    readings = [text := _composed(text)]
    if text.lower().endswith((".bam", ".sam", ".cram")):
        for part in reversed(re.split(r"[/\\]", text)):
            ends = [found.start() for found in re.finditer(r"\.|_sorted|_?Aligned|$", part)]
            readings += [part[:end] for end in reversed(ends)]
    return readings


def _composed(text: str) -> str:
    """One spelling of accents: names taken from macOS file names have them apart from their letters."""
    return normalize("NFC", text)
