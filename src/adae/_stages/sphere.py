"""Rows scaled to nearly unit length, so that depth does not set a cell's distance from its type."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adae._stages.base import Slots, Stage


@dataclass(frozen=True)
class Sphere(Stage):
    """The `softness` keeps short rows, and so very few dimensions, informative."""

    softness: float = 1.0

    def __call__(self, values: Tensor, slots: Slots | None = None) -> Tensor:
        return (
            values * (torch.linalg.vector_norm(values, dim=1, keepdim=True).square() + self.softness).rsqrt()
        )
