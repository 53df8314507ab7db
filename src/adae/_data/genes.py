"""Which genes a model reads, and finding them by name in new data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from adae._common import logger
from adae._data.groups import indicator
from adae._data.rows import Block, dense, stored_values, with_values
from adae._data.scale import DEEP_GENES, Scale, row_totals

SHALLOW_GENE_LIMIT, DEEP_GENE_LIMIT = 2000, 5000
MIN_COVERAGE = 0.5


@dataclass(frozen=True)
class Genes:
    """The training matrix's genes, those `used`, and each one's `share` of a row's total."""

    names: tuple[str, ...]
    used: np.ndarray
    share: np.ndarray
    scale: Scale
    standardize_rows: bool

    def reader(self, names: pd.Index | None = None) -> Reader:
        """A reader for a matrix with these gene names; by default, for the training matrix."""
        own = pd.Index(self.names, dtype=object)
        given = own if names is None else pd.Index(names.astype(str), dtype=object)
        if own.equals(given):
            return Reader(self, self.used, np.ones(len(self.used), bool), None, 1.0)
        _require_unambiguous(own[self.used], own, given)
        first = np.flatnonzero(~given.duplicated())
        places = np.append(first, -1)[given[first].get_indexer(own)]
        present = places[self.used] >= 0
        _require_coverage(present, own[self.used], given)
        counted = given.isin(own)
        covered = float(self.share[places >= 0].sum() / self.share.sum()) if self.share.any() else 1.0
        columns = places[self.used][present]
        return Reader(self, columns, present, None if counted.all() else np.flatnonzero(counted), covered)


@dataclass(frozen=True)
class Reader:
    """Turns raw blocks of one matrix into log-scale values of the used genes that are `present` in it."""

    genes: Genes
    columns: np.ndarray
    present: np.ndarray
    counted: np.ndarray | None
    covered: float

    def __call__(self, block: Block) -> Block:
        scale, values = self.genes.scale, _select(block, self.columns)
        if scale.total is not None:
            # Extra genes must not dilute a row, nor missing ones inflate it.
            values = scale.apply(values, row_totals(self.shared(block)) / self.covered)
        if self.genes.standardize_rows:
            values = np.ma.masked_invalid(dense(values))
            values = (values - values.mean(axis=1, keepdims=True)) / (
                values.std(axis=1, keepdims=True) + 1e-12
            )
            return values.astype(np.float32).filled(np.nan)
        return values

    def shared(self, block: Block) -> Block:
        """The raw values of all genes that the training matrix had too."""
        return block if self.counted is None else block[:, self.counted]

    def fingerprints(self, block: Block) -> np.ndarray:
        """A 64-bit hash of each raw row, by which a supervised model knows its training rows."""
        values = sparse.csr_array(_select(block, self.columns))
        bits = (np.nan_to_num(values.data) + np.float32(0)).view(np.uint32).astype(np.uint64)
        bits *= np.uint64(0x9E3779B97F4A7C15)
        keys = np.random.PCG64(0).random_raw(len(self.present)) | np.uint64(1)
        return with_values(values, bits ^ (bits >> np.uint64(32))) @ keys[self.present]


def _select(block: Block, columns: np.ndarray) -> Block:
    if np.array_equal(columns, np.arange(block.shape[1])):
        return block
    return block[:, columns] if sparse.issparse(block) else block.take(columns, axis=1)


def gene_shares(block: Block) -> np.ndarray:
    """Each gene's mean share of a row's total."""
    totals = row_totals(block)
    weights = np.divide(1 / len(totals), totals, out=np.zeros(len(totals)), where=totals > 0)
    return weights.astype(np.float32) @ with_values(block, np.nan_to_num(stored_values(block)))


def variable_genes(values: Block, levels: np.ndarray) -> np.ndarray:
    """The genes that vary most within the levels, among log-scale `values`."""
    n_rows, n_genes = values.shape
    detected = np.count_nonzero(stored_values(values)) / n_rows
    is_deep = detected >= min(DEEP_GENES, 0.6 * n_genes)
    limit = DEEP_GENE_LIMIT if is_deep else SHALLOW_GENE_LIMIT
    if n_genes <= limit:
        return np.arange(n_genes)
    mean, score = _within_level_moments(values, levels)
    if not is_deep and (varies := score > 0).any():
        # Sampling noise ties a sparse gene's variance to its mean: judge it against genes of like mean.
        moments = pd.DataFrame(np.log(np.c_[abs(mean), score] + 1e-9))
        trend = moments[varies].groupby(pd.cut(moments[0][varies], 20), observed=True).median()
        expected = np.exp(np.interp(moments[0], trend[0], trend[1]))
        score = np.where(varies, (score - expected) / np.sqrt(expected), -np.inf)
    return np.sort(np.argsort(-score, kind="stable")[:limit])


def _within_level_moments(values: Block, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's mean and pooled variance, over the values that are not NaN."""
    members = indicator(np.unique(levels, return_inverse=True)[1]).T.tocsr().astype(np.float64)
    stored = stored_values(values)
    filled = with_values(values, np.nan_to_num(stored))
    counts = members.sum(axis=1)[:, None]
    if np.isnan(stored).any():
        counts = counts - dense(members @ with_values(values, np.isnan(stored)))
    sums = dense(members @ filled)
    squares = np.ones(len(levels)) @ with_values(values, np.square(stored_values(filled), dtype=np.float64))
    total = np.maximum(counts.sum(axis=0), 1)
    variance = (squares - (sums**2 / np.maximum(counts, 1)).sum(axis=0)) / total
    return sums.sum(axis=0) / total, variance.clip(0)


def _require_unambiguous(used: pd.Index, own: pd.Index, given: pd.Index) -> None:
    repeated = used.intersection(given).intersection(given[given.duplicated()].union(own[own.duplicated()]))
    if len(repeated):
        raise ValueError(
            f"{len(repeated)} of the model's gene names occur twice, such as {list(repeated[:5])}, "
            "so they cannot be matched. Put the genes in the reference's order, or make the names unique."
        )


def _require_coverage(present: np.ndarray, used: pd.Index, given: pd.Index) -> None:
    found = f"{present.sum()} of the model's {len(used)} genes ({present.mean():.0%}) are in the new data"
    if present.mean() < MIN_COVERAGE:
        raise ValueError(
            f"Only {found}; at least {MIN_COVERAGE:.0%} are needed. The model has names like "
            f"{list(used[~present][:3])}, the new data like {list(given[:3])}. Set var_names to the "
            "same kind of name (symbols or Ensembl IDs), or fit again on the genes that both have."
        )
    if not present.all():
        logger.warning("%s; the others are filled with the reference mean.", found)
