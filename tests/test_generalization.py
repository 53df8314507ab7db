import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import adae
from adae._evaluation import prediction
from adae._evaluation import trial as _trial
from adae._evaluation.approaches import APPROACHES

FIT = adae.tl.fit

QUICK = {"options": {"n_steps": 15, "n_latent": 10}, "progress": False}


@pytest.fixture
def cohort():
    return adae.datasets.simulate("bulk", n_obs=180, n_vars=60)


@pytest.fixture
def fits(monkeypatch):
    """The row numbers, `obs` and keywords of every fit."""
    calls = []

    def recording(adata, *args, **keywords):
        calls.append((adata.obs_names.astype(int), adata.obs.copy(), keywords))
        FIT(adata, *args, **keywords)

    monkeypatch.setattr(adae.tl, "fit", recording)
    return calls


def transfer(adata, domain="batch", label="label", **keywords):
    return adae.tl.generalization(
        adata, domain, label, **{"methods": "pca", "n_seeds": 1, **QUICK, **keywords}
    )


def first_batch(adata):
    return adata.obs["batch"].cat.categories[0]


def test_table_has_a_row_per_method_and_domain_and_changes_nothing(cohort):
    before = cohort.copy()
    table = transfer(cohort, methods=["pca", "adae"], n_seeds=2)
    assert list(zip(table["method"], table["domain"], strict=True)) == [
        (method, batch) for method in ("pca", "adae") for batch in cohort.obs["batch"].cat.categories
    ]
    assert (table["metric"] == "auroc").all() and not table["fitted_on_all"].any()
    assert (table["external"] > 0.7).all()
    assert (table[["internal_sd", "external_sd", "gap_sd"]] > 0).all(axis=None)
    np.testing.assert_allclose(table["gap"], table["internal"] - table["external"], atol=1e-12)
    np.testing.assert_array_equal(cohort.X, before.X)
    assert cohort.obs.equals(before.obs) and set(cohort.obsm) == set(before.obsm) and not cohort.uns


def test_every_method_transfers_the_label(cohort):
    small = cohort[:120, :40]
    table = transfer(small, methods=list(APPROACHES), held_out=first_batch(cohort))
    assert table["method"].tolist() == list(APPROACHES)
    assert (table["external"] > 0.6).all(), table


def test_a_label_that_reverses_in_one_domain_shows_as_a_gap(cohort):
    is_first = cohort.obs["batch"] == first_batch(cohort)
    cohort.obs["label"] = (cohort.obs["label"].cat.codes == 0) ^ is_first
    (row,) = transfer(cohort, held_out=first_batch(cohort)).itertuples()
    assert row.internal > 0.7 and row.external < 0.3 and row.gap > 0.4


def test_a_shift_costs_squared_error_unless_it_is_corrected():
    adata = adae.datasets.simulate("bulk", n_obs=180, n_vars=60, effect=0)
    adata.obs["dose"] = adata.X.mean(axis=1) / adata.X.mean(axis=1).std()
    adata.X[(adata.obs["batch"] == first_batch(adata)).to_numpy()] += 1
    options = {"n_latent": 40, "n_steps": 15}
    table = transfer(
        adata,
        label="dose",
        methods=["pca", "adae"],
        held_out=first_batch(adata),
        options=options,
        composition="reference",
    )
    plain, corrected = table.itertuples()
    assert plain.metric == "mse"
    assert plain.gap == pytest.approx(plain.external - plain.internal) and plain.gap > 5
    assert corrected.external < 0.5


def test_the_embedding_sees_neither_the_held_out_domain_nor_a_label(cohort, fits):
    table = transfer(cohort, label=["label", "age"], methods="adae", held_out=first_batch(cohort))
    assert table[["label", "metric"]].to_numpy().tolist() == [["label", "auroc"], ["age", "mse"]]
    ((rows, obs, _),) = fits
    np.testing.assert_array_equal(rows, np.flatnonzero(cohort.obs["batch"] != first_batch(cohort)))
    assert list(obs) == ["batch"]


@pytest.mark.parametrize("method", ["pca", "adae", "metcc"])
def test_the_internal_score_does_not_depend_on_the_held_out_rows(cohort, method):
    before = transfer(cohort, methods=method, held_out=first_batch(cohort))
    is_first = (cohort.obs["batch"] == first_batch(cohort)).to_numpy()
    cohort.X[is_first] = cohort.X[is_first][::-1, ::-1]
    after = transfer(cohort, methods=method, held_out=first_batch(cohort))
    assert after["internal"][0] == before["internal"][0] and after["external"][0] < before["external"][0]


