import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse
from sklearn.decomposition import PCA
from support import annotated

import adae
from adae._data.groups import group_means
from adae._metrics import neighbours, structure


def study(n=300, labels=None):
    """Three populations in two batches. X is the truth plus a batch shift."""
    rng = np.random.default_rng(0)
    batch = np.arange(n) % 2
    label = np.arange(n) // 2 % 3 if labels is None else labels
    truth = rng.normal(size=(n, 8)) + 8 * np.eye(8)[label]
    shifted = truth + 6 * np.eye(8)[7] * batch[:, None]
    obs = pd.DataFrame({"batch": batch, "label": label}, index=np.arange(n).astype(str)).astype(str)
    return AnnData(shifted, obs=obs, obsm={"X_clean": truth, "X_shifted": shifted})


def test_verdicts_and_default_embeddings():
    adata = study()
    adata.obsm["X_noise"] = np.random.default_rng(1).normal(size=(300, 8))
    adata.obsm["X_umap"] = adata.obsm["X_gene_clusters"] = adata.obsm["X_clean"]
    before = str(adata)
    table = adae.tl.audit(adata, "batch", label="label")
    assert table["verdict"].to_dict() == {
        "X_clean": "fine",
        "X_shifted": "under-corrected",
        "X_noise": "over-corrected",
    }
    assert table.loc["X_shifted", "leakage_low"] > 0.9
    assert table["total"].idxmax() == "X_clean"
    assert str(adata) == before


def test_a_label_fixed_by_the_batch_cannot_be_separated():
    row = adae.tl.audit(study(60, np.arange(60) % 2), "batch", label="label", use_rep="X_clean").iloc[0]
    assert (row["verdict"], row["entanglement"], row["one_batch_labels"]) == (
        "cannot be separated",
        1,
        "0, 1",
    )


def case_control(n_donors=12, effect=8):
    """Three populations in donors of one condition each, with both effects, the condition's or none."""
    adata, donor = study(900), np.arange(900) // 6 % n_donors
    adata.obs["donor"], adata.obs["condition"] = donor.astype(str), np.where(donor % 2, "case", "control")
    plain = np.c_[adata.obsm["X_clean"], np.zeros((900, n_donors))]
    kept = plain + effect * np.outer(donor % 2, np.eye(8 + n_donors)[6])
    raw = kept + 4 * np.eye(8 + n_donors)[8 + donor]
    return AnnData(raw, obs=adata.obs, obsm={"kept": kept, "plain": plain, "raw": raw})


@pytest.mark.parametrize("by_label", [False, True])
def test_donors_nested_in_the_label_are_compared_within_it(by_label):
    table = adae.tl.audit(case_control(), "donor", label="condition", by_label=by_label)
    for key, verdict in {"kept": "fine", "plain": "over-corrected", "raw": "under-corrected"}.items():
        assert set(table.loc[[key], "verdict"]) == {verdict}


def test_the_donors_own_effects_are_not_a_lost_condition():
    adata = case_control(effect=0)
    table = adae.tl.audit(adata, "donor", label="condition", use_rep="plain", by_label=True)
    assert (table["separation_before"] < 0.25).all() and "over-corrected" not in set(table["verdict"])


def test_four_donors_cannot_show_that_a_condition_was_lost():
    row = adae.tl.audit(case_control(4), "donor", label="condition", use_rep="plain").iloc[0]
    assert row["verdict"] == "inconclusive" and "by chance" in row["reason"]


def test_a_run_that_is_the_condition_cannot_be_separated_beside_nested_donors():
    adata = case_control()
    adata.obs["run"] = "run of " + adata.obs["condition"]
    row = adae.tl.audit(adata, ["donor", "run"], label="condition", use_rep="kept").iloc[0]
    assert row["verdict"] == "cannot be separated" and row["reason"].startswith("'run' and the label")


@pytest.mark.parametrize("label", [None, "label"])
def test_a_condition_that_the_fit_protected_is_not_leakage_of_its_donors(label):
    adata = case_control()
    assert adae.tl.audit(adata, "donor", label=label, use_rep="kept")["verdict"].item() == "under-corrected"
    adata.uns["kept"] = adata.uns["raw"] = {"supervised_by": ["condition"]}
    table = adae.tl.audit(adata, "donor", label=label, use_rep=["kept", "raw"])
    assert list(table["verdict"]) == ["fine", "under-corrected"]
    assert "'condition'" in table.loc["kept", "reason"]


