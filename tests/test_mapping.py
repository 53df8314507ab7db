"""Queries as they come: the right labels, or a confidence that admits it, or a refusal."""

import anndata as ad
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from support import annotated, cells, cohort, embed, logged, mapped

import adae
from adae._data.rows import dense
from adae._mapping.annotation import Annotation
from adae._mapping.misfit import Profiles, match


def holding(adata, values):
    return ad.AnnData(np.asarray(values, np.float32), obs=adata.obs.copy(), var=adata.var[[]])


def transferred(query, reference, **options):
    obs = adae.tl.transfer_labels(query, reference, "label", copy=True, **options).obs
    return obs.assign(is_right=obs["label_predicted"].astype(str) == obs["label"].astype(str))


@pytest.fixture(scope="module")
def pancreas():
    """A fitted reference of three human donors, the fourth as a query, its accuracy, and a mouse."""
    adata = adae.datasets.pancreas()
    adata = holding(adata, dense(adata.X))
    batch = adata.obs["batch"]
    reference = adata[batch.isin(["human1", "human3", "human4"])].copy()
    query = adata[batch == "human2"].copy()
    embed(reference)
    return reference, query, transferred(query, reference)["is_right"].mean(), adata[batch == "mouse1"].copy()


def test_a_clean_query_is_right_and_its_confidence_calibrated(pancreas, caplog):
    obs = transferred(pancreas[1], pancreas[0])
    assert obs["is_right"].mean() > 0.93
    assert abs(obs["label_confidence"].mean() - obs["is_right"].mean()) < 0.1
    assert obs["adae_novelty"].median() < 0.1
    assert "badly" not in caplog.text


@pytest.mark.parametrize(("total", "base"), [(100, np.e), (1e6, 2), (1e4, 10)])
def test_another_total_or_log_base_is_converted(pancreas, total, base):
    reference, query = (holding(part, logged(part.X)) for part in pancreas[:2])
    embed(reference)
    other = holding(query, logged(pancreas[1].X, total) / np.log(base))
    np.testing.assert_allclose(mapped(other, reference), mapped(query, reference), atol=0.02)
    if total != 1e4:
        with pytest.raises(ValueError, match="too few to convert"):
            mapped(other[:1].copy(), reference)


@pytest.mark.parametrize("absent_as", ["dropped", 0, np.nan])
def test_a_partial_panel(pancreas, absent_as, caplog):
    reference, query, clean, _ = pancreas
    accuracies = []
    # One panel's loss turns on whether it holds a type's one marker.
    for is_absent in np.random.default_rng(0).random((4, query.n_vars)) < 0.4:
        if absent_as == "dropped":
            partial = query[:, ~is_absent]
        else:
            partial = holding(query, np.where(is_absent, absent_as, query.X))
        accuracies.append(transferred(partial, reference)["is_right"].mean())
    assert np.mean(accuracies) > clean - 0.05
    assert "are imputed" in caplog.text


def test_shallow_cells_another_species_and_one_sorted_type(pancreas):
    reference, query, clean, mouse = pancreas
    shallow = holding(query, np.random.default_rng(0).binomial(query.X.astype(int), 0.15))
    assert transferred(shallow, reference)["is_right"].mean() > clean - 0.1
    assert transferred(mouse, reference)["is_right"].mean() > 0.8
    among_all = transferred(query, reference).groupby("label", observed=True)["is_right"].mean()
    for label in ("alpha", "beta", "delta"):
        assert (
            transferred(query[query.obs["label"] == label], reference)["is_right"].mean()
            > among_all[label] - 0.05
        )


def test_a_sorted_type_is_not_spread_over_the_other_types():
    adata = adae.datasets.pancreas()
    reference, query = (adata[adata.obs["batch"] == strain].copy() for strain in ("mouse1", "mouse2"))
    embed(reference)
    for label in ("beta", "delta", "ductal", "endothelial"):
        assert transferred(query[query.obs["label"] == label], reference)["is_right"].mean() > 0.85


def test_hopeless_queries_are_refused_or_doubted(pancreas):
    reference, query, *_ = pancreas
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="at least 50%"):
        mapped(holding(query, np.where(rng.random(query.n_vars) < 0.9, 0, query.X)), reference)
    with pytest.raises(ValueError, match="genes"):
        mapped(holding(query, query.X[:, rng.permutation(query.n_vars)]), reference)
    obs = transferred(holding(query, rng.permuted(query.X, axis=0)), reference)
    assert ((obs["label_confidence"] > 0.8) & ~obs["is_right"]).mean() < 0.1


