import pickle
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from anndata import AnnData
from sklearn.metrics import roc_auc_score

import adae
from adae.datasets import simulate

N_USED = 300


def fit(adata, **options):
    adae.tl.fit(adata, "batch", **{"n_latent": 6, "n_steps": 40, "progress": False, **options})
    return adata


@cache
def _attributed():
    adata = simulate("bulk", n_obs=200, n_vars=400)
    adae.tl.attribute(fit(adata, n_latent=16, mask_var=np.arange(400) < N_USED))
    return adata


@pytest.fixture
def adata():
    return _attributed().copy()


def test_planted_genes_are_recovered(adata):
    scores = adata.varm["adae_attribution"]
    assert scores.shape == (400, 16) and not scores[N_USED:].any()
    assert roc_auc_score(adata.var["biology"].iloc[:N_USED], scores[:N_USED].sum(axis=1)) > 0.9
    assert roc_auc_score(adata.var["confounded"], adata.var["adae_moved"]) > 0.95


def test_moved_is_the_size_of_the_effect(adata):
    true = np.sqrt(np.square(adata.X - adata.layers["truth"]).mean(axis=0))
    assert np.abs(adata.var["adae_moved"] - true).mean() < 0.04


def test_a_column_sums_to_the_mean_squared_change(adata):
    ratios = adata.varm["adae_attribution"].sum(axis=0) / (2 * adata.obsm["X_adae"].var(axis=0))
    np.testing.assert_allclose(ratios, 1, atol=0.3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("single_cell", {"regime": "cells", "n_clusters": 50}),
        ("bulk", {}),
        ("bulk", {"preset": "paper", "n_steps": 1, "n_clusters": 20}),
        ("bulk", {"method": "metcc", "label": "label", "preset": "paper"}),
        ("bulk", {"method": "autoencoder"}),
    ],
    ids=str,
)
def test_attributions_sum_to_the_change_in_the_embedding(kind, options):
    adata = simulate(kind, n_obs=300, n_vars=150, nonlinear=True)
    if kind == "bulk":
        adata.X[::2, :5] = np.nan
    fit(adata, **options)
    if kind == "single_cell":
        adata = adae.tl.transform(adata[:, 40:], adata, copy=True)
    place, batch = np.arange(adata.n_obs), adata.obs["batch"] == "batch_1"
    one, other = (place[batch & (adata.obs["label"] == label)][0] for label in ("label_0", "label_1"))
    signed = adae.tl.attribute_difference(adata, place == one, place == other)
    change = adata.obsm["X_adae"][one] - adata.obsm["X_adae"][other]
    np.testing.assert_allclose(signed.sum(), change, atol=0.02 * np.abs(change).max())


def test_scores_follow_gene_names_and_leave_global_state(adata):
    shuffled = adata[:, np.random.default_rng(0).permutation(adata.n_vars)].copy()
    numpy_state, torch_state = pickle.dumps(np.random.get_state()), torch.get_rng_state()  # noqa: NPY002
    with torch.no_grad():
        result = adae.tl.attribute(shuffled, copy=True)[:, adata.var_names]
    np.testing.assert_allclose(result.varm["adae_attribution"], adata.varm["adae_attribution"], atol=1e-6)
    assert pickle.dumps(np.random.get_state()) == numpy_state  # noqa: NPY002
    assert torch.equal(torch.get_rng_state(), torch_state)


def test_a_model_that_removed_nothing_leaves_no_stale_moved(adata):
    adae.tl.attribute(fit(adata, method="autoencoder", n_latent=2, n_steps=1))
    assert adata.varm["adae_attribution"].shape == (400, 2) and "adae_moved" not in adata.var


def test_bad_sets_of_rows_are_refused(adata):
    first = adata.obs["batch"] == "batch_0"
    with pytest.raises(ValueError, match="No baseline row shares"):
        adae.tl.attribute_difference(adata, first, ~first)
    with pytest.raises(ValueError, match="True or False"):
        adae.tl.attribute_difference(adata, [0, 1], first)


