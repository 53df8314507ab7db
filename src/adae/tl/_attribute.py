"""`adae.tl.attribute` and `adae.tl.attribute_difference`."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from adae._common import DEFAULT_SEED, Seed, logger
from adae._data.design import joint_levels
from adae._data.inputs import checked_mask, require_writable
from adae._data.rows import BLOCK_VALUES, dense, gene_means, stored_values, with_values
from adae._expression.attribution import (
    affordable_pairs,
    along_the_change,
    draw_baselines,
    expected_gradients,
)
from adae._expression.correction import Correction, corrections
from adae._expression.effects import Shifts
from adae._expression.stored import write_attributions
from adae._extras import import_extra
from adae._mapping.query import Query
from adae._model.model import reads_levels
from adae._runtime import own_state
from adae.tl._correct import gene_model, open_fitted, removes_something

CONTINUOUS_BINS, ROWS_PER_BIN = 10, 10


def attribute(
    adata: AnnData,
    *,
    layer: str | None = None,
    key: str | None = None,
    rng: Seed = DEFAULT_SEED,
    copy: bool = False,
) -> AnnData | None:
    """Score how much each gene drives each latent dimension, and how far the confounders moved it.

    Expected gradients split the change in a dimension between two rows among the genes. A gene's score is
    its part times the whole change, averaged over at most 256 random pairs, so a column sums to the mean
    squared change. Both rows of a pair come from one batch. Needs captum.

    Parameters
    ----------
    adata
        Fitted or transformed rows, of any number.
    layer
        The input. By default the slot that the model was fitted on, or `X` if there is no such layer.
    key
        The `key_added` of the fit, which also takes the place of `adae` in the names written.
    rng
        A seed or a generator, for the rows and their baselines.
    copy
        Return a changed copy and leave `adata` as it is.

    Returns
    -------
    `None`, or the copy. Writes `varm["adae_attribution"]`, genes by latent dimensions, zero for genes that
    the model does not use. If the model removed a confounder that varies among these rows, also writes
    `var["adae_moved"]`: for every gene, the root mean square of that effect on the log scale.
    """
    model, generator = gene_model(adata, key), np.random.default_rng(rng)
    require_writable(adata, key, None, copy=copy)
    import_extra("captum.attr", "explain")
    if adata.n_obs < 2:
        raise ValueError(f"Attributions compare rows with each other, but there are only {adata.n_obs}.")
    with own_state():
        query, everyone = open_fitted(adata, model, layer, generator), np.arange(adata.n_obs)
        importance = _summarised(query, everyone, everyone, along_the_change, generator)
        has_effects = removes_something(model) and any(column.varies for column in query.confounders)
        moved = [_moved(query, band) for band in corrections(query, None, generator)] if has_effects else None
    adata = adata.copy() if copy else adata
    write_attributions(adata, key, importance, None if moved is None else np.concatenate(moved))
    return adata if copy else None


def attribute_difference(
    adata: AnnData,
    rows: ArrayLike,
    baseline: ArrayLike,
    *,
    layer: str | None = None,
    key: str | None = None,
    rng: Seed = DEFAULT_SEED,
) -> pd.DataFrame:
    """Split the difference in the embedding between two sets of rows among the genes, with signs.

    At most 256 pairs are drawn, each of one of `rows` and a `baseline` row of its batch. Each column sums to
    the pairs' mean difference in that dimension. Needs captum.

    Parameters
    ----------
    adata, layer, key, rng
        As in :func:`attribute`.
    rows, baseline
        Boolean masks over the rows, such as `adata.obs["cell_type"] == "beta"`.

    Returns
    -------
    Mean expected gradients, genes by latent dimensions. Writes nothing.
    """
    model, generator = gene_model(adata, key), np.random.default_rng(rng)
    chosen, others = _row_numbers(adata, rows, "rows"), _row_numbers(adata, baseline, "baseline")
    with own_state():
        query = open_fitted(adata, model, layer, generator)
        signed = _summarised(query, chosen, others, np.positive, generator)
    return pd.DataFrame(signed, index=adata.var_names)


def distance_by_gene(
    adata: AnnData, key: str | None, rng: Seed
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A function from two masks of rows to each gene's part of the squared distance between their means."""
    generator = np.random.default_rng(rng)
    with own_state():
        query = open_fitted(adata, gene_model(adata, key), None, generator)

    @own_state()
    def parts(rows: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        chosen, others = _row_numbers(adata, rows, "rows"), _row_numbers(adata, baseline, "baseline")
        return _summarised(query, chosen, others, np.positive, generator, one_axis=True)[:, 0]

    return parts


def _moved(query: Query, correction: Correction) -> np.ndarray:
    """For each gene, the root mean square of the whole effect on the log scale, over a sample of the rows."""
    survey, is_shifted = query.source.survey, isinstance(correction.effects, Shifts)
    n_parts = survey.sample.shape[0] * survey.sample.shape[1] // BLOCK_VALUES * is_shifted + 1
    squares = np.zeros(survey.rows.n_columns, np.float32)[correction.genes]
    aligned = [values[survey.chosen] for values in (survey.levels, *query.codes())]
    for part in np.array_split(np.arange(len(survey.chosen)), min(n_parts, len(survey.chosen))):
        before, after = correction.on_log_scale(survey.sample[part], *(values[part] for values in aligned))
        change = after - before
        squares += gene_means(with_values(change, np.square(stored_values(change)))) * len(part)
    return np.sqrt(squares / len(survey.chosen)) / query.model.settings.share_removed


def _row_numbers(adata: AnnData, mask: ArrayLike, name: str) -> np.ndarray:
    return np.flatnonzero(checked_mask(mask, name, adata.n_obs, "rows"))


def _summarised(
    query: Query,
    rows: np.ndarray,
    candidates: np.ndarray,
    measure: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
    *,
    one_axis: bool = False,
) -> np.ndarray:
    """All genes by latent dimensions: the mean `measure` of the attributions of a sample of `rows`."""
    model, source = query.model, query.source
    columns = query.confounders if reads_levels(model) else []
    n_bins = int(np.clip(len(candidates) // ROWS_PER_BIN, 1, CONTINUOUS_BINS))
    levels = joint_levels(columns, query.adata.n_obs, n_bins)
    has_baseline = np.isin(levels[rows], levels[candidates])
    if not has_baseline.any():
        raise ValueError(
            f"No baseline row shares its {model.confounders} with a chosen row, so the difference cannot be "
            "told from the confounders' effect. Choose sets that occur in the same batches."
        )
    if not has_baseline.all():
        logger.warning("%d rows have no baseline row in their batch and are left out.", (~has_baseline).sum())
    n_pairs = min(affordable_pairs(model), int(has_baseline.sum()) * len(candidates))
    rows = np.resize(rng.permutation(rows[has_baseline]), n_pairs)
    pairs = np.r_[rows, draw_baselines(levels, rows, candidates, rng)]
    needed, places = np.unique(pairs, return_inverse=True)
    values, baselines = np.split(dense(source.take(needed))[places], 2)
    confounders = [codes[rows] for codes in query.codes()[: len(columns)]]
    by_dimension = expected_gradients(model, values, baselines, confounders, one_axis=one_axis)
    used = np.stack([measure(attributions).mean(axis=0) for attributions in by_dimension], axis=1)
    result = np.zeros((query.adata.n_vars, used.shape[1]), np.float32)
    places = source.read.places[model.genes.used]
    result[places[places >= 0]] = used[places >= 0]
    return result
