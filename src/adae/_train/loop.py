"""The one training loop. A method is a list of phases, each with its loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from adae._runtime import advance

#: The loss to minimise, and the terms to record.
StepResult: TypeAlias = tuple[Tensor, dict[str, Tensor]]
#: Phase, then term, then one value per step.
History: TypeAlias = dict[str, dict[str, np.ndarray]]

PATIENCE = 10
WARM_UP_STEPS = 10


class Optimizer:
    """Adam through torch's functional form: the class imports the compiler, which costs seconds."""

    def __init__(self, parameters: list[Tensor], learning_rate: float, memory: float = 0.999) -> None:
        self.parameters, self.learning_rate, self._memory = parameters, learning_rate, memory
        self._moments = [[torch.zeros_like(p) for p in parameters] for _ in range(2)]
        self._steps = [p.new_zeros(()) for p in parameters]

    def step(self, loss: Tensor, rate_share: float = 1.0) -> None:
        gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True, materialize_grads=True)
        with torch.no_grad():
            adam(
                self.parameters,
                [gradient.contiguous() for gradient in gradients],
                self._moments[0],
                self._moments[1],
                [],
                self._steps,
                fused=self.parameters[0].device.type != "mps",
                amsgrad=False,
                beta1=0.9,
                beta2=self._memory,
                lr=self.learning_rate * rate_share,
                weight_decay=0,
                eps=1e-8,
                maximize=False,
            )


@dataclass(frozen=True)
class Phase:
    """`n_steps` updates by `loss(step)`.

    `rival` is a phase run in full after each step. With `validation`, checked every `epoch` steps, the
    phase ends once that loss stops falling, and the best parameters are restored.
    """

    name: str
    n_steps: int
    loss: Callable[[int], StepResult]
    optimizer: Optimizer
    anneal: bool = False
    rival: Phase | None = None
    validation: Callable[[], Tensor] | None = None
    epoch: int = 1


def train(phases: Sequence[Phase]) -> History:
    history, step_share = {}, 1 / sum(phase.n_steps for phase in phases)
    for phase in phases:
        # Terms stay on the device until here, so that a step never waits for it.
        terms = {name: torch.stack(values).cpu().numpy() for name, values in _run(phase, step_share).items()}
        finite = {name: np.isfinite(values).all() for name, values in terms.items()}
        finite["weights"] = all(bool(p.isfinite().all()) for p in phase.optimizer.parameters)
        if failed := [name for name, is_finite in finite.items() if not is_finite]:
            raise FloatingPointError(
                f"The loss turned NaN or infinite in the {phase.name} phase ({', '.join(failed)}); "
                "nothing was written. Check the input for extreme values, or lower strength."
            )
        history[phase.name] = terms
    return history


def _run(phase: Phase, step_share: float) -> dict[str, list[Tensor]]:
    terms: dict[str, list[Tensor]] = {}
    parameters, best, n_worse = phase.optimizer.parameters, None, 0
    lowest = np.inf
    for step in range(phase.n_steps):
        loss, recorded = phase.loss(step)
        rate_share = min(1, (step + 1) / WARM_UP_STEPS, 2 - 2 * step / phase.n_steps) if phase.anneal else 1
        phase.optimizer.step(loss, rate_share)
        for name, value in recorded.items():
            terms.setdefault(name, []).append(value.detach())
        if phase.rival is not None:
            _run(phase.rival, 0)
        advance(step_share)
        if phase.validation is not None and (step + 1) % phase.epoch == 0:
            with torch.no_grad():
                terms.setdefault("validation", []).append(score := phase.validation())
            n_worse += 1
            if score < lowest:
                lowest, best, n_worse = float(score), [p.detach().clone() for p in parameters], 0
            if n_worse == PATIENCE:
                advance(step_share * (phase.n_steps - step - 1))
                break
    for parameter, value in zip(parameters, best or [], strict=False):
        parameter.detach().copy_(value)
    return terms
