"""Sequencing depth makes no clusters."""

import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors
from support import annotated, embed, logged, same_share

from adae._numerics.depth import depth_effect, depth_whitening


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    return rng.poisson(np.outer(rng.lognormal(0, 0.5, 1500), rng.lognormal(-0.5, 1.5, 300)))


@pytest.mark.parametrize("base", [np.e, 2])
def test_the_effect_of_depth_is_that_of_losing_molecules(counts, base):
    thinned = np.random.default_rng(1).binomial(counts, 0.8)
    slope = (logged(thinned, 2000) - logged(counts, 2000)).mean(axis=0) / -np.log(0.8) / np.log(base)
    effect = depth_effect(logged(counts, 2000) / np.float32(np.log(base)))
    assert np.corrcoef(slope, effect)[0, 1] > 0.8
    assert effect.mean() == pytest.approx(slope.mean() * np.log(counts.sum(axis=1)).std(), rel=0.1)


def test_a_few_stray_values_do_not_sway_the_effect(counts):
    values = logged(counts, 2000)
    values[:3, 0] = 1e-30, 1e-6, 45
    np.testing.assert_allclose(depth_effect(values), depth_effect(logged(counts, 2000)), rtol=0.2, atol=0.02)


def test_values_that_are_not_logged_counts_are_left_alone(counts):
    values = np.sqrt(logged(counts, 2000) * np.random.default_rng(0).random(counts.shape, np.float32))
    np.testing.assert_array_equal(depth_whitening(values, depth_effect(values), 0.9), np.eye(300))


def test_a_direction_that_depth_hardly_explains_stays():
    points = np.random.default_rng(0).normal(size=(500, 2))
    assert depth_whitening(points, np.array([0.7, 0]), 0.9)[0, 0] == pytest.approx(0.1)
    assert depth_whitening(points * [10, 1], np.array([0.7, 0]), 0.9)[0, 0] == 1


def test_mixtures_of_uneven_depth_find_their_own_kind_at_any_depth():
    rng = np.random.default_rng(0)
    pure = np.exp(rng.normal(0, 1.3, 1000) + (rng.random((3, 1000)) < 0.2) * rng.normal(0, 1.6, (3, 1000)))
    mixtures = np.r_[np.eye(3), 0.16 + 0.52 * np.eye(3)] @ (pure / pure.sum(axis=1, keepdims=True))
    kind, log_depth = rng.integers(6, size=900), rng.normal(7.5, 0.7, 900)
    counts = rng.poisson(mixtures[kind] * np.exp(log_depth)[:, None]).astype(np.float32)
    embedding = embed(annotated(counts, batch=rng.integers(2, size=900).astype(str)))
    neighbours = NearestNeighbors(n_neighbors=10).fit(embedding).kneighbors(return_distance=False)
    assert same_share(embedding, kind).mean() > 0.95
    assert np.corrcoef(log_depth, log_depth[neighbours].mean(axis=1))[0, 1] < 0.75
