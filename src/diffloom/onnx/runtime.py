"""Running ONNX stages in place of a denoiser, through onnxruntime."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from diffloom.errors import DiffloomError, InputError, some_of
from diffloom.onnx.export import PREDICTION, flatten_call, graph_name
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs
from diffloom.split.group import Group

_CPU = "CPUExecutionProvider"

# Sessions are started for one size, and use every core anyway, so threads take turns.
_TURN = threading.Lock()


def choose_provider(name: str | None) -> str:
    import onnxruntime

    available = onnxruntime.get_available_providers()
    for provider in available:
        if (name or _CPU).lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return provider
    raise InputError(
        f"this onnxruntime has no provider {name!r}; choose from {', '.join(available)}, or install a build that has it"
    )


class OnnxDenoiser:
    """Runs `graphs` in place of the denoiser. With several ranks in `group`, each runs the stage of its number."""

    def __init__(self, interface: DenoiserInterface, graphs: Any, group: Group, provider: str) -> None:
        self._interface, self._graphs, self._group, self._provider = interface, graphs, group, provider
        self._blank = graphs.blank_inputs()
        self._own = range(len(graphs.cuts) + 1) if group.size == 1 else [group.index]
        self._shapes: Any = None
        self._sessions: list[tuple[Any, dict[str, Any]]] = []
        self._in_flight: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shapes": None, "_sessions": []}  # A copy starts its own.

    def __call__(self, stock: Forward, inputs: Inputs) -> Tensor:
        with _TURN:
            prediction = self._interface.predict_row_by_row(self._run_row, inputs)
        while self._in_flight:
            self._in_flight.pop().wait()
        if self._group.size > 1:  # Only the last stage knows the shape.
            last = self._group.size - 1
            like = self._group.all_gather_object((prediction.shape, prediction.dtype))[last]
            blank = torch.empty(like[0], dtype=like[1])
            prediction = self._group.broadcast(prediction if self._group.index == last else blank, last)
        return prediction

    def _inputs(self, arguments: Mapping[str, object]) -> dict[str, Tensor]:
        given = flatten_call(arguments)
        if strange := sorted(given.keys() ^ self._blank.keys()):
            raise DiffloomError(
                f"ONNX stages have fixed inputs, and this call differs from them in {some_of(strange)}; "
                'use engine="eager"'
            )
        tensors = {name: torch.as_tensor(given[name]).to(like.dtype) for name, like in self._blank.items()}
        return {name: torch.atleast_1d(tensor) for name, tensor in tensors.items()}

    def _run_row(self, arguments: Inputs) -> Tensor:
        tensors = self._inputs(arguments)
        if (shapes := [tensor.shape for tensor in tensors.values()]) != self._shapes:
            self._shapes, self._sessions = None, []  # Each set of sessions holds all the weights.
            self._sessions, self._shapes = [self._start(stage, tensors) for stage in self._own], shapes
        for session, stage in self._sessions:
            self._receive(stage["inputs"], tensors)
            feed = {each["name"]: tensors[each["name"]].contiguous().numpy() for each in stage["inputs"]}
            for described, array in zip(stage["outputs"], session.run(None, feed), strict=True):
                tensors[described["name"]] = tensor = torch.from_numpy(array)
                if self._group.size > 1:
                    self._in_flight += [self._group.start_sending(tensor, to) for to in described["to"]]
        return tensors.get(PREDICTION, torch.empty(0))

    def _receive(self, inputs: Sequence[dict[str, Any]], tensors: dict[str, Tensor]) -> None:
        for described in inputs:
            if described["name"] not in tensors:
                like = torch.empty(described["shape"], dtype=getattr(torch, described["dtype"]))
                tensors[described["name"]] = self._group.receive(like, described["from"])

    def _start(self, stage: int, inputs: Mapping[str, Tensor]) -> tuple[Any, dict[str, Any]]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Stages take turns on the cores.
        with self._graphs.open_stage(stage, inputs) as (folder, described):
            session = onnxruntime.InferenceSession(
                folder / graph_name(stage), options, providers=[self._provider], enable_fallback=False
            )
        if session.get_providers()[0] != self._provider:
            raise DiffloomError(f"onnxruntime could not start {self._provider}; check its libraries and driver")
        return session, described
