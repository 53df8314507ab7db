"""Plots of the tables from `adae.tl.audit`, `generalization` and `tune`."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from adae.pl._colours import INK, palette
from adae.pl._figure import PLAIN, Target, dot, finish, legend, legend_width, name_rows, panels, short, tidy

LEAKAGES = {"leakage": "Leakage", "leakage_within_label": "Leakage within labels"}
MERITS = {"structure_kept": "Structure kept", "label_kept": "Labels kept", "total": "scIB total"}
METRICS = {"auroc": "AUROC", "pr_auc": "PR-AUC", "mse": "Mean squared error (lower is better)"}
SETTINGS = ["n_latent", "n_clusters", "dropout"]
#: The share of a row's height that its bars or points take.
BAND = 0.8


def audit(table: pd.DataFrame, *, ax: Target = None, show: bool | None = None) -> Figure | None:
    """Draw each embedding's leakage, with its interval, beside what it kept and its verdict.

    Parameters
    ----------
    table
        From :func:`adae.tl.audit`, without `by_label`. A score that no embedding has is left out.
    ax, show
        As in :func:`compare`: the figure is returned unless it is shown.
    """
    intervals = [f"{score}_{end}" for score in LEAKAGES for end in ("low", "high")]
    _require(table, "audit", ["verdict", *LEAKAGES, *intervals, *MERITS])
    titles = {score: f"{title}\n(lower is better)" for score, title in LEAKAGES.items()} | MERITS
    scores = [score for score in titles if table[score].notna().any()] or ["leakage"]
    names = [f"{short(key)}: {verdict}" for key, verdict in table["verdict"].items()]
    size = (6.5 + legend_width(names), 0.9 + len(scores) * (0.2 + 0.2 * len(table)))
    panel = panels(ax, 1, 1, size).item()
    colours = palette(len(table))
    for place, score in enumerate(scores):
        heights, values = place + _offsets(len(table)), table[score].to_numpy(float)
        panel.barh(heights, np.nan_to_num(values), BAND / len(table) * 0.9, color=colours)
        ends = values
        if score in LEAKAGES:
            ends = table[f"{score}_high"].to_numpy(float)
            panel.hlines(heights, table[f"{score}_low"], ends, color=INK, linewidth=1.2)
        for height, value, end in zip(heights, values, np.fmax(np.fmax(ends, values), 0), strict=True):
            text = "not scored" if np.isnan(value) else f"{value:.2f}"
            panel.text(end + 0.012, height, text, va="center", fontsize=8, color=INK)
    panel.set_xticks(np.linspace(0, 1, 6))
    panel.set_xlim(right=max(1.1, panel.get_xlim()[1]))
    name_rows(panel, [titles[score] for score in scores])
    tidy(panel)
    legend(panel, zip((Patch(color=colour) for colour in colours), names, strict=True))
    return finish(panel, show)


def generalization(table: pd.DataFrame, *, ax: Target = None, show: bool | None = None) -> Figure | None:
    """Draw each method's internal and external score for every held-out domain, a panel for each label.

    Parameters
    ----------
    table
        From :func:`adae.tl.generalization`.
    ax, show
        As in :func:`compare`: the figure is returned unless it is shown.
    """
    columns = ["method", "domain", "label", "metric", "internal", "external", "external_sd"]
    _require(table, "generalization", columns)
    methods, domains = (pd.Index(table[name].unique()) for name in ("method", "domain"))
    colours, offsets = palette(len(methods)), _offsets(len(methods))
    entries = [(dot(colour), short(method)) for method, colour in zip(methods, colours, strict=True)]
    entries += [(dot(INK, markerfacecolor="white"), "internal"), (dot(INK), "external, ± 1 SD")]
    parts = table.groupby(["label", "metric"], sort=False, observed=True)
    height = max(1 + len(domains) * (0.1 + 0.1 * len(methods)), 1.5 + 0.2 * len(entries))
    (row,) = panels(ax, 1, parts.ngroups, (5.5 * parts.ngroups + 2, height))
    for panel, ((label, metric), part) in zip(row, parts, strict=True):
        for method, colour, offset in zip(methods, colours, offsets, strict=True):
            own = part[part["method"] == method]
            heights = domains.get_indexer(own["domain"]) + offset
            external, spread = own["external"], own["external_sd"]
            panel.hlines(heights, own["internal"], external, color=colour, linewidth=4, alpha=0.25)
            panel.hlines(heights, external - spread, external + spread, color=colour, linewidth=1)
            panel.plot(own["internal"], heights, "o", color=colour, markerfacecolor="white", markersize=5)
            panel.plot(external, heights, "o", color=colour, markersize=5)
        for place in range(1, len(domains), 2):
            panel.axhspan(place - 0.5, place + 0.5, color="black", alpha=0.04, linewidth=0)
        panel.set_title(f"Predicting {short(label)}", **PLAIN)
        panel.set_xlabel(METRICS.get(metric, metric), **PLAIN)
        name_rows(panel, [short(domain) for domain in domains])
        tidy(panel)
    row[0].set_ylabel("Held-out domain")
    legend(row[-1], entries)
    return finish(row[0], show)


def tradeoff(table: pd.DataFrame, *, ax: Target = None, show: bool | None = None) -> Figure | None:
    """Draw signal against leakage. Bars are ± 1 SD; a line joins candidates that differ only in strength.

    Parameters
    ----------
    table
        From :func:`adae.tl.tune`. If it had no confounder, each candidate's signal is drawn alone.
    ax, show
        As in :func:`compare`: the figure is returned unless it is shown.
    """
    _require(table, "tune", [*SETTINGS, "strength", "leakage", "signal", "best"])
    varied = [setting for setting in SETTINGS if table[setting].nunique() > 1] or SETTINGS
    names = [", ".join(f"{setting}={row[setting]:g}" for setting in varied) for _, row in table.iterrows()]
    table = table.assign(**{name: table.get(name, np.nan) for name in ("leakage_sd", "signal_sd")})
    if table["leakage"].isna().all():
        return finish(_signal_alone(ax, table, names), show)
    return finish(_curves(ax, table, names), show)


def _curves(ax: Target, table: pd.DataFrame, names: list[str]) -> Axes:
    curves = table.groupby(np.array(names), sort=False)
    # A legend of more lines than this would be wider than the plot, and no one could match its colours.
    named = list(curves.groups) if curves.ngroups <= 20 else []
    panel = panels(ax, 1, 1, (5.5 + max(legend_width(named), 3), 4.4)).item()
    entries = []
    for (name, curve), colour in zip(curves, palette(curves.ngroups), strict=True):
        curve = curve.sort_values("strength")
        x, y = curve["leakage"], curve["signal"]
        (line,) = panel.plot(x, y, "o-", color=colour, markersize=5, linewidth=1.2)
        panel.vlines(x, y - curve["signal_sd"], y + curve["signal_sd"], color=colour, alpha=0.4)
        panel.hlines(y, x - curve["leakage_sd"], x + curve["leakage_sd"], color=colour, alpha=0.4)
        if named or curve["best"].any():
            entries.append((line, name))
        if len(curve) > 1 and (curve["best"].any() or len(table) <= 30):
            for strength, *place in zip(curve["strength"], x, y, strict=True):
                panel.annotate(
                    f"{strength:g}", place, (7, 5), textcoords="offset points", color=colour, size=9
                )
    for _, best in table[table["best"]].iterrows():
        (ring,) = panel.plot(best["leakage"], best["signal"], "o", color=INK, fillstyle="none", markersize=12)
        entries.append((ring, f"best, at strength {best['strength']:g}"))
    panel.set(xlabel="Leakage (lower is better)", ylabel="Signal (higher is better)")
    if len(table) > curves.ngroups:
        panel.set_title("Numbers give the strength", loc="left", fontsize=9, color="gray")
    panel.margins(0.1)
    tidy(panel, "both")
    legend(panel, entries or [(Line2D([], [], color=INK), "candidates")])
    return panel


def _signal_alone(ax: Target, table: pd.DataFrame, names: list[str]) -> Axes:
    panel = panels(ax, 1, 1, (8, 1.2 + 0.25 * len(table))).item()
    colour, heights, signal = palette(1)[0], range(len(table)), table["signal"]
    panel.barh(heights, signal, color=np.where(table["best"], colour, "silver"))
    panel.hlines(heights, signal - table["signal_sd"], signal + table["signal_sd"], color=INK)
    panel.set_xlabel("Signal (higher is better)")
    name_rows(panel, names)
    tidy(panel)
    legend(panel, [(Patch(color=colour), "best")])
    return panel


def _offsets(n_items: int) -> np.ndarray:
    """Where each of the items that share a row lies, from the row's middle."""
    return ((np.arange(n_items) + 0.5) / n_items - 0.5) * BAND


def _require(table: pd.DataFrame, source: str, columns: list[str]) -> None:
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"Expected the table that adae.tl.{source} returns, not {type(table).__name__}.")
    if missing := [column for column in columns if column not in table.columns]:
        raise ValueError(f"The table lacks the columns {missing}. Give the one from adae.tl.{source}.")
    if table.empty:
        raise ValueError("The table has no rows, so there is nothing to draw.")
