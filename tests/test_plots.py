from io import BytesIO
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib import rcParams
from matplotlib.colors import to_hex
from sklearn.decomposition import PCA

import adae
from adae._data.columns import Column
from adae.pl import _compare, _training
from adae.pl._compare import draw_rows

AWKWARD = ["$\\nonsense$", "_first"]


@pytest.fixture(scope="module")
def fitted():
    adata = adae.datasets.simulate("bulk", n_obs=200, n_vars=60, n_batches=2)
    adata.obs["batch"] = adata.obs["batch"].cat.rename_categories(AWKWARD)
    adae.tl.fit(adata, "batch", n_steps=20, progress=False)
    return adata


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture
def adata(fitted, monkeypatch):
    """With the first two dimensions as the layout, so that each point can be traced to its row."""
    monkeypatch.setattr(_compare, "_pca", lambda points: points[:, :2])
    return fitted.copy()


def legend_texts(ax):
    ax.figure.savefig(BytesIO(), dpi=30)  # a name read as a formula fails here
    return [text.get_text() for text in ax.get_legend().get_texts()]


def row_names(ax):
    ax.figure.savefig(BytesIO(), dpi=30)
    return [text.get_text() for text in ax.get_yticklabels()]


@pytest.mark.parametrize("n_dimensions", [1, 6])
def test_a_few_hundred_rows_are_drawn_by_their_principal_components(fitted, n_dimensions):
    adata = fitted.copy()
    points = adata.obsm["other"] = adata.X[:, :n_dimensions]
    before, after = adae.pl.compare(adata, "batch", key="other", show=False).axes
    expected = PCA().fit_transform(np.hstack([points, np.zeros((200, 1))]))[:, :2]
    drawn = np.asarray(after.collections[0].get_offsets())
    np.testing.assert_allclose(np.sort(abs(drawn), axis=0), np.sort(abs(expected), axis=0), atol=1e-3)
    assert "PCA" in before.get_xlabel()


def test_compare_draws_umaps_and_changes_nothing(fitted, monkeypatch):
    monkeypatch.setattr(_compare, "MIN_UMAP_ROWS", 200)
    settings, state, slots = dict(rcParams), np.random.get_state()[1].copy(), repr(fitted)  # noqa: NPY002
    before, after = adae.pl.compare(fitted, show=False).axes
    assert legend_texts(after) == AWKWARD and before.get_xlabel() == "UMAP"

    def batch_gap(ax):
        points, colours = ax.collections[0].get_offsets(), ax.collections[0].get_facecolors()
        first = (colours == colours[0]).all(axis=1)
        return np.linalg.norm(points[first].mean(0) - points[~first].mean(0)) / np.linalg.norm(points.std(0))

    assert batch_gap(after) < 0.5 < batch_gap(before)
    assert repr(fitted) == slots and dict(rcParams) == settings
    assert np.array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_each_row_has_its_stored_colour_and_missing_ones_are_grey(adata):
    adata.obs["kind"] = pd.Categorical(["b", "a", None, "a"] * 50, ["b", "unused", "a"])
    adata.uns["kind_colors"] = ["#ff0000", "#00ff00", "#0000ff"]
    adata.obsm["X_pca"] = np.arange(400.0).reshape(200, 2)
    before, after = adae.pl.compare(adata, "kind", show=False).axes
    missing, known = before.collections
    drawn = {
        int(x) // 2 % 4: to_hex(c)
        for (x, _), c in zip(known.get_offsets(), known.get_facecolors(), strict=True)
    }
    assert drawn == {0: "#ff0000", 1: "#0000ff", 3: "#0000ff"}
    assert len(missing.get_offsets()) == 50
    assert legend_texts(after) == ["b", "a", "missing"]


def test_a_continuous_colour_has_one_scale(adata):
    adata.obs.loc[adata.obs_names[:10], "age"] = np.nan
    figure = adae.pl.compare(adata, "age", show=False)
    for ax in figure.axes[:2]:
        assert ax.collections[1].get_clim() == (adata.obs["age"].min(), adata.obs["age"].max())
        assert len(ax.collections[0].get_offsets()) == 10


def test_fifty_batches_are_named_inside_the_figure(adata):
    adata.obs["donor"] = [f"donor {i % 50}" for i in range(200)]
    figure = adae.pl.compare(adata, "donor", show=False)
    ax = figure.axes[1]
    assert legend_texts(ax) == [f"donor {i}" for i in range(50)]
    assert len(np.unique(ax.collections[0].get_facecolors(), axis=0)) == 50
    figure.draw_without_rendering()
    assert all(figure.bbox.contains(*corner) for corner in ax.get_legend().get_window_extent().corners())


def test_the_sample_is_bounded_and_keeps_a_rare_batch(adata):
    figure = adae.pl.compare(adata, max_rows=40, show=False)
    assert [len(ax.collections[0].get_offsets()) for ax in figure.axes] == [40, 40]
    batch = Column("batch", (np.arange(100_000) < 3).astype(np.int32), ("common", "rare"))
    rows = draw_rows(100_000, [batch], 100, np.random.default_rng(0))
    assert len(set(rows)) == 100 and list(rows[:3]) == [0, 1, 2]


