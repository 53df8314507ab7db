"""Pairs of rows that show the same biology, found without labels."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from adae._data.groups import group_means, indicator, members
from adae._numerics.linear import kmeans, matrix_power, squared_lengths, unit_rows
from adae._runtime import in_parallel

MIN_NEIGHBOURS, MAX_NEIGHBOURS, ROWS_PER_NEIGHBOUR = 6, 12, 16
ONE_WAY_TRUST = 0.1
# More batches than this are merged into groups of like ones, which keeps matching linear in the batches.
MAX_GROUPS = 24
# A pair between two groups must agree at least this well, relative to their better pairs.
STRICTNESS, SHIFT_STRICTNESS, MIN_AGREEMENT = 0.65, (0.55, 0.8), 0.45
SHIFT_ROUNDS, SHIFT_ROWS = 3, 1500
QUERY_ROWS = 512
N_WALKS = 7


class Pairs(NamedTuple):
    """Row numbers (2 by pairs) of neighbours in one group, and of mutual neighbours between groups."""

    within: np.ndarray
    within_weights: np.ndarray
    between: np.ndarray
    between_weights: np.ndarray
    #: How well the groups fit together: it rewards many pairs, and close ones far more.
    support: float


def matching_groups(features: np.ndarray, levels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's group, from 0: its level, or a cluster of levels where those are many."""
    levels = np.unique(levels, return_inverse=True)[1]
    if levels.max() < MAX_GROUPS:
        return levels
    return kmeans(group_means(features, levels), MAX_GROUPS // 2, rng)[levels]


def find_pairs(
    features: np.ndarray, groups: np.ndarray, strata: np.ndarray, strictness: float = STRICTNESS
) -> Pairs:
    """Match by cosine. Rows whose `strata` (rows by protected columns; -1 is unknown) differ never pair."""
    directions = unit_rows(features - features.mean(axis=0))
    n_rows, n_groups = len(groups), int(groups.max()) + 1
    # For every row and group: its neighbours there, and how similar the last of them is.
    found = list(in_parallel(partial(_neighbours, directions), members(groups)))
    cutoff = np.zeros((n_rows, n_groups), np.float32)
    cutoff[:, np.unique(groups)] = np.array([similarity.min(axis=1) for _, similarity in found]).T
    second, similarity = (np.hstack(parts) for parts in zip(*found, strict=True))
    first = np.broadcast_to(np.arange(n_rows)[:, None], second.shape)
    # The columns run group by group.
    side = groups[second[0]] - groups[:, None]
    is_mutual = similarity >= cutoff.T.ravel().take(second + (groups * n_rows)[:, None]) - 1e-6
    is_within, is_between = side == 0, is_mutual & (side > 0)
    within, between = (np.stack([first[chosen], second[chosen]]) for chosen in (is_within, is_between))

    neighbourhoods = unit_rows(_neighbourhoods(directions, within))
    agreement = _pair_products(neighbourhoods, between)
    ours, theirs = strata[between[0]], strata[between[1]]
    is_kept = ((ours == theirs) | (ours < 0) | (theirs < 0)).all(axis=1)
    # A population with no counterpart still has nearest rows, but their neighbourhoods do not agree.
    link = groups[between[0]] * n_groups + groups[between[1]]
    is_kept &= agreement >= np.maximum(strictness * _upper_quartile(agreement, link), MIN_AGREEMENT)
    between = between[:, is_kept]
    between = np.hstack([between, between[::-1]])
    degree = np.maximum(np.bincount(between[0], minlength=n_rows), 1)
    # A small population's neighbours spill into a large one, but are not returned.
    trust = np.where(is_mutual[is_within] & (within[0] != within[1]), 1, ONE_WAY_TRUST)
    support = float((agreement[is_kept] ** 3).sum())
    return Pairs(within, trust, between, degree[between].prod(axis=0) ** -0.5, support)


def _neighbours(directions: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = min(int(np.clip(len(group) // ROWS_PER_NEIGHBOUR, MIN_NEIGHBOURS, MAX_NEIGHBOURS)), len(group))
    blocks, own = np.array_split(directions, -(-len(directions) // QUERY_ROWS)), directions[group].T
    places, values = map(np.vstack, zip(*(_largest(block @ own, count) for block in blocks), strict=True))
    return group[places], values


def _largest(similarity: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Takes each row's largest values out. For so few, `topk` and `argpartition` take twice as long."""
    rows, places, values = np.arange(len(similarity)), [], []
    for _ in range(count):
        places.append(best := similarity.argmax(axis=1))
        values.append(similarity[rows, best])
        similarity[rows, best] = -np.inf
    return np.stack(places, axis=1), np.stack(values, axis=1)


def _pair_products(values: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A few pairs at a time, so that their rows stay in the cache."""
    parts = np.array_split(pairs, pairs.shape[1] // QUERY_ROWS + 1, axis=1)
    return np.concatenate([np.einsum("ij,ij->i", values[first], values[second]) for first, second in parts])


def _neighbourhoods(features: np.ndarray, within: np.ndarray) -> np.ndarray:
    """The mean of each row's neighbours in its group."""
    links = sparse.csr_array(
        (np.ones(within.shape[1], np.float32), tuple(within)), shape=(len(features),) * 2
    )
    return links @ features / np.maximum(links.sum(axis=1), 1)[:, None]


def elongation(pairs: Pairs) -> float:
    """The effective number of steps over which rows lie, along the pairs from one end of the data.

    Populations take two or three steps each, however far apart; a trajectory fills every step of its length.
    """
    links, n_rows = np.c_[pairs.within, pairs.between], pairs.within.max() + 1
    graph = sparse.csr_matrix(
        (np.ones(links.shape[1]), tuple(links.astype(np.int32))), shape=(n_rows, n_rows)
    )
    steps_from = partial(csgraph.dijkstra, graph + graph.T, unweighted=True)
    starts = np.linspace(0, n_rows - 1, N_WALKS).astype(int)
    ends = np.nan_to_num(steps_from(indices=starts), posinf=-1).argmax(axis=1)
    sizes = [np.bincount(steps[np.isfinite(steps)].astype(int)) for steps in steps_from(indices=ends)]
    return float(np.median([size.sum() ** 2 / (size @ size) for size in sizes]))


def noise_shape(features: np.ndarray, pairs: Pairs) -> np.ndarray:
    """The root of the covariance among neighbours, at unit mean variance: noise like the data's own."""
    residuals = features - _neighbourhoods(features, pairs.within)
    return matrix_power(residuals.T @ residuals / (len(features) * np.square(residuals).mean() + 1e-12), 0.5)


def whitening(features: np.ndarray, pairs: Pairs, strength: float) -> np.ndarray:
    """A map that shortens the directions in which matched neighbourhoods differ, relative to the noise."""
    means, weights = _neighbourhoods(features, pairs.within), pairs.between_weights.astype(np.float32)
    step = len(weights) // 20_000 + 1
    gaps = means[pairs.between[0, ::step]] - means[pairs.between[1, ::step]]
    if len(gaps):
        # The longest gaps are mostly between different populations, so none counts as more than the median.
        lengths = squared_lengths(gaps) + 1e-12
        gaps *= np.sqrt(np.minimum(np.median(lengths) / lengths, 1))[:, None]
    gaps *= np.sqrt(weights[::step, None])
    noise = np.square(features - means).mean() * weights[::step].sum() + 1e-12
    return matrix_power(np.eye(features.shape[1]) + strength * gaps.T @ gaps / noise, -0.5)


def _upper_quartile(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """For each value, the upper quartile of those with its code."""
    sizes = np.bincount(codes)
    return values[np.lexsort((values, codes))][(np.cumsum(sizes) - sizes + 3 * sizes // 4)[codes]]


def matched_shifts(
    features: np.ndarray, groups: np.ndarray, strata: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For each row, what its group still adds once like is compared with like.

    A batch's plain mean mixes its effect with its composition; differences across pairs do not. Lenient
    matching can settle on joining two different populations, and strict matching on parting one that
    differs between species, so both are tried and the better supported is kept.
    """
    chosen = np.sort(rng.permutation(len(groups))[:SHIFT_ROWS])
    arguments = features[chosen], groups[chosen], strata[chosen], int(groups.max()) + 1
    shifts, _ = max(in_parallel(partial(_settle, *arguments), SHIFT_STRICTNESS), key=lambda found: found[1])
    return shifts[groups] - shifts[groups].mean(axis=0)


def _settle(
    features: np.ndarray, groups: np.ndarray, strata: np.ndarray, n_groups: int, strictness: float
) -> tuple[np.ndarray, float]:
    """Match, solve for the shifts that close the pairs, and repeat. Also gives the last pairs' support."""
    shifts = np.zeros((n_groups, features.shape[1]), np.float32)
    for _ in range(SHIFT_ROUNDS):
        shifted = features - shifts[groups]
        pairs = find_pairs(shifted, groups, strata, strictness)
        first, second = pairs.between
        sources = indicator(groups[first], n_groups).T.multiply(pairs.between_weights)
        links = (sources @ indicator(groups[second], n_groups)).toarray()
        laplacian = np.diag(links.sum(axis=1) + 0.1) - links
        shifts += np.linalg.solve(laplacian, sources @ (shifted[first] - shifted[second]))
    return shifts, pairs.support
