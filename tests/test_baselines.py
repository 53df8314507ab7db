import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import optimize, sparse

from adae import pp
from adae._baselines import arrays
from adae._baselines.hcp import fit_hcp
from adae._data.columns import read_columns
from adae.datasets import bladder, simulate

every_method = pytest.mark.parametrize("method", ["center", "standardize", "combat", "hcp"])


def bulk(**options):
    return simulate("bulk", **{"n_obs": 120, "n_vars": 150, **options})


def run(method, adata, confounder="batch", **options):
    return getattr(pp, method)(adata, confounder, copy=True, **options).layers[method]


def rms(difference):
    return np.sqrt(np.mean(np.square(difference)))


def by_batch(adata, values):
    return pd.DataFrame(values).groupby(adata.obs["batch"].to_numpy())


def test_center_and_standardize_follow_their_definitions():
    adata = bulk()
    adata.X += 10_000
    groups = by_batch(adata, adata.X.astype(float))
    centered = adata.X - groups.transform("mean")
    np.testing.assert_allclose(run("center", adata), centered, atol=1e-6)
    np.testing.assert_allclose(
        run("standardize", adata), centered / groups.transform("std", ddof=0), atol=1e-6
    )


def test_several_confounders_are_crossed():
    adata = bulk()
    adata.obs["both"] = adata.obs["batch"].astype(str) + adata.obs["label"].astype(str)
    np.testing.assert_array_equal(run("center", adata, ["batch", "label"]), run("center", adata, "both"))


def with_age(adata):
    adata.X = adata.X.astype(float)
    if "age" not in adata.obs:
        adata.obs["age"] = np.random.default_rng(0).uniform(20, 80, adata.n_obs)
    return adata


@pytest.mark.parametrize("load", [bladder, simulate], ids=["bladder", "simulated"])
@pytest.mark.parametrize("protect", [[], ["label"], ["label", "age"]])
class TestComBatAgrees:
    @pytest.fixture
    def case(self, load, protect):
        adata = with_age(simulate("bulk", imbalance=0.5) if load is simulate else load())
        # scanpy 1.11 builds a singular design from categorical covariates, so the peers get indicators.
        covariates = pd.get_dummies(adata.obs[protect], drop_first=True, dtype=float) if protect else None
        return adata, covariates, run("combat", adata, protect=protect)

    def test_with_scanpy(self, case):
        adata, covariates, ours = case
        names = None if covariates is None else list(covariates)
        peer = ad.AnnData(adata.X.copy(), obs=pd.concat([adata.obs["batch"], covariates], axis=1))
        sc.pp.combat(peer, "batch", covariates=names)
        np.testing.assert_allclose(ours, peer.X, rtol=0, atol=1e-3)


def three_studies():
    """Studies of 60, 100 and 140 rows that differ in location, spread and case mix."""
    rng = np.random.default_rng(0)
    batch = np.repeat([0, 1, 2], [60, 100, 140])
    is_case = rng.random(300) < 0.25 * (1 + batch)
    shifts, spreads = rng.normal([[0], [1], [-1]], 0.2, (3, 40)), rng.uniform(0.8, 1.2, (3, 40))
    values = rng.normal(size=(300, 40)) * (spreads * [[0.6], [1], [1.4]])[batch] + shifts[batch]
    obs = pd.DataFrame({"batch": batch, "label": is_case}, index=np.arange(300).astype(str)).astype(str)
    return ad.AnnData(values + np.outer(is_case, rng.normal(size=40)), obs=obs)


# From inmoose 0.9.1: pycombat_norm(X.T, batch, obs[protect] or None).T[::25].diagonal()
@pytest.mark.parametrize(
    ("protect", "theirs"),
    [
        ([], [1.108, 1.091, -0.743, 0.117, 0.928, -2.772, -0.214, 1.055, -1.658, -0.172, 1.326, -1.012]),
        (["label"], [1.288, 0.99, -0.654, 0.05, 0.585, -2.634, -0.409, 0.967, -1.783, -0.383, 0.896, -1.027]),
    ],
)
def test_combat_agrees_with_inmoose(protect, theirs):
    ours = run("combat", three_studies(), protect=protect)[::25].diagonal()
    # inmoose divides a batch's variance by n, where scanpy and adae divide by n - 1.
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.015)


