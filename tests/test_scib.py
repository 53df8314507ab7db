"""Every scIB score against an outside implementation.

`EXPECTED` is what the `Benchmarker` of scib-metrics 0.5.10 gives for `tissue()`, with exact neighbours.
To print it again, install that package and run `PYTHONPATH=benchmarks python tests/test_scib.py`.
"""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import adae

KEYS = ["X_pca", "X_adae"]
EXPECTED = {
    "isolated_labels": [0.6754, 0.5965],
    "kmeans_nmi": [0.6676, 0.4105],
    "kmeans_ari": [0.7794, 0.571],
    "silhouette_label": [0.8487, 0.7333],
    "clisi": [0.9542, 0.8943],
    "bras": [0.8527, 0.8789],
    "ilisi": [0.5433, 0.7503],
    "kbet": [0.164, 0.1798],
    "graph_connectivity": [0.8275, 0.7247],
    "pcr_comparison": [0.0, 0.3915],
    "batch_correction": [0.4775, 0.585],
    "bio_conservation": [0.7851, 0.6411],
    "total": [0.662, 0.6187],
}


def tissue():
    """Four clusters so far apart that every k-means run finds them, with labels that are partly wrong.

    One label is large enough for kBET's iterative solver, and one is missing from a batch.
    """
    rng = np.random.default_rng(0)
    cluster = np.repeat(np.arange(4), [820, 150, 130, 100])
    batch, noise = rng.integers(3, size=1200), rng.normal(size=(1200, 8))
    label = np.where(rng.random(1200) < 0.1, rng.integers(4, size=1200), cluster)
    batch[label == 3] %= 2
    shift = np.eye(8)[4 + batch] * (1 + cluster[:, None] / 2)
    moved = np.where(rng.random(1200) < 0.15, rng.integers(4, size=1200), cluster)
    obsm = {
        "X_pca": noise + 40 * np.eye(8)[cluster] + 1.1 * shift,
        "X_adae": noise + 40 * np.eye(8)[moved] + 0.5 * shift,
    }
    obs = pd.DataFrame({"batch": batch, "label": label}, index=np.arange(1200).astype(str)).astype(str)
    return AnnData(obs=obs, obsm=obsm)


@pytest.fixture(scope="module")
def table():
    return adae.tl.audit(tissue(), "batch", label="label", use_rep=KEYS)


@pytest.mark.parametrize("score", EXPECTED)
def test_a_score_agrees_with_scib_metrics(table, score):
    assert list(table[score]) == pytest.approx(EXPECTED[score], abs=0.002)


if __name__ == "__main__":
    from audit_agreement import peer_scores

    print(peer_scores(tissue()).round(4).to_dict("list"))
