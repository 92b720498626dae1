"""CUDA graphs: a step of the denoiser is recorded once, and later steps replay its kernels without the host."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from diffloom.device import streams
from diffloom.device.memory import is_out_of_memory, release_memory
from diffloom.errors import describe
from diffloom.io.logs import log
from diffloom.layers.adapters.scales import as_tensor, row_scales_of
from diffloom.runtime import calls
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs
from diffloom.runtime.wrapping import in_turn

_FEWEST_STEPS, _MOST_GRAPHS = 4, 32


@dataclass
class _Step:
    """One form of the denoiser's inputs. Its first run compiles and fills caches, and its second is recorded."""

    inputs: Inputs
    """The graph's own copies."""
    call: calls.Call
    """It keeps the cached tensors alive that the graph reads."""
    has_run: bool = False
    graph: Any = None
    output: Any = None


def _form_of(inputs: Inputs) -> str:
    leaves, _ = tree_flatten(inputs)
    return repr([*inputs, *((each.shape, each.dtype) if isinstance(each, Tensor) else each for each in leaves)])


class Replay:
    """A graph knows the addresses of weights, so it lasts for one call, and only if no callback could change them."""

    def __init__(self, denoiser: nn.Module) -> None:
        self._denoiser, self._has_failed = denoiser, False

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        call = calls.current()
        if call is None or call.loop is None or call.has_callback or (call.loop.total or 0) < _FEWEST_STEPS:
            return forward(inputs)
        steps = call.caches.setdefault(self, {})
        if (key := (call.turn, call.rows, _form_of(inputs))) not in steps:  # Rows apart have adapters of their own.
            steps[key] = _Step(tree_map_only(Tensor, Tensor.clone, inputs), call)
        return self._run(steps[key], steps, forward, inputs)

    def _run(self, step: _Step, steps: Mapping[Hashable, _Step], forward: Forward, inputs: Inputs) -> Tensor:
        with calls.continuing(step.call):
            if step.has_run and step.graph is None:
                step.graph = self._record(step, steps, forward)
            if not step.graph:
                prediction, step.has_run = forward(inputs), True
                return prediction
        for target, given in zip(tree_leaves(step.inputs), tree_leaves(inputs), strict=True):
            if isinstance(target, Tensor):
                target.copy_(given)
        step.graph.replay()
        return step.output.clone()

    def _record(self, step: _Step, steps: Mapping[Hashable, _Step], forward: Forward) -> Any:
        """Return the graph, or False if the step does more than run kernels."""
        device, modules = next(self._denoiser.parameters()).device, list(self._denoiser.modules())
        is_watched = any(each._forward_hooks or each._forward_pre_hooks for each in modules[1:])
        # Some stock pipelines leave an empty registry of diffusers' hooks on their denoiser.
        is_watched |= any(each._diffusers_hook.hooks for each in modules if "_diffusers_hook" in vars(each))  # type: ignore[union-attr]
        is_watched |= any("_hf_hook" in vars(each) for each in modules)
        is_elsewhere = any(isinstance(each, Tensor) and each.device != device for each in tree_leaves(step.inputs))
        if self._has_failed or is_watched or is_elsewhere or torch.is_grad_enabled():
            return False
        sibling = next((each.graph for each in steps.values() if each.graph), None)
        try:
            graph, step.output = in_turn(streams.record_graph, functools.partial(forward, step.inputs), device, sibling)
        except RuntimeError as error:
            reason = describe(error).splitlines()[0]
            log.warning("a step could not be recorded as a graph, so it runs without one (%s)", reason)
            self._has_failed = not is_out_of_memory(error)
            return False
        return graph


class LastingReplay(Replay):
    """A replay for a server, whose weights never change and whose adapters never reuse a name.

    A graph serves every batch with the same shapes and the same adapters. It reads their scales from the device.
    """

    def __init__(self, denoiser: nn.Module, interface: DenoiserInterface) -> None:
        super().__init__(denoiser)
        self._interface, self._largest = interface, 0
        self._steps: dict[Hashable, _Step] = {}
        """The one that was used longest ago comes first."""

    def forget(self) -> None:
        """Drop the graphs, before the weights move."""
        self._largest, self._steps = 0, {}

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        call, latents = calls.current(), inputs[self._interface.latents]
        assert call is not None
        device, scales = latents[0].device, row_scales_of(call, len(latents))
        if (size := len(latents) * latents[0].numel()) > self._largest:
            # The graphs' memory is in pieces too small for this batch, and would lie idle beside the new ones.
            self._largest, self._steps = size, {}
            release_memory(device)
        if (step := self._steps.pop(key := (_form_of(inputs), *scales), None)) is None:
            on_device = {name: torch.empty(len(latents), device=device) for name in scales}
            own = replace(call, generators=(), on_step=None, prompt=None, owners=(), device_scales=on_device)
            step = _Step(tree_map_only(Tensor, Tensor.clone, inputs), own)
        self._steps[key] = step
        if len(self._steps) > _MOST_GRAPHS:
            del self._steps[next(iter(self._steps))]
        for name, target in (step.call.device_scales or {}).items():
            target.copy_(as_tensor(scales[name], device, torch.float32))
        return self._run(step, self._steps, forward, inputs)
