import csv
import errno
import inspect
import io
import re
import subprocess
import sys
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from anndata import AnnData
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import adae
from adae import cli
from adae._common import option
from adae._io.inputs import open_input
from adae._io.outputs import staged
from adae._io.sheet import Sheet
from adae._io.stores import write_h5ad
from adae.cli._flags import as_flag

QUICK = {"n_steps": 3, "n_latent": 4}
FIT = "--confounder batch --n-steps 3 --n-latent 4"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cohort():
    rng = np.random.default_rng(0)
    names, batch, label = [f"{i:03}" for i in range(36)], np.arange(36) % 3, np.arange(36) // 18
    values = rng.normal(5, 1, (36, 10)) + batch[:, None] + 4 * label[:, None] * (np.arange(10) < 5)
    obs = pd.DataFrame({"batch": np.array(list("abc"))[batch], "kind": np.array(["x", "y"])[label]}, names)
    adata = AnnData(values.astype(np.float32), obs, pd.DataFrame(index=[f"g{i}" for i in range(10)]))
    save(adata)
    return adata


@pytest.fixture
def run(capsys):
    def run(line):
        status = cli.main(line.split())
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def quick_umap(monkeypatch):
    """Compiling UMAP takes longer than all other tests here together."""

    def scatter(adata, **_):
        adata.obsm["X_umap"] = np.random.default_rng(0).random((adata.n_obs, 2))

    monkeypatch.setattr("scanpy.tl.umap", scatter)


def save(adata):
    adata.write_h5ad("in.h5ad")
    adata.to_df().T.to_csv("genes.csv")
    adata.obs[::-1].to_csv("sheet.csv", index_label="sample")


def fitted(adata, **options):
    return adae.tl.fit(adata, "batch", progress=False, copy=True, **QUICK, **options)


def read_result(path, **options):
    return pd.read_csv(path, dtype={"sample": str}, **options).set_index("sample")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_help_loads_no_torch():
    script = "import sys, adae.cli; adae.cli.main(['--help']); adae.cli.main(['fit', '--help'])\n"
    script += "assert not {'torch', 'scanpy'} & set(sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "transform" in result.stdout and "--confounder" in result.stdout


@pytest.mark.parametrize(
    ("command", "function"),
    [*((name, name) for name in ("fit", "correct", "transform", "audit", "report")), ("correct", "fit")],
)
def test_commands_offer_every_option_of_the_library(run, command, function):
    keywords = inspect.signature(getattr(adae if function == "report" else adae.tl, function)).parameters
    flags = {as_flag(name, ...) for name in keywords.keys() - {"adata", "query", "path", "copy", "progress"}}
    assert flags <= set(re.findall(r"--[\w-]+", run(f"{command} --help")[1]))


@pytest.mark.parametrize(
    ("name", "value", "flag"),
    [
        ("n_latent", 5, "--n-latent 5"),
        ("normalize", False, "--no-normalize"),
        ("variational", True, "--variational"),
        ("mask_var", None, "--all-genes"),
        ("rng", 0, "--seed 0"),
        ("label", ..., "--label"),
        ("protect", ["sex", "cell type"], "--protect sex --protect 'cell type'"),
    ],
)
def test_messages_spell_flags_only_while_the_command_runs(cohort, run, monkeypatch, name, value, flag):
    def refuse(*_, **__):
        raise ValueError(f"Use {option(name, value)}, as layer=1 says.")

    monkeypatch.setattr(adae.tl, "fit", refuse)
    assert run(f"fit in.h5ad {FIT} -o out.csv")[2] == f"adae: error: Use {flag}, as layer=1 says.\n"
    assert option(name, value).startswith(f"{name}=")


