import inspect
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
import sklearn
from anndata import AnnData
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import adae
from adae import ADAE, METCC
from adae._options import Options

QUICK = {"n_steps": 5, "n_latent": 4}


@pytest.fixture
def cohort():
    """Genes, batch and class of 60 samples, where the batch shifts the genes that tell the class."""
    rng = np.random.default_rng(0)
    batch, y = np.arange(60) % 3, np.arange(60) // 30
    values = rng.normal(size=(60, 12)) + (3 * y + 6 * batch)[:, None] * (np.arange(12) < 6)
    genes = pd.DataFrame(values, rng.permutation(60), [f"g{i}" for i in range(12)])
    return genes, np.array(["a", "b", "c"])[batch], y


def library_result(genes, obs, *args, **options):
    adata = AnnData(genes.to_numpy(), pd.DataFrame(obs, [f"s{i}" for i in range(len(genes))]))
    adae.tl.fit(adata, *args, progress=False, **QUICK, **options)
    return adata.obsm["X_adae"]


@parametrize_with_checks([ADAE(n_steps=2, n_latent=2), METCC(n_steps=2, n_latent=2)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_every_option_reaches_fit_and_an_estimator_with_its_default():
    of_fit = {name: keyword.default for name, keyword in inspect.signature(adae.tl.fit).parameters.items()}
    of_estimators = {"method": "adae"} | ADAE().get_params() | METCC().get_params()
    for option in fields(Options):
        assert of_fit[option.name] == of_estimators[option.name] == option.default


def test_every_way_to_give_a_confounder_equals_the_library(cohort):
    genes, batch, y = cohort
    expected = library_result(genes, {"batch": batch}, "batch")
    frame = genes.assign(batch=batch)
    coded = np.column_stack([np.unique(batch, return_inverse=True)[1], genes])
    for columns, X, extra in [
        ("batch", frame, {}),
        (["batch"], frame.astype({"batch": "category"}), {}),
        (-1, frame.to_numpy(), {}),
        (0, coded, {}),
        (0, sparse.csc_array(coded), {}),
        (None, genes, {"confounder": batch}),
        (None, genes, {"confounder": pd.Series(batch, name="batch")}),
        (None, genes.to_numpy(), {"confounder": list(batch)}),
    ]:
        estimator = ADAE(columns, **QUICK)
        assert_array_equal(estimator.fit_transform(X, y, **extra), expected)
        assert_allclose(estimator.transform(X, **extra), expected, atol=1e-4)
        assert len(estimator.model_.genes.names) == 12


def test_without_a_confounder_it_is_an_autoencoder_that_ignores_y(cohort):
    genes, _, y = cohort
    expected = library_result(genes, {}, method="autoencoder", rng=3)
    assert_array_equal(ADAE(random_state=3, **QUICK).fit_transform(genes, y), expected)


def test_kinds_can_be_overruled_by_position(cohort):
    X = np.column_stack([np.arange(60) % 5, cohort[0]])
    assert ADAE(0, **QUICK).fit(X).model_.design.variables[0].levels == tuple("01234")
    assert ADAE(0, continuous=0, **QUICK).fit(X).model_.design.variables[0].levels is None


def test_transform_refuses_a_missing_or_different_confounder(cohort):
    genes, batch, _ = cohort
    table = pd.DataFrame({"batch": batch, "dose": np.linspace(0, 1, 60)})
    estimator = ADAE(**QUICK).fit(genes, confounder=table)
    expected = estimator.transform(genes, confounder=table)
    assert_array_equal(estimator.transform(genes, confounder=table[["dose", "batch"]]), expected)
    assert_array_equal(estimator.transform(genes, confounder=table.to_numpy()), expected)
    with pytest.raises(ValueError, match="needs them to transform"):
        estimator.transform(genes)
    with pytest.raises(ValueError, match=r"is given \['sex', 'dose'\]"):
        estimator.transform(genes, confounder=table.rename(columns={"batch": "sex"}))
    with pytest.raises(ValueError, match="inconsistent numbers"):
        estimator.transform(genes, confounder=table[:5])
    with pytest.raises(ValueError, match=r"confounders \[\]"):
        ADAE(**QUICK).fit(genes).transform(genes, confounder=batch)


def test_wrong_columns_are_named(cohort):
    genes, batch, _ = cohort
    frame = genes.assign(batch=batch)
    with pytest.raises(ValueError, match=r"Nearest names: \['batch'\]"):
        ADAE("bacth").fit(frame)
    with pytest.raises(ValueError, match="none at position 13"):
        ADAE(13).fit(frame)
    with pytest.raises(ValueError, match="no column names"):
        ADAE("batch").fit(genes.to_numpy())
    with pytest.raises(ValueError, match="given twice"):
        ADAE("batch").fit(frame, confounder=batch)


def test_no_label_is_dropped_in_silence(cohort):
    genes, batch, y = cohort
    status = pd.Series(np.array(["ill", "well"])[y], name="status")
    estimator = ADAE(**QUICK)
    with pytest.raises(ValueError, match="different columns named 'status'"):
        estimator.fit(genes, confounder=batch, protect=status, label=status.mask(np.arange(60) % 2 == 0))
    with pytest.raises(ValueError, match="takes one column"):
        estimator.fit(genes, confounder=batch, label=pd.DataFrame({"one": status, "other": status}))
    assert set(estimator.fit(genes, confounder=batch, protect=status, label=status).model_.labels) == {
        "status"
    }


def test_cross_validation_gives_each_fold_its_own_confounders(cohort):
    genes, batch, y = cohort
    folds = KFold(3, shuffle=True, random_state=0)
    by_column = cross_validate(
        make_pipeline(ADAE("batch", n_steps=40, n_latent=4), LogisticRegression()),
        genes.assign(batch=batch),
        y,
        cv=folds,
        return_estimator=True,
    )
    assert by_column["test_score"].mean() > 0.9
    pytest.importorskip("sklearn", "1.8")  # Before that, cross_validate routes nothing to a pipeline's score.
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(ADAE(n_steps=40, n_latent=4), LogisticRegression())
        routed = cross_validate(
            pipeline, genes, y, cv=folds, params={"confounder": batch}, return_estimator=True
        )
        with pytest.raises(ValueError, match="needs them to transform"):
            cross_val_score(
                pipeline, genes, y, scoring="roc_auc", params={"confounder": batch}, error_score="raise"
            )
    assert_array_equal(routed["test_score"], by_column["test_score"])
    for one, other in zip(routed["estimator"], by_column["estimator"], strict=True):
        assert_array_equal(one[-1].coef_, other[-1].coef_)


def test_a_bad_composition_is_refused_by_fit(cohort):
    genes, batch, _ = cohort
    with pytest.raises(ValueError, match="composition must be one of"):
        ADAE(composition="same", **QUICK).fit(genes, confounder=batch)


def test_output_names_and_missing_values(cohort):
    genes, batch, _ = cohort
    frame = genes.mask(genes > 15).assign(batch=batch)
    result = ADAE("batch", **QUICK).set_output(transform="pandas").fit_transform(frame)
    assert list(result.columns) == ["adae0", "adae1", "adae2", "adae3"]
    assert result.index.equals(frame.index)
    assert frame.isna().any(axis=None) and np.isfinite(result).all(axis=None)


@pytest.mark.parametrize(
    ("classes", "unknown"), [((0, 1), -1), ((0.0, 1.0), np.nan), (("a", "b"), None), (("a", "b"), -1)]
)
def test_metcc_reads_unlabelled_rows(cohort, classes, unknown):
    genes, batch, y = cohort
    is_known = np.arange(60) % 4 > 0
    obs = {"batch": batch, "y": pd.Categorical.from_codes(np.where(is_known, y, -1), ["a", "b"])}
    expected = library_result(genes, obs, "batch", method="metcc", label="y")
    labels = [classes[code] if known else unknown for code, known in zip(y, is_known, strict=True)]
    estimator = METCC(**QUICK).fit(genes, labels, confounder=batch)
    assert_allclose(estimator.transform(genes), expected, atol=1e-5)


def test_metcc_refuses_a_regression_target(cohort):
    with pytest.raises(ValueError, match="needs classes"):
        METCC().fit(cohort[0], np.linspace(0, 1, 60))
