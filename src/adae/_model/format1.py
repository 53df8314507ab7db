"""The migration from stored format 1, with the constants that release 0.1 kept in its code."""

from collections.abc import Mapping
from typing import Any

import numpy as np

SOFTNESS, SPHERE_SOFTNESS, SPREAD_FLOOR, MAX_DEVIATIONS = 0.08, 1.0, 0.05, 10.0
# Format 1 does not say how many rows were fitted, so any z-score of a large data set is accepted.
ASSUMED_ROWS = 100_000


def migrate(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The same model under the keys of format 2."""
    stages = [{"kind": "projection", **stored["features"]}]
    adjustment = {key: np.asarray(value) for key, value in stored.get("adjustment", {}).items()}
    if "spread" in adjustment:
        variance, farthest = adjustment["variance"], abs(adjustment["landmarks"]).max(axis=0)
        limit = MAX_DEVIATIONS * np.sqrt(variance + variance.mean()) + farthest
        stages[0] |= adjustment | {"kind": "location_scale", "limit": limit, "spread_floor": SPREAD_FLOOR}
    elif adjustment:
        stages.append({"kind": "level_shift", "centroids": adjustment["landmarks"], **adjustment})
    stages.append({"kind": "encoder", "network": stored["encoder"]})
    if str(stored["settings"]["recipe"]) in ("cells", "cohort"):
        stages.append({"kind": "sphere", "softness": SPHERE_SOFTNESS})
    closing = stored.get("closing", {})
    for place in range(len(closing)):
        stages.append({"kind": "soft_clusters", "softness": SOFTNESS, **closing[str(place)]})
    if "damping" in stored:
        stages.append({"kind": "linear_map", "matrix": stored["damping"]})

    n_genes = len(stored["genes"]["names"])
    scale = {**stored["genes"]["scale"], "n_rows": ASSUMED_ROWS}
    added = {"counted": np.arange(n_genes), "detection": np.zeros(n_genes), "scale": scale}
    migrated = dict(stored) | {
        "stages": {str(place): stage for place, stage in enumerate(stages)},
        "genes": {**stored["genes"], **added},
    }
    if "fingerprints" in stored:
        migrated["fingerprints"] = np.asarray(stored["fingerprints"], np.uint64).view(np.int32)
    # An empty list of names was written as an empty group.
    return {key: value for key, value in migrated.items() if not isinstance(value, Mapping) or value}
