"""The default objective: an autoencoder that starts as the PCA, against an adversary, with metric losses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import orth
from torch import Tensor

from adae._data.columns import Column
from adae._data.groups import group_means, indicator
from adae._stages.base import Slots
from adae._stages.encoder import Encoder
from adae._stages.sphere import Sphere
from adae._train import draws
from adae._train.adversary import Adversary
from adae._train.loop import History, Optimizer, Phase, StepResult, train
from adae._train.networks import Noise
from adae._train.task import MINIBATCH, Posterior, Task

ADVERSARY_HIDDEN = 64
PROTECTED_WEIGHT = 10.0
MIN_SPREAD = 0.01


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


class Knots(NamedTuple):
    """The rows' `slots`, weighted only at the knots of continuous confounders, in a design of this `width`.

    They are all that the encoder sees of the confounders: an unseen batch could have no weights of its own.
    """

    slots: Slots
    width: int


def train_jointly(
    task: Task,
    contest: Contest,
    confounders: Sequence[Column] = (),
    knots: Knots | None = None,
    *,
    phase: str = "joint",
    after: Sphere | None = None,
    pulls: dict[str, Pull] | None = None,
    protected: np.ndarray | None = None,
    clusters: np.ndarray | None = None,
    row_weights: np.ndarray | None = None,
) -> tuple[Encoder, History]:
    """The features have unit spread. The losses see the codes as the stage `after` the encoder leaves them.

    The decoder is the features' own axes, so reconstruction asks each code to stay at its features.
    The adversary earns nothing for what the rows' `clusters` and `protected` covariates tell it. It sees
    a row's cluster and its offset from there, in units of the spread within clusters.
    """
    settings, inputs, pulls = task.settings, task.inputs, pulls or {}
    n_rows, n_latent = len(inputs), min(settings.n_latent, inputs.shape[1])
    side = knots and np.zeros((knots.width, task.n_hidden))
    slots = knots and Slots(*(part.to(task.device) for part in knots.slots))
    encoder = task.network(inputs.shape[1], n_latent, 0.05, side=side, is_residual=True)
    posterior = Posterior(task, n_latent) if settings.variational else None

    def finish(codes: Tensor) -> Tensor:
        return codes if after is None else after(codes) * n_latent**0.5

    uniform = draws.epochs(np.arange(n_rows), settings.n_steps, MINIBATCH, task.rng)
    parts = [uniform, *(pull.rows for pull in pulls.values())]
    batches, sizes = task.on_device(np.hstack(parts)), [part.shape[1] for part in parts]
    targets = finish(inputs[:, :n_latent])
    origins, context, spread = torch.zeros_like(targets), np.zeros((n_rows, 0)), 1.0
    if clusters is not None:
        origins = task.on_device(group_means(targets.cpu().numpy(), clusters)[clusters])
        context, spread = indicator(clusters).toarray(), max(float((targets - origins).std()), MIN_SPREAD)
    error_weights = task.on_device(_error_weights(task.features[:, :n_latent], protected) / spread)
    adversary = rival = None
    if settings.strength and (confounders := [column for column in confounders if column.varies]):
        layers = [n_latent + context.shape[1], ADVERSARY_HIDDEN, ADVERSARY_HIDDEN]
        weights = contest.categorical, contest.continuous
        known = np.hstack([np.ones((n_rows, 1)), context, *([] if protected is None else [protected])])
        adversary = Adversary(task, confounders, layers, weights, known, row_weights)
    blur, latest = task.noise(contest.blur * np.eye(n_latent)), list[Tensor]()
    cues = task.on_device(context * n_latent**0.5)

    def view(codes: Tensor, rows: Tensor) -> Tensor:
        return torch.cat([(codes - origins[rows]) / spread + blur.like(codes), cues[rows]], dim=1)

    def loss(step: int) -> StepResult:
        rows, *pulled = batches[step].split(sizes)
        clean, *others = inputs[batches[step]].split(sizes)
        noisy = [
            values + pull.noise.like(values) for values, pull in zip(others, pulls.values(), strict=True)
        ]
        raw = encoder(torch.cat([clean, *noisy]), slots and slots.take(batches[step]), task.dropout)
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
            terms["adversary"] = adversary.advantage(view(codes, rows), rows)
            total = total + terms["adversary"]
        return total, terms

    def detect(_: int) -> StepResult:
        assert adversary is not None
        return adversary.error(view(*latest), latest[1]), {}

    if adversary is not None:
        optimizer = Optimizer(adversary.network.parameters(), contest.learning_rate, 0.99)
        rival = Phase("adversary", contest.n_rounds, detect, optimizer)
    parameters = encoder.parameters() + (posterior.network.parameters() if posterior else [])
    optimizer = Optimizer(parameters, contest.learning_rate, 0.99)
    history = train([Phase(phase, settings.n_steps, loss, optimizer, anneal=True, rival=rival)])
    return Encoder(encoder.stored()), history


def _error_weights(targets: np.ndarray, protected: np.ndarray | None) -> np.ndarray:
    """A map of the reconstruction's errors. Protected effects count for more, lest they pass for noise."""
    if protected is None:
        return np.eye(targets.shape[1])
    directions = orth(np.linalg.lstsq(protected - protected.mean(axis=0), targets, rcond=1e-4)[0].T, 1e-3)
    weight = PROTECTED_WEIGHT / max(directions.shape[1], 1) ** 0.5
    return np.eye(targets.shape[1]) + weight * directions @ directions.T
