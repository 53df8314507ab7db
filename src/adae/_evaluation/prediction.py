"""The papers' predictors: trained on some rows of an embedding, and scored on others."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ElasticNetCV, LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import PredefinedSplit
from sklearn.neighbors import NearestNeighbors

from adae._data.groups import as_codes, is_coded

Metric: TypeAlias = Literal["auroc", "pr_auc", "accuracy", "balanced_accuracy", "brier", "mse"]
#: From the points, what each should yield and the training rows to a prediction for every point.
Predictor: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

N_NEIGHBOURS = 21
N_INNER_FOLDS = 5
L1_RATIOS, N_PENALTIES = (0.1, 0.5, 0.9), 12
INVERSE_PENALTIES = (1e-3, 1e-2, 1e-1, 1, 10)


def draw_folds(target: np.ndarray, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's fold. Every class, or range of numbers, is spread evenly, and so are rows without one."""
    return np.lexsort([rng.random(len(target)), as_codes(target, n_folds)]).argsort() % n_folds


def outcomes(target: np.ndarray) -> np.ndarray:
    """What a predictor should yield: an indicator for each class, or the number."""
    return (target[:, None] == np.arange(target.max() + 1) if is_coded(target) else target[:, None]) * 1.0


def elastic_net(points: np.ndarray, wanted: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Least squares with both penalties tuned by cross-validation; a logistic loss costs many times more."""
    points, predicted = _scaled(points, train), np.zeros(wanted.shape)
    for column, values in enumerate(wanted[train].T):
        if column == 1 and wanted.shape[1] == 2:
            predicted[:, 1] = 1 - predicted[:, 0]
            continue
        folds = PredefinedSplit(values.argsort(kind="stable").argsort() % N_INNER_FOLDS)
        model = ElasticNetCV(l1_ratio=L1_RATIOS, alphas=N_PENALTIES, cv=folds, tol=1e-3)
        with _unconverged_candidates():
            predicted[:, column] = model.fit(points[train], values).predict(points)
    return predicted


def neighbours(points: np.ndarray, wanted: np.ndarray, train: np.ndarray) -> np.ndarray:
    """The mean over the nearest training rows: 21 of them, or a third where there are few."""
    search = NearestNeighbors(n_neighbors=int(np.clip(train.sum() // 3, 1, N_NEIGHBOURS)), algorithm="brute")
    return search.fit(points[train]).kneighbors_graph(points) @ wanted[train] / search.n_neighbors


def logistic(points: np.ndarray, wanted: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Logistic regression, its penalty chosen by the log loss on a quarter of the training rows."""
    points, classes = _scaled(points, train), wanted.argmax(axis=1)
    rows = np.flatnonzero(train)[classes[train].argsort(kind="stable")]
    checked = rows[3::4]

    def predict(inverse_penalty: float, fitted: np.ndarray) -> np.ndarray:
        if not np.ptp(classes[fitted]):
            return np.broadcast_to(wanted[fitted[0]], wanted.shape)
        # Equal weights act as `C`, a parameter that scikit-learn 1.10 replaces.
        weights = np.full(len(fitted), inverse_penalty)
        with _unconverged_candidates():
            # Levels of two rows, such as paired subjects, look to scikit-learn like a regression target.
            warnings.filterwarnings("ignore", "The number of unique classes", UserWarning)
            model = LogisticRegression(tol=1e-3).fit(points[fitted], classes[fitted], weights)
        shares = np.zeros(wanted.shape)
        shares[:, model.classes_] = model.predict_proba(points)
        return shares

    def log_loss(inverse_penalty: float) -> float:
        shares = predict(inverse_penalty, np.setdiff1d(rows, checked))
        return -np.log(shares[checked, classes[checked]] + 1e-9).sum()

    return predict(min(INVERSE_PENALTIES, key=log_loss), rows)


def score(
    metric: Metric, predicted: np.ndarray, wanted: np.ndarray, test: np.ndarray, train: Any = slice(None)
) -> float:
    """The score of the `test` rows; NaN where there are none, or they have one class and two are needed.

    Areas are averaged over the classes, each against the rest. Of two classes, the rarer is the positive.
    A balanced call is the class whose prediction most exceeds its share of the `train` rows.
    """
    if not test.any():
        return np.nan
    if metric == "mse":
        return float(np.square(predicted - wanted)[test].mean())
    if metric == "accuracy":
        return float(np.mean(predicted[test].argmax(axis=1) == wanted[test].argmax(axis=1)))
    if metric in ("balanced_accuracy", "brier"):
        shares, truth = predicted[test].clip(1e-6, 1), wanted[test].argmax(axis=1)
        shares /= shares.sum(axis=1, keepdims=True)
        if metric == "brier":
            return float(np.square(shares - wanted[test]).sum(axis=1).mean() / 2)
        is_right = (shares / (wanted[train].mean(axis=0) + 1e-3)).argmax(axis=1) == truth
        return float(np.mean([is_right[truth == code].mean() for code in np.unique(truth)]))
    area = roc_auc_score if metric == "auroc" else average_precision_score
    classes = [wanted.sum(axis=0).argmin()] if wanted.shape[1] == 2 else range(wanted.shape[1])
    areas = [area(wanted[test, c], predicted[test, c]) for c in classes if np.ptp(wanted[test, c])]
    return float(np.mean(areas)) if areas else np.nan


def _scaled(points: np.ndarray, train: np.ndarray) -> np.ndarray:
    """One scale for all dimensions, so that the penalties mean the same for every embedding."""
    points = points - points[train].mean(axis=0, dtype=np.float64)
    return points / (points[train].std() or 1)


def _unconverged_candidates() -> warnings.catch_warnings:
    """The weakest penalties of a search often stop at the iteration limit; they are judged as they stand."""
    return warnings.catch_warnings(action="ignore", category=ConvergenceWarning)
