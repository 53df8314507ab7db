"""The scikit-learn face of `adae.tl.fit` and `adae.tl.transform`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, _safe_indexing, check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from adae import tl
from adae._common import DEFAULT_SEED, Seed, require_key, slot_names
from adae._data.columns import level_name
from adae._model.model import Model, reads_levels
from adae._options import Composition, Loss, Options, Preset, Regime, require_composition
from adae._recipes.fitting import MIN_ROWS
from adae._runtime import Device

#: Columns of `X`, by name or by position.
Columns: TypeAlias = str | int | Sequence[str | int]
RandomState: TypeAlias = Seed | np.random.RandomState

EMBEDDING_KEY = slot_names(None)[0]
LABEL_KEY = "target y"
UNLABELLED = "-1"


@dataclass(repr=False, eq=False)
class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Wraps arrays in an AnnData. A field is a parameter, which is passed on to `tl.fit` by name."""

    # Requested by default: under metadata routing a confounder must not get lost on the way.
    __metadata_request__fit: ClassVar = {"confounder": True, "protect": True, "label": True}
    __metadata_request__transform: ClassVar = {"confounder": True}

    confounder: Columns | None = None
    _: KW_ONLY
    preset: Preset | None = None
    n_latent: int | None = None
    n_clusters: int | None = None
    n_steps: int | None = None
    dropout: float | None = None
    categorical: Columns | None = None
    continuous: Columns | None = None
    normalize: bool | None = None
    device: Device = None
    random_state: RandomState = DEFAULT_SEED

    def fit(
        self, X: Any, y: Any = None, *, confounder: Any = None, protect: Any = None, label: Any = None
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X
            Samples by features: an array, a sparse matrix or a DataFrame. NaN marks a missing value.
        y
            The classes, for METCC. ADAE ignores it.
        confounder
            A value per row, or a column per confounder, where the confounders are not columns of `X`.
        protect, label
            For ADAE, values as in :func:`adae.tl.fit`: a column each to protect, and one of guiding labels.
            :meth:`transform` needs neither.
        """
        self._fit(X, y, confounder, protect, label)
        return self

    def fit_transform(
        self, X: Any, y: Any = None, *, confounder: Any = None, protect: Any = None, label: Any = None
    ) -> np.ndarray:
        """Fit the model as :meth:`fit` does, and return the rows' float32 embedding."""
        return self._fit(X, y, confounder, protect, label)

    def transform(self, X: Any, *, confounder: Any = None) -> np.ndarray:
        """Return the float32 embedding of new rows. An unseen batch is aligned from its rows in `X`.

        Parameters
        ----------
        X
            The columns that :meth:`fit` was given, in the same order.
        confounder
            The new rows' confounders, in the form that :meth:`fit` was given.
        """
        check_is_fitted(self, "model_")
        adata = self._as_anndata(X, confounder, is_fitting=False)
        composition: Composition = getattr(self, "composition", "unknown")
        tl.transform(adata, self.model_, composition=composition, device=self.device)
        return adata.obsm[EMBEDDING_KEY]

    def _fit(self, X: Any, y: Any, confounder: Any, protect: Any, label: Any) -> np.ndarray:
        adata = self._as_anndata(X, confounder, is_fitting=True)
        confounders = list(adata.obs.columns)
        options = self.get_params(deep=False)
        del options["confounder"]
        require_composition(options.pop("composition", "unknown"))
        for kind in ("categorical", "continuous"):
            options[kind] = [k if isinstance(k, str) else self._name(k) for k in _listed(options[kind])]
        rng = options.pop("random_state")
        if isinstance(rng, np.random.RandomState):
            rng = rng.randint(2**31 - 1)
        options |= self._choose_method(adata, y, label)
        protected = _add_columns(adata, protect, "protect")
        tl.fit(adata, confounders, protect=protected, rng=rng, progress=False, **options)
        self.model_ = Model.from_anndata(adata)
        self._n_features_out = adata.obsm[EMBEDDING_KEY].shape[1]
        return adata.obsm[EMBEDDING_KEY]

    def _choose_method(self, adata: AnnData, y: Any, label: Any) -> dict[str, Any]:
        """The keywords that select the method and its label, after adding to `obs` what it needs."""
        raise NotImplementedError

    def _as_anndata(self, X: Any, confounder: Any, *, is_fitting: bool) -> AnnData:
        if not hasattr(X, "columns"):
            X = check_array(X, dtype=None, accept_sparse="csr", ensure_all_finite=False, estimator=self)
        validate_data(self, X, reset=is_fitting, skip_check_array=True)
        positions = list(dict.fromkeys(self._position(key) for key in _listed(self.confounder)))
        features = np.setdiff1d(np.arange(self.n_features_in_), positions)
        if positions and confounder is not None:
            raise ValueError(
                f"The confounder is given twice: as the columns {self.confounder!r} of X, and as an "
                "argument. Keep one."
            )
        if positions:
            obs = pd.DataFrame({self._name(position): _column(X, position) for position in positions})
            X = _safe_indexing(X, features, axis=1)
        else:
            obs = _as_table(X, confounder, "confounder")
            if not is_fitting:
                obs.columns = self._fitted_names(list(obs.columns))
        matrix = check_array(
            X,
            dtype=np.float32,
            accept_sparse="csr",
            ensure_all_finite="allow-nan",
            ensure_min_samples=MIN_ROWS if is_fitting else 1,
            estimator=self,
        )
        var = pd.DataFrame(index=[self._name(position) for position in features])
        return AnnData(matrix, obs.set_axis(pd.RangeIndex(len(obs)).astype(str)), var)

    def _position(self, key: str | int) -> int:
        if isinstance(key, str):
            if not hasattr(self, "feature_names_in_"):
                raise ValueError(f"X has no column names, so {key!r} cannot be found. Give its position.")
            require_key(key, self.feature_names_in_, "the columns of X")
            return list(self.feature_names_in_).index(key)
        if not -self.n_features_in_ <= key < self.n_features_in_:
            raise ValueError(f"X has {self.n_features_in_} columns, so there is none at position {key}.")
        return int(key) % self.n_features_in_

    def _name(self, position: int) -> str:
        position = self._position(position)
        return self.feature_names_in_[position] if hasattr(self, "feature_names_in_") else f"x{position}"

    def _fitted_names(self, given: list[str]) -> list[str]:
        """What the model calls the confounders that `transform` was given."""
        fitted = self.model_.confounders
        if set(given) == set(fitted) or (not given and not reads_levels(self.model_)):
            return given
        if not given:
            raise ValueError(
                f"The model was fitted with the confounders {fitted} and needs them to transform. Pass "
                "confounder=, or make them columns of X and name those in the constructor, which works "
                "in every Pipeline and with every scorer."
            )
        if len(given) == len(fitted) and _unnamed(len(given), "confounder") in (given, fitted):
            return fitted
        raise ValueError(f"The model was fitted with the confounders {fitted}, but is given {given}.")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


@dataclass(repr=False, eq=False, kw_only=True)
class ADAE(_Transformer):
    """An embedding free of confounders, as a scikit-learn transformer. It never uses `y`.

    Without any confounder it is a plain autoencoder.

    Parameters
    ----------
    confounder
        The columns of `X` that hold the confounders, by name or position. They are not features.
    preset, strength, n_latent, n_clusters, n_steps, dropout, variational, regime, normalize, device
        As in :func:`adae.tl.fit`.
    unlabelled
        A value of `protect` or `label` that counts as missing.
    composition
        As in :func:`adae.tl.transform`.
    categorical, continuous
        Confounders to read as that kind, whatever their values suggest.
    random_state
        A seed or a generator.

    Attributes
    ----------
    model_ : adae.Model
        The fitted model, which can be saved or given to :func:`adae.tl.transform`.
    """

    strength: float = Options.strength
    variational: bool = Options.variational
    regime: Regime | None = None
    unlabelled: object = None
    composition: Composition = "unknown"

    def _choose_method(self, adata: AnnData, y: Any, label: Any) -> dict[str, Any]:
        method = "adae" if len(adata.obs.columns) else "autoencoder"
        labels = _add_columns(adata, label, "label")
        if len(labels) > 1:
            raise ValueError(f"label= takes one column, but is given {labels}. Choose one, or join them.")
        return {"method": method, "label": next(iter(labels), None)}


@dataclass(repr=False, eq=False, kw_only=True)
class METCC(_Transformer):
    """Metric learning from the classes in `y`, as a scikit-learn transformer.

    Rows whose `y` is -1, NaN or `None` are unlabelled. The embedding of the training rows has seen their
    labels, so score it on other rows only.

    Parameters
    ----------
    confounder
        The columns of `X` across whose levels rows of one class are drawn together, by name or position.
        They are not features.
    preset, loss, n_latent, n_clusters, n_steps, dropout, normalize, device
        As in :func:`adae.tl.fit`.
    categorical, continuous, random_state
        As in :class:`ADAE`.

    Attributes
    ----------
    model_ : adae.Model
        The fitted model, which can be saved or given to :func:`adae.tl.transform`.
    """

    loss: Loss | None = None

    def _choose_method(self, adata: AnnData, y: Any, label: Any) -> dict[str, Any]:
        if label is not None:
            raise ValueError("METCC takes its labels as y. Leave label= out.")
        if y is None:
            raise ValueError("METCC requires y to be passed, but the target y is None.")
        y = column_or_1d(np.asarray(y, dtype=object), warn=True)
        check_consistent_length(adata.X, y)
        labels = pd.Series(y, adata.obs_names)
        labels = labels.mask(labels.map(level_name) == UNLABELLED).infer_objects()
        # Fractions stay numbers, so that `tl.fit` refuses them as a regression target.
        has_fractions = pd.api.types.is_float_dtype(labels) and (labels.dropna() % 1).any()
        adata.obs[LABEL_KEY] = labels if has_fractions else labels.astype("category")
        return {"method": "metcc", "label": LABEL_KEY}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def _listed(columns: Any) -> list:
    return [] if columns is None else [columns] if np.isscalar(columns) else list(columns)


def _column(X: Any, position: int) -> Any:
    if sparse.issparse(X):
        return X[:, [position]].toarray().ravel()
    return pd.Series(_safe_indexing(X, position, axis=1)).array


def _add_columns(adata: AnnData, values: Any, role: str) -> list[str]:
    """Put `values` in `obs`, and return their names there."""
    table = _as_table(adata.X, values, role).set_axis(adata.obs_names)
    for name in table.columns:
        if name in adata.obs and not adata.obs[name].equals(table[name]):
            raise ValueError(
                f"{role}= and another argument hold different columns named {name!r}. Rename one."
            )
        adata.obs[name] = table[name]
    return list(table.columns)


def _as_table(X: Any, values: Any, role: str) -> pd.DataFrame:
    """The `values` of the rows of `X`, under their own names, or else named after their `role`."""
    check_consistent_length(X, values)
    table = pd.DataFrame(index=range(X.shape[0])) if values is None else pd.DataFrame(values)
    if all(isinstance(name, str) for name in table.columns):
        return table.set_axis(list(table.columns), axis=1)
    return table.set_axis(_unnamed(table.shape[1], role), axis=1)


def _unnamed(n_columns: int, role: str) -> list[str]:
    return [role] if n_columns == 1 else [f"{role}{i}" for i in range(n_columns)]
