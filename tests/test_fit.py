"""The promises of `fit`: what it writes, what it leaves alone, and each method."""

import logging
import random
import re
import warnings

import numpy as np
import pytest
import scanpy as sc
import torch
from scipy import sparse
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from support import annotated, cells, cohort, embed, mapped, predictability, quick, same_share

import adae
from adae._model.model import network
from adae._recipes import cells as cell_recipe
from adae._train import draws


def test_the_main_job_mixes_batches_and_keeps_cell_types(capsys):
    adata = adae.datasets.pancreas()
    assert adae.tl.fit(adata, confounder="batch") is None
    embedding = adata.obsm["X_adae"]
    assert embedding.shape == (adata.n_obs, 40)
    assert same_share(embedding, adata.obs["label"]).mean() > 0.9
    assert same_share(embedding, adata.obs["batch"]).mean() < 0.55
    assert set(adata.uns["adae"]["history"]["joint"]) == {"reconstruction", "adversary"}
    history = adata.uns["adae"]["history"]["metric"]
    assert history["metric"][-10:].mean() < history["metric"][:10].mean()
    shown = capsys.readouterr().err
    assert "100%" in shown
    assert re.search(r"cells recipe; counts.*genes; 'batch' with 6 levels", shown)
    sc.pp.neighbors(adata, use_rep="X_adae", method="gauss", transformer="sklearn")
    assert adata.obsp["connectivities"].nnz


def test_a_small_real_cohort():
    adata = adae.datasets.bladder()
    assert same_share(embed(adata, protect="label"), adata.obs["label"], k=3).mean() > 0.8


@pytest.mark.parametrize("make", [cells, cohort])
def test_the_seed_decides_the_result(make):
    first = quick(make(300), rng=1)
    np.testing.assert_array_equal(quick(make(300), rng=np.random.default_rng(1)), first)
    assert not np.array_equal(quick(make(300), rng=2), first)


def global_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),  # noqa: NPY002
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        list(warnings.filters),
        logging.root.handlers[:],
    )


def test_the_input_and_global_state_are_left_alone():
    adata = cells(300)
    adata.X = sparse.csr_matrix(adata.X)
    quick(adata.copy())
    before = adata.copy()
    with torch.no_grad():
        state = global_state()
        quick(adata, dropout=0.2, variational=True)
        assert global_state() == state
    assert (adata.X != before.X).nnz == 0
    assert adata.obs.equals(before.obs)
    assert adata.var.equals(before.var)


