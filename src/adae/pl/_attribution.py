"""`adae.pl.attribution`."""

import numpy as np
from anndata import AnnData
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from adae._common import require_count
from adae._expression.stored import read_attributions
from adae._metrics.fits import require_anndata
from adae.pl._colours import palette
from adae.pl._figure import Target, finish, name_rows, panels, short, tidy

MAX_GENES = 200


def attribution(
    adata: AnnData, *, key: str | None = None, n_genes: int = 20, ax: Target = None, show: bool | None = None
) -> Figure | None:
    """Draw the genes that drive the embedding most and, beside them, those that the confounders moved most.

    Parameters
    ----------
    adata
        Data on which :func:`adae.tl.attribute` has run. Without `var["adae_moved"]` there is one panel.
    key
        The `key_added` of the fit.
    n_genes
        The genes in each panel, at most 200.
    ax, show
        As in :func:`compare`: the figure is returned unless it is shown.
    """
    require_anndata(adata)
    scores, moved = read_attributions(adata, key)
    require_count("n_genes", n_genes, 1, MAX_GENES)
    top = np.argsort(-scores.sum(axis=1), kind="stable")[:n_genes]
    n_panels, width = (1, 6) if moved is None else (2, 10.5)
    (row,) = panels(ax, 1, n_panels, (width, 1.4 + 0.2 * len(top)))

    limit = np.abs(scores[top]).max() or 1
    image = row[0].imshow(
        scores[top], aspect="auto", interpolation="nearest", cmap="RdBu_r", vmin=-limit, vmax=limit
    )
    row[0].figure.colorbar(image, ax=row[0], label="Attribution", shrink=0.7).outline.set_visible(False)
    row[0].set(title="Genes that drive the embedding", xlabel="Latent dimension")
    row[0].xaxis.set_major_locator(MaxNLocator(integer=True))
    row[0].grid(False)
    name_rows(row[0], [short(name) for name in adata.var_names[top]])
    if moved is not None:
        top = np.argsort(-moved, kind="stable")[:n_genes]
        row[1].barh(range(len(top)), moved[top], color=palette(1)[0])
        row[1].set(title="Genes that the confounders moved", xlabel="Root mean square effect, log scale")
        name_rows(row[1], [short(name) for name in adata.var_names[top]])
        tidy(row[1])
    return finish(row[0], show)
