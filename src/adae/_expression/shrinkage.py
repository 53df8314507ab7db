"""Empirical Bayes shrinkage of the genes' effects."""

import numpy as np
from scipy.special import softmax

#: The variances that a gene's true effects may have, relative to the noise in their estimates.
SIGNAL_GRID = np.append(0, np.geomspace(0.1, 1e5, 21))
N_MIXTURE_ROUNDS = 50


def shrinkage(scores: np.ndarray, information: np.ndarray) -> np.ndarray:
    """The share of each estimate to believe, given estimates by genes in units of their standard errors.

    Each gene's true effects have one variance, whose distribution is learnt from all genes. So a gene that
    the confounders leave alone keeps its values, and a large effect is removed in full.
    """
    signal = SIGNAL_GRID[:, None] * information / information.mean()
    log_likelihood = -0.5 * (np.log1p(signal).sum(axis=1)[:, None] + (1 / (1 + signal)) @ np.square(scores))
    likelihood = softmax(log_likelihood, axis=0).astype(np.float32)
    prior = np.ones((len(SIGNAL_GRID), 1), np.float32)
    some = likelihood[:, :: likelihood.shape[1] // 5000 + 1]
    for _ in range(N_MIXTURE_ROUNDS):
        prior = (prior * some / (prior * some).sum(axis=0)).sum(axis=1, keepdims=True) + 1e-3
    posterior = prior * likelihood
    return (signal / (1 + signal)).T.astype(np.float32) @ (posterior / posterior.sum(axis=0))
