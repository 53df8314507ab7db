"""Plainly separate classes in a cohort, found without labels."""

import numpy as np

from adae._data.groups import group_means, indicator
from adae._data.rows import dense
from adae._numerics.deviations import Deviations
from adae._numerics.effects import Regression
from adae._numerics.linear import kmeans, nearest, principal_axes
from adae._numerics.placement import place, reach

# Two classes are distinct this many standard deviations apart; halves of one normal lie at 2.7.
MIN_SEPARATION = 5.0
MAX_SHIFT_SHARE = 0.3
MAX_CLASSES, MIN_CLASS_ROWS, CLASS_AXES = 6, 5, 5


def distinct_classes(
    scaled: Deviations, regression: Regression, levels: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Each row's class where a cohort falls into plainly separate ones, such as tissues; otherwise `None`.

    Classes are seeded in the level that varies most, since
    centring a level that lacks a class would put it between the classes.
    """
    points = scaled @ principal_axes(scaled.within(regression), CLASS_AXES, rng).first(CLASS_AXES).directions
    inside = points - group_means(points, levels)[levels]
    is_seed = levels == np.bincount(levels, np.square(inside).sum(axis=1)).argmax()
    best = None
    for n_classes in range(2, min(MAX_CLASSES, is_seed.sum() // MIN_CLASS_ROWS) + 1):
        seeds = points[is_seed]
        tries = [group_means(seeds, kmeans(seeds, n_classes, rng)) for _ in range(4)]
        centres = min(tries, key=lambda tried: np.square(seeds - tried[nearest(seeds, tried)]).sum())
        classes = place(points, levels, centres, reach(seeds, centres), is_unseen=False).centroid
        shifts = group_means(points - centres[classes], levels)
        if (
            np.bincount(classes, minlength=n_classes).min() >= MIN_CLASS_ROWS
            and _are_apart(points - shifts[levels], classes)
            and _are_told_from_levels(classes, levels, centres, shifts)
        ):
            best = classes
    return best


def _are_told_from_levels(
    classes: np.ndarray, levels: np.ndarray, centres: np.ndarray, shifts: np.ndarray
) -> bool:
    """Levels that hold one class can be placed only if their shifts are small beside the gaps."""
    is_mixed = (dense(indicator(levels).T @ indicator(classes)) > 0).sum(axis=1) > 1
    if is_mixed.sum() > max(1, len(is_mixed) / 2):
        return True
    lines = centres[1:] - centres[0]
    return bool(abs(shifts @ lines.T / np.square(lines).sum(axis=1)).max() < MAX_SHIFT_SHARE)


def _are_apart(points: np.ndarray, classes: np.ndarray) -> bool:
    centres = group_means(points, classes)
    residuals = points - centres[classes]
    for one, other in zip(*np.triu_indices(len(centres), 1), strict=True):
        line = centres[one] - centres[other]
        spread = np.sqrt(np.mean([np.square(residuals[classes == c] @ line).mean() for c in (one, other)]))
        # Few rows split well by chance.
        n_rows = np.isin(classes, (one, other)).sum()
        if line @ line <= (MIN_SEPARATION + 30 / n_rows) * spread:
            return False
    return True
