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
    """For a pipeline that calls the denoiser once for each guidance branch, and reads neither result before the second.

    The first call only promises its result. In the second, each rank computes one branch, and the promise is kept.
    """

    interface: DenoiserInterface
    group: Group
    width: int
    """Of a token in the prediction."""

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        call = calls.current()
        if call is None or not call.is_guided or call.turn > 1:
            return forward(inputs)
        if call.turn == 0:
            latents = inputs[self.interface.latents]
            promised = latents.new_full((*latents.shape[:-1], self.width), torch.nan, dtype=torch.float32)
            call.caches[id(self)] = inputs, promised
            return promised
        first, promised = call.caches.pop(id(self))
        call.turn = 0  # To the wrappers within, a step has this one run.
        own = forward((first, inputs)[self.group.index])
        call.turn = 1
        conditional, unconditional = self.group.concatenate(own[None], 0, [1, 1])
        promised.copy_(conditional)
        return unconditional
