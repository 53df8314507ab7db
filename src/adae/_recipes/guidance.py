"""Labels as a guide: those that the data bear out, METCC's loss on them, and a classifier's pull."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from adae._common import logger
from adae._data.columns import Column
from adae._data.groups import group_means, group_sizes, indicator
from adae._data.rows import dense
from adae._numerics.linear import matrix_power, squared_lengths, unit_rows
from adae._recipes.sample import CONTINUOUS_BINS, Sample
from adae._stages.base import Stage
from adae._stages.label_guide import LabelGuide
from adae._train import draws
from adae._train.joint import Pull
from adae._train.metric import label_loss
from adae._train.networks import Noise
from adae._train.task import MINIBATCH

#: Labels whose prediction has a lower Cohen's kappa than this are taken for noise.
MIN_AGREEMENT = 0.1
#: A row's label is trusted if it is at least this likely, relative to the likeliest.
MIN_ODDS = 0.2
#: A label overlaps those of other batches if they are this much nearer than any other in its own.
OVERLAP = 0.25
METRIC_WEIGHT, MARGIN = 3.0, 0.5
INVERSE_PENALTY, SHARPNESS, PULL, EXTRA_WEIGHT = 0.015, 2.0, 2.0, 0.7


class Guidance(NamedTuple):
    """Codes of the labels that are `usable` at all, and of those `trusted` row by row; -1 elsewhere."""

    usable: np.ndarray
    trusted: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray, label: Column | None, levels: np.ndarray) -> Guidance:
        """From a linear discriminant, in which no row counts towards its own label's mean."""
        nothing = np.full(len(points), -1)
        if label is None or not label.varies:
            return cls(nothing, nothing)
        rows, codes = np.flatnonzero(label.known), label.values[label.known]
        sizes = np.bincount(codes)
        means = group_means(points[rows], codes)
        own = (np.arange(len(codes)), codes)
        residuals = points[rows] - means[codes]
        spread = residuals.T @ residuals / len(rows)
        whitening = matrix_power(spread + 0.1 * spread.diagonal().mean() * np.eye(len(spread)), -0.5)
        x, means = points[rows] @ whitening, means @ whitening
        distances = squared_lengths(x)[:, None] - 2 * x @ means.T + squared_lengths(means)
        distances[own] *= (sizes[codes] / np.maximum(sizes[codes] - 1, 1)) ** 2
        is_usable = _distinct(distances, codes, levels[rows], sizes > 1)
        distances[:, ~is_usable] = np.inf

        is_used, guess = is_usable[codes], distances.argmin(axis=1)
        chance = (
            np.bincount(guess[is_used], minlength=len(sizes))
            @ (sizes * is_usable)
            / max(is_used.sum(), 1) ** 2
        )
        if is_usable.sum() < 2 or (guess == codes)[is_used].mean() - chance < MIN_AGREEMENT * (1 - chance):
            logger.warning(
                "The data do not bear out the labels in %r, so they do not guide the fit.", label.name
            )
            return cls(nothing, nothing)
        usable, trusted = nothing.copy(), nothing.copy()
        usable[rows] = np.where(is_used, codes, -1)
        trusted[rows] = np.where(distances[own] <= distances.min(axis=1) - 2 * np.log(MIN_ODDS), codes, -1)
        return cls(usable, trusted)

    def pulls(self, training: Sample, noise: Noise) -> dict[str, Pull]:
        if len(np.unique(self.trusted[self.trusted >= 0])) < 2:
            return {}
        settings, levels = training.settings, training.levels(CONTINUOUS_BINS)
        drawn = draws.triplets(
            self.trusted,
            levels,
            settings.n_steps,
            MINIBATCH // 2,
            settings.share_removed,
            training.rng,
            evenly=True,
        )
        rows = drawn.reshape(settings.n_steps, -1)
        return {
            "label": Pull(METRIC_WEIGHT, rows, noise, lambda codes, _: label_loss(codes, "triplet", MARGIN))
        }

    def guide(self, stages: Sequence[Stage], embedding: np.ndarray, extra: np.ndarray) -> LabelGuide:
        """Around the `stages` that gave `embedding`. The `extra` features hold what its axes left out."""
        rows, inputs = self.usable >= 0, np.c_[embedding, extra]
        scale = np.repeat(
            [1 / embedding.std(), EXTRA_WEIGHT / (extra.std() + 1e-12)], [embedding.shape[1], extra.shape[1]]
        )
        weights = 1 / group_sizes(self.usable[rows])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            # Row weights act as `C`, a parameter that scikit-learn 1.10 replaces.
            model = LogisticRegression(max_iter=30).fit(
                (inputs[rows] * scale).astype(np.float32),
                self.usable[rows],
                weights * INVERSE_PENALTY / weights.mean(),
            )
        slopes, offsets = model.coef_.T * scale[:, None], model.intercept_
        if slopes.shape[1] == 1:
            slopes, offsets = np.c_[0 * slopes, slopes], np.r_[0, offsets]
        # Each label pulls along its own direction: the nearest to its mean that is orthogonal to the others'.
        left, _, right = np.linalg.svd(
            group_means(embedding, self.usable)[model.classes_], full_matrices=False
        )
        directions = unit_rows(left @ right) * PULL * np.sqrt(squared_lengths(embedding).mean())
        return LabelGuide(tuple(stages), extra.shape[1], SHARPNESS * slopes, SHARPNESS * offsets, directions)


def _distinct(
    distances: np.ndarray, codes: np.ndarray, levels: np.ndarray, is_usable: np.ndarray
) -> np.ndarray:
    """Leave out, the coarsest first, each label that other batches divide up or spell differently."""
    occurs = dense(indicator(levels).T @ indicator(codes)) > 0
    is_apart, own = ~(occurs.T @ occurs), distances[np.arange(len(codes)), codes]
    while True:
        ratios = np.full(len(is_usable), np.inf)
        for code in np.flatnonzero(is_usable & (is_apart @ is_usable)):
            excess = np.delete(distances[codes == code] - own[codes == code, None], code, axis=1)
            apart, beside = (np.delete(mask & is_usable, code) for mask in (is_apart[code], ~is_apart[code]))
            nearest = [np.median(excess[:, mask].min(axis=1, initial=np.inf)) for mask in (apart, beside)]
            ratios[code] = nearest[0] / max(nearest[1], 1e-9) if beside.any() else np.inf
        if ratios.min() > OVERLAP:
            return is_usable
        is_usable[ratios.argmin()] = False