@pytest.mark.parametrize("command", ["fit", "correct"])
def test_only_the_given_flags_reach_the_fit(cohort, run, monkeypatch, command):
    def record(adata, **keywords):
        calls.append(keywords)
        raise ValueError

    calls = []
    monkeypatch.setattr(adae.tl, "fit", record)
    run(f"{command} in.h5ad --confounder batch --no-normalize --all-genes --seed 0 --unlabelled ? -o o.h5ad")
    assert calls == [
        {"confounder": ["batch"], "normalize": False, "mask_var": None, "rng": 0, "unlabelled": "?"}
    ]


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("source", ["in.h5ad", "in.zarr"])
def test_fit_gives_the_librarys_result_and_keeps_the_rest(cohort, run, layout, source):
    values = cohort.X
    cohort.X, cohort.layers["twice"] = layout(values), layout(2 * values)
    cohort.raw, cohort.uns["note"], cohort.obsm["old"] = cohort.copy(), "kept", values[:, :2]
    (cohort.write_h5ad if source == "in.h5ad" else cohort.write_zarr)(source)
    with open_input(Path(source)) as (opened, *_):
        assert not isinstance(opened.X, np.ndarray) and not sparse.issparse(opened.X)
    status, out, err = run(f"fit {source} {FIT} --layer twice --seed 5 --strength 0.5 -o out.h5ad")
    assert (status, out) == (0, "")
    assert "100%" in err and "Wrote out.h5ad" in err
    result = anndata.read_h5ad("out.h5ad")
    assert_array_equal(
        result.obsm["X_adae"], fitted(cohort, layer="twice", rng=5, strength=0.5).obsm["X_adae"]
    )
    for matrix, expected in [
        (result.X, values),
        (result.raw.X, values),
        (result.layers["twice"], 2 * values),
    ]:
        assert type(matrix) is type(layout(values))
        assert_array_equal(sparse.csr_array(matrix).toarray(), expected)
    assert_array_equal(result.obsm["old"], values[:, :2])
    assert result.uns["note"] == "kept" and list(result.obs["batch"]) == list(cohort.obs["batch"])
    assert adae.Model.from_anndata(result).confounders == ["batch"]


def test_a_tables_annotation_is_written_to_var(cohort, run):
    cohort.to_df().T.assign(**{"m/z": "301.10", "symbol": list("ABCDEFGHIJ")}).to_csv("genes.csv")
    assert run(f"fit genes.csv --samples sheet.csv {FIT} -o out.h5ad")[0] == 0
    assert anndata.read_h5ad("out.h5ad").var.loc["g1"].to_dict() == {"m_z": "301.10", "symbol": "B"}


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
def test_the_layout_before_anndata_0_8_keeps_its_raw(cohort, run):
    cohort.raw = cohort.copy()
    cohort.write_h5ad("in.h5ad")
    with h5py.File("in.h5ad", "a") as file:
        for place in ("/", "X", "raw", "raw/X"):
            file[place].attrs.clear()
    assert run(f"fit in.h5ad {FIT} -o out.h5ad")[0] == 0
    assert_array_equal(anndata.read_h5ad("out.h5ad").raw.X, cohort.X)


def test_nullable_strings_are_written_back(cohort, run):
    cohort.obs["barcode"] = pd.array(cohort.obs_names, dtype="string")
    with anndata.settings.override(allow_write_nullable_strings=True):
        cohort.write_h5ad("in.h5ad")
    assert run(f"fit in.h5ad {FIT} -o out.h5ad")[0] == 0
    assert list(anndata.read_h5ad("out.h5ad").obs["barcode"]) == list(cohort.obs_names)


