"""The trained network."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from adae._numerics.effects import widen
from adae._stages.base import Slots, Stage, Unseen
from adae._train.networks import Network


@dataclass(frozen=True, eq=False)
class Encoder(Stage):
    network: Network

    def __call__(self, values: Tensor, slots: Slots) -> Tensor:
        if values.device not in self._networks:
            self._networks[values.device] = self.network.to(values.device)
        return self._networks[values.device](values, slots)

    def extended(self, values: Tensor, unseen: Unseen) -> Self:
        """Only continuous confounders have weights, so an unseen level needs none."""
        side = self.network.side
        return (
            self
            if side is None
            else replace(self, network=replace(self.network, side=widen(side, unseen.is_new)))
        )

    @cached_property
    def _networks(self) -> dict[torch.device, Network]:
        return {}
