import tracemalloc
from functools import cache

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit
from scipy.stats import ttest_ind

import adae
from adae._data.rows import dense
from adae.datasets import simulate

SIZES = {"single_cell": {"n_obs": 900, "n_vars": 400}, "bulk": {"n_obs": 150, "n_vars": 200}}


def fit(adata, confounder="batch", **options):
    adae.tl.fit(adata, confounder, **{"n_steps": 40, "progress": False, **options})
    return adata


@cache
def _fitted(kind, **confounding):
    regime = "cells" if kind == "single_cell" else "cohort"
    return fit(simulate(kind, **SIZES[kind], **confounding), regime=regime)


def fitted(kind, **confounding):
    return _fitted(kind, **confounding).copy()


def corrected(adata, **options):
    return dense(adae.tl.correct(adata, copy=True, **options).layers["adae_corrected"])


def logged(matrix, kind="single_cell"):
    values = matrix.toarray() if sparse.issparse(matrix) else matrix
    return values if kind == "bulk" else np.log1p(values / values.sum(axis=1, keepdims=True) * 1e4)


def distance(one, other):
    return np.sqrt(np.nanmean(np.square(one - other)))


@pytest.mark.parametrize("confounding", [{"nonlinear": True}, {"imbalance": 0.6}], ids=str)
def test_a_cohort_is_closer_to_the_truth_than_after_combat(confounding):
    adata = fitted("bulk", **confounding)
    adae.pp.combat(adata, "batch")
    truth = adata.layers["truth"]
    assert distance(corrected(adata), truth) < distance(adata.layers["combat"], truth)


@pytest.mark.parametrize("confounding", [{}, {"imbalance": 0.6}], ids=str)
def test_the_cells_of_each_type_and_batch_come_closer_to_the_truth(confounding):
    adata = fitted("single_cell", **confounding)
    large = adata.obs.groupby(["batch", "label"], observed=True)["batch"].transform("size").to_numpy() >= 40
    keys = [adata.obs[key].to_numpy(str)[large] for key in ("batch", "label")]
    after, before, truth = (
        logged(pd.DataFrame(dense(values)[large]).groupby(keys).sum().to_numpy())
        for values in (corrected(adata), adata.X, adata.layers["truth"])
    )
    assert distance(after, truth) < 0.7 * distance(before, truth)


@pytest.mark.parametrize("convert", [sparse.csr_matrix, np.asarray])
def test_counts_keep_their_zeros_their_sums_and_their_layout(convert):
    adata = fitted("single_cell", nonlinear=True)
    before = adata.X.toarray() * (np.arange(adata.n_obs) > 0)[:, None].astype(np.float32)
    adata.X = convert(before)
    assert adae.tl.correct(adata) is None
    result = adata.layers["adae_corrected"]
    assert result.dtype == np.float32 and type(result) is type(adata.X)
    np.testing.assert_array_equal(dense(result) > 0, before > 0)
    np.testing.assert_allclose(dense(result).sum(axis=1), before.sum(axis=1), rtol=1e-4)
    np.testing.assert_array_equal(dense(adata.X), before)


def test_logged_counts_are_corrected_as_the_counts_are():
    adata = fitted("single_cell")
    given = anndata.AnnData(logged(adata.X) / np.log(2), obs=adata.obs)
    result = corrected(fit(given, regime="cells"))
    np.testing.assert_array_equal(result > 0, given.X > 0)
    expected = logged(corrected(adata)) / np.log(2)
    assert distance(result, expected) < 0.4 * distance(given.X, expected)


def test_a_batch_logged_in_another_way_comes_back_on_the_scale_of_the_others():
    counts = fitted("single_cell")
    is_odd = (counts.obs["batch"] == "batch_0").to_numpy()
    clean = anndata.AnnData(logged(counts.X), obs=counts.obs)
    mixed = clean.copy()
    mixed.X[is_odd] = np.log2(100 * np.expm1(clean.X[is_odd]) + 1)
    found, expected = (corrected(fit(adata, regime="cells")) for adata in (mixed, clean))
    assert distance(found[is_odd], expected[is_odd]) < 0.1 * distance(mixed.X[is_odd], expected[is_odd])