def test_counts_shuffled_between_cells_are_doubted_even_where_they_land_on_known_types():
    adata = adae.datasets.pancreas()
    reference = adata[adata.obs["batch"].isin(["human1", "human2", "human4"])].copy()
    embed(reference)
    query = adata[adata.obs["batch"] == "human3"]
    noise = holding(query, np.random.default_rng(0).permuted(dense(query.X), axis=0))
    assert transferred(noise, reference)["label_confidence"].max() < 0.75


def test_genes_that_are_only_numbered_are_not_matched_by_position():
    reference = ad.AnnData(cohort().X, obs=cohort().obs)
    embed(reference, n_steps=2)
    with pytest.raises(ValueError, match="only numbered"):
        mapped(ad.AnnData(reference.X[:, 5:], obs=reference.obs), reference)


def test_a_type_that_the_reference_lacks_is_novel_and_doubted(pancreas):
    reference = pancreas[0][pancreas[0].obs["label"] != "alpha"].copy()
    embed(reference)
    obs = transferred(pancreas[1], reference)
    is_new = obs["label"] == "alpha"
    assert roc_auc_score(is_new, obs["adae_novelty"]) > 0.9
    assert (obs["label_confidence"][is_new] > 0.8).mean() < 0.2


@pytest.mark.parametrize(("n_lost", "n_added", "unit"), [(4, 0, 1), (4, 0, 0.01), (0, 60, 1)])
def test_a_relative_that_only_lacks_a_few_markers_or_only_adds_some_is_doubted(n_lost, n_added, unit):
    rng = np.random.default_rng(0)
    kind, batch = rng.integers(6, size=3000), rng.integers(3, size=3000)
    rates = np.exp(rng.normal(-1.3, 0.6, 1000) + 2 * (rng.random((6, 1000)) < 0.1))
    rates[1, :n_lost] = 9
    rates[0] = rates[1] * (np.arange(1000) >= n_lost) + 1.05 * (np.arange(1000) < n_added)
    counts = rng.poisson(rates[kind] * np.exp(0.2 * rng.normal(size=(3, 1000)))[batch])
    adata = annotated(unit * logged(counts, 500), batch=batch.astype(str), label=kind.astype(str))
    embed(reference := adata[(batch < 2) & (kind > 0)].copy(), normalize=False, regime="cells")
    obs = transferred(adata[batch == 2], reference)
    is_confident = (obs["label_confidence"] > 0.8).groupby(obs["label"], observed=True).mean()
    assert is_confident["0"] < 0.1
    assert is_confident.drop(["0", "1"]).min() > 0.95  # the relative shares in the doubt


def test_a_group_between_two_centroids_fits_and_one_beside_them_does_not():
    rng = np.random.default_rng(0)
    centroids = rng.gamma(1, 1, (12, 300)).astype(np.float32)
    between, beside = (0.6 * centroids[0] + 0.4 * other for other in (centroids[1], rng.gamma(1, 1, 300)))
    means = np.vstack([centroids, between, beside]).astype(np.float32)
    distances = match(Profiles(means, np.full(14, 1e-3), np.full(14, 16.0)), centroids, 300).distances
    assert distances[-2] < 0.2 * distances[-1]


def test_a_response_that_differs_between_known_types_is_not_taken_for_a_new_type():
    adata, rng = cells(3000, 400, n_types=8, effect=0.2), np.random.default_rng(0)
    is_query, codes = (
        (adata.obs["batch"] == "b2").to_numpy(),
        adata.obs["label"].str[1].astype(int).to_numpy(),
    )
    embed(reference := adata[~is_query & (codes > 0)].copy())
    response = rng.lognormal(1, 1.2, (8, 12))
    response[0] = np.e
    values = adata.X[is_query]
    values[:, :12] += rng.poisson(response[codes[is_query]])
    novelty = transferred(holding(adata[is_query], values), reference)["adae_novelty"]
    assert np.median(novelty[codes[is_query] > 0]) < 0.045
    assert roc_auc_score(codes[is_query] == 0, novelty) > 0.9


