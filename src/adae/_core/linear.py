"""Principal axes, k-means++ and nearest centres."""

from __future__ import annotations

import numpy as np

from adae._data.groups import group_means

# A stored centre averages at least this many rows, so that none is a training row.
MIN_CLUSTER_ROWS = 3


def principal_axes(
    values: np.ndarray, n_axes: int, rng: np.random.Generator, n_rounds: int = 2
) -> np.ndarray:
    """Columns by axes: the leading axes of centred `values`, each as long as the spread along it.

    There are fewer than `n_axes` where the values have a lower rank.
    """
    n_rows, n_columns = values.shape
    basis, reduced = None, values
    if n_columns > 8 * n_axes or n_columns > n_rows:
        sketch = rng.standard_normal((n_rows, min(n_axes + 16, n_rows)), np.float32)
        for _ in range(n_rounds + 1):
            basis = np.linalg.qr((sketch.T @ values).T)[0]
            sketch = reduced = values @ basis
    variances, axes = np.linalg.eigh((reduced.T @ reduced).astype(np.float64) / n_rows)
    variances, axes = variances[::-1][:n_axes], axes[:, ::-1][:, :n_axes]
    axes = (axes * np.sqrt(variances.clip(0)))[:, variances > 1e-7 * variances[0]]
    return (axes if basis is None else basis @ axes).astype(np.float32)


def unit_rows(values: np.ndarray) -> np.ndarray:
    return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    closeness = points @ centres.T
    closeness -= 0.5 * np.square(centres).sum(axis=1)
    return closeness.argmax(axis=1)


def kmeans(points: np.ndarray, n_clusters: int, rng: np.random.Generator, n_rounds: int = 4) -> np.ndarray:
    """Each point's cluster, counted from 0 with none empty, by Lloyd's rounds from k-means++ seeds."""
    centres = _spread_seeds(points, n_clusters, rng)
    for _ in range(n_rounds):
        codes = np.unique(nearest(points, centres), return_inverse=True)[1]
        centres = group_means(points, codes)
    return codes


def _spread_seeds(points: np.ndarray, n_seeds: int, rng: np.random.Generator) -> np.ndarray:
    """k-means++. scikit-learn's checks its input again for every seed, which is most of its time here."""
    lengths = np.square(points).sum(axis=1)
    distances, seeds = np.full(len(points), np.inf, np.float32), [int(rng.integers(len(points)))]
    for draw in rng.random(min(n_seeds, len(points)) - 1):
        np.minimum(distances, lengths - 2 * (points @ points[seeds[-1]]) + lengths[seeds[-1]], out=distances)
        cumulative = np.maximum(distances, 0).cumsum(dtype=np.float64)
        seeds.append(int(cumulative.searchsorted(draw * cumulative[-1])))
    return points[seeds]


def cluster_centres(points: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The means of the clusters that are large enough to store; failing any, the overall mean."""
    centres = group_means(points, codes)[np.bincount(codes) >= MIN_CLUSTER_ROWS]
    return centres if len(centres) else points.mean(axis=0, keepdims=True)
