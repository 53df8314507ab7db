"""A pull of each row towards the label that it most likely has. No row's own label is ever read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from adae._stages.base import Slots, Stage, Unseen, apply, extend


@dataclass(frozen=True, eq=False)
class LabelGuide(Stage):
    """Runs `stages` on all but the last `n_extra` features, which only the classifier reads.

    Rows that are sure of one label all move along its row of `directions`, so their structure stays.
    """

    stages: tuple[Stage, ...]
    n_extra: int
    slopes: np.ndarray
    offsets: np.ndarray
    directions: np.ndarray

    def __call__(self, values: Tensor, slots: Slots) -> Tensor:
        own, extra = values.split([values.shape[1] - self.n_extra, self.n_extra], dim=1)
        embedding = apply(self.stages, own, slots)
        slopes, offsets, directions = (
            self.on(values.device, name) for name in ("slopes", "offsets", "directions")
        )
        return (
            embedding
            + torch.addmm(offsets, torch.cat([embedding, extra], dim=1), slopes).softmax(dim=1) @ directions
        )

    def extended(self, values: Tensor, unseen: Unseen) -> Self:
        return replace(self, stages=extend(self.stages, values[:, : values.shape[1] - self.n_extra], unseen))
