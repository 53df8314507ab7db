"""Each stage and loss does its own job: every test here fails with that part switched off."""

from dataclasses import replace
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.sparse import csgraph
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import kneighbors_graph
from support import annotated, cells, cohort, embed, mapped, predictability, quick, same_share

import adae
from adae._data.groups import group_means, indicator
from adae._data.rows import dense
from adae._numerics import matching
from adae._numerics.effects import Regression
from adae._numerics.linear import within_cluster_whitening
from adae._recipes import cells as cell_recipe
from adae._recipes import cohort as cohort_recipe
from adae._recipes import paper
from adae._recipes.fitting import RECIPES
from adae._stages.base import Slots, apply, unwrapped
from adae._stages.linear_map import LinearMap, damping
from adae._stages.residual_axes import residual_map
from adae._stages.soft_clusters import SoftClusters


@pytest.fixture
def without(monkeypatch):
    """Embeds with some parameters of a recipe changed."""

    def run(adata, recipe, confounder="batch", **changes):
        parameters = replace(recipe.PARAMETERS, **changes)
        with monkeypatch.context() as patch:
            patch.setitem(
                RECIPES, recipe.__name__.rpartition(".")[2], partial(recipe.fit, parameters=parameters)
            )
            return embed(adata.copy(), confounder)

    return run


def up_to(adata, kind):
    """The fitted rows as they reach the first stage of this kind, and as they leave the last."""
    model = adae.Model.from_anndata(adata)
    places = [place for place, stage in enumerate(model.stages) if isinstance(stage, kind)]
    values = model.genes.scale.apply(adata.X)[:, model.genes.used]
    slots = Slots.of(model.design, [adata.obs["batch"].astype("category").cat.codes.to_numpy()], adata.n_obs)
    return [apply(model.stages[:end], values, slots).numpy() for end in (places[0], places[-1] + 1)]


def test_quality_on_the_shipped_pancreas():
    adata = adae.datasets.pancreas()
    columns = adata.obs["label"], adata.obs["batch"], adata.obs["batch"].str.startswith("mouse")
    # One fit's mixing moves by 0.02 with the seed or the BLAS.
    embeddings = [embed(adata, rng=seed) for seed in range(5)]
    label, batch, species = (np.mean([same_share(e, column) for e in embeddings]) for column in columns)
    assert label > 0.93
    assert batch < 0.5
    assert species < 0.9  # 1 uncorrected, 0.5 at random


def test_the_axes_of_centroids_resolve_rare_types_that_plain_components_lose(without):
    rng, n_cells = np.random.default_rng(0), 12_000
    kind = rng.choice(31, n_cells, p=np.r_[0.7, np.full(30, 0.01)])
    profiles = np.tile(rng.normal(-1.7, 0.7, 800), (31, 1))
    for profile in profiles[1:]:
        profile[rng.choice(800, 14, replace=False)] += 2
    states = rng.normal(size=(n_cells, 40)) @ rng.normal(0, 0.055, (40, 800)) * (kind == 0)[:, None]
    adata = annotated(
        rng.poisson(np.exp(profiles[kind] + states)).astype(np.float32), batch=rng.choice(["a", "b"], n_cells)
    )
    ours, plain = (
        same_share(without(adata, cell_recipe, **off), kind)[kind > 0].mean()
        for off in ({}, {"centroid_rounds": 0})
    )
    assert ours > plain + 0.05


def test_matched_shifts_are_free_of_composition():
    rng = np.random.default_rng(0)
    groups = np.repeat([0, 1], 400)
    kind = (rng.random(800) < np.where(groups, 0.8, 0.3)) * rng.integers(1, 3, 800)
    shift = rng.normal(0, 0.5, 20)
    points = (
        rng.normal(0, 2, (3, 20))[kind] + np.outer(groups, shift) + rng.normal(0, 0.5, (800, 20))
    ).astype(np.float32)
    centred = points - group_means(points, groups)[groups]
    found = group_means(
        points - centred + matching.matched_shifts(centred, groups, np.zeros((800, 0)), rng), groups
    )
    plain = group_means(points, groups)
    assert np.linalg.norm(found[1] - found[0] - shift) < 0.4 * np.linalg.norm(plain[1] - plain[0] - shift)


