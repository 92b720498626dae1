"""Running ONNX stages in place of a denoiser, through onnxruntime."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from diffloom.errors import DiffloomError, InputError, some_of
from diffloom.onnx.export import PREDICTION, flatten_call
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs
from diffloom.split.group import Group

_CPU = "CPUExecutionProvider"

# Sessions are started for one size, and use every core anyway, so threads take turns.
_RUNNING = threading.Lock()


def choose_provider(name: str | None) -> str:
    """Return onnxruntime's full name for an execution provider such as `cuda`, and refuse one that it lacks."""
    import onnxruntime

    available = onnxruntime.get_available_providers()
    for provider in available:
        if (name or _CPU).lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return provider
    raise InputError(
        f"this onnxruntime has no provider {name!r}; choose from {', '.join(available)}, or install a build that has it"
    )


class OnnxDenoiser:
    """A wrapper that replaces the denoiser's forward pass with its exported ONNX graphs, one for each stage.

    With several ranks in `group`, each runs one stage.
    """

    def __init__(self, interface: DenoiserInterface, graphs: Any, group: Group, provider: str) -> None:
        self._interface = interface
        self._graphs = graphs
        self._group = group
        self._provider = provider
        self._blank = graphs.blank_inputs()
        self._own = range(len(graphs.cuts) + 1) if group.size == 1 else [group.index]
        self._shapes: Any = None
        self._sessions: list[tuple[Any, dict[str, Any]]] = []
        self._in_flight: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shapes": None, "_sessions": []}  # A copy starts its own sessions.

    def __call__(self, stock: Forward, inputs: Inputs) -> Tensor:
        with _RUNNING:
            prediction = self._interface.predict_row_by_row(self._run_entry, inputs)
        while self._in_flight:
            self._in_flight.pop().wait()
        if self._group.size > 1:  # Only the last stage knows the shape.
            last = self._group.size - 1
            shape, dtype = self._group.all_gather_object((prediction.shape, prediction.dtype))[last]
            blank = torch.empty(shape, dtype=dtype)
            prediction = self._group.broadcast(prediction if self._group.index == last else blank, last)
        return prediction

    def _inputs(self, arguments: Mapping[str, object]) -> dict[str, Tensor]:
        """Convert a denoiser call's arguments to the graphs' inputs, and refuse a call that has other ones."""
        given = flatten_call(arguments)
        if differing := sorted(given.keys() ^ self._blank.keys()):
            raise DiffloomError(
                f"ONNX stages have fixed inputs, and this call differs from them in {some_of(differing)}; "
                'use engine="eager"'
            )
        return {
            name: torch.atleast_1d(torch.as_tensor(given[name]).to(like.dtype)) for name, like in self._blank.items()
        }

    def _run_entry(self, arguments: Inputs) -> Tensor:
        """Run this rank's stages for one batch entry. Only the last stage's result is the prediction."""
        tensors = self._inputs(arguments)
        shapes = [tensor.shape for tensor in tensors.values()]
        if shapes != self._shapes or not self._sessions:
            self._sessions = []  # Free the old sessions first, since they hold all the weights.
            self._sessions = [self._start(stage, tensors) for stage in self._own]
            self._shapes = shapes
        for session, stage in self._sessions:
            for described in stage["inputs"]:
                if described["name"] not in tensors:
                    like = torch.empty(described["shape"], dtype=getattr(torch, described["dtype"]))
                    tensors[described["name"]] = self._group.receive(like, described["from"])
            feed = {entry["name"]: tensors[entry["name"]].contiguous().numpy() for entry in stage["inputs"]}
            for described, array in zip(stage["outputs"], session.run(None, feed), strict=True):
                tensors[described["name"]] = tensor = torch.from_numpy(array)
                if self._group.size > 1:
                    self._in_flight += [self._group.start_sending(tensor, to) for to in described["to"]]
        return tensors.get(PREDICTION, torch.empty(0))

    def _start(self, stage: int, inputs: Mapping[str, Tensor]) -> tuple[Any, dict[str, Any]]:
        """Start a stage's onnxruntime session, and return it with the stage's description."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3  # Errors only.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Stages take turns on the cores.
        with self._graphs.open_stage(stage, inputs) as (folder, described):
            session = onnxruntime.InferenceSession(
                folder / described["graph"], options, providers=[self._provider], enable_fallback=False
            )
        if session.get_providers()[0] != self._provider:
            raise DiffloomError(f"onnxruntime could not start {self._provider}; check its libraries and driver")
        return session, described
