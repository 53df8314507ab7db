"""Time and peak memory of every public function and command: python benchmarks/functions.py [CASE ...].

A CASE is a name or a pattern, such as tl.tune, "pl.*" or "adae *". `ratio` is a call's time over that of
PCA + Harmony on the same input in the same run. The inputs are:

small    300 simulated bulk samples.
large    30,000 sparse cells, drawn from the shipped pancreas.
levels   As many cells in 5,000 batches. Harmony gets only the six donors.
labels   As many cells with 500 labels, which the fit protects.
medium   A tenth as many sparse cells. It runs only if --inputs names it.
dense    The large input as a dense array. It runs only if --inputs names it.

Imports, compilation and the fit that a call reads are not timed, except in the cases marked "new process".
The functions that refit get a short list of candidates, since their time grows in proportion to it.
"""

import native_blas  # noqa: F401

# isort: split
import argparse
import io
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from workloads import atlas, fit, harmony, logged, measure

import adae
from adae import cli, datasets, pl, pp, tl

Call = Callable[[], object]


class Input:
    """A data set, and whatever a case needs before it starts. Each is made on first use."""

    def __init__(self, adata: ad.AnnData, folder: Path, **options: str) -> None:
        self.adata, self.folder, self.options = adata, folder, options
        self.is_bulk = "truth" in adata.layers

    def fresh(self, prefix: str = "") -> ad.AnnData:
        """The same values with no results. A prefix makes the batches unseen."""
        batch = self.adata.obs["batch"].cat.rename_categories(lambda name: f"{prefix}{name}")
        return ad.AnnData(self.adata.X, obs=self.adata.obs.assign(batch=batch), var=self.adata.var[[]])

    @cached_property
    def fitted(self) -> ad.AnnData:
        fit(adata := self.fresh(), **self.options)
        return adata

    @cached_property
    def attributed(self) -> ad.AnnData:
        return tl.attribute(self.fitted, copy=True)

    @cached_property
    def model(self) -> adae.Model:
        return adae.Model.from_anndata(self.fitted)

    @cached_property
    def model_file(self) -> Path:
        self.model.save(path := self.folder / "model.h5")
        return path

    @cached_property
    def fitted_file(self) -> Path:
        self.fitted.write_h5ad(path := self.folder / "fitted.h5ad")
        return path

    @cached_property
    def raw_file(self) -> Path:
        self.fresh().write_h5ad(path := self.folder / "raw.h5ad")
        return path

    @cached_property
    def table_files(self) -> list[Path | str]:
        """At most 3,000 samples, as a table with its sheet."""
        adata, table, sheet = self.adata[:3000], self.folder / "table.csv", self.folder / "sheet.csv"
        adata.to_df().rename(index="s{}".format).T.to_csv(table)
        adata.obs.rename(index="s{}".format).to_csv(sheet, index_label="sample")
        return [table, "--samples", sheet]

    @cached_property
    def scores(self) -> pd.DataFrame:
        return tl.audit(self.fitted, "batch", label="label")

    @cached_property
    def domains(self) -> pd.DataFrame:
        held_out = self.adata.obs["batch"].cat.categories[:1].tolist()
        return tl.generalization(self.adata, "batch", "label", held_out=held_out, n_seeds=1, progress=False)

    @cached_property
    def tuning(self) -> pd.DataFrame:
        return tl.tune(self.adata, "batch", strength=[0.5, 1], progress=False)

    def kept(self, name: str) -> Call:
        """The call that makes one of the above, so that the plot of a table does not compute it again."""
        return partial(getattr, self, name)

    def command(self, *arguments: object, output: str = "output.h5ad") -> Call:
        def run() -> None:
            with redirect_stderr(messages := io.StringIO()):
                status = cli.main([*map(str, arguments), "--output", str(self.folder / output)])
            if status:
                raise RuntimeError(messages.getvalue())

        return run

    def new_process(self, *arguments: str) -> Call:
        line = [sys.executable, "-c", "import sys, adae.cli; sys.exit(adae.cli.main())", *arguments]
        return partial(subprocess.run, line, cwd=self.folder, check=True, capture_output=True)


def drawn(plot: Callable[..., plt.Figure], source: object) -> Call:
    def draw() -> None:
        figure = plot(source, show=False)
        figure.canvas.draw()
        plt.close(figure)

    return draw


def estimated(estimator: adae.ADAE | adae.METCC, adata: ad.AnnData, y: pd.Series | None = None) -> Call:
    return partial(estimator.fit_transform, adata.X, y, confounder=adata.obs["batch"])