def test_the_level_shift_lays_like_types_on_each_other_whatever_their_shares():
    adata = cells(1500, n_batches=2, n_types=4)
    is_thinned = (adata.obs["batch"] == "b0") & adata.obs["label"].isin(["t0", "t1"])
    adata = adata[~is_thinned | (np.arange(1500) % 5 == 0)].copy()
    quick(adata)
    shifted = up_to(adata, cell_recipe.LevelShift)[1]
    means = {
        key: shifted[rows].mean(axis=0) for key, rows in adata.obs.groupby(["batch", "label"]).indices.items()
    }
    gap = np.mean([means["b0", f"t{k}"] - means["b1", f"t{k}"] for k in range(4)], axis=0)
    assert np.linalg.norm(gap) < 0.12 * np.linalg.norm(means["b1", "t0"] - means["b1", "t2"])


def test_whitening_shortens_what_differs_between_matched_cells():
    rng, groups = np.random.default_rng(0), np.repeat([0, 1], 300)
    points = (rng.normal(0, 2, (4, 10))[np.arange(600) % 4] + rng.normal(0, 0.3, (600, 10))).astype(
        np.float32
    )
    points[:, 0] += 1.5 * groups
    lengths = matching.whitening(
        points, matching.find_pairs(points, groups, np.zeros((600, 0))), 1
    ).diagonal()
    assert lengths[0] < 0.5 * lengths[1:].min()


def test_whitening_spares_what_parts_two_populations_that_were_paired_by_mistake():
    rng, groups = np.random.default_rng(0), np.repeat([0, 1], 300)
    points = rng.normal(0, 2, (6, 10))[np.arange(600) % 6] + rng.normal(0, 0.3, (600, 10))
    points[300::6, 0] += 3
    points = points.astype(np.float32)
    pairs = matching.find_pairs(points, groups, np.zeros((600, 0)))
    assert np.isin(pairs.between[0], np.arange(300, 600, 6)).any()
    lengths = matching.whitening(points, pairs, 4).diagonal()
    assert lengths[0] > 0.6 * np.median(lengths)


def test_the_adversary_mixes_species_that_shifts_leave_apart_and_more_so_with_strength(without):
    adata = adae.datasets.pancreas()
    plain = without(adata, cell_recipe, contest=cell_recipe.PARAMETERS.contest._replace(categorical=0))
    embeddings = plain, embed(adata), embed(adata, strength=3)
    idle, usual, strong = (same_share(e, adata.obs["species"]).mean() for e in embeddings)
    assert idle - 0.01 > usual > strong + 0.02
    assert same_share(embeddings[2], adata.obs["label"]).mean() > 0.92


def two_programs(rng):
    time = rng.uniform(-1.7, 1.7, 1500)
    programs = rng.normal(0, 1.5, (2, 2000)) * (rng.random((2, 2000)) < 0.2)
    rates = np.exp(rng.normal(0, 1.2, 2000) + np.c_[time, np.cos(1.5 * time) / 2] @ programs)
    return 2000 * rates / rates.sum(axis=1, keepdims=True)


def many_states(rng):
    time, peaks = rng.random((1500, 1)), rng.uniform(-0.2, 1.2, 300)
    return np.exp(rng.normal(-2, 0.5, 300) + 1.9 * np.exp(-np.square((time - peaks) / 0.2)))


@pytest.mark.parametrize("trajectory", [two_programs, many_states])
def test_a_clean_trajectory_is_not_drawn_too_thin_for_diffusion_pseudotime(trajectory):
    rng = np.random.default_rng(0)
    adata = annotated(rng.poisson(trajectory(rng)).astype(np.float32), batch=rng.choice(["a", "b"], 1500))
    graph = kneighbors_graph(embed(adata), 15)
    laplacian = csgraph.laplacian((graph + graph.T).toarray(), normed=True)
    # scanpy's pseudotime drops a diffusion component whose eigenvalue is within 0.0006 of 1.
    assert np.linalg.eigvalsh(laplacian)[1] > 0.0008


def test_soft_clusters_remove_an_effect_that_differs_between_types():
    adata = cells(1500, effect=0.8)
    quick(adata, n_latent=24)
    before, after = (same_share(points, adata.obs["batch"]).mean() for points in up_to(adata, SoftClusters))
    assert after < before - 0.1


