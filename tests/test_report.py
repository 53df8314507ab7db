from base64 import b64decode
from html.parser import HTMLParser

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pytest

import adae
from adae._data.columns import read_column
from adae._report import tables

COLUMN, LEVEL, KEY = '<u>site & "lab"', "<script>alert(1)</script>", '<i title="x">{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def fitted():
    adata = adae.datasets.simulate("bulk", n_obs=80, n_vars=60, n_batches=2)
    adata.obs[COLUMN] = adata.obs["batch"].cat.rename_categories([LEVEL, "Zürich"])
    adae.tl.fit(adata, COLUMN, n_steps=20, key_added=KEY, progress=False)
    return adata


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")


def test_the_page_is_self_contained_and_names_stay_text(fitted, tmp_path):
    slots, figures = repr(fitted), plt.get_fignums()
    adae.report(fitted, tmp_path / "page.html", label="label", key=KEY)
    page = Page(tmp_path / "page.html")
    assert not page.tags & {"script", "u", "i", "link"}
    assert {COLUMN, LEVEL, KEY, "Zürich", "PCA of X", "n_latent", adae.__version__} <= set(page.texts)
    assert len(page.links) == 3
    for link in page.links:
        assert b64decode(link.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")
    audit = adae.tl.audit(fitted, COLUMN, label="label", use_rep=KEY).iloc[0]
    assert {f"Verdict: {audit['verdict']}", audit["reason"]} <= set(page.texts)
    assert not any(name in text for name in fitted.obs_names for text in page.texts)
    assert repr(fitted) == slots and plt.get_fignums() == figures


def test_backed_data_with_two_confounders_a_peer_and_attributions(fitted, tmp_path):
    adata = fitted.copy()
    adata.obsm["X_pca"] = adata.X[:, :10].copy()
    adata.varm[f"{KEY}_attribution"] = np.ones((60, 5))
    adata.write_h5ad(tmp_path / "data.h5ad")
    backed = anndata.read_h5ad(tmp_path / "data.h5ad", backed="r")
    adae.report(backed, tmp_path / "page.html", confounder=["batch", "age"], key=KEY, use_rep="truth")
    backed.file.close()
    page = Page(tmp_path / "page.html")
    assert {"X_pca", "truth", "leakage[age]", "All rows"} <= set(page.texts)


def test_each_population_has_its_audit_and_its_genes(tmp_path):
    adata = adae.datasets.simulate("bulk", n_obs=240, n_vars=60, n_labels=3)
    adata.obs["kind"] = np.array(["plain", LEVEL, "low"])[np.arange(240) % 3]
    adata.var_names = [COLUMN, *adata.var_names[1:]]
    adata.X[1::3, :5] += 4
    adata.X[2::3, 5:10] -= 4
    adae.tl.fit(adata, "batch", progress=False)
    adae.report(adata, tmp_path / "page.html", label="kind")
    page = Page(tmp_path / "page.html")
    texts = [text for text in page.texts if text.strip()]
    labels, genes = texts[texts.index("Labels") :], texts[texts.index("Genes") :]
    audit = adae.tl.audit(adata, "batch", label="kind", use_rep="X_adae", by_label=True).loc["X_adae"]
    for name, markers in {LEVEL: adata.var_names[:5], "low": adata.var_names[5:10]}.items():
        assert set(genes[genes.index(name) + 1].split(", ")[:5]) == set(markers)
        row = labels[labels.index(name) + 1 :][:7]
        assert (row[0], row[3], row[6]) == ("80", f"{audit['separation'][name]:.2f}", audit["verdict"][name])
    assert not page.tags & {"script", "u"}


def test_a_population_without_a_baseline_says_why_it_has_no_genes(fitted):
    table = tables.genes(fitted, read_column(fitted.obs, "batch"), KEY, 0)
    assert [row[1][:11] for row in table.rows] == ["Not listed."] * 2


def test_a_continuous_label_is_shown_by_its_quartiles(fitted, tmp_path):
    adae.report(fitted, tmp_path / "page.html", label="age", key=KEY)
    lowest = np.sort(fitted.obs["age"])[:20]
    assert Page(tmp_path / "page.html").texts.count(f"Q1: {lowest[0]:.4g} to {lowest[-1]:.4g}") == 3


def test_the_design_counts_rows_and_says_what_it_leaves_out(fitted, monkeypatch):
    adata = fitted[:7].copy()
    adata.obs["site"], adata.obs["kind"] = ["s10", "s10", "s2", "s2", "s2", "s1", None], list("abaabab")
    monkeypatch.setattr(tables, "MAX_LEVELS", 2)
    table = tables.design(adata, read_column(adata.obs, "site"), read_column(adata.obs, "kind"))
    assert table.header == ["site", "All", "a", "b"]
    assert table.rows == [["s2", "3", "2", "1"], ["s10", "2", "1", "1"]]
    assert "2 of 3 levels" in table.caption and "1 rows have no value" in table.caption


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("page.html", {"key": KEY, "use_rep": "absent"}, "'absent' is not in obsm"),
        ("page.html", {"key": KEY, "label": COLUMN}, "both a confounder and the label"),
        ("page.html", {"key": KEY, "label": ["a", "b"]}, "Name one obs column"),
        ("page.html", {}, "Run adae.tl.fit"),
        ("data.h5ad", {"key": KEY}, "does not end in .html"),
    ],
)
def test_a_refusal_keeps_the_earlier_file(fitted, tmp_path, name, options, message):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(ValueError, match=message):
        adae.report(fitted, tmp_path / name, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