def test_axes_are_used_or_divided(adata, monkeypatch):
    figure, axes = plt.subplots(1, 3)
    assert adae.pl.compare(adata, ax=axes[:2], show=False) is figure
    assert [len(ax.collections) for ax in axes] == [1, 1, 0]
    with pytest.raises(ValueError, match="2 panels, but ax= holds 3"):
        adae.pl.compare(adata, ax=axes, show=False)
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(True))
    assert adae.pl.compare(adata, ax=axes[2]) is None
    assert shown == [True] and len(figure.axes) == 4 and len(plt.get_fignums()) == 1


def drawn_history(history, adata, monkeypatch):
    monkeypatch.setattr(_training, "read_model", lambda *_: SimpleNamespace(history=history))
    (ax,) = adae.pl.training(adata, show=False).axes
    return ax


def test_training_draws_the_stored_losses(adata, monkeypatch):
    ax = drawn_history({"joint": {"early": np.arange(4.0), "late": np.ones(2)}}, adata, monkeypatch)
    assert legend_texts(ax) == ["early", "late"]
    assert [line.get_xydata().tolist() for line in ax.lines] == [
        [[1, 0], [2, 1], [3, 2], [4, 3]],
        [[3, 1], [4, 1]],
    ]


@pytest.mark.parametrize("history", [{}, {"joint": {}}, {"joint": {"loss": np.empty(0)}}])
def test_training_says_when_there_were_no_steps(adata, monkeypatch, history):
    assert "no training steps" in drawn_history(history, adata, monkeypatch).texts[0].get_text()


def test_audit_draws_the_scores_that_exist(adata):
    adata.obsm[AWKWARD[0]] = adata.X[:, :5]
    table = adae.tl.audit(adata, "batch", use_rep=[AWKWARD[0], "X_adae"])
    (ax,) = adae.pl.audit(table, show=False).axes
    assert [bar.get_width() for bar in ax.patches] == [*table["leakage"], *table["structure_kept"]]
    assert legend_texts(ax)[0] == f"{AWKWARD[0]}: under-corrected"


def test_generalization_has_a_panel_for_each_label(adata):
    table = adae.tl.generalization(adata, "batch", ["label", "age"], methods="pca", n_seeds=1, progress=False)
    axes = adae.pl.generalization(table, show=False).axes
    for ax, label in zip(axes, ["label", "age"], strict=True):
        assert row_names(ax) == AWKWARD
        assert list(ax.lines[1].get_xdata()) == list(table["external"][table["label"] == label])


def test_tradeoff_joins_strengths_and_rings_the_best():
    table = pd.DataFrame(
        {"n_latent": [8, 8, 16], "strength": [1, 0, 1], "leakage": [0.1, 0.9, 0.3], "signal": [0.7, 0.8, 0.6]}
    ).assign(n_clusters=50, dropout=0.0, best=[True, False, False])
    (ax,) = adae.pl.tradeoff(table, show=False).axes
    assert [list(line.get_xdata()) for line in ax.lines] == [[0.9, 0.1], [0.3], [0.1]]
    assert legend_texts(ax) == ["n_latent=8", "n_latent=16", "best, at strength 1"]
    (ax,) = adae.pl.tradeoff(table.assign(leakage=np.nan), show=False).axes
    assert [bar.get_width() for bar in ax.patches] == [0.7, 0.8, 0.6]


def test_tradeoff_has_error_bars():
    table = pd.DataFrame(
        {"leakage": [0.5], "signal": 0.75, "leakage_sd": 0.25, "signal_sd": 0.125, "best": True}
    )
    table = table.assign(n_latent=8, n_clusters=50, dropout=0.0, strength=1)

    def bars(table):
        (ax,) = adae.pl.tradeoff(table, show=False).axes
        return [segment.tolist() for lines in ax.collections for segment in lines.get_segments()]

    assert bars(table) == [[[0.5, 0.625], [0.5, 0.875]], [[0.25, 0.75], [0.75, 0.75]]]
    assert bars(table.assign(leakage=np.nan)) == [[[0.625, 0], [0.875, 0]]]


def test_attribution_ranks_the_genes(adata):
    adata.var_names = [*adata.var_names[:-2], *AWKWARD]
    adata.varm["adae_attribution"] = np.arange(180.0).reshape(60, 3)
    adata.var["adae_moved"] = np.linspace(1, 0, 60)
    driving, moved, _ = adae.pl.attribution(adata, n_genes=2, show=False).axes
    assert row_names(driving) == AWKWARD[::-1]
    assert row_names(moved) == ["gene_0", "gene_1"]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda adata: adae.pl.compare(adata, "bach"), "Nearest names.*batch"),
        (lambda adata: adae.pl.compare(adata, key="other"), "Run adae.tl.fit"),
        (lambda adata: adae.pl.compare(adata[:3]), "only 3"),
        (lambda adata: adae.pl.compare(adata, max_rows=0), "max_rows"),
        (lambda adata: adae.pl.attribution(adata), "Run adae.tl.attribute"),
        (lambda adata: adae.pl.audit(adata), "table that adae.tl.audit returns"),
        (lambda adata: adae.pl.tradeoff(adata.obs), "lacks the columns"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_no_figure(adata, draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw(adata)
    assert not plt.get_fignums()
