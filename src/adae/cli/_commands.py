"""The subcommands. Readers and the library are imported on use, so that `--help` stays quick."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

import adae
from adae._common import as_list, logger, require_key, slot_names
from adae._io.outputs import TEXT_FORMATS, has_format, staged, write_table
from adae._options import Composition
from adae.cli import _flags as flag
from adae.cli._flags import Fitting, Scoring, Text, given

app = App(name="adae", help=adae.__doc__, version=adae.__version__, help_format="plaintext")
app.default_parameter = Parameter(negative_iterable=())
FORMATS = (".h5ad", *TEXT_FORMATS)
FITTING, SCORING = Fitting(), Scoring()


@app.command(sort_key=0)
def demo(*, output: flag.OtherOutput = Path("adae_demo.png")) -> None:
    """Correct four donors' pancreas cells, audit them, and draw UMAPs before and after as PNG, PDF or SVG."""
    with staged(output, formats=(".png", ".pdf", ".svg")) as scratch:
        adata = adae.datasets.pancreas()
        adata = adata[adata.obs["species"] == "human"].copy()
        # With the defaults these donors mix too, but the audit's probes still find them.
        adae.tl.fit(adata, confounder="batch", strength=6, n_latent=16)
        found = adae.tl.audit(adata, "batch", label="label").iloc[0]
        print(f"The audit's verdict is {found['verdict']!r}. {found['reason']}")
        logger.info("Drawing the UMAPs, which takes longer than the fit.")
        figure = adae.pl.compare(adata, color=["batch", "label"], show=False)
        assert figure is not None
        figure.savefig(scratch, dpi=120, bbox_inches="tight")


@app.command(sort_key=1)
def fit(
    data: flag.Data,
    /,
    *,
    output: flag.Output,
    samples: flag.Samples = None,
    flags: Fitting = FITTING,
    save_model: flag.SaveModel = None,
    save_labels: Annotated[flag.Names, Parameter(help="A column for the model file to carry.")] = None,
) -> None:
    """Learn an embedding that is free of the confounders. The defaults are those of adae.tl.fit."""
    if save_labels and not save_model:
        raise ValueError("--save-labels puts labels in a model file. Add --save-model FILE.")
    _require_model_path(save_model)
    with (
        staged(output, data, samples, formats=FORMATS) as scratch,
        staged(save_model, data, samples, output) as model_file,
        _open(data, samples, flags.confounder, flags.protect, named=flags.categorical) as (adata, store, _),
    ):
        for column in save_labels or ():
            require_key(column, adata.obs.columns, "obs")
        adae.tl.fit(adata, **flags.keywords())
        if model_file:
            adae.Model.from_anndata(adata, **given(key=flags.key_added, labels=save_labels)).save(model_file)
        _write(adata, store, flags.key_added, scratch)


@app.command(sort_key=2)
def correct(
    data: flag.Data,
    /,
    *,
    output: flag.Output,
    samples: flag.Samples = None,
    flags: Fitting = FITTING,
    key: flag.Key = None,
    reference: Annotated[Path | None, Parameter(help="The fitted h5ad of a transformed query.")] = None,
) -> None:
    """Remove the confounders from the values themselves. Without --confounder, use the input's own model."""
    if flags.confounder and (key or reference):
        raise ValueError("--key and --reference are for an earlier fit, and --confounder starts a new one.")
    for name, value in (keywords := flags.keywords()).items():
        if not flags.confounder and name not in ("layer", "rng"):
            raise ValueError(f"{flag.as_flag(name, value)} is for a new fit. Add --confounder, or drop it.")
    key, roles = key or flags.key_added, (flags.confounder, flags.protect)
    with (
        _open(data, samples, *roles, named=flags.categorical) as (adata, store, table),
        staged(output, data, samples, reference, formats=FORMATS if table else (".h5ad",)) as scratch,
        _open(reference) if reference else nullcontext([None]) as (anchor, *_),
    ):
        if flags.confounder:
            adae.tl.fit(adata, **keywords)
        elif slot_names(key)[1] not in adata.uns:
            raise ValueError(f"{data} holds no model. Add --confounder COLUMN, or the --key of its fit.")
        adae.tl.correct(adata, **given(reference=anchor, layer=flags.layer, key=key, rng=flags.rng))
        if has_format(output, ".h5ad"):
            _write(adata, store, key, scratch)
        else:
            write_table(table.holding(adata.layers[f"{slot_names(key)[1]}_corrected"]), scratch)


