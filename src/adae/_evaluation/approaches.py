"""The methods that can be compared. Each is fitted to some rows of a trial, and embeds them all."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np

import adae
from adae._baselines.batches import Batches, centered
from adae._baselines.combat import combat_adjusted
from adae._baselines.hcp import fit_hcp
from adae._common import Keys, as_list, require_key, slot_names
from adae._data.columns import Column, require_classes
from adae._evaluation.trial import Trial
from adae._options import Method, Options, Preset
from adae._recipes.choice import DEFAULTS, MAX_COHORT
from adae._recipes.features import uncorrected_components
from adae._runtime import own_state

OPTION_NAMES = [f.name for f in fields(Options) if f.name not in ("method", "preset", "normalize")]
BATCH_CORRECTIONS: dict[str, Callable[[np.ndarray, Batches], np.ndarray]] = {
    "center": centered,
    "standardize": partial(centered, scale=True),
    "combat": combat_adjusted,
}
#: Stops a gene that few fitted rows express from ruling the PCA of the other rows.
SPREAD_FLOOR = 0.1


@dataclass(frozen=True)
class Approach:
    """An optional linear `correction`, then `method` of `fit` with these `options`; or else PCA."""

    method: Method | None = None
    preset: Preset | None = None
    correction: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def require_suited(self, trial: Trial, name: str) -> None:
        """Refuse, before anything is trained, an approach that does not suit the columns or its options."""
        user = f"The method {name!r}"
        for key in self.options:
            require_key(key, OPTION_NAMES, "the options that can be passed to fit")
        if self.method is None:
            Options(n_latent=self.options.get("n_latent"), normalize=trial.normalize)
        else:
            Options(method=self.method, preset=self.preset, normalize=trial.normalize, **self.options)
        if (self.correction or self.method == "adae") and not trial.confounders:
            raise ValueError(f"{user} removes a confounder. Name its obs column.")
        if self.method == "metcc":
            if not trial.labels:
                raise ValueError(f"{user} learns from labels: name their obs column with label=.")
            require_classes(trial.labels, user)
        if self.correction in BATCH_CORRECTIONS:
            require_classes(trial.confounders, user)

    def is_supervised(self, trial: Trial) -> bool:
        """Whether the fit sees labels, so that it must not see the rows that are scored."""
        return self.method == "metcc" or (self.method == "adae" and bool(trial.protected))

    def embed(self, trial: Trial, fitted: np.ndarray, seed: int, label: Column | None) -> np.ndarray:
        """Every row's embedding by a model of the rows marked in `fitted`. Only METCC is given `label`."""
        if self.correction is not None:
            trial = trial.with_values(_corrected(trial, self.correction, fitted, seed))
        if self.method is not None:
            return self._learned(trial, self.method, fitted, seed, label if self.method == "metcc" else None)
        values = trial.log_values(fitted, seed, standardize_rows=bool(self.preset))
        n_axes = self.options.get("n_latent") or DEFAULTS["cohort"].n_latent
        floor = None if self.preset else SPREAD_FLOOR
        with own_state():
            return uncorrected_components(values, fitted, n_axes, floor, np.random.default_rng(seed))

    def _learned(
        self, trial: Trial, method: Method, fitted: np.ndarray, seed: int, label: Column | None
    ) -> np.ndarray:
        confounders, protected, options = trial.confounders, trial.protected, self.options
        if method != "adae":
            # The published METCC knows no confounder, and neither method needs one that does not vary here.
            confounders = [c for c in confounders if not self.preset and c.take(fitted).varies]
            protected = []
        if trial.n_rows > MAX_COHORT and Options(method=method, preset=self.preset).has_regime:
            # The sample is to be treated as the whole would be.
            options = {"regime": "cells", **options}
        columns = [*confounders, *protected, *([label] if label else [])]
        reference = trial.as_anndata(fitted, columns)
        adae.tl.fit(
            reference,
            [column.name for column in confounders],
            method=method,
            label=label.name if label else None,
            protect=[column.name for column in protected],
            preset=self.preset,
            continuous=[column.name for column in columns if not column.is_categorical],
            normalize=trial.normalize,
            mask_var="auto" if trial.mask is None else trial.mask,
            rng=seed,
            device=trial.device,
            progress=False,
            **options,
        )
        key = slot_names(None)[0]
        embedding = np.empty((len(fitted), reference.obsm[key].shape[1]), np.float32)
        embedding[fitted] = reference.obsm[key]
        if not fitted.all():
            query = trial.as_anndata(~fitted, confounders)
            adae.tl.transform(query, reference, composition=trial.composition, rng=seed, device=trial.device)
            embedding[~fitted] = query.obsm[key]
        return embedding


APPROACHES = {
    "pca": Approach(),
    "autoencoder": Approach("autoencoder"),
    "adae": Approach("adae"),
    "metcc": Approach("metcc"),
    "pca_paper": Approach(None, "paper"),
    "autoencoder_paper": Approach("autoencoder", "paper"),
    "adae_paper": Approach("adae", "paper"),
    "metcc_paper": Approach("metcc", "paper"),
    **{name: Approach("autoencoder", "paper", name) for name in BATCH_CORRECTIONS},
    "hcp": Approach(correction="hcp"),
}


def choose_approaches(trial: Trial, methods: Keys, options: Mapping[str, Any] | None) -> dict[str, Approach]:
    if not as_list(methods):
        raise ValueError(f"methods is empty. Name some of {list(APPROACHES)}.")
    chosen = {}
    for name in as_list(methods):
        require_key(name, APPROACHES, "the methods")
        chosen[name] = replace(APPROACHES[name], options=options or {})
        chosen[name].require_suited(trial, name)
    return chosen


def _corrected(trial: Trial, correction: str, fitted: np.ndarray, seed: int) -> np.ndarray:
    """A linear correction must see a batch to correct it. It reads expression, and never a label."""
    values = trial.log_values(fitted, seed)
    if correction in BATCH_CORRECTIONS:
        return BATCH_CORRECTIONS[correction](values, Batches(trial.confounders))
    seen = fitted.copy()
    for column in trial.confounders:
        if column.is_categorical:
            seen |= ~np.isin(column.values, column.values[fitted])
    model = fit_hcp(values[seen], [column.take(seen) for column in trial.confounders], rng=seed)
    return model.apply(values, trial.confounders)