def test_cells_keep_the_supported_share_of_a_nested_condition(monkeypatch):
    adata = simulate("single_cell", n_obs=1200, n_vars=300, n_batches=8)
    is_case = adata.obs["condition"] = (adata.obs["batch"].cat.codes % 2).to_numpy(bool)
    rng = np.random.default_rng(0)
    effect = np.exp(np.outer(is_case, rng.normal(0, 0.4, 300)))
    adata.X = sparse.csr_matrix(rng.poisson(dense(adata.X) * effect).astype(np.float32))

    def log_ratio(values):
        return np.log((values[is_case].mean(axis=0) + 0.01) / (values[~is_case].mean(axis=0) + 0.01))

    def kept(share):
        monkeypatch.setattr("adae._numerics.protection._supported_share", lambda *_: share)
        after = corrected(fit(adata, protect="condition", regime="cells"))
        return np.polyfit(log_ratio(dense(adata.X)), log_ratio(after), 1)[0]

    # Shrinkage leaves a part of any effect, so the share counts from there.
    none, part, whole = map(kept, (0, 0.4, 1))
    assert none < 0.6 and whole > 0.8
    assert (part - none) / (whole - none) == pytest.approx(0.4, abs=0.2)


@pytest.mark.parametrize("convert", [sparse.csr_matrix, dense])
@pytest.mark.parametrize("kind", SIZES)
def test_bands_of_genes_give_what_all_genes_at_once_do(kind, convert, monkeypatch):
    adata = fitted(kind, nonlinear=True)
    adata.X = convert(adata.X)
    expected = adae.tl.correct(adata, copy=True).layers["adae_corrected"]
    monkeypatch.setattr("adae._expression.correction.BAND_VALUES", adata.n_vars)
    adae.tl.correct(adata)
    found = adata.layers["adae_corrected"]
    assert type(found) is type(expected)
    assert distance(dense(found), dense(expected)) < 0.1 * distance(dense(adata.X), dense(expected))


def test_memory_does_not_grow_with_levels_times_genes(monkeypatch):
    adata = simulate("single_cell", n_obs=1500, n_vars=200)
    rare = sparse.random(1500, 20_000, 0.001, "csr", np.float32, np.random.default_rng(0)).ceil()
    donors = pd.DataFrame({"batch": np.arange(1500) % 500}, adata.obs_names).astype(str)
    adata = anndata.AnnData(sparse.hstack([adata.X, rare], "csr"), donors)
    fit(adata, mask_var=np.arange(adata.n_vars) < 200, regime="cells", n_steps=2)
    monkeypatch.setattr("adae._expression.correction.BAND_VALUES", 200_000)
    tracemalloc.start()
    try:
        adae.tl.correct(adata)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # The bands and the rest of the call take two such tables, and all genes at once take over eight.
    assert peak < 4 * (4 * 500 * adata.n_vars)
    np.testing.assert_allclose(adata.layers["adae_corrected"].sum(axis=1), adata.X.sum(axis=1), rtol=1e-4)


def test_abundances_keep_their_zeros_and_sums_and_proportions_their_range():
    adata = simulate("bulk", **SIZES["bulk"])
    amounts = np.exp(adata.X) * (np.random.default_rng(0).random(adata.shape) < 0.6)
    shares = anndata.AnnData(amounts / amounts.sum(axis=1, keepdims=True), obs=adata.obs)
    result = corrected(fit(shares))
    assert not result[amounts == 0].any() and not np.allclose(result, shares.X, rtol=0.05)
    np.testing.assert_allclose(result.sum(axis=1), 1, rtol=1e-4)
    centre = adata.X.mean(axis=0)
    betas = anndata.AnnData(expit(3 * (adata.X - centre)), obs=adata.obs)
    result, truth = corrected(fit(betas)), expit(3 * (adata.layers["truth"] - centre))
    assert result.min() > 0 and result.max() < 1
    assert distance(result, truth) < 0.3 * distance(betas.X, truth)


