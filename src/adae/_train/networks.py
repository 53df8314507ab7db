"""The one network shape that serves as encoder, decoder and adversary."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from adae._numerics.linear import matmul, table, tensor
from adae._stages.base import Slots

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": functional.relu, "silu": functional.silu}


@dataclass(frozen=True)
class Network:
    """A perceptron, with an optional linear `skip` and a `side` input of confounders to its first layer.

    One that `is_residual` adds its output to the leading inputs. The arrays are NumPy's in a stored model and
    tensors in use. Unlike `torch.nn`'s layers, it draws nothing from the global random generator.
    """

    weights: tuple[Any, ...]
    biases: tuple[Any, ...]
    activation: str
    skip: Any = None
    side: Any = None
    is_residual: bool = False

    @classmethod
    def new(
        cls, sizes: Sequence[int], activation: str, rng: np.random.Generator, last_gain: float = 1.0
    ) -> Network:
        """Glorot-uniform weights, the last layer's times `last_gain`."""
        weights = [rng.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape)) for shape in pairwise(sizes)]
        weights[-1] *= last_gain
        return cls(tuple(weights), tuple(np.zeros(size) for size in sizes[1:]), activation)

    def __call__(self, values: Tensor, slots: Slots | None = None, dropout: Noise | None = None) -> Tensor:
        hidden = matmul(values, self.weights[0]).add_(self.biases[0])
        if self.side is not None and slots is not None:
            hidden = hidden + slots.look_up(self.side)
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            hidden = ACTIVATIONS[self.activation](hidden)
            hidden = matmul(hidden if dropout is None else hidden * dropout.like(hidden), weight).add_(bias)
        if self.is_residual:
            return hidden.add_(values[:, : hidden.shape[1]])
        return hidden if self.skip is None else torch.addmm(hidden, values, self.skip)

    def parameters(self) -> list[Tensor]:
        return [part for part in (*self.weights, *self.biases, self.side) if part is not None]

    def to(self, device: torch.device, *, trainable: bool = False) -> Network:
        return self._converted(lambda part: table(part, device).requires_grad_(trainable))

    def stored(self) -> Network:
        return self._converted(lambda part: part.detach().cpu().numpy().copy())

    def _converted(self, convert: Callable[[Any], Any]) -> Network:
        skip, side = (None if part is None else convert(part) for part in (self.skip, self.side))
        weights, biases = tuple(map(convert, self.weights)), tuple(map(convert, self.biases))
        return replace(self, weights=weights, biases=biases, skip=skip, side=side)


class Noise:
    """Random numbers drawn once and served from random places: drawing is slow, and differs by device."""

    def __init__(self, bank: np.ndarray, rng: np.random.Generator, device: torch.device) -> None:
        self._bank, self._rng = tensor(bank, device), rng

    def like(self, values: Tensor) -> Tensor:
        start = int(self._rng.integers(len(self._bank) - len(values)))
        return self._bank[start : start + len(values), : values.shape[1]]
