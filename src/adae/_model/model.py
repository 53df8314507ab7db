"""The fitted model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from anndata import AnnData

from adae._common import DEFAULT_SEED, Keys, as_list, option, slot_names
from adae._data.design import Design
from adae._data.genes import Genes
from adae._data.rows import Block
from adae._mapping.annotation import Annotation
from adae._mapping.novelty import Reference
from adae._model import files, format2
from adae._options import Settings
from adae._stages.base import Slots, Stage, apply, unwrapped
from adae._stages.encoder import Encoder
from adae._stages.projection import Projection
from adae._train.loop import History
from adae._train.networks import Network


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Model:
    """A fitted model: all that :func:`adae.tl.transform` needs, and no row of the training data.

    Get one from :meth:`from_anndata` or :meth:`load`. `method`, `settings` and `history` say how it was
    fitted; the other fields are not public.
    """

    method: str
    settings: Settings
    genes: Genes
    stages: tuple[Stage, ...]
    design: Design = field(default_factory=Design)
    history: History = field(default_factory=dict)
    reference: Reference | None = None
    annotations: tuple[Annotation, ...] = ()
    labels: tuple[str, ...] = ()
    continuous_labels: tuple[str, ...] = ()
    unlabelled: str | None = None
    fingerprints: np.ndarray | None = None
    gene_symbols: str | None = None
    layer: str | None = None
    obsm: str | None = None

    def __repr__(self) -> str:
        return (
            f"Model(method={self.method!r}, recipe={self.settings.recipe!r}, confounders={self.confounders}, "
            f"n_genes={len(self.genes.used)}, n_latent={self.settings.n_latent})"
        )

    @property
    def confounders(self) -> list[str]:
        """The names of the `obs` columns that were removed."""
        return [variable.name for variable in self.design.variables]

    @classmethod
    def from_anndata(cls, adata: AnnData, *, key: str | None = None, labels: Keys | None = None) -> Model:
        """The model that :func:`adae.tl.fit` left in `adata.uns`; `key` is that call's `key_added`.

        The model also carries the `obs` columns named in `labels`, as centroids of a few rows each, so that
        :func:`adae.tl.transfer_labels` needs no AnnData.
        """
        name = slot_names(key)[1]
        if name not in adata.uns:
            raise ValueError(
                f"There is no model in uns[{name!r}]. Run adae.tl.fit first, or give its key_added as "
                f"{option('key')}."
            )
        model = cls.from_dict(adata.uns[name], source=f"uns[{name!r}]")
        rng = np.random.default_rng(DEFAULT_SEED)
        added = [
            Annotation.of(adata, label, model.design, model.unlabelled, key, rng).condensed(rng)
            for label in as_list(labels)
        ]
        return replace(model, annotations=tuple({a.name: a for a in (*model.annotations, *added)}.values()))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, key: str | None = None) -> Model:
        """Read a file that :meth:`save` wrote, or only the model of a fitted h5ad file or zarr folder."""
        return cls.from_dict(files.read(path, slot_names(key)[1]), source=str(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HDF5 file. Only a model file is ever replaced, and only once the new one is complete."""
        files.write(path, self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """The stored form: nested dicts of arrays and scalars."""
        return format2.write(self)

    @classmethod
    def from_dict(cls, stored: Any, *, source: str = "The mapping") -> Model:
        """The inverse of :meth:`to_dict`; `source` names the value in error messages."""
        return cls(**format2.read(stored, source))


def projection(model: Model) -> Projection:
    assert isinstance(model.stages[0], Projection)
    return model.stages[0]


def network(model: Model) -> Network:
    return next(stage.network for stage in unwrapped(model.stages) if isinstance(stage, Encoder))


def reads_levels(model: Model) -> bool:
    """METCC, the published encoder and a plain autoencoder need no confounder to embed a row."""
    return any(stage.reads_levels for stage in model.stages)


def share_a_space(one: Model, other: Model) -> bool:
    return np.array_equal(network(one).weights[0], network(other).weights[0])


def embed_block(model: Model, device: torch.device, values: Block, *confounders: np.ndarray) -> np.ndarray:
    """`confounders` are in the model's design."""
    embedding = (
        apply(model.stages, values, Slots.of(model.design, confounders, values.shape[0], device))
        .cpu()
        .numpy()
    )
    if not np.isfinite(embedding.sum()):
        raise FloatingPointError(
            "The embedding is not finite; nothing was written. Check the input for extreme values."
        )
    return embedding


def judged_genes(model: Model, values: Block, confounders: Sequence[np.ndarray]) -> Block:
    """The genes in which novelty is judged: a cohort's adjusted ones, and others as they are."""
    if not (first := projection(model)).reads_levels:
        return values
    return first.deviations(values, Slots.of(model.design, confounders, values.shape[0])).numpy()
