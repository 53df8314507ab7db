"""`adae.report`."""

import os
from base64 import b64encode
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from jinja2 import Environment, PackageLoader, StrictUndefined

from adae import pl
from adae._common import DEFAULT_SEED, Keys, Seed, as_list, option, require_one
from adae._data.columns import Column, require_one_role
from adae._files import atomic_path
from adae._metrics.fits import read_as_fitted, read_model
from adae._metrics.sampling import MAX_ROWS
from adae._report import tables
from adae.pl._colours import level_colours
from adae.pl._compare import before_and_after, draw_rows, embedding_key
from adae.tl._audit import Auditor, audit

UNCORRECTED = "PCA of X"
DPI = 140
PAGES = Environment(loader=PackageLoader("adae._report", ""), autoescape=True, undefined=StrictUndefined)


def report(
    adata: AnnData,
    path: str | os.PathLike[str],
    *,
    confounder: Keys | None = None,
    label: str | None = None,
    key: str | None = None,
    use_rep: Keys | None = None,
    reference: str | None = None,
    categorical: Keys | None = None,
    continuous: Keys | None = None,
    rng: Seed = DEFAULT_SEED,
) -> None:
    """Write the verdict on a fit, with its pictures, tables, settings and versions, as one HTML page.

    The page needs no network and no other file. It names columns, levels and genes, but no row.

    Parameters
    ----------
    adata, key
        Fitted or transformed rows, to which nothing is written, and the `key_added` of the fit.
    path
        A name that ends in `.html`. A file already there is replaced only once the new one is complete.
    confounder
        The columns of `obs` that should be gone. By default the model's.
    use_rep
        Keys of `obsm` with further embeddings, from any method, to score beside the fit.
    reference
        The `obsm` key of the uncorrected embedding. By default the `obsm=` that the fit read, or else
        `X_pca`, or else a PCA of `X`.
    label, categorical, continuous, rng
        As in :func:`adae.tl.audit`.
    """
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The report is a web page, but {path} does not end in .html. Rename it.")
    model, name = read_model(adata, key), embedding_key(adata, key)
    confounders = model.confounders if confounder is None else as_list(confounder)
    if not confounders:
        raise ValueError(
            f"There is no confounder to report on. Name an obs column in {option('confounder')}."
        )
    require_one("label", label)
    require_one_role(confounders, label, "the label")
    if reference is None:
        reference = next((other for other in (model.obsm, "X_pca") if other in adata.obsm), None)
    columns = read_as_fitted(adata, confounders + as_list(label), name, categorical, continuous)
    removed = columns[: len(confounders)]
    kept = columns[-1] if label else None
    before = reference or UNCORRECTED

    with atomic_path(path) as scratch:
        keys = as_list([*as_list(reference), name, *as_list(use_rep)])
        scores, by_label = Auditor(adata, removed, kept, reference, MAX_ROWS, rng).tables(keys)
        sample = _sample(adata, columns, name, reference, np.random.default_rng(rng))
        numbers = [column.name for column in columns if not column.is_categorical]
        shared: dict[str, Any] = {"reference": before, "continuous": numbers, "rng": rng}
        if reference is None:
            scores = pd.concat([audit(sample, confounders, label=label, use_rep=before, **shared), scores])
        page = PAGES.get_template("page.html.jinja").render(
            name=name,
            before=before,
            confounders=confounders,
            label=label,
            shape=adata.shape,
            max_rows=MAX_ROWS,
            findings=scores.to_dict("index"),
            scores=tables.scores(scores),
            labels=label and tables.labels(by_label.loc[name]),
            designs=[tables.design(adata, column, kept) for column in removed],
            genes=tables.genes(adata, kept if model.obsm is None else None, key, rng),
            settings=tables.settings(model),
            versions=tables.versions(),
            compare=_picture(pl.compare, sample, list(sample.obs), key=name, **shared),
            audit=_picture(pl.audit, scores),
            training=_picture(pl.training, adata, key=key),
        )
        scratch.write_text(page, encoding="utf-8")


def _sample(
    adata: AnnData, columns: list[Column], name: str, reference: str | None, rng: np.random.Generator
) -> AnnData:
    """The rows that are drawn, with both embeddings and the colours of the whole."""
    rows = draw_rows(adata.n_obs, columns, MAX_ROWS, rng)
    before, after = before_and_after(adata, name, reference, rows)
    sample = AnnData(obsm={reference or UNCORRECTED: before, name: after}, shape=(len(rows), 0))
    for column in columns:
        sample.obs[column.name] = column.take(rows).as_series()
        if column.is_categorical:
            colours = level_colours(adata, column)
            sample.obs[column.name] = sample.obs[column.name].cat.reorder_categories(list(colours))
            sample.uns[f"{column.name}_colors"] = list(colours.values())
    return sample


def _picture(plot: Callable[..., Any], *arguments: Any, **options: Any) -> dict[str, Any]:
    """A plot as a PNG in base64, with its width in CSS pixels."""
    with plt.ioff():
        figure, image = plot(*arguments, show=False, **options), BytesIO()
    try:
        figure.savefig(image, format="png", dpi=DPI, bbox_inches="tight")
    finally:
        plt.close(figure)
    return {"png": b64encode(image.getvalue()).decode("ascii"), "width": round(96 * figure.get_figwidth())}
