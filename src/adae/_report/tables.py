"""The report's tables, as rows of text."""

import platform
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from adae._common import Seed, as_list
from adae._data.columns import Column
from adae._expression.stored import read_attributions
from adae._metrics.design import as_groups
from adae._metrics.sampling import largest
from adae._metrics.scib import BATCH, BIO
from adae._model.model import Model
from adae.pl._colours import level_order
from adae.tl._attribute import distance_by_gene

MAX_LEVELS, MAX_LABELS, MAX_POPULATIONS, N_GENES = 60, 40, 20, 10
PACKAGES = ("adae", "anndata", "scanpy", "torch", "numpy", "scipy", "pandas", "scikit-learn", "umap-learn")
SCORES = {
    "leakage": "How well fresh probes tell the confounder's values apart: 0 is chance, 1 is certainty",
    "leakage_within_label": "The same among rows of one label, so that composition does not count",
    "structure_kept": "Whether neighbours inside a batch stayed neighbours: 1 always, 0 by chance",
    "label_kept": "The share of the labels' separation that is left",
    "worst_label_loss": "The largest share of its separation that one label lost",
    "bio_conservation": "The mean of scIB's conservation scores",
    "batch_correction": "The mean of scIB's mixing scores",
    "total": "0.6 × conservation + 0.4 × mixing",
    "entanglement": "How well label and confounder tell each other: 0 not at all, 1 fully",
    "n_scored": "The rows behind the mixing and conservation scores",
    **dict.fromkeys(BIO, "scIB conservation: higher is better"),
    **dict.fromkeys(BATCH, "scIB mixing: higher is better"),
}


class Table(NamedTuple):
    """The first cell of a row is its heading."""

    header: list[str]
    rows: list[list[str]]
    caption: str = ""


def scores(audit: pd.DataFrame) -> Table:
    """A column per embedding. Scores that none of them has are left out."""
    each = [name for name in audit if name.startswith("leakage[")]
    meanings = SCORES | dict.fromkeys(each, "The leakage of this confounder")
    rows = [
        [name, *(_cell(row, name) for _, row in audit.iterrows()), meanings[name]]
        for name in sorted(meanings, key=lambda name: not name.startswith("leakage"))
        if audit[name].notna().any()
    ]
    return Table(["Score", *audit.index, "Meaning"], rows)


def labels(audit: pd.DataFrame) -> Table:
    """One embedding's audit by label: those that lost most, then the largest."""
    shown = audit.sort_values(["label_loss", "n_rows"], ascending=False)[:MAX_LABELS]
    names = ["n_rows", "n_batches", "separation_before", "separation", "label_loss", "leakage"]
    rows = [[label, *(_cell(row, name) for name in names), row["verdict"]] for label, row in shown.iterrows()]
    return Table(["Label", *names, "verdict"], rows, _left_out(MAX_LABELS, len(audit), "labels"))


def design(adata: AnnData, confounder: Column, label: Column | None) -> Table:
    """How many rows each level of a confounder has, in all and by label."""
    levels, note = _largest_levels(adata, confounder, MAX_LEVELS, "levels")
    counts, notes = [levels.value_counts().rename("All")], [note]
    if label is not None:
        kinds, note = _largest_levels(adata, label, MAX_LABELS, "labels")
        counts += [levels[kinds == name].value_counts().rename(name) for name in kinds.categories]
        notes.append(note)
    if n_missing := int((~confounder.known).sum()):
        notes.append(f"{n_missing:,} rows have no value.")
    rows = [[level, *(f"{column[level]:,}" for column in counts)] for level in levels.categories]
    return Table([confounder.name, *(column.name for column in counts)], rows, " ".join(filter(None, notes)))


def genes(adata: AnnData, label: Column | None, key: str | None, rng: Seed) -> Table:
    """The genes that set each population apart from the others, and those that `tl.attribute` found."""

    def leading(weights: np.ndarray) -> str:
        return ", ".join(str(adata.var_names[i]) for i in np.argsort(-weights)[:N_GENES] if weights[i] > 0)

    rows, note = [], ""
    if label is not None:
        kinds, note = _largest_levels(adata, label, MAX_POPULATIONS, "labels")
        opened = cache(lambda: distance_by_gene(adata, key, rng))
        for name in kinds.categories:
            try:
                rows.append([name, leading(opened()(kinds == name, label.known & (kinds != name)))])
            except (ValueError, ModuleNotFoundError) as refusal:
                rows.append([name, f"Not listed. {refusal}"])
    with suppress(ValueError):  # `tl.attribute` need not have run
        attributions, moved = read_attributions(adata, key)
        rows.append(["All rows", leading(attributions.sum(axis=1))])
        if moved is not None:
            rows.append(["Moved by the confounders", leading(moved)])
    return Table(["Population", "Genes, the strongest first"], rows, note)


def settings(model: Model) -> Table:
    source = "X" if model.layer is None else f"layers[{model.layer!r}]"
    values = {
        "method": model.method,
        "confounders": ", ".join(model.confounders) or None,
        "labels seen": ", ".join(model.labels) or None,
        "input": source if model.obsm is None else f"obsm[{model.obsm!r}]",
        "features used": len(model.genes.used),
        **asdict(model.settings),
    }
    rows = [[name, str(value)] for name, value in values.items() if value is not None]
    return Table(["Setting", "Value"], rows)


def versions() -> Table:
    rows = [["Python", platform.python_version()], *([name, version(name)] for name in PACKAGES)]
    return Table(["Package", "Version"], rows, "As installed when this page was written.")


def _cell(row: pd.Series, name: str) -> str:
    if pd.isna(row[name]):
        return "not scored"
    if f"{name}_low" in row:
        return f"{row[name]:.2f} ({row[f'{name}_low']:.2f} to {row[f'{name}_high']:.2f})"
    return f"{row[name]:,}" if name.startswith("n_") else f"{row[name]:.2f}"


def _largest_levels(adata: AnnData, column: Column, n_kept: int, noun: str) -> tuple[pd.Categorical, str]:
    """Each row's level or quartile, missing unless it is one of the largest; and a note on those left out."""
    grouped = as_groups(column)
    levels = pd.Categorical(grouped.as_series())
    kept = set(levels.categories[largest(levels.value_counts().to_numpy(), n_kept)])
    shown = [name for name in as_list(level_order(adata, grouped)) if name in kept]
    return levels.set_categories(shown), _left_out(n_kept, len(levels.categories), noun)


def _left_out(n_shown: int, n_all: int, noun: str) -> str:
    return f"Only {n_shown} of {n_all:,} {noun} are shown." if n_all > n_shown else ""
