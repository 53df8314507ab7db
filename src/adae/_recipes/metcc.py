"""METCC: rows of one label are drawn together, and rows of different labels a margin apart."""

from dataclasses import dataclass

import numpy as np

from adae._numerics.deviations import Deviations
from adae._recipes.features import Features
from adae._recipes.sample import CONTINUOUS_BINS, Fitted, Sample
from adae._runtime import advance
from adae._stages.encoder import Encoder
from adae._train import draws
from adae._train.loop import Optimizer, Phase, StepResult, train
from adae._train.metric import label_loss
from adae._train.task import MINIBATCH, Task


@dataclass(frozen=True)
class Parameters:
    """The paper gives no sizes or schedule. Its rows are standardised, so its genes are not weighted."""

    variance_floor: float | None = 0.1
    n_components: int = 100
    n_hidden: int = 128
    input_noise: float = 1.2
    margin: float = 1.0
    learning_rate: float = 3e-3


PARAMETERS = {"metcc": Parameters(), "metcc_paper": Parameters(None, input_noise=0, learning_rate=1e-3)}


def fit(sample: Sample) -> Fitted:
    settings, rng, parameters = sample.settings, sample.rng, PARAMETERS[sample.settings.recipe]
    assert sample.label is not None
    scaled = Deviations.standardised(sample.values, parameters.variance_floor)
    projection = Features(scaled, settings.n_clusters, parameters.n_components, rng).components()
    points = projection(sample.values, sample.slots).numpy()
    advance(1)

    task = Task(points, settings, parameters.n_hidden, "relu", rng, sample.device)
    encoder = task.network(points.shape[1], settings.n_latent, last_gain=0.1)
    levels = sample.levels(CONTINUOUS_BINS)
    noise = task.noise(parameters.input_noise * np.eye(points.shape[1]))
    drawn = draws.triplets(
        sample.label.values, levels, settings.n_steps, MINIBATCH, settings.share_removed, rng
    )
    batches = task.on_device(drawn.reshape(settings.n_steps, -1))

    def loss(step: int) -> StepResult:
        values = task.inputs[batches[step]]
        error = label_loss(
            encoder(values + noise.like(values), dropout=task.dropout), settings.loss, parameters.margin
        )
        return error, {"metric": error}

    optimizer = Optimizer(encoder.parameters(), parameters.learning_rate)
    history = train([Phase("metric", settings.n_steps, loss, optimizer, anneal=True)])
    return Fitted([projection, Encoder(encoder.stored())], history, settings)
