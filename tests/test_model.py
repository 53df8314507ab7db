"""The stored model: whole after every round trip, free of training rows, and readable in later releases."""

from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pytest
from support import cells, cohort, mapped, quick

import adae
from adae._model import model as model_module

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
        del file["model/encoder"]
    with pytest.raises(ValueError, match=r"damaged.*encoder"):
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


@pytest.mark.parametrize("version", range(1, model_module.FORMAT_VERSION + 1))
@pytest.mark.parametrize("recipe", ["cells", "cohort", "paper", "metcc_paper"])
def test_every_released_format_still_embeds_as_it_did(version, recipe):
    adata = ad.read_h5ad(FIXTURES / f"v{version}_{recipe}.h5ad")
    assert adae.Model.from_anndata(adata).settings.recipe == recipe
    np.testing.assert_allclose(mapped(adata.copy(), adata), adata.obsm["X_adae"], atol=1e-4)
