"""What the levels still add within each soft cluster of the embedding, as in Harmony."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse
from torch import Tensor

from adae._data.groups import group_means
from adae._numerics.effects import Covariates, Regression, widen
from adae._numerics.linear import matmul, tensor
from adae._numerics.placement import purity
from adae._runtime import in_parallel
from adae._stages.base import Slots, Stage, Unseen

PRIOR_ROWS = 3.0
# An unseen level took no part in forming the clusters, so its large shifts are trusted less.
UNSEEN_TOLERANCE = 0.5


def membership(embedding: Tensor, centres: Tensor, softness: float) -> Tensor:
    closeness = matmul(embedding, centres.T / softness).sub_(centres.square().sum(dim=1) / (2 * softness))
    return closeness.softmax(dim=1)


@dataclass(frozen=True, eq=False)
class SoftClusters(Stage):
    """Clusters around `centres`, their `means`, and `shifts` by design column, cluster and dimension."""

    centres: np.ndarray
    means: np.ndarray
    shifts: np.ndarray
    softness: float

    reads_levels = True

    @classmethod
    def fit(
        cls,
        embedding: np.ndarray,
        design: sparse.csr_array,
        centres: np.ndarray,
        *,
        softness: float,
        tolerance: float,
        share: float,
        protected: Covariates | None = None,
        means: np.ndarray | None = None,
        detail: np.ndarray | None = None,
    ) -> Self:
        """Shifts that bring each level to the clusters' means: the given ones, or else those of `embedding`.

        A shift of `tolerance` times a level's usual one is halved: it more likely joins two populations.
        With `detail`, each row is compared with its own finer cluster, whose share may differ by level.
        """
        members = membership(tensor(embedding), tensor(centres), softness).numpy()
        if means is None:
            means = (members.T @ embedding + 1e-6 * centres) / (members.sum(axis=0)[:, None] + 1e-6)

        values = embedding if detail is None else embedding - group_means(embedding, detail)[detail]

        def shift(cluster: int) -> np.ndarray:
            rows = np.flatnonzero(members[:, cluster] > 0.01)
            if not len(rows):
                return np.zeros((design.shape[1], centres.shape[1]), np.float32)
            local = None if protected is None else protected.take(rows)
            regression = Regression(design[rows], local, members[rows, cluster], PRIOR_ROWS)
            return regression.effects(values[rows], means[cluster] if detail is None else None)

        shifts = np.stack(list(in_parallel(shift, range(len(centres)))), axis=1)
        if len(centres) > 1:
            length, mass = np.linalg.norm(shifts, axis=2), design.T @ members
            usual = (length * mass).sum(axis=1, keepdims=True) / (mass.sum(axis=1, keepdims=True) + 1e-6)
            shifts /= 1 + (length / (tolerance * usual + 1e-6))[:, :, None] ** 4
        return cls(centres, means, share * shifts, softness)

    def __call__(self, values: Tensor, slots: Slots) -> Tensor:
        centres, shifts = (self.on(values.device, name) for name in ("centres", "shifts"))
        members = membership(values, centres, self.softness)
        if slots.columns.shape[1] == 1 and bool((slots.columns == slots.columns[:1]).all()):
            # An atlas is stored batch by batch, and for one level the shifts are a plain product.
            return values - matmul(members * slots.weights, shifts[slots.columns[0, 0]])
        places = slots.columns[:, :, None] * len(centres) + tensor(np.arange(len(centres)), values.device)
        shares = slots.weights[:, :, None] * members[:, None, :]
        return values - Slots(places.flatten(1), shares.flatten(1)).look_up(shifts.flatten(end_dim=1))

    def extended(self, values: Tensor, unseen: Unseen) -> Self:
        wide = replace(self, shifts=widen(self.shifts, unseen.is_new))
        points, design = wide(values, unseen.slots).numpy(), unseen.new_design
        found = self.fit(
            points,
            design,
            self.centres,
            softness=self.softness,
            tolerance=UNSEEN_TOLERANCE,
            share=unseen.share,
            means=self.means,
        )
        # The cells of a sorted level are no fair sample of the clusters that they share with relatives.
        pure = (
            design.T @ purity(points, unseen.levels, self.means)[unseen.levels] / design.sum(axis=0).clip(1)
        )
        shifts = wide.shifts.copy()
        shifts[unseen.is_new] = found.shifts * (1 - pure[:, None, None]) ** 2
        return replace(self, shifts=shifts)
