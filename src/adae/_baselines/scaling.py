"""Mean-centring and standardising within batches."""

from __future__ import annotations

import numpy as np

from adae._baselines.arrays import gene_blocks, nonzero
from adae._baselines.batches import Batches
from adae._data.rows import filled, gene_means


def center(values: np.ndarray, batches: Batches) -> np.ndarray:
    """Subtract each batch's gene means; where a batch has none, the overall ones."""
    result = np.empty(values.shape, np.float32)
    for genes, block in gene_blocks(values):
        result[:, genes] = filled(_centered(block, batches.deviations(block)))
    return result


def standardize(values: np.ndarray, batches: Batches) -> np.ndarray:
    """Centre, and divide by each batch's standard deviations; where a batch has none, the pooled ones."""
    result = np.empty(values.shape, np.float32)
    for genes, block in gene_blocks(values):
        deviations = batches.deviations(block)
        variances = batches.means(deviations**2)
        variances = np.where(np.isnan(variances), gene_means(deviations**2), variances)
        spreads = np.sqrt(nonzero(variances))[batches.codes]
        result[:, genes] = filled(_centered(block, deviations) / spreads)
    return result


def _centered(block: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(deviations), block - gene_means(block), deviations)
