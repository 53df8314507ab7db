"""The report's tables, as rows of text."""

from __future__ import annotations

import platform
from dataclasses import asdict
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from adae._data.columns import Column
from adae._model.model import Model
from adae.pl._colours import level_order

MAX_LEVELS, MAX_LABELS = 60, 40
PACKAGES = ("adae", "anndata", "scanpy", "torch", "numpy", "scipy", "pandas", "scikit-learn", "umap-learn")
SCORES = {
    "leakage": "How well fresh probes recover the confounder: 0 is chance, 1 is certainty",
    "leakage_within_label": "The same among rows of one label, so that composition does not count",
    "structure_kept": "Whether neighbours inside a batch stayed neighbours: 1 always, 0 by chance",
    "label_kept": "The share of the labels' purity that is left",
    "worst_label_loss": "The largest fall in the purity of one label",
    "bio_conservation": "The mean of scIB's conservation scores",
    "batch_correction": "The mean of scIB's mixing scores",
    "total": "0.6 × conservation + 0.4 × mixing",
    "entanglement": "How well label and confounder tell each other: 0 not at all, 1 fully",
    "n_scored": "The rows behind the mixing and conservation scores",
}
SCIB_PARTS = {
    "scIB conservation: higher is better": (
        "isolated_labels",
        "kmeans_nmi",
        "kmeans_ari",
        "silhouette_label",
        "clisi",
    ),
    "scIB mixing: higher is better": ("bras", "ilisi", "kbet", "graph_connectivity", "pcr_comparison"),
}


class Table(NamedTuple):
    """The first cell of a row is its heading."""

    header: list[str]
    rows: list[list[str]]
    caption: str = ""


def scores(audit: pd.DataFrame) -> Table:
    """A column per embedding. Scores that none of them has are left out."""
    meanings = SCORES | {name: meaning for meaning, names in SCIB_PARTS.items() for name in names}
    meanings |= {name: "The leakage of this confounder" for name in audit if name.startswith("leakage[")}

    def cell(row: pd.Series, name: str) -> str:
        if pd.isna(row[name]):
            return "not scored"
        if f"{name}_low" in row:
            return f"{row[name]:.2f} ({row[f'{name}_low']:.2f} to {row[f'{name}_high']:.2f})"
        return f"{row[name]:,}" if name == "n_scored" else f"{row[name]:.2f}"

    rows = [
        [name, *(cell(row, name) for _, row in audit.iterrows()), meanings[name]]
        for name in sorted(meanings, key=lambda name: not name.startswith("leakage"))
        if audit[name].notna().any()
    ]
    return Table(["Score", *audit.index, "Meaning"], rows)


def design(adata: AnnData, confounder: Column, label: Column | None) -> Table:
    """How many rows each level of a confounder has, in all and by label."""
    levels = _levels(adata, confounder) if confounder.is_categorical else _quartiles(confounder)
    is_shown = _largest(levels.value_counts().to_numpy(), MAX_LEVELS)
    counts, notes = pd.DataFrame({"All": levels.value_counts().to_numpy()}, levels.categories), []
    if not is_shown.all():
        notes.append(f"The {MAX_LEVELS} largest of {len(is_shown):,} levels.")
    counts = counts[is_shown]
    if label is not None:
        labels = _levels(adata, label)
        names = labels.categories[_largest(labels.value_counts().to_numpy(), MAX_LABELS)]
        if len(names) < len(labels.categories):
            notes.append(f"The {MAX_LABELS} largest of {len(labels.categories):,} labels.")
        by_label = [levels[labels == name].value_counts().to_numpy()[is_shown] for name in names]
        counts = pd.concat([counts, pd.DataFrame(np.transpose(by_label), counts.index, names)], axis=1)
    if n_missing := int((~confounder.known).sum()):
        notes.append(f"{n_missing:,} rows have no value.")
    rows = [
        [name, *(f"{n:,}" for n in row)] for name, row in zip(counts.index, counts.to_numpy(), strict=True)
    ]
    return Table([confounder.name, *counts.columns], rows, " ".join(notes))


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
    return Table(
        ["Setting", "Value"], [[name, str(value)] for name, value in values.items() if value is not None]
    )


def versions() -> Table:
    rows = [["Python", platform.python_version()], *([name, version(name)] for name in PACKAGES)]
    return Table(["Package", "Version"], rows, "As installed when this page was written.")


def _levels(adata: AnnData, column: Column) -> pd.Categorical:
    present = set(column.levels or ())
    order = [level for level in dict.fromkeys(level_order(adata, column)) if level in present]
    return pd.Categorical.from_codes(column.values, column.levels).reorder_categories(order)


def _quartiles(column: Column) -> pd.Categorical:
    edges = np.unique(np.nanquantile(column.values, np.linspace(0, 1, 5)))
    codes = np.where(column.known, np.searchsorted(edges[1:-1], column.values), -1)
    names = [f"bin {i + 1}: {edges[i]:.4g} to {edges[i + 1]:.4g}" for i in range(len(edges) - 1)]
    return pd.Categorical.from_codes(codes, names)


def _largest(sizes: np.ndarray, n_kept: int) -> np.ndarray:
    return np.argsort(np.argsort(-sizes, kind="stable")) < n_kept
