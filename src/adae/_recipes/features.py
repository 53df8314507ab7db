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
        self.clusters, self._genes, self._n_axes, self._rng = (
            cluster_genes(scaled, n_clusters, rng),
            scaled,
            n_axes,
            rng,
        )
        self._share = (np.bincount(self.clusters) ** -0.5).astype(np.float32)[self.clusters]
        self.scaled = (
            scaled
            if len(self._share) == self.clusters.max() + 1
            else scaled.summed(self.clusters, self._share)
        )
        self.axes = principal_axes(_some_rows(self.scaled, rng), n_axes, rng)

    def projection(self, rotation: np.ndarray) -> Projection:
        weight = self._genes.weight * self._share
        return Projection(mean=self._genes.mean, weight=weight, clusters=self.clusters, rotation=rotation)

    def components(self) -> Projection:
        """Principal components with an overall spread of one."""
        directions, variances = self.axes.first(self._n_axes)
        return self.projection(directions / np.sqrt(variances.mean()))

    def plain_axes(self, n_axes: int) -> np.ndarray:
        return (
            principal_axes(_some_rows(self.scaled, self._rng), n_axes, self._rng, self.axes.directions, 2)
            .first(n_axes)
            .directions
        )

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
            return (
                scaled.means(codes)
                * np.sqrt(np.minimum(np.bincount(codes) / full_size, 1), dtype=np.float32)[:, None]
            )

        found = np.vstack(list(in_parallel(centroids, self._rng.spawn(n_runs))))
        self.axes = principal_axes(found, self._n_axes, self._rng, self.axes.directions, n_rounds=2)

    def denoised(self, evening: float, shrinkage: float) -> np.ndarray:
        """The axes, each shrunk by the share of its variance that is noise, and evened out by a power.

        The first axis that is left out gives the noise. Where little stands above it, little is shrunk:
        a lone gradient, freed of all noise, would fall into islands.
        """
        directions, variances = self.axes.first(self._n_axes)
        noise = self.axes.variances[len(variances) :].max(initial=0)
        noise *= shrinkage * max(1 - noise / variances.mean(), 0) ** 0.5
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