def planted():
    """Labels that are uneven over the batches, and that raise every gene by 2."""
    adata = bulk(n_obs=300, n_batches=2, imbalance=0.7)
    is_raised = (adata.obs["label"] == "label_1").to_numpy()[:, None]
    adata.X += 2 * is_raised
    adata.layers["truth"] += 2 * is_raised
    return adata


@pytest.mark.parametrize("damage", ["none", "labels", "values", "redundant"])
def test_combat_keeps_what_is_protected(damage):
    adata, rng = planted(), np.random.default_rng(0)
    adata.obs["twin"] = adata.obs["label"]
    if damage == "labels":
        adata.obs["label"] = adata.obs["label"].mask(rng.random(adata.n_obs) < 0.3)
    if damage == "values":
        adata.X[rng.random(adata.shape) < 0.2] = np.nan
    known = ~np.isnan(adata.X)
    protected = run("combat", adata, protect=["label", "twin"] if damage == "redundant" else "label")
    assert rms((protected - adata.layers["truth"])[known]) < 0.15
    assert rms((run("combat", adata) - adata.layers["truth"])[known]) > 0.5


def test_combat_refuses_a_label_that_the_batch_determines():
    adata = bulk(imbalance=1)
    with pytest.raises(ValueError, match=r"(?s)fully determined by 'batch'.*batch_1 +0 +40"):
        pp.combat(adata, "batch", protect="label")
    assert "combat" not in adata.layers


def test_combat_refuses_a_label_that_shares_no_batch():
    adata = bulk()
    adata.obs["label"] = np.where(adata.obs["batch"] == "batch_2", "alone", adata.obs["label"])
    with pytest.raises(ValueError, match=r"(?s)varies only between.*batch_2 +40 +0 +0"):
        pp.combat(adata, "batch", protect="label")


def test_hcp_reaches_the_minimum_of_its_objective():
    adata, n_factors = bulk(n_obs=15, n_vars=8, age_effect=1), 4
    confounders = read_columns(adata.obs, ["batch", "age"])
    model = fit_hcp(adata.X, confounders, n_factors=n_factors, prior_weight=0.05, penalty=0.2)
    genes, known = (
        (part - part.mean(axis=0)) / (part.std(axis=0) * np.sqrt(15))
        for part in (adata.X.astype(float), pd.get_dummies(adata.obs[["batch", "age"]]).to_numpy(float))
    )
    known = np.roll(known, -1, axis=1)  # pandas puts age first.

    def objective(flat):
        z, b, u = np.split(flat.reshape(-1, n_factors), [15, 23])
        terms = [genes - z @ b.T, z - known @ u, b, u]
        return np.dot([1, 0.05 * 8, 1, 0.2], [np.square(term).sum() for term in terms])

    factors = model.factors(adata.X, confounders)
    ours = np.vstack([factors, model.loadings.T, model.weights]).ravel()
    best = optimize.minimize(objective, np.random.default_rng(0).normal(size=ours.shape), method="BFGS")
    assert objective(ours) == pytest.approx(best.fun, rel=1e-5)
    removed = (adata.X - model.apply(adata.X, confounders)) / (adata.X.std(axis=0) * np.sqrt(15))
    np.testing.assert_allclose(removed, factors @ model.loadings, atol=1e-5)


def test_hcp_recovers_the_truth_from_batch_and_age():
    adata = bulk(age_effect=1)
    truth = adata.layers["truth"]
    assert rms(run("hcp", adata, ["batch", "age"]) - truth) < 0.25 * rms(adata.X - truth)


