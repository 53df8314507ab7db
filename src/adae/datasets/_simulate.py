"""Confounded expression whose biology is known."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from adae._common import DEFAULT_SEED, Seed, require_count
from adae._data.rows import BLOCK_VALUES, Block, stack

BIOLOGY_SHARE = 0.5
BATCH_SHARE = 0.5
AGE_SHARE = 0.25
#: The chance that a gene of one biological programme also follows any given other.
PROGRAMME_OVERLAP = 0.15
#: The standard deviation over genes, in log units, of a confounder's shift at an effect of 1.
UNIT_SHIFT = 0.7
MAX_BEND = 0.8
AGE_RANGE = (20.0, 80.0)
DEPTH_SPREAD = 0.4
# Keeps counts below 2**24, up to which float32 holds every whole number.
MAX_LOG_RATE = 16.0


@dataclass(frozen=True)
class _Kind:
    n_obs: int
    n_vars: int
    n_batches: int
    n_labels: int
    #: Latent factors that have nothing to do with the label.
    n_factors: int
    #: How far a label raises its own programme, in standard deviations within the label.
    separation: float
    #: Log expression per standard deviation of a programme.
    loading: float
    noise: float
    baseline: float
    baseline_spread: float


# fmt: off
_KINDS = {
    "single_cell": _Kind(
        n_obs=3000, n_vars=1000, n_batches=4, n_labels=5, n_factors=5,
        separation=7.0, loading=0.22, noise=0.3, baseline=-1.7, baseline_spread=1.2,
    ),
    "bulk": _Kind(
        n_obs=300, n_vars=1000, n_batches=3, n_labels=2, n_factors=15,
        separation=1.75, loading=0.35, noise=0.5, baseline=7.0, baseline_spread=1.5,
    ),
}
# fmt: on


def simulate(
    kind: Literal["single_cell", "bulk"] = "single_cell",
    *,
    n_obs: int | None = None,
    n_vars: int | None = None,
    n_batches: int | None = None,
    n_labels: int | None = None,
    effect: float = 1.0,
    nonlinear: bool = False,
    imbalance: float = 0.0,
    age_effect: float = 0.0,
    rng: Seed = DEFAULT_SEED,
) -> AnnData:
    """Simulate confounded expression, beside the same rows without their confounders.

    With one seed, `effect`, `nonlinear` and `age_effect` change `X` and `var["confounded"]` only.

    Parameters
    ----------
    kind
        "single_cell" gives sparse raw counts of distinct populations, at varying depth. "bulk" gives
        dense log values, in which the label is one source of variation among many.
    n_obs, n_vars, n_batches, n_labels
        By default 3,000, 1,000, 4 and 5 for single cells; 300, 1,000, 3 and 2 for bulk.
    effect
        The size of the batch effect, which acts on half of the genes; 0 for none.
    nonlinear
        Let the batch effect also differ between labels and bend with each gene's expression.
    imbalance
        The share of rows that take their batch's favoured label. At 0 all batches have the same
        composition. At 1 the batch fixes the label, so at most `n_batches` labels remain.
    age_effect
        The size of the effect of age, which acts on a quarter of the genes; 0 for none.
    rng
        A seed or a generator.

    Returns
    -------
    AnnData
        `X`
            The confounded expression, float32.
        `obs["batch"]`, `obs["label"]`, `obs["age"]`
            Two categorical columns, and years that are independent of both.
        `layers["truth"]`
            The expression without batch and age effects, on the scale of `X` and with its noise.
        `obsm["truth"]`
            The latent biology: a programme for each label, then the other factors.
        `var["biology"]`, `var["confounded"]`
            Whether a gene follows the latent biology, and whether batch or age moves it.
    """
    if kind not in _KINDS:
        raise ValueError(f"kind={kind!r} is unknown. Choose one of {list(_KINDS)}.")
    settings = _KINDS[kind]
    n_obs = _count("n_obs", n_obs, settings.n_obs)
    n_vars = _count("n_vars", n_vars, settings.n_vars)
    n_batches = _count("n_batches", n_batches, settings.n_batches)
    n_labels = _count("n_labels", n_labels, settings.n_labels)
    if n_obs < max(n_batches, n_labels):
        raise ValueError(f"n_obs={n_obs} is too few for {n_batches} batches and {n_labels} labels.")
    if not 0 <= imbalance <= 1:
        raise ValueError(f"imbalance={imbalance} must be between 0 and 1.")
    for name, size in {"effect": effect, "age_effect": age_effect}.items():
        if not 0 <= size < np.inf:
            raise ValueError(f"{name}={size} must be a finite number, 0 or more.")

    # The confounders draw from a stream of their own, so that they never change the truth.
    truth_rng, confounder_rng = np.random.default_rng(rng).spawn(2)
    batch, label = _draw_design(n_obs, n_batches, n_labels, imbalance, truth_rng)
    age = truth_rng.uniform(*AGE_RANGE, n_obs)
    latent = truth_rng.standard_normal((n_obs, n_labels + settings.n_factors), np.float32)
    latent[np.arange(n_obs), label] += settings.separation
    loadings = settings.loading * _draw_loadings(latent.shape[1], n_vars, truth_rng)
    baseline = truth_rng.normal(settings.baseline, settings.baseline_spread, n_vars).astype(np.float32)
    confounding = _Confounding(n_batches, n_labels, n_vars, effect, nonlinear, age_effect, confounder_rng)

    observed, truth = [], []
    height = max(1, BLOCK_VALUES // n_vars)
    for start in range(0, n_obs, height):
        rows = slice(start, start + height)
        deviation = latent[rows] @ loadings
        deviation += settings.noise * truth_rng.standard_normal(deviation.shape, np.float32)
        clean = baseline + deviation
        confounded = clean + confounding.shift(batch[rows], label[rows], age[rows], deviation)
        if kind == "single_cell":
            clean, confounded = _draw_counts(clean, confounded, truth_rng, confounder_rng)
        truth.append(clean)
        observed.append(confounded)

    obs = pd.DataFrame({"batch": _named("batch", batch), "label": _named("label", label), "age": age})
    var = pd.DataFrame({"biology": loadings.any(axis=0), "confounded": confounding.genes})
    obs.index = [f"obs_{i}" for i in range(n_obs)]
    var.index = [f"gene_{j}" for j in range(n_vars)]
    return AnnData(_joined(observed), obs, var, layers={"truth": _joined(truth)}, obsm={"truth": latent})


class _Confounding:
    """What batch and age add to log expression. The batch effects average to zero over the batches."""

    def __init__(
        self,
        n_batches: int,
        n_labels: int,
        n_vars: int,
        effect: float,
        nonlinear: bool,
        age_effect: float,
        rng: np.random.Generator,
    ) -> None:
        batch_size = effect * _draw_genes(n_vars, BATCH_SHARE, rng)
        slope = age_effect * _draw_genes(n_vars, AGE_SHARE, rng) * rng.normal(0, UNIT_SHIFT, n_vars)
        offset = rng.normal(0, UNIT_SHIFT, (n_batches, 1, n_vars))
        bend = np.zeros((n_batches, n_vars))
        if nonlinear:
            # Half of the variance is common to the labels, so `effect` keeps its meaning.
            offset = (offset + rng.normal(0, UNIT_SHIFT, (n_batches, n_labels, n_vars))) / np.sqrt(2)
            bend = rng.uniform(-MAX_BEND, MAX_BEND, bend.shape)
        offset = ((offset - offset.mean(axis=0)) * batch_size).astype(np.float32)
        self._offset = np.broadcast_to(offset, (n_batches, n_labels, n_vars))
        self._bend = ((bend - bend.mean(axis=0)) * batch_size).astype(np.float32)
        self._slope = slope.astype(np.float32)
        self.genes = offset.any(axis=(0, 1)) | (slope != 0)

    def shift(
        self, batch: np.ndarray, label: np.ndarray, age: np.ndarray, deviation: np.ndarray
    ) -> np.ndarray:
        standard_age = (age - np.mean(AGE_RANGE)) / np.ptp(AGE_RANGE) * np.sqrt(12)
        by_age = np.outer(standard_age.astype(np.float32), self._slope)
        return self._offset[batch, label] + self._bend[batch] * np.tanh(deviation) + by_age


def _count(name: str, value: int | None, default: int) -> int:
    if value is None:
        return default
    require_count(name, value, 1)
    return int(value)


def _draw_design(
    n_obs: int, n_batches: int, n_labels: int, imbalance: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Batches of equal size, each dealt the labels in turn; then some rows take the favoured label."""
    place = rng.permutation(n_obs)
    batch = place * n_batches // n_obs
    return batch, np.where(rng.random(n_obs) < imbalance, batch, place) % n_labels


