"""`adae.tl.correct`, and the estimate of gene-level effects that `attribute` shares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from adae._common import DEFAULT_SEED, MAX_VALUES, Seed, logger, require_key, slot_names
from adae._core.correction import Correction, Observed, States, estimate
from adae._core.embedding import block_threads, own_torch_state
from adae._core.preparation import POOL_ROWS_PER_LEVEL
from adae._core.sampling import sample_rows
from adae._data.columns import Column, read_column
from adae._data.design import joint_levels
from adae._data.genes import Reader
from adae._data.inputs import choose_matrix, require_writable
from adae._data.rows import BLOCK_VALUES, Block, Rows, dense, stack
from adae._data.scale import row_totals
from adae._data.survey import rows_within_budget, survey
from adae._model.model import Model
from adae.tl._slots import model_confounders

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
    """Subtract the confounders' estimated effect from every gene, and keep each row's own variation.

    The effect is estimated among rows in the same state, so it may differ between populations and is not
    misled by the batches' composition. The fit's `protect` columns stay where `obs` has them, and a
    `strength` under 1 removes that share. Test for differential expression on the uncorrected data, with
    the confounders as covariates: a test cannot see the error of this estimate.

    Parameters
    ----------
    adata
        Fitted or transformed rows with the confounder columns; at most 250 million values.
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
    `None`, or the copy. Writes `layers["adae_corrected"]`, or `layers[f"{key}_corrected"]`: dense float32
    on the input's scale. Input with no negative value gives none, and NaN stays NaN.
    """
    model, generator = gene_model(adata, key), np.random.default_rng(rng)
    if not removes_something(model):
        raise ValueError(
            f"The model removed nothing (method={model.method!r}, confounders={model.confounders}, "
            f"strength={model.settings.strength:g}). Fit method='adae' with a strength above 0."
        )
    require_writable(adata, key, None, copy=copy)
    for confounder in model.confounders:
        require_key(confounder, adata.obs.columns, "obs")
    if layer == (name := f"{slot_names(key)[1]}_corrected") or (layer is None and model.layer == name):
        raise ValueError(f"The result would replace its input, layers[{name!r}]. Rename that layer.")
    if adata.n_obs * adata.n_vars > MAX_VALUES:
        raise ValueError(
            f"The result would be dense, with {adata.n_obs:,} rows by {adata.n_vars:,} genes; the limit is "
            f"{MAX_VALUES:,} values. Correct a subset of the rows, or use the embedding."
        )
    with own_torch_state():
        source = Source.open(adata, model, layer, generator)
        if reference is None and not source.varies():
            raise ValueError(
                f"All {adata.n_obs} rows have the same {model.confounders}, so no effect can be estimated "
                "from these rows alone. Give the fitted AnnData as reference=."
            )
        anchor = None if reference is None else _open_reference(reference, source, layer, key, generator)
        if anchor is None and source.lacks_levels():
            logger.warning(
                "These rows lack some of the model's batches and are brought to the average of their own. "
                "Give the fitted AnnData as reference= to bring them to its average."
            )
        correction, _ = gene_effects(source, anchor, generator)
        corrected = source.rows.map(
            partial(_correct_block, model, source.read, source.states, correction), *source.confounders
        )
    adata = adata.copy() if copy else adata
    adata.layers[name] = corrected
    return adata if copy else None


def gene_model(adata: AnnData, key: str | None) -> Model:
    """The model in `adata`, which must have been fitted on genes."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"Expected a fitted AnnData, not {type(adata).__name__}.")
    model = Model.from_anndata(adata, key=key)
    if model.obsm is not None:
        raise ValueError(
            f"The model was fitted on obsm[{model.obsm!r}] and knows nothing of genes. Fit on X or a layer."
        )
    return model


def removes_something(model: Model) -> bool:
    return model.method != "autoencoder" and bool(model.confounders) and model.settings.strength > 0


@dataclass(frozen=True)
class Source:
    """An AnnData as its model reads it: checked rows, `confounders` in its design, and a raw `sample`."""

    adata: AnnData
    model: Model
    rows: Rows
    read: Reader
    confounders: list[np.ndarray]
    chosen: np.ndarray
    sample: Block
    has_floor: bool

    @classmethod
    def open(cls, adata: AnnData, model: Model, layer: str | None, rng: np.random.Generator) -> Source:
        if layer is None and model.layer is not None and model.layer in adata.layers:
            layer = model.layer
        matrix, names = choose_matrix(adata, layer)
        rows, read = Rows(matrix, block_threads()), model.genes.reader(names)
        columns = known_confounders(adata, model)
        levels = joint_levels(columns, rows.n_rows)
        budget = rows_within_budget(rows.take(np.arange(min(64, rows.n_rows))))
        size = max(min(SAMPLE_ROWS, budget), min(POOL_ROWS_PER_LEVEL * (int(levels.max()) + 1), 4 * budget))
        chosen = sample_rows(levels, size, rng)
        surveyed = survey(rows, names, chosen)
        model.genes.scale.require_same(read.shared(surveyed.sample))
        surveyed.require_fit_for(model.genes.scale)
        values = [column.values for column in columns]
        return cls(adata, model, rows, read, values, chosen, surveyed.sample, not surveyed.n_negative)

    @property
    def states(self) -> States:
        return States(self.model, self.read.present)

    def varies(self) -> bool:
        """Whether two of the rows differ in a confounder that both have."""
        known = [v[v >= 0] if v.dtype.kind == "i" else v[~np.isnan(v)] for v in self.confounders]
        return any(len(values) and np.ptp(values) for values in known)

    def lacks_levels(self) -> bool:
        pairs = zip(self.model.design.variables, self.confounders, strict=True)
        return any(v.levels is not None and len(np.unique(codes[codes >= 0])) < v.width for v, codes in pairs)


