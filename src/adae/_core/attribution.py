"""Expected gradients of the embedding with respect to the genes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from adae._core.embedding import Embedder, tensor_slots
from adae._extras import import_extra
from adae._model.model import Model

MIN_PAIRS, MAX_PAIRS = 32, 256
# A path between two rows is integrated at this many points; the fewer the paths, the more.
MIN_STEPS, MAX_STEPS = 8, 64
#: Multiplications that one call may spend in the encoder; a large network gets fewer pairs.
WORK = 2e10


def affordable_pairs(model: Model) -> int:
    n_weights = sum(weights.size for weights in model.encoder.weights)
    return int(np.clip(WORK / (n_weights * model.settings.n_latent * MIN_STEPS), MIN_PAIRS, MAX_PAIRS))


def draw_baselines(
    levels: np.ndarray, rows: np.ndarray, candidates: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For each of `rows`, one of the `candidates` of its level. Every such level must have one."""
    ordered = candidates[np.argsort(levels[candidates], kind="stable")]
    first, last = (np.searchsorted(levels[ordered], levels[rows], side=side) for side in ("left", "right"))
    return ordered[rng.integers(first, last)]


def along_the_change(attributions: np.ndarray) -> np.ndarray:
    """Each attribution times its pair's whole change, so that a gene's noise cancels over the pairs."""
    return attributions * attributions.sum(axis=1, keepdims=True)


def expected_gradients(
    model: Model,
    present: np.ndarray,
    values: np.ndarray,
    baselines: np.ndarray,
    confounders: Sequence[np.ndarray],
) -> Iterator[np.ndarray]:
    """For each latent dimension, rows by genes: attributions that sum to the change from the baselines.

    `values` are log-scale rows of the `present` genes, and `baselines` holds another for each. A row's
    `confounders` stay fixed along its path.
    """
    captum = import_extra("captum.attr", "explain")
    embedder, slots = Embedder(model, present), tensor_slots(model.design, confounders)
    n_steps = min(MIN_STEPS * affordable_pairs(model) // len(values), MAX_STEPS)

    def encode(features: Tensor, *slots: Tensor) -> Tensor:
        return embedder.encode(features, slots or None)  # type: ignore[arg-type]

    # Features are linear in the adjusted genes: integrate among the few features, then apply the chain rule.
    features, clusters = model.features, model.features.clusters[present]
    change = embedder.project.deviations(values, slots) - embedder.project.deviations(baselines, slots)
    change = change.numpy() * features.weight[present]
    ends, starts = (embedder.project(points, slots) for points in (values, baselines))
    integrator = captum.IntegratedGradients(encode, multiply_by_inputs=False)
    with torch.no_grad():
        n_dimensions = embedder.encode(ends, slots).shape[1]
    for dimension in range(n_dimensions):
        gradients = (
            integrator.attribute(ends, starts, dimension, slots, n_steps=n_steps).detach().float().numpy()
        )
        by_cluster = gradients if features.rotation is None else gradients @ features.rotation.T
        yield change * by_cluster[:, clusters]
