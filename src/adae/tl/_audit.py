"""Is the confounder gone, and is the biology still there?"""

import re
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from adae._common import DEFAULT_SEED, Keys, Seed, as_list, option, require_count, require_one
from adae._data.columns import Column, require_variation
from adae._data.groups import as_codes, renumber
from adae._data.inputs import choose_matrix, require_anndata
from adae._data.separability import nesting
from adae._metrics.design import N_BINS, as_groups, as_strata, batches_per_label, entanglement
from adae._metrics.fits import columns_seen, fits_behind, read_as_fitted, why_label_is_seen
from adae._metrics.neighbours import Neighbours, nearest
from adae._metrics.probes import MIN_ROWS, Leakage, leakage_by_part
from adae._metrics.reference import embedding_rows, uncorrected_rows
from adae._metrics.sampling import MAX_ROWS, metric_rows, probe_rows
from adae._metrics.scib import N_NEIGHBOURS, scib_scores
from adae._metrics.structure import separation, separation_between, share_lost, structure_kept
from adae._metrics.verdict import MAX_LABEL_LOSS, Evidence, Loss, judge

NOT_EMBEDDINGS = re.compile("umap|tsne|draw_graph|spatial|gene_clusters", re.IGNORECASE)


def audit(
    adata: AnnData,
    confounder: Keys,
    *,
    label: str | None = None,
    by_label: bool = False,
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
        A column of `obs` with the biology that should stay. A continuous one is judged by its quartiles.
        Donors that are nested in it, or in a column that the fit protected, are compared within its values.
    by_label
        Judge each label on its own.
    use_rep
        Keys of `obsm`. By default every embedding there; pictures such as UMAP and tables are left out.
    reference
        The key of an uncorrected embedding to compare with. By default `X_pca`, or else a PCA of `X`.
    max_rows
        Above this many rows, mixing and conservation are scored on a sample of this size.
    categorical, continuous
        Columns to read as that kind, whatever their values suggest. By default as a fit read them.
    rng
        A seed or a generator. All embeddings are scored on the same rows and folds.

    Returns
    -------
    A row per embedding, indexed by its key; with `by_label`, a row per embedding and label. `verdict` is
    "under-corrected", "over-corrected", "cannot be separated", "inconclusive" or "fine", and `reason` says
    why. `leakage` runs from 0 (chance) to 1 (certainty). :doc:`/audit` explains every column.
    """
    require_anndata(adata)
    require_count("max_rows", max_rows, MIN_ROWS)
    require_one("label", label)
    if by_label and label is None:
        raise ValueError(f"{option('by_label', True)} needs a column of labels in {option('label')}.")
    keys = _default_keys(adata) if use_rep is None else as_list(use_rep)
    if not keys:
        raise ValueError(
            f"There is no embedding to audit; obsm has {list(adata.obsm)}. "
            f"Run adae.tl.fit first, or name one in {option('use_rep')}."
        )
    confounders = read_as_fitted(adata, confounder, keys, categorical, continuous)
    labels = next(iter(read_as_fitted(adata, as_list(label), keys, categorical, continuous)), None)
    overall, each = Auditor(adata, confounders, labels, reference, max_rows, rng).tables(keys)
    return each if by_label else overall


@dataclass
class Auditor:
    """The samples, the reference and the design, which all embeddings share."""

    adata: AnnData
    confounders: list[Column]
    label: Column | None
    reference: str | None
    max_rows: int
    seed: Seed

    def __post_init__(self) -> None:
        confounders, label = self.confounders, self.label
        self.rng = np.random.default_rng(self.seed)
        if not confounders:
            raise ValueError("Name at least one column of obs as the confounder.")
        for column in confounders:
            require_variation(column, "confounder")
        batch = next((column for column in confounders if column.is_categorical), confounders[0])
        batches, self.labels = as_codes(batch.values, N_BINS), np.zeros(self.adata.n_obs, int)
        if label is not None:
            require_variation(label, "label")
            grouped = as_groups(label)
            self.labels = grouped.values
        self.rows = rows = metric_rows(np.where(self.labels >= 0, batches, -1), self.max_rows, self.rng)
        if len(rows) < MIN_ROWS:
            needed = repr(batch.name) + ("" if label is None else f" and {label.name!r}")
            raise ValueError(f"Only {len(rows)} rows have {needed}; an audit needs {MIN_ROWS}.")
        self.batches = renumber(batches[rows])
        self.groups = renumber(*(as_codes(column.values[rows], N_BINS) for column in confounders))
        self.before = uncorrected_rows(self.adata, self.reference, rows)
        self.ties = [entanglement(c.values, label.values) if label else np.nan for c in confounders]
        self.design, self.one_batch = pd.DataFrame(index=pd.Index([], name="label")), ""
        self.nested = [c.name for c in confounders if label and nesting(grouped, [c])]
        if label is None:
            return
        donor = nesting(grouped, confounders)
        self.donors = None if donor is None else renumber(donor.values[rows])
        self.design = pd.DataFrame(index=pd.Index(grouped.levels, name="label")).assign(
            n_rows=np.bincount(self.labels[label.known]),
            n_batches=batches_per_label(batches, self.labels),
            n_scored=np.bincount(self.labels[rows], minlength=self.labels.max() + 1),
            separation_before=np.nan if self.before is None else self._separation(self.before, None),
        )
        if batch.is_categorical:
            self.one_batch = ", ".join(self.design.index[self.design["n_batches"] == 1])

    def tables(self, keys: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A row per embedding, and a row per embedding and label."""
        for key in keys:
            choose_matrix(self.adata, obsm=key)
        rows, by_label = zip(*map(self._score, keys), strict=True)
        index = pd.Index(keys, name="embedding")
        return pd.DataFrame(rows, index), pd.concat(by_label, keys=index)

    def _score(self, key: str) -> tuple[dict[str, Any], pd.DataFrame]:
        rng, points = deepcopy(self.rng), embedding_rows(self.adata, key, self.rows)
        neighbours = nearest(points, N_NEIGHBOURS)
        overall = self._probe(key, None, rng)[0]
        kept = np.nan if self.before is None else structure_kept(self.before, points, self.groups, rng)
        supervised = columns_seen(self.adata, points, self.rows)
        strata, where = self._strata(key, supervised)
        within, parts = ([Leakage()] * len(overall), []) if strata is None else self._probe(key, strata, rng)
        pairs = zip(self._evidence(within, where), self._evidence(overall, ""), strict=True)
        evidence = [rough if np.isnan(exact.leakage.value) else exact for exact, rough in pairs]
        seen, labels, table = "", None, self.design
        label_kept = worst = np.nan
        if self.label is None:
            row = judge(evidence, kept, [])
            if row["verdict"] == "under-corrected":
                row["reason"] += f" Without {option('label')}, differences in composition count as leakage."
        else:
            table, losses = self._by_label(self._separation(points, neighbours), parts, kept)
            scored, labels = table[table["n_scored"] > 0], self.labels[self.rows]
            before, after = scored["n_scored"] @ scored[["separation_before", "separation"]] / len(labels)
            mean = self._loss("the mean label", before, after, len(labels))
            label_kept, worst = 1 - mean.share, table["label_loss"].max()
            row = judge(evidence, kept, losses if worst > MAX_LABEL_LOSS else [mean])
            if self.nested:
                row["reason"] += (
                    f" Each {self.nested[0]!r} has one label, so an artefact of the label would go unseen."
                )
            # A label that the fit saw stands apart by construction, so only its loss would be news.
            if seen := why_label_is_seen(self.adata, self.label, supervised):
                row["reason"] += f" {seen}, so the separation of labels is not scored."
                table[["separation", "label_loss"]] = label_kept = worst = np.nan
        each = {f"leakage[{c.name}]": x.value for c, x in zip(self.confounders, overall, strict=True)}
        return {
            **row,
            **_worst("leakage", overall),
            **_worst("leakage_within_label", within),
            **(each if len(each) > 1 else {}),
            "structure_kept": kept,
            "label_kept": label_kept,
            "worst_label_loss": worst,
            **scib_scores(points, neighbours, self.batches, labels, self.before, bool(seen), rng),
            "entanglement": float(np.fmax.reduce(self.ties)),
            "one_batch_labels": self.one_batch,
            "label_seen": bool(seen),
            "n_scored": len(self.rows),
        }, table

    def _strata(self, key: str, supervised: list[str]) -> tuple[np.ndarray | None, str]:
        """Codes of rows alike in the label and in each nested condition that the fit saw; and in words."""
        columns = {} if self.label is None else {"labels": self.label}
        names = [name for name in supervised if name in self.adata.obs.columns]
        for column in read_as_fitted(self.adata, names, key, None, None) if names else ():
            if nesting(column, self.confounders) and not (self.label and self.label.name == column.name):
                columns[repr(column.name)] = column
        codes = [as_strata(column, self.confounders) for column in columns.values()]
        return renumber(*codes, keep_missing=True) if codes else None, f" within {' and '.join(columns)}"

    def _loss(self, name: str, before: float, after: float, n_rows: int) -> Loss:
        # Where donors are nested in the labels they are the evidence, however many rows each has.
        is_doubtful = self.donors is not None and not share_lost(before, after, self.donors.max() + 1)
        return Loss(name, share_lost(before, after, n_rows), is_doubtful)

    def _by_label(self, after: np.ndarray, parts: list[dict], kept: float) -> tuple[pd.DataFrame, list[Loss]]:
        design, rows = self.design, []
        names = map(repr, design.index)
        losses = list(map(self._loss, names, design["separation_before"], after, design["n_scored"]))
        for code, loss in enumerate(losses):
            found = [part.get(code, Leakage()) for part in parts]
            evidence = self._evidence(found, f" within {loss.name}")
            row: dict[str, Any] = judge(evidence, np.nan if np.isnan(loss.share) else kept, [loss])
            row |= _worst("leakage", found)
            rows.append(row | {"label_loss": loss.share, "separation": after[code]})
        return pd.DataFrame(rows, design.index).join(design), losses

    def _probe(self, key: str, strata: np.ndarray | None, rng: np.random.Generator) -> tuple[list, list]:
        """Each confounder's leakage in all, and label by label."""
        found = []
        for column in self.confounders:
            rows = probe_rows(column.values, strata, rng)
            points = embedding_rows(self.adata, key, rows) if len(rows) else np.empty((0, 0))
            given = None if strata is None else strata[rows]
            found.append(leakage_by_part(points, column.values[rows], given, self.labels[rows], rng))
        return [whole for whole, _ in found], [parts for _, parts in found]

    def _separation(self, points: np.ndarray, around: Neighbours | None) -> np.ndarray:
        """A value for every label, NaN where none of its rows is scored."""
        values, labels = np.full(self.labels.max() + 1, np.nan), self.labels[self.rows]
        if self.donors is None:
            values[np.unique(labels)] = separation(points, around, self.groups, renumber(labels))
        else:
            values[np.unique(labels)] = separation_between(points, self.donors, renumber(labels))
        return values

    def _evidence(self, leakages: list[Leakage], where: str) -> list[Evidence]:
        return [
            Evidence(c.name, c.is_categorical, np.nan if c.name in self.nested else tie, leakage, where)
            for c, tie, leakage in zip(self.confounders, self.ties, leakages, strict=True)
        ]


def _default_keys(adata: AnnData) -> list[str]:
    def is_embedding(key: str, value: Any) -> bool:
        if sparse.issparse(value) or hasattr(value, "columns") or not hasattr(value, "dtype"):
            return False
        is_wide = value.ndim == 2 and value.shape[1] > 2 and value.dtype.kind == "f"
        return (is_wide or bool(fits_behind(adata, key))) and not NOT_EMBEDDINGS.search(key)

    return [key for key, value in adata.obsm.items() if is_embedding(key, value)]


def _worst(name: str, leakages: list[Leakage]) -> dict[str, float]:
    """The columns of the worst of `leakages`."""
    worst = max((x for x in leakages if not np.isnan(x.value)), default=Leakage())
    return dict(zip((name, f"{name}_low", f"{name}_high"), worst, strict=True))
