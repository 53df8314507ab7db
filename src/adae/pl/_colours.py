"""The colours that scanpy would give, found without writing them to the AnnData."""

import re
from itertools import cycle, islice

from anndata import AnnData
from matplotlib import rcParams
from matplotlib.colors import is_color_like, to_hex
from scanpy.plotting import palettes

from adae._data.columns import Column, level_name

INK, FAINT, MISSING = "#333333", "#e4e4e4", "lightgray"


def palette(n_colours: int) -> list[str]:
    """The smallest of scanpy's default palettes that suffices; the largest repeats."""
    own = rcParams["axes.prop_cycle"].by_key().get("color", [])
    choices = (own, palettes.default_20, palettes.default_28, palettes.default_102)
    chosen = next((colours for colours in choices if len(colours) >= n_colours), choices[-1])
    return [to_hex(colour) for colour in islice(cycle(chosen), n_colours)]


def level_order(adata: AnnData, column: Column) -> list[str]:
    """The column's categories, unused ones included, or else its levels with 2 before 10."""
    categories = getattr(adata.obs[column.name].dtype, "categories", None)
    if categories is not None:
        return [level_name(category) for category in categories]
    return sorted(
        column.levels or (),
        key=lambda name: [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))],
    )


def level_colours(adata: AnnData, column: Column) -> dict[str, str]:
    """The colour of each level that occurs, in the order of the categories."""
    order, present = level_order(adata, column), set(column.levels or ())
    colours = list(adata.uns.get(f"{column.name}_colors", ()))
    if len(colours) < len(order):
        colours = palette(len(order))
    if wrong := [colour for colour in colours if not is_color_like(colour)]:
        raise ValueError(f"uns['{column.name}_colors'] holds {wrong[0]!r}, which is no colour. Correct it.")
    return {level: colour for level, colour in zip(order, colours, strict=False) if level in present}
