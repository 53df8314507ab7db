"""What every stage can do: transform rows, and take on unseen levels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from adae._data.columns import Column
from adae._data.design import Design
from adae._numerics.linear import CPU, table, tensor


class Slots(NamedTuple):
    """For each row, the design columns that it uses and their weights, on the device that does the work."""

    columns: Tensor
    weights: Tensor

    @classmethod
    def of(
        cls, design: Design, values: Sequence[np.ndarray], n_rows: int, device: torch.device = CPU
    ) -> Slots:
        return cls(*(tensor(part, device) for part in design.slots(values, n_rows)))

    def look_up(self, effects: Tensor) -> Tensor:
        """For each row, the weighted sum of its rows of `effects`."""
        return functional.embedding_bag(self.columns, effects, per_sample_weights=self.weights, mode="sum")

    def take(self, rows: Tensor | slice) -> Slots:
        return Slots(self.columns[rows], self.weights[rows])


@dataclass(frozen=True)
class Unseen:
    """A sample of rows with unseen levels, in the design that `is_new` widens.

    `known` gives the protected label of some rows. `case_mix` is the variance of a level's true mean along
    an axis, as a share of the rows' variance along it. `share` of each estimated effect is removed.
    """

    design: sparse.csr_array
    slots: Slots
    is_new: np.ndarray
    levels: np.ndarray
    known: Column | None
    case_mix: float
    share: float

    @property
    def new_design(self) -> sparse.csr_array:
        return self.design[:, np.flatnonzero(self.is_new)]

    def allowed(self, classes: Sequence[str]) -> np.ndarray | None:
        """Rows by centroids of these `classes`: whether the row has that label, or none."""
        if self.known is None:
            return None
        labels = np.array([*(self.known.levels or ()), ""])
        if strangers := sorted(set(labels[np.unique(self.known.values)].tolist()) - {"", *classes}):
            raise ValueError(
                f"{self.known.name!r} holds {strangers[:5]}, but the classes that the model protected are "
                f"{sorted(set(classes) - {''})}. Protect the label in the fit, and spell it alike."
            )
        return ((labels[:, None] == np.array(classes)) | (labels[:, None] == ""))[self.known.values]


class Stage:
    """A frozen step that holds every constant it reads. Its arrays are NumPy's."""

    #: Whether the stage needs the rows' confounders.
    reads_levels = False

    def __call__(self, values: Any, slots: Slots) -> Tensor:
        raise NotImplementedError

    def extended(self, values: Any, unseen: Unseen) -> Self:
        """This stage with the unseen levels added, from their rows as they reach it."""
        return self

    def gains(self, design: sparse.csr_array) -> np.ndarray:
        """For each row, the share of the reference's signal that this stage found its levels to have."""
        return np.ones(design.shape[0])

    def on(self, device: torch.device, name: str) -> Tensor:
        """An array of this stage, moved to the device once."""
        if (device, name) not in self._tensors:
            self._tensors[device, name] = table(getattr(self, name), device)
        return self._tensors[device, name]

    @cached_property
    def _tensors(self) -> dict[tuple[torch.device, str], Tensor]:
        return {}


@dataclass(frozen=True, eq=False)
class Wrapper(Stage):
    """Runs `stages` on all but the last `n_extra` features, which only this stage reads."""

    stages: tuple[Stage, ...]
    n_extra: int

    def inner(self, values: Tensor, slots: Slots) -> tuple[Tensor, Tensor]:
        """The embedding by `stages`, and the extra features."""
        return apply(self.stages, values[:, : -self.n_extra], slots), values[:, -self.n_extra :]

    def extended(self, values: Tensor, unseen: Unseen) -> Self:
        return replace(self, stages=extend(self.stages, values[:, : -self.n_extra], unseen))


def unwrapped(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Each stage in the order in which it acts, those inside a wrapper too."""
    for stage in stages:
        if isinstance(stage, Wrapper):
            yield from unwrapped(stage.stages)
        yield stage


def without_levels(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    """All but the stages that read the confounders."""
    kept = (stage for stage in stages if not stage.reads_levels)
    return tuple(replace(s, stages=without_levels(s.stages)) if isinstance(s, Wrapper) else s for s in kept)


def apply(stages: Sequence[Stage], values: Any, slots: Slots) -> Tensor:
    for stage in stages:
        values = stage(values, slots)
    return values


def extend(stages: Sequence[Stage], values: Any, unseen: Unseen) -> tuple[Stage, ...]:
    """Each stage in turn takes on the unseen levels, and passes their rows to the next."""
    extended = []
    for stage in stages:
        extended.append(stage.extended(values, unseen))
        values = extended[-1](values, unseen.slots)
    return tuple(extended)
