"""AD-AE as published: pretrain the autoencoder, pretrain the adversary, then alternate."""

from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor
from torch.nn import functional

from adae._common import logger
from adae._data.columns import Column
from adae._data.groups import indicator
from adae._numerics.deviations import Deviations
from adae._numerics.linear import tensor
from adae._recipes.features import cluster_genes
from adae._recipes.sample import Fitted, Sample
from adae._runtime import advance
from adae._stages.base import Stage, apply
from adae._stages.encoder import Encoder
from adae._stages.linear_map import Erasure
from adae._stages.projection import Projection
from adae._train import draws
from adae._train.adversary import Adversary
from adae._train.loop import History, Optimizer, Phase, StepResult, train
from adae._train.task import Posterior, Task


@dataclass(frozen=True)
class Parameters:
    """The published network; λ and the schedule are those of the authors' scripts."""

    n_hidden: int = 500
    minibatch: int = 128
    learning_rate: float = 1e-3
    categorical: float = 0.1
    continuous: float = 1.0
    validation_share: float = 0.2
    pretraining_epochs: int = 200
    adversary_epochs: int = 10
    #: Levels that a linear probe tells apart better than this (0 is chance, 1 always) do not overlap.
    max_separation: float = 0.5


PARAMETERS = Parameters()


def scaled_genes(sample: Sample) -> Deviations:
    return Deviations.standardised(sample.values, floor=0)


def fit(sample: Sample, parameters: Parameters = PARAMETERS) -> Fitted:
    settings, scaled = sample.settings, scaled_genes(sample)
    clusters = cluster_genes(scaled, settings.n_clusters, sample.rng)
    is_training = sample.rng.permutation(len(sample)) >= max(
        1, round(parameters.validation_share * len(sample))
    )
    sums = scaled.take(np.flatnonzero(is_training)) @ indicator(clusters).toarray()
    weight = scaled.weight * Deviations.standardised(sums, floor=0).weight[clusters]
    stages: list[Stage] = [Projection(mean=scaled.mean, weight=weight, clusters=clusters)]
    points = apply(stages, sample.values, sample.slots).numpy()
    apart = [c for c in sample.confounders if _separation(points, c, is_training) > parameters.max_separation]
    if apart and settings.strength:
        logger.info(
            "The levels of %s do not overlap; their means are projected out.", [c.name for c in apart]
        )
        stages.append(_erasure(sample, points, apart))
        points, settings = stages[1](tensor(points), sample.slots).numpy(), replace(settings, erased=True)
    advance(1)
    task = Task(points, settings, parameters.n_hidden, "relu", sample.rng, sample.device)
    encoder, history = _train(task, sample, is_training, parameters)
    return Fitted([*stages, encoder], history, settings)


def _separation(points: np.ndarray, column: Column, is_training: np.ndarray) -> float:
    train = column.known & is_training
    test = ~is_training & np.isin(column.values, column.values[train])
    if not (column.is_categorical and column.take(test).varies):
        return 0.0
    guess = RidgeClassifier(points.shape[1], class_weight="balanced").fit(points[train], column.values[train])
    found = guess.predict(points[test])
    truth = column.values[test]
    return balanced_accuracy_score(truth, np.where(np.isin(found, truth), found, truth.min()), adjusted=True)


def _erasure(sample: Sample, points: np.ndarray, apart: list[Column]) -> Erasure:
    """An adversary that is always right has no gradient. Without the span of their means, levels overlap."""
    is_apart = np.repeat(
        [any(c is a for a in apart) for c in sample.confounders], [v.width for v in sample.design.variables]
    )
    effects = (
        sample.regression.effects(points, points.mean(axis=0)) * np.sqrt(sample.matrix.sum(axis=0))[:, None]
    )
    n_directions = min(int(is_apart.sum()) - len(apart), max(points.shape[1] // 4, 1))
    directions = np.linalg.svd(effects[is_apart], full_matrices=False)[2][:n_directions].T
    return Erasure(directions * np.float32(sample.settings.share_removed**0.5))


def _train(
    task: Task, sample: Sample, is_training: np.ndarray, parameters: Parameters
) -> tuple[Encoder, History]:
    settings, inputs = task.settings, task.inputs
    encoder = task.network(inputs.shape[1], settings.n_latent)
    decoder = task.network(settings.n_latent, inputs.shape[1])
    posterior = Posterior(task, settings.n_latent) if settings.variational else None
    weights = (
        encoder.parameters() + decoder.parameters() + (posterior.network.parameters() if posterior else [])
    )
    training, held_out = np.flatnonzero(is_training), inputs[task.on_device(~is_training)]
    epoch = -(-len(training) // parameters.minibatch)
    batches = draws.epochs(training, parameters.pretraining_epochs * epoch, parameters.minibatch, task.rng)
    stream = cycle(task.on_device(batches))

    def autoencode(rows: Tensor) -> tuple[Tensor, StepResult]:
        values, terms = inputs[rows], {}
        codes = decoded = encoder(values, dropout=task.dropout)
        if posterior is not None:
            decoded, terms["divergence"] = posterior(values, codes)
        terms["reconstruction"] = functional.mse_loss(decoder(decoded, dropout=task.dropout), values)
        return codes, (terms["reconstruction"] + terms.get("divergence", 0), terms)

    def detect(_: int) -> StepResult:
        rows = next(stream)
        with torch.no_grad():
            codes = encoder(inputs[rows], dropout=task.dropout)
        error = adversary.error(codes, rows)
        return error, {"adversary": error}

    def deceive(_: int) -> StepResult:
        rows = next(stream)
        codes, (error, terms) = autoencode(rows)
        terms["adversary"] = adversary.error(codes, rows, weighted=True)
        return error - terms["adversary"], terms

    phases = [
        Phase(
            "autoencoder",
            len(batches),
            lambda _: autoencode(next(stream))[1],
            Optimizer(weights, parameters.learning_rate),
            validation=lambda: functional.mse_loss(decoder(encoder(held_out)), held_out),
            epoch=epoch,
        )
    ]
    if settings.strength and (confounders := [column for column in sample.confounders if column.varies]):
        context = None if sample.covariates is None else np.c_[np.ones(len(sample)), sample.covariates.values]
        lambdas = parameters.categorical, parameters.continuous
        adversary = Adversary(task, confounders, [settings.n_latent] * 3, lambdas, context)
        rival = Phase(
            "adversary", epoch, detect, Optimizer(adversary.network.parameters(), parameters.learning_rate)
        )
        phases.append(replace(rival, n_steps=parameters.adversary_epochs * epoch))
        phases.append(
            Phase(
                "joint", settings.n_steps, deceive, Optimizer(weights, parameters.learning_rate), rival=rival
            )
        )
    history = train(phases)
    return Encoder(encoder.stored()), history
