"""`adae.pl.compare`: a bounded sample of rows, before and after the correction."""

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from scipy import sparse

from adae._common import DEFAULT_SEED, Keys, Seed, as_list, option, require_count, slot_names
from adae._data.columns import Column
from adae._metrics.fits import read_as_fitted, read_model, require_anndata
from adae._metrics.neighbours import fuzzy_graph, nearest
from adae._metrics.reference import embedding_rows, uncorrected_rows
from adae._metrics.sampling import MAX_ROWS
from adae.pl._colours import FAINT, INK, MISSING, level_colours
from adae.pl._figure import PLAIN, Target, dot, finish, legend, legend_width, panels, short

MIN_ROWS, ROWS_PER_LEVEL = 5, 15
#: On fewer rows a UMAP makes clusters out of noise.
MIN_UMAP_ROWS = 1000
N_NEIGHBOURS, MAX_NAMED_LEVELS = 15, 60
#: UMAP's own default for large data; that for small data takes 2.5 times as long.
UMAP_EPOCHS = 200
PANEL_INCHES = 3.9


def compare(
    adata: AnnData,
    color: Keys | None = None,
    *,
    key: str | None = None,
    reference: str | None = None,
    max_rows: int = MAX_ROWS,
    categorical: Keys | None = None,
    continuous: Keys | None = None,
    rng: Seed = DEFAULT_SEED,
    ax: Target = None,
    show: bool | None = None,
) -> Figure | None:
    """Draw the rows before and after the correction: UMAPs, or principal components below 1,000 rows.

    Parameters
    ----------
    adata
        Fitted or transformed rows. Nothing is written to it.
    color
        Columns of `obs`, each with a row of two panels. By default the model's confounders, or its label.
    key
        The `key_added` of the fit. With `color`, the `obsm` key of any method's embedding.
    max_rows
        Above this many rows a sample is drawn, which holds a few rows of every level.
    reference, categorical, continuous, rng
        As in :func:`adae.tl.audit`.
    ax
        An Axes for each panel, or one that is divided among them.
    show
        Show the figure, or else return it. By default `scanpy.settings.autoshow`.
    """
    name, generator = embedding_key(adata, key), np.random.default_rng(rng)
    require_count("max_rows", max_rows, MIN_ROWS)
    if adata.n_obs < MIN_ROWS:
        raise ValueError(f"A picture needs {MIN_ROWS} rows, but there are only {adata.n_obs}.")
    if color is None:
        model = read_model(adata, key)
        color = model.confounders or model.labels
    if not as_list(color):
        raise ValueError(f"There is nothing to colour by. Name a column of obs in {option('color')}.")
    columns = read_as_fitted(adata, color, name, categorical, continuous)
    rows = draw_rows(adata.n_obs, columns, max_rows, generator)
    keyed = [(column.take(rows), level_colours(adata, column) if column.levels else {}) for column in columns]
    kind = "UMAP" if len(rows) >= MIN_UMAP_ROWS else "PCA"
    embeddings = before_and_after(adata, name, reference, rows)
    layouts = [_umap(points, generator) if kind == "UMAP" else _pca(points) for points in embeddings]

    margin = max(1.2, *(legend_width([text for _, text in _entries(*pair)]) for pair in keyed))
    grid = panels(ax, len(columns), 2, (2 * PANEL_INCHES + margin, len(columns) * PANEL_INCHES + 0.3))
    # In the order of the data, the last batch would hide the others.
    order = generator.permutation(len(rows))
    for pair, (column, colours) in zip(grid, keyed, strict=True):
        for panel, layout in zip(pair, layouts, strict=True):
            points = _scatter(panel, layout[order], column.take(order), colours)
        if column.is_categorical or not column.known.any():
            legend(pair[1], [(dot(c), text) for c, text in _entries(column, colours)], short(column.name))
        else:
            bar = pair[1].figure.colorbar(points, cax=pair[1].inset_axes((1.04, 0.2, 0.035, 0.6)))
            bar.set_label(short(column.name), fontsize=10, weight="bold", **PLAIN)
            bar.outline.set_visible(False)
    for panel, title in zip(grid[0], ("Before", f"After: {short(name)}"), strict=True):
        panel.set_title(title, fontsize=13, weight="bold", color=INK, **PLAIN)
    note = kind if len(rows) == adata.n_obs else f"{kind} of {len(rows):,} of {adata.n_obs:,} rows"
    grid[-1, 0].set_xlabel(note, loc="left", fontsize=9, color="gray")
    return finish(grid[0, 0], show)


