"""Whatever the matrix is stored as or measures, the fit reads it rightly."""

import logging

import anndata as ad
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from support import annotated, cells, cohort, embed, mapped, predictability, quick, same_share

import adae
from adae._data import rows as rows_module
from adae._data.rows import Rows, dense
from adae._data.scale import Scale


def held(convert):
    def make(adata, _):
        return ad.AnnData(convert(adata.X), obs=adata.obs, var=adata.var)

    return make


def read_only(values):
    values = values.copy()
    values.setflags(write=False)
    return values


def unsorted_with_repeats(values):
    """Each value split over two entries, in falling column order."""
    row, column = np.nonzero(values[:, ::-1])
    column = values.shape[1] - 1 - column
    starts = 2 * np.searchsorted(row, np.arange(len(values) + 1))
    return sparse.csr_matrix(
        (np.repeat(values[row, column] / 2, 2), np.repeat(column, 2), starts), values.shape
    )


def stored(convert, reader):
    def make(adata, folder):
        adata = held(convert)(adata, folder)
        if reader == "backed":
            adata.write_h5ad(folder / "data.h5ad")
            return ad.read_h5ad(folder / "data.h5ad", backed="r")
        import zarr

        adata.write_zarr(folder / "data.zarr")
        if reader == "lazy":
            return ad.experimental.read_lazy(folder / "data.zarr")
        matrix = zarr.open(folder / "data.zarr", mode="r")["X"]
        matrix = matrix if isinstance(matrix, zarr.Array) else ad.io.sparse_dataset(matrix)
        return ad.AnnData(matrix, obs=adata.obs, var=adata.var)

    return make


def chunked(values):
    import dask.array

    return dask.array.from_array(values, chunks=(170, 90))


KINDS = {
    "csr": held(sparse.csr_matrix),
    "csc": held(sparse.csc_matrix),
    "csr array": held(sparse.csr_array),
    "sparse integer": held(lambda values: sparse.csr_matrix(values.astype(np.int32))),
    "unsorted": held(unsorted_with_repeats),
    "integer": held(lambda values: values.astype(np.uint16)),
    "float16": held(lambda values: values.astype(np.float16)),
    "float64 by columns": held(lambda values: np.asfortranarray(values, np.float64)),
    "read-only": held(read_only),
    "view": lambda adata, _: ad.concat([adata, adata[:5]], index_unique="-")[: adata.n_obs],
    "dask": held(chunked),
    "backed dense": stored(np.asarray, "backed"),
    "backed csr": stored(sparse.csr_matrix, "backed"),
    "backed csc": stored(sparse.csc_matrix, "backed"),
    "zarr dense": stored(np.asarray, "zarr"),
    "zarr csr": stored(sparse.csr_matrix, "zarr"),
    "lazy csr": stored(sparse.csr_matrix, "lazy"),
    "lazy csc": stored(sparse.csc_matrix, "lazy"),
}


@pytest.fixture(scope="module")
def fitted():
    adata = cells(500)
    quick(adata)
    return adata


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_matrix_gives_the_same_embedding(kind, fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(rows_module, "BLOCK_ROWS", 128)
    adata = KINDS[kind](cells(500), tmp_path)
    np.testing.assert_allclose(quick(adata), fitted.obsm["X_adae"], atol=1e-4)
    np.testing.assert_allclose(mapped(adata, fitted), fitted.obsm["X_adae"], atol=1e-4)
    assert adata.obsm["X_adae"].dtype == np.float32


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    st.sets(st.integers(0, 39), min_size=1), st.sampled_from([np.asarray, sparse.csr_array, sparse.csc_array])
)
def test_any_subset_of_rows_is_read_exactly(chosen, convert):
    values = np.random.default_rng(0).poisson(0.5, (40, 7))
    subset = np.array(sorted(chosen))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows_module, "BLOCK_ROWS", 6)
        result = Rows(convert(values)).map(
            lambda block, ids: dense(block) + ids[:, None], subset, subset=subset
        )
    np.testing.assert_array_equal(result, values[subset] + subset[:, None])


