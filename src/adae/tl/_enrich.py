"""`adae.tl.enrich`."""

import os
from pathlib import Path

import pandas as pd
from anndata import AnnData
from scipy.stats import false_discovery_control, norm, t

from adae._common import require_key
from adae._expression.stored import read_attributions
from adae._extras import import_extra
from adae.tl._correct import gene_model

MIN_SET_GENES = 5
# decoupler holds a dense table of genes by sets.
SETS_AT_ONCE = 2000


def enrich(
    adata: AnnData,
    gene_sets: pd.DataFrame | str | os.PathLike[str],
    *,
    min_genes: int = MIN_SET_GENES,
    key: str | None = None,
) -> pd.DataFrame:
    """Find the gene sets that drive each latent dimension, and those that the confounders moved.

    The genes that the model used are ranked, and decoupler's univariate linear model compares each set's
    normal scores with those of the other used genes. Run :func:`attribute` first. Needs decoupler.

    Parameters
    ----------
    adata
        An AnnData with attributions.
    gene_sets
        A table with a row for each set (`source`) and gene (`target`), or the path of a GMT file. Other
        columns, such as weights, are ignored: the rankings have no sign.
    min_genes
        Leave out sets with fewer of the model's genes.
    key
        The `key_added` of the fit.

    Returns
    -------
    A row for each `ranking` (`"latent_0"`, `"latent_1"`, ... and `"moved"`) and `gene_set`, most significant
    first, with `n_genes` tested, the t statistic as `score`, the one-sided `pvalue` for ranking high, and
    `padj`, adjusted by Benjamini and Hochberg's method over the whole table. Writes nothing.
    """
    rankings = _rankings(adata, key)
    members = _members(gene_sets, rankings.index, min_genes)
    decoupler = import_extra("decoupler", "explain")
    # Attributions have a long tail, on which a t test would credit a whole set with one gene's score.
    scores = rankings.rank().apply(lambda ranks: norm.ppf(ranks / (len(ranks) + 1)))
    parts = members.groupby(pd.factorize(members["source"])[0] // SETS_AT_ONCE)
    found = [decoupler.mt.ulm(scores.T, part, tmin=0, empty=False)[0] for _, part in parts]
    statistics = pd.concat(found, axis=1).rename_axis("ranking")
    table = statistics.melt(var_name="gene_set", value_name="score", ignore_index=False).reset_index()
    table.insert(2, "n_genes", table["gene_set"].map(members["source"].value_counts()))
    table["pvalue"] = t.sf(table["score"], len(rankings) - 2)
    table["padj"] = false_discovery_control(table["pvalue"])
    return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)


def _rankings(adata: AnnData, key: str | None) -> pd.DataFrame:
    """The used genes by what they are ranked on."""
    model = gene_model(adata, key)
    attributions, moved = read_attributions(adata, key)
    names = pd.Index(adata.var.get(model.gene_symbols, adata.var_names)).astype(str)
    table = pd.DataFrame(attributions, index=names).add_prefix("latent_")
    if moved is not None:
        table["moved"] = moved
    places = model.genes.places(names)[model.genes.used]
    table = table.iloc[places[places >= 0]].groupby(level=0).max()
    if (table := table.loc[:, table.nunique() > 1]).empty:
        raise ValueError("All genes have the same attribution, so there is no ranking to test.")
    return table


def _members(
    gene_sets: pd.DataFrame | str | os.PathLike[str], genes: pd.Index, min_genes: int
) -> pd.DataFrame:
    """The pairs of set and used gene, for the sets that can be tested."""
    if isinstance(gene_sets, str | os.PathLike):
        gene_sets = _read_gmt(Path(gene_sets).expanduser())
    if not isinstance(gene_sets, pd.DataFrame):
        raise TypeError(
            "gene_sets must be a DataFrame with columns 'source' and 'target', or the path of a GMT file, "
            f"not {type(gene_sets).__name__}."
        )
    for column in ("source", "target"):
        require_key(column, gene_sets.columns, "the columns of gene_sets")
    given = gene_sets[["source", "target"]].dropna().astype(str).drop_duplicates()
    members = given[given["target"].isin(genes)]
    sizes = members.groupby("source")["target"].transform("size")
    if (members := members[(sizes >= min_genes) & (sizes < len(genes))]).empty:
        raise ValueError(
            f"None of the {given['source'].nunique()} gene sets has at least {min_genes}, yet not all, of "
            f"the {len(genes)} used genes. The sets have names like {list(given['target'][:3])}, the model "
            f"{list(genes[:3])}. Use the same species and kind of name, or lower min_genes."
        )
    return members


def _read_gmt(path: Path) -> pd.DataFrame:
    # decoupler's reader splits at spaces too, which breaks names and descriptions that hold one.
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Unpack it, or save it as UTF-8.") from error
    pairs = []
    for number, line in enumerate(lines, start=1):
        fields = [field.strip() for field in line.split("\t")]
        if len(fields) < 2 and line.strip():
            raise ValueError(
                f"Line {number} of {path} has no tab. A GMT line holds a set's name, a description and its "
                "genes, with tabs between them."
            )
        pairs += [(fields[0], gene) for gene in fields[2:] if gene]
    return pd.DataFrame(pairs, columns=["source", "target"])
