"""From genes to features: weigh the genes, sum them by cluster, rotate."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from torch import Tensor

from adae._data.groups import indicator
from adae._data.rows import Block, dense, filled
from adae._numerics.linear import matmul, sparse_product, tensor
from adae._stages.base import Slots, Stage


@dataclass(frozen=True, kw_only=True, eq=False)
class Projection(Stage):
    """`(x - mean) * weight`, summed over each of the `clusters`, times `rotation`. NaN counts as the mean."""

    mean: np.ndarray
    weight: np.ndarray
    clusters: np.ndarray
    rotation: np.ndarray | None = None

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

    def __call__(self, values: Block, slots: Slots) -> Tensor:
        device = slots.columns.device
        # Full rows may lie far from zero, where subtracting the mean last would lose precision.
        if self.reads_levels or not sparse.issparse(values) or values.nnz > 0.9 * np.prod(values.shape):
            return matmul(self.deviations(values, slots), self.on(device, "matrix"))
        features = sparse_product(values, self.on(device, "matrix"))
        if features[:, 0].isnan().any():
            features = sparse_product(filled(values, self.mean), self.on(device, "matrix"))
        return features.sub_(self.on(device, "offset"))

    def deviations(self, values: Block, slots: Slots) -> Tensor:
        """The centred genes, in which the features are linear."""
        return tensor(dense(values) - self.mean, slots.columns.device).nan_to_num_()