def as_table(sets):
    return pd.DataFrame(
        [(name, g) for name, genes in sets.items() for g in genes], columns=["source", "target"]
    )


@pytest.fixture
def sets(adata):
    var = adata.var
    return {
        "planted biology": var.index[var["biology"]],
        "batch genes": var.index[var["confounded"]],
        "quiet": var.index[~var["biology"] & ~var["confounded"]],
        "unused": var.index[N_USED:],
    }


def test_enrichment_finds_the_planted_sets_among_the_used_genes(adata, sets):
    table = adae.tl.enrich(adata, as_table(sets))
    assert list(table.columns) == ["ranking", "gene_set", "n_genes", "score", "pvalue", "padj"]
    assert len(table) == 17 * 3 and table["padj"].is_monotonic_increasing
    found = table[table["padj"] < 1e-3]
    assert set(found.loc[found["ranking"] == "moved", "gene_set"]) == {"batch genes"}
    assert set(found.loc[found["ranking"] != "moved", "gene_set"]) == {"planted biology"}
    assert set(table.loc[table["gene_set"] == "batch genes", "n_genes"]) == {
        adata.var["confounded"].iloc[:N_USED].sum()
    }


def test_a_query_matched_by_a_column_of_symbols_is_enriched_by_them(adata, sets):
    tables = []
    for names in (adata.var_names, "ENSG" + adata.var_names):
        query = AnnData(adata.X, adata.obs, pd.DataFrame({"symbol": adata.var_names}, names))
        adae.tl.transform(query, adata, gene_symbols="symbol")
        adae.tl.attribute(query)
        tables.append(adae.tl.enrich(query, as_table(sets)))
    pd.testing.assert_frame_equal(*tables)


def test_random_sets_have_honest_p_values(adata, monkeypatch):
    monkeypatch.setattr("adae.tl._enrich.SETS_AT_ONCE", 150)
    rng = np.random.default_rng(0)
    random = {f"set_{i}": rng.choice(adata.var_names[:N_USED], 6, replace=False) for i in range(400)}
    table = adae.tl.enrich(adata, as_table(random))
    assert len(table) == 17 * 400 and 0.004 < (table["pvalue"] < 0.01).mean() < 0.02


def test_a_gmt_file_gives_the_result_of_the_table(adata, sets, tmp_path):
    descriptions = ["", "two words", "na", "na"]
    lines = ["\t".join([name, text, *sets[name], ""]) for name, text in zip(sets, descriptions, strict=True)]
    (path := tmp_path / "sets.gmt").write_text("\r\n".join([*lines, "", ""]), encoding="utf-8-sig")
    pd.testing.assert_frame_equal(adae.tl.enrich(adata, path), adae.tl.enrich(adata, as_table(sets)))


def test_bad_gene_sets_and_a_missing_step_are_refused(adata, sets, tmp_path):
    (path := tmp_path / "sets.csv").write_text("source,target\n")
    with pytest.raises(ValueError, match=r"Line 1 .* no tab"):
        adae.tl.enrich(adata, path)
    with pytest.raises(ValueError, match=r"ENSG.*gene_"):
        adae.tl.enrich(adata, as_table({"other names": [f"ENSG{i}" for i in range(9)]}))
    with pytest.raises(ValueError, match="'source' is not in"):
        adae.tl.enrich(adata, as_table(sets).rename(columns={"source": "pathway"}))
    del adata.varm["adae_attribution"]
    with pytest.raises(ValueError, match=r"Run adae\.tl\.attribute"):
        adae.tl.enrich(adata, as_table(sets))


def test_a_missing_package_gives_the_install_command(adata, sets, monkeypatch):
    for module in ("captum", "captum.attr", "decoupler"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"pip install captum.*\[explain\]"):
        adae.tl.attribute(adata)
    with pytest.raises(ImportError, match="pip install decoupler"):
        adae.tl.enrich(adata, as_table(sets))