def embedding_key(adata: AnnData, key: str | None) -> str:
    require_anndata(adata)
    name = slot_names(key)[0]
    if name not in adata.obsm:
        raise ValueError(
            f"There is no embedding in obsm[{name!r}]; obsm has {list(adata.obsm)}. "
            f"Run adae.tl.fit first, or give its {option('key_added')} as {option('key')}."
        )
    return name


def draw_rows(n_rows: int, columns: list[Column], max_rows: int, rng: np.random.Generator) -> np.ndarray:
    """Sorted rows, drawn uniformly once a few of each level are in, so that no small batch goes unseen."""
    if n_rows <= max_rows:
        return np.arange(n_rows)
    order, is_optional = rng.permutation(n_rows), np.ones(n_rows, bool)
    for column in columns:
        if column.levels:
            quota = min(ROWS_PER_LEVEL, max_rows // (2 * len(columns) * len(column.levels)))
            codes = pd.Series(column.values[order])
            is_optional &= codes.groupby(codes).cumcount().to_numpy() >= quota
    return np.sort(order[np.argsort(is_optional, kind="stable")[:max_rows]])


def before_and_after(
    adata: AnnData, name: str, reference: str | None, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """These rows in the audit's uncorrected reference, and in `obsm[name]`."""
    after, before = embedding_rows(adata, name, rows), uncorrected_rows(adata, reference, rows)
    if before is None:
        raise ValueError(
            "There is neither X nor obsm['X_pca'] to compare with. Name an uncorrected embedding in "
            f"{option('reference')}; obsm has {list(adata.obsm)}."
        )
    return before, after


def _pca(points: np.ndarray) -> np.ndarray:
    # The column of zeros gives an embedding of one dimension a second axis.
    centred = np.pad(points - points.mean(axis=0), [(0, 0), (0, 1)])
    return centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T


def _umap(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    # Exact neighbours of a bounded sample take less time than compiling scanpy's approximate search.
    graph = sparse.csr_matrix(fuzzy_graph(nearest(points, N_NEIGHBOURS - 1)), dtype=np.float32)
    holder = AnnData(obsm={"points": points}, obsp={"connectivities": graph}, shape=(len(points), 0))
    slots = {"connectivities_key": "connectivities", "distances_key": "distances"}
    holder.uns["neighbors"] = slots | {"params": {"method": "umap", "use_rep": "points"}}
    sc.tl.umap(holder, maxiter=UMAP_EPOCHS, random_state=int(rng.integers(2**31)))
    return holder.obsm["X_umap"]


def _entries(column: Column, colours: dict[str, str]) -> list[tuple[str, str]]:
    """The colours and texts of a column's legend."""
    entries = [(colour, short(level)) for level, colour in colours.items()]
    if len(entries) > MAX_NAMED_LEVELS:
        entries = [("none", f"{len(entries):,} levels")]
    return entries if column.known.all() else [*entries, (MISSING, "missing")]


def _scatter(ax: Axes, layout: np.ndarray, column: Column, colours: dict[str, str]) -> PathCollection:
    known = column.known
    style = {"s": np.clip(22_000 / len(layout), 2.5, 45), "linewidths": 0, "rasterized": True}
    if not known.all():
        ax.scatter(*layout[~known].T, color=MISSING, **style)
    values = column.values[known]
    if column.levels is not None:
        values = [colours[column.levels[code]] for code in values]
    points = ax.scatter(layout[known, 0], layout[known, 1], c=values, **style)
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_color(FAINT)
    return points
