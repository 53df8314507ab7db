"""`adae.tl.tune`."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from tqdm.auto import tqdm

from adae._common import DEFAULT_SEED, Keys, Seed, option, require_one
from adae._data.columns import Column, require_classes
from adae._data.design import Design, joint_levels
from adae._data.inputs import MaskVar
from adae._data.rows import filled
from adae._evaluation.approaches import Approach
from adae._evaluation.prediction import neighbours, outcomes, score
from adae._evaluation.trial import Trial
from adae._metrics.probes import MIN_ROWS, leakage
from adae._metrics.sampling import probe_rows
from adae._numerics.deviations import Deviations
from adae._numerics.effects import Regression
from adae._numerics.linear import principal_axes
from adae._options import Options, Preset, Settings
from adae._recipes.choice import choose_settings
from adae._runtime import Device

N_FOLDS = 5
N_COMPONENTS = 50
MAX_CANDIDATES = 200
OTHER_DROPOUTS, OTHER_STRENGTHS = (0.0, 0.2), (0.0, 0.5, 3.0)


def tune(
    adata: AnnData,
    confounder: Keys | None = None,
    *,
    method: Literal["adae", "metcc"] = "adae",
    label: str | None = None,
    protect: Keys | None = None,
    preset: Preset | None = None,
    n_latent: int | Sequence[int] | None = None,
    n_clusters: int | Sequence[int] | None = None,
    dropout: float | Sequence[float] | None = None,
    strength: float | Sequence[float] | None = None,
    n_steps: int | None = None,
    options: Mapping[str, Any] | None = None,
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
    """Compare settings of :func:`fit` by 5-fold cross-validation.

    Every candidate is fitted on four folds and judged on the fifth. At most 5,000 rows take part.

    Parameters
    ----------
    adata, confounder, protect, preset, n_steps
        As in :func:`fit`.
    method
        `"adae"` or `"metcc"`.
    label
        An `obs` column of classes that are the signal to keep. METCC learns from it; for AD-AE it only
        scores. Without one, the signal is the expression that the confounders do not explain.
    n_latent, n_clusters, dropout, strength
        Values to try in every combination, at most 200; a setting left out keeps its default. With all four
        left out, the candidates are the default and up to eight changes of one setting.
    options
        Other settings of :func:`fit`, from which every candidate starts, such as `{"loss": "contrastive"}`.
    groups
        As in :func:`generalization`.
    unlabelled, categorical, continuous, normalize, layer, obsm, mask_var, rng, device, progress
        As in :func:`fit`.

    Returns
    -------
    A row per candidate: its `n_latent`, `n_clusters`, `dropout` and `strength`; the means over the folds
    of `leakage` and `signal`, both from 0 to 1, and of `score`, which is `signal * (1 - leakage)`; their
    standard deviations `leakage_sd`, `signal_sd` and `score_sd`; and `best`, true for the highest score.
    Without a confounder `leakage` is NaN and the score is the signal. Nothing is written.
    """
    if method not in ("adae", "metcc"):
        raise ValueError(f"method must be 'adae' or 'metcc', not {method!r}.")
    if method == "metcc" and protect:
        raise ValueError(f"{option('protect')} is for {option('method', 'adae')}: METCC subtracts nothing.")
    require_one("label", label)
    trial = Trial(**locals(), n_folds=N_FOLDS)
    shared: dict[str, Any] = {"n_steps": n_steps, **(options or {})}
    Approach(method, preset, options=shared).require_suited(trial, method)
    require_classes(trial.labels, "tune")
    classes = next(iter(trial.labels), None)
    levels = joint_levels(trial.confounders, trial.values.shape[0])
    folds = trial.folds(levels if classes is None else classes.values, trial.rng)
    for column in trial.confounders:
        _require_probe_rows(column, classes, folds == 0, trial.rng)
    seed = int(trial.rng.integers(2**31))

    values = trial.log_values(np.ones(len(folds), bool), seed)
    asked = Options(method=method, preset=preset, **shared)
    default = choose_settings(asked, trial.n_rows, values, levels)
    if asked.has_regime:
        # Every fold takes the recipe of the whole data, whatever its own size would choose.
        shared["regime"] = default.recipe
    given = {"n_latent": n_latent, "n_clusters": n_clusters, "dropout": dropout, "strength": strength}
    corrects = bool(trial.confounders) and not (method == "metcc" and preset)
    candidates = _candidates(given, default, values.shape[1], corrects=corrects)

    judge = _Judge(trial.confounders, classes, values, seed)
    runs, records = list(product(range(len(candidates)), range(N_FOLDS))), []
    for number, fold in tqdm(runs, desc="tune", unit="fit", disable=not progress):
        test = folds == fold
        approach = Approach(method, preset, options=shared | candidates[number])
        embedding = approach.embed(trial, ~test, seed, classes)
        records.append((number, judge.leakage(embedding, test), judge.signal(embedding, test)))
    scores = pd.DataFrame(records, columns=["number", "leakage", "signal"]).set_index("number")
    scores["score"] = scores["signal"] * (1 - scores["leakage"].fillna(0))
    by_candidate = scores.groupby("number")
    table = pd.DataFrame(candidates).join(by_candidate.mean()).join(by_candidate.std().add_suffix("_sd"))
    return table.assign(best=table.index == table["score"].idxmax())


def _require_probe_rows(
    confounder: Column, label: Column | None, test: np.ndarray, rng: np.random.Generator
) -> None:
    """With no leakage to weigh against the signal, correcting nothing could win."""
    n_rows = len(probe_rows(confounder.values[test], None if label is None else label.values[test], rng))
    if n_rows < MIN_ROWS:
        raise ValueError(
            f"A fold has {n_rows} rows in which to measure the leakage of {confounder.name!r}; it takes "
            f"{MIN_ROWS}. Its levels are too small, or the label fixes them. Keep the defaults of "
            "adae.tl.fit, choose a coarser column, or leave label= out."
        )


def _candidates(
    given: Mapping[str, Any], default: Settings, n_genes: int, *, corrects: bool
) -> list[dict[str, Any]]:
    start = {name: getattr(default, name) for name in given}
    # As many clusters as genes is no clustering.
    start["n_clusters"] = min(default.n_clusters or n_genes, n_genes)
    grid = {
        name: list(np.array(tried, object, ndmin=1)) for name, tried in given.items() if tried is not None
    }
    if grid:
        if not 1 <= (count := np.prod([len(tried) for tried in grid.values()])) <= MAX_CANDIDATES:
            raise ValueError(
                f"The values of {list(grid)} make {count} candidates; it takes from 1 to {MAX_CANDIDATES}."
            )
        changes = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    else:
        others: dict[str, Sequence[float]] = {
            "n_latent": (max(default.n_latent // 2, 1), default.n_latent * 2),
            "n_clusters": (max(start["n_clusters"] // 2, 1),),
            "dropout": OTHER_DROPOUTS,
            # Above 1, strength acts on the adversary, which METCC lacks.
            "strength": [s for s in OTHER_STRENGTHS if corrects and (s < 1 or default.loss is None)],
        }
        changes = [{}, *({name: value} for name, values in others.items() for value in values)]
    candidates = [start | change for change in changes]
    for candidate in candidates:
        Options(**candidate)
    return list({tuple(candidate.values()): candidate for candidate in candidates}.values())


class _Judge:
    """Scores the held-out rows of an embedding. Every candidate meets the same probes."""

    def __init__(
        self, confounders: list[Column], label: Column | None, values: np.ndarray, seed: int
    ) -> None:
        self._confounders, self._label, self._seed = confounders, label, seed
        if label is not None:
            self._wanted = outcomes(label.values)
            return
        codes = [column.values for column in confounders]
        self._regression = Regression(Design.of(confounders).matrix(codes, len(values)))
        rest = Deviations.standardised(self._regression.residuals(filled(values)))
        axes = principal_axes(rest, N_COMPONENTS, np.random.default_rng(seed))
        self._wanted = rest @ axes.first(N_COMPONENTS).directions

    def leakage(self, embedding: np.ndarray, test: np.ndarray) -> float:
        """That of the worst confounder, beyond what the label tells of it."""
        strata = None if self._label is None else self._label.values[test]
        points = embedding[test]
        found = [leakage(points, c.values[test], strata=strata, rng=self._seed) for c in self._confounders]
        return float(pd.Series([result.value for result in found], dtype=float).max())

    def signal(self, embedding: np.ndarray, test: np.ndarray) -> float:
        """How well a row's neighbours among the fitted rows predict its label, or else its expression."""
        if self._label is not None:
            predicted = neighbours(embedding, self._wanted, self._label.known & ~test)
            value = 2 * score("auroc", predicted, self._wanted, self._label.known & test) - 1
        else:
            # With the confounders taken out of both sides, leaving them in the embedding earns nothing.
            predicted = neighbours(self._regression.residuals(embedding), self._wanted, ~test)
            value = 1 - score("mse", predicted, self._wanted, test) / np.square(self._wanted[test]).mean()
        return max(float(value), 0.0)
