"""Confounders of every kind are read rightly and removed, and protected biology stays."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, cross_val_score
from support import cells, cohort, embed, predictability, quick, same_share

import adae
from adae._data.columns import read_columns


def explained(embedding, values):
    probes = (
        RidgeCV(np.logspace(-2, 3, 6)),
        RandomForestRegressor(30, min_samples_leaf=3, max_features=0.3, random_state=0),
    )
    return max(
        cross_val_score(p, embedding, values, cv=KFold(3, shuffle=True, random_state=0)).mean()
        for p in probes
    )


def test_a_misspelt_column_is_refused_with_the_nearest_names():
    with pytest.raises(KeyError, match=r"'Bacth'.*Nearest names: \['batch'"):
        quick(cohort(), "Bacth")


@pytest.mark.parametrize(
    ("name", "values", "is_categorical"),
    [
        ("c", [1, 2, 3] * 20, True),
        ("c", [1.0, 2.0, np.nan] * 20, True),
        ("c", [True, False] * 30, True),
        ("c", list(range(1, 31)) * 2, True),
        ("donor", [7 * n + 100 for n in range(30)] * 2, True),
        ("c", list(range(25, 85)), False),
        ("Age", [31, 45, 62] * 20, False),
        ("c", [0.5, 1.5] * 30, False),
    ],
)
def test_whole_numbers_are_read_by_the_rule_and_can_be_overruled(name, values, is_categorical):
    obs = pd.DataFrame({name: values})
    assert read_columns(obs, name)[0].is_categorical is is_categorical
    assert read_columns(obs, name, categorical=name)[0].is_categorical
    assert not read_columns(obs, name, continuous=name)[0].is_categorical


def test_the_reading_of_whole_numbers_is_logged(caplog):
    read_columns(pd.DataFrame({"c": [1, 2, 3]}), "c")
    assert "read as categorical; continuous='c' overrules" in caplog.text


@pytest.mark.parametrize("make", [cells, cohort])
def test_rows_without_a_batch_are_embedded_and_counted(make, caplog):
    adata = make()
    truth = adata.obs["batch"].copy()
    adata.obs.loc[adata.obs_names[:20], "batch"] = None
    embedding = embed(adata)
    assert f"20 of {adata.n_obs} rows have no value" in caplog.text
    assert same_share(embedding, adata.obs["label"])[:20].mean() > 0.6
    assert predictability(embedding[20:], truth[20:]) < 0.2


@pytest.mark.parametrize(
    "convert",
    [
        lambda batch: pd.Categorical(batch, ["unused", "b2", "b1", "b0"]),
        lambda batch: batch.astype("string"),
        lambda batch: batch.str[1].astype(int).astype("Int64"),
        lambda batch: batch.str[1].astype(float),
        lambda batch: batch.astype(object).map({"b0": 1, "b1": "2", "b2": "x"}),
        lambda batch: batch.map({"b0": "a/b", "b1": "c d", "b2": "é"}),
        lambda batch: pytest.importorskip("pyarrow") and batch.astype("string[pyarrow]"),
    ],
)
def test_any_column_type_and_name_gives_the_same_result_and_can_be_saved(convert, tmp_path):
    adata = cohort()
    expected = quick(adata.copy())
    adata.obs["lot / é"] = convert(adata.obs["batch"])
    np.testing.assert_array_equal(quick(adata, "lot / é"), expected)
    del adata.obs["lot / é"]  # AnnData itself refuses to write some of these columns
    adata.write_h5ad(tmp_path / "a.h5ad")
    assert adae.Model.from_anndata(ad.read_h5ad(tmp_path / "a.h5ad")).confounders == ["lot / é"]


@pytest.mark.parametrize("make", [cells, lambda: cohort(signal=1.5)])
def test_batches_of_one_or_two_rows_keep_their_biology(make):
    adata = make()
    rows = np.flatnonzero(adata.obs["label"] == adata.obs["label"].iloc[0])[:3]
    adata.obs.loc[adata.obs_names[rows], "batch"] = ["lone", "pair", "pair"]
    embedding = embed(adata)
    assert same_share(embedding, adata.obs["label"])[rows].min() >= 0.7
    lengths = np.linalg.norm(embedding, axis=1)
    assert lengths[rows].min() > 0.5 * np.median(lengths)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (None, "no values"),
        ([f"s{i}" for i in range(180)], "180 levels"),
        (range(180), "180 levels"),
    ],
)
def test_no_level_or_a_level_per_row_is_refused(values, message):
    adata = cohort()
    adata.obs["c"] = values
    with pytest.raises(ValueError, match=f"'c'.*{message}"):
        quick(adata, "c")


def test_a_thousand_donors_nested_in_studies():
    adata = cells(15_000, n_genes=100, n_batches=1000, effect=0.3)
    study = adata.obs["batch"].str[1:].astype(int).to_numpy() % 4
    adata.X = np.round(adata.X * np.exp(0.7 * np.random.default_rng(0).normal(size=(4, 100)))[study])
    adata.obs["study"] = study.astype(str)
    embedding = embed(adata, ["batch", "study"])[:3000]
    assert same_share(embedding, adata.obs["label"][:3000]).mean() > 0.95
    assert same_share(embedding, study[:3000]).mean() < 0.42  # 0.25 at random, 1 uncorrected


def test_random_batches_leave_neighbourhoods_as_good():
    adata = cells(effect=0, n_types=10, n_genes=80)
    plain = same_share(embed(adata, None, method="autoencoder"), adata.obs["label"]).mean()
    assert same_share(embed(adata), adata.obs["label"]).mean() > plain - 0.02


def test_populations_of_one_batch_stay_apart():
    adata = cells(1500, n_batches=2, n_types=5)
    pair = adata.obs["batch"].astype(str) + adata.obs["label"].astype(str)
    adata = adata[~pair.isin(["b0t0", "b1t1"])].copy()
    purity = same_share(embed(adata), adata.obs["label"])
    assert purity[adata.obs["label"].isin(["t0", "t1"])].mean() > 0.97


@pytest.mark.parametrize("make", [cells, lambda: cohort(300)])
def test_a_bent_continuous_confounder_goes_together_with_a_categorical_one(make):
    adata = make()
    rng = np.random.default_rng(1)
    age = rng.uniform(-1.5, 1.5, adata.n_obs)
    values = np.log1p(adata.X) if make is cells else adata.X
    values = values + np.c_[age, age**2] @ (0.2 * rng.normal(size=(2, adata.n_vars)))
    adata.X, adata.obs["age"] = values.astype(np.float32), 50 + 15 * age
    assert explained(quick(adata), age) > 0.5
    adata.obs.loc[adata.obs_names[:5], "age"] = np.nan
    embedding = embed(adata, ["age", "batch"])
    assert explained(embedding, age) < 0.1
    assert predictability(embedding, adata.obs["batch"]) < 0.2
    assert predictability(embedding, adata.obs["label"]) > 0.8


def separation(embedding, is_case):
    """AUROC along the line between the class means."""
    return roc_auc_score(
        is_case, embedding @ (embedding[is_case].mean(axis=0) - embedding[~is_case].mean(axis=0))
    )


def test_protect_keeps_biology_that_is_uneven_over_the_batches():
    adata = cohort(300, signal=0.3, case_share=[0.05, 0.5, 0.95])
    is_case = (adata.obs["label"] == "case").to_numpy()
    plain = separation(embed(adata), is_case)
    adata.obs.loc[adata.obs_names[::4], "label"] = None
    protected = separation(embed(adata, protect="label"), is_case)
    assert protected > max(0.9, plain + 0.15)


def test_protect_keeps_a_condition_in_cells():
    adata = cells(1200)
    rng = np.random.default_rng(1)
    is_case = rng.random(1200) < adata.obs["batch"].map({"b0": 0.05, "b1": 0.5, "b2": 0.95}).to_numpy(float)
    adata.X[is_case, :30] += rng.poisson(0.8, (is_case.sum(), 30))
    adata.obs["treated"] = is_case
    plain = separation(embed(adata), is_case)
    assert separation(embed(adata, protect="treated"), is_case) > plain + 0.15


@pytest.mark.parametrize("make", [cells, lambda: cohort(400)])
def test_protect_invents_no_biology(make):
    adata = make()
    shuffled = np.random.default_rng(7).choice(["x", "y"], adata.n_obs)
    is_given = np.arange(adata.n_obs) % 2 == 0
    adata.obs["shuffled"] = np.where(is_given, shuffled, None)
    embedding = embed(adata, protect="shuffled")
    assert predictability(embedding[is_given], shuffled[is_given]) < 0.15
    assert predictability(embedding[~is_given], shuffled[~is_given]) < 0.15


def test_a_protected_column_that_the_confounder_fixes_is_refused_with_the_cross_table():
    with pytest.raises(ValueError, match=r"(?s)'label'.*b2"):
        quick(cohort(case_share=[0, 0, 1]), protect="label")


def test_distinct_classes_of_a_cohort_survive_an_uneven_mix_without_labels():
    adata = cohort(240, n_genes=400, signal=1.5, case_share=[0.5, 0.15, 1])
    assert separation(embed(adata), (adata.obs["label"] == "case").to_numpy()) > 0.99


@pytest.mark.parametrize("make", [cells, cohort])
def test_strength_lowers_leakage_step_by_step(make):
    adata = make()
    mixing = [same_share(embed(adata, strength=s), adata.obs["batch"], k=20).mean() for s in (0, 0.5, 1, 4)]
    assert mixing[0] > 0.7
    assert mixing[0] > mixing[1] > mixing[2] > mixing[3] - 0.01
    assert mixing[2] < 0.37
