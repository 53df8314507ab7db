"""scIB's bio-conservation scores. Each runs from 0 to 1 and needs at least two labels."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from adae._data.groups import group_means
from adae._metrics.design import batches_per_label
from adae._metrics.neighbours import Neighbours, median_lisi
from adae._metrics.sampling import largest

N_KMEANS_RUNS, MAX_CLUSTERS = 5, 200
SILHOUETTE_BLOCK_ROWS = 256


def silhouettes(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's silhouette width, moved from -1..1 to 0..1. `labels` have no gaps."""
    sizes, order = np.bincount(labels), np.argsort(labels)
    # scikit-learn's silhouette_samples counts row by row in float64, and takes several times as long.
    by_label, starts = points[order], np.cumsum(sizes) - sizes
    squares, widths = np.einsum("ij,ij->i", points, points), np.zeros(len(points))
    for rows in np.array_split(np.arange(len(points)), -(-len(points) // SILHOUETTE_BLOCK_ROWS)):
        distances = (-2 * points[rows]) @ by_label.T
        distances += squares[order]
        distances += squares[rows, None]
        np.sqrt(np.abs(distances, out=distances), out=distances)
        sums, own = np.add.reduceat(distances, starts, axis=1), (np.arange(len(rows)), labels[rows])
        n_others = sizes[labels[rows]] - 1
        inside = sums[own] / np.maximum(n_others, 1)
        sums[own] = np.inf
        outside = (sums / sizes).min(axis=1)
        larger = np.maximum(inside, outside)
        widths[rows] = (outside - inside) / np.where((n_others > 0) & (larger > 0), larger, np.inf)
    return (widths + 1) / 2


def isolated_labels(widths: np.ndarray, batches: np.ndarray, labels: np.ndarray) -> float:
    """The mean of `silhouettes` in the labels that occur in the fewest batches."""
    n_batches = batches_per_label(batches, labels)
    return float(group_means(widths, labels)[n_batches == n_batches.min()].mean())


def kmeans_agreement(points: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> list[float]:
    """NMI and ARI between the labels and as many k-means clusters. One run is noisy: these are means."""
    rows = largest(np.bincount(labels), MAX_CLUSTERS)[labels]
    points, labels = points[rows], labels[rows]
    n_clusters = min(len(np.unique(labels)), len(np.unique(points, axis=0)))
    scores = []
    for seed in rng.integers(2**31, size=N_KMEANS_RUNS):
        clusters = KMeans(n_clusters, n_init=1, random_state=seed).fit_predict(points)
        scores.append((normalized_mutual_info_score(labels, clusters), adjusted_rand_score(labels, clusters)))
    return np.mean(scores, axis=0).tolist()


def clisi(neighbours: Neighbours, labels: np.ndarray) -> float:
    """How many labels surround a row: 1 for one, 0 for all of them in equal parts."""
    n_labels = len(np.unique(labels))
    return min(1.0, (n_labels - median_lisi(neighbours, labels)) / (n_labels - 1))