@pytest.mark.parametrize(("n_batches", "fit_on_all"), [(2, False), (3, True)])
def test_only_unsupervised_embeddings_are_fitted_on_all_domains(fits, n_batches, fit_on_all):
    adata = adae.datasets.simulate("bulk", n_obs=120, n_vars=40, n_batches=n_batches)
    table = transfer(adata, methods=["adae", "metcc"], fit_on_all=fit_on_all)
    assert table["fitted_on_all"].tolist() == [True] * n_batches + [False] * n_batches
    assert len(fits) == 1 + n_batches and len(fits[0][0]) == adata.n_obs
    for batch, (rows, _, _) in zip(adata.obs["batch"].cat.categories, fits[1:], strict=True):
        assert (adata.obs["batch"].iloc[rows] != batch).all()
        assert len(rows) == pytest.approx(0.8 * (adata.obs["batch"] != batch).sum(), abs=1)


def test_a_continuous_domain_splits_at_one_standard_deviation(cohort, fits):
    cohort.obs.loc[cohort.obs_names[:5], "age"] = np.nan
    table = transfer(cohort, domain="age", methods="adae")
    assert table["domain"].tolist() == ["centre", "edges"]
    age = cohort.obs["age"]
    distance = (age - age.mean()).abs() / age.std(ddof=0)
    np.testing.assert_array_equal(fits[0][0], np.flatnonzero(distance > 1))
    np.testing.assert_array_equal(fits[1][0], np.flatnonzero(distance <= 1))


def test_a_domain_with_one_class_has_no_external_score(cohort, caplog):
    cohort.obs.loc[cohort.obs["batch"] == first_batch(cohort), "label"] = cohort.obs["label"].iloc[0]
    table = transfer(cohort)
    assert table["external"].isna().tolist() == [True, False, False] and table["internal"].notna().all()
    assert first_batch(cohort) in caplog.text


