"""Products, principal axes, k-means and nearest centres."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch.nn import functional

from adae._data.groups import group_means, group_sizes, members
from adae._data.rows import BLOCK_ROWS, Block
from adae._runtime import in_parallel

# A stored centroid averages at least this many rows, so that none is a training row.
MIN_CLUSTER_ROWS = 3
EXTRA_AXES = 16
ROWS_PER_CENTRE = 25
CPU = torch.device("cpu")


def tensor(array: np.ndarray, device: torch.device = CPU) -> torch.Tensor:
    """Floats as float32. Read-only arrays are copied, since torch will not share them."""
    dtype = np.float32 if array.dtype.kind == "f" else array.dtype
    return torch.from_numpy(np.require(array, dtype, ["C", "W"])).to(device)


def table(array: np.ndarray, device: torch.device = CPU) -> torch.Tensor:
    """A copy in torch's memory, which is aligned to the cache: gathering its rows takes a third less time."""
    return tensor(array, device).clone()


def matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """NumPy's product where it can serve: torch's takes up to three times as long on AMD processors."""
    if left.device != CPU or left.requires_grad or right.requires_grad:
        return left @ right
    return torch.from_numpy(left.numpy() @ right.numpy())


def sparse_product(block: sparse.csr_array, matrix: torch.Tensor, rows: slice = slice(None)) -> torch.Tensor:
    """Some rows of `block @ matrix`. This kernel is several times as fast as scipy's, and frees the GIL."""
    starts = block.indptr[rows.start : None if rows.stop is None else rows.stop + 1]
    stored = slice(starts[0], starts[-1])
    parts = block.indices[stored], (starts[:-1] - starts[0]).astype(block.indices.dtype), block.data[stored]
    indices, offsets, weights = (tensor(part, matrix.device) for part in parts)
    return functional.embedding_bag(indices, matrix, offsets, mode="sum", per_sample_weights=weights)


def product(
    block: Block, matrix: np.ndarray, height: int = BLOCK_ROWS, add_to: np.ndarray | None = None
) -> np.ndarray:
    result = np.empty((block.shape[0], matrix.shape[1]), np.float32) if add_to is None else add_to
    is_sparse = sparse.issparse(block)
    right = table(matrix) if is_sparse else tensor(matrix)

    def fill(start: int) -> None:
        rows = slice(start, start + height)
        part = sparse_product(block, right, rows).numpy() if is_sparse else block[rows] @ right.numpy()
        result[rows] = part if add_to is None else np.add(part, add_to[rows], out=part)

    list(in_parallel(fill, range(0, len(result), height)))
    return result


class Axes(NamedTuple):
    """Orthonormal `directions` (columns by axes), and the variance along each, largest first."""

    directions: np.ndarray
    variances: np.ndarray

    def first(self, n_axes: int) -> Axes:
        return Axes(self.directions[:, :n_axes], self.variances[:n_axes])


def principal_axes(
    values: Any, n_axes: int, rng: np.random.Generator, start: np.ndarray | None = None, n_rounds: int = 4
) -> Axes:
    """The leading axes of centred `values`, an array or a linear operator, and a few less exact ones.

    Subspace iteration. scikit-learn's takes neither an operator, which keeps sparse rows sparse when each
    level is centred, nor a `start`. scipy's `svds` took 12 times as long for 128 axes of 13,000 cells.
    """
    basis = rng.standard_normal((values.shape[1], min(n_axes + EXTRA_AXES, *values.shape)), np.float32)
    if start is not None:
        basis[:, : start.shape[1]] = start[:, : basis.shape[1]]
    for _ in range(n_rounds):
        basis = values.T @ (values @ basis)
        if not basis.any():
            raise ValueError("None of the genes varies within the batches. Choose another input.")
        lengths, turn = _eigen(basis.astype(np.float64), 1e-13)
        basis = basis @ (turn / np.sqrt(lengths)).astype(np.float32)
    variances, turn = _eigen(values @ basis, 1e-6)
    return Axes(basis @ turn.astype(np.float32), (variances / values.shape[0]).astype(np.float32))


