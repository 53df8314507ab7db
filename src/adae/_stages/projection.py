"""From genes to features: weigh the genes, sum them by cluster, rotate."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from adae._data.groups import indicator
from adae._data.rows import BLOCK_VALUES, Block, dense, filled, stored_values, with_values
from adae._numerics.linear import matmul, sparse_product, tensor
from adae._stages.base import Slots, Stage


@dataclass(frozen=True, kw_only=True, eq=False)
class Projection(Stage):
    """`(x - mean) * weight`, summed over each of the `clusters`, times `rotation`.

    NaN counts as the mean, and is then predicted from the row's features in each of `imputation_rounds`.
    """

    mean: np.ndarray
    weight: np.ndarray
    clusters: np.ndarray
    rotation: np.ndarray | None = None
    imputation_rounds: int = 0

    @cached_property
    def matrix(self) -> np.ndarray:
        """Genes by features."""
        by_gene = (
            indicator(self.clusters).toarray() if self.rotation is None else self.rotation[self.clusters]
        )
        return by_gene * self.weight[:, None]

    @cached_property
    def offset(self) -> np.ndarray:
        return self.mean @ self.matrix

    @cached_property
    def loadings(self) -> np.ndarray:
        """Features by genes: the centred genes that the features predict by least squares."""
        per_weight = 1 / np.where(self.weight > 0, self.weight, np.inf)
        return np.linalg.pinv(self.matrix * per_weight[:, None], 1e-4) * per_weight

    def __call__(self, values: Block, slots: Slots) -> Tensor:
        device, whole = slots.columns.device, values if self.reads_levels else filled(values, self.mean)
        # Full rows may lie far from zero, where subtracting the mean last would lose precision.
        if self.reads_levels or not sparse.issparse(values) or values.nnz > 0.9 * np.prod(values.shape):
            features = matmul(self.deviations(whole, slots), self.on(device, "matrix"))
        else:
            features = sparse_product(whole, self.on(device, "matrix")).sub_(self.on(device, "offset"))
        return features if whole is values else self.with_imputed(features, values)

    def with_imputed(self, features: Tensor, values: Block, *, are_gradients: bool = False) -> Tensor:
        """Adds what the NaN in `values` are predicted to hold; for gradients, the transposed map.

        Without it, each axis shrinks by the share of its genes that a panel lacks, and no two alike.
        """
        is_missing = with_values(values, np.isnan(stored_values(values)))
        if not self.imputation_rounds or not len(genes := np.flatnonzero(is_missing.sum(axis=0))):
            return features
        there, back = self.loadings[:, genes], self.matrix[genes]
        maps = [
            tensor(part, features.device) for part in ((back.T, there.T) if are_gradients else (there, back))
        ]
        parts, height = [], BLOCK_VALUES // len(genes) + 1
        for start in range(0, len(features), height):
            mask = tensor(dense(is_missing[start : start + height][:, genes]), features.device)
            measured = imputed = features[start : start + height]
            for _ in range(self.imputation_rounds):
                imputed = measured + matmul(matmul(imputed, maps[0]).mul_(mask), maps[1])
            parts.append(imputed)
        return torch.cat(parts)

    def deviations(self, values: Block, slots: Slots) -> Tensor:
        """The centred genes, in which the features are linear."""
        return tensor(dense(values) - self.mean, slots.columns.device).nan_to_num_()

    def unknown_effect(self, levels: slice, weight: np.ndarray) -> np.ndarray:
        """The expected squared effect of one more such level: in genes of this `weight`, and in features."""
        return np.zeros(2)
