"""The stored model: whole after every round trip, free of training rows, and readable in later releases."""

from dataclasses import fields
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pytest
from support import cells, cohort, mapped, quick

import adae
from adae._model import format2

FIXTURES = Path(__file__).parent / "formats"


@pytest.fixture(scope="module")
def fitted():
    adata = cohort()
    quick(adata)
    return adata


def arrays(stored):
    for value in stored.values():
        yield from arrays(value) if isinstance(value, dict) else [np.asarray(value)]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (cells, {"confounder": ["batch", "age"], "protect": "label"}),
        (cohort, {}),
        (cohort, {"preset": "paper"}),
        (cohort, {"confounder": None, "method": "metcc", "label": "label"}),
    ],
)
def test_a_model_survives_h5ad_zarr_and_its_own_file(make, options, tmp_path):
    adata = make(300)
    adata.obs["age"] = np.linspace(20, 80, 300)
    embedding, model = quick(adata, **options), adae.Model.from_anndata(adata)
    (
        adata.write_h5ad(tmp_path / "a.h5ad"),
        adata.write_zarr(tmp_path / "a.zarr"),
        model.save(tmp_path / "m.h5"),
    )
    references = (
        ad.read_h5ad(tmp_path / "a.h5ad"),
        ad.read_zarr(tmp_path / "a.zarr"),
        tmp_path / "m.h5",
        tmp_path / "a.h5ad",
    )
    for reference in references:
        np.testing.assert_allclose(mapped(adata.copy(), reference), embedding, atol=1e-5)
    assert adae.Model.load(tmp_path / "m.h5").settings == model.settings


def test_a_model_holds_no_training_row_even_of_a_lone_batch():
    adata = cohort()
    adata.obs.loc["row0", "batch"] = "lone"
    quick(adata)
    deviations = adata.X - adata.X.mean(axis=0)
    for array in arrays(adata.uns["adae"]):
        assert adata.n_obs not in array.shape
        if array.ndim == 2 and array.shape[1] == adata.n_vars:
            for vector in array[array.std(axis=1) > 0]:
                assert np.corrcoef(vector, deviations)[0, 1:].max() < 0.95


def test_a_failed_save_keeps_the_earlier_file(fitted, tmp_path, monkeypatch):
    model, path = adae.Model.from_anndata(fitted), tmp_path / "m.h5"
    model.save(path)
    before = path.read_bytes()

    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="No space"):
        model.save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_bad_files_are_refused_saying_which(fitted, tmp_path):
    path = tmp_path / "m.h5"
    adae.Model.from_anndata(fitted).save(path)
    whole = path.read_bytes()
    with h5py.File(path, "r+") as file:
        del file["model/stages"]
    with pytest.raises(ValueError, match=r"damaged.*stages"):
        adae.Model.load(path)
    with h5py.File(path, "r+") as file:
        file["model/format_version"][()] = 99
    with pytest.raises(ValueError, match=r"newer format \(version 99\)"):
        adae.Model.load(path)
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ValueError, match="truncated"):
        adae.Model.load(path)
    path.write_text("gene,value")
    with pytest.raises(ValueError, match="not an adae model"):
        adae.Model.load(path)
    cohort().write_h5ad(path)
    with pytest.raises(ValueError, match="not an adae model"):
        adae.Model.load(path)


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_a_wrong_key_is_told_the_keys_that_the_file_has(fitted, kind, tmp_path):
    adata, path = fitted.copy(), tmp_path / f"fitted.{kind}"
    adata.uns |= {"mine": adata.uns["adae"], "note": "text", "other": {"format": "theirs"}}
    getattr(adata, f"write_{kind}")(path)
    with pytest.raises(ValueError, match=r"no model in uns\['min'\]\. Use key=None or key='mine'\.$"):
        adae.Model.load(path, key="min")
    assert adae.Model.load(path, key="mine").confounders == ["batch"]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.h5ad")), ids=lambda path: path.stem)
def test_every_released_format_still_embeds_as_it_did(path, tmp_path):
    adata = ad.read_h5ad(path)
    model = adae.Model.from_anndata(adata)
    assert model.settings.recipe == adata.uns["adae"]["settings"]["recipe"]
    assert model.history.keys() == adata.uns["adae"]["history"].keys()
    model.save(tmp_path / "m.h5")
    again = adata.copy()
    np.testing.assert_allclose(mapped(again, tmp_path / "m.h5"), adata.obsm["X_adae"], atol=1e-4)
    assert list(again.uns["adae"].get("supervised_by", ())) == list(
        adata.uns["adae"].get("supervised_by", ())
    )
    np.testing.assert_allclose(mapped(adata.copy(), adata), adata.obsm["X_adae"], atol=1e-4)


