"""A cohort's projection, which first brings each level to the pooled location and spread of each gene."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from adae._data.groups import group_means
from adae._data.rows import Block, dense
from adae._numerics.effects import Regression, widen
from adae._numerics.linear import squared_lengths, tensor
from adae._numerics.moments import level_moments, typicality
from adae._stages.base import Slots, Unseen
from adae._stages.projection import Projection

# Studies differ more along the main axes than along the others.
SHIFT_ON_AXES = 2.0
#: No case mix moves a mean by more than this many of its standard deviations.
MAX_BIOLOGY = 5.0
MAX_KNOWN_EFFECTS, LIKENESS_RIDGE = 64, 50.0
#: Below this, chance sets a level's mean even where its case mix is given.
FEW_ROWS = 10


@dataclass(frozen=True, kw_only=True, eq=False)
class LocationScale(Projection):
    """`location` and `spread` are by design column and gene, as in `Moments`; no gene passes its `limit`.

    `spread_floor` keeps a gene that is constant in a level from being blown up. Unseen levels need the
    `axis_variances` of the features, and with known labels the `centroids` of the `classes`.
    """

    location: np.ndarray
    spread: np.ndarray
    variance: np.ndarray
    limit: np.ndarray
    spread_floor: float
    axis_variances: np.ndarray | None = None
    centroids: np.ndarray | None = None
    classes: tuple[str, ...] = ()

    reads_levels = True

    def deviations(self, values: Block, slots: Slots) -> Tensor:
        """A missing value becomes its level's mean."""
        device = slots.columns.device
        location, spread = (slots.look_up(self.on(device, name)) for name in ("location", "spread"))
        scale = (1 + self.spread_floor) / ((1 + spread).clamp(min=0).sqrt() + self.spread_floor)
        adjusted = (tensor(dense(values) - self.mean, device) - location) * scale
        return adjusted.nan_to_num().clamp(-self.on(device, "limit"), self.on(device, "limit"))

    def unknown_effect(self, levels: slice, weight: np.ndarray) -> np.ndarray:
        effects, n_levels = self.location[levels], levels.stop - levels.start
        sizes = np.array([np.square(part).sum() for part in (effects * weight, effects @ self.matrix)])
        return sizes * (n_levels + 1) / max(n_levels**2 - n_levels, 1)

    def extended(self, values: Block, unseen: Unseen) -> Self:
        location, spread = (widen(part, unseen.is_new) for part in (self.location, self.spread))
        deviations = dense(values) - self.mean - unseen.design @ location
        design = unseen.new_design
        levels = unseen.levels
        case_mix = np.full(len(levels), unseen.case_mix, np.float32)
        if (allowed := unseen.allowed(self.classes)) is not None and unseen.known is not None:
            # A level with labelled rows is judged on those alone, each against its own class.
            is_known = unseen.known.known
            deviations[is_known] -= allowed[is_known] @ self.centroids
            case_mix[is_known], rows = 0, is_known | (group_means(is_known, levels) == 0)[levels]
            deviations = deviations[rows]
            design = design[rows]
            levels = levels[rows]
            case_mix = case_mix[rows]
        weights = typicality(Regression(design).residuals(np.nan_to_num(deviations)) * self.weight, levels)
        found = level_moments(deviations, design, weights=weights, variance=self.variance)
        location[unseen.is_new], spread[unseen.is_new] = found.location, found.spread
        if self.axis_variances is not None:
            sizes = np.maximum(design.sum(axis=0), 1)
            kept = self._biology(found.location, sizes, design.T @ case_mix / sizes)
            scale = (np.sqrt((1 + found.spread).clip(0)) + self.spread_floor) / (1 + self.spread_floor)
            location[unseen.is_new] -= kept * scale
        location[unseen.is_new] *= unseen.share
        spread[unseen.is_new] *= unseen.share
        return replace(self, location=location, spread=spread)

    def _biology(self, means: np.ndarray, sizes: np.ndarray, case_mix: np.ndarray) -> np.ndarray:
        """The part of each level's mean that is more likely its case mix, or chance, than its batch effect.

        Biology lies along the features' axes. What lies off them tells how large the batch effect is, and
        how far it resembles those of the known levels.
        """
        weight = self.weight * np.sqrt(np.bincount(self.clusters))[self.clusters]
        per_weight = 1 / np.where(weight > 0, weight, np.inf)
        lengths = np.linalg.norm(self.matrix * per_weight[:, None], axis=0)
        axes, variances = self.matrix * per_weight[:, None] / lengths, self.axis_variances / lengths**2
        scaled, known = means * weight, self.location[:MAX_KNOWN_EFFECTS] * weight
        other = known - known @ axes @ axes.T
        ridge = squared_lengths(scaled - scaled @ axes @ axes.T) / len(axes)
        amounts, turn = np.linalg.eigh(other @ other.T)
        scaled -= (
            scaled @ other.T @ turn / (amounts + LIKENESS_RIDGE * ridge[:, None] + 1e-3) @ turn.T @ known
        )

        along, noise = scaled @ axes, max((self.variance * weight**2).sum() - variances.sum(), 0) / sizes
        if len(axes) >= 2 * axes.shape[1]:
            effect = (squared_lengths(scaled) - squared_lengths(along) - noise).clip(0) / (
                len(axes) - axes.shape[1]
            )
        else:
            # Too few directions lie off the axes to tell, so the median axis stands in for them.
            effect = np.median(along**2, axis=1)
        biology = variances * (case_mix + (sizes < FEW_ROWS) / sizes)[:, None]
        kept, most = along * biology / (biology + SHIFT_ON_AXES * effect[:, None] + 1e-12), np.sqrt(biology)
        return kept.clip(-MAX_BIOLOGY * most, MAX_BIOLOGY * most) @ axes.T * per_weight
