"""The last pass of a fit, which embeds every row."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from adae._data.design import Design
from adae._data.rows import Block
from adae._data.source import Source
from adae._model.model import Model, embed_block, reads_levels
from adae._numerics.linear import CPU, tensor
from adae._runtime import on_spare_thread
from adae._stages.base import Slots
from adae._stages.projection import Projection


class FinalPass:
    """Half of the pass is the projection, on which an idle core starts while the later stages are fitted."""

    def __init__(self, source: Source, n_latent: int, device: torch.device) -> None:
        self._source, self._rows, self._n_latent = source, source.survey.rows, n_latent
        self._device = CPU if self._rows.is_distributed else device
        self._head_start: _HeadStart | None = None
        self._background = ExitStack()

    def start(self, projection: Projection) -> None:
        """Only where the features can wait in the embedding's array, and rows cost little to read twice."""
        if self._device == CPU and self._rows.is_in_memory and projection.matrix.shape[1] == self._n_latent:
            values = np.empty((self._rows.n_rows, self._n_latent), np.float32)
            self._head_start = ahead = _HeadStart(self._source, projection, values, set())
            self._background.enter_context(on_spare_thread(self._rows.apply(ahead.project, ahead.numbers)))

    def close(self) -> None:
        self._background.close()

    def finish(self, model: Model) -> np.ndarray:
        self.close()
        codes = [column.values for column in self._source.survey.confounders] if reads_levels(model) else []
        if (ahead := self._head_start) is None:
            return self._source.map(partial(embed_block, model, self._device), *codes)
        list(self._rows.apply(partial(ahead.embed, model), ahead.numbers, *codes))
        return ahead.values


@dataclass(frozen=True)
class _HeadStart:
    """`values` holds the features of the blocks that are `projected`, and in the end the embedding."""

    source: Source
    projection: Projection
    values: np.ndarray
    projected: set[range]

    @property
    def numbers(self) -> range:
        return range(len(self.values))

    def project(self, block: Block, rows: range) -> None:
        self.values[rows.start : rows.stop] = self._features(block, rows).numpy()
        self.projected.add(rows)

    def embed(self, model: Model, block: Block, rows: range, *codes: np.ndarray) -> None:
        own = self.values[rows.start : rows.stop]
        features = tensor(own) if rows in self.projected else self._features(block, rows)
        own[:] = embed_block(replace(model, stages=model.stages[1:]), CPU, features, *codes)

    def _features(self, block: Block, rows: range) -> Tensor:
        values = self.source.read(block, self.source.survey.levels[rows.start : rows.stop])
        return self.projection(values, Slots.of(Design(), [], len(rows)))
