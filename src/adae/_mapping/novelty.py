"""How unlike the reference a row is.

A model has no axis for a population that it never saw, so this is measured among the genes as well as in
the embedding. Single cells are too noisy for that, and are judged in small groups of like ones.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from adae._data.groups import group_means, group_medians, indicator, renumber
from adae._data.rows import Block, filled, gene_means, stored_values, with_values
from adae._numerics.deviations import Deviations
from adae._numerics.effects import Covariates, Regression
from adae._numerics.linear import (
    cluster_within,
    kmeans,
    nearest,
    principal_axes,
    product,
    squared_lengths,
    tensor,
    unit_rows,
)

SAMPLE_ROWS, CALIBRATION_ROWS, N_LEFT_OUT = 3600, 800, 2
MAX_CENTROIDS, ROWS_PER_CENTROID = 100, 20
N_AXES, N_TYPES, ROWS_PER_GROUP = 24, 16, 16
#: A small query has smaller groups, lest each mix several types. Under `SURE_ROWS`, a group counts in part.
MIN_GROUPS, SURE_ROWS = 24, 8
#: A batch's shift is fitted on this share of its groups, those that fit best.
SHIFT_QUANTILE = 0.7
#: A shift is believed as far as distinct populations share it: up to this many times their variance.
SHIFT_SUPPORT = 8.0
#: A slope is halved for a gene that varies this much, relative to the mean gene.
SLOPE_PRIOR = 0.5
#: The share of a gene's squared shift by which its shift is taken to vary between types.
SHIFT_DOUBT = 0.1
#: How far a lineage reaches, and how far a cell's groups do, in cosine distance.
LINEAGE_WIDTH, GROUP_WIDTH = 0.3, 0.07
#: The usual misfit is a quantile. Groups are too few for a high one, so theirs is a multiple of a lower one.
ROW_QUANTILE, GROUP_QUANTILE, GROUP_ALLOWANCE = 0.9, 0.75, 1.3
#: Novelty is one half at this many times the usual misfit.
HALF_NOVEL, STEEPNESS = 2.0, 4
#: The misfit of a group is less noisy than that of a row, so its novelty can rise more steeply.
GROUP_STEEPNESS = 8
#: Misplacement in the embedding counts less than misfit among the genes: known rare types lie far out too.
WEIGHTS = np.array([1, 1 / 3])


class Groups(NamedTuple):
    """Groups of like cells along a query's own `axes`, which hold what the model's axes do not."""

    mean: np.ndarray
    axes: np.ndarray
    level_offsets: np.ndarray
    centres: np.ndarray

    def average(self, by_group: np.ndarray, values: Block, levels: np.ndarray) -> np.ndarray:
        """For each cell, the mean of `by_group` over the groups that it is near."""
        points = unit_rows(product(filled(values, self.mean), self.axes) - self.level_offsets[levels])
        return tensor(points @ (self.centres.T / GROUP_WIDTH)).softmax(dim=1).numpy() @ by_group


@dataclass(frozen=True, eq=False)
class Reference:
    """`centroids` of `(x - mean) * weight`, and where each is `embedded`.

    The usual misfits, among the genes and in the embedding, are those of left-out batches.
    """

    mean: np.ndarray
    weight: np.ndarray
    centroids: np.ndarray
    embedded: np.ndarray
    usual_of_rows: np.ndarray
    usual_of_groups: np.ndarray

    @classmethod
    def of(
        cls,
        values: Block,
        embedding: np.ndarray,
        levels: np.ndarray,
        are_cells: bool,
        rng: np.random.Generator,
    ) -> Reference:
        scaled, n_rows = Deviations.standardised(values), len(levels)
        codes = cluster_within(embedding, levels * 0, max(n_rows / MAX_CENTROIDS, ROWS_PER_CENTROID), rng)

        def summary(is_kept: np.ndarray) -> Reference:
            kept = renumber(np.where(is_kept, codes, -1), keep_missing=True)
            return cls(
                scaled.mean, scaled.weight, scaled.means(kept), group_means(embedding, kept), *np.ones((2, 2))
            )

        alone, grouped, folds = [], [], levels if np.ptp(levels) and are_cells else np.arange(n_rows) % 4
        for fold in np.argsort(-np.bincount(folds), kind="stable")[:N_LEFT_OUT]:
            rows = np.sort(rng.permutation(np.flatnonzero(folds == fold))[:CALIBRATION_ROWS])
            others = summary(folds != fold)
            alone.append(others.misfit_of_rows(own := values[rows], embedding[rows]))
            if are_cells and len(rows) >= ROWS_PER_GROUP:
                groups, misfit, _ = others.misfit_of_cells(own, embedding[rows], rows * 0, 1, rng)
                grouped.append(groups.average(misfit, own, rows * 0))
        whole = summary(codes >= 0)
        of_rows = of_groups = np.quantile(np.vstack(alone), ROW_QUANTILE, axis=0).clip(1e-6)
        if grouped:
            # A few small groups can fit by chance, but none can fit better than the centroids are known.
            size = squared_lengths(whole.centroids + whole.mean * whole.weight).mean()
            noise = of_rows / [size + 1e-12, 1] * len(whole.centroids) / n_rows
            seen = np.quantile(np.vstack(grouped), GROUP_QUANTILE, axis=0)
            of_groups = np.maximum(GROUP_ALLOWANCE * seen, noise)
        return replace(whole, usual_of_rows=of_rows, usual_of_groups=of_groups)

    def misfit_of_rows(self, values: Block, embedding: np.ndarray) -> np.ndarray:
        scaled = Deviations.around(values, self.mean, self.weight)
        closeness = (2 * (scaled @ self.centroids.T) - squared_lengths(self.centroids)).max(axis=1)
        return np.c_[scaled.squared_lengths() - closeness, self._misplacement(embedding)]

    def misfit_of_cells(
        self,
        values: Block,
        embedding: np.ndarray,
        levels: np.ndarray,
        n_levels: int,
        rng: np.random.Generator,
    ) -> tuple[Groups, np.ndarray, np.ndarray]:
        """The groups of a sample, each group's misfit, and each level's misplacement as a whole."""
        is_present = gene_means(with_values(values, np.isnan(stored_values(values)).astype(np.float32))) < 0.5
        scaled = inside = Deviations.around(values, gene_means(values), self.weight * is_present)
        if np.ptp(levels):
            types = Covariates.whole(indicator(kmeans(embedding, N_TYPES, rng)).toarray())
            inside = scaled.within(Regression(indicator(levels), types))
        axes = principal_axes(inside, N_AXES, rng, n_rounds=2).first(N_AXES).directions
        points, axes = inside @ axes, axes * scaled.weight[:, None]
        n_groups = max(len(levels) // ROWS_PER_GROUP + 1, min(len(levels) // 3, MIN_GROUPS))
        codes = kmeans(unit_rows(points), n_groups, rng, spherical=True)
        offsets, seen = product(filled(values, scaled.mean), axes) - points, np.unique(levels)
        level_offsets = np.tile(offsets.mean(axis=0), (n_levels, 1))
        level_offsets[seen] = group_means(offsets, levels)[seen]
        groups = Groups(scaled.mean, axes, level_offsets, unit_rows(group_means(unit_rows(points), codes)))

        sizes, means = np.bincount(codes).astype(np.float32), inside.means(codes)
        spread = (group_means(scaled.squared_lengths(), codes) - squared_lengths(scaled.means(codes))) * sizes
        spread = spread.clip(0)  # copies of one cell can round to less
        sampling = (spread + spread.sum() / max((sizes - 1).sum(), 1)) / sizes**2
        misfit = self._distances(means + scaled.mean * scaled.weight, sampling, sizes, is_present)
        misfit = np.c_[misfit, self._misplacement(group_means(embedding, codes))]
        by_level = self._misplacement_of_levels(embedding, codes, levels, n_levels)
        return groups, misfit * np.minimum(sizes / SURE_ROWS, 1)[:, None], by_level

    def _misplacement_of_levels(
        self, embedding: np.ndarray, codes: np.ndarray, levels: np.ndarray, n_levels: int
    ) -> np.ndarray:
        """The median over a level's parts of the groups.

        A part of several known types lies between their centroids, so its cells must be misplaced alone too.
        """
        parts, by_level = renumber(codes, levels), np.zeros(n_levels)
        scatter = squared_lengths(embedding - group_means(embedding, codes)[codes]).mean()
        together = self._misplacement(group_means(embedding, parts)) - scatter / np.bincount(parts)
        alone = group_means(self._misplacement(embedding), parts) - self.usual_of_rows[1] / 2
        by_level[levels] = group_medians(np.minimum(together, alone)[parts], levels)
        return by_level

    def _distances(
        self, profiles: np.ndarray, sampling: np.ndarray, sizes: np.ndarray, is_present: np.ndarray
    ) -> np.ndarray:
        """From each group to the nearest centroid, less depth, sampling noise and the batch's effect.

        That effect is a shift and a slope for each gene, since a batch cannot raise what a type lacks.
        Genes that it moves far count for less, because it moves them unevenly. What a group's relatives
        still share is the effect on their lineage.
        """
        centroids = moved = unit_rows((self.centroids + self.mean * self.weight) * is_present)
        lengths = np.maximum(squared_lengths(profiles) - sampling, sampling) + 1e-12
        profiles, prior = profiles / np.sqrt(lengths)[:, None], SLOPE_PRIOR * centroids.var(axis=0).mean()
        noise, trust = sampling / lengths, np.ones(profiles.shape[1], np.float32)
        for _ in range(4):
            chosen = nearest(profiles * trust, moved * trust)
            residuals, by_chance = (profiles - moved[chosen]) * trust, noise * np.square(trust).mean()
            misfit = squared_lengths(residuals) - by_chance
            weights, matched = sizes * (misfit <= np.quantile(misfit, SHIFT_QUANTILE)), centroids[chosen]
            weights, gaps = weights / weights.sum(), profiles - matched
            shift, apart = weights @ gaps, centroids - weights @ matched
            slopes = weights @ (apart[chosen] * gaps) / (weights @ apart[chosen] ** 2 + prior + 1e-12)
            shares = sizes / sizes.sum()
            support = SHIFT_SUPPORT * shares @ squared_lengths(matched - shares @ matched)
            belief = support / (support + shift @ shift + 1e-12)
            moved = centroids + belief * (shift + slopes * apart)
            trust = (1 + SHIFT_DOUBT * shift**2 * is_present.sum() / (weights @ noise + 1e-12)) ** -0.5
        relatives = belief * _relatives(profiles - shares @ profiles, sizes, chosen, misfit)
        return squared_lengths(residuals - relatives @ residuals) - by_chance - relatives**2 @ by_chance

    def _misplacement(self, embedding: np.ndarray) -> np.ndarray:
        return squared_lengths(embedding - self.embedded[nearest(embedding, self.embedded)])


def _relatives(profiles: np.ndarray, sizes: np.ndarray, chosen: np.ndarray, misfit: np.ndarray) -> np.ndarray:
    """For each group, weights of like ones that fit other centroids well: a new type cannot excuse itself."""
    directions, misfit = unit_rows(profiles), misfit.clip(1e-4)
    weights = np.exp((directions @ directions.T - 1) / LINEAGE_WIDTH - misfit / np.median(misfit))
    weights *= sizes * (chosen[:, None] != chosen)
    return weights / (weights.sum(axis=1, keepdims=True) + ROWS_PER_GROUP)


def as_novelty(times_usual: np.ndarray, steepness: float = STEEPNESS) -> np.ndarray:
    excess = (times_usual / HALF_NOVEL).clip(0, 1e3) ** steepness
    return (excess / (1 + excess)).astype(np.float32)