def difference(adata: ad.AnnData) -> Call:
    is_common = (adata.obs["label"] == adata.obs["label"].mode()[0]).to_numpy()
    return partial(tl.attribute_difference, adata, is_common, ~is_common)


def enrichment(adata: ad.AnnData) -> Call:
    sets = pd.DataFrame({"source": [f"set{j // 20}" for j in range(400)], "target": adata.var_names[:400]})
    return partial(tl.enrich, adata, sets)


BATCH, LABEL = ("--confounder", "batch"), ("--label", "label")
#: Each case prepares, and returns the call to time. What follows a comma in its name is a variant.
CASES: dict[str, Callable[[Input], Call]] = {
    "tl.fit": lambda given: given.kept("fitted"),
    "tl.fit, labels": lambda given: partial(fit, given.fresh(), label="label"),
    "tl.fit, METCC": lambda given: partial(fit, given.fresh(), method="metcc", label="label"),
    "tl.fit, paper preset": lambda given: partial(fit, given.fresh(), preset="paper"),
    "ADAE": lambda given: estimated(adae.ADAE(), given.adata),
    "METCC": lambda given: estimated(adae.METCC(), given.adata, given.adata.obs["label"]),
    "tl.transform": lambda given: partial(tl.transform, given.fresh(), given.fitted),
    "tl.transform, unseen batches": lambda given: partial(tl.transform, given.fresh("new "), given.fitted),
    "tl.transfer_labels": lambda given: partial(tl.transfer_labels, given.fresh(), given.fitted, "label"),
    "Model, from_anndata": lambda given: partial(adae.Model.from_anndata, given.fitted, labels="label"),
    "Model, save": lambda given: partial(given.model.save, given.folder / "saved.h5"),
    "Model, load": lambda given: partial(adae.Model.load, given.model_file),
    "tl.audit": lambda given: partial(tl.audit, given.fitted, "batch", label="label"),
    "tl.correct": lambda given: partial(tl.correct, given.fitted.copy()),
    "tl.attribute": lambda given: partial(tl.attribute, given.fitted.copy()),
    "tl.attribute_difference": lambda given: difference(given.fitted),
    "tl.enrich": lambda given: enrichment(given.attributed),
    "tl.generalization": lambda given: given.kept("domains"),
    "tl.cross_validate": lambda given: partial(
        tl.cross_validate, given.adata, "label", "batch", progress=False
    ),
    "tl.tune": lambda given: given.kept("tuning"),
    "pp.cluster_genes": lambda given: partial(pp.cluster_genes, given.fresh()),
    "pp.center": lambda given: partial(pp.center, given.fresh(), "batch"),
    "pp.standardize": lambda given: partial(pp.standardize, given.fresh(), "batch"),
    "pp.hcp": lambda given: partial(pp.hcp, given.fresh(), "batch"),
    "pp.combat": lambda given: partial(pp.combat, given.fresh(), "batch"),
    "peer: scanpy's ComBat": lambda given: partial(sc.pp.combat, given.fresh(), "batch", inplace=False),
    "pl.compare": lambda given: drawn(pl.compare, given.fitted),
    "pl.training": lambda given: drawn(pl.training, given.fitted),
    "pl.audit": lambda given: drawn(pl.audit, given.scores),
    "pl.generalization": lambda given: drawn(pl.generalization, given.domains),
    "pl.tradeoff": lambda given: drawn(pl.tradeoff, given.tuning),
    "pl.attribution": lambda given: drawn(pl.attribution, given.attributed),
    "report": lambda given: partial(adae.report, given.fitted, given.folder / "report.html", label="label"),
    "datasets.simulate": lambda given: partial(
        datasets.simulate, "bulk" if given.is_bulk else "single_cell", n_obs=given.adata.n_obs
    ),
    "datasets.pancreas": lambda given: datasets.pancreas,
    "datasets.bladder": lambda given: datasets.bladder,
    "adae fit": lambda given: given.command("fit", given.raw_file, *BATCH),
    "adae fit, table": lambda given: given.command("fit", *given.table_files, *BATCH, output="output.csv"),
    "adae correct": lambda given: given.command("correct", given.fitted_file),
    "adae transform": lambda given: given.command(
        "transform", given.raw_file, "--reference", given.model_file
    ),
    "adae audit": lambda given: given.command("audit", given.fitted_file, *BATCH, *LABEL, output="audit.csv"),
    "adae report": lambda given: given.command("report", given.fitted_file, *LABEL, output="report.html"),
    "adae --help, new process": lambda given: given.new_process("--help"),
    "adae demo, new process": lambda given: given.new_process("demo"),
}
#: These take no input, so they run once.
FIXED = ["datasets.pancreas", "datasets.bladder", "adae --help, new process", "adae demo, new process"]
ANY_SIZE = [name for name in CASES if name not in FIXED]
#: The published schedule trains by epochs, and would take most of the run on a large input.
LARGE = [name for name in ANY_SIZE if name != "tl.fit, paper preset"]
#: The cases that each input runs.
INPUTS = {
    "small": list(CASES),
    "large": LARGE,
    "levels": ["tl.fit", "tl.audit", "tl.correct", "report"],
    "labels": ["tl.fit", "tl.correct"],
    "medium": ANY_SIZE,
    "dense": LARGE,
}
#: What loads or compiles code on its first call, and the cases that would otherwise pay for it.
WARM_UPS = {
    "tl.fit": list(CASES),
    "pl.compare": ["pl.compare", "report", "adae report"],
    "tl.attribute": ["tl.attribute", "tl.attribute_difference", "report", "adae report"],
    "tl.enrich": ["tl.enrich"],
}


