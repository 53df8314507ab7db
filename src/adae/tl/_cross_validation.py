"""`adae.tl.cross_validate`."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from tqdm.auto import tqdm

from adae._common import DEFAULT_SEED, Keys, Seed
from adae._data.columns import require_classes
from adae._data.groups import as_codes
from adae._data.inputs import MaskVar
from adae._evaluation.approaches import choose_approaches
from adae._evaluation.prediction import Metric, Predictor, logistic, neighbours, outcomes, score
from adae._evaluation.trial import Trial
from adae._runtime import Device

N_FOLDS = 4
N_BINS = 5
CLASSIFIERS: dict[str, Predictor] = {"knn": neighbours, "logistic": logistic}


def cross_validate(
    adata: AnnData,
    label: str,
    confounder: Keys | None = None,
    *,
    methods: Keys = ("pca", "metcc"),
    options: Mapping[str, Any] | None = None,
    protect: Keys | None = None,
    groups: str | None = None,
    unlabelled: object = None,
    categorical: Keys | None = None,
    continuous: Keys | None = None,
    normalize: bool | None = None,
    layer: str | None = None,
    obsm: str | None = None,
    mask_var: MaskVar = "auto",
    rng: Seed = DEFAULT_SEED,
    device: Device = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Score how well the label and each confounder are predicted from each method's embedding.

    These are the tables of METCC's paper. In each of 4 folds the method, a 21-nearest-neighbour classifier
    and a logistic regression are fitted on the other three, and only the held-out fold is scored. At most
    5,000 rows take part.

    Parameters
    ----------
    adata
        Counts or log-scale values.
    label
        The `obs` column of classes, scored by AUROC.
    confounder
        `obs` columns that the methods correct for, scored by accuracy. A continuous one is predicted as
        five bins of equal size.
    methods, options, groups
        As in :func:`generalization`.
    protect
        As in :func:`fit`, for AD-AE, which sees it in the training folds only.
    unlabelled, categorical, continuous, normalize, layer, obsm, mask_var, rng, device, progress
        As in :func:`fit`.

    Returns
    -------
    A row per `method`, `target` column and `classifier` (`"knn"` or `"logistic"`), with the `metric`, the
    mean `score` and its standard deviation `score_sd` over the folds, and the score by `chance`: for
    accuracy, the share of the largest level. Nothing is written.
    """
    if not isinstance(label, str):
        raise ValueError(f"Name one obs column as label, not {label!r}.")
    trial = Trial(**locals(), n_folds=N_FOLDS)
    require_classes(trial.labels, "cross_validate")
    approaches = choose_approaches(trial, methods, options)
    (classes,) = trial.labels
    folds = trial.folds(classes.values, trial.rng)
    seed = int(trial.rng.integers(2**31))
    runs, records = list(product(approaches, range(N_FOLDS))), []
    for name, fold in tqdm(runs, desc="cross_validate", unit="fit", disable=not progress):
        embedding = approaches[name].embed(trial, folds != fold, seed, classes)
        records += [{"method": name, **record} for record in _scores(trial, embedding, folds == fold)]
    folds_alike = pd.DataFrame(records).groupby(["method", "target", "classifier", "metric"], sort=False)
    summary = folds_alike.agg(score=("score", "mean"), score_sd=("score", "std"), chance=("chance", "first"))
    return summary.reset_index()


def _scores(trial: Trial, embedding: np.ndarray, test: np.ndarray) -> Iterator[dict[str, Any]]:
    for column in (*trial.labels, *trial.confounders):
        wanted, train = outcomes(as_codes(column.values, N_BINS)), column.known & ~test
        metric: Metric = "auroc" if column is trial.labels[0] else "accuracy"
        for name, predict in CLASSIFIERS.items():
            value = np.nan
            if train.any():
                value = score(metric, predict(embedding, wanted, train), wanted, column.known & test)
            yield {
                "target": column.name,
                "classifier": name,
                "metric": metric,
                "score": value,
                "chance": 0.5 if metric == "auroc" else wanted[column.known].mean(axis=0).max(),
            }
