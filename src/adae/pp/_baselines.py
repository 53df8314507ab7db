"""The linear baselines, each writing a layer."""

import numpy as np
from anndata import AnnData

from adae._baselines.batches import MIN_BATCH_ROWS, Batches, centered
from adae._baselines.combat import InseparableError, combat_adjusted
from adae._baselines.hcp import PENALTY, PRIOR_WEIGHT, fit_hcp
from adae._common import DEFAULT_SEED, MAX_VALUES, Keys, Seed, logger
from adae._data.columns import Column, read_columns, require_classes, require_variation
from adae._data.inputs import choose_matrix, require_writable
from adae._data.rows import Rows, dense
from adae._data.separability import cross_table, require_separable
from adae._data.survey import Survey


def center(
    adata: AnnData,
    confounder: Keys,
    *,
    layer: str | None = None,
    categorical: Keys | None = None,
    key_added: str = "center",
    copy: bool = False,
) -> AnnData | None:
    """Give each gene a mean of zero within each batch.

    Rows with no batch, or in a batch of one or two, have the overall mean subtracted instead.

    Parameters
    ----------
    adata
        Normalised expression, at most 250 million values. NaN becomes the gene's corrected mean.
    confounder
        A categorical column of `obs`. With several, each combination of their levels is a batch.
    layer
        The input, in place of `X`.
    categorical
        Columns of numbers to read as categories.
    key_added
        The layer to write.
    copy
        Return a changed copy instead of changing `adata`.

    Returns
    -------
    `None`, or the copy. Writes `layers[key_added]`, dense float32.
    """
    rows = _open(adata, layer, key_added, copy)
    batches = _batches(_confounders(adata, confounder, categorical))
    return _write(adata, centered(_load(rows, adata), batches), key_added, copy)


def standardize(
    adata: AnnData,
    confounder: Keys,
    *,
    layer: str | None = None,
    categorical: Keys | None = None,
    key_added: str = "standardize",
    copy: bool = False,
) -> AnnData | None:
    """Give each gene a mean of zero and a standard deviation of one within each batch.

    A gene that is constant in a batch becomes zero there. Rows with no batch, or in a batch of one or two,
    are scaled by the overall mean and the pooled within-batch standard deviation.

    Parameters
    ----------
    adata, confounder, layer, categorical, key_added, copy
        As in :func:`center`.

    Returns
    -------
    `None`, or the copy. Writes `layers[key_added]`, dense float32.
    """
    rows = _open(adata, layer, key_added, copy)
    batches = _batches(_confounders(adata, confounder, categorical))
    return _write(adata, centered(_load(rows, adata), batches, scale=True), key_added, copy)


def combat(
    adata: AnnData,
    confounder: Keys,
    *,
    protect: Keys | None = None,
    layer: str | None = None,
    categorical: Keys | None = None,
    continuous: Keys | None = None,
    key_added: str = "combat",
    copy: bool = False,
) -> AnnData | None:
    """Match the mean and variance of each gene across batches, by empirical Bayes.

    ComBat with parametric priors: Johnson, Li and Rabinovic (2007), doi:10.1093/biostatistics/kxj037.
    Rows with no batch, or in a batch of one or two, keep their values.

    Parameters
    ----------
    adata, confounder, layer, key_added, copy
        As in :func:`center`.
    protect
        Categorical or continuous columns of `obs` whose linear effects stay. The result has seen them, so
        it cannot be used to score how well they are predicted.
    categorical, continuous
        Columns to read as that kind, whatever their values imply.

    Returns
    -------
    `None`, or the copy. Writes `layers[key_added]`, dense float32 on the scale of the input.
    """
    rows = _open(adata, layer, key_added, copy)
    confounders = _confounders(adata, confounder, categorical, continuous)
    batches = _batches(confounders)
    protected = read_columns(adata.obs, protect, categorical=categorical, continuous=continuous)
    for column in protected:
        require_variation(column, "protected column")
        require_separable(column, confounders)
    _require_room_for(protected)
    try:
        corrected = combat_adjusted(_load(rows, adata), batches, protected)
    except InseparableError:
        tables = "\n".join(cross_table(column, confounders) for column in protected)
        raise ValueError(
            f"Part of protect={protect!r} varies only between the batches of {confounder!r}, as when a label "
            "shares no batch with the others, so ComBat cannot tell it from a batch effect. Drop those rows, "
            f"merge labels, or protect fewer columns.\n{tables}"
        ) from None
    return _write(adata, corrected, key_added, copy)


