"""What the confounders add to each gene at each row's state, and rows with that taken away."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from scipy.special import softmax

from adae._core import closing
from adae._core.adjustment import SPREAD_FLOOR, gene_locations, gene_spreads, pooled_variance, unexplained
from adae._core.effects import centred, level_effects, protected_matrix
from adae._core.embedding import Embedder, tensor_slots
from adae._core.features import centre_and_fill, variances
from adae._core.linear import nearest, principal_axes, unit_rows
from adae._data.columns import Column
from adae._data.groups import indicator
from adae._data.rows import BLOCK_VALUES, Block, dense
from adae._model.model import Model

MAX_STATE_AXES, ROWS_PER_STATE_AXIS = 48, 10
# An interaction is one design column times one axis of the state.
MAX_INTERACTING_AXES, MAX_INTERACTIONS, ROWS_PER_INTERACTION = 24, 600, 5
#: The variances that a gene's true effects may have, relative to the noise in their estimates.
SIGNAL_GRID = np.append(0, np.geomspace(0.1, 1e5, 21))
N_MIXTURE_ROUNDS = 50


class States:
    """Where rows lie once the confounders are wholly removed, whatever the strength of the fit."""

    def __init__(self, model: Model, present: np.ndarray) -> None:
        share, adjustment = model.settings.share_removed, model.adjustment
        if adjustment is not None and share < 1:
            # A batch effect left in the state would pass for biology.
            spread = None if adjustment.spread is None else adjustment.spread / share
            adjustment = replace(adjustment, location=adjustment.location / share, spread=spread)
            model = replace(model, adjustment=adjustment, closing=(), damping=None)
        self._model, self._embedder = model, Embedder(model, present)

    def embedding(self, used: Block, confounders: Sequence[np.ndarray]) -> np.ndarray:
        """`used` holds log-scale values of the model's genes. No columns where leakage is not ruled out."""
        if self._model.adjustment is None:
            return np.zeros((used.shape[0], 0), np.float32)
        return self._embedder(used, tensor_slots(self._model.design, confounders)).numpy()

    def classes(self, used: Block, confounders: Sequence[np.ndarray]) -> np.ndarray:
        """Each row's class among those that a cohort's fit kept; all zero if it kept none."""
        adjustment = self._model.adjustment
        if adjustment is None or adjustment.spread is None:
            return np.zeros(used.shape[0], int)
        features = self._embedder.project(used, tensor_slots(self._model.design, confounders))
        return nearest(features.numpy(), adjustment.landmarks @ self._model.features.projection())


