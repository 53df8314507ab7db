"""From rows to the embedding: read, adjust, project, encode, close. Fitting runs the same stages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from adae._core.adjustment import MAX_DEVIATIONS, SPREAD_FLOOR, Adjustment
from adae._core.closing import apply_pass
from adae._core.features import Features
from adae._core.networks import look_up, onto_sphere, tensor
from adae._data.design import Design
from adae._data.genes import Reader
from adae._data.rows import Block, Rows, dense
from adae._model.model import Model

CPU = torch.device("cpu")
MAX_THREADS = 8
#: Design columns and their weights, or `None` for a model that reads no confounder.
TensorSlots = tuple[Tensor, Tensor] | None


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}.") from error
    if chosen.type != "cpu" and not (
        chosen.type == "cuda" and (chosen.index or 0) < torch.cuda.device_count()
    ):
        raise ValueError(
            f"device={device!r} is not available; torch sees {torch.cuda.device_count()} CUDA devices."
        )
    return chosen


def block_threads() -> int:
    return min(torch.get_num_threads(), MAX_THREADS)


@contextmanager
def own_torch_state() -> Iterator[None]:
    """One thread per operation, and gradients on, whatever the caller has set.

    The operations are too small to share: a second thread gains little and stalls on a busy machine.
    Threads work on separate blocks of rows instead.
    """
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(n_threads)


def tensor_slots(design: Design, values: Sequence[np.ndarray], device: torch.device = CPU) -> TensorSlots:
    if not values:
        return None
    columns, weights = design.slots(values)
    return tensor(columns, device), tensor(weights, device)


class GeneAdjuster:
    """Brings each level of a cohort to the pooled location and spread, gene by gene."""

    def __init__(
        self, adjustment: Adjustment, present: np.ndarray | slice = slice(None), device: torch.device = CPU
    ) -> None:
        assert adjustment.spread is not None and adjustment.variance is not None
        limit = MAX_DEVIATIONS * np.sqrt(adjustment.variance + adjustment.variance.mean())
        limit = limit + abs(adjustment.landmarks).max(axis=0)
        self._location, self._spread, self._limit = (
            tensor(part[..., present], device) for part in (adjustment.location, adjustment.spread, limit)
        )

    def __call__(self, deviations: Tensor, slots: TensorSlots) -> Tensor:
        """A missing value becomes its level's mean."""
        assert slots is not None
        relative = (1 + look_up(self._spread, *slots)).clamp(min=0).sqrt()
        scale = (1 + SPREAD_FLOOR) / (relative + SPREAD_FLOOR)
        adjusted = (deviations - look_up(self._location, *slots)) * scale
        return adjusted.nan_to_num().clamp(-self._limit, self._limit)


class Projector:
    """Log-scale values of the `present` genes to adjusted features."""

    def __init__(
        self,
        features: Features,
        adjustment: Adjustment | None = None,
        present: np.ndarray | None = None,
        device: torch.device = CPU,
    ) -> None:
        present = np.ones(len(features.mean), bool) if present is None else present
        self.device = device
        self.mean, self.projection = (
            tensor(a[present], device) for a in (features.mean, features.projection())
        )
        self.by_gene, self.shift = None, None
        if adjustment is not None and adjustment.spread is not None:
            self.by_gene = GeneAdjuster(adjustment, present, device)
        elif adjustment is not None:
            self.shift = tensor(adjustment.location, device)

    def __call__(self, values: Block, slots: TensorSlots = None) -> Tensor:
        if self._stays_sparse(values):
            indices, starts, data = (
                tensor(a, self.device) for a in (values.indices, values.indptr, values.data)
            )
            sums = functional.embedding_bag(
                indices, self.projection, starts[:-1].to(indices.dtype), mode="sum", per_sample_weights=data
            )
            features = sums - self.mean @ self.projection
        else:
            features = self.deviations(dense(values), slots) @ self.projection
        return features if self.shift is None or slots is None else features - look_up(self.shift, *slots)

    def deviations(self, values: np.ndarray, slots: TensorSlots) -> Tensor:
        """The centred and adjusted genes, in which the features are linear."""
        deviations = tensor(values, self.device) - self.mean
        return deviations.nan_to_num_() if self.by_gene is None else self.by_gene(deviations, slots)

    def _stays_sparse(self, values: Block) -> bool:
        # Nearly full rows may sit far from zero, where subtracting the mean last would lose precision.
        if (
            self.by_gene is not None
            or not sparse.issparse(values)
            or values.nnz > 0.5 * np.prod(values.shape)
        ):
            return False
        return not np.isnan(values.data.min(initial=0))


class Embedder:
    """A model as tensors on one device. `encode` is differentiable in the features."""

    def __init__(self, model: Model, present: np.ndarray | None = None, device: torch.device = CPU) -> None:
        self.design, self.device = model.design, device
        self.project = Projector(model.features, model.adjustment, present, device)
        self._encoder = model.encoder.to(device)
        self._is_spherical = model.settings.recipe in ("cells", "cohort")
        self._closing = [
            (tensor(step.centres, device), tensor(step.shifts, device)) for step in model.closing
        ]
        self._damping = None if model.damping is None else tensor(model.damping, device)

    def __call__(self, values: Block, slots: TensorSlots = None) -> Tensor:
        return self.encode(self.project(values, slots), slots)

    def encode(self, features: Tensor, slots: TensorSlots = None) -> Tensor:
        embedding = self._encoder(features, slots)
        if self._is_spherical:
            embedding = onto_sphere(embedding)
        if slots is not None:
            for centres, shifts in self._closing:
                embedding = apply_pass(embedding, centres, shifts, *slots)
        return embedding if self._damping is None else embedding @ self._damping


def embed(
    model: Model, rows: Rows, read: Reader, values: Sequence[np.ndarray], device: torch.device
) -> np.ndarray:
    """Every row's embedding, in one streamed pass. `values` are the confounders in the model's design."""
    embedder = Embedder(model, read.present, CPU if rows.is_distributed else device)
    embedding = rows.map(partial(_embed_block, embedder, read), *(values if model.adjustment else ()))
    if not np.isfinite([embedding.min(), embedding.max()]).all():
        raise FloatingPointError(
            "The embedding is not finite; nothing was written. Check the input for extreme values."
        )
    return embedding


def _embed_block(embedder: Embedder, read: Reader, block: Block, *values: np.ndarray) -> np.ndarray:
    return embedder(read(block), tensor_slots(embedder.design, values, embedder.device)).cpu().numpy()
