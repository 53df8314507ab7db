"""`adae.tl.cross_validate`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from tqdm.auto import tqdm

from adae._common import DEFAULT_SEED, Keys, Seed
from adae._data.groups import as_codes
from adae._data.inputs import MaskVar
from adae._metrics.prediction import Metric, Predictor, draw_folds, logistic, neighbours, outcomes, score
from adae.tl._trial import Trial, require_classes, require_folds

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
    categorical: Keys | None = None,
    continuous: Keys | None = None,
    normalize: bool | None = None,
    layer: str | None = None,
    obsm: str | None = None,
    mask_var: MaskVar = "auto",
    rng: Seed = DEFAULT_SEED,
    device: str | torch.device | None = None,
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
    methods, options
        As in :func:`generalization`.
    categorical, continuous, normalize, layer, obsm, mask_var, rng, device, progress
        As in :func:`fit`.

    Returns
    -------
    A row per `method`, `target` column and `classifier` (`"knn"` or `"logistic"`), with the `metric`, the
    mean `score` and its standard deviation `score_sd` over the folds, and the score by `chance`: for
    accuracy, the share of the largest level. Nothing is written.
    """
    if not isinstance(label, str):
        raise ValueError(f"Name one obs column as label, not {label!r}.")
    generator, options = np.random.default_rng(rng), options or {}
    trial = Trial.draw(
        adata,
        confounder,
        label,
        categorical=categorical,
        continuous=continuous,
        normalize=normalize,
        layer=layer,
        obsm=obsm,
        mask_var=mask_var,
        rng=generator,
        device=device,
    )
    require_classes(trial.labels, "cross_validate")
    approaches, (classes,) = trial.approaches(methods, options), trial.labels
    require_folds(classes, N_FOLDS)
    folds, seed = draw_folds(classes.values, N_FOLDS, generator), int(generator.integers(2**31))
    runs, records = list(product(approaches, range(N_FOLDS))), []
    for name, fold in tqdm(runs, desc="cross_validate", unit="fit", disable=not progress):
        embedding = trial.embed(approaches[name], folds != fold, seed, options, classes)
        records += [{"method": name, **record} for record in _scores(trial, embedding, folds == fold)]
    groups = pd.DataFrame(records).groupby(["method", "target", "classifier", "metric"], sort=False)
    summary = groups.agg(score=("score", "mean"), score_sd=("score", "std"), chance=("chance", "first"))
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