def test_tables_in_both_orientations_give_the_librarys_result(cohort, run):
    cohort.to_df().to_csv("samples.tsv.gz", sep="\t")
    expected = fitted(cohort).obsm["X_adae"]
    assert run(f"fit genes.csv --samples sheet.csv {FIT} -o out.tsv.gz")[0] == 0
    table = read_result("out.tsv.gz", sep="\t")
    assert list(table.index) == list(cohort.obs_names)
    assert_array_equal(table.to_numpy(np.float32), expected)
    assert run(f"fit samples.tsv.gz --samples sheet.csv {FIT} -o out.h5ad")[0] == 0
    result = anndata.read_h5ad("out.h5ad")
    assert_array_equal(result.obsm["X_adae"], expected)
    assert_array_equal(result.X, cohort.X)


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("source", ["in.h5ad", "in.zarr"])
def test_what_other_tools_stored_is_kept(cohort, run, source):
    cohort.raw, cohort.uns["colours"] = cohort.copy(), {"batch": "red"}
    (cohort.write_h5ad if source == "in.h5ad" else cohort.write_zarr)(source)
    root = h5py.File(source, "a") if source == "in.h5ad" else zarr.open_group(source, use_consolidated=False)
    anndata.io.write_elem(root, "provenance", {"steps": np.arange(3), "tools": np.array(["STAR"], object)})
    for place in (root, root["obs"], root["X"], root["uns/colours"], root["provenance"]):
        place.attrs["pipeline"] = "v2"
    del root["raw"].attrs["encoding-type"], root["raw"].attrs["encoding-version"]
    root.close() if source == "in.h5ad" else zarr.consolidate_metadata(source)
    assert run(f"fit {source} {FIT} -o out.h5ad")[0] == 0
    with h5py.File("out.h5ad", "a") as file:
        assert all(file[p].attrs["pipeline"] == "v2" for p in ("/", "obs", "X", "uns/colours", "provenance"))
        kept = anndata.io.read_elem(file["provenance"])
        assert (list(kept["steps"]), list(kept["tools"])) == ([0, 1, 2], ["STAR"])
        del file["provenance"]
    raw = anndata.read_h5ad("out.h5ad").raw
    assert_array_equal(raw.X, cohort.X)
    assert list(raw.var_names) == list(cohort.var_names)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix])
def test_correct_adds_the_librarys_layer_from_a_new_or_an_earlier_fit(cohort, run, layout):
    cohort.X = layout(cohort.X)
    cohort.write_h5ad("in.h5ad")
    expected = adae.tl.correct(fitted(cohort, key_added="k"), key="k", copy=True).layers["k_corrected"]
    assert run(f"correct in.h5ad {FIT} --key-added k -o new.h5ad")[0] == 0
    assert run(f"fit in.h5ad {FIT} --key-added k -o fitted.h5ad")[0] == 0
    assert run("correct fitted.h5ad --key k -o earlier.h5ad")[0] == 0
    for name in ("new.h5ad", "earlier.h5ad"):
        layer = anndata.read_h5ad(name).layers["k_corrected"]
        assert sparse.issparse(layer) == sparse.issparse(expected)
        assert_allclose(sparse.csr_array(layer).toarray(), sparse.csr_array(expected).toarray(), rtol=1e-5)


def test_correct_returns_counts_in_the_tables_shape(cohort, run):
    cohort.X = np.round(2**cohort.X)
    table = cohort.to_df().T.astype(int).rename_axis("Geneid")
    table.loc["__no_feature"] = 2**24 + 1
    table.insert(0, "Strand", "-;-")
    table["symbol"] = "=HYPERLINK()"
    table.to_csv("counts.tsv", sep="\t")
    assert run(f"correct counts.tsv --samples sheet.csv {FIT} -o out.tsv")[0] == 0
    expected = adae.tl.correct(fitted(cohort), copy=True).to_df("adae_corrected").T.round().astype(int)
    assert (expected != table.loc[expected.index, expected.columns]).any(axis=None)
    table.loc[expected.index, expected.columns], table["symbol"] = expected, "'=HYPERLINK()"
    pd.testing.assert_frame_equal(pd.read_csv("out.tsv", sep="\t", index_col=0), table)


def test_correct_brings_a_query_to_its_reference(cohort, run):
    reference = fitted(cohort)
    query = adae.tl.transform(cohort[cohort.obs["batch"] == "a"].copy(), reference, copy=True)
    reference.write_h5ad("reference.h5ad")
    query.write_h5ad("query.h5ad")
    assert run("correct query.h5ad --reference reference.h5ad -o out.h5ad")[0] == 0
    adae.tl.correct(query, reference=reference)
    assert_allclose(anndata.read_h5ad("out.h5ad").layers["adae_corrected"], query.layers["adae_corrected"])


def test_unlabelled_rows_count_as_missing(cohort, run):
    cohort.obs["kind"] = cohort.obs["kind"].where(np.arange(36) % 5 > 0)
    expected = fitted(cohort, protect="kind").obsm["X_adae"]
    cohort.obs["kind"] = cohort.obs["kind"].astype(object).fillna("Unknown")
    save(cohort)
    assert run(f"fit in.h5ad {FIT} --protect kind --unlabelled Unknown -o out.csv")[0] == 0
    assert_allclose(read_result("out.csv"), expected, atol=1e-5)


