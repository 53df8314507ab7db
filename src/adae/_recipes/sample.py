"""The rows that a recipe learns from, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from adae._data.columns import Column
from adae._data.design import Design, joint_levels
from adae._data.groups import as_codes
from adae._data.rows import Block
from adae._data.sampling import sample_rows
from adae._numerics.effects import Covariates, Regression
from adae._options import Settings
from adae._stages.base import Slots, Stage
from adae._stages.projection import Projection
from adae._train.joint import Knots
from adae._train.loop import History

CONTINUOUS_BINS = 3


@dataclass(frozen=True)
class Sample:
    """Log-scale `values` of the used genes, and the columns of those rows.

    `confounders` are those to remove. `protected` are the columns whose effect the data support, and
    `covariates` their numbers. `classes` is the first named column of classes, whatever its effect.
    A recipe may pass its first stage to `on_projection` early, if the later ones keep every dimension.
    """

    values: Block
    design: Design
    confounders: Sequence[Column]
    protected: Sequence[Column]
    covariates: Covariates | None
    label: Column | None
    classes: Column | None
    settings: Settings
    rng: np.random.Generator
    device: torch.device
    on_projection: Callable[[Projection], None] = lambda _: None

    def __len__(self) -> int:
        return self.values.shape[0]

    def take(self, rows: np.ndarray) -> Sample:
        label, classes = (
            None if column is None else column.take(rows) for column in (self.label, self.classes)
        )
        return replace(
            self,
            values=self.values[rows],
            confounders=[column.take(rows) for column in self.confounders],
            protected=[column.take(rows) for column in self.protected],
            covariates=None if self.covariates is None else self.covariates.take(rows),
            label=label,
            classes=classes,
        )

    def subsample(self, size: int) -> Sample:
        return self.take(
            rows_to_learn_from(self.levels(CONTINUOUS_BINS), self.label, size, size // 2, self.rng)
        )

    def levels(self, n_bins: int = 1) -> np.ndarray:
        return joint_levels(self.confounders, len(self), n_bins)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        return self.design.matrix([column.values for column in self.confounders], len(self))

    @cached_property
    def slots(self) -> Slots:
        return Slots.of(self.design, [column.values for column in self.confounders], len(self))

    @property
    def knots(self) -> Knots | None:
        if all(column.is_categorical for column in self.confounders):
            return None
        is_knot = torch.from_numpy(self.design.is_continuous)[self.slots.columns]
        return Knots(Slots(self.slots.columns, self.slots.weights * is_knot), self.design.width)

    @cached_property
    def regression(self) -> Regression:
        return Regression(self.matrix, self.covariates)

    @cached_property
    def strata(self) -> np.ndarray:
        """Rows by protected columns: the class or quantile bin, and -1 where it is missing."""
        codes = [as_codes(column.values, CONTINUOUS_BINS) for column in self.protected]
        return np.array(codes, int).reshape(len(codes), len(self)).T


class Fitted(NamedTuple):
    stages: Sequence[Stage]
    history: History
    settings: Settings


def rows_to_learn_from(
    levels: np.ndarray, label: Column | None, size: int, n_labelled: int, rng: np.random.Generator
) -> np.ndarray:
    """A sample in which up to `n_labelled` places go first to labelled rows, rare ones above all."""
    first = (
        None
        if label is None
        else np.flatnonzero(label.known)[sample_rows(label.values[label.known], n_labelled, rng)]
    )
    return sample_rows(levels, size, rng, first=first)
