"""The network that tries to tell the confounders from the embedding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from adae._core.networks import Network, tensor
from adae._core.settings import Settings
from adae._data.columns import Column
from adae._data.groups import indicator


class Head(NamedTuple):
    """One confounder. `prior`, the guess from protected columns alone, is not the encoder's fault."""

    target: Tensor
    known: Tensor
    prior: Tensor
    weight: float


class Adversary:
    def __init__(
        self,
        confounders: Sequence[Column],
        kept: np.ndarray | None,
        settings: Settings,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        self.heads = [_head(column, kept, settings, device) for column in confounders if column.known.any()]
        self._widths = [head.prior.shape[1] for head in self.heads]
        sizes = [settings.n_latent, *[settings.n_adversary_hidden] * 2, sum(self._widths)]
        self.network = Network.new(sizes, settings.activation, rng).to(device, trainable=True)
        self.weight = max((head.weight for head in self.heads), default=0.0)

    def loss(self, embedding: Tensor, rows: Tensor) -> Tensor:
        """Cross-entropy or squared error over the rows with a value, in proportion to the weights."""
        total = embedding.new_zeros(())
        for head, output in zip(self.heads, self.network(embedding).split(self._widths, dim=1), strict=True):
            guess, target, known = output + head.prior[rows], head.target[rows], head.known[rows]
            if target.is_floating_point():
                errors = (guess[:, 0] - target).square()
            else:
                errors = functional.cross_entropy(guess, target, reduction="none")
            total = total + head.weight / self.weight * (errors @ known) / known.sum().clamp(min=1)
        return total


def _head(column: Column, kept: np.ndarray | None, settings: Settings, device: torch.device) -> Head:
    known = column.known
    if column.is_categorical:
        target = np.unique(np.where(known, column.values, column.values.max()), return_inverse=True)[1]
        outcome, weight = indicator(target), settings.categorical_adversary
    else:
        seen = column.values[known]
        target = np.nan_to_num((column.values - seen.mean()) / (seen.std() or 1))
        outcome, weight = target[:, None], settings.continuous_adversary
    basis = np.ones((len(known), 1), np.float32) if kept is None else kept
    prior = basis @ (np.linalg.pinv(basis[known], rcond=1e-4) @ outcome[known])
    if column.is_categorical:
        prior = np.log(prior.clip(1 / len(known)))
    targets, is_known, priors = (tensor(array, device) for array in (target, known.astype(np.float32), prior))
    return Head(targets, is_known, priors, weight * settings.strength)
