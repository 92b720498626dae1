"""The cfg axis, and the data axis within one pipeline call."""

from dataclasses import dataclass

import torch
from torch import Tensor

from diffloom.runtime import calls
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs
from diffloom.split.group import Group


@dataclass
class DivideRows:
    interface: DenoiserInterface
    group: Group

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        count = self.interface.rows(inputs)
        rows = self.group.share(count)
        # A rank without a row still needs the shape of the result.
        prediction = self.interface.predict_rows(forward, inputs, rows or range(1))[: len(rows)]
        return self.group.concatenate(prediction, 0, self.group.lengths(count))


@dataclass
class DivideBranches:
    """Divides guidance branches that a pipeline runs as two calls, reading neither result before the second.

    The first call only promises its result. In the second, each rank computes one branch, and the promise is kept.
    """

    interface: DenoiserInterface
    group: Group
    width: int
    """The number of channels in the prediction."""

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        call = calls.current()
        if call is None or not call.is_guided or call.turn > 1:
            return forward(inputs)
        if call.turn == 0:
            latents = inputs[self.interface.latents]
            shape = list(latents.shape)
            shape[-1 if latents.ndim == 3 else 1] = self.width  # Tokens have their channels last, and latents first.
            promised = latents.new_full(shape, torch.nan, dtype=torch.float32)
            call.caches[id(self)] = inputs, promised
            return promised
        first, promised = call.caches.pop(id(self))
        call.turn = 0  # To the wrappers within, a step has this one run.
        own = forward((first, inputs)[self.group.index])
        call.turn = 1
        conditional, unconditional = self.group.concatenate(own[None], 0, [1, 1])
        promised.copy_(conditional)
        return unconditional
