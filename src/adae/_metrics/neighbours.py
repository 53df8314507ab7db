"""Exact nearest neighbours, and the weights that LISI and UMAP put on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_distances_chunked
from sklearn.neighbors import NearestNeighbors

N_BISECTIONS = 20
#: Up to this many rows, sorting all distances is quicker than starting scikit-learn's threads.
FEW_ROWS = 250


class Neighbours(NamedTuple):
    """For each row the other rows nearest to it, nearest first."""

    distances: np.ndarray
    indices: np.ndarray

    def first(self, k: int) -> Neighbours:
        return Neighbours(self.distances[:, :k], self.indices[:, :k])

    def graph(self, weights: np.ndarray) -> sparse.csr_array:
        n_rows, k = self.indices.shape
        edges = np.repeat(np.arange(n_rows), k), self.indices.ravel()
        return sparse.csr_array((weights.ravel(), edges), shape=(n_rows, n_rows))


def nearest(points: np.ndarray, k: int) -> Neighbours:
    """`k` neighbours of each row, or all the other rows where there are fewer."""
    k = min(k, len(points) - 1)
    if len(points) > FEW_ROWS:
        return Neighbours(*NearestNeighbors(n_neighbors=k, algorithm="brute").fit(points).kneighbors())
    distances = distances_to_others(points)
    return Neighbours(np.sort(distances), np.argsort(distances)).first(k)


def nearest_outside(points: np.ndarray, groups: np.ndarray, k: int) -> np.ndarray:
    """For each row, the `k` nearest rows of other groups, in no order."""

    def choose(distances: np.ndarray, start: int) -> np.ndarray:
        distances[groups[start : start + len(distances), None] == groups] = np.inf
        return np.argpartition(distances, k - 1)[:, :k].copy()

    return np.vstack(list(pairwise_distances_chunked(points, reduce_func=choose, working_memory=32)))


def distances_to_others(points: np.ndarray) -> np.ndarray:
    return cdist(points, points) + np.diag(np.full(len(points), np.inf))


def median_lisi(neighbours: Neighbours, codes: np.ndarray) -> float:
    """The effective number of levels around the median row: the local inverse Simpson index."""
    n_rows, k = neighbours.indices.shape

    def entropy(weights: np.ndarray, exponents: np.ndarray) -> np.ndarray:
        totals = weights.sum(axis=1)
        return np.log(totals) + np.einsum("ij,ij->i", weights, exponents) / totals

    weights = _decay(neighbours.distances - neighbours.distances[:, :1], entropy, np.log(max(k + 1, 3) // 3))
    weights /= weights.sum(axis=1, keepdims=True)
    places = np.repeat(np.arange(n_rows), k), codes[neighbours.indices].ravel()
    shares = sparse.csr_array((weights.ravel(), places))
    return float(np.median(1 / shares.power(2).sum(axis=1)))


def fuzzy_graph(neighbours: Neighbours) -> sparse.csr_array:
    """UMAP's symmetric connectivities."""
    distances = neighbours.distances
    closest = np.where(distances > 0, distances, np.inf).min(axis=1, keepdims=True)
    total = np.log2(distances.shape[1] + 1)
    graph = neighbours.graph(_decay(np.maximum(distances - closest, 0), lambda w, _: w.sum(axis=1), total))
    return graph + graph.T - graph * graph.T


def _decay(
    gaps: np.ndarray, measure: Callable[[np.ndarray, np.ndarray], np.ndarray], goal: float
) -> np.ndarray:
    """`exp(-rate * gaps)`, at each row's rate where `measure(weights, exponents)` has fallen to `goal`."""
    gaps = (gaps / np.maximum(gaps[:, -1:], np.finfo(np.float32).tiny)).astype(np.float32)
    log_rates = np.full(len(gaps), 4, np.float32)
    for step in 8 / 2.0 ** np.arange(N_BISECTIONS):
        # Beyond this exponent weights are denormal numbers, which are slow and as good as zero.
        exponents = np.minimum(gaps * np.exp(log_rates)[:, None], 30)
        weights = np.exp(-exponents)
        log_rates += np.where(measure(weights, exponents) > goal, step, -step)
    return weights
