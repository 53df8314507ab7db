"""Keeping text from running as a spreadsheet formula, in a way that can be undone."""

import re

# Neither a signed number nor a list of strands, such as -;-;+, can run.
FORMULA = re.compile(r"(?![+-]\d+([.,]\d+)?([eE][+-]?\d+)?\Z|[-+;.]+\Z)\s*[=+\-@]")


def escape(text: str) -> str:
    return f"'{text}" if FORMULA.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text[1:]) else text