def test_a_domain_that_holds_every_label_has_no_score_with_groups_either(cohort):
    cohort.obs["label"] = cohort.obs["label"].where(cohort.obs["batch"] == first_batch(cohort))
    cohort.obs["subject"] = (np.arange(cohort.n_obs) // 3).astype(str)
    assert transfer(cohort, groups="subject")["internal"].isna().tolist() == [True, False, False]


def test_metcc_is_at_chance_with_shuffled_labels():
    # Wide enough for the network to learn every shuffled label that it is shown.
    adata = adae.datasets.simulate("bulk", n_obs=300, n_vars=150)
    adata.obs["label"] = np.random.default_rng(0).permutation(adata.obs["label"])
    keywords = {"methods": "metcc", "options": {"n_steps": 100}, "progress": False}
    table = adae.tl.generalization(adata, "batch", "label", n_seeds=1, **keywords)
    assert table[["internal", "external"]].mean().between(0.35, 0.65).all()
    assert adae.tl.cross_validate(adata, "label", **keywords)["score"].between(0.38, 0.62).all()


def test_every_form_of_the_input_gives_the_same_scores(cohort):
    expected = transfer(cohort)
    cohort.obsm["values"], cohort.layers["values"] = cohort.X.copy(), sparse.csc_matrix(cohort.X)
    cohort.X = None
    for source in ("layer", "obsm"):
        pd.testing.assert_frame_equal(transfer(cohort, **{source: "values"}), expected, atol=1e-3)


def test_counts_with_many_classes_and_missing_labels():
    adata = adae.datasets.simulate(n_obs=300, n_vars=200)
    adata.obs.loc[adata.obs_names[::4], "label"] = np.nan
    table = transfer(adata, methods=["pca", "hcp"], metric="pr_auc", held_out=first_batch(adata))
    assert (table["metric"] == "pr_auc").all() and (table["internal"] > 0.7).all()


def test_large_data_is_sampled_with_its_labelled_rows_first(cohort, fits, monkeypatch):
    monkeypatch.setattr(_trial, "MAX_ROWS", 150)
    cohort.obs.loc[cohort.obs_names[70:], "label"] = np.nan
    transfer(cohort, methods="metcc", held_out=first_batch(cohort))
    ((rows, obs, _),) = fits
    n_labelled = (cohort.obs["batch"][:70] != first_batch(cohort)).sum()
    assert len(rows) < 110 and obs["label"].count() == pytest.approx(0.8 * n_labelled, abs=1)


def test_of_very_many_domains_a_sample_keeps_a_few_and_the_held_out_one(fits, monkeypatch):
    monkeypatch.setattr(_trial, "MAX_ROWS", 200)
    adata = adae.datasets.simulate("bulk", n_obs=3000, n_vars=30)
    adata.obs["donor"] = (np.arange(adata.n_obs) // 50).astype(str)
    table = transfer(adata, domain="donor", methods="autoencoder", held_out=41)
    assert table["domain"].tolist() == ["41"] and table["external"].notna().all()
    assert fits[0][1]["donor"].astype(str).value_counts().tolist() == [50] * 3


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"methods": ["adae", "combatt"]}, "Nearest names: .'combat'"),
        ({"methods": []}, "methods is empty"),
        ({"domain": "batchh"}, "Nearest names: .'batch'"),
        ({"domain": "label"}, "both a confounder and the label"),
        ({"domain": "age", "methods": ["adae", "combat"]}, "'combat' needs classes, but 'age'"),
        ({"label": "age", "methods": ["adae", "metcc"]}, "'metcc' needs classes, but 'age'"),
        ({"label": "few"}, "too few rows"),
        ({"domain": "donor"}, "60 domains of 'donor'"),
        ({"held_out": "elsewhere"}, "not in the domains of 'batch'"),
        ({"n_seeds": 0}, "n_seeds"),
        ({"metric": "f1"}, "metric"),
        ({"composition": "same"}, "composition must be one of"),
        ({"options": {"latent": 3}}, "Nearest names: .'n_latent'"),
        ({"options": {"dropout": 2}}, "dropout"),
    ],
)
def test_bad_requests_are_refused_before_any_fit(cohort, fits, keywords, message):
    cohort.obs["donor"] = (np.arange(cohort.n_obs) // 3).astype(str)
    cohort.obs["few"] = cohort.obs["label"].where(np.arange(cohort.n_obs) < 10)
    with pytest.raises(ValueError, match=message):
        transfer(cohort, **{"methods": "adae", **keywords})
    assert not fits


def test_precision_is_that_of_the_rarer_class():
    wanted = prediction.outcomes(np.array([1, 1, 1, 0]))
    predicted = np.array([[0.9, 0.1], [0.1, 0.9], [0.2, 0.8], [0.8, 0.2]])
    assert prediction.score("pr_auc", predicted, wanted, np.ones(4, bool)) == 0.5


def test_cross_validation_finds_the_batch_in_pca_and_not_after_correction(cohort):
    table = adae.tl.cross_validate(cohort, "label", ["batch", "age"], methods=["pca", "adae"], **QUICK)
    assert len(table) == 2 * 3 * 2 and (table["score_sd"] >= 0).all()
    assert dict(zip(table["target"], table["metric"], strict=True)) == {
        "label": "auroc",
        "batch": "accuracy",
        "age": "accuracy",
    }
    scores = table.pivot_table(index="target", columns="method", values="score")
    assert scores.loc["batch", "pca"] > 0.9 and scores.loc["batch", "adae"] < 0.5
    assert (scores.loc["label"] > 0.7).all() and (scores.loc["age"] < 0.3).all()
    assert table["chance"][table["target"] == "age"].tolist() == pytest.approx([0.2] * 4)


def test_cross_validation_scores_paired_samples_without_a_warning(cohort):
    cohort.obs["subject"] = (np.arange(cohort.n_obs) // 2).astype(str)
    with warnings.catch_warnings(action="error", category=UserWarning):
        table = adae.tl.cross_validate(cohort, "label", "subject", methods="pca", **QUICK)
    assert table["score"].notna().all()


def test_pca_ignores_an_option_that_only_metcc_has(cohort, fits):
    options = {"loss": "contrastive", "n_steps": 1}
    table = adae.tl.cross_validate(cohort, "label", options=options, progress=False)
    assert set(table["method"]) == {"pca", "metcc"}
    assert [keywords["loss"] for _, _, keywords in fits] == ["contrastive"] * 4


def test_cross_validation_holds_each_row_out_once(cohort, fits):
    adae.tl.cross_validate(cohort, "label", "batch", methods="metcc_paper", **QUICK)
    assert (np.bincount(np.concatenate([rows for rows, _, _ in fits])) == 3).all()
    assert all(list(obs) == ["label"] for _, obs, _ in fits)


@pytest.mark.parametrize(
    ("label", "methods", "message"),
    [("age", "pca", "needs classes"), ("label", "hcp", "removes a confounder")],
)
def test_cross_validation_refuses_what_it_cannot_score(cohort, label, methods, message):
    with pytest.raises(ValueError, match=message):
        adae.tl.cross_validate(cohort, label, methods=methods)
