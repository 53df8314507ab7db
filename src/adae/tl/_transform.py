"""`adae.tl.transform` and `adae.tl.transfer_labels`."""

import os
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from adae._common import DEFAULT_SEED, Seed, logger, option, require_key, slot_names
from adae._data.columns import level_name, read_column, without_level
from adae._data.groups import group_means
from adae._data.inputs import require_writable
from adae._data.rows import Rows
from adae._mapping.annotation import Annotation
from adae._mapping.query import Query
from adae._mapping.scoring import embed_and_score
from adae._model import files
from adae._model.model import Model, embed_block, projection, reads_levels, share_a_space
from adae._numerics.linear import CPU, MIN_CLUSTER_ROWS
from adae._options import Composition, require_composition
from adae._runtime import Device, choose_device, own_state
from adae.tl._slots import novelty_key, write_result

Reference: TypeAlias = AnnData | Model | str | os.PathLike[str]


def transform(
    query: AnnData,
    reference: Reference,
    *,
    composition: Composition = "unknown",
    known: str | None = None,
    gene_symbols: str | None = None,
    layer: str | None = None,
    key: str | None = None,
    rng: Seed = DEFAULT_SEED,
    device: Device = None,
    copy: bool = False,
) -> AnnData | None:
    """Embed new rows in a fitted model's space, without refitting, and score how novel each is.

    A row of a known batch embeds as it would have in the reference. An unseen batch is aligned to the
    reference from its own rows, so give all of them in one call. Genes are matched by name.

    Parameters
    ----------
    query
        The new rows, as counts or log values like the reference. Without the batch column they are one
        unseen batch. METCC, `method="autoencoder"` and `preset="paper"` need no confounder.
    reference
        A fitted AnnData, a :class:`adae.Model`, or the path of a model file, fitted h5ad file or zarr folder.
    composition
        `"reference"` takes an unseen cohort to have the reference's case mix, and centres it in full.
        `"unknown"` leaves the part of its mean that another case mix would explain. Cells need neither.
    known
        An `obs` column that gives the protected label of some rows, such as controls. An unseen batch is
        aligned on them; with the model in `query`, its later samples can come singly.
    gene_symbols
        Match genes by this `var` column, and not by `var_names`.
    layer
        The query's input. By default the slot that the model was fitted on, or `X` if the query has no
        such layer.
    key
        The `key_added` of the fit, under which the model is read and the result written.
    rng
        A seed or a generator, for the sample that aligns a large unseen batch.
    device
        Where to embed, as in :func:`fit`.
    copy
        Return a changed copy and leave `query` as it is.

    Returns
    -------
    `None`, or the copy. Writes `obsm["X_adae"]`; `obs["adae_novelty"]`, from 0 for a row like the
    reference's to 1 for one unlike any; and in `uns["adae"]` the model with the query's batches added.
    The reference does not change.
    """
    require_composition(composition)
    model, generator, device = _as_model(reference, key), np.random.default_rng(rng), choose_device(device)
    if known is not None and not reads_levels(model):
        raise ValueError(
            f"{option('known')} aligns a batch, but this model reads no confounder. Leave it out."
        )
    for name in model.confounders if known is not None else ():
        require_key(name, query.obs.columns, "obs, which must name the site that is calibrated")
    model = replace(model, gene_symbols=gene_symbols)
    with own_state():
        opened = Query.open(query, model, layer, generator)
        require_writable(query, key, model.obsm if layer is None else None, copy=copy)
        labels = None
        if known is not None:
            labels = read_column(without_level(query.obs, [known], model.unlabelled), known, True)
        opened = opened.aligned(composition, labels, generator, MIN_CLUSTER_ROWS)
        embedding, novelty = embed_and_score(opened, device, generator)
        if getattr(projection(model), "axis_variances", None) is not None and opened.has_unseen_levels():
            # The effect of one or two samples would be those samples, so it is used but never stored.
            lone = opened.aligned(composition, labels, generator, 1)
            embedding = lone.source.map(partial(embed_block, lone.model, CPU), *lone.codes())
        survey, fingerprints = opened.source.survey, model.fingerprints
        was_seen = (
            fingerprints is not None
            and np.isin(survey.rows.map(opened.source.read.fingerprints), fingerprints).any()
        )
    if len(poor := np.flatnonzero(group_means(novelty > 0.5, survey.levels) > 0.5)):
        logger.warning(
            "Most rows fit the reference badly in %d of the batches (%s), so their place and labels are "
            "doubtful. Check their scale and genes, and that no new batch bears a reference batch's name.",
            len(poor),
            "; ".join(map(survey.name, poor[:5])),
        )
    seen = [*(model.labels if was_seen else ()), *([known] if known else [])]
    return write_result(query, embedding, opened.model, key, supervised_by=seen, novelty=novelty, copy=copy)