def test_a_continuous_condition_with_nested_donors():
    adata = case_control(16, effect=0)
    adata.obs["age"] = age = 30.5 + 2 * adata.obs["donor"].astype(int)
    trend = np.outer(age, np.eye(24)[6]) / 40
    adata.obsm["kept"], adata.X = adata.obsm["kept"] + trend, adata.X + trend
    table = adae.tl.audit(adata, "donor", label="age", use_rep=["kept", "raw"])
    assert list(table["verdict"]) == ["fine", "under-corrected"]
    assert table["leakage_within_label"].notna().all()


def test_one_batch_populations_may_differ_but_not_merge():
    labels = np.where(np.arange(300) < 150, 0, 1 + np.arange(300) % 2)
    adata = study(labels=labels)
    adata.obsm["X_merged"] = adata.obsm["X_clean"] + 8 * np.outer(labels == 2, np.eye(8)[1] - np.eye(8)[2])
    table = adae.tl.audit(adata, "batch", label="label", use_rep=["X_clean", "X_merged"])
    assert list(table["verdict"]) == ["fine", "over-corrected"]
    assert table.loc["X_clean", "leakage"] > 0.3 > table.loc["X_clean", "leakage_within_label"]


@pytest.mark.parametrize(("seen", "is_seen"), [("label", True), ("copy", True), ("gone", True), ("x", False)])
def test_a_label_that_the_fit_saw_is_not_scored(seen, is_seen):
    adata = study(60)
    adata.obs["copy"], adata.obs["x"] = "type " + adata.obs["label"], list("aaaaaabbbbbb" * 5)
    adata.obsm["X_adae"], adata.uns["adae"] = adata.obsm["X_clean"], {"supervised_by": np.array([seen])}
    row = adae.tl.audit(adata, "batch", label="label", use_rep="X_clean").iloc[0]
    assert row["label_seen"] == is_seen == ("The fit saw" in row["reason"])
    assert (row[["kmeans_nmi", "clisi", "graph_connectivity", "label_kept", "total"]].isna() == is_seen).all()


def test_several_confounders_with_missing_values():
    adata = study(120)
    adata.obs["age"] = 50 + 10 * adata.obsm["X_clean"][:, 5]
    adata.obs.iloc[:5] = np.nan
    adata.X[7, 3] = np.nan
    row = adae.tl.audit(adata, ["batch", "age"], use_rep="X_clean").iloc[0]
    assert row["leakage"] == row["leakage[age]"] > 0.9 > 0.3 > row["leakage[batch]"]
    assert (row["verdict"], row["n_scored"]) == ("under-corrected", 115)


def test_twenty_rows_can_show_a_fault_but_not_its_absence():
    table = adae.tl.audit(study(20), "batch", label="label")
    assert list(table["verdict"]) == ["inconclusive", "under-corrected"]
    assert "rows are too few" in table.loc["X_clean", "reason"]


@pytest.mark.parametrize("by_label", [False, True])
def test_an_embedding_without_its_data_is_never_fine(by_label):
    adata = study()
    adata.obsm["X_noise"], adata.X = np.random.default_rng(1).normal(size=(300, 8)), None
    table = adae.tl.audit(adata, "batch", label="label", by_label=by_label)
    assert set(table.drop("X_shifted")["verdict"]) == {"inconclusive"}
    assert table.drop("X_shifted")["reason"].str.contains("reference=").all()
    assert (table.loc[["X_shifted"], "verdict"] == "under-corrected").all()


@pytest.mark.parametrize("n_samples", [1, 8, 30])
def test_a_batch_effect_is_not_hidden_by_naming_its_samples(n_samples):
    adata = study(1500)
    drawn = np.random.default_rng(0).integers(n_samples, size=1500).astype(str)
    adata.obs["sample"] = adata.obs["batch"] + "/" + drawn
    table = adae.tl.audit(adata, "sample", label="label", max_rows=400)
    assert list(table["verdict"]) == ["fine", "under-corrected"]
    assert table.loc["X_shifted", "leakage_within_label"] > 0.9