@pytest.mark.parametrize("name", ["v2_mapped.h5", "v2_mapped.h5ad"])
def test_a_released_model_still_carries_its_labels_and_centroids(name):
    stored = ad.read_h5ad(FIXTURES / "v2_mapped.h5ad")
    query = ad.AnnData(stored.X, obs=stored.obs[["batch", "age"]].copy(), var=stored.var)
    adae.tl.transfer_labels(query, adae.Model.load(FIXTURES / name), "label")
    assert query.obs["label_predicted"].tolist() == stored.obs["label_predicted"].tolist()
    assert query.obs["label_predicted"].nunique() > 1
    assert query.obs["adae_novelty"].between(0, 1).all()


def test_a_model_survives_lazy_reading_a_zarr_path_and_concat(tmp_path):
    adata = cells(300)
    embedding = quick(adata, label="label")
    adata.write_zarr(tmp_path / "a.zarr")
    lazy = ad.experimental.read_lazy(tmp_path / "a.zarr")
    joined = ad.concat([adata[:9], adata[9:]], uns_merge="same")
    assert adae.Model.from_anndata(lazy).genes.names == tuple(adata.var_names)
    for reference in (lazy, tmp_path / "a.zarr", joined):
        np.testing.assert_allclose(mapped(adata.copy(), reference), embedding, atol=1e-5)


def as_r_returns_it(value):
    """R has doubles and 32-bit integers only, and no array of one."""
    if isinstance(value, dict):
        return {key: as_r_returns_it(item) for key, item in reversed(value.items())}
    assert not isinstance(value, np.ndarray) or value.dtype in (np.float32, np.float64, np.int32, object)
    array = np.asfortranarray(value, np.float64 if np.asarray(value).dtype.kind == "f" else None)
    return array.item() if array.shape == (1,) else array


def test_a_model_survives_the_types_of_r():
    adata = cohort()
    embedding = quick(adata, protect="label")
    adata.uns["adae"] = as_r_returns_it(adata.uns["adae"])
    query = adata.copy()
    np.testing.assert_allclose(mapped(query, adata), embedding, atol=1e-5)
    assert list(query.uns["adae"]["supervised_by"]) == ["label"]


def test_a_changed_weight_or_name_fails_the_checksum(fitted):
    stored = adae.Model.from_anndata(fitted).to_dict()
    stored["stages"]["1"]["network"]["weights"]["0"][3, 3] += 1e-3
    with pytest.raises(ValueError, match="checksum"):
        adae.Model.from_dict(stored)
    stored = adae.Model.from_anndata(fitted).to_dict()
    stored["genes"]["names"] = stored["genes"]["names"][::-1]
    with pytest.raises(ValueError, match="checksum"):
        adae.Model.from_dict(stored)


def test_every_field_of_a_stored_class_has_its_key():
    for kind, keys in format2.KEYS.items():
        assert {field.name for field in fields(adae.Model if kind is dict else kind)} == set(keys)


def test_saving_never_replaces_what_is_not_a_model(fitted, tmp_path):
    fitted.write_h5ad(tmp_path / "data.h5ad")
    (tmp_path / "notes.txt").write_text("keep me")
    for path in tmp_path.iterdir():
        before = path.read_bytes()
        with pytest.raises(FileExistsError, match="not a model file"):
            adae.Model.from_anndata(fitted).save(path)
        assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["v1_cells", "v1_cohort"])
def test_a_model_of_format_1_still_takes_unseen_levels(name):
    adata = ad.read_h5ad(FIXTURES / f"{name}.h5ad")
    is_first = (adata.obs["batch"] == "batch_0").to_numpy()
    query = adata[is_first].copy()
    query.obs["batch"] = "new"
    error = mapped(query, adata) - adata.obsm["X_adae"][is_first]
    assert np.linalg.norm(error) < 0.6 * np.linalg.norm(adata.obsm["X_adae"][is_first])
    assert query.obs["adae_novelty"].isna().all()
    assert np.linalg.norm(mapped(query[:1].copy(), adata)) > 0.25


def test_a_plain_folder_is_not_called_damaged(tmp_path):
    with pytest.raises(ValueError, match="not an adae model: it is a folder"):
        adae.Model.load(tmp_path)
