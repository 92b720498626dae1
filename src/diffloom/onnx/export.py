"""Exporting a denoiser's stages as ONNX graphs of fixed shape, for a batch size of one.

The stock forward pass is traced with uninitialized weights and with matmuls that are never computed.
The real weights then stream into the external file, so a model may be larger than memory.
"""

import functools
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from diffloom.errors import DiffloomError, InputError, missing_extra
from diffloom.kernels.attention import sliced
from diffloom.onnx.operators import WithoutFloat64, attend, make_traceable
from diffloom.runtime.stock import Network
from diffloom.runtime.wrapping import wrap
from diffloom.spec import ModelSpec
from diffloom.split.group import Group
from diffloom.split.stages import Block, reading_stages, stage_of_layers

PREDICTION = "prediction"
OPSETS, DEFAULT_OPSET = range(11, 21), 17
_ALIGNMENT = 1 << 16  # Runtimes can map a large tensor that starts at a page.


def require_onnx() -> None:
    """Raise an error with the install command if onnx or onnxruntime is missing."""
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ImportError:
        raise missing_extra("onnx", "ONNX") from None


def flatten_call(arguments: Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    """Flatten a denoiser's arguments to the graph's input names, with dots for nested dictionaries and no Nones."""
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            flat |= flatten_call(value, f"{prefix}{name}.")
        elif value is not None:
            flat[prefix + name] = value
    return flat


def _nest(flat: Mapping[str, Tensor]) -> dict[str, Any]:
    """Undo `flatten_call`."""
    nested: dict[str, Any] = {}
    for name, tensor in flat.items():
        outer, dot, inner = name.partition(".")
        nested[outer] = {**nested.get(outer, {}), inner: tensor} if dot else tensor
    return nested


@dataclass(frozen=True)
class Exporter:
    """Writes each pipeline stage of a denoiser as an ONNX graph with an external weight file."""

    family: ModelSpec
    empty_denoiser: Callable[[], Any]
    read: Callable[[str, torch.dtype], Tensor]
    """Returns a parameter by name, with LoRAs merged in."""
    cuts: tuple[str, ...]
    dtype: torch.dtype
    heads_at_once: int | None = None
    opset: int = DEFAULT_OPSET

    def write(self, stage: int, inputs: Mapping[str, Tensor], folder: Path) -> dict[str, Any]:
        """Export one pipeline stage as an ONNX graph that is traced with `inputs`, and return its manifest entry."""
        import onnx

        with torch.no_grad():
            denoiser = self.empty_denoiser()
            make_traceable(denoiser, self.dtype)
            self.family.denoiser.tuning.set_attention(denoiser, Group(), sliced(attend, self.heads_at_once))
            traced = _Stage(denoiser, self.family, self.cuts, stage, inputs)
            graph = onnx.load_from_string(self._trace(traced))
        written = next(entry.version for entry in graph.opset_import if entry.domain in ("", "ai.onnx"))
        if written != self.opset:
            raise DiffloomError(f"torch wrote opset {written} instead of {self.opset}; export with opset {written}")
        for output in graph.graph.output:  # The exporter loses track of some shapes that are fixed.
            output.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(output.type.tensor_type.elem_type, traced.shapes[output.name])
            )
        path = folder / f"stage{stage}.onnx"
        self._write_weights(graph.graph, set(denoiser.state_dict()), path.with_suffix(".weights"))
        onnx.save(graph, path)
        onnx.checker.check_model(path)
        return {
            "graph": path.name,
            "weights": path.with_suffix(".weights").name,
            "layers": traced.own_layers,
            "inputs": [_describe(entry) | {"from": traced.sources.get(entry.name)} for entry in graph.graph.input],
            "outputs": [_describe(entry) | {"to": traced.readers[entry.name]} for entry in graph.graph.output],
        }

    def _trace(self, stage: "_Stage") -> bytes:
        file = io.BytesIO()
        with warnings.catch_warnings(action="ignore"), WithoutFloat64():  # Shapes are meant to become constants.
            try:
                # The newer exporter cannot write an opset below 18, and takes ten times as long.
                torch.onnx.export(
                    stage,
                    tuple(stage.inputs.values()),
                    file,  # type: ignore[arg-type]
                    input_names=list(stage.inputs),
                    output_names=list(stage.readers),
                    opset_version=self.opset,
                    export_params=False,
                    keep_initializers_as_inputs=True,  # Otherwise uninitialized weights would be merged as equal.
                    do_constant_folding=False,
                    dynamo=False,
                )
            except torch.onnx.errors.UnsupportedOperatorError as error:
                raise InputError.about(
                    "{title} cannot be written at opset {asked} ({reason}); use $opset {default}",
                    title=self.family.title,
                    asked=self.opset,
                    reason=str(error).partition(". ")[0],
                    default=DEFAULT_OPSET,
                ) from None
        return file.getvalue()

    def _write_weights(self, graph: Any, parameters: set[str], path: Path) -> None:
        """Write the real weights to an external file, and turn the graph's parameter inputs into references to it.

        A matrix that the graph only transposes is stored transposed.
        """
        import onnx

        users: dict[str, list[Any]] = {}
        for node in graph.node:
            for name in node.input:
                users.setdefault(name, []).append(node)
        with path.open("wb") as file:
            for entry in list(graph.input):
                name = entry.name
                if name.removeprefix("denoiser.") not in parameters:
                    continue
                graph.input.remove(entry)
                tensor = self.read(name.removeprefix("denoiser."), self.dtype)
                nodes = users.get(name, [])
                if [node.op_type for node in nodes] == ["Transpose"] and tensor.ndim == 2:
                    name = nodes[0].output[0]
                    tensor = tensor.T
                    graph.node.remove(nodes[0])
                file.write(bytes(-file.tell() % (_ALIGNMENT if tensor.nbytes >= _ALIGNMENT else 64)))
                stored = graph.initializer.add(name=name, dims=tensor.shape, data_type=entry.type.tensor_type.elem_type)
                stored.data_location = onnx.TensorProto.EXTERNAL
                for key, value in (("location", path.name), ("offset", file.tell()), ("length", tensor.nbytes)):
                    stored.external_data.add(key=key, value=str(value))
                file.write(tensor.contiguous().numpy().data)


