"""The training rows, and the parts that every objective builds on them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adae._numerics.linear import tensor
from adae._options import Settings
from adae._train.networks import Network, Noise

NOISE_ROWS = 4096
MINIBATCH = 256


@dataclass(frozen=True)
class Task:
    features: np.ndarray
    settings: Settings
    n_hidden: int
    activation: str
    rng: np.random.Generator
    device: torch.device

    def on_device(self, array: np.ndarray) -> Tensor:
        return tensor(array, self.device)

    @cached_property
    def inputs(self) -> Tensor:
        return self.on_device(self.features)

    @cached_property
    def dropout(self) -> Noise | None:
        if not (rate := self.settings.dropout):
            return None
        return Noise(
            (self.rng.random((NOISE_ROWS, self.n_hidden)) >= rate) / (1 - rate), self.rng, self.device
        )

    def noise(self, shape: np.ndarray) -> Noise:
        """Normal noise, times the matrix `shape`."""
        return Noise(
            self.rng.standard_normal((NOISE_ROWS, len(shape)), np.float32) @ shape, self.rng, self.device
        )

    def network(self, n_in: int, n_out: int, last_gain: float = 1.0, **extras: Any) -> Network:
        network = Network.new([n_in, self.n_hidden, n_out], self.activation, self.rng, last_gain)
        return replace(network, **extras).to(self.device, trainable=True)


class Posterior:
    """What makes an autoencoder variational: a spread around each code, and its divergence from the prior."""

    def __init__(self, task: Task, n_latent: int) -> None:
        self.network = task.network(task.features.shape[1], n_latent, last_gain=0.1)
        self._noise = task.noise(np.eye(n_latent))

    def __call__(self, inputs: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """A draw of the codes, and the KL divergence on the scale of a mean squared error."""
        log_variance = self.network(inputs) - 2
        divergence = (codes.square() + log_variance.exp() - log_variance - 1).sum(dim=1).mean()
        # A tenth of the evidence bound's weight, at which all but the largest components would collapse.
        return codes + self._noise.like(codes) * (log_variance / 2).exp(), 0.1 * divergence / inputs.shape[1]
