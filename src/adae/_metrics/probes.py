"""Leakage: how well fresh models recover a confounder from rows they were not trained on."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist, squareform
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.kernel_approximation import Nystroem
from sklearn.utils.extmath import randomized_svd

from adae._common import DEFAULT_SEED, Seed
from adae._data.groups import group_means, group_sizes, is_coded, members, renumber
from adae._metrics.sampling import probe_cells, probe_rows

N_FOLDS = 5
MIN_ROWS = 6
MAX_DIMENSIONS = 128
N_LANDMARKS = 256
#: Levels count equally from this size on. Smaller ones count by their rows, or their noise would rule.
FULL_WEIGHT_ROWS = 25
#: Standard errors to each side. More than 1.96: folds share training rows, and the best probe is picked.
INTERVAL_WIDTH = 3.0
PENALTIES = np.logspace(-4, 3, 15)
TREE_ROWS, MIN_TREES, MAX_TREES = 40_000, 12, 24


class Leakage(NamedTuple):
    """0 is chance and 1 is certainty. NaN where there are too few rows to probe."""

    value: float = np.nan
    low: float = np.nan
    high: float = np.nan


def leakage(
    points: np.ndarray, target: np.ndarray, *, strata: np.ndarray | None = None, rng: Seed = DEFAULT_SEED
) -> Leakage:
    """The cross-validated score of the strongest of one linear and three nonlinear probes.

    Codes in `target` are scored by how well pairs of levels are told apart, numbers by R². With the codes of
    a label in `strata`, only what the label does not already tell is counted.
    """
    return leakage_by_part(points, target, strata, np.zeros(len(target), int), rng)[0]


def leakage_by_part(
    points: np.ndarray, target: np.ndarray, strata: np.ndarray | None, parts: np.ndarray, rng: Seed
) -> tuple[Leakage, dict[int, Leakage]]:
    """`leakage`, and the score of the same probes among the rows of each code in `parts` that has enough."""
    generator = np.random.default_rng(rng)
    rows = probe_rows(target, strata, generator)
    if len(rows) < MIN_ROWS:
        return Leakage(), {}
    task = _Task(target[rows], np.zeros(len(rows), int) if strata is None else strata[rows], generator)
    seed = int(generator.integers(2**31))
    points = bounded(points[rows], seed)
    standard = _standardised(points - group_means(points, task.strata)[task.strata])
    radius = _standardised(np.linalg.norm(standard, axis=1, keepdims=True))
    # Centring on all rows drives probes that look at means below chance. The spread probe is immune.
    spread = np.hstack([_standardised(np.abs(standard)) / np.sqrt(points.shape[1]), radius])
    losses = [
        task.losses(probe)
        for probe in (
            partial(_ridge, task, standard),
            partial(_ridge, task, spread),
            partial(_ridge, task, _kernel_features(points, generator, seed)),
            partial(_forest, task, np.hstack([points, radius]).astype(np.float32), seed),
        )
    ]
    large = {int(parts[rows[part[0]]]): part for part in members(parts[rows]) if len(part) >= MIN_ROWS}
    return _best(losses, np.arange(len(rows))), {code: _best(losses, part) for code, part in large.items()}


def _best(losses: list[np.ndarray], rows: np.ndarray) -> Leakage:
    """One minus the loss over the loss by chance in these rows, for the probe that loses least."""
    loss, by_chance = min((each[:, rows] / (each[1, rows].sum() or 1) for each in losses), key=np.sum)
    value = 1 - loss.sum()
    # On few rows, even a score without one miss can be luck.
    margin = INTERVAL_WIDTH * np.hypot(np.linalg.norm(loss - loss.sum() * by_chance), 4 / len(rows))
    return Leakage(*np.clip([value, value - margin, max(value, 0) + margin], 0, 1).tolist())


class _Task:
    """What the probes predict, in which folds, and how a prediction is scored."""

    def __init__(self, target: np.ndarray, strata: np.ndarray, rng: np.random.Generator) -> None:
        self.strata = renumber(strata)
        self.cells = probe_cells(target, strata)
        self.levels = renumber(target) if is_coded(target) else None
        if self.levels is None:
            self.outputs = _standardised(target[:, None].astype(np.float64))
        else:
            self.outputs = np.eye(self.levels.max() + 1)[self.levels]
        self.folds = np.lexsort([rng.random(len(target)), self.cells]).argsort() % N_FOLDS

    def weights(self, rows: np.ndarray | slice) -> np.ndarray:
        sizes = group_sizes(self.cells[rows])
        weights = np.ones(len(sizes)) if self.levels is None else 1 / np.maximum(sizes, FULL_WEIGHT_ROWS)
        return weights / weights.mean()

    def expected(self, values: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        """For every row, the mean of `values` over those of `rows` that are in its stratum."""
        return group_means(values[rows], self.strata[rows], self.weights(rows))[self.strata]

    def losses(self, probe: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Each row's loss, and below it its loss by chance, under a probe trained on the other folds."""
        expected, losses = self.expected(self.outputs, slice(None)), np.zeros((2, len(self.folds)))
        for fold in range(N_FOLDS):
            test = self.folds == fold
            predicted = probe(~test)
            if self.levels is None:
                departure = (self.outputs - expected)[test]
                losses[:, test] = np.hstack([departure - predicted, departure]).T ** 2
            else:
                losses[:, test] = _pair_losses(predicted, self.levels[test], expected[test])
        return losses * self.weights(slice(None))


