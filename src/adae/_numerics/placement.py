"""Placing a batch among centroids, whatever its composition."""

from typing import NamedTuple

import numpy as np

from adae._data.groups import group_means
from adae._numerics.linear import nearest, squared_lengths, unit_rows
from adae._runtime import in_parallel

N_ROUNDS = 10
MIN_GAIN, GAIN_PRIOR = 0.2, 0.05
# Between placements that fit alike, the smaller shift wins.
SHIFT_COST = 0.3
#: A level whose centroids span this share of their variance holds enough populations to fix its shift.
VARIED = 0.6
SHIFT_ON_AXES = 0.4


class Placement(NamedTuple):
    """Each row's centroid, its `offsets` from there, a weight that is low if it is far, and its gain."""

    centroid: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray
    gains: np.ndarray


def reach(points: np.ndarray, centroids: np.ndarray) -> float:
    """The typical squared distance to the nearest centroid."""
    return max(float(np.median(squared_lengths(points - centroids[nearest(points, centroids)]))), 1e-6)


def purity(points: np.ndarray, levels: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """For each level, near 1 if it is one known population as it stands, and 0 if it spans many.

    A large batch effect also sends all rows one way, but not towards a centroid.
    """
    directions = unit_rows(centroids)
    matched = centroids[nearest(points, directions)]
    spanned = group_means(squared_lengths(matched - group_means(matched, levels)[levels]), levels)
    aim = (unit_rows(group_means(points, levels)) @ directions.T).max(axis=1).clip(0)
    return aim**4 * (1 - spanned / (VARIED * centroids.var(axis=0).sum() + 1e-12)).clip(0)


def place(
    points: np.ndarray,
    levels: np.ndarray,
    centroids: np.ndarray,
    typical: float,
    allowed: np.ndarray | None = None,
    *,
    is_unseen: bool = True,
) -> Placement:
    """Fit each level as a shift plus a gain times the centroids, from a few starts, and keep the best.

    The gain is under 1 where a batch is shallow or of another species; without it such a
    batch would settle on a few central centroids. `allowed` is a mask of rows by centroids. A level
    that helped to form the centroids has a gain of 1.
    """
    means, lengths = group_means(points, levels), squared_lengths(centroids)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(centroids.T, bias=True)).astype(np.float32))
    doubt = np.zeros_like(variances)
    if is_unseen and allowed is None:
        # Where a level holds one population, a shift towards another would fit as well as its own.
        doubt = purity(points, levels, centroids)[:, None] * variances
    least = MIN_GAIN if is_unseen else 1
    narrow = np.sqrt(
        group_means(squared_lengths(points - means[levels]), levels) / (lengths.mean() + typical)
    ).clip(least, 1)

    def settle(start: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, ...]:
        (shifts, gains), weights = start, np.ones(len(points), np.float32)
        for _ in range(N_ROUNDS):
            closeness = (points - shifts[levels]) @ centroids.T - 0.5 * gains[levels, None] * lengths
            centroid = (closeness if allowed is None else np.where(allowed, closeness, -np.inf)).argmax(
                axis=1
            )
            matched = centroids[centroid]
            apart = matched - group_means(matched, levels, weights)[levels]
            shared, spanned = (
                group_means(np.einsum("ij,ij->i", apart, p), levels, weights) for p in (points, apart)
            )
            gains = ((shared + GAIN_PRIOR * typical) / (spanned + GAIN_PRIOR * typical)).clip(least, 1)
            offsets = points - gains[levels, None] * matched
            whole = group_means(offsets, levels, weights)
            misfit = squared_lengths(offsets - whole[levels]) / typical
            weights = (1 + misfit) ** -2
            effect = SHIFT_ON_AXES * np.median(np.square(along := whole @ axes), axis=1, keepdims=True)
            shifts = whole - (along * doubt / (doubt + effect + 1e-12)) @ axes.T
        cost = group_means(np.log1p(misfit), levels) + SHIFT_COST * np.log1p(squared_lengths(whole) / typical)
        weights /= group_means(weights, levels)[levels]
        return cost[levels], centroid, offsets + (shifts - whole)[levels], weights, gains[levels]

    starts = [(0 * means, np.ones_like(narrow)), (means, narrow), *[(0 * means, narrow)] * is_unseen]
    costs, *parts = map(np.array, zip(*in_parallel(settle, starts), strict=True))
    return Placement(*(part[costs.argmin(axis=0), np.arange(len(points))] for part in parts))
