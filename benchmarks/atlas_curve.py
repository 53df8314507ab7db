"""Resolution, time and memory on simulated atlases: python benchmarks/atlas_curve.py [SHAPE ...] [--harmony].

Each shape changes one thing in the atlas of resolution.py, which has 100,000 cells, 120 types, 20 batches and
about 800 counts a cell. Peak memory is what a call takes beyond its input.
"""

import native_blas  # noqa: F401

# isort: split
import argparse
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
from common import markdown
from resolution import atlas, resolution
from workloads import fit, harmony, measure

SHAPES = {
    "10k": {"n_cells": 10_000},
    "30k": {"n_cells": 30_000},
    "100k": {},
    "300k": {"n_cells": 300_000},
    "million": {"n_cells": 1_000_000},
    "300_types": {"n_lineages": 30},
    "200_batches": {"n_batches": 200},
    "deep": {"depth": 4000},
    "shallow": {"depth": 300},
}
METHODS = {"adae": (fit, "X_adae"), "PCA + Harmony": (harmony, "X_harmony")}


def run(shape: str, method: str) -> dict[str, float]:
    call, key = METHODS[method]
    call(atlas(2000))  # Imports and compilation are not timed.
    adata = atlas(**SHAPES[shape])
    cost = measure(lambda: call(adata))
    adata.X = None
    scores = {"types": adata.obs["label"].nunique()} | resolution(adata.obsm[key], adata.obs)
    return scores | {"seconds": cost["seconds"], "peak MB": round(cost["peak MB"])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="shape", help=f"{', '.join(SHAPES)}; by default all")
    parser.add_argument("--harmony", action="store_true", help="also run PCA + Harmony")
    arguments, rows = parser.parse_args(), {}
    if unknown := [shape for shape in arguments.shapes if shape not in SHAPES]:
        parser.error(f"there is no shape {unknown[0]!r}; choose from {', '.join(SHAPES)}")
    # A fresh process for each run, since memory that an earlier one freed would hide the peak.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for shape in arguments.shapes or SHAPES:
            for method in METHODS if arguments.harmony else ["adae"]:
                rows[name := f"{shape}, {method}"] = pool.submit(run, shape, method).result()
                print(name, {key: round(float(value), 3) for key, value in rows[name].items()}, flush=True)
    print(f"\n{markdown(pd.DataFrame(rows).T, 'Atlas')}")
