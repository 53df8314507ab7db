"""Single cells: the axes of centroids, a matched shift, metric learning, soft clusters, the adversary."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag
from torch import Tensor

from adae._data.columns import Column
from adae._data.groups import group_means
from adae._data.sampling import rows_for_each_level
from adae._numerics import matching
from adae._numerics.depth import depth_effect, depth_whitening
from adae._numerics.deviations import Deviations
from adae._numerics.effects import Regression
from adae._numerics.linear import (
    cluster_within,
    kmeans,
    squared_lengths,
    tensor,
    unit_rows,
    within_cluster_whitening,
)
from adae._numerics.placement import place, reach
from adae._recipes.features import Features
from adae._recipes.guidance import Guidance
from adae._recipes.sample import CONTINUOUS_BINS, Fitted, Sample
from adae._runtime import advance
from adae._stages.base import Stage, apply
from adae._stages.level_shift import LevelShift
from adae._stages.linear_map import damping
from adae._stages.residual_axes import ResidualAxes, residual_map
from adae._stages.soft_clusters import SoftClusters
from adae._stages.sphere import Sphere
from adae._train import draws
from adae._train.joint import Contest, Pull, train_jointly
from adae._train.loop import History
from adae._train.metric import neighbour_loss
from adae._train.task import MINIBATCH, Task

MIN_DIMENSIONS, MAX_DIMENSIONS = 24, 128
#: With more cells than this, the axes that are left out hold more and more structure, and less noise.
NOISY_CELLS = 15_000
#: The metric loss smooths, which helps where cells are few and blurs the rare types among many. It has its
#: full weight up to this many cells. Under the least weight it changes nothing, and is not computed.
FEW_CELLS, MIN_METRIC = 4000, 0.05
#: It fades out over this elongation: it would draw a long trajectory too thin for diffusion pseudotime.
ELONGATED = (9.5, 12)
#: Plain components for the classifier of a guided fit. They are kept small, so as not to sway the shifts.
N_EXTRA_FEATURES, EXTRA_SCALE = 64, 0.01
N_RESIDUAL = 16
FIRST_ROUND_CELLS = 30_000
N_CENTROIDS, N_HIDDEN = 64, 64


@dataclass(frozen=True)
class Parameters:
    """Zero switches a part off; `benchmarks/ablation.py` measures what each earns."""

    centroid_rounds: int = 2
    cells_per_centroid: int = 20
    max_centroids: int = 800
    #: Several k-means runs are pooled, as long as they assign no more cells than this in all.
    pooled_cells: int = 80_000
    max_runs: int = 8
    shrinkage: float = 1.0
    #: Clusters are sought under less shrinkage, so that a faint axis can still grow.
    search_shrinkage: float = 0.35
    #: The axes' variances are evened out by this power in an atlas, and not at all in noisy data.
    evening: float = 0.2
    #: The radius of the residual axes, relative to the spread within coarse clusters: a fixed one would hide
    #: the subtypes of a tight lineage. It is at most `max_residual`, where the embedding's is 1.
    residual: float = 1.2
    max_residual: float = 0.45
    matched_shift: bool = True
    whitening: float = 6.0
    depth_whitening: float = 0.9
    local_whitening: float = 1.0
    training_rows: int = 5000
    metric: float = 0.75
    #: Steps without labels, and with them.
    metric_steps: tuple[int, int] = (50, 100)
    input_noise: float = 0.7
    #: The cold term keeps close populations apart, and the warm one keeps each compact.
    temperatures: dict[float, float] = field(default_factory=lambda: {0.12: 0.15, 0.8: 1.5})
    correction_rows: int = 16_000
    soft_passes: int = 2
    soft_clusters: int = 32
    softness: float = 0.08
    tolerance: float = 3.0
    cells_per_subtype: int = 400
    max_subtypes: int = 256
    damping: float = 1.0
    contest: Contest = Contest(learning_rate=1e-2, categorical=0.2, continuous=0.15, blur=0.3, n_rounds=1)


PARAMETERS = Parameters()


def n_dimensions(n_rows: int, n_genes: int, n_clusters: int | None) -> int:
    """More cells tell more axes from the noise. Multiples of eight are the quickest."""
    n_axes = int(np.clip(8 * round(np.sqrt(n_rows) / 20), MIN_DIMENSIONS, MAX_DIMENSIONS))
    return n_axes + _n_residual(n_axes + N_RESIDUAL, n_rows, n_genes, n_clusters)


def _n_residual(n_latent: int, n_rows: int, n_genes: int, n_clusters: int | None) -> int:
    """Residual axes need data that are denoised, and that have dimensions to spare."""
    is_spare = min(n_rows, n_genes, n_clusters or n_genes) >= max(n_latent, MAX_DIMENSIONS)
    return N_RESIDUAL * (is_spare and n_rows <= 2 * NOISY_CELLS and n_latent >= MIN_DIMENSIONS + N_RESIDUAL)


def scaled_genes(sample: Sample) -> Deviations:
    return Deviations.standardised(sample.values).within(sample.regression, sample.settings.share_removed)


def fit(sample: Sample, parameters: Parameters = PARAMETERS) -> Fitted:
    settings, n_cells = sample.settings, len(sample)
    features, rotation, n_own, n_residual = _axes(sample, parameters)
    sample = sample.subsample(rows_for_each_level(sample.levels(CONTINUOUS_BINS), parameters.correction_rows))
    projection = features.projection(rotation)
    by_depth = depth_effect(sample.values) @ projection.matrix[:, :n_own]
    sample = replace(sample, values=projection(sample.values, sample.slots).numpy())
    training = sample.subsample(parameters.training_rows)

    groups = matching.matching_groups(training.values, training.levels(CONTINUOUS_BINS), sample.rng)
    location = _matched_locations(sample, training, groups, parameters)
    points = (training.values - training.matrix @ location)[:, :n_own]
    groups *= bool(settings.strength)
    guidance = Guidance.of(points, training.label, training.levels())
    pairs = matching.find_pairs(points, groups, np.c_[training.strata, guidance.trusted])
    whitening = matching.whitening(points, pairs, parameters.whitening * settings.share_removed)
    whitening @= depth_whitening(points @ whitening, by_depth @ whitening, parameters.depth_whitening)
    directions = unit_rows(points @ whitening)
    populations = _populations(directions, sample.rng, parameters)
    whitening @= within_cluster_whitening(directions, populations, parameters.local_whitening)
    untouched = np.eye(rotation.shape[1] - n_own, dtype=np.float32)
    whitening = block_diag(whitening / (points @ whitening).std(), untouched)
    projection, n_read = features.projection(rotation @ whitening), n_own + n_residual
    if rotation.shape[1] == n_read:
        sample.on_projection(projection)
    sample, training = (replace(part, values=part.values @ whitening) for part in (sample, training))
    shift = [_level_shift(sample, training, location @ whitening)] if sample.confounders else []
    advance(0.4)

    shifted, points = (apply(shift, tensor(part.values), part.slots) for part in (sample, training))
    own = replace(training, values=points[:, :n_own].numpy())
    weight = parameters.metric * min(FEW_CELLS / n_cells, 1)
    stages, history = _metric_learning(own, pairs, groups, guidance, weight, parameters)
    embedding = apply(stages, shifted[:, :n_own], sample.slots)
    correction = _soft_correction(sample, embedding.numpy(), n_cells, parameters)
    embedding = apply(correction, embedding, sample.slots)
    stages, populations = [*stages, *correction], _populations(embedding.numpy(), sample.rng, parameters)
    if n_residual:
        stage = _residual_axes(sample, stages, shifted[:, :n_read], populations, parameters)
        stages = [replace(stage, radius=stage.radius * min(1, NOISY_CELLS / n_cells))]
        embedding = apply(stages, shifted[:, :n_read], sample.slots)
    encoder, contest = _adversarial_autoencoder(sample, embedding.numpy(), populations, parameters)
    stages += [encoder, Sphere()]
    if guidance.usable.max() >= 0:
        embedding = apply(stages, points[:, :n_read], training.slots)
        stages = [guidance.guide(stages, embedding.numpy(), points[:, n_read:].numpy())]
    elif whitening.shape[1] > n_read:
        projection = features.projection(rotation @ whitening[:, :n_read])
        shift = [stage.first(n_read) for stage in shift]
    return Fitted([projection, *shift, *stages], history | contest, settings)


def _axes(sample: Sample, parameters: Parameters) -> tuple[Features, np.ndarray, int, int]:
    """The rotation, how many of its columns are denoised axes, and how many residual ones follow them."""
    settings, noisiness = sample.settings, min(1, NOISY_CELLS / len(sample))
    n_residual = _n_residual(settings.n_latent, len(sample), sample.values.shape[1], settings.n_clusters)
    n_axes = max(settings.n_latent - n_residual, MIN_DIMENSIONS)
    n_extra = 0 if sample.label is None else N_EXTRA_FEATURES
    features = Features(scaled_genes(sample), settings.n_clusters, n_axes, sample.rng)
    # Data of low rank leave only rounding errors.
    n_residual *= len(features.axes.variances) >= n_axes + n_residual
    denoising = parameters.evening * (1 - noisiness), parameters.shrinkage * noisiness
    n_centroids = min(len(sample) // parameters.cells_per_centroid, parameters.max_centroids)
    n_runs = int(np.clip(parameters.pooled_cells // len(sample), 1, parameters.max_runs))
    extra = [features.plain_axes(n_extra) * EXTRA_SCALE] if n_extra else []
    # Too few centroids would span fewer axes than the plain components do.
    for remaining in reversed(range(parameters.centroid_rounds if n_centroids >= n_axes else 0)):
        n_rows = FIRST_ROUND_CELLS if remaining else len(sample)
        features.turn_to_centroids(
            features.denoised(denoising[0], denoising[1] * parameters.search_shrinkage),
            n_rows,
            n_centroids,
            n_runs,
            parameters.cells_per_centroid,
        )
        advance(0.3)
    own = features.denoised(*denoising)
    residual = [features.residual_axes(own, n_residual) * EXTRA_SCALE] if n_residual else []
    return features, np.hstack([own, *residual, *extra]), own.shape[1], n_residual


def _matched_locations(
    sample: Sample, training: Sample, groups: np.ndarray, parameters: Parameters
) -> np.ndarray:
    """Each level's shift, free of its composition."""
    location = sample.regression.effects(sample.values, sample.values.mean(axis=0))
    if groups.any() and parameters.matched_shift:
        points = training.values - training.matrix @ location
        shifts = matching.matched_shifts(points, groups, training.strata, sample.rng)
        location += training.regression.effects(shifts)
    return sample.settings.share_removed * location


