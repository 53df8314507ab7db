"""`adae.tl.correct`, and the opening of fitted rows that `attribute` shares."""

from dataclasses import replace

import numpy as np
from anndata import AnnData

from adae._common import DEFAULT_SEED, MAX_VALUES, Seed, logger, option, require_key, slot_names
from adae._data.inputs import require_writable
from adae._expression.correction import corrected_values
from adae._mapping.query import Query
from adae._metrics.fits import read_model
from adae._model.model import Model, reads_levels, share_a_space
from adae._runtime import own_state

SAMPLE_ROWS = 20_000


def correct(
    adata: AnnData,
    *,
    reference: AnnData | None = None,
    layer: str | None = None,
    key: str | None = None,
    rng: Seed = DEFAULT_SEED,
    copy: bool = False,
) -> AnnData | None:
    """Remove the confounders' estimated effect from every gene, and keep each row's own variation.

    The effect is estimated among cells in the same state, so it is not misled by the batches' composition.
    The effects of the fit's `protect` and `label` columns stay, as far as the data support them and `obs` has
    them, and a `strength` under 1 removes that share. Test for differential expression on the uncorrected
    data, with the confounders as covariates: a test cannot see the error of this estimate.

    Parameters
    ----------
    adata
        Fitted or transformed rows with the confounder columns; if dense, at most 250 million values.
    reference
        For a transformed query, the fitted AnnData, with all of the query's genes. The query is then brought
        to the average of the reference's batches, and otherwise to the average of its own.
    layer
        The input. By default the slot that the model was fitted on, or `X` if there is no such layer.
    key
        The `key_added` of the fit.
    rng
        A seed or a generator, for the sample of at most about 20,000 rows that the estimate uses.
    copy
        Return a changed copy and leave `adata` as it is.

    Returns
    -------
    `None`, or the copy. Writes `layers["adae_corrected"]`, or `layers[f"{key}_corrected"]`: float32 on the
    scale of the fit's input. Input with no negative value keeps its zeros, and is sparse if it was; counts
    keep each row's sum, proportions stay between 0 and 1, and NaN stays NaN. Cells that were logged in
    another base or at another total come back as most of the fitted rows were, so that all rows compare.
    """
    model, generator = gene_model(adata, key), np.random.default_rng(rng)
    if not removes_something(model):
        raise ValueError(
            f"The model removed nothing (method {model.method!r}, confounders {model.confounders}, strength "
            f"{model.settings.strength:g}). Fit {option('method', 'adae')} with a strength above 0."
        )
    require_writable(adata, key, None, copy=copy)
    for confounder in () if reads_levels(model) else model.confounders:
        require_key(confounder, adata.obs.columns, "obs")
    if layer == (name := f"{slot_names(key)[1]}_corrected") or (layer is None and model.layer == name):
        raise ValueError(f"The result would replace its input, layers[{name!r}]. Rename that layer.")
    with own_state():
        query = open_fitted(adata, model, layer, generator)
        survey = query.source.survey
        if adata.n_obs * adata.n_vars > MAX_VALUES and (not survey.rows.is_sparse or survey.n_negative):
            raise ValueError(
                f"The result would be dense, with {adata.n_obs:,} rows by {adata.n_vars:,} genes; the limit "
                f"is {MAX_VALUES:,} values. Give a sparse matrix without negative values, or fewer rows."
            )
        if reference is None and not any(column.varies for column in query.confounders):
            raise ValueError(
                f"All {adata.n_obs} rows have the same {model.confounders}, so no effect can be estimated "
                f"from these rows alone. Give the fitted data as {option('reference')}."
            )
        pairs = zip(model.design.variables, query.confounders, strict=True)
        if reference is None and any(len(own.levels or ()) < len(v.levels or ()) for v, own in pairs):
            logger.warning(
                "These rows lack some of the model's batches and are brought to the average of their own. "
                "Give the fitted data as %s to bring them to its average.",
                option("reference"),
            )
        anchor = None if reference is None else _open_reference(reference, query, layer, key, generator)
        corrected = corrected_values(query, anchor, generator)
    adata = adata.copy() if copy else adata
    adata.layers[name] = corrected
    return adata if copy else None


def gene_model(adata: AnnData, key: str | None) -> Model:
    """The model in `adata`, which must have been fitted on genes."""
    model = read_model(adata, key)
    if model.obsm is not None:
        raise ValueError(
            f"The model was fitted on obsm[{model.obsm!r}] and knows nothing of genes. Fit on X or a layer."
        )
    return model


def removes_something(model: Model) -> bool:
    return model.method != "autoencoder" and bool(model.confounders) and model.settings.strength > 0


def open_fitted(adata: AnnData, model: Model, layer: str | None, rng: np.random.Generator) -> Query:
    """Rows whose levels the model knows. One that reads no confounder can take on any."""
    query = Query.open(adata, model, layer, rng, is_mapped=True, size=SAMPLE_ROWS)
    if query.confounders and not reads_levels(model):
        return replace(query, model=replace(model, design=model.design.extend(query.confounders)[0]))
    for column, codes in zip(query.confounders, query.codes(), strict=True):
        if column.levels and len(unseen := np.unique(column.values[column.known & (codes < 0)])):
            raise ValueError(
                f"The model has not seen the levels {[column.levels[code] for code in unseen[:5]]} of "
                f"{column.name!r}. Run adae.tl.transform on these rows first; a new batch needs 3 rows."
            )
    return query


def _open_reference(
    reference: AnnData, query: Query, layer: str | None, key: str | None, rng: np.random.Generator
) -> Query:
    if not share_a_space(gene_model(reference, key), query.model):
        raise ValueError("The reference holds another model. Run adae.tl.transform(query, reference) first.")
    anchor = open_fitted(reference, query.model, layer if layer in reference.layers else None, rng)
    names, own = anchor.source.survey.gene_names, query.source.survey.gene_names
    if not names.equals(own) and len(unmatched := own.difference(names).union(names[names.duplicated()])):
        raise ValueError(
            f"{len(unmatched)} genes, such as {list(unmatched[:5])}, are absent from the reference or twice "
            "in it. Keep the genes that both have, with unique names."
        )
    return anchor
