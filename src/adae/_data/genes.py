"""Which genes a model reads, and finding them by name in new data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from adae._common import logger, option
from adae._data.groups import indicator
from adae._data.rows import Block, filled, gene_means, row_totals, stored_values, with_values
from adae._data.scale import DEEP_GENES, Scale
from adae._data.survey import Survey

SHALLOW_GENE_LIMIT, DEEP_GENE_LIMIT = 2000, 5000
# Genes that a batch lacks are left out, unless fewer than this share would remain.
MIN_SHARED = 0.25
# A batch was measured on another panel if it lacks this share of the genes that are detected most, or
# one that is detected nearly everywhere. Batches of other cell types lacked up to 5% in real data.
COMMON_GENES, PANEL_GAP, EVERYWHERE = 200, 0.08, 0.95
MIN_EXPECTED_DETECTIONS, RATED_BATCHES = 3, 30


@dataclass(frozen=True)
class Genes:
    """The training matrix's genes, with the numbers of those `used` and of those `counted` in a row's total.

    `share` is each gene's part of that total, and `detection` the share of a typical batch's rows in which
    it is not zero.
    """

    names: tuple[str, ...]
    used: np.ndarray
    counted: np.ndarray
    share: np.ndarray
    detection: np.ndarray
    scale: Scale
    standardize_rows: bool = False

    @classmethod
    def choose(cls, survey: Survey, scale: Scale, mask: np.ndarray | None) -> Genes:
        """The genes in `mask`, or else the most variable, less those that some batch lacks."""
        sample, is_lacking = survey.sample, np.zeros(survey.rows.n_columns, bool)
        batches = sorted(survey.batches().values(), key=len, reverse=True)
        rated = batches[:RATED_BATCHES] or [np.arange(sample.shape[0])]
        rates = np.sort([detection_rates(sample[rows]) for rows in rated], axis=0)
        detection, n_rows = rates[len(rates) // 2], sample.shape[0]
        for rows in batches:
            is_lacking |= absent_genes(sample[rows], detection, rates[-1])
        candidates = np.ones_like(is_lacking) if mask is None else mask
        if is_lacking[candidates].mean() > 1 - MIN_SHARED:
            is_lacking[:] = False
        elif n_lacking := is_lacking[candidates].sum():
            logger.warning("%d genes are zero or NaN throughout some batch, and are left out.", n_lacking)
        counted, used = np.flatnonzero(~is_lacking), np.flatnonzero(candidates & ~is_lacking)
        shared, share = select(sample, counted), np.zeros(len(detection), np.float32)
        if mask is None and len(used) > SHALLOW_GENE_LIMIT:
            used = used[variable_genes(scale.apply(shared), survey.levels[survey.chosen])]
        if not survey.n_negative:
            totals = row_totals(shared)
            share[counted] = 1 / np.where(totals > 0, totals, np.inf) @ filled(shared) / n_rows
        return cls(tuple(map(str, survey.gene_names)), used, counted, share, detection, scale)

    def places(self, names: pd.Index) -> np.ndarray:
        """For each of these genes, its column in a matrix with those `names`, or -1."""
        own, given = pd.Index(self.names, dtype=object), pd.Index(names.astype(str), dtype=object)
        if own.equals(given):
            return np.arange(len(own))
        if own.equals(pd.Index(np.arange(len(own)).astype(str), dtype=object)) and len(own) != len(given):
            raise ValueError(
                f"The model's {len(own)} genes are only numbered, so the {len(given)} genes of the new data "
                "cannot be matched. Give the same columns in the same order, or name the genes and fit again."
            )
        twice = given[given.duplicated()].union(own[own.duplicated()])
        if len(repeated := own[self.used].intersection(given).intersection(twice)):
            raise ValueError(
                f"{len(repeated)} of the model's gene names occur twice, such as {list(repeated[:5])}, "
                "so they cannot be matched. Put the genes in the reference's order, or make the names unique."
            )
        first = np.flatnonzero(~given.duplicated())
        return np.append(first, -1)[given[first].get_indexer(own)]

    def require_coverage(self, is_absent: np.ndarray, given: pd.Index, where: str) -> None:
        if (share := is_absent[self.used].mean()) > 0.5:
            missing = [self.names[gene] for gene in self.used[is_absent[self.used]][:3]]
            raise ValueError(
                f"Only {1 - share:.0%} of the model's {len(self.used)} genes have values in {where}; at "
                f"least 50% are needed. It lacks names like {missing}, and has names like {list(given[:3])}. "
                f"Match by another column with {option('gene_symbols')}, or fit again on the shared genes."
            )


def select(block: Block, columns: np.ndarray) -> Block:
    if np.array_equal(columns, np.arange(block.shape[1])):
        return block
    return block[:, columns] if sparse.issparse(block) else block.take(columns, axis=1)


def detection_rates(block: Block) -> np.ndarray:
    return gene_means(with_values(block, (abs(stored_values(block)) > 0).astype(np.float32)))


def absent_genes(batch: Block, detection: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """The genes that a batch did not measure, given their usual and highest detection in other batches.

    They are NaN throughout, or zero throughout as after an outer join. Zeros count only if genes that
    nearly every kind of cell expresses are among them: a sorted batch lacks markers, but not those.
    """
    n_rows = batch.shape[0]
    is_nan = with_values(batch, np.isnan(stored_values(batch))).sum(axis=0) == n_rows
    is_absent = (detection_rates(batch) == 0) & (highest * n_rows >= MIN_EXPECTED_DETECTIONS) & ~is_nan
    is_common = detection >= np.quantile(detection, 1 - np.clip(COMMON_GENES / len(detection), 0.1, 0.4))
    is_gap = is_absent & is_common & (detection * n_rows >= 3 * MIN_EXPECTED_DETECTIONS)
    has_gaps = is_gap.sum() > max(1, PANEL_GAP * is_common.sum()) or (detection[is_gap] > EVERYWHERE).any()
    return is_nan | is_absent if has_gaps else is_nan


def variable_genes(values: Block, levels: np.ndarray) -> np.ndarray:
    """The genes that vary most within the levels, among log-scale `values`."""
    n_rows, n_genes = values.shape
    is_deep = np.count_nonzero(stored_values(values)) / n_rows >= min(DEEP_GENES, 0.6 * n_genes)
    limit = DEEP_GENE_LIMIT if is_deep else SHALLOW_GENE_LIMIT
    if n_genes <= limit:
        return np.arange(n_genes)
    values, members = filled(values).astype(np.float64), indicator(levels).T.tocsr()
    sums, mean = members @ values, gene_means(values)
    between = 1 / np.maximum(members.sum(axis=1), 1) @ (sums * sums)
    score = (((values * values).sum(axis=0) - between) / n_rows).clip(0)
    if not is_deep and (varies := score > 0).any():
        # Sampling noise ties a sparse gene's variance to its mean: judge it against genes of like mean.
        moments = pd.DataFrame(np.log(np.c_[abs(mean), score] + 1e-9))
        trend = moments[varies].groupby(pd.cut(moments[0][varies], 20), observed=True).median()
        expected = np.exp(np.interp(moments[0], trend[0], trend[1]))
        score = np.where(varies, (score - expected) / np.sqrt(expected), -np.inf)
    return np.sort(np.argsort(-score, kind="stable")[:limit])
