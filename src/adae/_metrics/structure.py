"""What an embedding kept of the uncorrected data, judged inside batches, where no batch effect acts."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, cross_val_predict

from adae._data.groups import group_means, group_sizes, indicator, members, renumber
from adae._metrics.neighbours import Neighbours, distances_to_others, nearest, nearest_outside
from adae._metrics.probes import N_FOLDS, bounded

N_NEIGHBOURS = 15
MIN_GROUP_ROWS, MAX_GROUP_ROWS, MAX_GROUPS = 5, 250, 200
#: A fall in separation over n rows is noise below this over the root of n.
NOISE = 2.0


def structure_kept(
    before: np.ndarray, after: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> float:
    """Do a row's former neighbours in its group still come before the rest? 1 always, 0 by chance."""
    scores, usable = [], [rows for rows in members(groups) if len(rows) >= MIN_GROUP_ROWS]
    for rows in sorted(usable, key=len)[-MAX_GROUPS:]:
        rows = rng.permutation(rows)[:MAX_GROUP_ROWS]
        k = min(N_NEIGHBOURS, len(rows) // 4)
        ranks = rankdata(distances_to_others(after[rows]), axis=1)
        ranks = np.take_along_axis(ranks, nearest(before[rows], k).indices, axis=1)
        scores.append(1 - 2 * (ranks.mean(axis=1) - (k + 1) / 2) / (len(rows) - 1 - k))
    return max(0.0, float(np.concatenate(scores).mean())) if scores else np.nan


def separation(
    points: np.ndarray, around: Neighbours | None, groups: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """How well each label stands apart, from 0 (chance) to 1. `around` saves a search for neighbours.

    Neighbours see a cluster, and a linear model sees a diagnosis that is one source of variation among many;
    the better counts. A batch effect inflates both over all rows, and merging across batches escapes both
    inside them; the lower counts.
    """
    anywhere = (around or nearest(points, N_NEIGHBOURS)).first(N_NEIGHBOURS).indices
    points, everyone, inside = bounded(points, seed=0), np.zeros_like(groups), np.zeros_like(anywhere)
    for rows in (rows for rows in members(groups) if len(rows) > 2):
        inside[rows, : len(rows) - 1] = rows[nearest(points[rows], N_NEIGHBOURS).indices]
    linear, variance = _explained(points, everyone, labels)
    linear_inside, variance_inside = _explained(points, groups, labels)
    # Making batches look alike takes away the part of a label that lies between them, and no more than that.
    share_left = np.clip(_ratio(linear, linear_inside), _ratio(variance_inside, variance), 1)
    within = np.maximum(_purity(inside, groups, labels, N_NEIGHBOURS), linear_inside) * share_left
    as_a_cluster = np.minimum(_purity(anywhere, everyone, labels, 1), _outside_larger(points, labels))
    overall = np.fmax(as_a_cluster, linear)
    return np.fmin(overall, within).clip(0, 1)


def separation_between(points: np.ndarray, donors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`separation` where each donor has one label. A row is judged by the rows of other donors alone,
    since its own donor's effect would tell its label whether or not the label has one.
    """
    if not labels.any():
        return np.full(1, np.nan)
    n_outside = len(donors) - group_sizes(donors)
    around = nearest_outside(points, donors, min(N_NEIGHBOURS, n_outside.min()))
    chance = (group_sizes(labels) - group_sizes(renumber(donors, labels))) / n_outside
    purity = group_means(
        _ratio((labels[around] == labels[:, None]).mean(axis=1) - chance, 1 - chance), labels
    )
    points, truth = bounded(points, seed=0), indicator(labels).toarray()
    folds = GroupKFold(min(2 * N_FOLDS, donors.max() + 1))
    predicted = cross_val_predict(Ridge(points.shape[1]), points, truth, groups=donors, cv=folds)
    return np.maximum(purity, r2_score(truth, predicted, multioutput="raw_values")).clip(0, 1)


def share_lost(before: float, after: float, n_rows: int) -> float:
    """A fall in `separation` as a share of the start, or 0 where it is within the noise of `n_rows`."""
    fall = np.maximum(before - after, 0)
    return float(fall / (before or 1) * (fall * np.sqrt(n_rows) > NOISE))


def _purity(around: np.ndarray, groups: np.ndarray, labels: np.ndarray, min_rows: int) -> np.ndarray:
    """Each label's share among its rows' neighbours, chance being 0. NaN unless `min_rows` have a choice."""
    n_alike, n_others = group_sizes(renumber(groups, labels)) - 1, group_sizes(groups) - 1
    counted = np.arange(around.shape[1]) < n_alike[:, None]
    share = _ratio(((labels[around] == labels[:, None]) & counted).sum(axis=1), counted.sum(axis=1))
    chance, has_choice = _ratio(n_alike, n_others), (n_alike > 0) & (n_alike < n_others)
    purity = group_means(_ratio(share - chance, 1 - chance), labels, has_choice * 1.0)
    return np.where(np.bincount(labels, has_choice) >= min_rows, purity, np.nan)


def _outside_larger(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How far each label's rows keep to their side of the nearest larger label, chance being 0.

    Neighbours miss a tight population that was moved into a loose one: its rows are still each other's.
    """
    means, sizes = group_means(points, labels), np.bincount(labels)
    distances = np.where(sizes > sizes[:, None], cdist(means, means), np.inf)
    own, host = means[labels], means[distances.argmin(axis=1)][labels]
    is_outside = np.einsum("ij,ij->i", points - (own + host) / 2, own - host) > 0
    return np.where(sizes < sizes.max(), 2 * group_means(is_outside, labels) - 1, 1)


def _explained(points: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each label's adjusted R² in a ridge regression inside the groups, and its variance there."""
    freedom = max(len(points) - groups.max() - 1, 1)
    squares = np.bincount(labels, 1 - group_sizes(renumber(groups, labels)) / group_sizes(groups))
    axes, spreads, _ = np.linalg.svd(points - group_means(points, groups)[groups], full_matrices=False)
    # The penalty is the variance of one row, which matters only where rows are about as few as dimensions.
    fitted = 1 - (1 - _ratio(spreads**2, spreads**2 + spreads @ spreads / freedom)) ** 2
    unexplained = _ratio(squares - (indicator(labels).T @ axes) ** 2 @ fitted, squares)
    return (squares > 0) * (1 - unexplained * freedom / (freedom - fitted.sum())).clip(0), squares / freedom


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.inf)
