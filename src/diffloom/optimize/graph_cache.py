"""Deciding when to record CUDA graphs and when to drop them. Generation, serving and training share this."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from diffloom.device import streams
from diffloom.device.memory import is_nearly_full, is_out_of_memory, release_memory
from diffloom.errors import describe
from diffloom.io.logs import log
from diffloom.optimize.offload import Streamer
from diffloom.runtime import calls
from diffloom.runtime.interface import Inputs
from diffloom.runtime.wrapping import call_locked

Recording = TypeVar("Recording")
Result = TypeVar("Result")

_REPLAYS_THAT_REPAY = 3
"""Recording a graph costs about as much time as this many replays save."""


def signature_of(inputs: Inputs) -> str:
    """Return a key of all that is fixed in a CUDA graph's inputs: tensor shapes and dtypes, and non-tensor values."""
    return repr(tree_map_only(Tensor, lambda each: (each.shape, each.dtype, each.requires_grad), inputs))


def tensors_in(inputs: Inputs) -> list[Tensor]:
    return [each for each in tree_leaves(inputs) if isinstance(each, Tensor)]


def can_record(network: nn.Module, streamer: Streamer | None, inputs: Inputs, device: torch.device) -> bool:
    """Return whether the network's forward pass can be captured as a CUDA graph.

    It must consist of nothing but the GPU's work, since a graph repeats only that.
    """
    if streamer and not streamer.is_recordable:
        return False
    if any(each.device != device for each in tensors_in(inputs)):
        return False
    for module in network.modules():
        if module is not network and (module._forward_hooks or module._forward_pre_hooks):
            return False
        # Some stock pipelines leave an empty registry of diffusers' hooks on their denoiser.
        registry = getattr(module, "_diffusers_hook", None)
        if "_hf_hook" in vars(module) or (registry and registry.hooks):
            return False
    return True


@dataclass
class Form(Generic[Recording]):
    """The CUDA graph and the static input tensors for one shape of a network's inputs.

    The first run with a shape is eager, since that compiles kernels and fills caches.
    """

    inputs: Inputs
    """The copies that its graphs read."""
    call: calls.Call
    """The pipeline call whose cached tensors the graphs read, and which is held to keep them alive."""
    size: tuple[int, ...] = ()
    """A key that sorts forms by their memory: the latents' elements, and then those of all inputs."""
    has_run: bool = False
    is_recordable: bool = True
    recording: Recording | None = None

    def measure(self, latents: int) -> None:
        """Set `size`, which ranks input shapes by their memory use, given the number of elements in the latents."""
        self.size = latents, sum(each.numel() for each in tensors_in(self.inputs))

    @torch.no_grad()
    def load(self, tensors: list[Tensor]) -> None:
        """Copy a forward pass's input tensors into the static tensors that the CUDA graph reads."""
        for target, given in zip(tensors_in(self.inputs), tensors, strict=True):
            target.copy_(given)


class GraphCache(Generic[Recording]):
    """The CUDA graphs of the most recent input shapes. They share one memory pool, which nothing else can use.

    Args:
        has_spare_room: Whether the plan has room for an eager run beside the pool. If not, the graphs are dropped
            before each such run. Where that happens too often to repay recording, they are recorded ever later.
    """

    def __init__(self, device: torch.device, most_forms: int, *, has_spare_room: bool = False) -> None:
        self._device = device
        self._most_forms = most_forms
        self._has_spare_room = has_spare_room
        self._forms: dict[Hashable, Form[Recording]] = {}
        """The one that was used longest ago comes first."""
        self._last_graph: streams.Graph | None = None
        self._largest: tuple[int, ...] = ()
        """The size of the form for which the pool was laid out."""
        self._recorded = 0
        self._replayed = 0
        self._delay = 0
        self._waited = 0
        """Recording starts once known forms have run more than `_delay` times in a row."""
        self.has_failed = False

    def form(self, key: Hashable, inputs: Inputs, make_call: Callable[[], calls.Call]) -> Form[Recording]:
        """Return the cache entry for this input shape. A new one is created, and evicts the oldest in a full cache."""
        form = self._forms.pop(key, None)
        if form is None:
            form = Form(tree_map_only(Tensor, _static_copy, inputs), make_call())
        self._forms[key] = form
        if len(self._forms) > self._most_forms:
            del self._forms[next(iter(self._forms))]
        return form

    def recording_of(self, form: Form[Recording], record: Callable[[], Recording]) -> Recording | None:
        """Return the CUDA graph to replay for an input shape, or None if the network must run eagerly this time.

        If the shape has no graph yet and it is time to capture one, this calls `record`.
        """
        if form.has_run and form.is_recordable and not self.has_failed:
            self._waited += 1
            if form.recording is None and self._waited > self._delay:
                self._record(form, record)
        elif not self._has_spare_room:
            self.make_room()
        self._replayed += form.recording is not None
        return form.recording

    def capture(self, work: Callable[[], Result], streamer: Streamer | None = None) -> tuple[streams.Graph, Result]:
        """Capture `work` as a CUDA graph in the shared pool, without running it. Return the graph and its output.

        The output must be read before the graph of another input shape is replayed.
        """
        if streamer:
            streamer.finish_transfers()  # A capture cannot wait for what began before it.
            work = functools.partial(_with_all_transfers, work, streamer)
        graph, result = call_locked(streams.record_graph, work, self._device, self._last_graph)
        self._last_graph = graph
        return graph, result

    def make_room(self) -> None:
        """Free the CUDA graphs and their memory pool for other work. Their input shapes are captured again later."""
        if self._recorded:
            is_repaid = self._replayed >= _REPLAYS_THAT_REPAY * self._recorded
            self._delay = 0 if is_repaid else 2 * self._delay + 2
            self._drop_graphs()
        self._recorded = 0
        self._replayed = 0
        self._waited = 0

    def _record(self, form: Form[Recording], record: Callable[[], Recording]) -> None:
        if form.size > self._largest:
            # The pool is in pieces too small for this form, and those would lie idle beside the new ones.
            self._drop_graphs()
            self._largest = form.size
        self._recorded += 1
        # The driver takes memory for each graph's kernels, which no plan counts.
        if self._last_graph is None or not is_nearly_full(self._device):
            form.recording = self._attempt(record)
        if form.recording is None:
            self._replayed = 0
            self.make_room()

    def _attempt(self, record: Callable[[], Recording]) -> Recording | None:
        try:
            return record()
        except RuntimeError as error:
            self.has_failed = not is_out_of_memory(error)
            reason = describe(error).splitlines()[0] if self.has_failed else "it needs more memory than is free"
            log.warning(
                "a step could not be recorded as a CUDA graph, so it runs without one, which may be slower (%s)", reason
            )
            return None

    def _drop_graphs(self) -> None:
        for form in self._forms.values():
            form.recording = None
        self._last_graph = None
        self._largest = ()
        release_memory(self._device)


def _static_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _with_all_transfers(work: Callable[[], Result], streamer: Streamer) -> Result:
    """Run `work`, and then wait for any unused weight prefetches, since a graph capture must end on one stream."""
    try:
        return work()
    finally:
        streamer.finish_transfers()