def test_transform_matches_a_batch_whose_name_looks_like_another_number(cohort, run):
    cohort.obs["batch"] = cohort.obs["batch"].map({"a": "1.1", "b": "1.10", "c": "1.2"})
    save(cohort)
    assert run(f"fit genes.csv --samples sheet.csv {FIT} -o all.csv --save-model model.h5")[0] == 0
    save(query := cohort[cohort.obs["batch"] == "1.10"].copy())
    assert run("transform genes.csv --samples sheet.csv --reference model.h5 -o new.csv")[0] == 0
    expected = read_result("all.csv").loc[query.obs_names]
    assert_allclose(read_result("new.csv")[expected.columns], expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("reference", ["reference.h5ad", "reference.zarr", "model.h5"])
def test_transform_predicts_labels_from_each_kind_of_reference(cohort, run, reference):
    assert run(f"fit in.h5ad {FIT} -o reference.h5ad --save-model model.h5 --save-labels kind")[0] == 0
    anndata.read_h5ad("reference.h5ad").write_zarr("reference.zarr")
    assert (
        run(f"transform genes.csv --samples sheet.csv --reference {reference} --label kind -o o.csv")[0] == 0
    )
    expected, result = adae.tl.transfer_labels(cohort, reference, "kind", copy=True), read_result("o.csv")
    assert list(result["kind_predicted"]) == list(expected.obs["kind_predicted"])
    assert_allclose(result["kind_confidence"], expected.obs["kind_confidence"], atol=1e-5)


def test_a_model_file_without_the_label_is_refused(cohort, run):
    adae.Model.from_anndata(fitted(cohort)).save("model.h5")
    status, _, err = run("transform in.h5ad --reference model.h5 --label kind -o out.csv")
    assert status == 1 and "kind" in err.splitlines()[-1] and not Path("out.csv").exists()


@pytest.mark.parametrize(("flags", "key"), [("", None), ("--key k", "k")])
def test_transform_writes_the_novelty(cohort, run, flags, key):
    fitted(cohort, key_added=key).write_h5ad("reference.h5ad")
    assert run(f"transform in.h5ad --reference reference.h5ad {flags} -o out.csv")[0] == 0
    expected = adae.tl.transform(cohort, "reference.h5ad", key=key, copy=True)
    name = f"{key or 'adae'}_novelty"
    assert_allclose(read_result("out.csv")[name], expected.obs[name], atol=1e-5)


@pytest.mark.parametrize(
    "keywords", [{}, {"composition": "reference"}, {"known": "kind"}, {"gene_symbols": "symbol"}], ids=str
)
def test_a_site_is_calibrated_once_and_its_samples_then_come_singly(cohort, run, keywords):
    is_new = cohort.obs["batch"] == "c"
    adae.Model.from_anndata(fitted(cohort[~is_new].copy(), protect="kind")).save("model.h5")
    site = cohort[is_new].copy()
    if "gene_symbols" in keywords:
        site.var = pd.DataFrame({"symbol": site.var_names}, [f"ENSG{i}" for i in range(site.n_vars)])
    site.write_h5ad("site.h5ad")
    expected = adae.tl.transform(site, "model.h5", copy=True, **keywords).obsm["X_adae"]
    flags = " ".join(as_flag(*pair) for pair in keywords.items())
    assert run(f"transform site.h5ad --reference model.h5 {flags} --save-model site.h5 -o site.csv")[0] == 0
    assert_allclose(read_result("site.csv").iloc[:, :4], expected, atol=1e-5)
    cohort[is_new][:1].copy().write_h5ad("one.h5ad")
    assert run("transform one.h5ad --reference site.h5 -o one.csv")[0] == 0
    assert_allclose(read_result("one.csv").iloc[:, :4], expected[:1], atol=1e-4)


def test_audit_by_label(cohort, run):
    fitted(cohort).write_h5ad("fitted.h5ad")
    assert (
        run("audit fitted.h5ad --confounder batch --label kind --use-rep X_adae --by-label -o o.csv")[0] == 0
    )
    expected = adae.tl.audit(fitted(cohort), "batch", label="kind", use_rep="X_adae", by_label=True)
    result = pd.read_csv("o.csv")
    assert len(result) == len(expected) and {"x", "y"} <= set(result.to_numpy().flat)


def test_audit_of_an_h5ad_and_of_an_embedding_table(cohort, run):
    expected = adae.tl.audit(fitted(cohort), "batch", label="kind", use_rep="X_adae").loc["X_adae", "leakage"]
    run(f"fit in.h5ad {FIT} -o out.h5ad")
    status, out, _ = run("audit out.h5ad --confounder batch --label kind --use-rep X_adae")
    assert status == 0
    assert pd.read_csv(io.StringIO(out), sep="\t", index_col=0).loc["X_adae", "leakage"] == pytest.approx(
        expected
    )
    run(f"fit in.h5ad {FIT} -o out.csv")
    assert run("audit out.csv --samples sheet.csv --confounder batch --label kind -o audit.csv")[0] == 0
    assert pd.read_csv("audit.csv", index_col=0).loc["out.csv", "leakage"] == pytest.approx(expected)


@pytest.mark.usefixtures("quick_umap")
def test_report(cohort, run, folder):
    run(f"fit in.h5ad {FIT} -o out.h5ad")
    assert run("report out.h5ad --label kind -o page.html")[0] == 0
    page = (folder / "page.html").read_text(encoding="utf-8")
    assert "</html>" in page and "batch" in page and "kind" in page


@pytest.mark.usefixtures("quick_umap")
def test_the_demo_passes_its_audit_and_draws_a_picture(run, folder, quick_umap):
    status, printed, *_ = run("demo")
    assert status == 0 and "'fine'" in printed
    assert (folder / "adae_demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("fit in.h5ad --confounder bacth -o o.csv", 1, "Nearest names: ['batch']"),
        ("fit in.h5ad -o o.csv", 1, "--confounder batch"),
        ("fit in.h5ad --confounder batch", 2, "--output"),
        ("fit in.h5ad --confounder batch --strength much -o o.csv", 2, "much"),
        ("fit in.h5ad --confounder batch --strength 99 -o o.csv", 1, "strength must be"),
        ("fit in.h5ad --confounder batch --loss triplet -o o.csv", 1, "Add --method metcc"),
        ("fit in.h5ad --confounder batch --all-genes --mask-var hv -o o.csv", 1, "Keep one"),
        ("fit in.h5ad --confounder batch --save-labels kind -o o.csv", 1, "Add --save-model"),
        ("fit in.h5ad --confounder batch --save-labels kidn --save-model m.h5 -o o.csv", 1, "['kind']"),
        ("fit in.h5mu --confounder batch -o o.csv", 1, 'mdata["rna"]'),
        ("fit foreign.h5 --confounder batch -o o.csv", 1, "Cell Ranger"),
        ("fit in.h5ad --confounder batch -o locked.csv", 1, "locked.csv is read-only"),
        ("correct in.h5ad -o o.h5ad", 1, "holds no model"),
        ("correct in.h5ad --strength 0.5 -o o.h5ad", 1, "--strength 0.5 is for a new fit"),
        ("correct in.h5ad --confounder batch --key k -o o.h5ad", 1, "for an earlier fit"),
        ("correct in.h5ad --confounder batch -o o.csv", 1, "End its name with .h5ad."),
        ("report in.h5ad -o in.h5ad", 1, "would change in.h5ad"),
        ("audit in.h5ad", 2, "--confounder"),
        ("fit absent.h5ad --confounder batch -o o.csv", 1, "absent.h5ad does not exist"),
        ("fit cut.h5ad --confounder batch -o o.csv", 1, "cut.h5ad cannot be read as an AnnData"),
        ("fit foreign.h5ad --confounder batch -o o.csv", 1, "no obs and var"),
        ("fit genes.csv --confounder batch -o o.csv", 1, "--samples"),
        ("fit genes.csv --samples absent.csv --confounder batch -o o.csv", 1, "absent.csv: No such file"),
        ("fit in.h5ad --confounder batch -o o.xlsx", 1, ".h5ad or .csv or .tsv"),
        ("fit in.h5ad --confounder batch -o no/o.csv", 1, "does not exist"),
        ("fit in.h5ad --confounder batch -o ./in.h5ad", 1, "would change in.h5ad"),
        ("fit genes.csv --samples sheet.csv --confounder batch -o sheet.csv", 1, "would change sheet.csv"),
        ("fit in.h5ad --confounder batch -o o.h5ad --save-model o.h5ad", 1, "would change o.h5ad"),
        ("transform in.h5ad --reference sheet.csv -o o.csv", 1, "not an adae model"),
        ("fit in.h5ad --confounder batch --seed=-1 -o o.csv", 2, "--seed"),
        ("fitt", 2, "fitt"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(cohort, run, folder, line, status, words):
    (folder / "cut.h5ad").write_bytes((folder / "in.h5ad").read_bytes()[:3000])
    for name in ("foreign.h5ad", "foreign.h5", "in.h5mu"):
        h5py.File(name, "w").close()
    (folder / "locked.csv").touch(0o444)
    before = contents(folder)
    result, out, err = run(line)
    assert (result, out) == (status, "")
    assert err.startswith("adae: error: ") and err.count("\n") == 1 and words in err
    assert contents(folder) == before


def test_a_full_disk_leaves_earlier_files(cohort, folder, monkeypatch, run):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert run(f"fit in.h5ad {FIT} -o out.h5ad --save-model model.h5 --seed 1")[0] == 0
    before = contents(folder)
    monkeypatch.setattr("adae._io.stores._reserve", fill_the_disk)
    status, _, err = run(f"fit in.h5ad {FIT} -o out.h5ad --save-model model.h5")
    assert status == 1 and "does not fit" in err.splitlines()[-1]
    assert contents(folder) == before


# The signal arrives in a finaliser, as it often does under h5py. Python drops an exception raised there.
SIGNAL_WHILE_WRITING = """
import signal, sys, types, weakref
import adae.cli, adae._io.stores

number = signal.Signals[sys.argv[1]]
signal.signal(number, signal.Handlers[sys.argv[2]])
adae.tl = types.SimpleNamespace(fit=lambda *_, **__: None)
adae._io.stores._reserve = lambda *_: weakref.finalize(set(), signal.raise_signal, number)
sys.exit(adae.cli.main("fit in.h5ad --confounder batch -o out.h5ad".split()))
"""


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129)])
def test_a_signal_while_writing_leaves_earlier_files_and_no_scratch(cohort, folder, name, status):
    (folder / "out.h5ad").write_text("earlier")
    before = contents(folder)
    done = subprocess.run([sys.executable, "-c", SIGNAL_WHILE_WRITING, name, "SIG_DFL"], capture_output=True)
    assert done.returncode == status and b"adae: error" in done.stderr
    assert contents(folder) == before


