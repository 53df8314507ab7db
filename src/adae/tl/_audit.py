"""Is the confounder gone, and is the biology still there?"""

from __future__ import annotations

import re
from collections.abc import Mapping
from copy import deepcopy
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from adae._common import DEFAULT_SEED, Keys, Seed, as_list, slot_names
from adae._data.columns import Column, read_column, read_columns, require_variation
from adae._data.groups import as_codes, renumber
from adae._data.inputs import choose_matrix
from adae._metrics import structure
from adae._metrics.design import entanglement, one_batch_labels
from adae._metrics.neighbours import nearest
from adae._metrics.probes import MIN_ROWS, Leakage, leakage
from adae._metrics.reference import embedding_rows, obsm_rows, uncorrected_rows
from adae._metrics.sampling import metric_rows, probe_rows
from adae._metrics.scib import N_NEIGHBOURS, scib_scores
from adae._metrics.verdict import MAX_ENTANGLEMENT, Evidence, judge

MAX_ROWS = 10_000
N_BINS = 4
NOT_EMBEDDINGS = re.compile("umap|tsne|draw_graph|spatial|gene_clusters", re.IGNORECASE)


def audit(
    adata: AnnData,
    confounder: Keys,
    *,
    label: str | None = None,
    use_rep: Keys | None = None,
    reference: str | None = None,
    max_rows: int = MAX_ROWS,
    categorical: Keys | None = None,
    continuous: Keys | None = None,
    rng: Seed = DEFAULT_SEED,
) -> pd.DataFrame:
    """Judge embeddings, from any method, by what they still tell of a confounder and what they kept.

    Parameters
    ----------
    adata
        The data. Nothing is written to it.
    confounder
        One or more columns of `obs`. The scIB scores take the first categorical one as the batch.
    label
        A categorical column of `obs` with the biology that should stay, such as the cell type.
    use_rep
        Keys of `obsm`. By default every embedding there; pictures such as UMAP and tables are left out.
    reference
        The key of an uncorrected embedding to compare with. By default `X_pca`, or else a PCA of `X`.
    max_rows
        Above this many rows, mixing and conservation are scored on a sample of this size.
    categorical, continuous
        Columns to read as that kind, whatever their values suggest.
    rng
        A seed or a generator. All embeddings are scored on the same rows and folds.

    Returns
    -------
    A row per embedding, indexed by its key. `verdict` is "under-corrected", "over-corrected",
    "cannot be separated" or "fine", and `reason` says why. `leakage` runs from 0 (chance) to 1 (certainty).
    :doc:`/audit` explains every column.
    """
    if not isinstance(adata, AnnData):
        raise TypeError(f"Expected an AnnData, not {type(adata).__name__}.")
    if not isinstance(max_rows, Integral) or max_rows < MIN_ROWS:
        raise ValueError(f"max_rows must be a whole number of at least {MIN_ROWS}, not {max_rows!r}.")
    confounders, labels = _read_design(adata, confounder, label, categorical, continuous)
    keys = _default_keys(adata) if use_rep is None else as_list(use_rep)
    if not keys:
        raise ValueError(
            f"There is no embedding to audit; obsm has {list(adata.obsm)}. "
            "Run adae.tl.fit first, or name one in use_rep=."
        )
    for key in keys:
        choose_matrix(adata, obsm=key)
    auditor = _Auditor(adata, confounders, labels, reference, max_rows, np.random.default_rng(rng))
    return pd.DataFrame([auditor.score(key) for key in keys], index=pd.Index(keys, name="embedding"))