def make_input(name: str, n_cells: int, folder: Path) -> Input:
    if name == "small":
        return Input(datasets.simulate("bulk"), folder)
    adata = logged(atlas(n_cells // 10 if name == "medium" else n_cells))
    if name == "dense":
        adata.X = adata.X.toarray()
    if name == "levels":
        adata.obs["batch"] = divided(adata.obs["batch"], n_cells // 6)
    if name == "labels":
        adata.obs["label"] = divided(adata.obs["label"], n_cells // 60)
        return Input(adata, folder, protect="label")
    return Input(adata, folder)


def divided(column: pd.Series, n_levels: int) -> pd.Categorical:
    """Levels of equal size, nearly all of which lie within one of the column's."""
    ranks = np.argsort(np.argsort(column.cat.codes.to_numpy(), kind="stable"))
    return pd.Categorical((ranks * n_levels // len(column)).astype(str))


def require_every_case() -> None:
    modules = {"pp": pp, "tl": tl, "pl": pl, "datasets": datasets}
    public = {f"{prefix}.{name}" for prefix, module in modules.items() for name in module.__all__}
    public |= {*adae.__all__} - {*modules} | {f"adae {name}" for name in cli.app if name[0] != "-"}
    if missing := public - {name.partition(",")[0] for name in CASES}:
        raise SystemExit(f"There is no case for {', '.join(sorted(missing))}. Add one to CASES.")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="cases:\n  " + "\n  ".join(CASES),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", default=["*"], metavar="CASE", help="by default all")
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=["small", "large", "levels", "labels"])
    parser.add_argument("--cells", type=int, default=30_000, help="the levels and labels grow in proportion")
    arguments = parser.parse_args()
    for pattern in arguments.cases:
        if not any(fnmatchcase(case, pattern) for name in arguments.inputs for case in INPUTS[name]):
            parser.error(f"no case of these inputs matches {pattern!r}; --help lists the cases")
    arguments.cases = {case for case in CASES if any(fnmatchcase(case, p) for p in arguments.cases)}
    return arguments


def main() -> None:
    arguments = parse()
    require_every_case()
    plt.switch_backend("agg")
    with tempfile.TemporaryDirectory() as folder:
        given = make_input("large", 1500, Path(folder))
        harmony(given.fresh())
        for case, users in WARM_UPS.items():
            if arguments.cases.intersection(users):
                CASES[case](given)()
        print(f"{'input':8}{'case':32}{'seconds':>8}{'ratio':>9}{'peak MB':>9}", flush=True)
        for name in arguments.inputs:
            if not (cases := [case for case in INPUTS[name] if case in arguments.cases]):
                continue
            given = make_input(name, arguments.cells, Path(folder))
            # Harmony's time grows with the batches, so it is timed on the six donors.
            peer = make_input("large", arguments.cells, Path(folder)) if name == "levels" else given
            yardstick = measure(partial(harmony, peer.fresh()))
            for case in ["peer: PCA + Harmony", *cases]:
                cost = measure(CASES[case](given)) if case in CASES else yardstick
                seconds, ratio = cost["seconds"], cost["seconds"] / yardstick["seconds"]
                print(f"{name:8}{case:32}{seconds:8.2f}{ratio:9.2f}{cost['peak MB']:9.0f}", flush=True)


if __name__ == "__main__":
    main()