def test_layer_obsm_key_and_copy():
    adata = cohort()
    expected = quick(adata.copy())
    adata.layers["log"], adata.obsm["given"], adata.X = adata.X, adata.X, None
    result = adae.tl.fit(adata, "batch", layer="log", key_added="k", n_steps=5, copy=True, progress=False)
    np.testing.assert_array_equal(result.obsm["k"], expected)
    assert list(result.uns) == ["k"]
    assert not adata.uns
    np.testing.assert_array_equal(quick(adata, obsm="given"), expected)
    np.testing.assert_allclose(mapped(adata.copy(), adata), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confounder": None}, "Name the obs column"),
        ({"method": "harmony"}, "method must be"),
        ({"method": "metcc"}, "label="),
        ({"label": "label", "preset": "paper"}, "guides the default"),
        ({"label": ["label", "batch"]}, "Name one obs column"),
        ({"protect": "batch"}, "both"),
        ({"strength": -1}, "strength"),
        ({"n_latent": 0}, "n_latent"),
        ({"dropout": 1}, "dropout"),
        ({"layer": "a", "obsm": "b"}, "Choose one"),
        ({"layer": "counts"}, "not in layers"),
        ({"mask_var": np.zeros(120, bool)}, "selects none"),
        ({"key_added": "a/b"}, "'/'"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        quick(cohort(), **options)


def test_a_nan_loss_or_an_interrupt_writes_nothing(monkeypatch):
    adata, n_threads = cells(), torch.get_num_threads()
    monkeypatch.setattr(cell_recipe, "neighbour_loss", lambda anchors, *_: anchors.sum() * np.nan)
    with pytest.raises(FloatingPointError, match="NaN"):
        quick(adata)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cell_recipe, "neighbour_loss", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quick(adata)
    assert not adata.obsm
    assert not adata.uns
    assert torch.get_num_threads() == n_threads


@pytest.mark.parametrize(("make", "recipe"), [(cells, "cells"), (cohort, "cohort")])
def test_the_recipe_follows_from_the_data(make, recipe):
    adata = make()
    quick(adata)
    assert adata.uns["adae"]["settings"]["recipe"] == recipe


def test_a_population_of_one_cell_in_a_thousand_stays_apart():
    adata = cells(20_000, n_genes=150, n_types=8)
    rare = np.arange(0, 20_000, 1000)
    adata.X[:, :15] *= np.random.default_rng(0).random((20_000, 15)) < 0.2
    adata.X[rare, :15] += np.random.default_rng(0).poisson(6, (20, 15))
    embedding = embed(adata)
    distances = np.square(embedding[rare, None] - embedding).sum(axis=2)
    assert np.isin(distances.argsort(axis=1)[:, 1:11], rare).mean() > 0.9


def test_cluster_genes_finds_modules_and_averages_them():
    rng = np.random.default_rng(0)
    modules = np.repeat(np.arange(4), 15)
    adata = annotated(
        (rng.normal(size=(100, 4))[:, modules] + 0.05 * rng.normal(size=(100, 60))).astype(np.float32)
    )
    adae.pp.cluster_genes(adata, 4)
    clusters = adata.var["gene_cluster"].to_numpy(int)
    assert adjusted_rand_score(modules, clusters) == 1
    np.testing.assert_allclose(
        adata.obsm["X_gene_clusters"][:, 2], adata.X[:, clusters == 2].mean(axis=1), atol=1e-5
    )


def test_the_published_recipe_has_three_steps_and_needs_no_confounder_to_map():
    adata = cohort()
    embedding = embed(adata, preset="paper", n_clusters=40, n_steps=20)
    model = adae.Model.from_anndata(adata)
    assert set(model.history) == {"autoencoder", "adversary", "joint"}
    assert [weight.shape for weight in network(model).weights] == [
        (len(set(model.stages[0].clusters)), 500),
        (500, 50),
    ]
    validation = model.history["autoencoder"]["validation"]
    assert validation.min() < validation[0] / 2
    np.testing.assert_allclose(mapped(annotated(adata.X), model), embedding, atol=1e-5)


def test_the_published_adversary_removes_what_the_autoencoder_keeps():
    adata = cohort(n_genes=40)
    plain = same_share(embed(adata, method="autoencoder", preset="paper"), adata.obs["batch"]).mean()
    assert set(adata.uns["adae"]["history"]) == {"autoencoder"}
    assert same_share(embed(adata, preset="paper"), adata.obs["batch"]).mean() < plain - 0.1


@pytest.mark.parametrize("make", [cells, cohort])
def test_the_variational_option_corrects_too(make):
    adata = make()
    embedding = embed(adata, variational=True)
    assert (adata.uns["adae"]["history"]["joint"]["divergence"] > 0).all()
    assert predictability(embedding, adata.obs["label"]) > 0.8
    assert predictability(embedding, adata.obs["batch"]) < 0.2


def held_out_auroc(adata, **options):
    train, test = adata[::2].copy(), adata[1::2].copy()
    embedding = embed(train, method="metcc", label="label", **options)
    known = train.obs["label"].notna().to_numpy()
    classifier = KNeighborsClassifier(15).fit(embedding[known], train.obs["label"][known] == "case")
    return roc_auc_score(test.obs["label"] == "case", classifier.predict_proba(mapped(test, train))[:, 1])


@pytest.mark.parametrize("options", [{"confounder": None}, {"loss": "contrastive"}, {"preset": "paper"}])
def test_metcc_separates_held_out_rows_with_some_labels_missing(options):
    adata = cohort(400, signal=0.3)
    adata.obs.loc[adata.obs_names[:80:2], "label"] = None
    assert held_out_auroc(adata, **options) > 0.9


def test_metcc_is_at_chance_on_shuffled_labels():
    assert abs(held_out_auroc(cohort(600, signal=0)) - 0.5) < 0.1


def test_metcc_draws_positives_across_levels():
    labels, levels = np.tile([0, 1, -1], 40), np.arange(120) // 60
    anchors, positives, negatives = draws.triplets(labels, levels, 1, 500, 1.0, np.random.default_rng(0))[0]
    assert (labels[anchors] == labels[positives]).all()
    assert (labels[anchors] + labels[negatives] == 1).all()
    assert (levels[anchors] != levels[positives]).mean() > 0.98


def test_rows_that_a_supervised_fit_saw_are_recognised_when_mapped():
    adata = cohort()
    train = adata[:120].copy()
    quick(train, method="metcc", label="label")
    seen, new = adata[100:, np.arange(120)[::-1]].copy(), adata[120:].copy()
    mapped(seen, train), mapped(new, train)
    assert list(seen.uns["adae"]["supervised_by"]) == ["label"]
    assert "supervised_by" not in new.uns["adae"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("make", [cells, cohort])
def test_a_model_fitted_on_cuda_embeds_alike_on_a_cpu(make):
    adata = make()
    embedding = embed(adata, device="cuda")
    result = adae.tl.transform(adata, adata, device="cpu", copy=True)
    np.testing.assert_allclose(result.obsm["X_adae"], embedding, atol=1e-3)
