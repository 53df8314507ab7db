"""The real data sets inside the package. `data/NOTICE.md` holds their credits."""

from importlib.resources import as_file, files

import numpy as np
from anndata import AnnData, read_h5ad


def pancreas() -> AnnData:
    """Pancreatic islet cells of four humans and two mouse strains: 4,028 cells by 2,000 variable genes.

    Measured and labelled by Baron et al., "A Single-Cell Transcriptomic Map of the Human and Mouse
    Pancreas Reveals Inter- and Intra-cell Population Structure", Cell Systems (2016),
    doi:10.1016/j.cels.2016.08.011, GEO GSE84133. Cut from the sample data of the `came` package 0.1.13
    (MIT licence, copyright 2021 Cynthia). The notices are in `adae/datasets/data`.

    Returns
    -------
    AnnData
        Sparse raw counts in `X`. `obs` has `batch` (donor or strain), `label` (cell type), `species`
        and `total_counts` (over all genes, before the cut).
    """
    return _read("pancreas")


def bladder() -> AnnData:
    """Bladder microarrays whose batches are entangled with the diagnosis: 57 samples by 2,500 probes.

    Measured and labelled by Dyrskjøt et al., "Gene Expression in the Urinary Bladder", Cancer Research
    64, 4040 (2004), doi:10.1158/0008-5472.CAN-03-3620, GEO GSE3167. Cut to the most variable probes from
    the Bioconductor package `bladderbatch` (Artistic License 2.0, copyright 2014-2019 Jeffrey T. Leek).
    The notices are in `adae/datasets/data`.

    Returns
    -------
    AnnData
        Dense log expression in `X`. `obs` has `batch` (five), `label` (Cancer, Normal or Biopsy) and
        `outcome` (the finer diagnosis).
    """
    return _read("bladder")


def _read(name: str) -> AnnData:
    with as_file(files("adae.datasets") / "data" / f"{name}.h5ad") as path:
        adata = read_h5ad(path)
    # Counts are stored as small integers, which overflow in sums.
    adata.X = adata.X.astype(np.float32)
    return adata
