"""Work that one rank does for its whole replica: encoding text, decoding and checking pictures."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs, map_inputs
from diffloom.split.group import Group


@dataclass
class ResultFromLead:
    """Gives every rank the lead's result of a method, or its error. Only ranks that `run` call the method."""

    replica: Group
    device: torch.device
    runs: bool

    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = method(*args, **kwargs) if self.runs else None
        except Exception as error:
            with suppress(RuntimeError):  # The error may be that another rank is gone.
                self.replica.broadcast_object(error)
            raise
        result = self.replica.broadcast_object(result, self.device)
        if isinstance(result, Exception):
            result.relayed = True  # type: ignore[attr-defined]
            raise result
        return result


@dataclass
class FollowLead:
    """Ranks that draw different noise, as they do without a seed, must still work on one picture."""

    interface: DenoiserInterface
    replica: Group

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        return forward(map_inputs(self.replica.broadcast, inputs, (self.interface.latents, *self.interface.control)))