def hcp(
    adata: AnnData,
    confounder: Keys,
    *,
    n_factors: int | None = None,
    prior_weight: float = PRIOR_WEIGHT,
    penalty: float = PENALTY,
    layer: str | None = None,
    categorical: Keys | None = None,
    continuous: Keys | None = None,
    key_added: str = "hcp",
    rng: Seed = DEFAULT_SEED,
    copy: bool = False,
) -> AnnData | None:
    """Remove hidden factors that a prior ties to the known confounders.

    Hidden covariates with prior: Mostafavi et al. (2013), doi:10.1371/journal.pone.0068141. A missing
    confounder value, or a level with one or two rows, counts as the average of the other rows.

    Parameters
    ----------
    adata, layer, key_added, copy
        As in :func:`center`.
    confounder
        Categorical or continuous columns of `obs`.
    n_factors
        The most factors to remove. By default one for each level and continuous confounder, and 10 more.
    prior_weight
        How closely the factors follow the confounders. A factor that is unrelated to them is removed, in
        part, once it explains more than this share of the variance; at 1 none is.
    penalty
        The ridge penalty on the confounders' weights. A larger one leaves more of their effect.
    categorical, continuous
        Columns to read as that kind, whatever their values imply.
    rng
        A seed or a generator, for the starting point.

    Returns
    -------
    `None`, or the copy. Writes `layers[key_added]`, dense float32 on the scale of the input.
    """
    rows = _open(adata, layer, key_added, copy)
    confounders = _confounders(adata, confounder, categorical, continuous)
    _require_room_for(confounders)
    for column in confounders:
        if column.is_categorical:
            _require_batch_sizes(column.values, [column])
    values = _load(rows, adata)
    model = fit_hcp(
        values, confounders, n_factors=n_factors, prior_weight=prior_weight, penalty=penalty, rng=rng
    )
    return _write(adata, model.apply(values, confounders), key_added, copy)


def _open(adata: AnnData, layer: str | None, key_added: str, copy: bool) -> Rows:
    matrix, _ = choose_matrix(adata, layer)
    require_writable(adata, key_added, None, copy=copy)
    if not isinstance(key_added, str) or key_added == layer:
        raise ValueError(f"key_added={key_added!r} must name a layer other than the input.")
    n_rows, n_genes = matrix.shape
    if n_rows * n_genes > MAX_VALUES:
        raise ValueError(
            f"The result would be dense, with {n_rows:,} rows by {n_genes:,} genes; the limit is "
            f"{MAX_VALUES:,} values. Keep only the variable genes, or use adae.tl.fit, which has no limit."
        )
    return Rows(matrix)


def _require_room_for(columns: list[Column]) -> None:
    for column in columns:
        if column.levels and len(column.levels) * len(column.values) > MAX_VALUES:
            raise ValueError(
                f"{column.name!r} needs a dense design of {len(column.values):,} rows by "
                f"{len(column.levels):,} levels; the limit is {MAX_VALUES:,} values. Merge levels."
            )


def _load(rows: Rows, adata: AnnData) -> np.ndarray:
    """The dense values, once a survey has refused infinite ones and reported NaN."""
    Survey.of(rows, adata.obs_names, adata.var_names, [], np.random.default_rng(DEFAULT_SEED), size=1)
    return rows.map(dense)


def _confounders(
    adata: AnnData, confounder: Keys, categorical: Keys | None, continuous: Keys | None = None
) -> list[Column]:
    columns = read_columns(adata.obs, confounder, categorical=categorical, continuous=continuous)
    if not columns:
        raise ValueError("No confounder is given. Name a column of obs.")
    for column in columns:
        require_variation(column, "confounder")
    return columns


def _batches(confounders: list[Column]) -> Batches:
    require_classes(confounders, "This method", "Use adae.pp.hcp or adae.tl.fit")
    batches = Batches(confounders)
    _require_batch_sizes(batches.codes, confounders)
    return batches


def _require_batch_sizes(codes: np.ndarray, confounders: list[Column]) -> None:
    sizes = np.bincount(codes[codes >= 0])
    small = sizes[sizes < MIN_BATCH_ROWS]
    names = " by ".join(repr(column.name) for column in confounders)
    if len(small) == len(sizes):
        raise ValueError(
            f"None of the {len(sizes)} batches of {names} has the {MIN_BATCH_ROWS} rows that an estimate "
            "needs. Choose a coarser column."
        )
    if len(small):
        message = "%d batches of %s have fewer than %d rows; their %d rows are not corrected for it."
        logger.warning(message, len(small), names, MIN_BATCH_ROWS, small.sum())


def _write(adata: AnnData, corrected: np.ndarray, key_added: str, copy: bool) -> AnnData | None:
    target = adata.copy() if copy else adata
    target.layers[key_added] = corrected
    return target if copy else None
