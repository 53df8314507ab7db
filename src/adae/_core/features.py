"""The linear map from genes to features: scale the genes, sum them by cluster, rotate."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from adae._core.linear import kmeans, principal_axes, unit_rows
from adae._data.groups import indicator

N_LOADINGS = 64


@dataclass(frozen=True)
class Features:
    """`(x - mean) * weight`, summed over each of the `clusters`, times `rotation`."""

    mean: np.ndarray
    weight: np.ndarray
    clusters: np.ndarray
    rotation: np.ndarray | None

    def projection(self) -> np.ndarray:
        """Genes by features."""
        by_gene = (
            indicator(self.clusters).toarray() if self.rotation is None else self.rotation[self.clusters]
        )
        return by_gene * self.weight[:, None]


def centre_and_fill(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's mean, and the values less that mean, with NaN set to zero."""
    known = ~np.isnan(values)
    mean = np.sum(values, axis=0, dtype=np.float64, where=known) / np.maximum(known.sum(axis=0), 1)
    mean = mean.astype(np.float32)
    return mean, np.subtract(values, mean, out=np.zeros_like(values), where=known)


def variances(deviations: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", deviations, deviations) / len(deviations)


def gene_weights(variance: np.ndarray, floor: float) -> np.ndarray:
    """One over each gene's spread, where `floor` times the mean variance keeps quiet genes quiet."""
    if not variance.any():
        raise ValueError(f"None of the {len(variance)} genes varies between the rows. Choose another input.")
    spread = np.sqrt(variance + floor * variance.mean())
    return np.divide(1, spread, out=np.zeros_like(spread), where=variance > 0).astype(np.float32)


def cluster_genes(scaled: np.ndarray, n_clusters: int | None, rng: np.random.Generator) -> np.ndarray:
    """Each gene's k-means++ cluster by its leading loadings; its own where the genes are few."""
    if n_clusters is None or scaled.shape[1] <= n_clusters:
        return np.arange(scaled.shape[1])
    return kmeans(principal_axes(scaled, N_LOADINGS, rng, n_rounds=1), n_clusters, rng)


def rotated_features(
    mean: np.ndarray,
    deviations: np.ndarray,
    weight: np.ndarray,
    n_clusters: int | None,
    n_features: int,
    rng: np.random.Generator,
) -> Features:
    """Principal components of the gene clusters, with an overall spread of one."""
    scaled = deviations * weight
    clusters = cluster_genes(scaled, n_clusters, rng)
    share = (np.bincount(clusters) ** -0.5).astype(np.float32)
    axes = principal_axes(scaled @ indicator(clusters) * share, n_features, rng, n_rounds=4)
    spread = np.sqrt(np.square(axes).sum(axis=0).mean())
    return Features(mean, weight * share[clusters], clusters, unit_rows(axes.T).T / spread)


def cluster_mean_features(
    values: np.ndarray, is_training: np.ndarray, n_clusters: int | None, rng: np.random.Generator
) -> Features:
    """AD-AE's input: means of standardised genes by cluster, scaled on the training rows."""
    mean, deviations = centre_and_fill(values)
    weight = gene_weights(variances(deviations), floor=0)
    clusters = cluster_genes(deviations * weight, n_clusters, rng)
    offset, training = centre_and_fill(deviations[is_training])
    cluster_weight = gene_weights(variances((training * weight) @ indicator(clusters)), floor=0)
    return Features(mean + offset, weight * cluster_weight[clusters], clusters, None)
