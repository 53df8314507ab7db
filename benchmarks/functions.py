"""Time and peak memory of every public function, beside its peer: python benchmarks/functions.py."""

import native_blas  # noqa: F401

# isort: split
import tempfile
from collections.abc import Callable
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import pandas as pd
import scanpy as sc
from workloads import atlas, fit, harmony, logged, measure

import adae
from adae import pl, pp, tl

Calls = dict[str, Callable[[], object]]


def calls_at_any_size(adata: ad.AnnData, folder: Path) -> Calls:
    def query(prefix: str = "") -> ad.AnnData:
        obs = adata.obs.assign(batch=adata.obs["batch"].cat.rename_categories(lambda name: f"{prefix}{name}"))
        return ad.AnnData(adata.X, obs=obs, var=adata.var[[]])

    gene_sets = pd.DataFrame(
        {"source": [f"set{j // 20}" for j in range(400)], "target": adata.var_names[:400]}
    )
    return {
        "fit": lambda: fit(adata),
        "peer: PCA + Harmony": lambda: harmony(query()),
        "fit, METCC": lambda: fit(query(), method="metcc", label="label"),
        "ADAE": lambda: adae.ADAE().fit_transform(adata.X, confounder=adata.obs["batch"]),
        "transform": lambda: tl.transform(query(), adata),
        "transform, unseen batches": lambda: tl.transform(query("new "), adata),
        "transfer_labels": lambda: tl.transfer_labels(query(), adata, "label"),
        "Model.save and load": lambda: (
            adae.Model.from_anndata(adata).save(folder / "m.h5"),
            adae.Model.load(folder / "m.h5"),
        ),
        "audit": lambda: tl.audit(adata, "batch", label="label"),
        "correct": lambda: tl.correct(adata),
        "attribute": lambda: tl.attribute(adata),
        "enrich": lambda: tl.enrich(adata, gene_sets),
        "cluster_genes": lambda: pp.cluster_genes(query()),
        "center": lambda: pp.center(query(), "batch"),
        "standardize": lambda: pp.standardize(query(), "batch"),
        "hcp": lambda: pp.hcp(query(), "batch"),
        "combat": lambda: pp.combat(query(), "batch"),
        "peer: scanpy's ComBat": lambda: sc.pp.combat(query(), "batch", inplace=False),
    }


def calls_that_refit_or_draw(adata: ad.AnnData, folder: Path) -> Calls:
    """These repeat the calls above or work on a bounded sample, so one size shows their cost."""
    tables = {}
    return {
        "fit and attribute": lambda: (fit(adata), tl.attribute(adata)),
        "fit, paper preset": lambda: fit(adata.copy(), preset="paper"),
        "generalization": lambda: tables.update(
            domains=tl.generalization(adata, "batch", "label", n_seeds=1)
        ),
        "cross_validate": lambda: tl.cross_validate(adata, label="label", confounder="batch"),
        "tune": lambda: tables.update(tuning=tl.tune(adata, "batch")),
        "pl.compare": lambda: pl.compare(adata, show=False),
        "the other plots": lambda: (
            pl.training(adata, show=False),
            pl.audit(tl.audit(adata, "batch"), show=False),
            pl.generalization(tables["domains"], show=False),
            pl.tradeoff(tables["tuning"], show=False),
            pl.attribution(adata, show=False),
        ),
        "report": lambda: adae.report(adata, folder / "report.html"),
    }


def densified(adata: ad.AnnData) -> ad.AnnData:
    adata.X = adata.X.toarray()
    return adata


CASES = {
    "300 bulk": (lambda: adae.datasets.simulate("bulk"), calls_at_any_size),
    "3,000 sparse": (lambda: logged(atlas(3000)), calls_at_any_size),
    "30,000 sparse": (lambda: logged(atlas(30_000)), calls_at_any_size),
    "30,000 dense": (lambda: densified(logged(atlas(30_000))), calls_at_any_size),
    "300 bulk, slow calls": (lambda: adae.datasets.simulate("bulk"), calls_that_refit_or_draw),
}

if __name__ == "__main__":
    plt.switch_backend("agg")
    with tempfile.TemporaryDirectory() as scratch:
        for warm_up in calls_at_any_size(logged(atlas(300)), Path(scratch)).values():
            warm_up()
        for case, (make, calls) in CASES.items():
            for name, call in calls(make(), Path(scratch)).items():
                print(
                    case,
                    name,
                    "{seconds:.2f} s, {peak MB:.0f} MB".format(**measure(call)),
                    sep="\t",
                    flush=True,
                )
