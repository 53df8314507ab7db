"""The linear baselines. Each takes a dense matrix, with NaN for missing, and returns float32 without NaN."""

from adae._baselines.batches import MIN_BATCH_ROWS, Batches
from adae._baselines.combat import InseparableError, combat
from adae._baselines.hcp import HCP, fit_hcp
from adae._baselines.scaling import center, standardize

__all__ = [
    "HCP",
    "MIN_BATCH_ROWS",
    "Batches",
    "InseparableError",
    "center",
    "combat",
    "fit_hcp",
    "standardize",
]
