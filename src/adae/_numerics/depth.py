"""What sequencing depth alone does to logged counts, and a map that takes it out."""

import numpy as np
from scipy import sparse

from adae._data import evidence
from adae._data.rows import Block, gene_means, per_value, with_values

SAMPLE_ROWS = 2000
#: The removal sets in over this share of the direction's variance. Where depth explains less, it is biology.
EXPLAINED = (0.1, 0.3)


def depth_effect(values: Block) -> np.ndarray:
    """How far each gene's mean moves over one standard deviation of log depth; zero but for logged counts.

    It follows from losing molecules at random. A regression on depth would also take out a trajectory along
    which the cells shrink.
    """
    values = values[:: values.shape[0] // SAMPLE_ROWS + 1]
    rows = evidence.summarise(values)
    if (base := evidence.log_base(rows)) is None:
        return np.zeros(values.shape[1], np.float32)
    block, unit = sparse.csr_array(values[rows.index.to_numpy()]), float(np.log(base))
    logs = (np.nan_to_num(block.data) * unit).clip(0, evidence.MAX_LOG_VALUE)
    # A stray value near zero, as a decontamination leaves, is no count.
    one_count = np.expm1(rows["smallest"].to_numpy() * unit)
    one_count = one_count.clip(np.median(one_count) / 100)
    step, amounts = per_value(block, one_count), np.expm1(logs)
    # Any molecule may be lost, and the normalisation then raises the others.
    change = amounts / step * (np.log1p((amounts - step).clip(0)) - logs) + amounts / (1 + amounts)
    change = change.clip(-evidence.MAX_LOG_VALUE, 1)  # the largest values leave only rounding errors
    return gene_means(with_values(block, change)) * np.log(one_count).std() / unit


def depth_whitening(points: np.ndarray, effect: np.ndarray, share: float) -> np.ndarray:
    """A map that removes up to this `share` of the direction of the `effect`."""
    direction = effect / (np.linalg.norm(effect) + 1e-12)
    removed = np.interp(effect @ effect / ((points @ direction).var() + 1e-12), EXPLAINED, [0, share])
    return (np.eye(len(effect)) - removed * np.outer(direction, direction)).astype(np.float32)