def _eigen(values: np.ndarray, smallest: float) -> tuple[np.ndarray, np.ndarray]:
    amounts, directions = np.linalg.eigh((values.T @ values).astype(np.float64))
    kept = np.flatnonzero(amounts > smallest * amounts[-1])[::-1]
    # The sign of an eigenvector is arbitrary, and rounding could flip it.
    signs = np.sign(directions[abs(directions).argmax(axis=0), np.arange(len(amounts))])
    return amounts[kept], (directions * signs)[:, kept]


def matrix_power(symmetric: np.ndarray, power: float) -> np.ndarray:
    amounts, directions = np.linalg.eigh(symmetric.astype(np.float64))
    return ((directions * amounts.clip(1e-12) ** power) @ directions.T).astype(np.float32)


def within_cluster_whitening(points: np.ndarray, codes: np.ndarray, strength: float) -> np.ndarray:
    """A map that shortens the directions in which the rows of a cluster differ most."""
    deviations = points - group_means(points, codes)[codes]
    covariance = deviations.T @ deviations / (len(points) * deviations.var() + 1e-12)
    return matrix_power(np.eye(len(covariance)) + strength * covariance, -0.5)


def squared_lengths(values: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", values, values)


def unit_rows(values: np.ndarray, *, overwrite: bool = False) -> np.ndarray:
    lengths = np.sqrt(np.maximum(squared_lengths(values), 1e-24))
    return np.divide(values, lengths[:, None], out=values if overwrite else None)


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    half = 0.5 * squared_lengths(centres)
    are_unit = np.allclose(half, 0.5)

    def search(start: int) -> np.ndarray:
        closeness = points[start : start + 512] @ centres.T
        return (closeness if are_unit else np.subtract(closeness, half, out=closeness)).argmax(axis=1)

    return np.concatenate(list(in_parallel(search, range(0, len(points), 512))))


def kmeans(
    points: np.ndarray, n_clusters: int, rng: np.random.Generator, *, spherical: bool = False
) -> np.ndarray:
    """Each point's cluster, from 0 with none empty, after four of Lloyd's rounds on a sample.

    The seeds are those of k-means++. The `spherical` kind, for unit rows and many clusters, has random seeds
    and unit centres. scikit-learn's `KMeans` lacks it, and took 7 times as long to cluster 2,000 genes.
    """
    sample = points[rng.permutation(len(points))[: ROWS_PER_CENTRE * max(n_clusters, 200)]]
    centres = sample[:n_clusters] if spherical else _spread_seeds(sample, n_clusters, rng)
    for _ in range(3):
        centres = group_means(sample, np.unique(nearest(sample, centres), return_inverse=True)[1])
        centres = unit_rows(centres) if spherical else centres
    codes = nearest(points, centres)
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]


def _spread_seeds(points: np.ndarray, n_seeds: int, rng: np.random.Generator) -> np.ndarray:
    lengths, distances, seeds = squared_lengths(points), np.full(len(points), np.inf, np.float32), [0]
    for draw in rng.random(min(n_seeds, len(points)) - 1):
        np.minimum(distances, lengths - 2 * (points @ points[seeds[-1]]) + lengths[seeds[-1]], out=distances)
        cumulative = np.maximum(distances, 0).cumsum(dtype=np.float64)
        seeds.append(int(cumulative.searchsorted(draw * cumulative[-1])))
    return points[seeds]


def cluster_within(
    points: np.ndarray, classes: np.ndarray, rows_per_cluster: float, rng: np.random.Generator
) -> np.ndarray:
    """Each point's cluster among those of its class; -1 without a class, or in a class too small to store."""
    codes = np.full(len(points), -1)
    for rows in members(classes):
        if classes[rows[0]] >= 0:
            found = kmeans(points[rows], max(int(len(rows) / rows_per_cluster), 1), rng)
            centres = group_means(points[rows], found)[np.bincount(found) >= MIN_CLUSTER_ROWS]
            if len(centres) <= found.max() and len(rows) >= MIN_CLUSTER_ROWS:
                # The rows of a cluster that is too small join the nearest large one.
                is_small = group_sizes(found) < MIN_CLUSTER_ROWS
                large = np.cumsum(np.bincount(found) >= MIN_CLUSTER_ROWS) - 1
                found = (
                    np.where(is_small, nearest(points[rows], centres), large[found])
                    if len(centres)
                    else found * 0
                )
            codes[rows] = codes.max() + 1 + found if len(rows) >= MIN_CLUSTER_ROWS else -1
    return codes
