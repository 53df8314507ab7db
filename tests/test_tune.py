import numpy as np
import pandas as pd
import pytest

import adae
from adae._evaluation import trial as _trial
from adae._recipes.choice import DEFAULTS
from adae.tl import _tune

SETTINGS = ["n_latent", "n_clusters", "dropout", "strength"]
QUICK = {"n_steps": 15, "progress": False}


@pytest.fixture
def cohort():
    return adae.datasets.simulate("bulk", n_obs=250, n_vars=60)


@pytest.mark.parametrize("label", [None, "label"])
def test_the_best_candidate_removes_the_batch_and_keeps_the_signal(cohort, label, monkeypatch):
    monkeypatch.setattr(_tune, "N_FOLDS", 2)  # the probes are the slow part
    grid = {"n_latent": [2, 16], "strength": [0, 1]} if label is None else {"strength": [0, 1]}
    table = adae.tl.tune(cohort, "batch", label=label, **grid, **QUICK)
    assert list(table) == [
        *SETTINGS,
        "leakage",
        "signal",
        "score",
        "leakage_sd",
        "signal_sd",
        "score_sd",
        "best",
    ]
    assert table["best"].dtype == bool and table["best"].sum() == 1 and not cohort.uns
    assert (table["leakage"][table["strength"] == 0] > 0.8).all()
    best = table.loc[table["best"].idxmax()]
    assert best["strength"] == 1 and best["n_latent"] > 2
    assert best["leakage"] < 0.65 and best["signal"] > 0.15
    adae.tl.fit(cohort, "batch", **best[SETTINGS], **QUICK)
    assert cohort.obsm["X_adae"].shape[1] == best["n_latent"]


def test_metcc_needs_no_confounder_and_finds_no_signal_in_shuffled_labels(cohort):
    keywords = {"method": "metcc", "label": "label", "dropout": 0.0, "n_steps": 60, "progress": False}
    (row,) = adae.tl.tune(cohort, **keywords).itertuples()
    assert np.isnan(row.leakage) and row.score == pytest.approx(row.signal) and row.signal > 0.5 and row.best
    cohort.obs["label"] = np.random.default_rng(0).permutation(cohort.obs["label"])
    assert adae.tl.tune(cohort, **keywords)["signal"][0] < 0.2


@pytest.mark.parametrize("recipe", ["cohort", "paper", "metcc"])
def test_the_default_candidates_change_one_setting_at_a_time(recipe):
    default = DEFAULTS[recipe]
    table = pd.DataFrame(_tune._candidates(dict.fromkeys(SETTINGS), default, 2000, corrects=True))
    assert table.loc[0, "n_latent"] == default.n_latent and table.loc[0, "strength"] == default.strength
    is_changed = table[1:] != table.loc[0]
    assert (is_changed.sum(axis=1) == 1).all() and is_changed.any().all()
    assert len(table) <= 9 and not table.duplicated().any()


def test_large_data_is_tuned_on_a_sample_with_the_recipe_of_the_whole(monkeypatch):
    fit = adae.tl.fit
    fits = []

    def recording(adata, *args, **keywords):
        fits.append((adata.n_obs, keywords["regime"]))
        fit(adata, *args, **keywords)

    monkeypatch.setattr(adae.tl, "fit", recording)
    monkeypatch.setattr(_trial, "MAX_ROWS", 150)
    adata = adae.datasets.simulate("bulk", n_obs=21_000, n_vars=30)
    table = adae.tl.tune(adata, "batch", n_latent=8, **QUICK)
    assert fits == [(120, "cells")] * 5 and table["score"].notna().all()


def test_every_candidate_starts_from_the_options(cohort, monkeypatch):
    fit, losses = adae.tl.fit, []

    def recording(*args, **keywords):
        losses.append(keywords["loss"])
        fit(*args, **keywords)

    monkeypatch.setattr(adae.tl, "fit", recording)
    options = {"loss": "contrastive", "n_latent": 3, "dropout": 0.5}
    table = adae.tl.tune(cohort, method="metcc", label="label", dropout=0.1, options=options, **QUICK)
    assert losses == ["contrastive"] * 5
    assert table[["n_latent", "dropout"]].to_numpy().tolist() == [[3, 0.1]]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"confounder": None}, "removes a confounder"),
        ({"method": "autoencoder"}, "'adae' or 'metcc'"),
        ({"method": "metcc"}, "label="),
        ({"method": "metcc", "label": "label", "protect": "age"}, "METCC subtracts nothing"),
        ({"label": "age"}, "needs classes"),
        ({"label": "same"}, "0 rows in which to measure the leakage"),
        ({"n_latent": [8, 0]}, "n_latent= must be a whole number"),
        ({"strength": [1, 11]}, "strength must be"),
        ({"options": {"latent": 3}}, "Nearest names: .'n_latent'"),
        ({"dropout": []}, "0 candidates"),
        ({"n_latent": range(1, 30), "n_clusters": range(1, 30)}, "841 candidates"),
    ],
)
def test_bad_requests_are_refused_before_any_fit(cohort, monkeypatch, keywords, message):
    monkeypatch.setattr(adae.tl, "fit", None)
    cohort.obs["same"] = cohort.obs["batch"]
    with pytest.raises(ValueError, match=message):
        adae.tl.tune(cohort, **{"confounder": "batch", **keywords})