def _level_shift(sample: Sample, training: Sample, location: np.ndarray) -> LevelShift:
    points, column = training.values - training.matrix @ location, training.classes
    classes = np.zeros(len(points), int) if column is None else column.values + 1
    names = ["", *((column and column.levels) or ())]
    codes = cluster_within(points, classes, max(len(points) / N_CENTROIDS, 20), sample.rng)
    centroids = group_means(points, codes)
    typical = reach(points, centroids)
    if training.levels(CONTINUOUS_BINS).max() >= matching.MAX_GROUPS:
        # Matching saw these levels only in groups; each now finds its own place.
        placed = place(sample.values, sample.levels(), centroids, typical, is_unseen=False)
        regression = Regression(sample.matrix, sample.covariates, placed.weights)
        location = sample.settings.share_removed * regression.effects(placed.offsets)
    named = tuple(names[round(code)] for code in group_means(classes, codes))
    return LevelShift(location, centroids, typical, named)


def _metric_learning(
    training: Sample,
    pairs: matching.Pairs,
    groups: np.ndarray,
    guidance: Guidance,
    weight: float,
    parameters: Parameters,
) -> tuple[list[Stage], History]:
    """Onto the sphere, through a network that draws neighbours, and cells of one label, together."""
    rng, points = training.rng, training.values
    n_steps = min(parameters.metric_steps[bool(guidance.trusted.max() >= 0)], training.settings.n_steps)
    settings = replace(training.settings, n_latent=points.shape[1], n_steps=n_steps, variational=False)
    task = Task(points, settings, N_HIDDEN, "silu", rng, training.device)
    noise = task.noise(parameters.input_noise * matching.noise_shape(points, pairs))
    own_group = task.on_device(groups)

    def metric(codes: Tensor, rows: Tensor) -> Tensor:
        anchors, positives = codes.chunk(2)
        return neighbour_loss(anchors, positives, own_group[rows[len(anchors) :]], parameters.temperatures)

    pulls = guidance.pulls(replace(training, settings=settings), noise)
    if weight >= MIN_METRIC:
        weight *= float(np.interp(matching.elongation(pairs), ELONGATED, [1, 0]))
    if weight >= MIN_METRIC:
        drawn = draws.neighbour_pairs(pairs, points, n_steps, min(MINIBATCH, len(points)), rng)
        pulls["metric"] = Pull(weight, drawn.reshape(n_steps, -1), noise, metric)
    if not pulls:
        return [Sphere()], {}
    protected = training.covariates and training.covariates.values
    encoder, history = train_jointly(
        task, parameters.contest, phase="metric", after=Sphere(), pulls=pulls, protected=protected
    )
    return [encoder, Sphere()], history