def test_a_protected_label_without_an_effect_gains_none():
    adata = simulate("bulk", n_obs=200, n_vars=500, n_batches=2)
    is_case = np.random.default_rng(0).random(200) < np.where(adata.obs["batch"] == "batch_0", 0.85, 0.15)
    adata.obs["group"] = is_case
    result = corrected(fit(adata, protect="group"))
    assert (ttest_ind(result[is_case], result[~is_case]).pvalue < 0.01).sum() <= 10


def test_a_condition_with_nested_donors_stays():
    adata = simulate("bulk", n_obs=240, n_vars=200, n_batches=8)
    is_case = (adata.obs["batch"].cat.codes % 2).to_numpy(bool)
    effect = np.random.default_rng(0).normal(size=200)
    adata.X[is_case] += effect
    adata.obs["condition"] = is_case
    result = corrected(fit(adata, protect="condition"))
    assert (result[is_case].mean(axis=0) - result[~is_case].mean(axis=0)) @ effect / (effect @ effect) > 0.9
    means = (
        pd.DataFrame(np.c_[result, adata.X][is_case]).groupby(adata.obs["batch"][is_case].to_numpy()).mean()
    )
    assert means.iloc[:, :200].var().mean() < 0.3 * means.iloc[:, 200:].var().mean()


def test_unused_genes_are_corrected_and_own_noise_stays():
    adata = simulate("bulk", **SIZES["bulk"])
    result = corrected(fit(adata, mask_var=np.arange(adata.n_vars) < 100))
    truth = adata.layers["truth"]
    # The noise alone has a spread of 0.5, which a reconstruction would lose.
    assert distance(result[:, 100:], truth[:, 100:]) < 0.1 < 0.3 < distance(adata.X, truth)


def test_data_without_an_effect_are_left_alone():
    adata = fitted("bulk", effect=0)
    assert distance(corrected(adata), adata.X) < 0.02


def test_a_wider_batch_is_brought_to_the_common_spread():
    adata = simulate("bulk", **SIZES["bulk"])
    is_wide = (adata.obs["batch"] == "batch_0").to_numpy()
    adata.X[is_wide] *= 2
    result = corrected(fit(adata))
    assert np.median(result[is_wide].std(axis=0) / result[~is_wide].std(axis=0)) == pytest.approx(1, abs=0.2)


def test_a_continuous_confounder_beside_a_batch():
    adata = fit(simulate("bulk", age_effect=1, **SIZES["bulk"]), ["batch", "age"])
    truth = adata.layers["truth"]
    assert distance(corrected(adata), truth) < 0.25 * distance(adata.X, truth)


def test_protected_biology_stays():
    adata = fit(simulate("bulk", imbalance=0.8, **SIZES["bulk"]), protect="label")
    is_first = (adata.obs["label"] == "label_0").to_numpy()

    def kept(values):
        found, true = (
            v[is_first].mean(axis=0) - v[~is_first].mean(axis=0) for v in (values, adata.layers["truth"])
        )
        return found @ true / (true @ true)

    assert kept(corrected(adata)) == pytest.approx(1, abs=0.2)
    adae.pp.combat(adata, "batch")
    assert kept(adata.layers["combat"]) < 0.75


@pytest.mark.parametrize("kind", SIZES)
def test_half_the_strength_removes_half(kind):
    whole = fitted(kind, nonlinear=True)
    regime = "cells" if kind == "single_cell" else "cohort"
    half = fit(whole.copy(), strength=0.5, regime=regime)
    changes = [(logged(corrected(a), kind) - logged(a.X, kind)).ravel() for a in (half, whole)]
    assert changes[0] @ changes[1] / (changes[1] @ changes[1]) == pytest.approx(0.5, abs=0.1)


