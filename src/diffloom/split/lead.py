"""Work that one rank does for its whole replica: encoding text, decoding and checking images."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs, map_inputs
from diffloom.split.group import Group


class Interlude(ABC):
    """What the lead may broadcast in the middle of its work, for every rank of the replica to do."""

    @abstractmethod
    def follow(self) -> None: ...


@dataclass
class ResultFromLead:
    """Gives every rank the lead's result of a method, or its error. Only ranks that `run` call the method."""

    replica: Group
    device: torch.device
    runs: bool

    def __call__(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        try:
            result = method(*args, **kwargs) if self.runs else None
        except Exception as error:
            with suppress(RuntimeError):  # The error may be that another rank is gone.
                self.replica.broadcast_object(error)
            raise
        while isinstance(shared := self.replica.broadcast_object(result, self.device), Interlude):
            shared.follow()
        result = shared
        if isinstance(result, Exception):
            result.relayed = True  # type: ignore[attr-defined]
            raise result
        return result


@dataclass
class FollowLead:
    """Ranks that draw different noise, as they do without a seed, must still work on one image."""

    interface: DenoiserInterface
    replica: Group

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        return forward(map_inputs(self.replica.broadcast, inputs, (self.interface.latents, *self.interface.control)))
