"""Some of the variation that denoising removes, put back beside the embedding."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from adae._numerics.linear import matmul, matrix_power
from adae._stages.base import Slots, Stage, Unseen, Wrapper, apply, extend
from adae._stages.sphere import Sphere

#: Relative to the mean. It keeps rounding errors from being whitened into axes.
MIN_VARIANCE = 1e-4


@dataclass(frozen=True, eq=False)
class ResidualAxes(Wrapper):
    """Appends what the embedding leaves unexplained of the extra features, on a sphere of this `radius`.

    Denoised, a population has so few dimensions that Leiden cuts it along its faintest gradient.
    `residuals` maps the embedding and the extra features to the embedding and those residuals, from which
    `correction` takes what the levels add in each population. The result has unit spread.
    """

    residuals: np.ndarray
    radius: float
    correction: tuple[Stage, ...] = ()

    def __call__(self, values: Tensor, slots: Slots) -> Tensor:
        joined = self._joined(values, slots)
        residuals = apply(self.correction, joined, slots)[:, -self.n_extra :]
        parts = joined[:, : -self.n_extra], self.radius * Sphere()(residuals)
        return torch.cat(parts, dim=1) * (joined.shape[1] / (1 + self.radius**2)) ** 0.5

    def extended(self, values: Tensor, unseen: Unseen) -> Self:
        wide = super().extended(values, unseen)
        return replace(wide, correction=extend(self.correction, wide._joined(values, unseen.slots), unseen))

    def _joined(self, values: Tensor, slots: Slots) -> Tensor:
        return matmul(torch.cat(self.inner(values, slots), dim=1), self.on(values.device, "residuals"))


def residual_map(embedding: np.ndarray, extra: np.ndarray) -> np.ndarray:
    """The residuals are whitened: on the sphere, one dominant direction would become two islands."""
    n_extra, slopes = extra.shape[1], np.linalg.lstsq(embedding, extra, rcond=1e-4)[0]
    residuals, matrix = extra - embedding @ slopes, np.eye(len(slopes) + n_extra, dtype=np.float32)
    spread = residuals.std() + 1e-12
    covariance = residuals.T @ residuals / (len(residuals) * spread**2)
    matrix[:-n_extra, -n_extra:] = -slopes
    matrix[:, -n_extra:] @= matrix_power(covariance + MIN_VARIANCE * np.eye(n_extra), -0.5) / spread
    return matrix
