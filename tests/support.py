"""Small data sets and plain measures that the tests of the core share."""

import anndata as ad
import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neighbors import NearestNeighbors

import adae


def annotated(values, **columns):
    n_rows, n_genes = values.shape
    obs = pd.DataFrame(columns, index=[f"row{i}" for i in range(n_rows)])
    return ad.AnnData(values, obs=obs, var=pd.DataFrame(index=[f"g{j}" for j in range(n_genes)]))


def cells(n=900, n_genes=200, n_batches=3, n_types=4, effect=0.5, seed=0):
    """Dense counts of distinct cell types, most of them zero, with a multiplicative batch effect."""
    rng = np.random.default_rng(seed)
    batch, kind = rng.integers(n_batches, size=n), rng.integers(n_types, size=n)
    markers = 2.2 * (rng.random((n_types, n_genes)) < 0.12)
    shifts = effect * rng.normal(size=(n_batches, n_genes))
    states = rng.normal(size=(n, 2)) @ (0.25 * rng.normal(size=(2, n_genes)))
    counts = rng.poisson(np.exp(rng.normal(-1.6, 0.6, n_genes) + markers[kind] + shifts[batch] + states))
    return annotated(counts.astype(np.float32), batch=[f"b{b}" for b in batch], label=[f"t{k}" for k in kind])


def cohort(n=180, n_genes=120, n_batches=3, signal=0.5, case_share=0.5, seed=0):
    """Log values with a label, six hidden factors, and batches that differ in location and spread."""
    rng = np.random.default_rng(seed)
    batch = np.arange(n) % n_batches
    is_case = rng.random(n) < np.broadcast_to(case_share, n_batches)[batch]
    values = np.outer(is_case, signal * rng.normal(size=n_genes)) + 0.5 * rng.normal(size=(n, n_genes))
    values += rng.normal(size=(n, 6)) @ (0.3 * rng.normal(size=(6, n_genes)))
    values *= np.exp(0.2 * rng.normal(size=(n_batches, n_genes)))[batch]
    values += 8 + rng.normal(size=(n_batches, n_genes))[batch]
    label = np.where(is_case, "case", "control")
    return annotated(values.astype(np.float32), batch=[f"b{b}" for b in batch], label=label)


def logged(counts, total=1e4):
    return np.log1p(counts / counts.sum(axis=1, keepdims=True).clip(1) * total).astype(np.float32)


def embed(adata, confounder="batch", **options):
    adae.tl.fit(adata, confounder, progress=False, **options)
    return adata.obsm["X_adae"]


def quick(adata, confounder="batch", **options):
    """For tests of the data path, where the length of training does not matter."""
    return embed(adata, confounder, n_steps=5, **options)


def mapped(query, reference):
    adae.tl.transform(query, reference)
    return query.obsm["X_adae"]


def same_share(embedding, values, k=10):
    """For each row, the share of its neighbours with the same value."""
    values = np.asarray(values)
    neighbours = NearestNeighbors(n_neighbors=k).fit(embedding).kneighbors(return_distance=False)
    return (values[neighbours] == values[:, None]).mean(axis=1)


def predictability(embedding, values):
    """The better of two probes on held-out rows: 0 is chance, 1 is certainty."""
    values, folds = np.asarray(values, str), StratifiedKFold(3, shuffle=True, random_state=0)
    probes = (
        LogisticRegression(class_weight="balanced", max_iter=300),
        ExtraTreesClassifier(30, class_weight="balanced", min_samples_leaf=3, random_state=0),
    )
    guesses = [cross_val_predict(probe, embedding / embedding.std(), values, cv=folds) for probe in probes]
    return max(balanced_accuracy_score(values, guess, adjusted=True) for guess in guesses)