def uneven_cohort(label):
    """Two studies with another mix of `label`, which is one source of variation among many."""
    rng, batch = np.random.default_rng(0), np.arange(400) // 200
    truth = rng.normal(size=(400, 30)) + 3 * np.outer(label / label.std() / 2, np.eye(30)[0])
    values = truth + 3 * rng.normal(size=(2, 30))[batch]
    centred = values - pd.DataFrame(values).groupby(batch).transform("mean").to_numpy()
    obs = pd.DataFrame({"batch": batch.astype(str)}, index=np.arange(400).astype(str))
    return AnnData(
        values, obs=obs, obsm={"truth": truth, "raw": values, "centred": centred, "cut": truth[:, 1:]}
    )


def test_a_lost_diagnosis_is_over_correction():
    is_case = np.arange(400) % 10 < np.repeat([1, 9], 200)
    adata = uneven_cohort(is_case)
    adata.obs["label"] = np.where(is_case, "case", "control")
    table = adae.tl.audit(adata, "batch", label="label", use_rep=["truth", "raw", "centred", "cut"])
    assert list(table["verdict"]) == ["fine", "under-corrected", "over-corrected", "over-corrected"]
    assert "'case' lost" in table.loc["centred", "reason"]


def test_a_continuous_label_is_judged_by_its_quartiles():
    age = np.random.default_rng(1).normal(50, 10, 400) + np.repeat([0, 15], 200)
    adata = uneven_cohort(age)
    adata.obs["age"] = np.where(np.arange(400) < 4, np.nan, age)
    table = adae.tl.audit(adata, "batch", label="age", use_rep=["truth", "raw", "cut"])
    assert list(table["verdict"]) == ["fine", "under-corrected", "over-corrected"]
    quartiles = adae.tl.audit(adata, "batch", label="age", use_rep="cut", by_label=True).loc["cut"]
    assert list(quartiles["n_rows"]) == [99] * 4 and quartiles.index[-1].endswith(f"to {age.max():.4g}")


def test_one_lost_type_of_the_pancreas_is_found_and_named():
    adata = adae.datasets.pancreas()
    adata = adata[adata.obs["batch"].str.startswith("human")].copy()
    logged = np.log1p(adata.X.toarray() / np.asarray(adata.X.sum(axis=1)) * 1e4)
    points = adata.obsm["X_pca"] = PCA(30, random_state=0).fit_transform(logged)
    host, lost = (adata.obs["label"].to_numpy() == name for name in ("beta", "quiescent_stellate"))
    adata.obsm["merged"] = points + np.outer(lost, points[host].mean(axis=0) - points[lost].mean(axis=0))
    row = adae.tl.audit(adata, "batch", label="label", use_rep="merged").iloc[0]
    assert row["verdict"] == "over-corrected" and row["reason"].startswith("'quiescent_stellate' lost")
    assert row["reason"].count("lost") == 1 and row["label_kept"] > 0.9


def test_a_tight_type_moved_into_a_loose_one_is_lost_although_its_neighbours_are_its_own():
    rng, kind = np.random.default_rng(0), np.repeat([0, 1, 2], [300, 200, 60])
    noise = rng.normal(size=(560, 20)) * np.where(kind == 2, 0.3, 1)[:, None]
    adata = annotated(np.zeros((560, 1)), batch=rng.choice(["a", "b"], 560), label=np.array([*"xyz"])[kind])
    adata.obsm["X_pca"] = noise + 8 * np.eye(20)[kind]
    adata.obsm["merged"] = noise - group_means(noise, kind)[kind] + 8 * np.eye(20)[kind % 2]
    row = adae.tl.audit(adata, "batch", label="label", use_rep="merged").iloc[0]
    assert row["verdict"] == "over-corrected" and row["reason"].startswith("'z' lost")
    assert row["reason"].count("lost") == 1