def _pair_losses(predicted: np.ndarray, levels: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """How often a row's level loses to another of its stratum, and how often it would by chance.

    A pair counts by how far apart the probe puts its two levels, which no held-out answer has a say in.
    So splitting a study into samples that look alike adds pairs that count for little, and hides nothing.
    """
    predicted = predicted * (shares > 0)
    # Levels that the probe scores alike share their evidence, as each alone may have few rows.
    predicted = predicted @ (predicted.T @ predicted)
    gaps = squareform(pdist(predicted.T, "sqeuclidean") + np.finfo(float).tiny)
    stakes = (gaps / gaps.max())[levels] * shares / 2
    leads = predicted[np.arange(len(levels)), levels, None] - predicted
    return np.stack([stakes * (1 - np.sign(leads)), stakes]).sum(axis=2)


def _ridge(task: _Task, features: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Weighted ridge regression, its penalty chosen by generalised cross-validation in the training rows."""
    features = features - task.expected(features, train)
    roots = np.sqrt(task.weights(train))[:, None]
    x, y = roots * features[train], roots * (task.outputs - task.expected(task.outputs, train))[train]
    variances, axes = np.linalg.eigh(x.T @ x)
    along = axes.T @ (x.T @ y)
    penalties = PENALTIES[:, None] * (variances.mean() or 1)
    inverses = 1 / (variances + penalties)
    residuals = (y**2).sum() - (inverses * (2 - variances * inverses)) @ (along**2).sum(axis=1)
    # Parameters count a little extra, which stops a fit to few rows from passing through them all.
    freedom = len(x) - 1.2 * (task.strata.max() + 1 + inverses @ variances)
    risk = np.where(freedom >= 1, residuals / np.maximum(freedom, 1) ** 2, np.inf)
    best = len(risk) - 1 - risk[::-1].argmin()
    return features[~train] @ (axes @ (inverses[best, :, None] * along))


def _forest(task: _Task, features: np.ndarray, seed: int, train: np.ndarray) -> np.ndarray:
    n_trees = int(np.clip(TREE_ROWS // len(features), MIN_TREES, MAX_TREES))
    departures = (task.outputs - task.expected(task.outputs, train))[train]
    forest = ExtraTreesRegressor(n_trees, max_features=0.2, min_samples_leaf=4, random_state=seed)
    forest.fit(features[train], departures.squeeze(), task.weights(train))
    return forest.predict(features[~train]).reshape(-1, departures.shape[1])


def _kernel_features(points: np.ndarray, rng: np.random.Generator, seed: int) -> np.ndarray:
    """Features in which a linear model acts as one with a Gaussian kernel about a cluster wide."""
    n_landmarks = min(N_LANDMARKS, len(points))
    squares = pdist(rng.choice(points, n_landmarks, replace=False), "sqeuclidean")
    width = np.quantile(squares[squares > 0], 0.1) if squares.any() else 1
    return Nystroem(gamma=1 / width, n_components=n_landmarks, random_state=seed).fit_transform(points)


def bounded(points: np.ndarray, seed: int) -> np.ndarray:
    """Centred, of unit overall spread, and cut to the leading components if very wide."""
    points = points - points.mean(axis=0, dtype=np.float64)
    if points.shape[1] > MAX_DIMENSIONS:
        points = points @ randomized_svd(points, MAX_DIMENSIONS, n_iter=2, random_state=seed)[2].T
    return points / (points.std() or 1)


def _standardised(values: np.ndarray) -> np.ndarray:
    spreads = values.std(axis=0)
    # A column that is constant but for rounding must not be blown up.
    return (values - values.mean(axis=0)) / np.where(spreads > 1e-6 * spreads.max(), spreads, np.inf)