def _populations(points: np.ndarray, rng: np.random.Generator, parameters: Parameters) -> np.ndarray:
    """Each cell's coarse cluster."""
    n_clusters = min(parameters.soft_clusters, len(points) // parameters.cells_per_centroid + 1)
    return kmeans(unit_rows(points), n_clusters, rng)


def _soft_clusters(sample: Sample, parameters: Parameters) -> Callable[..., SoftClusters]:
    return partial(
        SoftClusters.fit,
        design=sample.matrix,
        softness=parameters.softness,
        tolerance=parameters.tolerance,
        share=sample.settings.share_removed,
        protected=sample.covariates,
    )


def _soft_correction(sample: Sample, points: np.ndarray, n_cells: int, parameters: Parameters) -> list[Stage]:
    settings, rng, stages = sample.settings, sample.rng, list[Stage]()
    rows_per_cluster = max(len(points) / parameters.soft_clusters, parameters.cells_per_centroid)
    centres = group_means(points, cluster_within(points, np.zeros(len(points), int), rows_per_cluster, rng))
    n_subtypes = min(n_cells // parameters.cells_per_subtype, parameters.max_subtypes)
    has_subtypes = n_subtypes > len(centres)
    for _ in range(parameters.soft_passes if sample.confounders else 0):
        detail = kmeans(unit_rows(points), n_subtypes, rng, spherical=True) if has_subtypes else None
        stage = _soft_clusters(sample, parameters)(points, centres=centres, detail=detail)
        points, centres = stage(tensor(points), sample.slots).numpy(), stage.means
        stages.append(stage)
    return [*stages, damping(points, sample.regression, parameters.damping * settings.strength)]


def _residual_axes(
    sample: Sample, stages: list[Stage], features: Tensor, populations: np.ndarray, parameters: Parameters
) -> ResidualAxes:
    """Around the `stages`, which read all but the last of the `features`."""
    inner, extra = (*stages, Sphere()), features[:, -N_RESIDUAL:].numpy()
    embedding = apply(inner, features[:, :-N_RESIDUAL], sample.slots).numpy()
    residuals, centres = residual_map(embedding, extra), group_means(embedding, populations)
    spread = float(np.sqrt(squared_lengths(embedding - centres[populations]).mean()))
    # With centres at zero in the residual axes, only the embedding decides on a cell's clusters.
    points, centres = np.c_[embedding, extra] @ residuals, np.pad(centres, [(0, 0), (0, N_RESIDUAL)])
    fit_clusters = _soft_clusters(sample, parameters)
    correction = (fit_clusters(points, centres=centres, means=centres),) if sample.confounders else ()
    radius = min(parameters.residual * spread, parameters.max_residual)
    return ResidualAxes(inner, N_RESIDUAL, residuals, radius, correction)


def _adversarial_autoencoder(
    sample: Sample, points: np.ndarray, populations: np.ndarray, parameters: Parameters
) -> tuple[Stage, History]:
    """It comes last: before the shifts, an adversary spends itself on what they remove anyway."""

    def merged(column: Column) -> Column:
        if len(column.levels or ()) <= matching.MAX_GROUPS:
            return column
        groups = matching.matching_groups(sample.values, column.values, sample.rng)
        return Column(column.name, np.where(column.known, groups, -1), ())

    # What leaks after the first correction is subtle, and needs a sharper view and shorter steps.
    contest, excess = parameters.contest, max(sample.settings.strength, 1)
    contest = contest._replace(blur=contest.blur / excess, learning_rate=contest.learning_rate / excess**0.5)
    return train_jointly(
        Task(points, sample.settings, N_HIDDEN, "silu", sample.rng, sample.device),
        contest,
        [merged(column) for column in sample.confounders],
        sample.knots,
        after=Sphere(),
        protected=sample.covariates and sample.covariates.values,
        # What a cell's cluster tells of its batch is composition, which must stay.
        clusters=populations,
    )