class _Auditor:
    """The samples, the reference and the design, which all embeddings share."""

    def __init__(
        self,
        adata: AnnData,
        confounders: list[Column],
        label: Column | None,
        reference: str | None,
        max_rows: int,
        rng: np.random.Generator,
    ) -> None:
        self.adata, self.confounders, self.label, self.rng = adata, confounders, label, rng
        batch = next((column for column in confounders if column.is_categorical), confounders[0])
        batches = as_codes(batch.values, N_BINS)
        self.rows = metric_rows(
            batches if label is None else np.where(label.known, batches, -1), max_rows, rng
        )
        if len(self.rows) < MIN_ROWS:
            needed = repr(batch.name) + ("" if label is None else f" and {label.name!r}")
            raise ValueError(f"Only {len(self.rows)} rows have {needed}; an audit needs {MIN_ROWS}.")
        self.batches = renumber(batches[self.rows])
        self.groups = renumber(*(as_codes(column.values[self.rows], N_BINS) for column in confounders))
        self.before = uncorrected_rows(adata, reference, self.rows)
        self.probed = [probe_rows(column.values, None, rng) for column in confounders]
        self.labels = self.purity = None
        self.entanglements, self.one_batch = [np.nan] * len(confounders), ""
        if label is None:
            return
        self.labels = label.values[self.rows]
        self.probed_within = [probe_rows(column.values, label.values, rng) for column in confounders]
        self.entanglements = [entanglement(column.values, label.values) for column in confounders]
        if batch.is_categorical:
            self.one_batch = ", ".join(
                self.label_names[code] for code in one_batch_labels(batches, label.values)
            )
        if self.before is not None:
            around = nearest(self.before, structure.N_NEIGHBOURS).indices
            self.purity = structure.label_purity(self.before, around, self.groups, self.labels)

    @property
    def label_names(self) -> tuple[str, ...]:
        return (self.label.levels if self.label else None) or ()

    def score(self, key: str) -> dict[str, Any]:
        rng = deepcopy(self.rng)
        points = embedding_rows(self.adata, key, self.rows)
        neighbours = nearest(points, N_NEIGHBOURS)
        seen = self._why_label_is_seen(key, points)
        evidence = [self._evidence(key, index, rng) for index in range(len(self.confounders))]
        kept, loss = np.nan, structure.LabelLoss()
        if self.before is not None:
            kept = structure.structure_kept(self.before, points, self.groups, rng)
        if self.labels is not None and self.purity is not None and not seen:
            purity = structure.label_purity(points, neighbours.indices, self.groups, self.labels)
            loss = structure.label_loss(self.purity, purity, self.labels)
        verdict, reason = judge(evidence, kept, loss, self.label_names)
        if seen:
            reason += f" {seen}, so the separation of labels is not scored."
        if self.label is None and verdict == "under-corrected":
            reason += " Without label=, differences in composition count as leakage."
        if np.isnan(kept):
            cause = (
                "there is no X, X_pca or reference=" if self.before is None else "the batches are too small"
            )
            reason += f" Structure inside batches was not checked: {cause}."
        overall = _worst([e.overall for e in evidence])
        within = _worst([e.within_label for e in evidence])
        return {
            "verdict": verdict,
            "reason": reason,
            **dict(zip(("leakage", "leakage_low", "leakage_high"), overall, strict=True)),
            **{f"leakage_within_label{end}": x for end, x in zip(("", "_low", "_high"), within, strict=True)},
            **{f"leakage[{e.name}]": e.overall.value for e in evidence if len(evidence) > 1},
            "structure_kept": kept,
            "label_kept": loss.kept,
            "worst_label_loss": loss.worst,
            **scib_scores(
                points,
                neighbours,
                self.batches,
                self.labels,
                before=self.before,
                label_seen=bool(seen),
                rng=rng,
            ),
            "entanglement": float(np.fmax.reduce(self.entanglements)),
            "one_batch_labels": self.one_batch,
            "label_seen": bool(seen),
            "n_scored": len(self.rows),
        }

    def _evidence(self, key: str, index: int, rng: np.random.Generator) -> Evidence:
        column = self.confounders[index]

        def probe(rows: np.ndarray, strata: np.ndarray | None) -> Leakage:
            if not len(rows):
                return Leakage()
            return leakage(embedding_rows(self.adata, key, rows), column.values[rows], strata=strata, rng=rng)

        overall, within = probe(self.probed[index], None), Leakage()
        if self.label is not None:
            within = probe(self.probed_within[index], self.label.values[self.probed_within[index]])
        return Evidence(column.name, column.is_categorical, overall, within, self.entanglements[index])

    def _why_label_is_seen(self, key: str, points: np.ndarray) -> str:
        """How the fit behind `key`, or behind an embedding that it is a copy of, knew the label; or ""."""
        if self.label is None:
            return ""
        for other in self.adata.obsm:
            names = [
                str(name) for model in _models(self.adata, other) for name in model.get("supervised_by", ())
            ]
            if not names or (
                other != key and not np.array_equal(points, obsm_rows(self.adata, other, self.rows))
            ):
                continue
            for name in names:
                if name == self.label.name:
                    return f"The fit saw {name!r}"
                if name not in self.adata.obs.columns:
                    return f"The fit saw {name!r}, which is no longer in obs and may be this label"
                column = read_column(self.adata.obs, name)
                # NaN, from too small an overlap, does not clear the label.
                is_cleared = entanglement(column.values, self.label.values) < MAX_ENTANGLEMENT
                if (column.known & self.label.known).any() and not is_cleared:
                    return f"The fit saw {name!r}, which groups the rows as {self.label.name!r} does"
        return ""


def _read_design(
    adata: AnnData, confounder: Keys, label: str | None, categorical: Keys | None, continuous: Keys | None
) -> tuple[list[Column], Column | None]:
    confounders = read_columns(adata.obs, confounder, categorical=categorical, continuous=continuous)
    if not confounders:
        raise ValueError("Name at least one column of obs as the confounder.")
    for column in confounders:
        require_variation(column, "confounder")
    if label is None:
        return confounders, None
    (column,) = read_columns(adata.obs, label, categorical=categorical, continuous=continuous)
    if not column.is_categorical:
        raise ValueError(
            f"The label {label!r} is read as continuous, but must group the rows. "
            "Cut it into groups, or name it in categorical= if it holds codes."
        )
    require_variation(column, "label")
    return confounders, column


def _default_keys(adata: AnnData) -> list[str]:
    def is_embedding(key: str, value: Any) -> bool:
        if sparse.issparse(value) or hasattr(value, "columns") or not hasattr(value, "dtype"):
            return False
        is_wide = value.ndim == 2 and value.shape[1] > 2 and value.dtype.kind == "f"
        return (is_wide or bool(_models(adata, key))) and not NOT_EMBEDDINGS.search(key)

    return [key for key, value in adata.obsm.items() if is_embedding(key, value)]


def _models(adata: AnnData, key: str) -> list[Mapping]:
    """What `fit` or `transform` stored beside `obsm[key]`."""
    stored = [adata.uns.get(model) for embedding, model in map(slot_names, (None, key)) if embedding == key]
    return [model for model in stored if isinstance(model, Mapping)]


def _worst(leakages: list[Leakage]) -> Leakage:
    return max((x for x in leakages if not np.isnan(x.value)), default=Leakage())
