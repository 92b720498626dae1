"""CFG parallelism and data parallelism, which divide a denoiser call's guidance branches or batch among ranks."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffloom.runtime import calls
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs, Prediction
from diffloom.split.group import Group


@dataclass
class SplitBatch:
    """A denoiser wrapper that gives each rank some entries of the batch, and gathers the predictions."""

    interface: DenoiserInterface
    group: Group

    def __call__(self, forward: Forward, inputs: Inputs) -> Prediction:
        count = self.interface.rows(inputs)
        entries = self.group.share(count)
        # A rank without a batch entry still needs the shape of the result.
        prediction = self.interface.predict_rows(forward, inputs, entries or range(1))
        lengths = self.group.lengths(count)
        return tree_map_only(Tensor, lambda own: self.group.concatenate(own[: len(entries)], 0, lengths), prediction)


@dataclass
class DivideBranches:
    """A denoiser wrapper that runs the two guidance branches on two ranks, for pipelines that make a call for each.

    The first call returns a placeholder. In the second, each rank computes one branch, and the placeholder is filled
    in. So the pipeline must not read the first result before it has made the second call.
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
            placeholder = latents.new_full(shape, torch.nan, dtype=torch.float32)
            call.caches[id(self)] = inputs, placeholder
            return placeholder
        first, placeholder = call.caches.pop(id(self))
        call.turn = 0  # To the inner wrappers, this is the only call of the step.
        own = forward((first, inputs)[self.group.index])
        call.turn = 1
        conditional, unconditional = self.group.concatenate(own[None], 0, [1, 1])
        placeholder.copy_(conditional)
        return unconditional