def test_hcp_removes_a_broad_hidden_factor_unless_the_prior_forbids_it():
    adata, rng = bulk(), np.random.default_rng(0)
    hidden = np.outer(rng.normal(size=adata.n_obs), rng.normal(size=adata.n_vars)).astype(np.float32)
    adata.X += hidden
    assert rms(run("hcp", adata) - adata.layers["truth"]) < 0.6 * rms(hidden)
    assert rms(run("hcp", adata, prior_weight=1) - adata.layers["truth"]) > 0.9 * rms(hidden)


def test_hcp_corrects_held_out_rows_each_on_its_own():
    adata = bulk(n_obs=240, age_effect=1)
    train, test = adata[:180].copy(), adata[180:].copy()
    model = fit_hcp(train.X, read_columns(train.obs, ["batch", "age"]))
    together = model.apply(test.X, read_columns(test.obs, ["batch", "age"]))
    assert rms(together - test.layers["truth"]) < 0.25 * rms(test.X - test.layers["truth"])
    for row in range(5):
        alone = model.apply(test.X[[row]], read_columns(test.obs.iloc[[row]], ["batch", "age"]))
        np.testing.assert_allclose(alone[0], together[row], atol=1e-5)


def test_hcp_leaves_an_unseen_batch_nearly_as_it_is():
    adata = bulk()
    seen, (batch,) = (adata.obs["batch"] != "batch_0").to_numpy(), read_columns(adata.obs, "batch")
    model = fit_hcp(adata.X[seen], [batch.take(seen)])
    assert rms(model.apply(adata.X[~seen], [batch.take(~seen)]) - adata.X[~seen]) < 0.05


@every_method
def test_only_the_named_layer_is_written(method, tmp_path):
    adata = bulk()
    before = adata.copy()
    expected = run(method, adata)
    assert method not in adata.layers
    assert getattr(pp, method)(adata, "batch", key_added="fixed") is None
    np.testing.assert_array_equal(adata.X, before.X)
    pd.testing.assert_frame_equal(adata.obs, before.obs)
    adata.write_h5ad(tmp_path / "out.h5ad")
    written = ad.read_h5ad(tmp_path / "out.h5ad").layers["fixed"]
    assert written.dtype == np.float32
    np.testing.assert_array_equal(written, expected)


@every_method
def test_every_way_to_hold_the_input_gives_one_result(method, tmp_path, monkeypatch):
    adata = bulk()
    expected = run(method, adata)
    adata.write_h5ad(tmp_path / "in.h5ad")
    backed = ad.read_h5ad(tmp_path / "in.h5ad", backed="r")
    getattr(pp, method)(backed, "batch")
    np.testing.assert_array_equal(backed.layers[method], expected)
    adata.layers["sparse"], adata.X = sparse.csc_matrix(adata.X), None
    monkeypatch.setattr(arrays, "BLOCK_VALUES", 7 * adata.n_obs)
    np.testing.assert_allclose(run(method, adata, layer="sparse"), expected, atol=1e-5)


@every_method
@pytest.mark.parametrize("batches", [[None] * 3, ["one", "two", "two"]], ids=["missing", "tiny"])
def test_rows_without_a_usable_batch_keep_their_place(method, batches, caplog):
    adata = bulk()
    adata.obs["batch"] = [*batches, *adata.obs["batch"][3:]]
    result, overall = run(method, adata), adata.X.mean(axis=0)
    pooled = np.sqrt(by_batch(adata[3:], adata.X[3:]).transform("var", ddof=0).mean().to_numpy())
    expected = {"center": adata.X - overall, "standardize": (adata.X - overall) / pooled}.get(method, adata.X)
    np.testing.assert_allclose(result[:3], expected[:3], atol=0.1 if method == "hcp" else 1e-4)
    assert np.ptp(by_batch(adata[3:], result[3:]).mean(), axis=0).mean() < 0.1
    assert "3 of 120 rows" in caplog.text or "their 3 rows" in caplog.text


