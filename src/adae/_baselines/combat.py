"""ComBat (Johnson, Li and Rabinovic 2007) with parametric priors."""

from collections.abc import Sequence

import numpy as np

from adae._baselines.arrays import encode, gene_blocks, nonzero
from adae._baselines.batches import Batches
from adae._data.columns import Column
from adae._data.rows import filled, gene_means

MAX_ITERATIONS = 1000
TOLERANCE = 1e-7
#: A share of a variance that is rounding.
NEGLIGIBLE = 1e-10
# Lets redundant covariates, and genes with too few known values for them, be solved.
RIDGE = 1e-10


class InseparableError(ValueError):
    """Some contrast of the protected columns varies only between batches."""


def combat_adjusted(values: np.ndarray, batches: Batches, protected: Sequence[Column] = ()) -> np.ndarray:
    """Give every batch the pooled mean and variance of each gene, around the effects of `protected`."""
    design = _design(protected, batches)
    counts, shifts, variances = np.empty((3, batches.n_groups, values.shape[1]))
    slopes = np.empty((design.shape[1], values.shape[1]))
    grand_mean, spread = np.empty((2, values.shape[1]))
    for genes, block in gene_blocks(values):
        slopes[:, genes] = _slopes_within_batches(block, design, batches)
        rest = block - design @ slopes[:, genes]
        means = batches.means(rest)
        squares = (rest - means[batches.codes]) ** 2
        counts[:, genes] = sizes = batches.counts(rest)
        grand_mean[genes] = np.nansum(sizes * means, axis=0) / nonzero(sizes.sum(axis=0))
        shifts[:, genes] = means - grand_mean[genes]
        variances[:, genes] = batches.means(squares)
        pooled, total = gene_means(squares), gene_means((block - gene_means(block)) ** 2)
        spread[genes] = np.sqrt(np.where(pooled > NEGLIGIBLE * total, pooled, 0))

    # A gene without noise shows its shifts exactly: they are not shrunk, and stay out of the priors.
    scales = np.ones_like(shifts)
    for batch in range(batches.n_groups):
        noisy = (spread > 0) & (counts[batch] > 0)
        if noisy.any():
            unit = spread[noisy]
            shift, variance = _shrink(
                shifts[batch, noisy] / unit, variances[batch, noisy] / unit**2, counts[batch, noisy]
            )
            shifts[batch, noisy], scales[batch, noisy] = shift * unit, np.sqrt(variance)
    shifts = np.nan_to_num(shifts)

    result = np.empty(values.shape, np.float32)
    for genes, block in gene_blocks(values):
        kept = grand_mean[genes] + design @ slopes[:, genes]
        rest = (block - kept - shifts[batches.codes, genes]) / scales[batches.codes, genes]
        result[:, genes] = filled(kept + rest)
    return result


def _design(protected: Sequence[Column], batches: Batches) -> np.ndarray:
    """Standardised covariates. A missing one takes its batch's mean, so it adds nothing to a slope."""
    if not protected:
        return np.empty((len(batches.codes), 0))
    design = np.hstack([encode(column, column.levels) for column in protected])
    design -= gene_means(design)
    design /= nonzero(np.sqrt(gene_means(design**2)))
    within = batches.deviations(design)
    if _rank(within) < _rank(design, among=~np.isnan(within)):
        raise InseparableError
    return np.nan_to_num(np.where(np.isnan(design), batches.means(design)[batches.codes], design))


def _rank(design: np.ndarray, among: np.ndarray | bool = True) -> int:
    used = np.where(among, design, np.nan)
    centered = np.nan_to_num(used - gene_means(used))
    return int(np.linalg.matrix_rank(centered.T @ centered, NEGLIGIBLE * len(design), hermitian=True))


def _slopes_within_batches(block: np.ndarray, design: np.ndarray, batches: Batches) -> np.ndarray:
    """Covariates by genes: least squares with an intercept per batch, over each gene's known values."""
    n_rows, n_covariates = design.shape
    if not n_covariates:
        return np.empty((0, block.shape[1]))
    ridge = RIDGE * n_rows * np.eye(n_covariates)
    targets = np.nan_to_num(batches.deviations(block))
    within = np.nan_to_num(batches.deviations(design)).T
    slopes = np.linalg.solve(within @ within.T + ridge, within @ targets)
    # A gene with gaps has a design of its own.
    gapped = np.flatnonzero(np.isnan(block).any(axis=0))
    for part, values in gene_blocks(block[:, gapped], n_covariates):
        designs = np.where(np.isnan(values)[:, :, None], np.nan, design[:, None, :])
        within = np.nan_to_num(batches.deviations(designs.reshape(n_rows, -1)))
        within = within.reshape(designs.shape).transpose(1, 2, 0)
        moments = within @ targets.T[gapped[part], :, None]
        slopes[:, gapped[part]] = np.linalg.solve(within @ within.mT + ridge, moments)[:, :, 0].T
    return slopes


def _shrink(shift: np.ndarray, variance: np.ndarray, n: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Posterior shifts and variances of one batch, under priors whose moments come from all its genes."""
    unbiased = variance * n / (n - 1)
    typical = unbiased.mean()
    if typical < NEGLIGIBLE:  # Identical rows: there is no spread to match.
        return shift, np.ones_like(shift)
    scatter = unbiased.var(ddof=1) if len(unbiased) > 1 else 0.0
    # The data's weight against the inverse-gamma prior, in a form that is finite when `scatter` is 0.
    trust = n * scatter / (n * scatter + 2 * (scatter + typical**2))
    precision, prior_shift = n * shift.var(), shift.mean()
    posterior = unbiased
    for _ in range(MAX_ITERATIONS):
        previous = posterior
        shrunk = prior_shift + (shift - prior_shift) * precision / (precision + nonzero(previous))
        posterior = trust * (variance + (shift - shrunk) ** 2) + (1 - trust) * typical
        if np.allclose(posterior, previous, rtol=TOLERANCE, atol=0):
            break
    return shrunk, posterior
