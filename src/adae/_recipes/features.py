"""The projections that recipes start from: gene clusters, principal axes, and the axes of centroids."""

from __future__ import annotations

import numpy as np

from adae._data.rows import Block
from adae._numerics.deviations import Deviations
from adae._numerics.linear import kmeans, principal_axes, unit_rows
from adae._runtime import in_parallel
from adae._stages.projection import Projection

N_LOADINGS = 48
#: Plain principal axes are found on at most this many rows; the centroids use them all.
AXIS_ROWS = 20_000
SMOOTHED_AXES = (6, 10)


def cluster_genes(scaled: Deviations, n_clusters: int | None, rng: np.random.Generator) -> np.ndarray:
    """Each gene's k-means++ cluster by its leading loadings; its own where the genes are few."""
    if n_clusters is None or scaled.shape[1] <= n_clusters:
        return np.arange(scaled.shape[1])
    axes = principal_axes(_some_rows(scaled, rng), N_LOADINGS, rng, n_rounds=2)
    return kmeans(axes.directions * np.sqrt(axes.variances), n_clusters, rng)


class Features:
    """Axes of the `scaled` genes' clusters. Each cluster is a sum over the root of its size."""

    def __init__(
        self, scaled: Deviations, n_clusters: int | None, n_axes: int, rng: np.random.Generator
    ) -> None:
        self._genes, self._n_axes, self._rng = scaled, n_axes, rng
        self.clusters = cluster_genes(scaled, n_clusters, rng)
        self._share = (np.bincount(self.clusters) ** -0.5).astype(np.float32)[self.clusters]
        self.scaled = scaled if (self._share == 1).all() else scaled.summed(self.clusters, self._share)
        self.axes = principal_axes(_some_rows(self.scaled, rng), n_axes, rng)

    def projection(self, rotation: np.ndarray) -> Projection:
        weight = self._genes.weight * self._share
        return Projection(mean=self._genes.mean, weight=weight, clusters=self.clusters, rotation=rotation)

    def components(self) -> Projection:
        """Principal components with an overall spread of one."""
        directions, variances = self.axes.first(self._n_axes)
        return self.projection(directions / np.sqrt(variances.mean()))

    def plain_axes(self, n_axes: int) -> np.ndarray:
        rows = _some_rows(self.scaled, self._rng)
        return principal_axes(rows, n_axes, self._rng, self.axes.directions, 2).first(n_axes).directions

    def turn_to_centroids(
        self, rotation: np.ndarray, n_rows: int, n_centroids: int, n_runs: int, full_size: int
    ) -> None:
        """Replace the axes by those of the genes' means in clusters of `n_rows` under this `rotation`.

        Averaging removes the noise that hides fine types from a plain PCA, and every cluster of `full_size`
        weighs the same, which favours the rare.
        """
        scaled = _some_rows(self.scaled, self._rng, n_rows)
        directions = unit_rows(scaled @ rotation)

        def centroids(rng: np.random.Generator) -> np.ndarray:
            codes = kmeans(directions, n_centroids, rng, spherical=True)
            weights = np.sqrt(np.minimum(np.bincount(codes) / full_size, 1), dtype=np.float32)
            return scaled.means(codes) * weights[:, None]

        found = np.vstack(list(in_parallel(centroids, self._rng.spawn(n_runs))))
        self.axes = principal_axes(found, self._n_axes, self._rng, self.axes.directions, n_rounds=2)

    @property
    def _noise(self) -> float:
        """The variance of the first axis that is left out."""
        return self.axes.variances[self._n_axes :].max(initial=0)

    @property
    def smoothing(self) -> float:
        """How far the rows may be smoothed, from 0 to 1, by the effective number of axes above the noise.

        Where a few axes hold nearly all, neighbours are right as they are, and smoothing would leave a
        trajectory too thin for diffusion pseudotime.
        """
        spreads = np.sqrt(self.axes.variances[: self._n_axes] - self._noise)
        return float(np.interp(spreads.sum() ** 2 / (spreads @ spreads + 1e-12), SMOOTHED_AXES, [0, 1]))

    def denoised(self, evening: float, shrinkage: float) -> np.ndarray:
        """The axes, each shrunk by the share of its variance that is noise, and evened out by a power.

        Where little stands above the noise, little is shrunk: a faint gradient would fall into islands.
        """
        directions, variances = self.axes.first(self._n_axes)
        noise = self._noise * shrinkage * self.smoothing * max(1 - self._noise / variances.mean(), 0) ** 0.5
        return directions * (1 - noise / variances) * (variances / variances[0]) ** -evening


def uncorrected_components(
    values: Block, fitted: np.ndarray | slice, n_axes: int, floor: float | None, rng: np.random.Generator
) -> np.ndarray:
    """All rows in a plain PCA of the `fitted` ones, with genes weighted as in `gene_weights`."""
    scaled = Deviations.standardised(values[fitted], floor)
    axes = principal_axes(_some_rows(scaled, rng), n_axes, rng).first(n_axes)
    return Deviations.around(values, scaled.mean, scaled.weight) @ axes.directions


def _some_rows(scaled: Deviations, rng: np.random.Generator, n_rows: int = AXIS_ROWS) -> Deviations:
    return scaled.take(np.sort(rng.permutation(scaled.shape[0])[:n_rows]))
