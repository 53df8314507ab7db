"""Matrices from real pipelines: the clean result, or a refusal that names the cause."""

import tracemalloc

import anndata as ad
import numpy as np
import pytest
from scipy import sparse
from support import annotated, cells, cohort, embed, logged, predictability, quick, same_share

import adae
from adae._data.columns import read_columns
from adae._data.genes import absent_genes
from adae._recipes.fitting import log_values


def recipe(adata):
    quick(adata)
    return adata.uns["adae"]["settings"]["recipe"]


def test_one_high_value_does_not_turn_logs_into_counts():
    adata = cohort()
    adata.X[0, 5] = 70
    assert predictability(embed(adata), adata.obs["label"]) > 0.8
    assert adae.Model.from_anndata(adata).genes.scale.total is None


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (np.s_[1::3], lambda x: 2**x, "batch 'b1' look like counts"),
        (np.s_[7], lambda x: 2**x, "row 'row7'"),
        (np.s_[::9, 4], lambda x: -999, "-999 for 'g4'"),
    ],
)
def test_an_unlogged_batch_or_row_and_codes_for_missing_are_named(place, change, message):
    adata = cohort()
    adata.X[place] = change(adata.X[place])
    with pytest.raises(ValueError, match=message):
        quick(adata)


@pytest.mark.parametrize("batches", [["b1"], ["b0", "b2"]])
def test_batches_logged_at_another_total_and_base_are_converted(batches, caplog):
    clean, odd = cells(), cells()
    is_odd = clean.obs["batch"].isin(batches).to_numpy()[:, None]
    clean.X, odd.X = logged(clean.X), np.where(is_odd, logged(odd.X, 1e6) / np.log(2), logged(odd.X))
    one, other = (np.linalg.norm(e[:100, None] - e[:100], axis=2).ravel() for e in (quick(clean), quick(odd)))
    assert np.corrcoef(one, other)[0, 1] > 0.99
    assert "converted in" in caplog.text


def test_zero_for_a_missing_log_intensity_is_missing():
    adata = cohort()
    is_missing, values = np.random.default_rng(0).random(adata.shape) < 0.15, adata.X + 15
    with_nan, with_zero = (ad.AnnData(np.where(is_missing, code, values), adata.obs) for code in (np.nan, 0))
    np.testing.assert_allclose(quick(with_zero), quick(with_nan), atol=1e-3)


@pytest.mark.parametrize("absent_as", [0, np.nan])
@pytest.mark.parametrize("make", [lambda: cells(n_genes=600), cohort])
def test_genes_that_a_batch_lacks_are_left_out(make, absent_as):
    adata = make()
    batch = adata.obs["batch"].str[1].astype(int).to_numpy()
    is_absent = np.random.default_rng(0).random((3, adata.n_vars)) < 0.2
    adata.X = np.where(is_absent[batch], absent_as, adata.X).astype(np.float32)
    assert predictability(embed(adata), adata.obs["batch"]) < 0.2
    assert not (is_absent.any(axis=0) & ~is_absent.all(axis=0))[adata.uns["adae"]["genes"]["used"]].any()


@pytest.mark.parametrize("is_held_out", [False, True])
def test_log_values_have_the_gaps_of_each_rows_own_batch(is_held_out):
    adata = cohort()
    batch = np.arange(adata.n_obs) % 3
    # Among the fitted rows, only gaps that together cover most genes are imputed and not left out.
    is_gap = np.arange(adata.n_vars) // 40 == batch[:, None]
    if is_held_out:
        is_gap &= batch[:, None] == 2
    found = log_values(
        np.where(is_gap, 0, adata.X),
        adata.obs_names,
        adata.var_names,
        None,
        np.random.default_rng(0),
        normalize=False,
        fitted=batch < (2 if is_held_out else 3),
        confounders=read_columns(adata.obs, "batch"),
    )
    np.testing.assert_array_equal(found, np.where(is_gap, np.nan, adata.X))


def test_markers_of_a_type_that_one_batch_lacks_are_not_taken_for_a_gap():
    adata = cells(n_genes=600)
    is_marked = ((adata.obs["label"] == "t0") & (adata.obs["batch"] == "b0")).to_numpy()
    adata.X[:, :40] = np.random.default_rng(0).poisson(3, (adata.n_obs, 40)) * is_marked[:, None]
    quick(adata)
    assert len(adata.uns["adae"]["genes"]["used"]) == 600


