"""Importing the packages that only some functions need."""

from importlib import import_module
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """`module`, or an error that says how to install it. `extra` is its group in pyproject.toml."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"This call needs {package}, which is not installed. Run `pip install {package}`, or "
            f'`pip install ".[{extra}]"` in a checkout of adae.',
            name=package,
        ) from error
