"""Labels of a reference, as voters in its embedding, with a confidence calibrated on left-out batches."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from anndata import AnnData
from sklearn.isotonic import IsotonicRegression
from sklearn.neighbors import NearestNeighbors

from adae._common import require_key, slot_names
from adae._data.columns import read_column, without_level
from adae._data.design import Design, joint_levels
from adae._data.groups import group_means, group_sizes, renumber
from adae._data.rows import Rows
from adae._data.sampling import sample_rows
from adae._numerics.linear import cluster_within

VOTING_ROWS, N_VOTERS = 20_000, 15
CALIBRATION_ROWS, PRIOR_ROWS, N_FOLDS = 3000, 1500, 5
ROWS_PER_CENTROID = 4
#: A vote weighs its distance to minus this power, so that a rare label is not outvoted from afar.
SHARPNESS = 6
#: It is also divided by the root of its label's size, up to this many rows. A larger label has voters
#: enough, and is as likely as its size says.
AMPLE_ROWS = 200


@dataclass(frozen=True, eq=False)
class Annotation:
    """Voters at `points`, with `codes` into `levels`. A winner with a vote share is right at its accuracy."""

    name: str
    levels: tuple[str, ...]
    points: np.ndarray
    codes: np.ndarray
    rows_per_voter: int
    vote_shares: np.ndarray
    accuracies: np.ndarray

    @classmethod
    def of(
        cls,
        adata: AnnData,
        label: str,
        design: Design,
        unlabelled: str | None,
        key: str | None,
        rng: np.random.Generator,
    ) -> Annotation:
        require_key(slot_names(key)[0], adata.obsm, "the reference's obsm")
        column = read_column(without_level(adata.obs, [label], unlabelled), label, is_categorical=True)
        if not column.levels:
            raise ValueError(f"No reference row has a value for {label!r}.")
        rows = np.flatnonzero(column.known)
        rows = rows[sample_rows(column.values[rows], VOTING_ROWS, rng)]
        points = Rows(adata.obsm[slot_names(key)[0]]).take(rows)
        codes = column.values[rows]
        line = np.arange(2.0)
        whole = cls(label, column.levels, points, codes, 1, line, line)

        names = [v.name for v in design.variables if v.levels is not None and v.name in adata.obs.columns]
        batches = renumber(
            joint_levels([read_column(adata.obs, name, True) for name in names], adata.n_obs)[rows]
        )
        folds = (batches if batches.any() else np.arange(len(rows))) % N_FOLDS
        shares, is_right = [], []
        for fold in np.unique(folds)[: N_FOLDS * folds.any()]:
            # A label that loses most of its voters with this batch would make the rest look worse.
            left = np.bincount(codes[folds != fold], minlength=len(column.levels))[codes]
            asked = np.flatnonzero(
                (folds == fold) & (left >= np.minimum(group_sizes(codes) / 2, 2 * N_VOTERS))
            )
            if len(asked := rng.permutation(asked)[: CALIBRATION_ROWS * len(asked) // len(rows) + 1]):
                winner, share = replace(whole, points=points[folds != fold], codes=codes[folds != fold]).vote(
                    points[asked]
                )
                shares.append(share)
                is_right.append(winner == codes[asked])
        if not shares:
            return whole
        # Split votes are few and err together within a batch, so their accuracy leans on the share itself.
        prior = np.linspace(0, 1, PRIOR_ROWS)
        curve = IsotonicRegression().fit(np.concatenate([*shares, prior]), np.concatenate([*is_right, prior]))
        return replace(whole, vote_shares=curve.X_thresholds_, accuracies=curve.y_thresholds_)

    def condensed(self, rng: np.random.Generator) -> Annotation:
        """With centroids of a few rows as the voters, so that it holds no row."""
        clusters = cluster_within(self.points, self.codes, ROWS_PER_CENTROID, rng)
        if clusters.max() < 0:
            raise ValueError(f"No value of {self.name!r} has enough rows to be stored without storing a row.")
        codes = group_means(self.codes, clusters).round().astype(int)
        centroids = group_means(self.points, clusters)
        return replace(self, points=centroids, codes=codes, rows_per_voter=ROWS_PER_CENTROID)

    def vote(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's winning code, and the chance that it is right."""
        search = NearestNeighbors(n_neighbors=min(N_VOTERS, len(self.points)), algorithm="brute")
        distances, voters = search.fit(self.points).kneighbors(points)
        votes, weights = self.codes[voters], ((distances[:, :1] + 1e-9) / (distances + 1e-9)) ** SHARPNESS
        weights *= np.bincount(self.codes).clip(max=AMPLE_ROWS // self.rows_per_voter)[votes] ** -0.5
        support = (
            np.einsum("ijk,ik->ij", votes[:, :, None] == votes[:, None], weights)
            / weights.sum(axis=1)[:, None]
        )
        winner = votes[np.arange(len(votes)), support.argmax(axis=1)]
        return winner, np.interp(support.max(axis=1), self.vote_shares, self.accuracies)
