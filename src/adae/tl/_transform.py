"""`adae.tl.transform` and `adae.tl.transfer_labels`."""

from __future__ import annotations

import os
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from sklearn.neighbors import KNeighborsClassifier

from adae._common import DEFAULT_SEED, Seed, logger, require_key, slot_names
from adae._core.embedding import block_threads, choose_device, embed, own_torch_state
from adae._core.mapping import with_unseen_levels
from adae._core.sampling import sample_rows
from adae._data.columns import level_name, read_column
from adae._data.inputs import choose_matrix, require_writable
from adae._data.rows import Rows
from adae._data.survey import survey
from adae._model.model import Model
from adae.tl._slots import model_confounders, write_result

Reference: TypeAlias = AnnData | Model | str | os.PathLike[str]

SCALE_CHECK_ROWS = 200
VOTING_ROWS, N_VOTERS = 20_000, 15


def transform(
    query: AnnData,
    reference: Reference,
    *,
    layer: str | None = None,
    key: str | None = None,
    rng: Seed = DEFAULT_SEED,
    device: str | torch.device | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Embed new rows in a fitted model's space, without refitting.

    A row of a known batch embeds as it would have in the reference. An unseen batch is aligned to the
    reference from its own rows, so give all of them in one call. Genes are matched by name.

    Parameters
    ----------
    query
        The new rows, on the reference's scale, with its confounder columns. METCC, `method="autoencoder"`
        and `preset="paper"` need none.
    reference
        A fitted AnnData, a :class:`adae.Model`, or the path of a model file or fitted h5ad file.
    layer
        The query's input. By default the slot that the model was fitted on, or `X` if the query has no
        such layer.
    key
        The `key_added` of the fit, under which the model is read and the result written.
    rng
        A seed or a generator, for the sample that aligns a large unseen batch.
    device
        Where to embed: by default CUDA if there is one.
    copy
        Return a changed copy and leave `query` as it is.

    Returns
    -------
    `None`, or the copy. Writes `obsm["X_adae"]`, and in `uns["adae"]` the model with the query's batches
    added. The reference does not change.
    """
    model = _as_model(reference, key)
    obsm = model.obsm if layer is None else None
    if layer is None and model.layer is not None and model.layer in getattr(query, "layers", ()):
        layer = model.layer
    matrix, names = choose_matrix(query, layer, obsm)
    require_writable(query, key, obsm, copy=copy)
    rows = Rows(matrix, block_threads())
    if obsm is not None and rows.n_columns != len(model.genes.names):
        raise ValueError(
            f"obsm[{obsm!r}] has {rows.n_columns} columns, but the model reads {len(model.genes.names)}."
        )
    read, device = model.genes.reader(names), choose_device(device)
    confounders = [] if model.adjustment is None else model_confounders(query, model)
    for column in confounders:
        if n_missing := int((~column.known).sum()):
            logger.warning(
                "%d rows have no value for %r and are not corrected for it.", n_missing, column.name
            )

    with own_torch_state():
        surveyed = survey(rows, names, np.linspace(0, rows.n_rows - 1, SCALE_CHECK_ROWS).astype(int))
        if obsm is None:
            model.genes.scale.require_same(read.shared(surveyed.sample))
        surveyed.require_fit_for(model.genes.scale)
        values: list[np.ndarray] = []
        if confounders:
            model, values = with_unseen_levels(model, rows, read, confounders, np.random.default_rng(rng))
        embedding = embed(model, rows, read, values, device)
    was_seen = (
        model.fingerprints is not None and np.isin(rows.map(read.fingerprints), model.fingerprints).any()
    )
    return write_result(
        query, embedding, model, key, supervised_by=model.labels if was_seen else (), copy=copy
    )


def transfer_labels(
    query: AnnData,
    reference: AnnData,
    label: str,
    *,
    key: str | None = None,
    rng: Seed = DEFAULT_SEED,
    copy: bool = False,
) -> AnnData | None:
    """Give each query row the label of its neighbours in the reference.

    The 15 nearest labelled rows vote, weighted by inverse distance. At most 20,000 reference rows take
    part, drawn so that rare labels stay. :func:`transform` runs first unless the query is already in the
    reference's space.

    Parameters
    ----------
    query
        The new rows.
    reference
        A fitted AnnData with `obs[label]`; rows without a label do not vote.
    label
        The `obs` column to transfer.
    key
        The `key_added` of the fit.
    rng
        A seed or a generator.
    copy
        Return a changed copy and leave `query` as it is.

    Returns
    -------
    `None`, or the copy. Writes `obs[f"{label}_predicted"]` and `obs[f"{label}_confidence"]`, the winner's
    share of the vote. A population that the reference lacks still gets its nearest label.
    """
    if not isinstance(reference, AnnData):
        raise TypeError(
            "The reference must be the fitted AnnData: a model alone holds no rows and no labels."
        )
    model, (embedding_key, model_key) = Model.from_anndata(reference, key=key), slot_names(key)
    require_key(embedding_key, reference.obsm, "the reference's obsm")
    column = read_column(reference.obs, label, is_categorical=True)
    if not column.known.any():
        raise ValueError(f"No reference row has a value for {label!r}.")
    require_writable(query, key, None, copy=copy)
    result = query.copy() if copy else query
    is_mapped = embedding_key in query.obsm and model_key in query.uns
    if not (is_mapped and _share_a_space(Model.from_anndata(query, key=key), model)):
        transform(result, model, key=key, rng=rng)

    voters = np.flatnonzero(column.known)
    voters = voters[sample_rows(column.values[voters], VOTING_ROWS, np.random.default_rng(rng))]
    classifier = KNeighborsClassifier(min(N_VOTERS, len(voters)), weights="distance", algorithm="brute")
    classifier.fit(Rows(reference.obsm[embedding_key]).take(voters), column.values[voters])

    def vote(block: np.ndarray) -> np.ndarray:
        shares = classifier.predict_proba(block)
        return np.stack([classifier.classes_[shares.argmax(axis=1)], shares.max(axis=1)], axis=1)

    winners, confidence = Rows(result.obsm[embedding_key]).map(vote).T
    # The reference's own values as categories, so that predictions compare equal to its labels.
    own = {level_name(value): value for value in pd.unique(np.asarray(reference.obs[label]))}
    categories = pd.Index([own[level] for level in column.levels or ()])
    if categories.inferred_type.startswith("mixed"):
        categories = pd.Index(column.levels)
    result.obs[f"{label}_predicted"] = pd.Categorical.from_codes(winners.astype(int), categories)
    result.obs[f"{label}_confidence"] = confidence.astype(np.float32)
    return result if copy else None


def _as_model(reference: Reference, key: str | None) -> Model:
    if isinstance(reference, Model):
        return reference
    if isinstance(reference, AnnData):
        return Model.from_anndata(reference, key=key)
    return Model.load(reference, key=key)


def _share_a_space(one: Model, other: Model) -> bool:
    return np.array_equal(one.encoder.weights[0], other.encoder.weights[0])