@every_method
def test_nan_takes_no_part_and_becomes_the_gene_mean(method, caplog):
    adata = bulk()
    complete = run(method, adata)
    gaps = np.random.default_rng(0).random(adata.shape) < 0.1
    gaps[:, 0], gaps[:, 1] = True, adata.obs["batch"] == "batch_0"
    adata.X[gaps] = np.nan
    result = run(method, adata)
    assert (result[:, 0] == 0).all() and np.isfinite(result).all()
    assert rms((result - complete)[~gaps]) < 0.08
    assert rms((result - complete.mean(axis=0))[:, 2:][gaps[:, 2:]]) < 0.05
    assert f"{gaps.sum()} values" in caplog.text


@every_method
def test_constant_genes_stay_finite_and_flat(method):
    adata = bulk()
    codes = adata.obs["batch"].cat.codes.to_numpy()
    adata.X[:, 0], adata.X[:, 1], adata.X[:, 2], adata.X[codes == 0, 3] = 0, 0.1, 0.3 * codes, 5
    result = run(method, adata)
    keeps_scale = method in ("combat", "hcp")
    np.testing.assert_allclose(result[:, :2], keeps_scale * adata.X[:, :2], atol=1e-7)
    np.testing.assert_allclose(result[:, 2], keeps_scale * 0.3, atol=0.02 if method == "hcp" else 1e-6)
    assert np.isfinite(result).all() and np.ptp(result[codes == 0, 3]) < 0.05


@every_method
@pytest.mark.parametrize("case", ["one gene", "all zero", "empty batch"])
def test_degenerate_matrices_lose_their_batch_means(method, case):
    adata = bulk(n_vars=1) if case == "one gene" else bulk()
    if case != "one gene":
        adata.X[(adata.obs["batch"] == "batch_0").to_numpy() | (case == "all zero")] = 0
    before, after = (np.ptp(by_batch(adata, x).mean(), axis=0).mean() for x in (adata.X, run(method, adata)))
    assert after <= 0.35 * before


@every_method
@pytest.mark.parametrize(
    ("confounder", "options", "message"),
    [
        ("bacth", {}, "Nearest names: .'batch'"),
        ([], {}, "No confounder"),
        ("same", {}, "only one level"),
        ("name", {}, "a level per row"),
        ("pair", {}, "None of the 60 batches"),
        ("batch", {"layer": "infinite"}, "1 infinite values.*in genes such as"),
        ("batch", {"layer": "truth", "key_added": "truth"}, "other than the input"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(method, confounder, options, message):
    adata = bulk()
    adata.obs = adata.obs.assign(same="a", name=adata.obs_names, pair=(np.arange(120) // 2).astype(str))
    adata.layers["infinite"] = adata.X.copy()
    adata.layers["infinite"][3, 7] = -np.inf
    with pytest.raises(ValueError, match=message):
        getattr(pp, method)(adata, confounder, **options)
    assert method not in adata.layers


@every_method
def test_a_result_past_the_limit_is_refused(method):
    adata = ad.AnnData(sparse.csr_matrix((20_000, 20_000)))
    with pytest.raises(ValueError, match="the limit is 250,000,000 values"):
        getattr(pp, method)(adata, "batch")


def test_a_design_past_the_limit_is_refused():
    adata = ad.AnnData(np.zeros((30_000, 1)))
    adata.obs["donor"] = pd.Categorical(np.arange(30_000) // 3)
    with pytest.raises(ValueError, match="10,000 levels; the limit"):
        pp.hcp(adata, "donor")


@pytest.mark.parametrize("method", ["center", "standardize", "combat"])
def test_a_continuous_confounder_is_refused_unless_it_is_a_code(method):
    adata = bulk()
    adata.obs["dose"] = adata.obs["batch"].cat.codes + 0.5
    with pytest.raises(ValueError, match="'dose' is continuous"):
        run(method, adata, "dose")
    np.testing.assert_array_equal(run(method, adata, "dose", categorical="dose"), run(method, adata))


@pytest.mark.parametrize("options", [{"n_factors": 0}, {"prior_weight": 0}, {"penalty": np.nan}])
def test_bad_hcp_settings_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}="):
        pp.hcp(bulk(), "batch", **options)
