"""Stored format 2. Its keys are written out here, so that no change to a class can change the format."""

import zlib
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from adae._data.design import Design, Variable
from adae._data.genes import Genes
from adae._data.scale import Scale
from adae._mapping.annotation import Annotation
from adae._mapping.novelty import Reference
from adae._model import format1
from adae._options import Settings
from adae._stages.base import Stage
from adae._stages.encoder import Encoder
from adae._stages.label_guide import LabelGuide
from adae._stages.level_shift import LevelShift
from adae._stages.linear_map import Erasure, LinearMap
from adae._stages.location_scale import LocationScale
from adae._stages.projection import Projection
from adae._stages.residual_axes import ResidualAxes
from adae._stages.soft_clusters import SoftClusters
from adae._stages.sphere import Sphere
from adae._train.networks import Network

FORMAT, VERSION = "adae-model", 2

# The kinds of array. R reads no unsigned integers, so a hash is stored as two signed halves.
FLOATS, DOUBLES, INTEGERS, NAMES, HASHES = "float32", "float64", "int32", "names", "hashes"
STAGES = {
    "projection": Projection,
    "location_scale": LocationScale,
    "level_shift": LevelShift,
    "erasure": Erasure,
    "encoder": Encoder,
    "sphere": Sphere,
    "residual_axes": ResidualAxes,
    "soft_clusters": SoftClusters,
    "linear_map": LinearMap,
    "label_guide": LabelGuide,
}
# fmt: off
_PROJECTION = {
    "mean": FLOATS, "weight": FLOATS, "clusters": INTEGERS, "rotation": FLOATS, "imputation_rounds": int,
}
#: For each class, its keys and their kinds. `[kind]` is a sequence, and `{str: kind}` a mapping.
KEYS: dict[Any, dict[str, Any]] = {
    dict: {
        "method": str, "settings": Settings, "genes": Genes, "design": Design, "stages": [Stage],
        "reference": Reference, "annotations": [Annotation], "history": {str: {str: FLOATS}},
        "labels": NAMES, "continuous_labels": NAMES, "unlabelled": str,
        "fingerprints": HASHES, "gene_symbols": str, "layer": str, "obsm": str,
    },
    Settings: {
        "recipe": str, "n_latent": int, "n_steps": int, "n_clusters": int, "dropout": float,
        "strength": float, "variational": bool, "loss": str, "erased": bool,
    },
    Genes: {
        "names": NAMES, "used": INTEGERS, "counted": INTEGERS, "share": FLOATS, "detection": FLOATS,
        "scale": Scale, "standardize_rows": bool,
    },
    Scale: {
        "are_counts": bool, "total": float, "log_base": float, "gain": float, "usual_totals": FLOATS,
        "zeros_are_missing": bool, "is_given": bool, "n_rows": int,
    },
    Design: {"variables": [Variable]},
    Variable: {"name": str, "levels": NAMES, "knots": DOUBLES},
    Projection: _PROJECTION,
    LocationScale: _PROJECTION | {
        "location": FLOATS, "spread": FLOATS, "variance": FLOATS, "limit": FLOATS, "spread_floor": float,
        "axis_variances": FLOATS, "centroids": FLOATS, "classes": NAMES,
    },
    LevelShift: {
        "location": FLOATS, "centroids": FLOATS, "reach": float, "classes": NAMES, "log_gain": FLOATS,
    },
    Erasure: {"directions": FLOATS},
    Encoder: {"network": Network},
    Network: {
        "weights": [FLOATS], "biases": [FLOATS], "activation": str, "skip": FLOATS, "side": FLOATS,
        "is_residual": bool,
    },
    Sphere: {"softness": float},
    ResidualAxes: {
        "stages": [Stage], "n_extra": int, "residuals": FLOATS, "radius": float, "correction": [Stage],
    },
    SoftClusters: {"centres": FLOATS, "means": FLOATS, "shifts": FLOATS, "softness": float},
    LinearMap: {"matrix": FLOATS},
    LabelGuide: {
        "stages": [Stage], "n_extra": int, "slopes": FLOATS, "offsets": FLOATS, "directions": FLOATS,
    },
    Reference: {
        "mean": FLOATS, "weight": FLOATS, "centroids": FLOATS, "embedded": FLOATS,
        "usual_of_rows": FLOATS, "usual_of_groups": FLOATS,
    },
    Annotation: {
        "name": str, "levels": NAMES, "points": FLOATS, "codes": INTEGERS, "rows_per_voter": int,
        "vote_shares": FLOATS, "accuracies": FLOATS,
    },
}
# fmt: on


