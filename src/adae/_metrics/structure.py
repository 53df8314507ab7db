"""What an embedding kept of the uncorrected data, judged inside batches, where no batch effect acts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from adae._data.groups import group_sizes, members, renumber
from adae._metrics.neighbours import nearest

N_NEIGHBOURS = 15
MIN_GROUP_ROWS = 5
MAX_GROUP_ROWS = 250
#: A fall in purity over n rows is noise below this over the root of n.
NOISE = 2.0


class LabelLoss(NamedTuple):
    """`kept` is a share over all labels; `worst` is the largest fall in purity, that of label `code`."""

    kept: float = np.nan
    worst: float = np.nan
    code: int = -1


def structure_kept(
    before: np.ndarray, after: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> float:
    """Do a row's former neighbours in its group still come before the rest? 1 always, 0 by chance."""
    scores = []
    for rows in members(groups):
        if len(rows) < MIN_GROUP_ROWS:
            continue
        rows = rng.permutation(rows)[:MAX_GROUP_ROWS]
        k = min(N_NEIGHBOURS, len(rows) // 4)
        distances = cdist(after[rows], after[rows])
        np.fill_diagonal(distances, np.inf)
        ranks = np.take_along_axis(rankdata(distances, axis=1), nearest(before[rows], k).indices, axis=1)
        scores.append(1 - 2 * (ranks.mean(axis=1) - (k + 1) / 2) / (len(rows) - 1 - k))
    return max(0.0, float(np.concatenate(scores).mean())) if scores else np.nan


def label_purity(
    points: np.ndarray, around: np.ndarray, groups: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Each row's purity among its neighbours `around`, and among those in its own group, as two columns."""
    inside = np.full(len(points), np.nan)
    for rows in members(groups):
        if len(rows) >= MIN_GROUP_ROWS:
            inside[rows] = _purity(nearest(points[rows], N_NEIGHBOURS).indices, labels[rows])
    return np.column_stack([_purity(around[:, :N_NEIGHBOURS], labels), inside])


def label_loss(before: np.ndarray, after: np.ndarray, labels: np.ndarray) -> LabelLoss:
    """Compare two results of `label_purity`, counting only a fall that is beyond noise."""
    falls = {int(labels[rows[0]]): _fall(before[rows], after[rows]) for rows in members(labels)}
    code = max(falls, key=falls.__getitem__)
    overall = _fall(before, after)
    return LabelLoss(
        max(0.0, 1 - overall / max(_lower_mean(before), overall)) if overall else 1.0, falls[code], code
    )


def _purity(around: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The share of a row's neighbours that have its label, with chance at 0. NaN where it has no choice."""
    n_alike = group_sizes(renumber(labels)) - 1
    counted = np.arange(around.shape[1]) < n_alike[:, None]
    share = ((labels[around] == labels[:, None]) & counted).sum(axis=1) / np.maximum(counted.sum(axis=1), 1)
    chance = np.where((n_alike > 0) & (n_alike < len(labels) - 1), n_alike / (len(labels) - 1), np.nan)
    return (share - chance) / (1 - chance)


def _lower_mean(purities: np.ndarray) -> float:
    # A batch effect inflates the purity over all rows; merging across batches escapes the one inside them.
    known = [column[~np.isnan(column)] for column in purities.T]
    return min((float(values.mean()) for values in known if len(values)), default=0.0)


def _fall(before: np.ndarray, after: np.ndarray) -> float:
    fall = _lower_mean(before) - max(_lower_mean(after), 0)
    return fall if fall > NOISE / np.sqrt(len(before)) else 0.0