def test_counts_are_normalised_over_all_genes_and_logged_once(caplog):
    counts = cells(400)
    counts.var["highly_variable"] = np.arange(counts.n_vars) < 120
    logged, cpm = counts.copy(), counts.copy()
    cpm.X = counts.X / counts.X.sum(axis=1, keepdims=True) * 1e6
    logged.X = np.log1p(cpm.X / 100)
    with caplog.at_level(logging.INFO, "adae"):
        quick(counts), quick(logged)
    assert caplog.text.count("counts, scaled") == 1
    assert len(counts.uns["adae"]["genes"]["used"]) == 120
    np.testing.assert_allclose(counts.obsm["X_adae"], logged.obsm["X_adae"], atol=5e-3)
    np.testing.assert_allclose(quick(cpm), logged.obsm["X_adae"], atol=5e-3)


def test_normalize_overrules():
    adata = cells(200)
    quick(adata, normalize=False)
    assert adae.Model.from_anndata(adata).genes.scale.total is None
    adata.X = adata.X - 0.5
    with pytest.raises(ValueError, match="negative"):
        quick(adata, normalize=True)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda counts, rng: counts, True),
        (lambda counts, rng: counts * np.where(rng.random(counts.shape) < 0.3, 0.73, 1), True),
        (lambda counts, rng: counts / counts.sum(axis=1, keepdims=True) * 1e6, True),
        (lambda counts, rng: counts / counts.sum(axis=1, keepdims=True), True),
        (lambda counts, rng: np.log1p(counts), False),
        (lambda counts, rng: np.log2(1 + counts), False),
        (lambda counts, rng: counts - counts.mean(axis=0), False),
        (lambda counts, rng: rng.beta(0.5, 0.5, counts.shape), False),
        (lambda counts, rng: 100 * rng.beta(0.5, 0.5, counts.shape), False),
        (lambda counts, rng: rng.integers(3, size=counts.shape), False),
        (lambda counts, rng: rng.normal(1e4, 1, counts.shape), False),
    ],
)
def test_counts_are_told_from_other_values(make, expected):
    values = make(cells(100).X, np.random.default_rng(0)).astype(np.float32)
    assert Scale.detect(values).are_counts is expected


def test_few_features_are_not_clustered():
    adata = cohort(n_genes=9, signal=2)
    embedding = embed(adata)
    assert list(adata.uns["adae"]["stages"]["0"]["clusters"]) == list(range(9))
    assert predictability(embedding, adata.obs["label"]) > 0.8
    assert predictability(embedding, adata.obs["batch"]) < 0.2


def test_genes_are_chosen_within_batches_and_never_densified_whole(monkeypatch):
    rng = np.random.default_rng(0)
    adata = cells(600)
    background = sparse.random(600, 29_700, 0.02, "csr", np.float32, rng, lambda n: np.ones(n))
    of_batch = 5 * np.outer(adata.obs["batch"] == "b0", np.ones(100, np.float32))
    wide = annotated(sparse.hstack([adata.X, of_batch, background], "csr"), **adata.obs.to_dict("list"))
    original = sparse.csr_array.toarray

    def guarded(matrix, *arguments, **options):
        assert matrix.shape[1] < 30_000 or matrix.shape[0] < 10
        return original(matrix, *arguments, **options)

    monkeypatch.setattr(sparse.csr_array, "toarray", guarded)
    embedding = quick(wide)
    used = wide.uns["adae"]["genes"]["used"]
    assert len(used) == 2000
    assert not np.isin(np.arange(200, 300), used).any()
    assert same_share(embedding, wide.obs["label"]).mean() > 0.9


