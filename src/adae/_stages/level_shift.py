"""One shift of the features for each level, free of the level's composition."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse
from torch import Tensor

from adae._numerics.effects import Regression, widen
from adae._numerics.placement import place
from adae._stages.base import Slots, Stage, Unseen


@dataclass(frozen=True, eq=False)
class LevelShift(Stage):
    """Unseen levels are placed among the `centroids`; `reach` is how near to one a typical row lies.

    Only they have a `log_gain`, which restores the size of features that came out too small.
    """

    location: np.ndarray
    centroids: np.ndarray
    reach: float
    classes: tuple[str, ...] = ()
    log_gain: np.ndarray | None = None

    reads_levels = True

    def __call__(self, values: Tensor, slots: Slots) -> Tensor:
        values = values - slots.look_up(self.on(values.device, "location"))
        return (
            values
            if self.log_gain is None
            else values / slots.look_up(self.on(values.device, "log_gain")).exp()
        )

    def gains(self, design: sparse.csr_array) -> np.ndarray:
        return super().gains(design) if self.log_gain is None else np.exp(design @ self.log_gain[:, 0])

    def first(self, n_features: int) -> Self:
        return replace(self, location=self.location[:, :n_features], centroids=self.centroids[:, :n_features])

    def extended(self, values: Tensor, unseen: Unseen) -> Self:
        location = widen(self.location, unseen.is_new)
        points = values.numpy() - unseen.design @ location
        placed = place(points, unseen.levels, self.centroids, self.reach, unseen.allowed(self.classes))
        log_gain = widen(
            np.zeros_like(self.location[:, :1]) if self.log_gain is None else self.log_gain, unseen.is_new
        )
        regression = Regression(unseen.new_design, weights=placed.weights)
        location[unseen.is_new] = unseen.share * regression.effects(placed.offsets)
        log_gain[unseen.is_new] = unseen.share * regression.effects(np.log(placed.gains)[:, None])
        return replace(self, location=location, log_gain=log_gain)
