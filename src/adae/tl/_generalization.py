"""`adae.tl.generalization`."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from tqdm.auto import tqdm

from adae._common import DEFAULT_SEED, Keys, Seed, as_list, logger, require_count, require_key
from adae._data.columns import Column, level_name
from adae._data.inputs import MaskVar
from adae._evaluation.approaches import Approach, choose_approaches
from adae._evaluation.prediction import Metric, elastic_net, outcomes, score
from adae._evaluation.trial import Trial
from adae._options import Composition
from adae._runtime import Device

#: One of these folds is the internal test set.
N_FOLDS = 5
MIN_TRAINING_ROWS = 8
MAX_DOMAINS = 50
#: Scores of the calls themselves. A shift of all predictions spoils these, and leaves an area as it is.
CALLS: tuple[Metric, ...] = ("balanced_accuracy", "brier")


def generalization(
    adata: AnnData,
    domain: str,
    label: Keys,
    *,
    methods: Keys = ("pca", "autoencoder", "adae"),
    n_seeds: int = 3,
    metric: Literal["auroc", "pr_auc"] = "auroc",
    held_out: Keys | None = None,
    fit_on_all: bool = False,
    options: Mapping[str, Any] | None = None,
    protect: Keys | None = None,
    groups: str | None = None,
    unlabelled: object = None,
    composition: Composition = "unknown",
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
    """Measure how well a label learned in some domains is predicted in a domain that was left out.

    Each domain is held out in turn. The method is fitted on the others, with `domain` as its confounder.
    An elastic net learns the label from the embedding of 80% of their labelled rows, and is scored on the
    other 20% (internal) and on the held-out domain (external). METCC is fitted on neither set of scored
    rows. At most 5,000 rows take part.

    Parameters
    ----------
    adata
        Counts or log-scale values.
    domain
        The `obs` column of studies, sites or the like. A continuous one is split into `"centre"`, within a
        standard deviation of the mean, and `"edges"`. Rows without a value are never scored.
    label
        The `obs` column to predict. Several share each unsupervised embedding.
    methods
        `"pca"`, `"autoencoder"`, `"adae"` and `"metcc"`, each also with `"_paper"` appended; `"center"`,
        `"standardize"` and `"combat"`, followed by the published autoencoder; `"hcp"`, followed by PCA.
    n_seeds
        Repeats, each with its own embedding and its own internal test rows.
    metric
        The score of a categorical label. A continuous one is scored by mean squared error.
    held_out
        The domains to hold out: by default all, if they are at most 50.
    fit_on_all
        Fit unsupervised embeddings on every domain, so that only the predictor is transferred. This is also
        done where holding a domain out would leave a single one.
    options
        Settings of :func:`fit` for every method, such as `{"n_latent": 20}`.
    protect
        As in :func:`fit`, for AD-AE. It then sees no scored row, so it may protect `label`.
    composition
        As in :func:`transform`, for the held-out domain.
    groups
        An `obs` column of subjects with several rows each, which are then never split between folds.
    unlabelled, categorical, continuous, normalize, layer, obsm, mask_var, rng, device, progress
        As in :func:`fit`.

    Returns
    -------
    A row per `method`, held-out `domain` and `label`, with the `metric`, the means over seeds `internal`,
    `external` and `gap`, their standard deviations `internal_sd`, `external_sd` and `gap_sd`, and whether
    the embedding was `fitted_on_all` domains; and for classes, the `balanced_accuracy` and `brier` score
    in the held-out domain. A positive gap is a loss in the held-out domain, for every
    metric. A score that cannot be computed, as in a domain with one class, is NaN. Nothing is written.
    """
    require_count("n_seeds", n_seeds, 1)
    if metric not in ("auroc", "pr_auc"):
        raise ValueError(f"metric must be 'auroc' or 'pr_auc', not {metric!r}.")
    if not isinstance(domain, str) or not as_list(label):
        raise ValueError(
            f"Name one obs column as domain and at least one as label, not {domain!r}, {label!r}."
        )
    if held_out is not None:
        held_out = [level_name(name) for name in np.array(held_out, object, ndmin=1)]
    trial = Trial(**locals(), confounder=domain, n_folds=N_FOLDS)
    approaches = choose_approaches(trial, methods, options)
    domains = _domains(trial.confounders[0], held_out)
    runs = list(product(approaches, trial.rng.integers(2**31, size=n_seeds).tolist()))
    scores = pd.DataFrame(
        {"method": name, **record}
        for name, seed in tqdm(runs, desc="generalization", unit="run", disable=not progress)
        for record in _transfer(trial, approaches[name], domains, metric, fit_on_all, seed)
    )
    if unscored := scores["domain"][scores["external"].isna()].unique().tolist():
        logger.warning(
            "%s have no score: they, or the other domains, have too few classes or rows.", unscored
        )
    scores["gap"] = (scores["internal"] - scores["external"]) * np.where(scores["metric"] == "mse", -1, 1)
    runs_alike = scores.groupby(["method", "domain", "label", "metric"], sort=False)
    measures = runs_alike[["internal", "external", "gap"]]
    means, spreads = measures.mean(), measures.std().add_suffix("_sd")
    on_all, calls = runs_alike["fitted_on_all"].all(), runs_alike[list(CALLS)].mean()
    return pd.concat([means, spreads, on_all, calls], axis=1).reset_index()


def _domains(column: Column, held_out: list[str] | None) -> dict[str, np.ndarray]:
    """The rows of each domain that is to be held out."""
    codes, levels = column.values, column.levels
    if levels is None:
        is_far = abs(column.values - np.nanmean(column.values)) > np.nanstd(column.values)
        codes, levels = np.where(column.known, is_far, -1), ("centre", "edges")
    names = list(levels) if held_out is None else held_out
    if not names or (held_out is None and len(names) > MAX_DOMAINS):
        raise ValueError(
            f"{len(names)} domains of {column.name!r} would be held out; it takes from 1 to {MAX_DOMAINS}. "
            "Name some with held_out=, or choose a coarser column."
        )
    for name in names:
        require_key(name, levels, f"the domains of {column.name!r}")
    return {name: codes == levels.index(name) for name in names}


def _transfer(
    trial: Trial,
    approach: Approach,
    domains: dict[str, np.ndarray],
    metric: Metric,
    fit_on_all: bool,
    seed: int,
) -> Iterator[dict[str, Any]]:
    """The scores of one method and one seed, for each domain and label."""
    (confounder,) = trial.confounders
    is_supervised = approach.is_supervised(trial)
    fitted_before = np.empty(0, bool)
    for (domain, outside), label in product(domains.items(), trial.labels):
        inside = confounder.known & ~outside
        on_all = not is_supervised and (fit_on_all or not confounder.take(inside).varies)
        labelled = inside & label.known
        internal = np.zeros_like(labelled)
        if labelled.sum() >= MIN_TRAINING_ROWS:
            folds = trial.folds(label.values, np.random.default_rng(seed), labelled)
            internal[labelled] = folds == N_FOLDS - 1
        train, external = labelled & ~internal, outside & label.known
        own_metric: Metric = metric if label.is_categorical else "mse"
        scores = dict.fromkeys(["internal", "external", *CALLS], np.nan)
        if train.sum() >= MIN_TRAINING_ROWS and label.take(train).varies:
            fitted = inside & ~internal if is_supervised else inside | on_all
            if is_supervised or not np.array_equal(fitted, fitted_before):
                embedding, fitted_before = approach.embed(trial, fitted, seed, label), fitted
            wanted = outcomes(label.values)
            predicted = elastic_net(embedding, wanted, train)
            scores["internal"] = score(own_metric, predicted, wanted, internal)
            scores["external"] = score(own_metric, predicted, wanted, external)
            if label.is_categorical:
                scores |= {name: score(name, predicted, wanted, external, train) for name in CALLS}
        yield {"domain": domain, "label": label.name, "metric": own_metric, "fitted_on_all": on_all, **scores}