def write(model: Any) -> dict[str, Any]:
    stored = _write(model, dict)
    return {"format": FORMAT, "format_version": VERSION, "checksum": f"{_checksum(stored):08x}", **stored}


def read(stored: Any, source: str) -> dict[str, Any]:
    """The fields of a model, from any released format."""
    if not isinstance(stored, Mapping) or str(stored.get("format")) != FORMAT:
        raise ValueError(f"{source} is not an adae model. Models come from adae.tl.fit or Model.save.")
    try:
        if (version := _read(stored["format_version"], int)) > VERSION:
            raise ValueError(
                f"{source} is in a newer format (version {version}); this adae reads up to {VERSION}. "
                "Upgrade adae."
            )
        fields = _read(format1.migrate(stored) if version == 1 else stored, dict)
        for key in ("method", "settings", "genes", "stages"):
            fields[key]
        is_whole = version == 1 or _checksum(_write(fields, dict)) == int(_read(stored["checksum"], str), 16)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{source} is damaged or incomplete ({error}). Fit or save the model again."
        ) from error
    if not is_whole:
        raise ValueError(f"{source} is damaged: it does not match its checksum. Copy or save it again.")
    return fields


def _write(value: Any, kind: Any) -> Any:
    """`None`, and whatever is empty, is left out. No key comes from the user, so none can hold a slash."""
    if isinstance(kind, list):
        return {str(place): _write(item, kind[0]) for place, item in enumerate(value)}
    if isinstance(kind, dict):
        return {key: _write(item, kind[str]) for key, item in value.items()}
    if kind is Stage:
        name = next(name for name, stage in STAGES.items() if type(value) is stage)
        return {"kind": name, **_write(value, type(value))}
    if kind in KEYS:
        found = value if isinstance(value, dict) else vars(value)
        parts = {
            key: _write(found[key], part) for key, part in KEYS[kind].items() if found.get(key) is not None
        }
        return {
            key: part for key, part in parts.items() if not isinstance(part, dict | np.ndarray) or len(part)
        }
    if kind == HASHES:
        return value.view(np.int32).copy()
    return np.array(value, object if kind == NAMES else kind) if isinstance(kind, str) else kind(value)


def _read(value: Any, kind: Any) -> Any:
    if isinstance(kind, list):
        return tuple(_read(value[str(place)], kind[0]) for place in range(len(value)))
    if isinstance(kind, dict):
        return {key: _read(item, kind[str]) for key, item in value.items()}
    if kind is Stage:
        kind = STAGES[_read(value["kind"], str)]
    if kind in KEYS:
        return kind(**{key: _read(value[key], part) for key, part in KEYS[kind].items() if key in value})
    # A lazy array is computed here, and R's scalar for an array of one is an array again.
    array = np.atleast_1d(np.asarray(value))
    if kind == NAMES:
        return tuple(map(str, array))
    if kind == HASHES:
        return array.astype(np.int32).view(np.uint64)
    return array.astype(kind) if isinstance(kind, str) else kind(array.item())


def _checksum(stored: Any, total: int = 0) -> int:
    if isinstance(stored, dict):
        return reduce(lambda so_far, key: _checksum(stored[key], so_far), sorted(stored), total)
    if isinstance(stored, np.ndarray) and stored.dtype != object:
        return zlib.crc32(np.ascontiguousarray(stored, stored.dtype.newbyteorder("<")).data, total)
    return zlib.crc32("|".join(map(str, np.atleast_1d(stored).tolist())).encode(), total)
