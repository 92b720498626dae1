"""Sharing the results of a replica's first rank, the lead, which encodes text and decodes images for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs
from diffloom.split.group import Group


class Interlude(ABC):
    """An action that a replica's first rank broadcasts while it encodes or decodes, for the waiting ranks to run."""

    @abstractmethod
    def follow(self) -> None:
        """Carry out the task on a waiting rank."""


@dataclass
class ResultFromLead:
    """A method wrapper that gives every rank of a replica the lead rank's result, or raises its error."""

    replica: Group
    device: torch.device
    runs: bool
    """Whether this rank calls the method itself. The others only wait."""

    def __call__(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        try:
            result = method(*args, **kwargs) if self.runs else None
        except Exception as error:
            with suppress(RuntimeError):  # The error may be that another rank is gone.
                self.replica.broadcast_object(error)
            raise
        while isinstance(shared := self.replica.broadcast_object(result, self.device), Interlude):
            shared.follow()
        if isinstance(shared, Exception):
            shared.relayed = True  # type: ignore[attr-defined]
            raise shared
        return shared


@dataclass
class FollowLead:
    """A denoiser wrapper that broadcasts the latents of a replica's first rank to its other ranks.

    Without a seed, each rank would sample different noise.
    """

    interface: DenoiserInterface
    replica: Group

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        return forward(self.interface.map_noisy(self.replica.broadcast, inputs))
