"""`adae.pl.training`."""

import numpy as np
from anndata import AnnData
from matplotlib.figure import Figure

from adae._metrics.fits import read_model
from adae.pl._colours import palette
from adae.pl._figure import Target, finish, legend, panels, tidy


def training(
    adata: AnnData, *, key: str | None = None, ax: Target = None, show: bool | None = None
) -> Figure | None:
    """Draw each term of the loss over the training steps, a panel for each phase.

    Parameters
    ----------
    adata, key
        Fitted or transformed rows, and the `key_added` of the fit.
    ax, show
        As in :func:`compare`: the figure is returned unless it is shown.
    """
    history = read_model(adata, key).history
    history = {phase: losses for phase, losses in history.items() if any(map(len, losses.values()))}
    if not history:
        panel = panels(ax, 1, 1, (6, 0.6)).item()
        panel.text(0, 0.5, "This fit took no training steps, so there are no losses to draw.")
        panel.set_axis_off()
        return finish(panel, show)
    # A stored model has its phases in alphabetical order.
    phases = sorted(history, key=lambda phase: ("validation" not in history[phase], phase == "joint"))
    terms = sorted({term for losses in history.values() for term in losses})
    colours = dict(zip(terms, palette(len(terms)), strict=True))
    lines = {}
    (row,) = panels(ax, 1, len(phases), (3.2 * len(phases) + 3.6, 3.4))
    for panel, phase in zip(row, phases, strict=True):
        n_steps = max(map(len, history[phase].values()))
        for term, values in history[phase].items():
            # Validation is checked once an epoch. Any other short term joined late.
            first = n_steps / len(values) if term == "validation" else n_steps - len(values) + 1
            steps, marker = np.linspace(first, n_steps, len(values)), "o" if len(values) == 1 else ""
            (lines[term],) = panel.plot(steps, values, color=colours[term], linewidth=1.3, marker=marker)
        panel.set(title=f"{phase.capitalize()} phase", xlabel="Step")
        panel.set_ylim(bottom=0)
        tidy(panel, "y")
    row[0].set_ylabel("Loss")
    legend(row[-1], [(lines[term], term) for term in terms])
    return finish(row[0], show)
