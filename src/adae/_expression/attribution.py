"""Expected gradients of the embedding with respect to the genes."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from adae._extras import import_extra
from adae._model.model import Model, network, projection
from adae._stages.base import Slots, apply

MIN_PAIRS, MAX_PAIRS = 32, 256
# A path between two rows is integrated at this many points; the fewer the paths, the more.
MIN_STEPS, MAX_STEPS = 8, 64
#: Multiplications that one call may spend in the encoder; a large network gets fewer pairs.
WORK = 2e10


def affordable_pairs(model: Model) -> int:
    n_weights = sum(weights.size for weights in network(model).weights)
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
    values: np.ndarray,
    baselines: np.ndarray,
    confounders: Sequence[np.ndarray],
    *,
    one_axis: bool = False,
) -> Iterator[np.ndarray]:
    """For each latent dimension, rows by genes: attributions that sum to the change from the baselines.

    `values` are log-scale rows of the used genes, and `baselines` holds another for each. A row's
    `confounders` stay fixed along its path. With `one_axis`, the only dimension is the mean change.
    """
    captum, project = import_extra("captum.attr", "explain"), projection(model)
    slots = Slots.of(model.design, confounders, len(values))
    n_steps = min(MIN_STEPS * affordable_pairs(model) // len(values), MAX_STEPS)

    def encode(features: Tensor, *slots: Tensor) -> Tensor:
        embedding = apply(model.stages[1:], features, Slots(*slots))
        return embedding if axis is None else embedding @ axis

    # Features are linear in the adjusted genes: integrate among the few features, then apply the chain rule.
    change = (project.deviations(values, slots) - project.deviations(baselines, slots)).numpy()
    ends, starts = project(values, slots), project(baselines, slots)
    integrator = captum.IntegratedGradients(encode, multiply_by_inputs=False)
    axis = None
    with torch.no_grad():
        if one_axis:
            axis = (encode(ends, *slots) - encode(starts, *slots)).mean(dim=0)[:, None]
        n_dimensions = encode(ends, *slots).shape[1]
    for dimension in range(n_dimensions):
        gradients = integrator.attribute(ends, starts, dimension, tuple(slots), n_steps=n_steps)
        gradients = project.with_imputed(gradients.detach().float(), values, are_gradients=True).numpy()
        by_cluster = gradients if project.rotation is None else gradients @ project.rotation.T
        yield change * project.weight * by_cluster[:, project.clusters]
