"""Least-squares effects of the confounders' levels. Every correction in the model is one of these."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from adae._data.columns import Column
from adae._data.design import Design

# A level of n rows keeps n² / (n² + 4) of its effect: half at 2 rows, 96% at 10.
SMALL_LEVEL_PRIOR = 4.0


def level_effects(
    design: sparse.csr_array,
    values: np.ndarray,
    *,
    weights: np.ndarray | None = None,
    kept: np.ndarray | None = None,
    prior_rows: float = 0.0,
) -> np.ndarray:
    """Design columns by value columns: what each level adds to centred `values`, shrunk towards zero.

    What the columns of `kept` explain is not credited to the levels. `prior_rows` shrinks further, as if
    each level had that many more rows with no effect.
    """
    sizes = design.sum(axis=0)
    # A lone row's effect would be the row itself, which the model must neither erase nor store.
    weighted = sparse.csr_array(design.multiply(sizes > 1.5))
    weighted = (weighted if weights is None else weighted.multiply(weights[:, None])).T.tocsr()
    ridge = sparse.diags_array(SMALL_LEVEL_PRIOR / np.maximum(sizes, 1) + prior_rows)
    solver = splu(((weighted @ design).astype(np.float64) + ridge).tocsc())
    effects = solver.solve(np.asarray(weighted @ values, np.float64))
    if kept is not None:
        kept = kept - np.average(kept, axis=0, weights=weights)
        overlap = solver.solve(np.asarray(weighted @ kept, np.float64))
        distinct = (kept - design @ overlap) * (1 if weights is None else weights[:, None])
        gram = distinct.T @ kept + 1e-4 * np.eye(kept.shape[1])
        effects -= overlap @ np.linalg.solve(gram, distinct.T.astype(np.float32) @ values)
    return effects.astype(np.float32)


def centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean(axis=0, dtype=np.float64).astype(np.float32)


def protected_matrix(protected: Sequence[Column], design: sparse.csr_array) -> np.ndarray | None:
    """The protected columns as `kept` values. An unlabelled row takes the mix of labels in its batch."""
    parts = []
    for column in protected:
        values, known = Design.of([column]).matrix([column.values]).toarray(), column.known
        if known.any() and not known.all():
            mean = values[known].mean(axis=0)
            values[~known] = mean + design[~known] @ level_effects(design[known], values[known] - mean)
        parts.append(values)
    return np.hstack(parts) if parts else None