def _draw_genes(n_vars: int, share: float, rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(n_vars) < share * n_vars


def _draw_loadings(n_programmes: int, n_vars: int, rng: np.random.Generator) -> np.ndarray:
    """Programmes by genes. A planted gene follows at least one programme, and never only faintly."""
    shape = (n_programmes, n_vars)
    planted = _draw_genes(n_vars, BIOLOGY_SHARE, rng)
    follows = rng.random(shape) < PROGRAMME_OVERLAP
    follows[np.cumsum(planted) % n_programmes, np.arange(n_vars)] = True
    weights = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
    return (weights * follows * planted).astype(np.float32)


def _draw_counts(
    clean: np.ndarray,
    confounded: np.ndarray,
    truth_rng: np.random.Generator,
    confounder_rng: np.random.Generator,
) -> tuple[Block, Block]:
    """Poisson counts at both log rates that share every molecule they can."""
    log_depth = DEPTH_SPREAD * truth_rng.standard_normal((len(clean), 1), np.float32)
    rate, moved_rate = (np.exp(np.minimum(part + log_depth, MAX_LOG_RATE)) for part in (clean, confounded))
    counts = truth_rng.poisson(rate)
    moved = counts.copy()
    # Thinning a Poisson count, or adding another to it, leaves it Poisson.
    lower, higher = (moved_rate < rate) & (counts > 0), moved_rate > rate
    moved[lower] = confounder_rng.binomial(counts[lower], moved_rate[lower] / rate[lower])
    moved[higher] += confounder_rng.poisson(moved_rate[higher] - rate[higher])
    return sparse.csr_array(counts, dtype=np.float32), sparse.csr_array(moved, dtype=np.float32)


def _joined(blocks: list[Block]) -> Block:
    matrix = stack(blocks)
    blocks.clear()  # Frees them before the next matrix is joined.
    # Much of the scanpy ecosystem still takes sparse matrices only, not sparse arrays.
    return sparse.csr_matrix(matrix) if sparse.issparse(matrix) else matrix


def _named(prefix: str, codes: np.ndarray) -> pd.Categorical:
    return pd.Categorical(codes).rename_categories(lambda code: f"{prefix}_{code}")
