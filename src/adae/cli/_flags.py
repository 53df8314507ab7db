"""The flags that several commands share, and how the library's keywords are spelt as flags."""

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from cyclopts.validators import Number

from adae._options import Options

Text = str | None
Names = list[str] | None
Data = Annotated[Path, Parameter(help="An h5ad file, a zarr folder, 10x data, or a table with --samples.")]
Samples = Annotated[Path | None, Parameter(help="The sample sheet of a table or of 10x data.")]
Output = Annotated[Path, Parameter(alias="-o", help="An .h5ad file for the whole input, or .csv or .tsv.")]
OtherOutput = Annotated[Path, Parameter(alias="-o", help="The file to write.")]
SaveModel = Annotated[Path | None, Parameter(help="Also write the model, with these batches, to this file.")]
Seed = Annotated[int | None, Parameter(name="--seed", help="The random seed.", validator=Number(gte=0))]
Key = Annotated[Text, Parameter(help="The --key-added of the earlier fit.")]
Device = Annotated[Text, Parameter(help="cpu, cuda, cuda:N or mps.")]
Switch = Annotated[bool | None, Parameter(negative=())]


@dataclass(frozen=True, kw_only=True)
class Columns:
    confounder: Annotated[Names, Parameter(help="A column that should go. Repeat it for several.")] = None
    label: Annotated[Text, Parameter(help="A column of classes that should stay apart.")] = None
    categorical: Annotated[Names, Parameter(help="A column to read as categories in any case.")] = None
    continuous: Annotated[Names, Parameter(help="A column to read as a measurement in any case.")] = None
    rng: Seed = None

    def keywords(self) -> dict[str, Any]:
        """Those that were set, so that the others keep the library's defaults."""
        return {name: value for name, value in asdict(self).items() if value != getattr(type(self), name)}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Scoring(Columns):
    use_rep: Annotated[Names, Parameter(help="An obsm key to score. Repeat it for several.")] = None
    reference: Annotated[Text, Parameter(help="The obsm key to compare with, if not X_pca or a PCA.")] = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Fitting(Options, Columns):
    protect: Annotated[Names, Parameter(help="A column of biology that must stay. May be repeated.")] = None
    unlabelled: Annotated[Text, Parameter(help="The value of --label or --protect that is missing.")] = None
    layer: Annotated[Text, Parameter(help="Use this layer in place of X.")] = None
    obsm: Annotated[Text, Parameter(help="Use this embedding in place of X.")] = None
    mask_var: Annotated[Text, Parameter(help="The boolean var column of genes to use.")] = None
    all_genes: Annotated[Switch, Parameter(help="Use every gene, not only the highly variable.")] = None
    key_added: Annotated[Text, Parameter(help="Write obsm[KEY] and uns[KEY].")] = None
    device: Device = None

    def keywords(self) -> dict[str, Any]:
        if self.all_genes and self.mask_var is not None:
            raise ValueError("Both --mask-var and --all-genes are given. Keep one.")
        keywords = super().keywords()
        return keywords | ({"mask_var": None} if keywords.pop("all_genes", None) else {})


def given(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}


def as_flag(name: str, value: object) -> str:
    flag = {"rng": "seed", "labels": "save-labels"}.get(name, name.replace("_", "-"))
    if value is None:
        return "--all-genes" if name == "mask_var" else f"no --{flag}"
    if value is ... or isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    values = value if isinstance(value, list | tuple) else [value]
    return " ".join(f"--{flag} {shlex.quote(str(each))}" for each in values)
