"""From scores to plain words."""

from typing import NamedTuple

import numpy as np

from adae._common import option
from adae._metrics.probes import Leakage

MAX_ENTANGLEMENT = 0.9
# The same effect on two scales: two groups whose means lie about two thirds of a standard deviation apart.
MAX_CATEGORICAL_LEAKAGE, MAX_CONTINUOUS_LEAKAGE = 0.25, 0.1
MAX_LABEL_LOSS = 0.4
MIN_STRUCTURE_KEPT = 0.3
MAX_NAMED = 5


class Evidence(NamedTuple):
    """What is known of one confounder. `where` says in words among which rows `leakage` was measured.

    `entanglement` is NaN where it decides nothing: without a label, or with several levels nested in each.
    """

    name: str
    is_categorical: bool
    entanglement: float
    leakage: Leakage
    where: str

    @property
    def limit(self) -> float:
        return MAX_CATEGORICAL_LEAKAGE if self.is_categorical else MAX_CONTINUOUS_LEAKAGE

    def __str__(self) -> str:
        value, low, high = self.leakage
        return f"the leakage of {self.name!r}{self.where} is {value:.2f} ({low:.2f} to {high:.2f})"


class Loss(NamedTuple):
    """The share of its separation that a label lost. A doubtful one may be chance among few donors."""

    name: str
    share: float
    is_doubtful: bool

    def __str__(self) -> str:
        return f"{self.name} lost {self.share:.0%} of its separation"


def judge(confounders: list[Evidence], structure: float, losses: list[Loss]) -> dict[str, str]:
    """The verdict of the first rule that applies, and the findings of all that do as the reason."""
    findings = [
        ("cannot be separated", f"{c.name!r} and the label all but fix each other "
         f"(entanglement {c.entanglement:.2f}), so removing one removes the other")
        for c in confounders
        if c.entanglement >= MAX_ENTANGLEMENT
    ]  # fmt: skip
    if findings:
        return _worded(findings)
    losses = sorted((loss for loss in losses if loss.share > MAX_LABEL_LOSS), key=lambda loss: -loss.share)
    lost = [loss for loss in losses if not loss.is_doubtful]
    findings = [("over-corrected", str(loss)) for loss in lost[:MAX_NAMED]]
    if len(lost) > MAX_NAMED:
        findings.append(("over-corrected", f"{len(lost) - MAX_NAMED} more labels lost much of theirs"))
    leaking = [c for c in confounders if c.leakage.value > c.limit and c.leakage.low > 0]
    findings += [("under-corrected", f"{c}, above the limit of {c.limit}") for c in leaking]
    if structure < MIN_STRUCTURE_KEPT:
        findings.append(("over-corrected", f"little structure inside batches is left ({structure:.2f})"))
    findings += [
        ("cannot be separated", f"too few rows{c.where} share or differ in {c.name!r} to measure its effect")
        for c in confounders
        if np.isnan(c.leakage.value)
    ]
    findings += [
        ("inconclusive", f"{c}, and the rows are too few to tell that from the limit of {c.limit}")
        for c in confounders
        if c not in leaking and (c.leakage.value > c.limit or c.leakage.high > 2 * c.limit)
    ]
    doubtful = [loss for loss in losses if loss.is_doubtful][:MAX_NAMED]
    findings += [
        ("inconclusive", f"{loss}, which so few batches may have had by chance") for loss in doubtful
    ]
    if np.isnan(structure):
        needs = f"the uncorrected data (X, X_pca or {option('reference')}) and several rows of one batch"
        findings.append(("inconclusive", f"whether biology was lost cannot be told without {needs}"))
    worst = max(confounders, key=lambda c: c.leakage.value / c.limit)
    return _worded(findings or [("fine", f"no clear fault was found: {worst}")])


def _worded(findings: list[tuple[str, str]]) -> dict[str, str]:
    text = "; ".join(text for _, text in findings)
    return {"verdict": findings[0][0], "reason": f"{text[0].upper()}{text[1:]}."}
