"""CUDA graphs for generation: a step of the denoiser is recorded once, and later steps replay its kernels."""

import functools
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from diffloom.device.streams import Graph
from diffloom.layers.adapters.scales import as_tensor, row_scales_of
from diffloom.optimize.graph_cache import Form, GraphCache, can_record, signature_of, tensors_in
from diffloom.optimize.offload import Streamer
from diffloom.runtime import calls
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs

_FEWEST_STEPS = 4
_MOST_FORMS = 32

_Recording = tuple[Graph, Tensor]
"""A CUDA graph, and the tensor into which it writes the prediction."""


class HeldByCall:
    """The base of a denoiser's argument that holds tensors of one pipeline call, which a graph reads where they are.

    Its `repr` must change whenever the denoiser would do other work with it.
    """


class Replay:
    """A wrapper that records the denoiser as CUDA graphs, and replays them within one pipeline call.

    A graph holds the addresses of the weights. It is therefore dropped when the call ends, and is not used in a call
    with a callback, which could change the weights.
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
        if Replay not in call.caches:  # A model's experts share the cache, and so one memory pool.
            call.caches[Replay] = GraphCache(self._device, _MOST_FORMS)
            call.is_replayed = True
        graphs = call.caches[Replay]
        evictions = self._streamer.evictions if self._streamer else 0
        # Batch entries that run one by one may have different LoRAs, so each needs its own graph.
        key = self, evictions, call.turn, call.rows, call.reused, signature_of(inputs)
        return self._run(graphs, graphs.form(key, inputs, lambda: call), forward, inputs)

    @property
    def _device(self) -> torch.device:
        return next(self._denoiser.parameters()).device

    def _run(self, graphs: GraphCache[_Recording], form: Form[_Recording], forward: Forward, inputs: Inputs) -> Tensor:
        """Run the denoiser by replaying the CUDA graph for this input shape, or eagerly if there is none.

        The graph is captured first if it is time for that.
        """
        if self._has_failed or torch.is_grad_enabled():
            return forward(inputs)
        if form.recording is None:
            form.is_recordable = can_record(self._denoiser, self._streamer, inputs, self._device)
            form.measure(0 if form.call.is_reusing else sum(entry.numel() for entry in inputs[self._interface.latents]))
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
        return tree_map_only(Tensor, Tensor.clone, prediction)


class ServerReplay(Replay):
    """A wrapper that keeps the denoiser's CUDA graphs from one request to the next, for a server.

    One graph serves every batch with the same shapes and LoRAs, and reads the LoRAs' scales from the device. That is
    safe because a server's weights never change, and its LoRAs never reuse a name.
    """

    def __init__(self, denoiser: nn.Module, interface: DenoiserInterface) -> None:
        super().__init__(denoiser, interface)
        self.drop_graphs()

    def drop_graphs(self) -> None:
        """Drop all graphs. Call this before the weights move."""
        self._graphs = GraphCache[_Recording](self._device, _MOST_FORMS, has_spare_room=True)

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        call = calls.current()
        assert call is not None
        if any(isinstance(value, HeldByCall) for value in inputs.values()):  # Its graph could serve no other request.
            return forward(inputs)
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