def test_nohup_still_shields_from_a_hang_up(cohort):
    subprocess.run([sys.executable, "-c", SIGNAL_WHILE_WRITING, "SIGHUP", "SIG_IGN"], check=True)
    assert_array_equal(anndata.read_h5ad("out.h5ad").X, cohort.X)


@pytest.mark.parametrize("room", [1000, 40_000])
def test_a_real_limit_on_file_size_is_survived(cohort, folder, room):
    resource = pytest.importorskip("resource")
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    with open_input(Path("in.h5ad")) as (adata, store, _):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError) as failure, staged(Path("out.h5ad")) as scratch:
                write_h5ad(adata, scratch, store)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert contents(folder) == before


def test_names_stay_text_in_a_spreadsheet_and_still_join(cohort, run):
    names = ["=1+1", "@SUM(A1)", "-ctrl", "+drug", "'=x", "a;=2", "-1", "NA", *cohort.obs_names[8:]]
    cohort.obs_names = names
    save(cohort)
    assert run(f"fit in.h5ad {FIT} -o out.csv")[0] == 0
    text = Path("out.csv").read_text()
    written = [row[0] for row in csv.reader(text.splitlines())][1:]
    assert written[:8] == ["'=1+1", "'@SUM(A1)", "'-ctrl", "'+drug", "'=x", "a;=2", "-1", "NA"]
    assert '"a;=2"' in text
    with open_input(Path("out.csv"), Sheet(Path("sheet.csv"))) as (joined, *_):
        assert list(joined.obs_names[:4]) == names[:4]
        assert list(joined.obs["batch"]) == list(cohort.obs["batch"])