@dataclass(frozen=True)
class Basis:
    """Principal axes of the embedding together with its soft regions, if it has `centres`."""

    centres: np.ndarray | None
    mean: np.ndarray
    axes: np.ndarray

    @classmethod
    def of(cls, embedding: np.ndarray, has_regions: bool, rng: np.random.Generator) -> Basis:
        centres = closing.region_centres(embedding, rng) if has_regions else None
        mean, terms = centre_and_fill(_terms(embedding, centres))
        n_axes = min(MAX_STATE_AXES, len(terms) // ROWS_PER_STATE_AXIS)
        if not n_axes or not terms.any():
            return cls(centres, mean, np.zeros((len(mean), 0), np.float32))
        return cls(centres, mean, unit_rows(principal_axes(terms, n_axes, rng).T).T)

    def __call__(self, embedding: np.ndarray) -> np.ndarray:
        return (_terms(embedding, self.centres) - self.mean) @ self.axes


def _terms(embedding: np.ndarray, centres: np.ndarray | None) -> np.ndarray:
    if centres is None:
        return embedding
    return np.hstack([embedding, closing.membership(torch.from_numpy(embedding), torch.from_numpy(centres))])


@dataclass(frozen=True)
class Observed:
    """A bounded sample: log-scale `values` of all genes, and what is known of each row.

    `confounders` are in the model's design. Levels are brought to their average over the `is_target` rows.
    """

    values: Block
    embedding: np.ndarray
    classes: np.ndarray
    confounders: Sequence[np.ndarray]
    protected: Sequence[Column]
    is_target: np.ndarray


@dataclass(frozen=True)
class Correction:
    """Effects by design column and gene; `interactions` by design column, then one and each axis, and gene.

    `log_spread` acts around `mean`. `refund` is the share by which a level's values are lowered to make up
    for those that stopped at zero, or `None` where values may be negative.
    """

    basis: Basis
    mean: np.ndarray
    location: np.ndarray
    log_spread: np.ndarray | None = None
    interactions: np.ndarray | None = None
    refund: np.ndarray | None = None

    def effect(
        self, values: np.ndarray, matrix: sparse.csr_array, state: np.ndarray, genes: slice = slice(None)
    ) -> np.ndarray:
        """What the confounders added to `values`, which hold only `genes`."""
        effect = matrix @ self.location[:, genes]
        if self.log_spread is not None:
            effect -= (values - effect - self.mean[genes]) * np.expm1(-(matrix @ self.log_spread[:, genes]))
        if self.interactions is not None:
            n_axes = self.interactions.shape[1] - 1
            terms = np.pad(state[:, :n_axes], ((0, 0), (1, 0)), constant_values=1)
            effect += _crossed(matrix, terms) @ self.interactions[..., genes].reshape(-1, values.shape[1])
        return effect

    def apply(
        self, values: np.ndarray, matrix: sparse.csr_array, embedding: np.ndarray, share: float
    ) -> np.ndarray:
        """`values` with `share` of the confounders' effect removed. NaN stays NaN."""
        corrected = values - self.effect(values, matrix, self.basis(embedding))
        if self.refund is not None:
            n_known = np.maximum(matrix.sum(axis=1), 1)[:, None]
            corrected = corrected.clip(0) * (1 - matrix @ self.refund / n_known).clip(0)
        return values + share * (corrected - values)


def estimate(
    model: Model, observed: Observed, has_floor: bool, rng: np.random.Generator
) -> tuple[Correction, np.ndarray]:
    """The correction, and for each gene the root mean square of the confounders' effect."""
    return _Estimate(model, observed, rng).run(has_floor)


class _Estimate:
    """The stages in order. Each reads the sample a band of genes at a time, so it is never dense whole."""

    def __init__(self, model: Model, observed: Observed, rng: np.random.Generator) -> None:
        self.design, self.is_cells = model.design, model.settings.recipe == "cells"
        self.values = observed.values.tocsc() if sparse.issparse(observed.values) else observed.values
        self.matrix, self.is_target = model.design.matrix(observed.confounders), observed.is_target
        self.sizes = self.matrix.sum(axis=0)
        self.basis = Basis.of(observed.embedding, self.is_cells, rng)
        self.state = self.basis(observed.embedding)
        # A cohort's embedding is centred by batch, so there only labels or classes tell of composition.
        kept = [self.state] if self.is_cells else []
        if (protected := protected_matrix(observed.protected, self.matrix)) is not None:
            kept.append(protected)
        elif np.ptp(observed.classes):
            kept.append(indicator(observed.classes).toarray())
        self.kept = centred(np.hstack(kept)) if sum(part.shape[1] for part in kept) else None

    def run(self, has_floor: bool) -> tuple[Correction, np.ndarray]:
        correction = self._locations_and_spreads()
        correction = replace(correction, interactions=self._interactions(correction))
        moved, refund = np.zeros_like(correction.mean), np.zeros_like(correction.location)
        for genes, values in self._bands():
            is_known = ~np.isnan(values)
            effect = np.where(is_known, correction.effect(values, self.matrix, self.state, genes), 0)
            moved[genes] = np.sqrt(np.square(effect).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1))
            corrected = np.nan_to_num(values - effect)
            lost, left = (self.matrix.T @ part.clip(0) for part in (-corrected, corrected))
            refund[:, genes] = np.minimum(lost, left) / np.maximum(left, 1e-12)
        return replace(correction, refund=refund if has_floor else None), moved

    def _locations_and_spreads(self) -> Correction:
        matrix, n_genes = self.matrix, self.values.shape[1]
        mean, variance = np.zeros((2, n_genes), np.float32)
        location, spread = np.zeros((2, matrix.shape[1], n_genes), np.float32)
        kurtosis = np.ones(n_genes, np.float32)
        for genes, values in self._bands():
            is_missing = np.isnan(values)
            mean[genes], deviations = centre_and_fill(values)
            location[:, genes] = gene_locations(matrix, deviations, is_missing, self.kept)
            residuals = np.where(is_missing, 0, deviations - matrix @ location[:, genes])
            residuals = unexplained(residuals, self.kept)
            variance[genes] = pooled_variance(residuals, is_missing)
            if not self.is_cells:
                spread[:, genes] = gene_spreads(matrix, residuals, is_missing, variance[genes])
                squares = np.square(residuals) / _positive(variance[genes])
                kurtosis[genes] = variances(squares / (1 + matrix @ spread[:, genes]).clip(0.1) - 1)
        root_sizes = np.sqrt(self.sizes)[:, None]
        location *= reliability(location * root_sizes / np.sqrt(_positive(variance)), self.sizes)
        target = (self.matrix[self.is_target] @ (location - (relative := self._relative(location)))).mean(
            axis=0
        )
        if self.is_cells:
            return Correction(self.basis, mean + target, relative)
        spread *= reliability(spread * root_sizes / np.sqrt(kurtosis.clip(2)), self.sizes)
        log_spread = np.log(np.sqrt((1 + spread).clip(0)) + SPREAD_FLOOR)
        return Correction(self.basis, mean + target, relative, self._relative(log_spread))

    def _interactions(self, so_far: Correction) -> np.ndarray | None:
        """How each level's effect changes with the state: a ridge regression with a penalty for each gene."""
        matrix, n_rows, n_levels = self.matrix, len(self.state), np.count_nonzero(self.sizes)
        room = min(MAX_INTERACTIONS // matrix.shape[1], n_rows // ROWS_PER_INTERACTION // n_levels)
        if not (n_axes := min(MAX_INTERACTING_AXES, self.state.shape[1], room)):
            return None
        parts = [] if self.is_cells else [self.state]
        shared = np.hstack(parts if self.kept is None else [*parts, self.kept])

        def residual(values: np.ndarray) -> np.ndarray:
            values = centred(values)
            return unexplained(values - matrix @ level_effects(matrix, values, kept=shared), shared)

        crossed = _crossed(matrix, self.state[:, :n_axes])
        distinct = residual(crossed.toarray())
        information, directions = np.linalg.eigh((distinct.T @ distinct).astype(np.float64))
        is_seen = information > 1e-4 * np.square(crossed.data).sum() / crossed.shape[1]
        n_free = n_rows - n_levels - shared.shape[1] - is_seen.sum()
        if not is_seen.any() or n_free < n_rows / 4:
            return None
        information = information[is_seen]
        whitening = (directions[:, is_seen] / np.sqrt(information)).astype(np.float32)
        probes = distinct @ whitening
        scores = np.zeros((len(information), self.values.shape[1]), np.float32)
        noise = np.zeros_like(so_far.mean)
        for genes, values in self._bands():
            rest = residual(centre_and_fill(values - so_far.effect(values, matrix, self.state, genes))[1])
            scores[:, genes] = probes.T @ rest
            noise[genes] = (np.square(rest).sum(axis=0) - np.square(scores[:, genes]).sum(axis=0)) / n_free
        slopes = whitening @ (scores * reliability(scores / np.sqrt(_positive(noise)), information))
        # Where a level's rows lie off centre, its location already holds part of these slopes.
        counted = level_effects(matrix, centred(crossed.toarray()), kept=self.kept) @ slopes
        slopes = slopes.reshape(matrix.shape[1], n_axes, -1)
        return self._relative(np.concatenate([-counted[:, None], slopes], axis=1))

    def _relative(self, effects: np.ndarray) -> np.ndarray:
        """Each confounder's effects less their average over the target rows."""
        bounds = np.cumsum([variable.width for variable in self.design.variables])[:-1]
        weights = np.split(self.matrix[self.is_target].sum(axis=0), bounds)
        return np.concatenate(
            [
                part - np.tensordot(weight / max(weight.sum(), 1), part, axes=1)
                for part, weight in zip(np.split(effects, bounds), weights, strict=True)
            ]
        )

    def _bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        width = max(1, BLOCK_VALUES // self.values.shape[0])
        for start in range(0, self.values.shape[1], width):
            genes = slice(start, start + width)
            yield genes, np.ascontiguousarray(dense(self.values[:, genes]))


def reliability(scores: np.ndarray, information: np.ndarray) -> np.ndarray:
    """The share of each estimate to believe, given estimates by genes in units of their standard errors.

    Each gene's true effects have one variance, whose distribution is learnt from all genes. So a gene that
    the confounders leave alone keeps its values, and a large effect is removed in full.
    """
    signal = SIGNAL_GRID[:, None] * information / information.mean()
    log_likelihood = -0.5 * (np.log1p(signal).sum(axis=1)[:, None] + (1 / (1 + signal)) @ np.square(scores))
    likelihood = softmax(log_likelihood, axis=0)
    prior = np.ones((len(SIGNAL_GRID), 1))
    for _ in range(N_MIXTURE_ROUNDS):
        posterior = prior * likelihood
        posterior /= posterior.sum(axis=0)
        prior = posterior.sum(axis=1, keepdims=True) + 1e-3
    return ((signal / (1 + signal)).T @ posterior).astype(np.float32)


def _crossed(matrix: sparse.csr_array, terms: np.ndarray) -> sparse.csr_array:
    """Each design column times each of the `terms`."""
    n_terms = terms.shape[1]
    products = matrix.data[:, None] * np.repeat(terms, np.diff(matrix.indptr), axis=0)
    columns = matrix.indices[:, None] * n_terms + np.arange(n_terms)
    shape = (matrix.shape[0], matrix.shape[1] * n_terms)
    return sparse.csr_array((products.ravel(), columns.ravel(), matrix.indptr * n_terms), shape=shape)


def _positive(variance: np.ndarray) -> np.ndarray:
    return np.maximum(variance, 1e-12)
