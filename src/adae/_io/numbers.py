"""Text cells as numbers, written with a decimal point or a decimal comma."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"]
#: A decimal comma, and the minus sign of typeset tables.
AS_ASCII = str.maketrans(",\N{MINUS SIGN}", ".-")
# A point or comma that cannot be grouping thousands, as it might in 1,234.
SURE_DECIMAL = re.compile(r"[.,](?!\d{3}(?![\deE]))|(?<!\d)0?[.,]|\d{4}[.,]")


def as_numbers(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values, NaN where there is none, and which cells hold other text."""
    values = pd.to_numeric(cells.ravel(), errors="coerce").astype(float).reshape(cells.shape)
    is_text = np.isnan(values)
    is_text[is_text] = ~pd.Series(cells[is_text], dtype=object).isin(MISSING)
    values[is_text] = pd.to_numeric([cell.translate(AS_ASCII) for cell in cells[is_text]], errors="coerce")
    return values, is_text & np.isnan(values)


def by_spelling(cells: np.ndarray) -> dict[str, str]:
    """A cell for each pattern of digits and marks, which is all that `doubt` needs of a large table."""
    patterns = "\0".join(cells.flat).translate(str.maketrans("23456789", "1" * 8))
    return dict(zip(patterns.split("\0"), cells.flat, strict=False))


def doubt(cells: Collection[str], separator: str) -> str | None:
    """What is unclear about these numbers, so that nothing guesses at 1,234."""
    examples = {mark: cell for cell in cells for mark in ".," if mark in cell}
    if len(examples) > 1:
        return "numbers have both points and commas, as in {!r} and {!r}".format(*examples.values())
    # Semicolons come from countries where points group thousands; so does 715 beside 3.155.
    points_may_group = separator == ";" or (separator == "\t" and any(c.lstrip("0").isdigit() for c in cells))
    for mark, example in examples.items():
        if (mark == "," or points_may_group) and not any(map(SURE_DECIMAL.search, cells)):
            return f"the {mark!r} in {example!r} could mark decimals or thousands"
    return None