@pytest.mark.parametrize(("size", "most"), [(1.5, 0.015), (2.1, 0.25)])
def test_a_response_that_differs_between_lineages_is_not_taken_for_a_new_type(size, most):
    rng = np.random.default_rng(0)
    kind, batch = rng.integers(9, size=3000), rng.integers(3, size=3000)
    lineages, markers = 2.2 * (rng.random((3, 400)) < 0.12), 1.2 * (rng.random((9, 400)) < 0.08)
    response = size * (rng.random((3, 400)) < 0.1)[kind // 3] * (batch == 2)[:, None]
    counts = rng.poisson(np.exp(lineages[kind // 3] + markers[kind] + response - 1.2))
    adata = annotated(counts.astype(np.float32), batch=batch.astype(str), label=kind.astype(str))
    embed(reference := adata[(batch < 2) & (kind > 0)].copy())
    obs = transferred(adata[batch == 2], reference)
    novelty = obs.groupby(obs["label"] == "0")["adae_novelty"].median()
    assert novelty[False] < most  # 0.95 for the larger response if relatives are not asked
    assert novelty[True] > 0.25


@pytest.mark.parametrize("n_cells", [20, 40, 60])
def test_a_few_cells_of_several_known_types_are_not_novel(n_cells):
    adata = adae.datasets.pancreas()
    embed(reference := adata[adata.obs["batch"].isin(["human1", "human2", "human4"])].copy())
    query = adata[adata.obs["batch"] == "human3"]
    draws = [transferred(query[start :: query.n_obs // n_cells], reference) for start in range(10)]
    assert np.mean([(obs["adae_novelty"] > 0.5).mean() for obs in draws]) < 0.1


@pytest.mark.parametrize("n_cells", [100, 200])
def test_a_reference_of_few_cells_does_not_find_every_query_novel(pancreas, n_cells):
    whole, query, *_ = pancreas
    for seed in range(3):
        embed(reference := whole[np.random.default_rng(seed).permutation(whole.n_obs)[:n_cells]].copy())
        assert (transferred(query, reference)["adae_novelty"] > 0.5).mean() < 0.4


def test_copies_of_a_few_cells_have_a_novelty(pancreas):
    reference, query, *_ = pancreas
    for start in range(0, 30, 3):
        copies = query.X[np.repeat(np.arange(start, start + 3), 20)]
        novelty = transferred(holding(query[:60], copies), reference)["adae_novelty"]
        assert np.isfinite(novelty).all()


def test_a_batch_that_scales_genes_and_so_moves_each_type_differently_is_not_novel():
    adata, rng = cells(2400, 400, n_types=8, effect=0.2), np.random.default_rng(0)
    reference, query = adata[adata.obs["batch"] != "b2"].copy(), adata[adata.obs["batch"] == "b2"]
    embed(reference)
    scaled = holding(query, rng.poisson(query.X * np.exp(rng.normal(0, 2, 400))))
    # 0.7 without the slopes, and 0.97 if every gene counts alike.
    assert transferred(scaled, reference)["adae_novelty"].median() < 0.09


@pytest.mark.parametrize(
    "make", [lambda: cells(1600, n_batches=4, effect=2), lambda: cohort(320, n_batches=4)]
)
def test_a_new_batch_under_an_old_name_is_reported_once(make, caplog):
    adata = make()
    reference, query = adata[adata.obs["batch"] != "b3"].copy(), adata[adata.obs["batch"] == "b3"].copy()
    embed(reference)
    mapped(query, reference)
    assert "badly" not in caplog.text
    query.obs["batch"] = "b0"
    mapped(query, reference)
    assert caplog.text.count("fit the reference badly") == 1


def test_a_reference_of_one_batch_aligns_later_ones(caplog):
    adata = cells(1200, effect=0.8)
    reference = adata[adata.obs["batch"] == "b0"].copy()
    embed(reference)
    assert "nothing to remove" in caplog.text
    assert transferred(adata[adata.obs["batch"] != "b0"], reference)["is_right"].mean() > 0.95


def test_a_model_file_carries_labels_but_no_row(pancreas, tmp_path):
    reference, query, clean, _ = pancreas
    model = adae.Model.from_anndata(reference, labels="label")
    model.save(tmp_path / "atlas.h5")
    assert transferred(query, tmp_path / "atlas.h5")["is_right"].mean() > clean - 0.02
    gaps = np.linalg.norm(model.annotations[0].points[:, None] - reference.obsm["X_adae"], axis=2)
    assert gaps.min() > 1e-3
    with pytest.raises(ValueError, match="carries no label"):
        transferred(query, adae.Model.from_anndata(reference))


def test_gene_symbols_and_the_novelty_follow_the_key():
    reference, query = cohort(), cohort(seed=1)
    adae.tl.fit(reference, "batch", key_added="k", n_steps=2, progress=False)
    expected = adae.tl.transform(query, reference, key="k", copy=True)
    query.var["symbol"], query.var_names = query.var_names, [f"ENSG{j}" for j in range(query.n_vars)]
    adae.tl.transform(query, reference, key="k", gene_symbols="symbol")
    np.testing.assert_array_equal(query.obsm["k"], expected.obsm["k"])
    assert query.obs["k_novelty"].between(0, 1).all()
    ours, theirs = (adae.tl.correct(q, reference=reference, key="k", copy=True) for q in (query, expected))
    np.testing.assert_array_equal(ours.layers["k_corrected"], theirs.layers["k_corrected"])


@pytest.fixture(scope="module")
def site():
    """A reference, a new site, and the share of a site's rows that a classifier calls rightly."""
    adata = cohort(600, 300, n_batches=4, signal=0.45)
    reference, new = adata[adata.obs["batch"] != "b3"].copy(), adata[adata.obs["batch"] == "b3"].copy()
    classifier = LogisticRegression(C=0.03).fit(embed(reference, protect="label"), reference.obs["label"])

    def accuracy(query, model=reference, **options):
        embedding = adae.tl.transform(query, model, copy=True, **options).obsm["X_adae"]
        return classifier.score(embedding, query.obs["label"])

    return reference, new, accuracy


def test_a_site_of_cases_only_keeps_its_diagnosis_unless_the_mix_is_said_to_be_the_same(site):
    _, new, accuracy = site
    cases = new[new.obs["label"] == "case"]
    assert accuracy(cases) > 0.85 > 0.7 > accuracy(cases, composition="reference")
    assert accuracy(new, composition="reference") > 0.95


def test_a_large_platform_shift_is_removed(site):
    _, new, accuracy = site
    assert accuracy(holding(new, new.X + np.random.default_rng(0).normal(0, 4, new.n_vars))) > 0.9


def test_one_sample_is_embedded_sensibly_and_never_stored(site):
    reference, new, accuracy = site
    assert np.mean([accuracy(new[[row]]) for row in range(20)]) >= 0.8
    alone = adae.tl.transform(new[:2], reference, copy=True)
    assert adae.Model.from_anndata(alone).design.variables[0].levels == ("b0", "b1", "b2")


def test_one_sample_is_novel_for_its_biology_and_not_for_its_batch_effect(site, caplog):
    reference, new, _ = site
    assert adae.tl.transform(new[:2], reference, copy=True).obs["adae_novelty"].max() < 0.3
    assert "badly" not in caplog.text
    failed = holding(new[:1], new.X[:1] + np.random.default_rng(0).normal(0, 4, new.n_vars))
    assert adae.tl.transform(failed, reference, copy=True).obs["adae_novelty"].min() > 0.8


def test_a_site_is_calibrated_once_on_controls(site):
    reference, new, accuracy = site
    in_panel = ((new.obs["label"] == "control").cumsum() <= 15) & (new.obs["label"] == "control")
    panel = adae.tl.transform(new[in_panel], reference, known="label", copy=True)
    model, later = adae.Model.from_anndata(panel), new[~in_panel].copy()
    assert accuracy(later, model) > 0.93
    np.testing.assert_allclose(mapped(later[:1].copy(), model), mapped(later, model)[:1], atol=1e-4)
    misspelt = annotated(new.X, batch="b9", label="Control")
    with pytest.raises(ValueError, match=r"Control.*control"):
        adae.tl.transform(misspelt, reference, known="label")


def test_a_rare_label_is_not_outvoted_and_a_common_one_wins_where_two_overlap():
    rng, line = np.random.default_rng(0), np.arange(2.0)
    codes, centres = np.repeat([0, 1, 2], [6000, 600, 8]), np.diag([0, 0, 5, 0, 0, 0, 0, 0])
    points = centres[codes] + rng.normal(size=(len(codes), 8))
    voters = Annotation("label", ("common", "twin", "rare"), points, codes, 1, line, line)
    common, rare = (voters.vote(centres[code] + rng.normal(size=(500, 8)))[0] for code in (0, 2))
    assert (common == 0).mean() > 0.96 and (rare == 2).mean() > 0.6
