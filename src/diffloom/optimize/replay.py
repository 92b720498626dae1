"""CUDA graphs for generation: a step of the denoiser is recorded once, and later steps replay its kernels."""

import functools
from dataclasses import replace

import torch
from torch import Tensor, nn

from diffloom.device.streams import Graph
from diffloom.layers.adapters.scales import as_tensor, row_scales_of
from diffloom.optimize.graph_cache import Form, GraphCache, can_record, signature_of, tensors_in
from diffloom.optimize.offload import Streamer
from diffloom.runtime import calls
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs

_FEWEST_STEPS = 4
_MOST_FORMS = 32

_Recording = tuple[Graph, Tensor]
"""A graph, and the prediction that it fills."""


class Replay:
    """Replays the denoiser within one pipeline call.

    A graph knows the addresses of weights, so it ends with the call, and needs one without a callback.
    """

    def __init__(self, denoiser: nn.Module, interface: DenoiserInterface, streamer: Streamer | None = None) -> None:
        self._denoiser = denoiser
        self._interface = interface
        self._streamer = streamer
        self._has_failed = False

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        call = calls.current()
        if call is None or call.loop is None or call.has_callback or call.loop.total < _FEWEST_STEPS:
            return forward(inputs)
        if self._streamer and any(inputs.get(name) is not None for name in self._interface.control):
            return forward(inputs)  # The GPU is full, and the ControlNet needs the memory that a graph would hold.
        if Replay not in call.caches:  # A model's experts share this, so that only one holds memory.
            call.caches[Replay] = GraphCache(self._device, _MOST_FORMS)
            call.is_replayed = True
        graphs = call.caches[Replay]
        evictions = self._streamer.evictions if self._streamer else 0
        # Rows that run apart have adapters of their own.
        key = self, evictions, call.turn, call.rows, call.reused, signature_of(inputs)
        return self._run(graphs, graphs.form(key, inputs, lambda: call), forward, inputs)

    @property
    def _device(self) -> torch.device:
        return next(self._denoiser.parameters()).device

    def _run(self, graphs: GraphCache[_Recording], form: Form[_Recording], forward: Forward, inputs: Inputs) -> Tensor:
        if self._has_failed or torch.is_grad_enabled():
            return forward(inputs)
        if form.recording is None:
            form.is_recordable = can_record(self._denoiser, self._streamer, inputs, self._device)
            form.measure(0 if form.call.is_reusing else sum(each.numel() for each in inputs[self._interface.latents]))
        record = functools.partial(graphs.capture, functools.partial(forward, form.inputs), self._streamer)
        with calls.continuing(form.call):
            recording = graphs.recording_of(form, record)
            if recording is None:
                self._has_failed = graphs.has_failed
                prediction = forward(inputs)
                form.has_run = True
                return prediction
        graph, prediction = recording
        form.load(tensors_in(inputs))
        graph.replay()
        return prediction.clone()


class LastingReplay(Replay):
    """Replays the denoiser in a server, whose weights never change and whose adapters never reuse a name.

    A graph serves every batch with the same shapes and the same adapters. It reads their scales from the device.
    """

    def __init__(self, denoiser: nn.Module, interface: DenoiserInterface) -> None:
        super().__init__(denoiser, interface)
        self.forget()

    def forget(self) -> None:
        """Drop the graphs, before the weights move."""
        self._graphs = GraphCache[_Recording](self._device, _MOST_FORMS, has_spare_room=True)

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        call = calls.current()
        assert call is not None
        latents = inputs[self._interface.latents]
        device = latents[0].device
        scales = row_scales_of(call, len(latents))

        def own_call() -> calls.Call:
            on_device = {name: torch.empty(len(latents), device=device) for name in scales}
            return replace(call, generators=(), on_step=None, pipeline=None, owners=(), device_scales=on_device)

        form = self._graphs.form((signature_of(inputs), *scales), inputs, own_call)
        for name, target in (form.call.device_scales or {}).items():
            target.copy_(as_tensor(scales[name], device, torch.float32))
        return self._run(self._graphs, form, forward, inputs)
