"""`fit` and `transform` on a GPU beside the same machine's CPU: python benchmarks/gpu.py [--device cuda].

The cells are those of speed.py, and the cohort is simulated. Each time is the median of three calls, after a
first call whose extra cost is printed apart. The last column is the largest difference between the CPU's
embedding and the GPU's, in units of the embedding's spread.
"""

import native_blas  # noqa: F401

# isort: split
import argparse
from functools import partial

import anndata as ad
import numpy as np
from common import markdown_rows
from speed import resampled
from workloads import fit, measure

import adae


def timed(adata: ad.AnnData, device: str, **options: object) -> tuple[float, float, np.ndarray]:
    """The seconds of `fit` and of `transform` with every batch renamed, and the embedding."""
    reference, query = (ad.AnnData(adata.X, obs=adata.obs.copy(), var=adata.var) for _ in range(2))
    query.obs["batch"] = query.obs["batch"].cat.rename_categories("new {}".format)
    fitting = partial(fit, reference, device=device, **options)
    mapping = partial(adae.tl.transform, query, reference, device=device)
    seconds = [np.median([measure(call)["seconds"] for _ in range(3)]) for call in (fitting, mapping)]
    return *seconds, reference.obsm["X_adae"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda", help="%(default)s")
    gpu, pancreas = parser.parse_args().device, adae.datasets.pancreas()
    fit(pancreas, device="cpu")
    first, second = (measure(partial(fit, pancreas, device=gpu))["seconds"] for _ in range(2))
    print(f"The first call on {gpu} takes {first - second:.1f} s more than the second.\n")
    cohort = partial(adae.datasets.simulate, "bulk", n_obs=2000, n_vars=5000)
    cases = {f"{n:,} cells": (partial(resampled, pancreas, n), {}) for n in (10_000, 100_000, 1_000_000)}
    cases["2,000 samples"] = cohort, {}
    cases['The same, `preset="paper"`'] = cohort, {"preset": "paper"}
    heading = ["Input", "`fit`, CPU", "`fit`, GPU", "`transform`, CPU", "`transform`, GPU", "Difference"]
    print(markdown_rows([heading]), flush=True)
    for name, (make, options) in cases.items():
        adata = make()
        *seconds, (ours, theirs) = zip(
            *(timed(adata, device, **options) for device in ("cpu", gpu)), strict=True
        )
        times = " | ".join(f"{time:.2f} s" for time in np.ravel(seconds))
        print(f"| {name} | {times} | {abs(ours - theirs).max() / ours.std():.1g} |", flush=True)
