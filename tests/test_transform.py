"""New rows in a fitted space."""

import numpy as np
import pytest
from scipy import sparse
from support import annotated, cells, cohort, embed, mapped, quick, same_share

import adae


@pytest.fixture(scope="module", params=["cells", "cohort"])
def split(request):
    """A reference, fitted without batch b3, and that batch."""
    adata = (
        cells(1200, n_batches=4) if request.param == "cells" else cohort(320, 300, n_batches=4, signal=1.2)
    )
    is_new = (adata.obs["batch"] == "b3").to_numpy()
    reference = adata[~is_new].copy()
    embed(reference)
    return reference, adata[is_new].copy()


def bare(adata):
    result = adata.copy()
    result.obsm.clear(), result.uns.clear()
    return result


def test_genes_in_another_order_or_extra_genes_change_nothing(split):
    reference, _ = split
    order = np.random.default_rng(0).permutation(reference.n_vars + 30)
    query = annotated(
        np.c_[reference.X, np.full((reference.n_obs, 30), 9, np.float32)],
        batch=reference.obs["batch"].to_numpy(),
    )
    query.X = sparse.csr_matrix(query.X)
    np.testing.assert_allclose(mapped(query[:, order].copy(), reference), reference.obsm["X_adae"], atol=1e-4)


def test_missing_genes_are_filled_and_reported_until_too_few_are_left(split, caplog):
    reference, _ = split
    kept = int(0.9 * reference.n_vars)
    error = mapped(bare(reference[:, :kept]), reference) - reference.obsm["X_adae"]
    assert np.linalg.norm(error) < 0.35 * np.linalg.norm(reference.obsm["X_adae"])
    assert "(90%)" in caplog.text
    with pytest.raises(ValueError, match="at least 50%"):
        mapped(bare(reference[:, :40]), reference)


def test_other_gene_names_are_refused_with_examples(split):
    reference, query = split[0], bare(split[1])
    query.var_names = [f"ENSG{j:05}" for j in range(query.n_vars)]
    with pytest.raises(ValueError, match=r"'g0'.*'ENSG00000'"):
        mapped(query, reference)


def test_counts_against_log_values_are_refused_both_ways():
    counts, logged = cells(200), cells(200)
    logged.X = np.log1p(logged.X)
    quick(counts), quick(logged)
    with pytest.raises(ValueError, match="fitted on counts"):
        mapped(bare(logged), counts)
    with pytest.raises(ValueError, match="look like counts"):
        mapped(bare(counts), logged)


def test_a_row_of_a_known_batch_embeds_alone_as_among_the_others(split):
    reference, _ = split
    for row in range(0, 60, 3):
        np.testing.assert_allclose(
            mapped(bare(reference[[row]]), reference)[0], reference.obsm["X_adae"][row], atol=1e-4
        )


def test_an_unseen_batch_mixes_in_and_the_reference_does_not_move(split):
    reference, query = split[0], bare(split[1])
    stored = reference.uns["adae"]["checksum"]
    del query.obs["label"]
    both = np.r_[reference.obsm["X_adae"], mapped(query, reference)]
    is_query = np.arange(len(both)) >= reference.n_obs
    assert same_share(both, is_query)[is_query].mean() < 0.55  # 1 unaligned, 0.25 at random
    assert adae.Model.from_anndata(reference).to_dict()["checksum"] == stored
    np.testing.assert_allclose(mapped(bare(reference), query), reference.obsm["X_adae"], atol=1e-4)


@pytest.mark.parametrize("others_kept", [0, 5])
def test_an_unseen_batch_of_another_composition_gets_the_right_labels(split, others_kept):
    reference, query = split
    is_main = (query.obs["label"] == query.obs["label"].iloc[0]).to_numpy()
    query = bare(query[is_main | (np.cumsum(~is_main) <= others_kept)])
    adae.tl.transfer_labels(query, reference, "label")
    assert (query.obs["label_predicted"].astype(str) == query.obs["label"].astype(str)).mean() > 0.95
    assert 0.75 < query.obs["label_confidence"].mean() <= 1


def test_a_population_new_to_the_reference_does_not_misplace_the_others():
    adata = cells(1600, n_batches=4, n_types=5)
    is_new = (adata.obs["batch"] == "b3").to_numpy()
    reference, query = adata[~is_new & (adata.obs["label"] != "t0")].copy(), adata[is_new].copy()
    embed(reference)
    adae.tl.transfer_labels(query, reference, "label")
    known = query.obs[query.obs["label"] != "t0"]
    assert (known["label_predicted"].astype(str) == known["label"].astype(str)).mean() > 0.97


def test_labels_are_not_transferred_through_the_querys_own_fit(split):
    reference, query = split[0], bare(split[1])
    quick(query, None, method="autoencoder", rng=5)
    adae.tl.transfer_labels(query, reference, "label")
    assert (query.obs["label_predicted"].astype(str) == query.obs["label"].astype(str)).mean() > 0.95


def test_a_query_without_the_batch_column_is_one_unseen_batch(split, caplog):
    reference, query = split
    np.testing.assert_allclose(
        mapped(annotated(query.X), reference), mapped(bare(query), reference), atol=1e-5
    )
    assert "taken as one batch" in caplog.text
