"""The projections that recipes start from: gene clusters, principal axes, and the axes of centroids."""

import numpy as np
from scipy.optimize import minimize_scalar

from adae._data.groups import group_means
from adae._data.rows import Block
from adae._numerics.deviations import Deviations
from adae._numerics.linear import kmeans, principal_axes, unit_rows
from adae._runtime import in_parallel
from adae._stages.projection import Projection

N_LOADINGS, IMPUTATION_ROUNDS = 48, 3
#: Plain principal axes are found on at most this many rows; the centroids use them all.
AXIS_ROWS = 20_000
#: Half of the real clusters agree with themselves at about this z-score; the rest cannot be told from noise.
SIGNAL_SCORE = 2.5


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
        self._plain = self.axes.first(n_axes).directions

    def projection(self, rotation: np.ndarray, imputation_rounds: int = IMPUTATION_ROUNDS) -> Projection:
        return Projection(
            mean=self._genes.mean,
            weight=self._genes.weight * self._share,
            clusters=self.clusters,
            rotation=rotation,
            imputation_rounds=imputation_rounds,
        )

    def components(self) -> Projection:
        """Principal components with an overall spread of one."""
        directions, variances = self.axes.first(self._n_axes)
        return self.projection(directions / np.sqrt(variances.mean()), 0)

    def plain_axes(self, n_axes: int) -> np.ndarray:
        rows = _some_rows(self.scaled, self._rng)
        return principal_axes(rows, n_axes, self._rng, self.axes.directions, 2).first(n_axes).directions

    def residual_axes(self, own: np.ndarray, n_axes: int) -> np.ndarray:
        """Directions in which the unweighted genes vary once the features along `own` are regressed out.

        That is mostly noise, whose principal axes would change with the seed. Two steps towards them from a
        fixed start do not.
        """
        start = np.random.default_rng(0)
        axes, rows = start.standard_normal((len(own), n_axes), np.float32), _some_rows(self.scaled, start)
        explained = np.linalg.qr(unit_rows(rows @ own))[0]
        weight = group_means(self._genes.weight, self.clusters)[:, None]
        spread = weight.max() / np.where(weight > 0, weight, np.inf)
        for _ in range(2):
            points = rows @ (spread * axes)
            axes = np.linalg.qr(spread * (rows.T @ (points - explained @ (explained.T @ points))))[0]
        return spread * axes / spread.max()

    def turn_to_centroids(
        self, rotation: np.ndarray, n_rows: int, n_centroids: int, n_runs: int, full_size: int
    ) -> None:
        """Replace the axes by those of the genes' means in clusters of `n_rows` under this `rotation`.

        Averaging removes the noise that hides fine types from a plain PCA, and every cluster of `full_size`
        weighs the same, which favours the rare. But a cluster of noise has a mean too, and an axis towards
        it would make it a clump. So a mean leaves the plain axes only as far as its two halves agree.
        """
        scaled, plain = _some_rows(self.scaled, self._rng, n_rows), self._plain
        directions = unit_rows(scaled @ rotation, overwrite=True)

        def centroids(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            codes = kmeans(directions, n_centroids, rng, spherical=True)
            halves, n_halves = 2 * codes + codes.argsort(kind="stable").argsort() % 2, 2 * codes.max() + 2
            sizes = np.bincount(halves, minlength=n_halves).astype(np.float32).reshape(-1, 2)
            totals, off = sizes.sum(axis=1, keepdims=True), scaled.means(halves, n_halves)
            off -= (along := off @ plain) @ plain.T
            standardised = off * np.sqrt(sizes.reshape(-1, 1))
            by_chance = np.linalg.norm(np.square(standardised).mean(axis=0)) + 1e-20
            agreement = np.einsum("ij,ij->i", standardised[::2], standardised[1::2]) / by_chance
            weights = sizes / np.sqrt(totals * totals.clip(full_size))
            along, off = (weights[:, :1] * part[::2] + weights[:, 1:] * part[1::2] for part in (along, off))
            return along, off, agreement

        found = in_parallel(centroids, self._rng.spawn(n_runs))
        along, off, agreement = map(np.concatenate, zip(*found, strict=True))
        means = along @ plain.T + _chance_of_signal(agreement)[:, None] * off
        self.axes = principal_axes(means, self._n_axes, self._rng, self.axes.directions, n_rounds=2)

    def denoised(self, evening: float, shrinkage: float) -> np.ndarray:
        """The axes, each shrunk by the share of its variance that is noise, and evened out by a power.

        Where little stands above the noise, little is shrunk: the few axes left would fall into islands.
        """
        directions, variances = self.axes.first(self._n_axes)
        noise = self.axes.variances[self._n_axes :].max(initial=0)
        noise *= max(1 - noise / variances.mean(), 0) ** 0.5
        return directions * (1 - shrinkage * noise / variances) * (variances / variances[0]) ** -evening


def uncorrected_components(
    values: Block, fitted: np.ndarray | slice, n_axes: int, floor: float | None, rng: np.random.Generator
) -> np.ndarray:
    """All rows in a plain PCA of the `fitted` ones, with genes weighted as in `gene_weights`."""
    scaled = Deviations.standardised(values[fitted], floor)
    axes = principal_axes(_some_rows(scaled, rng), n_axes, rng).first(n_axes)
    return Deviations.around(values, scaled.mean, scaled.weight) @ axes.directions


def _chance_of_signal(scores: np.ndarray) -> np.ndarray:
    """The posterior of each z-score in a mixture of noise and signal, at the likeliest share of signal."""
    odds = (1 + np.exp(SIGNAL_SCORE * (scores.astype(float).clip(max=20) - SIGNAL_SCORE / 2))) / 2
    share = minimize_scalar(lambda share: -np.log1p(share * (odds - 1)).sum(), bounds=(0, 1)).x
    return (share * odds / (1 + share * (odds - 1))).astype(np.float32)


def _some_rows(scaled: Deviations, rng: np.random.Generator, n_rows: int = AXIS_ROWS) -> Deviations:
    return scaled.take(np.sort(rng.permutation(scaled.shape[0])[:n_rows]))
