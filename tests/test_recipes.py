"""The blocks of docs/recipes.md, run as they are printed: batches mix, and the structure stays."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from scipy.stats import spearmanr
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from support import annotated, same_share

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"
N_CELLS = 900
BATCH = np.arange(N_CELLS) % 3
#: Shares of a cell's neighbours that are from its own batch. Chance is a third.
MIXED, APART = 0.45, 0.7


def recipes():
    """Each section's code, after the imports that the page begins with."""
    start, *sections = re.split(r"^## ", PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return {
        section.splitlines()[0]: "".join(re.findall(r"```python\n(.*?)```", start + section, re.DOTALL))
        for section in sections
    }


def follow(title, adata):
    names = {"adata": adata}
    exec(compile(recipes()[title], f"{PAGE.name}: {title}", "exec"), names)
    return names


def markers(groups, n_features, height, rng):
    """Log rates in which each group raises an eighth of the features."""
    return height * (rng.random((groups.max() + 1, n_features)) < 0.125)[groups]


def counts(biology, rng, baseline=-1.2):
    """Poisson counts around these log rates, with a batch effect on every feature."""
    shifts = rng.normal(0, 0.5, (3, biology.shape[1]))[BATCH]
    return rng.poisson(np.exp(rng.normal(baseline, 0.5, biology.shape[1]) + biology + shifts)).astype("f4")


def uncorrected(values):
    return PCA(15, random_state=0).fit_transform(np.log1p(100 * values / values.sum(axis=1, keepdims=True)))


def assert_batches_mix(before, after, batch=BATCH):
    assert same_share(before, batch).mean() > APART
    assert same_share(after, batch).mean() < MIXED


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_every_recipe_is_tested_here():
    assert list(recipes()) == [
        "Subclustering",
        "Trajectories",
        "CITE-seq proteins",
        "ATAC",
        "Spatial sections",
    ]


def test_subclustering_finds_states_in_genes_that_were_not_chosen(rng):
    kind, state = rng.integers(2, size=(2, N_CELLS))
    biology = np.c_[markers(kind, 150, 2, rng), markers(state, 150, 1.5, rng) * kind[:, None]]
    adata = annotated(counts(biology, rng), batch=BATCH.astype(str), cell_type=np.where(kind, "T cell", "B"))
    adata.var["highly_variable"] = np.arange(300) < 150
    subset = follow("Subclustering", adata)["subset"]
    assert_batches_mix(uncorrected(subset.X), subset.obsm["X_adae"], subset.obs["batch"])
    assert adjusted_rand_score(state[kind == 1], subset.obs["state"]) > 0.9


def test_pseudotime_follows_time_across_the_batches(rng):
    time = rng.random(N_CELLS)
    biology = 2.5 * np.exp(-np.square((time[:, None] - rng.uniform(-0.2, 1.2, 300)) / 0.2))
    adata = annotated(counts(biology, rng, -2), batch=BATCH.astype(str), is_root=time == time.min())
    follow("Trajectories", adata)
    assert_batches_mix(uncorrected(adata.X), adata.obsm["X_adae"])
    assert spearmanr(time, adata.obs["pseudotime"]).statistic > 0.95


def test_the_joint_embedding_holds_what_only_genes_or_only_proteins_show(rng):
    by_genes, by_proteins = rng.integers(2, size=(2, N_CELLS))
    adata = annotated(counts(markers(by_genes, 200, 2, rng), rng), batch=BATCH.astype(str))
    adata.obsm["protein"] = counts(markers(by_proteins, 40, 1.5, rng), rng, 2.5)
    follow("CITE-seq proteins", adata)
    assert_batches_mix(adata.obsm["protein_clr"], adata.obsm["X_joint"])
    assert same_share(adata.obsm["X_rna"], by_proteins).mean() < 0.6
    assert same_share(adata.obsm["X_protein"], by_genes).mean() < 0.6
    assert same_share(adata.obsm["X_joint"], 2 * by_genes + by_proteins).mean() > 0.95


def test_atac_types_stay_and_depth_and_batches_go(rng):
    kind, log_depth = rng.integers(4, size=N_CELLS), rng.normal(0, 0.4, N_CELLS)
    peaks = counts(markers(kind, 3000, 1.5, rng) + log_depth[:, None], rng, -3)
    adata = annotated(sparse.csr_matrix(peaks), batch=BATCH.astype(str))
    follow("ATAC", adata)
    assert_batches_mix(adata.obsm["X_lsi"], adata.obsm["X_adae"])
    assert same_share(adata.obsm["X_adae"], kind).mean() > 0.95
    assert np.abs(np.corrcoef(log_depth, adata.obsm["X_adae"].T)[0, 1:]).max() < 0.5


def test_spatial_domains_span_sections_that_lie_differently(rng):
    place = np.column_stack(np.divmod(np.arange(N_CELLS) // 3, 10))
    # The three layers come in another order in each section, so averaging across sections would mix them.
    layer = (place[:, 0] // 10 + BATCH) % 3
    adata = annotated(counts(markers(layer, 200, 0.9, rng), rng), section=BATCH.astype(str))
    adata.obsm["spatial"] = place.astype(float)
    follow("Spatial sections", adata)
    assert_batches_mix(uncorrected(adata.X), adata.obsm["X_adae"])
    assert adjusted_rand_score(layer, adata.obs["domain"]) > 0.9