def test_missing_values_stay_missing_and_rows_without_a_batch_stay_put():
    adata = simulate("bulk", **SIZES["bulk"])
    adata.X[np.random.default_rng(0).random(adata.shape) < 0.1] = np.nan
    adata.X[:, 0], adata.X[:, 1] = np.nan, 3
    adata.obs.loc[adata.obs_names[:3], "batch"] = np.nan
    result = corrected(fit(adata))
    np.testing.assert_array_equal(np.isnan(result), np.isnan(adata.X))
    np.testing.assert_allclose(result[:3], adata.X[:3], atol=1e-5)
    np.testing.assert_allclose(result[:, 1], 3, atol=1e-5)
    assert distance(result[3:, 2:], adata.layers["truth"][3:, 2:]) < 0.12


@pytest.mark.parametrize("kind", SIZES)
def test_a_new_batch_is_brought_to_the_reference(kind):
    adata = simulate(kind, **SIZES[kind])
    is_new = (adata.obs["batch"] == "batch_0").to_numpy()
    reference, query = fit(adata[~is_new].copy()), adata[is_new].copy()[:, ::-1].copy()
    adae.tl.transform(query, reference)
    with pytest.raises(ValueError, match="reference="):
        adae.tl.correct(query)
    target, after, before = (
        logged(dense(values).mean(axis=0, keepdims=True), kind)
        for values in (corrected(reference)[:, ::-1], corrected(query, reference=reference), query.X)
    )
    assert distance(after, target) < 0.45 * distance(before, target)


def test_a_query_of_known_batches_needs_no_reference():
    adata = fitted("bulk", nonlinear=True)
    query = adata[:, ::-1].copy()
    del query.uns["adae"]
    adae.tl.transform(query, adata)
    np.testing.assert_allclose(corrected(query)[:, ::-1], corrected(adata), atol=1e-2)


def test_a_backed_file_in_small_blocks_gives_the_same(tmp_path, monkeypatch):
    adata = fitted("single_cell", nonlinear=True)
    expected = corrected(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    for module in ("adae._data.rows", "adae._expression.correction", "adae._expression.effects"):
        monkeypatch.setattr(f"{module}.BLOCK_VALUES", 50_000)
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    adae.tl.correct(backed)
    np.testing.assert_allclose(dense(backed.layers["adae_corrected"]), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    "options", [{"preset": "paper", "n_steps": 1}, {"method": "metcc", "label": "label"}]
)
def test_other_methods_under_another_key(options):
    adata = fit(simulate("bulk", **SIZES["bulk"]), key_added="other", **options)
    adae.tl.correct(adata, key="other")
    assert distance(adata.layers["other_corrected"], adata.layers["truth"]) < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"obsm": "truth"}, "knows nothing of genes"),
        ({"method": "autoencoder"}, "removed nothing"),
        ({"strength": 0}, "removed nothing"),
    ],
)
def test_a_model_with_no_gene_effects_is_refused(options, message):
    adata = fit(simulate("bulk", n_obs=30, n_vars=30), n_steps=1, **options)
    with pytest.raises(ValueError, match=message):
        adae.tl.correct(adata)
    assert "adae_corrected" not in adata.layers


def test_unseen_levels_and_too_many_values_are_refused(monkeypatch):
    adata = fitted("bulk", nonlinear=True)
    adata.obs["batch"] = adata.obs["batch"].cat.rename_categories({"batch_0": "renamed"})
    with pytest.raises(ValueError, match=r"renamed.*transform"):
        adae.tl.correct(adata)
    monkeypatch.setattr("adae.tl._correct.MAX_VALUES", 1000)
    with pytest.raises(ValueError, match="limit is 1,000"):
        adae.tl.correct(fitted("bulk", nonlinear=True))
    assert corrected(fitted("single_cell")).size > 1000


def test_a_strength_just_under_one_corrects_cells_as_one_does():
    adata, changes = adae.datasets.pancreas(), []
    for strength in (0.99, 1):
        adae.tl.fit(adata, "batch", label="label", strength=strength, progress=False)
        corrected = adae.tl.correct(adata, copy=True).layers["adae_corrected"]
        changes.append((corrected - adata.X).toarray().ravel())
    assert np.corrcoef(*changes)[0, 1] > 0.9
