"""Slot names, argument types and the logger that every public function shares."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from difflib import get_close_matches
from numbers import Integral
from typing import TypeAlias

import numpy as np

Keys: TypeAlias = str | Sequence[str]
Seed: TypeAlias = int | np.random.Generator | None

DEFAULT_SEED = 0
MODEL_KEY = "adae"
#: The largest dense result: 1 GB of float32.
MAX_VALUES = 250_000_000

logger = logging.getLogger("adae")


def _as_keyword(name: str, value: object) -> str:
    return f"{name}=" if value is ... else f"{name}={value!r}"


#: How messages spell an option. The command sets this to spell its flags.
spelling: ContextVar[Callable[[str, object], str]] = ContextVar("spelling", default=_as_keyword)


def option(name: str, value: object = ...) -> str:
    """An option, with or without a value, as the caller would type it."""
    return spelling.get()(name, value)


def slot_names(key: str | None) -> tuple[str, str]:
    """The `obsm` key of the embedding and the `uns` key of the model, for a `key_added`."""
    return (f"X_{MODEL_KEY}", MODEL_KEY) if key is None else (key, key)


def as_list(keys: Keys | None) -> list[str]:
    if keys is None:
        return []
    return [keys] if isinstance(keys, str) else list(dict.fromkeys(keys))


class MissingKeyError(KeyError, ValueError):
    """A name that the data lacks. Prints as a sentence, where `KeyError` adds quotes."""

    __str__ = ValueError.__str__


def require_one(name: str, key: object) -> None:
    if not isinstance(key, str | None):
        raise ValueError(f"Name one obs column in {option(name)}, not {key!r}.")


def require_count(name: str, value: int, least: int, most: float = np.inf) -> None:
    if not isinstance(value, Integral) or not least <= value <= most:
        bounds = f"of at least {least}" if most == np.inf else f"from {least} to {most}"
        raise ValueError(f"{option(name)} must be a whole number {bounds}, not {value!r}.")


def require_key(key: str, available: Iterable[object], where: str) -> None:
    """Refuse a name that is not in `where`, offering the nearest ones."""
    names = {str(name).lower(): name for name in available}
    if key in available:
        return
    nearest = [names[name] for name in get_close_matches(str(key).lower(), names, cutoff=0.5)]
    hint = f"Nearest names: {nearest}." if nearest else f"It has: {list(names.values())[:12]}."
    raise MissingKeyError(f"{key!r} is not in {where}. {hint}")
