"""CUDA graphs: a pipeline call's second step is recorded, and later steps replay its kernels without the host."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from diffloom.core import calls, streams
from diffloom.core.errors import describe
from diffloom.core.interface import Forward, Inputs
from diffloom.core.logs import log
from diffloom.core.wrapping import in_turn

_FEWEST_STEPS = 4


class Replay:
    """A graph knows the addresses of weights, so it lasts for one call, and only if no callback could change them."""

    def __init__(self, denoiser: nn.Module) -> None:
        self._denoiser, self._has_failed = denoiser, False

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        call = calls.current()
        if call is None or call.loop is None or call.has_callback or (call.loop.total or 0) < _FEWEST_STEPS:
            return forward(inputs)
        leaves, packaging = tree_flatten(inputs)
        form = repr([(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in leaves])
        key = self, call.turn, call.rows, form  # Rows that run apart have adapters of their own.
        if key not in call.caches:  # The first step compiles, and fills the caches.
            call.caches[key] = None
            return forward(inputs)
        if call.caches[key] is None:
            own = [each.clone() if isinstance(each, Tensor) else each for each in leaves]
            call.caches[key] = self._record(functools.partial(forward, tree_unflatten(own, packaging)), own)
        if not call.caches[key]:
            return forward(inputs)
        own, replay, output = call.caches[key]
        for target, given in zip(own, leaves, strict=True):
            if isinstance(target, Tensor):
                target.copy_(given)
        replay()
        return output.clone()

    def _record(self, work: Callable[[], Tensor], leaves: list[Any]) -> tuple[Any, ...]:
        """Empty if the step does more than run kernels."""
        device, modules = next(self._denoiser.parameters()).device, list(self._denoiser.modules())
        is_watched = any(each._forward_hooks or each._forward_pre_hooks for each in modules[1:])
        # Some stock pipelines leave an empty registry of diffusers' hooks on their denoiser.
        is_watched |= any(each._diffusers_hook.hooks for each in modules if hasattr(each, "_diffusers_hook"))  # type: ignore[union-attr]
        is_watched |= any(hasattr(each, "_hf_hook") for each in modules)
        is_elsewhere = any(isinstance(each, Tensor) and each.device != device for each in leaves)
        if self._has_failed or is_watched or is_elsewhere or torch.is_grad_enabled():
            return ()
        try:
            return leaves, *in_turn(streams.record_graph, work)
        except RuntimeError as error:
            log.warning(
                "a step could not be recorded as a graph, and runs without (%s)", describe(error).splitlines()[0]
            )
            self._has_failed = True
            return ()
