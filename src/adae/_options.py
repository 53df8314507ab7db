"""The options of a fit, in one table that `tl.fit`, the evaluation functions and the command all read.

It imports no torch, so that `adae --help` stays quick.
"""

from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Literal, TypeAlias, get_args

from adae._common import option, require_count

Method: TypeAlias = Literal["adae", "autoencoder", "metcc"]
Preset: TypeAlias = Literal["paper"]
Regime: TypeAlias = Literal["cells", "cohort"]
Loss: TypeAlias = Literal["triplet", "contrastive"]
Composition: TypeAlias = Literal["unknown", "reference"]

MAX_STRENGTH = 10


def require_choice(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, not {value!r}.")


def require_composition(value: object) -> None:
    require_choice("composition", value, get_args(Composition))


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the caller asked for. `None` leaves a setting to the recipe.

    Parameters
    ----------
    method
        adae, autoencoder (no correction) or metcc (learns from the label).
    preset
        'paper' gives the method's published network, loss and schedule.
    regime
        cells or cohort, to overrule the choice made from the data.
    strength
        How hard to correct; 0 is not at all.
    n_latent
        Dimensions of the embedding.
    n_clusters
        Gene clusters; by default none for cells.
    n_steps
        Training steps.
    dropout
        Dropout rate of the hidden layers.
    loss
        For METCC, triplet or contrastive.
    variational
        Train a variational autoencoder.
    normalize
        Whether to scale rows to one total and log them. By default, where they look like counts.
    """

    method: Method = "adae"
    preset: Preset | None = None
    regime: Regime | None = None
    strength: float = 1.0
    n_latent: int | None = None
    n_clusters: int | None = None
    n_steps: int | None = None
    dropout: float | None = None
    loss: Loss | None = None
    variational: bool = False
    normalize: bool | None = None

    def __post_init__(self) -> None:
        for name, allowed in (
            ("method", get_args(Method)),
            ("preset", (None, *get_args(Preset))),
            ("regime", (None, *get_args(Regime))),
            ("loss", (None, *get_args(Loss))),
            ("variational", (False, True)),
            ("normalize", (None, False, True)),
        ):
            require_choice(name, getattr(self, name), allowed)
        for name in ("n_latent", "n_clusters", "n_steps"):
            if (value := getattr(self, name)) is not None:
                require_count(name, value, 1)
        if not (isinstance(self.strength, Real) and 0 <= self.strength <= MAX_STRENGTH):
            raise ValueError(f"strength must be from 0 to {MAX_STRENGTH}, not {self.strength!r}.")
        if self.dropout is not None and not (isinstance(self.dropout, Real) and 0 <= self.dropout < 1):
            raise ValueError(f"dropout must be at least 0 and under 1, not {self.dropout!r}.")
        metcc = option("method", "metcc")
        if self.loss is not None and self.method != "metcc":
            raise ValueError(f"{option('loss')} chooses between METCC's losses. Add {metcc} or leave it out.")
        if self.variational and self.method == "metcc":
            raise ValueError(f"{option('variational', True)} needs an autoencoder, which {metcc} lacks.")
        if self.regime is not None and not self.has_regime:
            raise ValueError(
                f"{option('regime')} applies neither to {option('preset', 'paper')} nor to {metcc}. "
                "Leave it out."
            )

    @property
    def has_regime(self) -> bool:
        return self.preset is None and self.method != "metcc"


@dataclass(frozen=True)
class Settings:
    """The options as a fit settled them. `erased` says whether the levels' means were projected out first."""

    recipe: str
    n_latent: int
    n_steps: int
    n_clusters: int | None = None
    dropout: float = 0.0
    strength: float = 1.0
    variational: bool = False
    loss: str | None = None
    erased: bool = False

    def overruled_by(self, options: Options) -> "Settings":
        given = {field.name: getattr(options, field.name, None) for field in fields(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})

    @property
    def share_removed(self) -> float:
        """How much of each estimated effect is subtracted. Strength beyond 1 acts on the adversary."""
        return min(self.strength, 1.0)