class _Stage(nn.Module):
    """The module to trace for one stage: the whole forward pass, with stand-ins for the other stages' layers.

    The exporter drops whatever no output needs. `sources` has the stage that sends each input, and `readers` the
    stages that receive each output.
    """

    def __init__(
        self, denoiser: Network, family: ModelSpec, cuts: Sequence[str], stage: int, inputs: Mapping[str, Tensor]
    ) -> None:
        super().__init__()
        self.denoiser = denoiser
        self._arguments = list(inputs)
        layers = family.denoiser.blocks(denoiser) if cuts else []
        stage_of = stage_of_layers(layers, cuts)
        readers_of = reading_stages(layers, cuts)
        self.own_layers = [name for name, owner in stage_of.items() if owner == stage]
        self._tensors: dict[str, Tensor] = {}
        for layer in layers:
            module = denoiser.get_submodule(layer.name)
            wrap(module, "forward", functools.partial(self._run_layer, layer, module))
        self.inputs = dict(inputs)
        self.readers: dict[str, list[int]] = {}
        self.sources: dict[str, int] = {}
        self._run(dict(inputs))
        self.shapes = {name: list(tensor.shape) for name, tensor in self._tensors.items()}
        for name, tensor in self._tensors.items():
            layer_name = name.partition(":")[0]
            if layer_name in self.own_layers and readers_of[layer_name]:
                self.readers[name] = readers_of[layer_name]
            elif stage in readers_of.get(layer_name, ()):
                self.inputs[name] = tensor.clone()
                self.sources[name] = stage_of[layer_name]
        if stage == len(cuts):
            self.readers[PREDICTION] = []
        self.eval()

    def _run_layer(
        self, layer: Block, module: nn.Module, forward: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """Run a layer or its stand-in, and name its outputs. A graph input of the same name replaces an output."""
        output = forward(*args, **kwargs) if layer.name in self.own_layers else layer.stand_in(module, *args, **kwargs)
        tensors, structure = tree_flatten(output)
        named = [self._tensors.setdefault(f"{layer.name}:{index}", tensor) for index, tensor in enumerate(tensors)]
        return tree_unflatten(named, structure)

    def _run(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        arguments = _nest({name: tensors[name] for name in self._arguments})
        tensors[PREDICTION] = self.denoiser(**arguments, return_dict=False)[0]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        self._run(dict(zip(self.inputs, tensors, strict=True)))
        return tuple(self._tensors[name] for name in self.readers)


def _describe(entry: Any) -> dict[str, Any]:
    """Return the name, shape and dtype of a graph's input or output."""
    import onnx

    kind = entry.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    return {"name": entry.name, "shape": [side.dim_value for side in kind.shape.dim], "dtype": dtype}