def test_damping_shortens_the_directions_in_which_levels_differ_and_no_other():
    levels, points = np.arange(3000) % 2, np.random.default_rng(0).normal(size=(3000, 4)).astype(np.float32)
    points[:, 0] += 0.6 * levels
    lengths = damping(points, Regression(indicator(levels)), 1).matrix.diagonal()
    assert lengths[0] < 0.6 * lengths.max() and lengths[1:].min() > 0.95 * lengths.max()
    adata = adae.datasets.pancreas()
    quick(adata)
    (stage,) = [s for s in unwrapped(adae.Model.from_anndata(adata).stages) if isinstance(s, LinearMap)]
    assert np.linalg.cond(stage.matrix) > 1.25


def test_the_metric_loss_draws_a_type_together_and_the_sphere_hides_depth(without):
    adata = cells()
    adata.X[::2] = np.random.default_rng(0).binomial(adata.X[::2].astype(int), 0.5)
    codes = adata.obs["label"].str[1].astype(int).to_numpy()
    ours, plain = embed(adata), without(adata, cell_recipe, metric=0)
    scatter = [np.square(e - group_means(e, codes)[codes]).mean() / e.var() for e in (ours, plain)]
    assert scatter[0] < 0.7 * scatter[1]
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1, atol=0.1)


def test_a_single_population_is_not_cut_into_islands():
    rng = np.random.default_rng(0)
    depth = rng.lognormal(0, 0.7, (1500, 1))
    adata = annotated(
        rng.poisson(depth * np.exp(rng.normal(-1.5, 1.2, 1000))).astype(np.float32),
        batch=rng.choice(["a", "b"], 1500),
    )
    ours = embed(adata)
    plain = PCA(30, random_state=0).fit_transform(np.log1p(adata.X / adata.X.sum(axis=1)[:, None] * 1e4))
    is_shallow = depth[:, 0] < np.median(depth)
    assert same_share(ours, is_shallow).mean() < same_share(plain, is_shallow).mean() + 0.05


def test_residual_axes_keep_graph_clustering_from_cutting_up_cell_types(without):
    adata, scores = adae.datasets.pancreas(), []
    for embedding in (embed(adata), without(adata, cell_recipe, residual=0)):
        graph, codes = nx.Graph(kneighbors_graph(embedding, 15)), np.zeros(adata.n_obs, int)
        for code, members in enumerate(nx.community.louvain_communities(graph, seed=0)):
            codes[list(members)] = code
        scores.append(adjusted_rand_score(adata.obs["label"], codes))
    assert scores[0] > scores[1] + 0.04


def test_residual_axes_are_rid_of_what_a_batch_adds_within_a_type():
    adata = adae.datasets.pancreas()
    quick(adata)
    model = adae.Model.from_anndata(adata)
    projection, shift, stage, *_ = model.stages
    values = model.genes.scale.apply(adata.X)[:, model.genes.used]
    slots = Slots.of(model.design, [pd.factorize(adata.obs["batch"], sort=True)[0]], adata.n_obs)
    ours, plain = (
        same_share(apply([projection, shift, last], values, slots)[:, 24:], adata.obs["batch"]).mean()
        for last in (stage, replace(stage, correction=()))
    )
    assert ours < plain - 0.05


def test_residual_axes_do_not_hide_the_subtypes_of_a_tight_lineage():
    rng, codes = np.random.default_rng(0), np.arange(2400) % 16
    lineages = rng.normal(-1.2, 1, 1000) + 2.5 * (rng.random((4, 1000)) < 0.1)
    types = np.repeat(lineages, 4, axis=0) + 1.5 * (rng.random((16, 1000)) < 0.02)
    counts = rng.poisson(np.exp(types[codes])).astype(np.float32)
    adata = annotated(counts, batch=rng.choice(["a", "b"], 2400))
    assert same_share(embed(adata), codes).mean() > 0.9  # 0.3 at the largest radius


def test_data_of_low_rank_get_no_residual_axes():
    adata = cells(600)
    adata.X = adata.X[np.arange(600) % 10]
    assert quick(adata).shape[1] < 12


def test_one_dominant_residual_does_not_become_two_islands():
    rng = np.random.default_rng(0)
    embedding, extra = rng.standard_normal((2, 2000, 8), np.float32)
    extra[:, 0] *= 30
    residuals = (np.c_[embedding, extra + 5 * embedding] @ residual_map(embedding, extra + 5 * embedding))[
        :, 8:
    ]
    np.testing.assert_allclose(np.cov(np.c_[embedding, residuals].T)[8:], np.eye(16)[8:], atol=0.05)