def known_confounders(adata: AnnData, model: Model) -> list[Column]:
    """The confounders that the model removed, coded as in its design."""
    # METCC and the published encoder read no confounder, so their queries need not have one.
    is_optional = model.adjustment is None and not set(model.confounders) <= set(adata.obs.columns)
    if model.method == "autoencoder" or not model.confounders or is_optional:
        return []
    design, values, is_new = model.design.extend(model_confounders(adata, model))
    if is_new.any():
        pairs = zip(design.variables, model.design.variables, strict=True)
        unseen = {
            new.name: new.levels[old.width :][:5]
            for new, old in pairs
            if new.levels and new.width > old.width
        }
        raise ValueError(
            f"The model has not seen the levels {unseen}. Run adae.tl.transform on these rows first."
        )
    return [Column(v.name, codes, v.levels) for v, codes in zip(design.variables, values, strict=True)]


def gene_effects(
    source: Source, anchor: Source | None, rng: np.random.Generator
) -> tuple[Correction, np.ndarray]:
    """The correction of `source` towards `anchor`, or else its own average, and how far each gene moved."""
    sources = [source] if anchor is None else [source, anchor]
    values, embeddings, classes, confounders = [], [], [], []
    for part in sources:
        logged = part.model.genes.scale.apply(part.sample, _totals(part.read, part.sample))
        used, sampled = part.read(part.sample), [column[part.chosen] for column in part.confounders]
        is_aligned = part.adata.var_names.equals(source.adata.var_names)
        values.append(
            logged if is_aligned else logged[:, part.adata.var_names.get_indexer(source.adata.var_names)]
        )
        embeddings.append(part.states.embedding(used, sampled))
        classes.append(part.states.classes(used, sampled))
        confounders.append(sampled)
    observed = Observed(
        values[0] if anchor is None else stack(values),
        np.concatenate(embeddings),
        np.concatenate(classes),
        [np.concatenate(parts) for parts in zip(*confounders, strict=True)],
        _protected(sources),
        np.concatenate([np.full(len(part.chosen), part is sources[-1]) for part in sources]),
    )
    return estimate(source.model, observed, all(part.has_floor for part in sources), rng)


def _open_reference(
    reference: AnnData, query: Source, layer: str | None, key: str | None, rng: np.random.Generator
) -> Source:
    if not np.array_equal(gene_model(reference, key).encoder.weights[0], query.model.encoder.weights[0]):
        raise ValueError("The reference holds another model. Run adae.tl.transform(query, reference) first.")
    names, own = reference.var_names, query.adata.var_names
    if not names.equals(own) and len(unmatched := own.difference(names).union(names[names.duplicated()])):
        raise ValueError(
            f"{len(unmatched)} genes, such as {list(unmatched[:5])}, are absent from the reference or twice "
            "in it. Keep the genes that both have, with unique names."
        )
    return Source.open(reference, query.model, layer if layer in reference.layers else None, rng)


def _protected(sources: Sequence[Source]) -> list[Column]:
    """The fit's labels at the sampled rows; missing for an AnnData that lacks the column."""
    columns = []
    for name in sources[0].model.labels:
        parts, is_categorical = [], None
        for source in sources:
            if name not in source.adata.obs.columns:
                parts.append(np.full(len(source.chosen), np.nan))
                continue
            column = read_column(source.adata.obs, name, is_categorical).take(source.chosen)
            is_categorical = column.is_categorical
            names = None if column.levels is None else np.array([*column.levels, None], object)
            parts.append(column.values if names is None else names[column.values])
        column = read_column(pd.DataFrame({name: np.concatenate(parts)}), name, bool(is_categorical))
        if len(np.unique(column.values[column.known])) > 1:
            columns.append(column)
    return columns


def _totals(read: Reader, block: Block) -> np.ndarray:
    return row_totals(read.shared(block)) / read.covered


def _correct_block(
    model: Model, read: Reader, states: States, correction: Correction, block: Block, *confounders: np.ndarray
) -> np.ndarray:
    scale, result = model.genes.scale, np.empty(block.shape, np.float32)
    # A sparse block is tall; its dense temporaries must stay small.
    height = max(1, BLOCK_VALUES // block.shape[1])
    for start in range(0, len(result), height):
        rows = slice(start, start + height)
        raw, values = block[rows], [column[rows] for column in confounders]
        totals = _totals(read, raw)
        corrected = correction.apply(
            dense(scale.apply(raw, totals)),
            model.design.matrix(values),
            states.embedding(read(raw), values),
            model.settings.share_removed,
        )
        result[rows] = (
            corrected if scale.total is None else np.expm1(corrected) * (totals[:, None] / scale.total)
        )
    return result