def transfer_labels(
    query: AnnData,
    reference: Reference,
    label: str,
    *,
    composition: Composition = "unknown",
    known: str | None = None,
    gene_symbols: str | None = None,
    key: str | None = None,
    rng: Seed = DEFAULT_SEED,
    copy: bool = False,
) -> AnnData | None:
    """Give each query row the label of its neighbours in the reference.

    The 15 nearest labelled rows vote, or in a model as many centroids; near ones and rare labels weigh
    more. At most 20,000 reference rows take part, drawn so that rare labels stay. :func:`transform` runs
    first, unless the query is already in the reference's space and none of its options is given.

    Parameters
    ----------
    query
        The new rows.
    reference
        A fitted AnnData with `obs[label]`, a :class:`adae.Model` that carries that label, or the path of
        either. Rows without a label do not vote.
    label
        The column to transfer.
    composition, known, gene_symbols, key, rng, copy
        As in :func:`transform`.

    Returns
    -------
    `None`, or the copy. Writes `obs[f"{label}_predicted"]` and `obs[f"{label}_confidence"]`: how often such
    a vote was right in batches left out of the reference, times one less the row's novelty.
    """
    model, (embedding_key, model_key) = _as_model(reference, key), slot_names(key)
    require_writable(query, key, None, copy=copy)
    if not isinstance(reference, AnnData | Model):
        reference = files.read_annotated(reference, embedding_key) or model
    with own_state():
        annotation = _annotation(reference, model, label, key, np.random.default_rng(rng))
    result = query.copy() if copy else query
    is_mapped = (
        embedding_key in query.obsm and model_key in query.uns and novelty_key(key) in query.obs.columns
    )
    is_plain = composition == "unknown" and known is None and gene_symbols is None
    if not (is_mapped and is_plain and share_a_space(Model.from_anndata(query, key=key), model)):
        transform(
            result, model, composition=composition, known=known, gene_symbols=gene_symbols, key=key, rng=rng
        )

    with own_state():
        winners, chances = Rows(result.obsm[embedding_key]).map(lambda block: np.c_[annotation.vote(block)]).T
    # The reference's own values as categories, so that predictions compare equal to its labels.
    own = pd.unique(np.asarray(reference.obs[label])) if isinstance(reference, AnnData) else ()
    values = {level_name(value): value for value in own}
    categories = pd.Index([values.get(level, level) for level in annotation.levels])
    if categories.inferred_type.startswith("mixed"):
        categories = pd.Index(annotation.levels)
    result.obs[f"{label}_predicted"] = pd.Categorical.from_codes(winners.astype(int), categories)
    novelty = np.nan_to_num(np.asarray(result.obs[novelty_key(key)]))
    result.obs[f"{label}_confidence"] = (chances * (1 - novelty)).astype(np.float32)
    return result if copy else None


def _as_model(reference: Reference, key: str | None) -> Model:
    if isinstance(reference, Model):
        return reference
    if isinstance(reference, AnnData):
        return Model.from_anndata(reference, key=key)
    return Model.load(reference, key=key)


def _annotation(
    reference: Reference, model: Model, label: str, key: str | None, rng: np.random.Generator
) -> Annotation:
    carried = {annotation.name: annotation for annotation in model.annotations}
    if isinstance(reference, AnnData) and (label in reference.obs.columns or label not in carried):
        return Annotation.of(reference, label, model.design, model.unlabelled, key, rng)
    if label not in carried:
        raise ValueError(
            f"The model carries no label {label!r} (it has {list(carried)}). Give the fitted data as the "
            f"reference, or make the model with {option('labels', label)}."
        )
    return carried[label]
