import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score, silhouette_samples
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import NearestNeighbors

from adae._metrics import conservation, mixing, structure
from adae._metrics.design import entanglement
from adae._metrics.neighbours import nearest
from adae._metrics.probes import leakage
from adae._metrics.sampling import PROBE_ROWS, probe_rows

NOISE = np.random.default_rng(0).normal(size=(400, 10))
BATCHES = np.arange(400) % 2
LABELS = np.arange(400) // 200


def test_leakage_finds_a_difference_in_spread_alone():
    points = NOISE * (1 + BATCHES[:, None])
    for batch in (0, 1):
        points[batch == BATCHES] -= points[batch == BATCHES].mean(axis=0)
    assert leakage(points, BATCHES).low > 0.6


@pytest.mark.parametrize("points", [NOISE, np.ones((400, 3))])
def test_no_leakage_where_there_is_none(points):
    value, low, high = leakage(points, BATCHES)
    assert low == 0 <= value < 0.15 and value < high


def test_tiny_batches_do_not_hide_leakage():
    batches = np.where(np.arange(400) < 20, 2 + np.arange(400) // 2, BATCHES)
    assert leakage(NOISE + 5 * BATCHES[:, None], batches).value > 0.4


def test_leakage_of_two_levels_is_scikit_learns_balanced_accuracy():
    batches = (np.arange(400) % 4 == 0).astype(int)
    points = NOISE + 0.8 * batches[:, None]
    guesses = cross_val_predict(LinearDiscriminantAnalysis(priors=[0.5, 0.5]), points, batches)
    expected = balanced_accuracy_score(batches, guesses, adjusted=True)
    assert leakage(points, batches).value == pytest.approx(expected, abs=0.06)


def test_leakage_of_numbers_is_scikit_learns_r2():
    age = NOISE[:, :3].sum(axis=1)
    expected = r2_score(age, cross_val_predict(LinearRegression(), NOISE[:, 1:], age))
    assert leakage(NOISE[:, 1:], age).value == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("n_samples", [(4, 4), (28, 2), (100, 100)])
def test_leakage_stays_when_studies_are_split_into_samples(n_samples):
    rng, studies = np.random.default_rng(0), np.arange(1500) % 2
    noise, samples = rng.normal(size=(1500, 10)), 2 * rng.integers(np.take(n_samples, studies)) + studies
    points = noise + studies[:, None]
    assert leakage(points, samples).value == pytest.approx(leakage(points, studies).value, rel=0.25)
    assert leakage(noise, samples).low == 0


def test_structure_kept_is_scikit_learns_auroc_of_former_neighbours():
    before, after = NOISE[:100], NOISE[:100] + NOISE[100:200]
    was_near, distances = NearestNeighbors(n_neighbors=15).fit(before).kneighbors_graph(), cdist(after, after)
    areas = [
        roc_auc_score(np.delete(was_near[i].toarray(), i), -np.delete(distances[i], i)) for i in range(100)
    ]
    kept = structure.structure_kept(before, after, np.zeros(100, int), np.random.default_rng(0))
    assert kept == pytest.approx(2 * np.mean(areas) - 1)


def test_separation_is_the_better_of_scikit_learns_neighbours_and_regression():
    one_batch = np.zeros(400, int)
    thin = np.column_stack([10 * NOISE[:, 1:], 3 * NOISE[:, 0] + 10 * LABELS])
    adjusted = 1 - (1 - LinearRegression().fit(thin, LABELS).score(thin, LABELS)) * 399 / 389
    assert structure.separation(thin, None, one_batch, LABELS) == pytest.approx([adjusted] * 2, abs=0.01)
    rings = NOISE[:, :2] / np.linalg.norm(NOISE[:, :2], axis=1, keepdims=True) * (1 + LABELS[:, None])
    rings += 0.2 * NOISE[:, 2:4]
    around = NearestNeighbors(n_neighbors=15).fit(rings).kneighbors(return_distance=False)
    shares = (LABELS[around] == LABELS[:, None]).reshape(2, -1).mean(axis=1)
    assert structure.separation(rings, None, one_batch, LABELS) == pytest.approx(2 * shares - 1, abs=0.01)


def test_entanglement_is_scikit_learns_adjusted_r2_of_indicators():
    batches = np.arange(400) % 5
    labels = (NOISE[:, 0] + batches > 2).astype(int)
    r2 = LinearRegression().fit(np.eye(5)[batches], labels).score(np.eye(5)[batches], labels)
    assert entanglement(batches, labels) == pytest.approx(1 - (1 - r2) * 399 / 395)


def test_probes_keep_a_rare_batch():
    batches = (np.arange(100_000) < 50).astype(int)
    rows = probe_rows(batches, None, np.random.default_rng(0))
    assert (len(rows), batches[rows].sum()) == (PROBE_ROWS, 50)


def test_silhouettes_match_scikit_learn():
    points = NOISE + LABELS[:, None]
    assert conservation.silhouettes(points, LABELS) == pytest.approx(
        (silhouette_samples(points, LABELS) + 1) / 2
    )


def test_bras_matches_its_definition():
    points = NOISE + BATCHES[:, None]
    distances, same = cdist(points, points, "cosine"), BATCHES[:, None] == BATCHES
    inside, outside = (distances * same).sum(axis=1) / 199, (distances * ~same).sum(axis=1) / 200
    expected = 1 - np.mean(np.abs(outside - inside) / np.maximum(inside, outside))
    assert mixing.bras(points, BATCHES, np.zeros(400, int)) == pytest.approx(expected)


def test_mixing_scores_span_their_range():
    apart = NOISE + 50 * BATCHES[:, None]
    mixed, split = nearest(NOISE, 49), nearest(apart, 49)
    assert mixing.ilisi(mixed, BATCHES) > 0.8 and mixing.ilisi(split, BATCHES) < 0.01
    assert mixing.kbet(mixed, BATCHES, LABELS) > 0.8 and mixing.kbet(split, BATCHES, LABELS) < 0.1
    assert mixing.graph_connectivity(split, LABELS) == pytest.approx(0.5, abs=0.02)
    assert mixing.pcr_comparison(apart, NOISE, BATCHES) > 0.99


def test_entanglement():
    assert entanglement(BATCHES, LABELS) == 0
    assert entanglement(np.arange(400) // 4, LABELS) == entanglement(np.arange(400.0), LABELS) == 1
    assert entanglement(np.random.default_rng(0).permutation(400) // 2, LABELS) < 0.2


def test_isolated_labels_average_only_the_labels_in_the_fewest_batches():
    widths, batches, labels = np.array([0.1, 0.3, 0.7, 0.9]), np.array([0, 1, 0, 0]), np.array([0, 0, 1, 1])
    assert conservation.isolated_labels(widths, batches, labels) == pytest.approx(0.8)
