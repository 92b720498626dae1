"""CUDA graphs for training: the denoiser's forward and backward passes are recorded once for each shape of batch.

To the objective, a replayed denoiser is one autograd function. The backward graph adds to the weights' `grad`
tensors, which must therefore exist beforehand and never be replaced.
"""

import functools
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from diffloom.device.streams import Graph
from diffloom.layers.adapters.base import Switch
from diffloom.layers.adapters.dropout import Dropout
from diffloom.optimize.graph_cache import Form, GraphCache, can_record, signature_of, tensors_in
from diffloom.optimize.offload import Streamer
from diffloom.runtime import calls
from diffloom.runtime.interface import Forward, Inputs, Prediction

_MAX_SHAPES = 64
_SEEDS = "dropout_seeds"


@dataclass(frozen=True)
class _Recording:
    """The two graphs for one shape of batch, and the tensors that they read and write."""

    forward: Graph
    prediction: Prediction
    backward: Graph
    prediction_gradients: list[Tensor]
    input_gradients: list[Tensor | None]
    """The gradient of each input. Only the outputs of a trained text encoder have one."""


class _Replayed(torch.autograd.Function):
    """A recorded denoiser, as one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, form: Form[_Recording], anchor: Tensor, *tensors: Tensor) -> Prediction:
        """Replay the forward graph. `anchor` requires a gradient so that autograd calls `backward`."""
        assert form.recording
        ctx.recording = form.recording
        ctx.form = form  # It owns the inputs, which the backward graph reads too.
        form.load(list(tensors))
        form.recording.forward.replay()
        return tree_map(Tensor.clone, form.recording.prediction)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        recording: _Recording = ctx.recording
        for recorded, gradient in zip(recording.prediction_gradients, gradients, strict=True):
            recorded.copy_(gradient)
        recording.backward.replay()
        return None, None, *(None if grad is None else grad.clone() for grad in recording.input_gradients)


class TrainingReplay:
    """Records and replays a denoiser's passes. Only its first call within `one_pass` is replayed."""

    def __init__(self, device: torch.device, switches: Mapping[str, Switch], dropout: Dropout | None) -> None:
        self._device = device
        self._switches = switches
        self._dropout = dropout
        self._graphs = GraphCache[_Recording](device, _MAX_SHAPES)
        self._may_replay = False
        self.streamers: dict[nn.Module, Streamer] = {}
        """The streamer of each denoiser that has offloaded weights."""

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Allow a CUDA graph replay within this context, which should cover one loss and its backward pass."""
        self._may_replay = True
        try:
            yield
        finally:
            self._may_replay = False

    def make_room(self) -> None:
        """Give the graphs' memory back before other work, such as generating samples."""
        self._graphs.make_room()

    def run(self, denoiser: nn.Module, forward: Forward, inputs: Inputs) -> Prediction:
        """Call a denoiser, or replay it. This wraps it outside autocast, since a graph must cast the weights anew."""
        if not (self._may_replay and torch.is_grad_enabled()):
            self.make_room()
            return forward(inputs)
        self._may_replay = False  # A second graph would overwrite what the first has kept for its backward pass.
        given = inputs | {_SEEDS: self._dropout.seeds if self._dropout else None}
        key = denoiser, signature_of(given), *(switch.is_on for switch in self._switches.values())
        form = self._graphs.form(key, given, calls.Call)
        streamer = self.streamers.get(denoiser)
        with calls.continuing(form.call):
            if self._graphs.recording_of(form, functools.partial(self._record, form, forward, streamer)):
                return _Replayed.apply(form, torch.empty(0, requires_grad=True), *tensors_in(given))
            prediction = _run_eagerly(forward, inputs)
        if not form.has_run:
            parts = tree_leaves(prediction)
            has_gradients = all(part.requires_grad for part in parts)
            form.is_recordable = has_gradients and can_record(denoiser, streamer, given, self._device)
            form.measure(sum(part.numel() for part in parts))
            form.has_run = True
        return prediction

    def _record(self, form: Form[_Recording], forward: Forward, streamer: Streamer | None) -> _Recording:
        # Autograd's node for a weight keeps the stream on which it was made, so none of an eager pass may be left.
        gc.collect()
        inputs = dict(form.inputs)
        with self._seeded_by(inputs.pop(_SEEDS)):
            forward_graph, prediction = self._graphs.capture(functools.partial(forward, inputs), streamer)
            parts = tree_leaves(prediction)
            gradients = [torch.empty_like(part, memory_format=torch.contiguous_format) for part in parts]
            backward = functools.partial(_backward, parts, gradients, tensors_in(form.inputs))
            backward_graph, input_gradients = self._graphs.capture(backward, streamer)
        return _Recording(
            forward_graph, tree_map(Tensor.detach, prediction), backward_graph, gradients, input_gradients
        )

    @contextmanager
    def _seeded_by(self, seeds: Tensor | None) -> Iterator[None]:
        """Within this context, make LoRA dropout read its seeds from `seeds`, the CUDA graph's own input tensor."""
        if self._dropout is None:
            yield
            return
        own = self._dropout.seeds
        self._dropout.seeds = seeds
        try:
            yield
        finally:
            self._dropout.seeds = own


def _run_eagerly(forward: Forward, inputs: Inputs) -> Prediction:
    """Call a denoiser eagerly, with the memory layouts and so the kernels of a replay.

    A resumed run makes other steps eagerly than an unbroken one, and must get the same results.
    """
    prediction = forward(tree_map_only(Tensor, Tensor.clone, inputs))
    for part in tree_leaves(prediction):
        if part.requires_grad:
            part.register_hook(Tensor.contiguous)
    return tree_map(Tensor.clone, prediction)


def _backward(predictions: list[Tensor], gradients: list[Tensor], inputs: list[Tensor]) -> list[Tensor | None]:
    """Add to the weights' gradients, and return those of the inputs."""
    try:
        torch.autograd.backward(predictions, gradients)
        return [tensor.grad for tensor in inputs]
    finally:
        for tensor in inputs:
            tensor.grad = None
