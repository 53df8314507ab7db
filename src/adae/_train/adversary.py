"""The network that tries to tell the confounders from the embedding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from adae._data.columns import Column
from adae._data.groups import indicator, renumber
from adae._train.networks import Network
from adae._train.task import Task


class Head(NamedTuple):
    """One confounder. `prior` is the best guess from the context alone, which is not the encoder's fault."""

    target: Tensor
    prior: Tensor
    row_weights: Tensor
    weight: float


class Adversary:
    """`weights` are those of a categorical and of a continuous confounder in the encoder's loss."""

    def __init__(
        self,
        task: Task,
        confounders: Sequence[Column],
        sizes: Sequence[int],
        weights: tuple[float, float],
        context: np.ndarray | None = None,
        row_weights: np.ndarray | None = None,
    ) -> None:
        context = np.ones((len(task.features), 1), np.float32) if context is None else context
        self._heads = [
            _head(
                task,
                column,
                context,
                row_weights,
                task.settings.strength * weights[not column.is_categorical],
            )
            for column in confounders
        ]
        self._widths = [head.prior.shape[1] for head in self._heads]
        network = Network.new([*sizes, sum(self._widths)], task.activation, task.rng)
        self.network = network.to(task.device, trainable=True)

    def error(self, codes: Tensor, rows: Tensor, *, weighted: bool = False) -> Tensor:
        """Cross-entropy or squared error: what the adversary minimises."""
        return self._loss(codes, rows, to_prior=False, weighted=weighted)

    def advantage(self, codes: Tensor, rows: Tensor) -> Tensor:
        """How far its guess is from the prior. This has a gradient even when it is always right."""
        return self._loss(codes, rows, to_prior=True, weighted=True)

    def _loss(self, codes: Tensor, rows: Tensor, *, to_prior: bool, weighted: bool) -> Tensor:
        total = codes.new_zeros(())
        for head, output in zip(self._heads, self.network(codes).split(self._widths, dim=1), strict=True):
            prior, row_weights = head.prior[rows], head.row_weights[rows]
            if head.target.is_floating_point():
                errors = (output + (0 if to_prior else prior - head.target[rows]))[:, 0].square()
            else:
                target = prior.softmax(dim=1) if to_prior else head.target[rows]
                errors = functional.cross_entropy(output + prior, target, reduction="none")
            total = total + (head.weight if weighted else 1) * (errors @ row_weights) / len(rows)
        return total


def _head(
    task: Task, column: Column, context: np.ndarray, row_weights: np.ndarray | None, weight: float
) -> Head:
    known = column.known
    if column.is_categorical:
        target = renumber(column.values, keep_missing=True).clip(0)
        outcome = indicator(target)
    else:
        seen = column.values[known]
        outcome = target = np.nan_to_num((column.values - seen.mean()) / seen.std())[:, None]
    context = context.astype(np.float64)
    prior = context @ (
        np.linalg.pinv(context[known].T @ context[known], 1e-8) @ (context[known].T @ outcome[known])
    )
    if column.is_categorical:
        prior = np.log(prior.clip(1 / len(known)))
    row_weights = known * (1.0 if row_weights is None else row_weights)
    return Head(task.on_device(target), task.on_device(prior), task.on_device(row_weights), weight)
