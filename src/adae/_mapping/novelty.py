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
from adae._mapping.misfit import Profiles, lost_markers, match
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
#: How far a cell's groups reach, in cosine distance.
GROUP_WIDTH = 0.07
#: The usual misfit is a quantile. Groups are too few for a high one, so theirs is a multiple of a lower one.
ROW_QUANTILE, GROUP_QUANTILE, GROUP_ALLOWANCE = 0.9, 0.75, 1.3
#: Novelty is one half at this many times the usual misfit.
HALF_NOVEL, STEEPNESS = 2.0, 4
#: Misplacement in the embedding counts less than misfit among the genes: known rare types lie far out too.
ROW_WEIGHTS = np.array([1, 1 / 3])
#: A group is judged by those two with its lost markers, or by the first alone if it only adds genes.
GROUP_WEIGHTS = np.array([[1 / 3, 1 / 6, 1 / 2], [3 / 4, 0, 0]])
#: The misfit of a group is less noisy than that of a row, so its novelty can rise more steeply.
GROUP_STEEPNESS = 12
#: Under this many rows, left-out groups are too few and too small to tell what is usual.
FEW_ROWS = 300
#: The score of lost markers that chance gives among thousands of genes.
LOST_BY_CHANCE = 20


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
                groups, _, misfit = others.misfit_of_cells(own, embedding[rows], rows * 0, 1, rng)
                grouped.append(groups.average(misfit, own, rows * 0))
        whole = summary(codes >= 0)
        of_rows = np.quantile(np.vstack(alone), ROW_QUANTILE, axis=0).clip(1e-6)
        of_groups = np.r_[of_rows, np.inf]  # with no groups to learn from, lost markers do not count
        if grouped:
            # A few small groups can fit by chance, but none can fit better than the centroids are known.
            size = squared_lengths(whole.centroids + whole.mean * whole.weight).mean()
            noise = of_rows / [size + 1e-12, 1] * len(whole.centroids) / n_rows
            seen = np.quantile(np.vstack(grouped), GROUP_QUANTILE, axis=0)
            doubt = min(FEW_ROWS / n_rows, 1)
            least = [doubt * noise[0], noise[1], doubt * LOST_BY_CHANCE]
            of_groups = np.maximum(GROUP_ALLOWANCE * seen, least)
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
        """A sample's groups, each cell's group, and each group's distance, misplacement and lost markers."""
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
        profiles = Profiles(means + scaled.mean * scaled.weight, sampling, sizes)
        centroids = (self.centroids + self.mean * self.weight) * is_present
        found = match(profiles, centroids, is_present.sum())
        misfit = np.c_[found.distances, self._misplacement(group_means(embedding, codes))]
        misfit *= np.minimum(sizes / SURE_ROWS, 1)[:, None]
        return groups, codes, np.c_[misfit, lost_markers(profiles, centroids, self.weight, found)]

    def misplacement_of_levels(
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

    def _misplacement(self, embedding: np.ndarray) -> np.ndarray:
        return squared_lengths(embedding - self.embedded[nearest(embedding, self.embedded)])


def as_novelty(times_usual: np.ndarray, steepness: float = STEEPNESS) -> np.ndarray:
    excess = (times_usual / HALF_NOVEL).clip(0, 1e3) ** steepness
    return (excess / (1 + excess)).astype(np.float32)