def test_local_whitening_shortens_a_gradient_within_types_and_not_what_parts_them(monkeypatch):
    rng, codes = np.random.default_rng(0), np.arange(600) % 2
    points = rng.normal(size=(600, 10)) * np.r_[5, np.ones(9)]
    points[:, 1] += 20 * codes
    lengths = within_cluster_whitening(points, codes, 1).diagonal()
    assert lengths[0] < 0.5 * lengths[1] and lengths[1] > 0.95 * lengths.max()
    monkeypatch.setattr(cell_recipe, "within_cluster_whitening", lambda *_: np.diag(np.arange(24) > 0))
    quick(adata := cells())
    assert not adata.uns["adae"]["stages"]["0"]["rotation"][:, 0].any()


def population(n_cells, rng, n_rare=0):
    """Poisson noise around one profile; the first `n_rare` cells raise 15 markers."""
    rates = np.tile(np.exp(rng.normal(-1.5, 1.3, 2000)), (n_cells, 1))
    rates[:n_rare, rng.choice(np.flatnonzero(rates[0] > 0.22), 15, replace=False)] *= 9
    counts = rng.poisson(rates * rng.lognormal(0, 0.2, (n_cells, 1))).astype(np.float32)
    return annotated(counts, batch=rng.choice(["a", "b"], n_cells))


def test_the_axes_of_centroids_make_no_clumps_of_noise():
    graph = kneighbors_graph(embed(population(2000, np.random.default_rng(0))), 15)
    # How often a cell's neighbours are each other's: 0.2 if every cluster's mean is believed.
    assert (graph @ graph).multiply(graph).sum() / (15**2 * 2000) < 0.14


def test_a_lone_rare_type_is_not_taken_for_noise():
    adata, is_rare = population(8000, np.random.default_rng(3), 25), np.arange(8000) < 25
    assert same_share(embed(adata), is_rare)[is_rare].mean() > 0.85


def test_missing_genes_are_predicted_from_those_that_go_with_them():
    adata = adae.datasets.pancreas()
    quick(adata)
    model = adae.Model.from_anndata(adata)
    values = model.genes.scale.apply(dense(adata.X[:300]))[:, model.genes.used]
    gapped = np.where(np.random.default_rng(0).random(values.shape[1]) < 0.4, np.nan, values)
    project, slots = model.stages[0], Slots.of(model.design, [], 300)
    whole, imputed = project(values, slots), project(gapped, slots)
    at_the_mean = replace(project, imputation_rounds=0)(gapped, slots)
    assert (imputed - whole).norm() < 0.5 * (at_the_mean - whole).norm()
    mixed = sparse.csr_array(np.r_[gapped[:5], values[5:10]])
    expected = torch.cat([imputed[:5], whole[5:10]])
    np.testing.assert_allclose(project(mixed, slots.take(slice(10))), expected, atol=1e-3)


def correlated_cohort():
    """The batches have one mean and spread in every gene, and differ only in how genes go together."""
    adata, rng = cohort(450, 60), np.random.default_rng(0)
    batch = np.arange(450) % 3
    adata.X += (rng.normal(size=(450, 1)) * rng.choice([-0.45, 0.45], (3, 60))[batch]).astype(np.float32)
    return adata


def test_the_adversary_removes_what_location_and_spread_cannot(without):
    adata = correlated_cohort()
    plain = without(adata, cohort_recipe, contest=cohort_recipe.PARAMETERS.contest._replace(categorical=0))
    leakage = [predictability(e, adata.obs["batch"]) for e in (plain, embed(adata), embed(adata, strength=8))]
    assert leakage[0] - 0.15 > max(leakage[1:])
    assert predictability(adata.obsm["X_adae"], adata.obs["label"]) > 0.8


def test_the_adversary_removes_an_age_that_regression_writes_into_quiet_features(without):
    adata, rng = cohort(400, signal=3), np.random.default_rng(0)
    adata.obs["age"] = age = 45 + 20 * (adata.obs["label"] == "case") + rng.normal(0, 9, 400)
    plain = without(
        adata, cohort_recipe, "age", contest=cohort_recipe.PARAMETERS.contest._replace(continuous=0)
    )
    forest = RandomForestRegressor(30, min_samples_leaf=5, random_state=0)
    before, after = (cross_val_score(forest, e, age, cv=3).mean() for e in (plain, embed(adata, "age")))
    assert after < before - 0.2