@app.command(sort_key=3)
def transform(
    data: flag.Data,
    /,
    *,
    reference: Annotated[Path, Parameter(help="A model file, or a fitted h5ad file or zarr folder.")],
    output: flag.Output,
    samples: flag.Samples = None,
    label: Annotated[Text, Parameter(help="Also predict this column of the reference.")] = None,
    composition: Annotated[Composition | None, Parameter(help="The case mix of an unseen cohort.")] = None,
    known: Annotated[Text, Parameter(help="A column with the protected label of controls.")] = None,
    gene_symbols: Annotated[Text, Parameter(help="Match genes by this column of their annotation.")] = None,
    save_model: flag.SaveModel = None,
    layer: Annotated[Text, Parameter(help="Use this layer, and not that of the fit.")] = None,
    key: flag.Key = None,
    rng: flag.Seed = None,
    device: flag.Device = None,
) -> None:
    """Embed new samples in a fitted model's space, without refitting."""
    keywords = given(composition=composition, known=known, gene_symbols=gene_symbols, key=key, rng=rng)
    named = [*adae.Model.load(reference, key=key).confounders, *as_list(known)] if samples else None
    _require_model_path(save_model)
    with (
        staged(output, data, samples, reference, formats=FORMATS) as scratch,
        staged(save_model, data, samples, reference, output) as model_file,
        _open(data, samples, named=named) as (adata, store, _),
    ):
        adae.tl.transform(adata, reference, **keywords, **given(layer=layer, device=device))
        if label:
            adae.tl.transfer_labels(adata, reference, label, **given(key=key, rng=rng))
        if model_file:
            adae.Model.from_anndata(adata, key=key).save(model_file)
        predictions = [f"{label}_predicted", f"{label}_confidence"] if label else []
        _write(adata, store, key, scratch, [*predictions, f"{slot_names(key)[1]}_novelty"])


@app.command(sort_key=4)
def audit(
    data: flag.Data,
    /,
    *,
    flags: Scoring = SCORING,
    by_label: Annotated[flag.Switch, Parameter(help="Give a row per embedding and label.")] = None,
    max_rows: Annotated[int | None, Parameter(help="Above this many rows, score a sample.")] = None,
    samples: flag.Samples = None,
    output: Annotated[Path | None, Parameter(alias="-o", help="A .csv or .tsv file, or else stdout.")] = None,
) -> None:
    """Measure what is left of the confounders, and of the biology. A table is itself the embedding."""
    if not flags.confounder:
        raise CycloptsError(msg="adae audit needs --confounder.")
    keywords = flags.keywords() | given(by_label=by_label, max_rows=max_rows)
    with (
        staged(output, data, samples, formats=TEXT_FORMATS) as scratch,
        _open(data, samples, flags.confounder, named=flags.categorical) as (adata, _, table),
    ):
        if table:
            adata.obsm[data.name], adata.X, keywords = adata.X, None, {"use_rep": [data.name]} | keywords
        write_table(adae.tl.audit(adata, **keywords).reset_index(), scratch or sys.stdout)


@app.command(sort_key=5)
def report(
    data: Path, /, *, output: flag.OtherOutput, key: flag.Key = None, flags: Scoring = SCORING
) -> None:
    """Write one HTML page about a fitted h5ad file or zarr folder, by default for the fit's confounders."""
    if has_format(data, *TEXT_FORMATS, ".xlsx"):
        raise ValueError(f"{data} holds no model. Run adae fit with -o NAME.h5ad, and report on that file.")
    with staged(output, data) as scratch, _open(data) as (adata, *_):
        adae.report(adata, scratch, **flags.keywords(), **given(key=key))


def _open(data: Path, samples: Path | None = None, *roles: flag.Names, named: flag.Names = None) -> Any:
    from adae._io.inputs import Sheet, open_input

    guessed = [name for names in roles for name in names or () if name not in (named or ())]
    return open_input(data, Sheet(samples, guessed, named or ()) if samples else None)


def _require_model_path(path: Path | None) -> None:
    from adae._model.files import require_replaceable

    if path is not None:
        require_replaceable(path)


def _write(adata: Any, store: Any, key: Text, path: Path, columns: Sequence[str] = ()) -> None:
    """All of the data as h5ad, or as a table the embedding and those of the `obs` columns that exist."""
    from pandas import DataFrame

    from adae._io.stores import write_h5ad

    if has_format(path, ".h5ad"):
        return write_h5ad(adata, path, store)
    table = DataFrame(adata.obsm[slot_names(key)[0]], adata.obs_names.rename("sample")).add_prefix("adae")
    table = table.assign(**{name: adata.obs[name].array for name in columns if name in adata.obs})
    write_table(table.reset_index(), path)
