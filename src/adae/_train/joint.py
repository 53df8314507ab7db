"""The default objective: an autoencoder that starts as the PCA, against an adversary, with metric losses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import orth
from torch import Tensor

from adae._data.columns import Column
from adae._stages.base import Slots, Stage
from adae._stages.encoder import Encoder
from adae._train import draws
from adae._train.adversary import Adversary
from adae._train.loop import History, Optimizer, Phase, StepResult, train
from adae._train.networks import Noise
from adae._train.task import MINIBATCH, Posterior, Task

ADVERSARY_HIDDEN = 64
PROTECTED_WEIGHT = 10.0


class Contest(NamedTuple):
    """How the encoder and the adversary train.

    The adversary takes `n_rounds` steps to each of the encoder's, and sees codes blurred by `blur`. Without
    that, the encoder only memorises the training rows, and new rows leak more than before.
    """

    learning_rate: float
    categorical: float
    continuous: float
    blur: float
    n_rounds: int


class Pull(NamedTuple):
    """A metric loss on the codes of `rows` (steps by rows), whose inputs get `noise`."""

    weight: float
    rows: np.ndarray
    noise: Noise
    loss: Callable[[Tensor, Tensor], Tensor]


def train_jointly(
    task: Task,
    contest: Contest,
    confounders: Sequence[Column],
    slots: Slots,
    is_knot: np.ndarray,
    *,
    after: Stage | None = None,
    pulls: dict[str, Pull] | None = None,
    protected: np.ndarray | None = None,
    context: np.ndarray | None = None,
    row_weights: np.ndarray | None = None,
) -> tuple[Encoder, History]:
    """The features have unit spread. The losses see the codes as the stage `after` the encoder leaves them.

    The decoder is the features' own axes, so reconstruction asks each code to stay at its features.
    The adversary earns nothing for what the `context` and the `protected` covariates tell it.
    """
    settings, inputs, pulls = task.settings, task.inputs, pulls or {}
    n_rows, n_latent = len(inputs), min(settings.n_latent, inputs.shape[1])
    # The encoder sees continuous confounders only: an unseen batch could have no weights of its own.
    side = np.zeros((len(is_knot), task.n_hidden)) if is_knot.any() and slots.columns.shape[1] else None
    slots = Slots(
        *map(task.on_device, (slots.columns.numpy(), slots.weights.numpy() * is_knot[slots.columns]))
    )
    encoder = task.network(inputs.shape[1], n_latent, 0.05, side=side, is_residual=True)
    posterior = Posterior(task, n_latent) if settings.variational else None

    def finish(codes: Tensor) -> Tensor:
        return codes if after is None else after(codes, slots) * n_latent**0.5

    uniform = draws.epochs(np.arange(n_rows), settings.n_steps, MINIBATCH, task.rng)
    parts = [uniform, *(pull.rows for pull in pulls.values())]
    batches, sizes, targets = (
        task.on_device(np.hstack(parts)),
        [p.shape[1] for p in parts],
        finish(inputs[:, :n_latent]),
    )
    error_weights = task.on_device(_error_weights(task.features[:, :n_latent], protected))
    adversary = rival = None
    if settings.strength and (confounders := [column for column in confounders if column.varies]):
        layers = [n_latent, ADVERSARY_HIDDEN, ADVERSARY_HIDDEN]
        weights = contest.categorical, contest.continuous
        known = [np.ones((n_rows, 1)), *(part for part in (context, protected) if part is not None)]
        adversary = Adversary(task, confounders, layers, weights, np.hstack(known), row_weights)
    blur, latest = task.noise(contest.blur * np.eye(n_latent)), list[Tensor]()

    def loss(step: int) -> StepResult:
        rows, *pulled = batches[step].split(sizes)
        clean, *others = inputs[batches[step]].split(sizes)
        noisy = [
            values + pull.noise.like(values) for values, pull in zip(others, pulls.values(), strict=True)
        ]
        raw = encoder(torch.cat([clean, *noisy]), slots.take(batches[step]), task.dropout)
        (codes, *others), terms = finish(raw).split(sizes), {}
        decoded = codes
        if posterior is not None:
            decoded, terms["divergence"] = posterior(clean, codes)
        terms["reconstruction"] = ((decoded - targets[rows]) @ error_weights).square().mean()
        total = terms["reconstruction"] + terms.get("divergence", 0)
        for (name, pull), own_codes, own_rows in zip(pulls.items(), others, pulled, strict=True):
            terms[name] = pull.loss(own_codes / n_latent**0.5, own_rows)
            total = total + pull.weight * terms[name]
        if adversary is not None:
            latest[:] = codes.detach(), rows
            terms["adversary"] = adversary.advantage(codes + blur.like(codes), rows)
            total = total + terms["adversary"]
        return total, terms

    def detect(_: int) -> StepResult:
        assert adversary is not None
        return adversary.error(latest[0] + blur.like(latest[0]), latest[1]), {}

    if adversary is not None:
        optimizer = Optimizer(adversary.network.parameters(), contest.learning_rate, 0.99)
        rival = Phase("adversary", contest.n_rounds, detect, optimizer)
    parameters = encoder.parameters() + (posterior.network.parameters() if posterior else [])
    optimizer = Optimizer(parameters, contest.learning_rate, 0.99)
    history = train([Phase("joint", settings.n_steps, loss, optimizer, anneal=True, rival=rival)])
    return Encoder(encoder.stored()), history


def _error_weights(targets: np.ndarray, protected: np.ndarray | None) -> np.ndarray:
    """A map of the reconstruction's errors. Protected effects count for more, lest they pass for noise."""
    if protected is None:
        return np.eye(targets.shape[1])
    directions = orth(np.linalg.lstsq(protected - protected.mean(axis=0), targets, rcond=1e-4)[0].T, 1e-3)
    return (
        np.eye(targets.shape[1])
        + PROTECTED_WEIGHT * directions @ directions.T / max(directions.shape[1], 1) ** 0.5
    )
