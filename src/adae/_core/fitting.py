"""Fitting a model: the stages of each recipe, in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import sparse

from adae._core import closing, objectives
from adae._core.adjustment import Adjustment, gene_locations, gene_spreads, pooled_variance, unexplained
from adae._core.effects import centred, level_effects, protected_matrix
from adae._core.embedding import Embedder, GeneAdjuster, Projector, tensor_slots
from adae._core.features import (
    Features,
    centre_and_fill,
    cluster_mean_features,
    gene_weights,
    rotated_features,
    variances,
)
from adae._core.landmarks import distinct_classes, place, reach
from adae._core.linear import cluster_centres, kmeans, principal_axes, unit_rows
from adae._core.matching import MAX_GROUPS, find_pairs, matched_shifts, matching_groups
from adae._core.networks import Network
from adae._core.preparation import POOL_ROWS_PER_LEVEL, Pool
from adae._core.sampling import sample_rows
from adae._core.training import Phase, train
from adae._data.columns import Column
from adae._data.design import Design, joint_levels
from adae._data.groups import indicator
from adae._data.rows import Block, dense
from adae._model.model import Model

MIN_CELL_FEATURES, METCC_FEATURES = 32, 100
N_LANDMARKS, ROWS_PER_LANDMARK = 64, 20
CLOSING_ROWS = 12_000
CONTINUOUS_BINS = 3
VALIDATION_SHARE = 0.2
CELL_VARIANCE_FLOOR, COHORT_VARIANCE_FLOOR = 1.0, 3.0
# After the adversary, most of the slope left along a continuous confounder is sampling noise.
CLOSING_SLOPE_SHARE = 0.35


@dataclass(frozen=True)
class Sample:
    """Some rows with their confounders and protected columns."""

    values: Block
    design: Design
    confounders: Sequence[Column]
    protected: Sequence[Column]

    def take(self, rows: np.ndarray) -> Sample:
        confounders, protected = ([c.take(rows) for c in part] for part in (self.confounders, self.protected))
        return Sample(self.values[rows], self.design, confounders, protected)

    def levels(self, n_bins: int = 1) -> np.ndarray:
        return joint_levels(self.confounders, self.values.shape[0], n_bins)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        return self.design.matrix([column.values for column in self.confounders])

    @cached_property
    def slots(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        return tensor_slots(self.design, [column.values for column in self.confounders])

    @cached_property
    def kept(self) -> np.ndarray | None:
        return protected_matrix(self.protected, self.matrix) if self.protected else None

    @cached_property
    def strata(self) -> np.ndarray:
        """Rows by protected columns: the class or quantile bin, and -1 where it is missing."""
        n_rows = self.values.shape[0]
        codes = [np.where(c.known, joint_levels([c], n_rows, CONTINUOUS_BINS), -1) for c in self.protected]
        return np.array(codes, int).reshape(len(codes), n_rows).T


class Fit:
    """One fit of `method` to a pool of rows. The columns cover all rows of the input."""

    def __init__(
        self,
        method: str,
        pool: Pool,
        confounders: Sequence[Column],
        protected: Sequence[Column],
        label: Column | None,
        rng: np.random.Generator,
        device: torch.device,
        progress: bool,
    ) -> None:
        self.method, self.genes, self.settings = method, pool.genes, pool.settings
        self.rng, self.device, self.progress = rng, device, progress
        self.design = Design.of(confounders)
        # Without an adversary the confounders are only recorded.
        removed, protected = ([], []) if method == "autoencoder" else (confounders, protected)
        columns = ([column.take(pool.rows) for column in part] for part in (removed, protected))
        self.pool = Sample(pool.values, self.design, *columns)
        self.training_rows, self.sample = pool.training, self.pool.take(pool.training)
        self.values = dense(self.sample.values)
        self.label = None if label is None else label.take(pool.rows[pool.training])

    def run(self) -> Model:
        recipes = {"cells": self._cells, "cohort": self._cohort, "paper": self._paper}
        return recipes.get(self.settings.recipe, self._metcc)()

    def _cells(self) -> Model:
        sample, pool, rng, share = self.sample, self.pool, self.rng, self.settings.share_removed
        mean, deviations = centre_and_fill(self.values)
        weight = gene_weights(variances(deviations), CELL_VARIANCE_FLOOR)
        if sample.confounders:
            is_missing = np.isnan(self.values)
            deviations -= sample.matrix @ (
                share * gene_locations(sample.matrix, deviations, is_missing, sample.kept)
            )
            deviations[is_missing] = 0
        n_features = max(self.settings.n_latent, MIN_CELL_FEATURES)
        features = self._rotated(mean, deviations, weight, n_features)
        projected = Projector(features)(pool.values).numpy()
        adjustment, groups = None, np.zeros(len(self.values), int)
        if sample.confounders:
            adjustment, groups = self._align_cells(projected)
            projected = projected - pool.matrix @ adjustment.location
        inputs = projected[self.training_rows]
        groups = groups if share else np.zeros_like(groups)
        pairs = find_pairs(inputs, groups, sample.strata)
        model = self._trained(features, *objectives.joint(self._task(inputs, sample.kept), pairs, groups))
        if adjustment is None:
            return model
        model, levels = replace(model, adjustment=adjustment), pool.levels()
        chosen = sample_rows(levels, max(CLOSING_ROWS, POOL_ROWS_PER_LEVEL * (int(levels.max()) + 1)), rng)
        closed = replace(pool, values=projected).take(chosen)
        centres = closing.region_centres(_encode(model, inputs, sample), rng)
        for _ in range(closing.N_PASSES):
            embedding = _encode(model, closed.values, closed)
            step = closing.fit_pass(embedding, closed.matrix, centres, share, kept=closed.kept)
            model, centres = replace(model, closing=(*model.closing, step)), step.means
        embedding = _encode(model, closed.values, closed)
        return replace(
            model,
            damping=closing.damping_matrix(embedding, closed.matrix, closed.kept, self.settings.strength),
        )

    def _align_cells(self, projected: np.ndarray) -> tuple[Adjustment, np.ndarray]:
        """Each level's shift, free of its composition, and the training rows' groups for matching."""
        sample, pool, rng = self.sample, self.pool, self.rng
        location = level_effects(pool.matrix, centred(projected), kept=pool.kept)
        points, levels = projected[self.training_rows], sample.levels(CONTINUOUS_BINS)
        groups = matching_groups(points, levels, rng)
        shifts = sample.matrix @ location
        rest = matched_shifts(points - shifts, groups, sample.strata, rng)
        location += level_effects(sample.matrix, rest)
        points = points - sample.matrix @ location
        n_landmarks = int(np.clip(len(points) // ROWS_PER_LANDMARK, 1, N_LANDMARKS))
        landmarks = cluster_centres(points, kmeans(points, n_landmarks, rng))
        typical = reach(points, landmarks)
        if levels.max() >= MAX_GROUPS:
            # Matching saw these levels only in groups; each now finds its own place.
            landmark, weights = place(projected, pool.levels(), landmarks, typical)
            location = level_effects(
                pool.matrix, projected - landmarks[landmark], weights=weights, kept=pool.kept
            )
        return Adjustment(self.settings.share_removed * location, landmarks, typical), groups

    def _cohort(self) -> Model:
        sample, share = self.sample, self.settings.share_removed
        mean, deviations = centre_and_fill(self.values)
        adjustment, classes, kept = None, None, sample.kept
        if sample.confounders:
            matrix, is_missing = sample.matrix, np.isnan(self.values)
            if kept is None and (classes := self._distinct_classes(deviations, is_missing)) is not None:
                kept = indicator(classes).toarray()
            elif kept is not None and (named := [c for c in sample.protected if c.is_categorical]):
                classes = np.where(named[0].known, named[0].values, -1)
            location = gene_locations(matrix, deviations, is_missing, kept)
            residuals = unexplained(np.where(is_missing, 0, deviations - matrix @ location), kept)
            variance = pooled_variance(residuals, is_missing)
            spread = share * gene_spreads(matrix, residuals, is_missing, variance)
            landmarks = np.zeros((1, len(mean)), np.float32)
            if classes is not None:
                landmarks = cluster_centres(
                    (deviations - matrix @ location)[classes >= 0], classes[classes >= 0]
                )
            adjustment = Adjustment(share * location, landmarks, 1.0, spread, variance)
            deviations = GeneAdjuster(adjustment)(torch.from_numpy(self.values - mean), sample.slots).numpy()
        weight = gene_weights(variances(deviations), COHORT_VARIANCE_FLOOR)
        features = self._rotated(mean, deviations, weight, self.settings.n_latent)
        inputs = deviations @ features.projection()
        task = self._task(inputs, kept)
        model = self._trained(features, *objectives.joint(task, None, sample.levels()))
        if adjustment is None:
            return model
        typical = reach(inputs, adjustment.landmarks @ features.projection())
        model = replace(model, adjustment=replace(adjustment, reach=typical))
        embedding = _encode(model, inputs, sample)
        shares = share * np.where(self.design.is_continuous, CLOSING_SLOPE_SHARE, 1)
        step = closing.fit_pass(
            embedding, sample.matrix, embedding.mean(axis=0, keepdims=True), shares, kept=kept
        )
        return replace(model, closing=(step,))

    def _distinct_classes(self, deviations: np.ndarray, is_missing: np.ndarray) -> np.ndarray | None:
        """Classes to keep whatever the batches' mix. A continuous confounder could be their cause: none."""
        sample = self.sample
        if not all(column.is_categorical for column in sample.confounders):
            return None
        inside = deviations - sample.matrix @ gene_locations(sample.matrix, deviations, is_missing, None)
        weight = gene_weights(variances(inside), floor=1)
        axes = unit_rows(principal_axes(inside * weight, 10, self.rng).T).T
        return distinct_classes(deviations @ (axes * weight[:, None]), sample.levels(), self.rng)

    def _paper(self) -> Model:
        n_rows = len(self.values)
        is_training = self.rng.permutation(n_rows) >= max(1, round(VALIDATION_SHARE * n_rows))
        features = cluster_mean_features(self.values, is_training, self.settings.n_clusters, self.rng)
        task = self._task(Projector(features)(self.values).numpy(), self.sample.kept)
        return self._trained(features, *objectives.published(task, is_training))

    def _metcc(self) -> Model:
        assert self.label is not None
        mean, deviations = centre_and_fill(self.values)
        weight = gene_weights(variances(deviations), floor=0.1)
        if self.genes.standardize_rows:
            weight = (weight > 0).astype(np.float32)
        features = self._rotated(mean, deviations, weight, METCC_FEATURES)
        task = self._task(deviations @ features.projection(), None)
        return self._trained(
            features, *objectives.metcc(task, self.label.values, self.sample.levels(CONTINUOUS_BINS))
        )

    def _rotated(
        self, mean: np.ndarray, deviations: np.ndarray, weight: np.ndarray, n_features: int
    ) -> Features:
        return rotated_features(mean, deviations, weight, self.settings.n_clusters, n_features, self.rng)

    def _task(self, inputs: np.ndarray, kept: np.ndarray | None) -> objectives.Task:
        return objectives.Task(
            inputs, self.sample.confounders, self.design, kept, self.settings, self.rng, self.device
        )

    def _trained(self, features: Features, encoder: Network, phases: list[Phase]) -> Model:
        history = train(phases, progress=self.progress)
        return Model(self.method, self.settings, self.genes, self.design, features, encoder.stored(), history)


def _encode(model: Model, inputs: np.ndarray, sample: Sample) -> np.ndarray:
    return Embedder(model).encode(torch.from_numpy(inputs), sample.slots).numpy()
