"""The scores of scib-metrics' default benchmark, and its aggregates."""

import numpy as np

from adae._data.groups import renumber
from adae._metrics import conservation, mixing
from adae._metrics.neighbours import Neighbours

BIO = ("isolated_labels", "kmeans_nmi", "kmeans_ari", "silhouette_label", "clisi")
BATCH = ("bras", "ilisi", "kbet", "graph_connectivity", "pcr_comparison")
BIO_WEIGHT = 0.6
# scIB's 90, 50 and 15 count the row itself.
N_NEIGHBOURS, N_KBET_NEIGHBOURS, N_GRAPH_NEIGHBOURS = 89, 49, 14


def scib_scores(
    points: np.ndarray,
    neighbours: Neighbours,
    batches: np.ndarray,
    labels: np.ndarray | None,
    before: np.ndarray | None,
    label_seen: bool,
    rng: np.random.Generator,
) -> dict[str, float]:
    """Every score by name; NaN where it needs a label, an unseen label or a reference that is not given."""
    scores = dict.fromkeys(BIO + BATCH, np.nan)
    scores["ilisi"] = mixing.ilisi(neighbours, batches)
    if before is not None:
        scores["pcr_comparison"] = mixing.pcr_comparison(before, points, batches)
    if labels is not None:
        labels = renumber(labels)
        scores["bras"] = mixing.bras(points, batches, labels)
        scores["kbet"] = mixing.kbet(neighbours.first(N_KBET_NEIGHBOURS), batches, labels)
    if labels is not None and labels.any() and not label_seen:
        centred = points - points.mean(axis=0)
        widths = conservation.silhouettes(centred, labels)
        scores["isolated_labels"] = conservation.isolated_labels(widths, batches, labels)
        scores["kmeans_nmi"], scores["kmeans_ari"] = conservation.kmeans_agreement(centred, labels, rng)
        scores["silhouette_label"] = float(widths.mean())
        scores["clisi"] = conservation.clisi(neighbours, labels)
        scores["graph_connectivity"] = mixing.graph_connectivity(neighbours.first(N_GRAPH_NEIGHBOURS), labels)
    # A mean of fewer scores would pass for scIB's without being comparable, so one NaN makes it NaN.
    bio, batch = (float(np.mean([scores[name] for name in names])) for names in (BIO, BATCH))
    total = BIO_WEIGHT * bio + (1 - BIO_WEIGHT) * batch
    return scores | {"bio_conservation": bio, "batch_correction": batch, "total": total}
