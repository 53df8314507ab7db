"""A pull of each row towards the label that it most likely has. No row's own label is ever read."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from adae._stages.base import Slots, Wrapper


@dataclass(frozen=True, eq=False)
class LabelGuide(Wrapper):
    """A classifier of the embedding and the extra features.

    Rows that are sure of one label all move along its row of `directions`, so their structure stays.
    """

    slopes: np.ndarray
    offsets: np.ndarray
    directions: np.ndarray

    def __call__(self, values: Tensor, slots: Slots) -> Tensor:
        embedding, extra = self.inner(values, slots)
        slopes, offsets, directions = (
            self.on(values.device, name) for name in ("slopes", "offsets", "directions")
        )
        return (
            embedding
            + torch.addmm(offsets, torch.cat([embedding, extra], dim=1), slopes).softmax(dim=1) @ directions
        )
