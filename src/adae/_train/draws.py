"""The rows of every minibatch, drawn ahead so that training only indexes on the device."""

import numpy as np

from adae._numerics.linear import unit_rows
from adae._numerics.matching import Pairs

RARITY_POWER = 0.5
N_CANDIDATES = 8


def epochs(rows: np.ndarray, n_steps: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Steps by `size`: `rows`, shuffled anew whenever they run out."""
    size = min(size, len(rows))
    n_epochs = -(-n_steps * size // len(rows))
    return rng.permuted(np.tile(rows, (n_epochs, 1)), axis=1).ravel()[: n_steps * size].reshape(n_steps, size)


def neighbour_pairs(
    pairs: Pairs, features: np.ndarray, n_steps: int, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Steps by 2 by `size`: anchors and their neighbours, in their own group or matched in another.

    Rows in thin regions are drawn more often; otherwise the largest populations would take up the sphere.
    """
    directions = unit_rows(features)
    similarity = directions @ directions[rng.permutation(len(features))[:500]].T
    rarity = np.exp((similarity.clip(max=0.95) - 1) / 0.15).mean(axis=1, dtype=np.float64) ** -RARITY_POWER
    links = np.c_[pairs.within, pairs.between]
    weights = np.r_[pairs.within_weights, pairs.between_weights] * rarity[links[0]]
    drawn = rng.choice(len(weights), (n_steps, size), p=weights / weights.sum())
    return links[:, drawn].swapaxes(0, 1)


def triplets(
    labels: np.ndarray,
    levels: np.ndarray,
    n_steps: int,
    size: int,
    share: float,
    rng: np.random.Generator,
    *,
    evenly: bool = False,
) -> np.ndarray:
    """Steps by 3 by `size`: labelled anchors, rows of the same label, and rows of another.

    For a `share` of the anchors the positive comes from another level and the negative from the same
    level, where there is one, so that the confounder cannot help to tell the labels apart.
    Anchors come `evenly` from all labels, or else in proportion to them.
    """
    order = np.flatnonzero(labels >= 0)
    order = order[np.argsort(labels[order], kind="stable")]
    sizes = np.bincount(labels[order])
    chances = sizes[labels[order]] ** -float(evenly)
    anchors = rng.choice(order, (n_steps, size, 1), p=chances / chances.sum())
    first, count = (np.cumsum(sizes) - sizes)[labels[anchors]], sizes[labels[anchors]]
    shape = (n_steps, size, N_CANDIDATES)
    same = order[first + rng.integers(count, size=shape)]
    other = order[(first + count + rng.integers(len(order) - count, size=shape)) % len(order)]
    is_guided = rng.random(anchors.shape) < share
    crosses = (same != anchors) * (1 + (is_guided & (levels[same] != levels[anchors])))
    stays = is_guided & (levels[other] == levels[anchors])
    positives = np.take_along_axis(same, crosses.argmax(axis=2, keepdims=True), axis=2)
    negatives = np.take_along_axis(other, stays.argmax(axis=2, keepdims=True), axis=2)
    return np.concatenate([anchors, positives, negatives], axis=2).swapaxes(1, 2)
