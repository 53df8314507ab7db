"""Bulk samples: each level's location and spread, principal components, and the adversary."""

from dataclasses import dataclass, replace

import numpy as np

from adae._data.groups import group_means, indicator
from adae._data.rows import dense, gene_means
from adae._numerics.classes import distinct_classes
from adae._numerics.deviations import Deviations
from adae._numerics.effects import Covariates
from adae._numerics.linear import MIN_CLUSTER_ROWS
from adae._numerics.moments import level_moments, typicality
from adae._recipes.features import Features
from adae._recipes.guidance import Guidance
from adae._recipes.sample import Fitted, Sample
from adae._runtime import advance
from adae._stages.location_scale import LocationScale
from adae._train.joint import Contest, train_jointly
from adae._train.task import Task


@dataclass(frozen=True)
class Parameters:
    """Zero switches a part off; `benchmarks/ablation.py` measures what each earns."""

    find_classes: bool = True
    robust: bool = True
    spread: float = 1.0
    spread_floor: float = 0.05
    max_deviations: float = 10.0
    variance_floor: float = 8.0
    between: float = 2.0
    contest: Contest = Contest(learning_rate=3e-3, categorical=0.065, continuous=0.25, blur=0.5, n_rounds=3)


PARAMETERS = Parameters()


def fit(sample: Sample, parameters: Parameters = PARAMETERS) -> Fitted:
    settings, rng = sample.settings, sample.rng
    sample, adjuster, scaled = adjusted(sample, parameters)
    stage = Features(scaled, settings.n_clusters, settings.n_latent, rng).components()
    points = (scaled.values if adjuster is None else sample.values) @ stage.matrix
    if adjuster is not None:
        stage = replace(
            adjuster,
            weight=stage.weight,
            clusters=stage.clusters,
            rotation=stage.rotation,
            axis_variances=points.var(axis=0),
        )
    advance(1)

    task = Task(points, settings, 128, "silu", rng, sample.device)
    pulls = Guidance.of(points, sample.label, sample.levels()).pulls(
        sample, task.noise(0.5 * np.eye(points.shape[1]))
    )
    # Rows far out are severe cases or failures, which the adversary must not pull in.
    weights = (
        typicality(points, np.zeros(len(points), int), 2) ** 2 if _is_robust(sample, parameters) else None
    )
    encoder, history = train_jointly(
        task,
        parameters.contest,
        sample.confounders,
        sample.knots,
        pulls=pulls,
        protected=sample.covariates and sample.covariates.values,
        row_weights=weights,
    )
    return Fitted([stage, encoder], history, settings)


def _is_robust(sample: Sample, parameters: Parameters) -> bool:
    """Without batches to compare, the rows that lie far out are a smaller subtype, and must count in full."""
    return parameters.robust and not sample.design.is_continuous.all()


def adjusted(
    sample: Sample, parameters: Parameters = PARAMETERS
) -> tuple[Sample, LocationScale | None, Deviations]:
    """The sample with its levels at one location and spread, the stage for that, and its scaled genes."""
    if not sample.confounders:
        return sample, None, Deviations.standardised(dense(sample.values), parameters.variance_floor)
    values, share, levels = dense(sample.values), sample.settings.share_removed, sample.levels()
    scaled = Deviations.standardised(values)
    # A continuous confounder could itself be the cause of separate classes.
    if parameters.find_classes and sample.covariates is None and not sample.design.is_continuous.any():
        classes = distinct_classes(scaled, sample.regression, levels, sample.rng)
        if classes is not None:
            sample = replace(sample, covariates=Covariates.whole(indicator(classes).toarray()))
    residuals = sample.regression.unexplained(sample.regression.residuals(scaled.values))
    weights = typicality(residuals * scaled.weight, levels) if _is_robust(sample, parameters) else None
    mean = scaled.mean + np.average(scaled.values, axis=0, weights=weights)
    found = level_moments(values - mean, sample.matrix, sample.covariates, weights=weights)
    total = gene_means(np.square(scaled.values - sample.matrix @ (share * found.location)))
    stage = LocationScale(
        mean=mean,
        weight=scaled.weight,
        clusters=np.arange(len(mean)),
        location=share * found.location,
        spread=share * parameters.spread * found.spread,
        variance=found.variance,
        limit=parameters.max_deviations * np.sqrt(total + total.mean()),
        spread_floor=parameters.spread_floor,
    )
    values = stage.deviations(values, sample.slots).numpy()
    if (column := sample.classes) is not None:
        is_large = indicator(column.values).sum(axis=0) >= MIN_CLUSTER_ROWS
        names = tuple(name for name, large in zip(column.levels or (), is_large, strict=False) if large)
        stage = replace(stage, centroids=group_means(values, column.values)[is_large], classes=names)
    scaled = Deviations.standardised(values, parameters.variance_floor)
    # A gene that differs between the known levels will mislead in an unseen one.
    between = np.square(sample.matrix @ (stage.location * ~sample.design.is_continuous[:, None])).mean(axis=0)
    scaled.weight /= np.sqrt(1 + parameters.between * between * scaled.weight**2)
    return replace(sample, values=values), stage, scaled