@pytest.mark.parametrize("make", [cells, cohort])
@pytest.mark.parametrize("options", [{}, {"preset": "paper"}])
def test_constant_genes_and_empty_rows_give_a_finite_embedding(make, options):
    adata = make(300)
    adata.X[:, 0], adata.X[:, 1] = 0, 3
    adata.X[(adata.obs["batch"] == "b0").to_numpy(), 2] = 1
    adata.X[:2] = 0
    embedding = quick(adata, **options)
    assert np.isfinite(embedding).all()
    assert embedding.std() > 0


@pytest.mark.parametrize(
    ("make", "convert"), [(cohort, np.asarray), (cells, np.asarray), (cells, sparse.csr_matrix)]
)
def test_nan_is_imputed_and_reported(make, convert, caplog):
    adata = make()
    values = adata.X.copy()
    values[np.random.default_rng(0).random(adata.shape) < 0.1] = np.nan
    values[:, 0] = np.nan
    adata.X = convert(values)
    embedding = embed(adata)
    assert f"{np.isnan(values).sum()} values ({100 * np.isnan(values).mean():.3g}%)" in caplog.text
    assert predictability(embedding, adata.obs["label"]) > 0.8
    assert predictability(embedding, adata.obs["batch"]) < 0.25


def with_infinity(convert):
    values = cells(50).X
    values[7, 11] = np.inf
    return convert(values)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda obs: ad.AnnData(with_infinity(np.asarray), obs), r"1 infinite.*'11'"),
        (lambda obs: ad.AnnData(with_infinity(sparse.csr_matrix), obs), r"1 infinite.*'11'"),
        (lambda obs: ad.AnnData(obs=obs), "X is None"),
        (lambda obs: ad.AnnData(np.ones((0, 5)), obs[:0]), "0 rows"),
        (lambda obs: ad.AnnData(np.ones((50, 0)), obs), "0 genes"),
        (lambda obs: ad.AnnData(np.ones((50, 5)), obs), "varies"),
        (lambda obs: ad.AnnData(np.full((50, 5), np.nan), obs), "are NaN"),
    ],
)
def test_unusable_matrices_are_refused_and_nothing_is_written(make, message):
    adata = make(cells(50).obs)
    with pytest.raises(ValueError, match=message):
        quick(adata)
    assert not adata.obsm
    assert not adata.uns


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("regime", ["cohort", "cells"])
def test_a_large_offset_changes_nothing(convert, regime):
    near = cohort()
    near.X = np.round(near.X * 256) / 256  # exact in float32 at both offsets
    far = ad.AnnData(convert(near.X + 10_000), near.obs)
    np.testing.assert_allclose(quick(far, regime=regime), quick(near, regime=regime), atol=0.05)


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_duplicate_names_fit_and_map_in_the_same_order():
    adata = cohort()
    adata.obs_names, adata.var_names = ["same"] * adata.n_obs, ["twin", "twin", *adata.var_names[2:]]
    embedding = quick(adata)
    np.testing.assert_allclose(mapped(adata.copy(), adata), embedding, atol=1e-5)
    with pytest.raises(ValueError, match="twin"):
        mapped(adata[:, np.arange(adata.n_vars)[::-1]].copy(), adata)


@pytest.mark.parametrize("n_rows", [20, 257])
def test_few_rows_and_one_row_past_a_minibatch(n_rows):
    adata = cohort(n_rows, n_batches=2, signal=1.5)
    assert same_share(embed(adata), adata.obs["label"], k=3).mean() > 0.85


def test_rows_sorted_by_batch_do_as_well_as_shuffled_ones():
    adata = cells(5000, n_genes=100)
    ordered = adata[np.argsort(adata.obs["batch"].to_numpy(str))].copy()
    scores = [
        [same_share(embed(a), a.obs["batch"]).mean(), same_share(a.obsm["X_adae"], a.obs["label"]).mean()]
        for a in (adata, ordered)
    ]
    np.testing.assert_allclose(*scores, atol=0.03)
