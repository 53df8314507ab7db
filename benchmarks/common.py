"""The single-cell methods under comparison, and the command line and tables that the scripts share."""

import argparse
import logging
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from sklearn.neighbors import NearestNeighbors

import adae

# Mapping one sample a call would repeat the same warning hundreds of times.
logging.getLogger("adae").setLevel(logging.ERROR)

#: Each variant's options for `adae.tl.fit`.
VARIANTS = {
    "adae": {},
    "adae_paper": {"preset": "paper"},
    "adae_variational": {"variational": True},
    "adae_clusters": {"n_clusters": 500},
    "adae_strong": {"strength": 3},
}
CELL_METHODS = [*VARIANTS, "pca", "harmony", "harmony_scaled", "combat", "scvi"]


def pca(matrix) -> np.ndarray:
    dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
    return sc.pp.pca(dense.astype(np.float32), min(50, matrix.shape[1] - 1), svd_solver="covariance_eigh")


def neighbours(points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Exact distances and indices, each point first in its own row."""
    return NearestNeighbors(n_neighbors=k).fit(points).kneighbors(points)


def unlabelled(source: ad.AnnData) -> ad.AnnData:
    """A copy with only the values and the batch."""
    return ad.AnnData(source.X.copy(), obs=source.obs[["batch"]].copy(), var=source.var[[]])


def fitted(adata: ad.AnnData, confounder: str = "batch", seed: int = 0, **options: object) -> np.ndarray:
    adae.tl.fit(adata, confounder, rng=seed, progress=False, **options)
    return adata.obsm["X_adae"]


def trained_scvi(source: ad.AnnData, seed: int = 0):
    """Needs scvi-tools, which the `bench` extra leaves out."""
    import scvi

    scvi.settings.seed = seed
    adata = unlabelled(source)
    adata.X = source.layers["counts"].copy()
    scvi.model.SCVI.setup_anndata(adata, batch_key="batch")
    model = scvi.model.SCVI(adata, n_layers=2, n_latent=30, gene_likelihood="nb")
    model.train(enable_progress_bar=False)
    return model


def embed(method: str, source: ad.AnnData, seed: int = 0) -> np.ndarray:
    """Run one method with its defaults. It never sees the labels."""
    adata = unlabelled(source)
    match method:
        case "pca":
            return pca(adata.X)
        case "harmony" | "harmony_scaled":
            import harmonypy

            scaled = method == "harmony_scaled"
            points = pca(sc.pp.scale(adata.X.toarray(), max_value=10) if scaled else adata.X)
            return harmonypy.run_harmony(points, adata.obs, "batch", random_state=seed, verbose=False).Z_corr
        case "combat":
            return pca(sc.pp.scale(sc.pp.combat(adata, "batch", inplace=False), max_value=10))
        case "scvi":
            return trained_scvi(source, seed).get_latent_representation()
    return fitted(adata, seed=seed, **VARIANTS[method])


def with_mean(rows: Mapping[str, Mapping[str, float]]) -> pd.DataFrame:
    table = pd.DataFrame(rows).T
    table.loc["mean"] = table.mean()
    return table


def markdown_rows(rows: Iterable[Sequence[str]]) -> str:
    """A table whose first row is its heading."""
    heading, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *body))


def markdown(table: pd.DataFrame, corner: str = "") -> str:
    """Columns of whole numbers are printed as such, and others with three decimals."""
    cells = table.apply(lambda column: column.map(("{:.3f}" if (column % 1).any() else "{:,.0f}").format))
    return markdown_rows([[corner, *table.columns], *cells.reset_index().to_numpy()])


def command_line(
    description: str, methods: Sequence[str], parts: Collection[str] = (), *, needs_data: bool = True
) -> argparse.Namespace:
    """`DATA [METHOD] [PART ...] [--sets NAME ...]`. Without `needs_data`, DATA may be left out."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.set_defaults(data=None, parts=[])
    if needs_data or (sys.argv[1:] and sys.argv[1] not in methods):
        parser.add_argument("data", type=Path, help="a folder with the h5ad files, at any depth")
    parser.add_argument("method", nargs="?", default=methods[0], choices=methods)
    if parts:
        parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(parts))
    parser.add_argument("--sets", nargs="+", metavar="NAME", help="data sets in place of the usual ones")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in parts]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(parts)}")
    if arguments.data is not None and not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    return arguments
