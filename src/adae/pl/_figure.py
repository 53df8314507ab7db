"""The panels, legends and text that all plots share."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from adae._common import option
from adae.pl._colours import FAINT

#: One Axes, which is divided if the plot has several panels, or an Axes for each panel.
Target: TypeAlias = Axes | Sequence[Axes] | np.ndarray | None

#: For names from the data, in which `$` starts no formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
MAX_NAME_LENGTH = 32
LEGEND_ROWS = 20
BESIDE: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "alignment": "left"}
COMPACT: dict[str, Any] = {"frameon": False, "fontsize": 9, "labelspacing": 0.3, "handletextpad": 0.2}


def panels(ax: Target, n_rows: int, n_columns: int, size: tuple[float, float]) -> np.ndarray:
    """A grid of axes: the caller's, or those of a new figure of `size` inches."""
    n_panels = n_rows * n_columns
    if ax is None:
        return plt.figure(figsize=size, layout="constrained").subplots(n_rows, n_columns, squeeze=False)
    given = np.array(ax, object).ravel()
    if not all(isinstance(item, Axes) for item in given):
        raise TypeError(f"ax must be a matplotlib Axes or several, not {type(ax).__name__}.")
    if len(given) == n_panels:
        return given.reshape(n_rows, n_columns)
    if len(given) != 1 or (place := given[0].get_subplotspec()) is None:
        raise ValueError(
            f"This plot has {n_panels} panels, but {option('ax')} holds {len(given)}. "
            f"Give {n_panels} axes, or one from plt.subplots to be divided."
        )
    grid, figure = place.subgridspec(n_rows, n_columns), given[0].figure
    given[0].remove()
    return np.array([figure.add_subplot(cell) for cell in grid], object).reshape(n_rows, n_columns)


def finish(ax: Axes, show: bool | None) -> Figure | None:
    if sc.settings.autoshow if show is None else show:
        plt.show()
        return None
    return ax.figure.figure


def short(name: object) -> str:
    """One line of bounded length. Both ends stay, as similar names differ at either."""
    text, half = " ".join(str(name).split()), MAX_NAME_LENGTH // 2
    return text if len(text) <= MAX_NAME_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


def tidy(ax: Axes, grid: str = "x") -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(False)
    ax.grid(axis=grid, color=FAINT)  # type: ignore[arg-type]
    ax.set_axisbelow(True)


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    """Name the heights 0, 1, 2 and so on, from the top."""
    ax.set_yticks(range(len(names)), names, fontsize=9, **PLAIN)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def dot(colour: Any, **style: Any) -> Line2D:
    return Line2D([], [], linestyle="", marker="o", color=colour, **style)


def legend(ax: Axes, entries: Iterable[tuple[Artist, str]], title: str = "") -> None:
    """A legend to the right of `ax`, in as many columns as it takes."""
    handles, names = zip(*entries, strict=True)
    # The names go in afterwards: matplotlib drops those that start with an underscore.
    blanks, n_columns = [" "] * len(names), -(-len(names) // LEGEND_ROWS)
    box = ax.legend(handles, blanks, title=title, ncols=n_columns, **BESIDE, **COMPACT)
    box.get_title().set(size=10, weight="bold", **PLAIN)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=name, **PLAIN)


def legend_width(names: Sequence[str]) -> float:
    """About how many inches `legend` takes for these names."""
    return -(-len(names) // LEGEND_ROWS) * (0.45 + 0.075 * max(map(len, names), default=0))
