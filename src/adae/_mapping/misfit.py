"""How far the genes of groups of cells are from the reference's centroids, beyond the batch's effect."""

from typing import NamedTuple

import numpy as np

from adae._numerics.linear import nearest, squared_lengths, unit_rows

#: A batch's shift is fitted on this share of its groups, those that fit best.
SHIFT_QUANTILE = 0.7
#: A shift is believed as far as distinct populations share it: up to this many times their variance.
SHIFT_SUPPORT = 8.0
#: A slope is halved for a gene that varies this much, relative to the mean gene.
SLOPE_PRIOR = 0.5
#: The share of a gene's squared shift by which its shift is taken to vary between types.
SHIFT_DOUBT = 0.1
#: How far a lineage reaches in cosine distance, and how many of its cells tell half of its effect.
LINEAGE_WIDTH, LINEAGE_PRIOR = 0.3, 16
N_NEIGHBOURING, N_MARKERS = 8, 3
#: Pseudocounts for a gene's fold change, and the cells beyond which a group is no surer than a centroid.
FOLD_PRIOR, CENTROID_ROWS = 12, 20


class Profiles(NamedTuple):
    """Groups of `sizes` cells: the `means` of their weighted genes, and their squared `sampling` error."""

    means: np.ndarray
    sampling: np.ndarray
    sizes: np.ndarray


class Match(NamedTuple):
    """Each group's `chosen` centroid and its `distances` from it; which groups told the batch's effect."""

    chosen: np.ndarray
    distances: np.ndarray
    is_typical: np.ndarray
    #: How far the batch's effect is believed, from 0 to 1.
    belief: float


def match(groups: Profiles, centroids: np.ndarray, n_genes: int) -> Match:
    """Squared distances less depth, sampling noise, the batch's effect, and steps towards like centroids.

    That effect is a shift and a slope for each gene, since a batch cannot raise what a type lacks. Genes
    that it moves far count for less, because it moves them unevenly. What a group's relatives still share
    is the effect on their lineage.
    """
    (profiles, sampling, sizes), centroids = groups, unit_rows(centroids)
    lengths = np.maximum(squared_lengths(profiles) - sampling, sampling) + 1e-12
    profiles, prior = profiles / np.sqrt(lengths)[:, None], SLOPE_PRIOR * centroids.var(axis=0).mean()
    moved, noise, trust = centroids, sampling / lengths, np.ones(profiles.shape[1], np.float32)
    for _ in range(4):
        chosen = nearest(profiles * trust, moved * trust)
        residuals, by_chance = (profiles - moved[chosen]) * trust, noise * np.square(trust).mean()
        misfit = squared_lengths(residuals) - by_chance
        is_typical, matched = misfit <= np.quantile(misfit, SHIFT_QUANTILE), centroids[chosen]
        weights, gaps = sizes * is_typical / sizes[is_typical].sum(), profiles - matched
        shift, apart = weights @ gaps, centroids - weights @ matched
        slopes = weights @ (apart[chosen] * gaps) / (weights @ apart[chosen] ** 2 + prior + 1e-12)
        shares = sizes / sizes.sum()
        support = SHIFT_SUPPORT * shares @ squared_lengths(matched - shares @ matched)
        belief = support / (support + shift @ shift + 1e-12)
        moved = centroids + belief * (shift + slopes * apart)
        trust = (1 + SHIFT_DOUBT * shift**2 * n_genes / (weights @ noise + 1e-12)) ** -0.5
    relatives = belief * _relatives(profiles - shares @ profiles, sizes, chosen, misfit)
    residuals, by_chance = residuals - relatives @ residuals, by_chance + relatives**2 @ by_chance
    distances = squared_lengths(residuals) - by_chance - _between_centroids(residuals, centroids, chosen)
    return Match(chosen, distances, is_typical, float(belief))


def _relatives(profiles: np.ndarray, sizes: np.ndarray, chosen: np.ndarray, misfit: np.ndarray) -> np.ndarray:
    """For each group, weights of like ones that fit other centroids well: a new type cannot excuse itself."""
    directions, misfit = unit_rows(profiles), misfit.clip(1e-4)
    weights = np.exp((directions @ directions.T - 1) / LINEAGE_WIDTH - misfit / np.median(misfit))
    weights *= sizes * (chosen[:, None] != chosen)
    return weights / (weights.sum(axis=1, keepdims=True) + LINEAGE_PRIOR)


def _between_centroids(residuals: np.ndarray, centroids: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The squared part of each residual along which its centroid differs from the neighbouring ones."""
    explained = np.zeros(len(chosen), np.float32)
    for own in np.unique(chosen):
        steps = centroids - centroids[own]
        steps = steps[np.argsort(squared_lengths(steps))[1 : 1 + min(N_NEIGHBOURING, steps.shape[1] // 8)]]
        along = residuals[chosen == own] @ steps.T
        inverse = np.linalg.inv(steps @ steps.T + 1e-5 * np.eye(len(steps)))
        explained[chosen == own] = np.einsum("ij,ij->i", along @ inverse, along)
    return explained


def lost_markers(groups: Profiles, centroids: np.ndarray, weight: np.ndarray, found: Match) -> np.ndarray:
    """The mean squared z-score of the few genes that each group lacks most, given its centroid.

    A new state of a known type mostly adds genes, while another type also lacks some: NK cells lack the CD3
    of the T cells that they land on. So few genes hardly move a distance. The noise is Poisson's.
    """
    # In units of the genes' usual spread, so that the scale of the values does not matter.
    unweighting, sizes = weight.max() / np.where(weight > 0, weight, np.inf), groups.sizes[:, None]
    seen, expected = (
        (part * unweighting).clip(0) for part in (groups.means * sizes, centroids[found.chosen])
    )
    expected *= seen.sum(axis=1, keepdims=True) / (expected.sum(axis=1, keepdims=True) + 1e-12)
    ours, theirs = (part[found.is_typical].sum(axis=0) + FOLD_PRIOR for part in (seen, expected))
    log_fold = found.belief * np.log(ours / theirs)
    expected *= np.exp(log_fold)
    variance = (1 + sizes / CENTROID_ROWS + SHIFT_DOUBT * log_fold**2 * expected) / 4
    scores = (np.sqrt(expected + 1) - np.sqrt(seen + 1)).clip(0) ** 2 / variance
    return np.sort(scores, axis=1)[:, -N_MARKERS:].mean(axis=1)
