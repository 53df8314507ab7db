"""What the user knows: cell-type labels, and donors nested in conditions."""

import numpy as np
import pandas as pd
import pytest
from support import annotated, cells, cohort, embed, mapped, predictability, same_share

import adae


def subtle(seed=0):
    """Types t0 and t1 differ in a few faint genes only."""
    adata, rng = cells(2000, n_genes=400, n_types=3, seed=seed), np.random.default_rng(seed)
    is_split = ((adata.obs["label"] == "t0") & (rng.random(2000) < 0.4)).to_numpy()
    adata.X[is_split, :25] += rng.poisson(0.45, (is_split.sum(), 25))
    adata.obs["label"] = np.where(is_split, "t9", adata.obs["label"])
    return adata, adata.obs["label"].isin(["t0", "t9"]).to_numpy()


@pytest.mark.parametrize("case", ["few", "one batch", "partly wrong"])
def test_labels_sharpen_the_rows_that_lack_them_and_batches_still_mix(case):
    (adata, is_close), rng = subtle(), np.random.default_rng(1)
    truth = adata.obs["label"].to_numpy(str)
    is_hidden = (
        (adata.obs["batch"] != "b0").to_numpy()
        if case == "one batch"
        else rng.random(2000) < (0.8 if case == "few" else 0.3)
    )
    adata.obs["given"] = np.where(
        is_hidden, rng.permutation(truth) if case == "partly wrong" else "Unknown", truth
    )
    plain, guided = embed(adata), embed(adata, label="given", unlabelled="Unknown")
    asked = is_close & is_hidden
    assert same_share(guided, truth)[asked].mean() > same_share(plain, truth)[asked].mean() + 0.05
    assert same_share(guided, adata.obs["batch"]).mean() < 0.42
    assert "label" in adata.uns["adae"]["history"]["metric"]
    assert list(adata.uns["adae"]["supervised_by"]) == ["given"]
    np.testing.assert_allclose(
        mapped(annotated(adata.X, batch=adata.obs["batch"].to_numpy()), adata), guided, atol=1e-4
    )


def test_structure_inside_a_label_stays():
    adata = cells(1500, n_types=6)
    adata.obs["coarse"] = adata.obs["label"].isin(["t0", "t1", "t2"]).astype(str)
    assert same_share(embed(adata, label="coarse"), adata.obs["label"]).mean() > 0.95


def test_a_label_that_is_coarser_in_one_batch_does_not_split_the_batches():
    adata, is_close = subtle()
    is_coarse = (adata.obs["batch"] == "b0").to_numpy()
    adata.obs["given"] = np.where(is_close & is_coarse, "either", adata.obs["label"])
    assert same_share(embed(adata, label="given"), is_coarse)[is_close & is_coarse].mean() < 0.45


def test_shuffled_labels_guide_nothing(caplog):
    adata = cells()
    adata.obs["given"] = np.random.default_rng(0).permutation(adata.obs["label"])
    embedding = embed(adata, label="given")
    assert "do not bear out" in caplog.text
    assert same_share(embedding, adata.obs["given"]).mean() < 0.28
    assert same_share(embedding, adata.obs["label"]).mean() > 0.97


def test_unlabelled_serves_metcc_and_protect():
    for options in ({"method": "metcc", "label": "given"}, {"protect": "given"}):
        adata = cohort()
        adata.obs["given"] = adata.obs["label"].mask(np.arange(180) % 3 == 1)
        expected = embed(adata, n_steps=5, **options)
        adata.obs["given"] = adata.obs["given"].fillna("?")
        np.testing.assert_array_equal(embed(adata, n_steps=5, unlabelled="?", **options), expected)


def nested(make, effect):
    adata = make(n_batches=8)
    is_case = adata.obs["batch"].isin(["b0", "b2", "b4", "b6"]).to_numpy()
    change, rng = effect * np.random.default_rng(2).normal(size=adata.n_vars), np.random.default_rng(3)
    is_counts = adata.X.min() == 0
    adata.X[is_case] = (
        rng.poisson(adata.X[is_case] * np.exp(change)) if is_counts else adata.X[is_case] + 2 * change
    )
    if is_counts:
        adata.X[~is_case] = rng.poisson(adata.X[~is_case])
    adata.obs["condition"] = np.where(is_case, "case", "control")
    return adata