@pytest.mark.parametrize("is_seen", [False, True])
def test_a_loss_is_relative_to_a_weak_start(is_seen):
    adata = study(1200)
    is_weak = (adata.obs["label"] == "2").to_numpy()
    merged = adata.obsm["X_clean"] + 8 * np.outer(is_weak, np.eye(8)[1] - np.eye(8)[2])
    adata.obs.loc[is_weak & (np.arange(1200) % 24 > 6), "label"] = "1"
    is_weak = (adata.obs["label"] == "2").to_numpy()
    adata.obsm["X_pca"], adata.obsm["X_adae"] = merged + 2 * np.outer(is_weak, np.eye(8)[2]), merged
    adata.uns["adae"] = {"supervised_by": ["label"] * is_seen}
    row = adae.tl.audit(adata, "batch", label="label", use_rep="X_adae", by_label=True).loc["X_adae", "2"]
    assert row["separation_before"] < 0.4 and row["verdict"] == "over-corrected"
    relative = 1 - row["separation"] / row["separation_before"]
    assert row["label_loss"] == pytest.approx(relative, nan_ok=True) and np.isnan(relative) == is_seen


def test_by_label_tells_which_label_leaks():
    adata = study(900)
    is_apart = (adata.obs["label"] == "1") & (adata.obs["batch"] == "0")
    adata.obsm["X_shifted"] = adata.obsm["X_clean"] + 6 * np.outer(is_apart, np.eye(8)[7])
    table = adae.tl.audit(adata, "batch", label="label", by_label=True)
    assert table.index.names == ["embedding", "label"] and len(table) == 6
    assert table["verdict"][table["verdict"] != "fine"].to_dict() == {("X_shifted", "1"): "under-corrected"}
    assert table.loc[("X_shifted", "1"), "leakage"] > 0.9
    assert (table[["n_rows", "n_batches", "label_loss"]] == [300, 2, 0]).all(axis=None)


def test_a_column_keeps_the_kind_that_it_had_in_the_fit():
    adata = adae.datasets.simulate("bulk", n_obs=80, n_vars=60)
    adata.obs["run_order"] = np.arange(1, 81)
    adae.tl.fit(adata, "run_order", continuous="run_order", n_steps=5, progress=False)
    table = adae.tl.audit(adata, "run_order")
    assert table["leakage"].notna().all()
    pd.testing.assert_frame_equal(table, adae.tl.audit(adata, "run_order", continuous="run_order"))
    with pytest.raises(ValueError, match="a level per row"):
        adae.tl.audit(adata, "run_order", categorical="run_order")


def test_the_searches_do_not_grow_with_the_levels(monkeypatch):
    searches, rankings = [], []
    search, rank = neighbours.NearestNeighbors, structure.rankdata
    monkeypatch.setattr(neighbours, "NearestNeighbors", lambda **k: searches.append(1) or search(**k))
    monkeypatch.setattr(structure, "rankdata", lambda *a, **k: rankings.append(1) or rank(*a, **k))
    adata = study(1800)
    adata.obs["batch"] = (np.arange(1800) // 6).astype(str)
    assert adae.tl.audit(adata, "batch", label="label", use_rep="X_clean")["verdict"].item() == "fine"
    assert 0 < len(searches) < 10 and len(rankings) == structure.MAX_GROUPS < 300


def test_a_thousand_batches_of_sparse_counts_are_sampled():
    adata = study(6000)
    counts = np.random.default_rng(0).poisson(np.tile(np.abs(adata.obsm["X_clean"]), 8))
    adata = AnnData(sparse.csr_matrix(counts), obs=adata.obs, obsm={"X_clean": adata.obsm["X_clean"]})
    adata.obs["batch"] = (np.arange(6000) // 6).astype(str)
    row = adae.tl.audit(adata, "batch", label="label", max_rows=300).iloc[0]
    assert (row["verdict"], row["n_scored"]) == ("fine", 300)
    assert row["structure_kept"] > 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_rep": "X_claen"}, "X_clean"),
        ({"use_rep": "X_nan"}, "NaN"),
        ({"by_label": True}, "label="),
        ({"label": ["label", "age"]}, "Name one obs column"),
    ],
)
def test_bad_input_is_named(options, message):
    adata = study(20)
    adata.obsm["X_nan"] = np.full((20, 3), np.nan)
    with pytest.raises(ValueError, match=message):
        adae.tl.audit(adata, "batch", **options)
