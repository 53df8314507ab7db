"""scIB's batch-correction scores. Each runs from 0 to 1, and is NaN where the design leaves it undefined."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigsh
from scipy.stats import chi2
from sklearn.preprocessing import normalize

from adae._data.groups import group_means, group_sizes, members, renumber
from adae._metrics.neighbours import Neighbours, fuzzy_graph, median_lisi, nearest

KBET_MIN_ROWS = 10
KBET_NEIGHBOURS = (10, 70)
KBET_ALPHA = 0.05
N_DIFFUSION_COMPONENTS = 100
DENSE_EIGEN_ROWS = 700


def ilisi(neighbours: Neighbours, batches: np.ndarray) -> float:
    """How many batches surround a row: 0 for one, 1 for all of them in equal parts."""
    n_batches = len(np.unique(batches))
    if n_batches < 2:
        return np.nan
    return max(0.0, (median_lisi(neighbours, batches) - 1) / (n_batches - 1))


def pcr_comparison(before: np.ndarray, after: np.ndarray, batches: np.ndarray) -> float:
    """How much of the share of variance that lay between batch means is gone."""
    share = _share_between(before, batches)
    return max(0.0, 1 - _share_between(after, batches) / share) if share > 0 else np.nan


def bras(points: np.ndarray, batches: np.ndarray, labels: np.ndarray) -> float:
    """Batch-removal-adapted silhouette: is a row as close, by cosine, to other batches as to its own?"""
    scores = []
    for rows in members(labels):
        codes = renumber(batches[rows])
        if codes.max() in (0, len(rows) - 1):
            continue
        # A sum of cosines is one product with a sum of unit vectors, so no distances are needed.
        units, sizes = normalize(points[rows].astype(np.float64)), group_sizes(codes)
        to_own = sizes * (1 - (units * group_means(units, codes)[codes]).sum(axis=1))
        to_all = len(rows) - units @ units.sum(axis=0)
        inside, outside = to_own / np.maximum(sizes - 1, 1), (to_all - to_own) / (len(rows) - sizes)
        larger = np.maximum(inside, outside)
        is_defined = (sizes > 1) & (larger > 1e-12)
        scores.append(1 - np.abs((outside - inside)[is_defined] / larger[is_defined]).sum() / len(rows))
    return float(np.mean(scores)) if scores else np.nan


def graph_connectivity(neighbours: Neighbours, labels: np.ndarray) -> float:
    """The share of a label's rows in its largest strongly connected part, averaged over labels."""
    graph = neighbours.graph(np.ones(neighbours.indices.shape))
    return float(np.mean([_part_sizes(graph[rows][:, rows]).max() / len(rows) for rows in members(labels)]))


def kbet(neighbours: Neighbours, batches: np.ndarray, labels: np.ndarray) -> float:
    """The share of neighbourhoods whose batches pass for a random draw, averaged over labels."""
    graph, scores = fuzzy_graph(neighbours), []
    n_components = N_DIFFUSION_COMPONENTS
    for rows in members(labels):
        n_batches = len(np.unique(batches[rows]))
        if len(rows) < KBET_MIN_ROWS or n_batches == 1:
            continue
        k = int(np.clip(len(rows) // (4 * n_batches), *KBET_NEIGHBOURS))
        usable = rows[_part_sizes(graph[rows][:, rows]) >= min(3 * k, len(rows))]
        if len(usable) < 0.75 * len(rows):
            scores.append(0.0)
            continue
        # As in scib-metrics, whose figures this must match, a small label also caps the labels after it.
        n_components = min(n_components, len(usable) - 1)
        around = nearest(_diffusion_map(graph[usable][:, usable], n_components), k).indices
        scores.append(_acceptance_rate(around, renumber(batches[usable])))
    return float(np.mean(scores)) if scores else np.nan


def _share_between(points: np.ndarray, batches: np.ndarray) -> float:
    centred = points - points.mean(axis=0, dtype=np.float64)
    return float((group_means(centred, batches)[batches] ** 2).sum() / ((centred**2).sum() or 1))


def _part_sizes(graph: sparse.csr_array) -> np.ndarray:
    return group_sizes(connected_components(graph, connection="strong")[1])


def _diffusion_map(graph: sparse.csr_array, n_components: int) -> np.ndarray:
    """Coordinates whose distances are diffusion distances, summed over walks of every length."""
    graph = graph.astype(np.float64)
    for power in (1, 0.5):  # the first evens out the density, the second makes a symmetric walk
        scale = sparse.diags_array(graph.sum(axis=0) ** -power)
        graph = scale @ graph @ scale
    if graph.shape[0] <= DENSE_EIGEN_ROWS:
        values, vectors = np.linalg.eigh(graph.toarray())
    else:
        start = np.cos(np.arange(graph.shape[0], dtype=np.float32))
        values, vectors = eigsh(graph.astype(np.float32), n_components, v0=start, tol=1e-2)
    largest = np.argsort(-np.abs(values))[:n_components]
    values, vectors = values[largest], vectors[:, largest]
    return vectors * values / np.where(values > 1 - 1e-5, 1, 1 - values)


def _acceptance_rate(around: np.ndarray, batches: np.ndarray) -> float:
    """The share of rows that, with their neighbours, pass Pearson's test against the overall batch shares."""
    if not batches.any():
        return 0.0
    n_rows, size = len(around), around.shape[1] + 1
    places = np.repeat(np.arange(n_rows), size), np.column_stack([batches, batches[around]]).ravel()
    observed = sparse.csr_array((np.ones(n_rows * size), places))
    expected = np.bincount(batches) * size / n_rows
    statistics = observed.power(2) @ (1 / expected) - size
    return float(np.mean(statistics <= chi2.isf(KBET_ALPHA, batches.max())))