MAKERS = [lambda **shape: cells(2000, 400, effect=0.3, **shape), lambda **shape: cohort(320, **shape)]


@pytest.mark.parametrize("make", MAKERS, ids=["cells", "cohort"])
def test_nested_donors_mix_and_their_condition_stays(make):
    adata = nested(make, 0.7)
    embedding = embed(adata, protect="condition")
    condition, donor = (same_share(embedding, adata.obs[key]).mean() for key in ("condition", "batch"))
    assert condition > 0.9 and donor / condition < 0.32  # chance is 0.5, and 0.25


@pytest.mark.parametrize("make", MAKERS, ids=["cells", "cohort"])
def test_a_nested_condition_without_an_effect_is_not_made_of_its_donors(make, caplog):
    adata = nested(make, 0)
    assert same_share(embed(adata, protect="condition"), adata.obs["condition"]).mean() < 0.56
    assert "does not exceed" in caplog.text


def test_a_condition_that_is_the_study_is_refused_although_its_donors_are_many():
    adata = nested(MAKERS[1], 0.7)
    adata.obs["study"] = adata.obs["condition"].map({"case": "s1", "control": "s2"})
    with pytest.raises(ValueError, match="fully determined by 'study'"):
        embed(adata, ["batch", "study"], protect="condition")


def test_a_label_that_only_follows_the_batch_does_not_become_separable():
    adata = cohort(200, 1000, n_batches=2)
    adata.obs["group"] = np.random.default_rng(5).random(200) < np.where(
        adata.obs["batch"] == "b0", 0.85, 0.15
    )
    assert predictability(embed(adata, protect="group"), adata.obs["group"]) < 0.15


def test_protect_in_the_estimator_is_that_of_fit():
    adata = cohort(case_share=[0.2, 0.5, 0.8])
    keywords = {"confounder": adata.obs["batch"], "protect": adata.obs["label"]}
    ours = adae.ADAE(n_steps=5).fit_transform(adata.X, **keywords)
    np.testing.assert_allclose(ours, embed(adata, protect="label", n_steps=5), atol=1e-4)


def test_evaluation_protects_on_training_rows_only_and_keeps_subjects_together(monkeypatch):
    adata, fitted, fit = cohort(120), [], adae.tl.fit
    adata.obs["subject"] = (np.arange(120) // 4).astype(str)

    def spy(reference, *arguments, **options):
        fitted.append((reference.obs_names.astype(int), options["protect"]))
        return fit(reference, *arguments, **options)

    monkeypatch.setattr(adae.tl, "fit", spy)
    shared = {"protect": "label", "groups": "subject", "progress": False}
    methods = {"methods": "adae", "options": {"n_steps": 1}}
    adae.tl.cross_validate(adata, "label", "batch", **shared, **methods)
    adae.tl.tune(adata, "batch", strength=1, n_steps=1, **shared)
    assert len(fitted) == 9
    for rows, protect in fitted:
        assert protect == ["label"] and len(rows) < 100 and set(pd.Series(rows // 4).value_counts()) == {4}
    adae.tl.generalization(adata, "batch", "label", n_seeds=1, **shared, **methods)
    assert all(len(rows) < 75 for rows, _ in fitted[9:])


def test_generalization_shows_the_shift_that_auroc_hides():
    adata = cohort(450, 300, signal=0.45, case_share=[0.5, 0.5, 0.93])
    keywords = {"methods": "adae", "n_seeds": 1, "held_out": "b2", "progress": False}
    safe, centred = (
        adae.tl.generalization(adata, "batch", "label", composition=mix, **keywords).iloc[0]
        for mix in ("unknown", "reference")
    )
    assert min(safe.external, centred.external) > 0.95
    assert safe.balanced_accuracy > centred.balanced_accuracy + 0.05 and safe.brier < centred.brier
