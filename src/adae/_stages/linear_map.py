"""Linear maps that are the same for all rows. They shift no batch against another, and need no confounder."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from adae._numerics.effects import Regression
from adae._numerics.linear import matmul, matrix_power
from adae._stages.base import Slots, Stage

# Large differences that survive the local shifts are composition, so damping has a ceiling.
DAMPING, MAX_DAMPING = 80.0, 4.0
#: A second product takes as long as this many more columns in the first.
SECOND_PRODUCT = 64


@dataclass(frozen=True, eq=False)
class LinearMap(Stage):
    """A symmetric `matrix`. A few levels differ in few directions, so it mostly just scales the others."""

    matrix: np.ndarray

    @cached_property
    def scale(self) -> float:
        return float(np.linalg.eigvalsh(self.matrix)[-1])

    @cached_property
    def directions(self) -> np.ndarray:
        """`matrix` is `scale * I - directions @ directions.T`, but for rounding."""
        amounts, directions = np.linalg.eigh(self.matrix.astype(np.float64))
        is_shortened = amounts < 0.999 * self.scale
        return directions[:, is_shortened] * np.sqrt(self.scale - amounts[is_shortened])

    def __call__(self, values: Tensor, slots: Slots) -> Tensor:
        if 2 * self.directions.shape[1] + SECOND_PRODUCT >= len(self.matrix):
            return matmul(values, self.on(values.device, "matrix"))
        directions = self.on(values.device, "directions")
        return (self.scale * values).addmm_(matmul(values, directions), directions.T, alpha=-1)


def damping(embedding: np.ndarray, regression: Regression, strength: float) -> LinearMap:
    """Shortens the directions in which the levels still differ, and leaves the features at unit size."""
    centred = embedding - embedding.mean(axis=0)
    between = regression.design @ regression.effects(centred)
    amounts, directions = np.linalg.eigh((between.T @ between).astype(np.float64))
    explained = amounts.clip(0) / (np.square(centred @ directions.astype(np.float32)).sum(axis=0) + 1e-9)
    factors = 1 + strength * np.minimum(DAMPING * explained, MAX_DAMPING)
    matrix = matrix_power((directions * factors) @ directions.T, -0.5)
    return LinearMap(matrix / np.sqrt(np.square(embedding @ matrix).mean()))


@dataclass(frozen=True, eq=False)
class Erasure(Stage):
    """Projects out the orthonormal `directions`; shorter ones are removed in part."""

    directions: np.ndarray

    def __call__(self, values: Tensor, slots: Slots) -> Tensor:
        directions = self.on(values.device, "directions")
        return values - values @ directions @ directions.T