def test_a_cohort_keeps_dose_and_its_failed_array():
    adata, rng = cohort(240), np.random.default_rng(0)
    dose = rng.exponential(size=240) ** 2 * (np.arange(240) % 3 == 0)
    adata.X += np.outer(dose, rng.normal(0, 0.4, 120)).astype(np.float32)
    adata.X[1] += rng.normal(0, 7, 120).astype(np.float32)
    embedding = embed(adata)
    line = np.linalg.lstsq(np.c_[embedding, np.ones(240)][::6], dose[::6], rcond=0.02)[0]
    assert np.corrcoef(embedding[3::6] @ line[:-1], dose[3::6])[0, 1] > 0.95
    lengths = np.linalg.norm(embedding, axis=1)
    assert lengths[1] > 3 * np.median(lengths)


def test_a_wider_batch_is_brought_to_the_common_spread():
    adata = cohort()
    adata.X[::3] *= 2.5
    lengths = np.linalg.norm(quick(adata), axis=1)
    assert lengths[::3].mean() < 1.2 * lengths[1::3].mean()


def test_the_published_recipe_erases_means_only_where_levels_do_not_overlap():
    apart = cohort()
    embedding = embed(apart, preset="paper", n_steps=60)
    assert apart.uns["adae"]["settings"]["erased"] and predictability(embedding, apart.obs["batch"]) < 0.35
    np.testing.assert_allclose(mapped(annotated(apart.X), apart), embedding, atol=1e-4)
    apart.obs["batch"] = np.random.default_rng(0).permutation(apart.obs["batch"])
    quick(apart, preset="paper")
    assert not apart.uns["adae"]["settings"]["erased"]


def test_the_published_adversary_works_against_the_encoder(monkeypatch):
    adata = correlated_cohort()
    contested = predictability(embed(adata, preset="paper"), adata.obs["batch"])
    idle = partial(paper.fit, parameters=replace(paper.PARAMETERS, categorical=0))
    monkeypatch.setitem(RECIPES, "paper", idle)
    assert contested < predictability(embed(adata, preset="paper"), adata.obs["batch"]) - 0.1


@pytest.mark.parametrize("options", [{}, {"preset": "paper"}, {"method": "metcc", "label": "label"}])
def test_dropout_acts_in_training_only(options, monkeypatch):
    adata, masks, multiply = cohort(), [], torch.Tensor.__mul__

    def spy(one, other):
        if (
            isinstance(other, torch.Tensor)
            and other.shape == one.shape
            and set(other.unique().tolist()) == {0, 2}
        ):
            masks.append(other)
        return multiply(one, other)

    monkeypatch.setattr(torch.Tensor, "__mul__", spy)
    embedding = quick(adata, dropout=0.5, **options)
    assert masks and abs(masks[0].mean() - 1) < 0.05
    masks.clear()
    np.testing.assert_allclose(mapped(adata.copy(), adata), embedding, atol=1e-5)
    assert not masks


@pytest.mark.parametrize("make", [cells, cohort])
@pytest.mark.parametrize("confounder", ["batch", "age"])
def test_cluster_genes_gives_the_clusters_of_the_fit(make, confounder):
    adata = make()
    adata.obs["age"] = np.random.default_rng(0).normal(50, 10, adata.n_obs)
    quick(adata, confounder, n_clusters=20)
    adae.pp.cluster_genes(adata, 20, confounder=confounder)
    assert adjusted_rand_score(adata.var["gene_cluster"], adata.uns["adae"]["stages"]["0"]["clusters"]) == 1


def test_cluster_genes_refuses_a_key_that_could_not_be_saved():
    with pytest.raises(ValueError, match="'/'"):
        adae.pp.cluster_genes(cohort(), key_added="a/b")


@pytest.mark.parametrize("n_levels", [1, 12, 100])
def test_damping_is_its_matrix_however_few_directions_it_shortens(n_levels):
    rng = np.random.default_rng(0)
    levels = rng.integers(n_levels, size=2000)
    # The rounding errors of differences this large could pass for small ones.
    points = (rng.normal(size=(2000, 128)) + 2 * rng.normal(size=(n_levels, 128))[levels]).astype("f")
    stage = damping(points, Regression(indicator(levels)), 1.0)
    assert stage.directions.shape[1] == n_levels - 1
    np.testing.assert_allclose(stage(torch.from_numpy(points), None), points @ stage.matrix, atol=1e-2)