def test_filtered_abundances_are_still_logged():
    amounts = np.exp(2 * cohort().X - 16)
    adata = annotated(
        (amounts / amounts.sum(axis=1, keepdims=True))[:, :80], batch=cohort().obs["batch"].to_numpy()
    )
    quick(adata)
    assert adae.Model.from_anndata(adata).genes.scale.total is not None


def test_regressed_cells_are_cells_and_clustered_methylomes_a_cohort():
    adata = cells(600, n_genes=1200)
    adata.X[:] *= np.random.default_rng(0).random(adata.shape) < 0.3
    values, depth = logged(adata.X), np.c_[np.ones(600), adata.X.sum(axis=1)]
    residuals = values - depth @ np.linalg.lstsq(depth, values)[0]
    adata.X = (residuals / (residuals.std(axis=0) + 1e-6)).clip(max=10)
    assert recipe(adata) == "cells"
    clustered = cohort(600, 1200, signal=3)
    clustered.X = 1 / (1 + np.exp(8 - clustered.X))
    assert recipe(clustered) == "cohort"


def test_well_filled_numbers_are_batches_whatever_their_name():
    adata = cells(1300, n_batches=13)
    adata.obs["lot"] = 101 + 7 * adata.obs["batch"].str[1:].astype(int)
    assert same_share(embed(adata, "lot"), adata.obs["batch"]).mean() < 0.12


def wide(n_rows, n_genes, n_levels):
    rng = np.random.default_rng(0)
    columns = (n_genes * rng.random(n_rows * 60) ** 3).astype(np.int32)
    counts = sparse.coo_array(
        (rng.integers(1, 6, len(columns)), (np.repeat(np.arange(n_rows), 60), columns)), (n_rows, n_genes)
    )
    return annotated(counts.tocsr().astype(np.float32), batch=(np.arange(n_rows) % n_levels).astype(str))


def peak_megabytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_many_donors_and_many_genes_stay_in_bounded_memory():
    adata = wide(8000, 60_000, 2000)
    assert peak_megabytes(lambda: quick(adata, regime="cells")) < 400  # levels by genes would take 960


def test_very_many_features_are_attributed_sparsely_or_refused_at_once():
    adata = wide(2000, 300_000, 3)
    with pytest.raises(ValueError, match="too many to fit on"):
        quick(adata, mask_var=None)
    quick(adata, n_latent=4)
    assert peak_megabytes(lambda: adae.tl.attribute(adata)) < 700  # the dense sample would take 2,400


def test_a_mudata_is_told_to_give_one_modality():
    with pytest.raises(TypeError, match=r'mdata\["rna"\]'):
        adae.tl.fit(type("MuData", (), {"mod": {"rna": None}})(), "batch")


def test_true_zeros_stay_zeros_beside_a_gap_of_nan():
    batch = np.ones((50, 100), np.float32)
    batch[:, :40], batch[:, 95:] = np.nan, 0
    detection = np.r_[np.full(95, 0.9), np.full(5, 0.2)]
    np.testing.assert_array_equal(absent_genes(batch, detection, detection), np.arange(100) < 40)


def test_a_few_rows_of_scaled_values_may_be_as_extreme_as_the_fit_was():
    adata = cohort(900, 40)
    adata.X -= adata.X.mean(axis=0)
    adata.X[0, 0] = 70
    embedding = quick(adata)
    query = adae.tl.transform(adata[:5].copy(), adata, copy=True)
    np.testing.assert_allclose(query.obsm["X_adae"], embedding[:5], atol=1e-4)
    query.X[1, 0] = -999
    with pytest.raises(ValueError, match="holds -999"):
        adae.tl.transform(query, adata)


def test_refusals_of_a_scale_name_the_batches_on_both_sides_and_the_negative_code():
    adata = cells()
    is_odd = (adata.obs["batch"] == "b1").to_numpy()
    mixed = annotated(np.where(is_odd[:, None], np.log1p(adata.X), adata.X), batch=adata.obs["batch"].values)
    with pytest.raises(ValueError, match=r"'b0'.*'b2' look like counts.*'b1' look like log"):
        quick(mixed)
    adata.X[5, 5] = -999
    with pytest.raises(ValueError, match="negative, such as -999"):
        quick(adata)
