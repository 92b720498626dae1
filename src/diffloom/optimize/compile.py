"""Transformer blocks for a CPU, compiled ahead of time by torch's Inductor, which fuses their norms and activations.

A graph calls back for its linear layers, convolutions and attention. So it holds no weight, serves every
block of its kind, keeps the tuned and quantized kernels, and loads without being traced again.
"""

import copy
import functools
import inspect
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from diffloom.device.capabilities import hardware_identity
from diffloom.errors import DiffloomError, describe
from diffloom.io import artifacts
from diffloom.io.cache import is_intact
from diffloom.io.logs import log
from diffloom.io.storage import key_of, read_json, write_json
from diffloom.runtime.wrapping import wrap

_PACKAGE, _TIMING = "block.pt2", "timing.json"
_REQUIRED_GAIN = 1.03

REFUSAL = (
    "compiled blocks take no gradients, and no new hooks, attention processors or arguments to them; "
    'load with engine="eager"'
)

_running = threading.local()


def attachments(modules: Sequence[nn.Module]) -> list[Any]:
    """What a program may add to modules, and a graph that was made before would leave out."""
    return [(vars(each).get("processor"), len(each._forward_hooks), len(each._forward_pre_hooks)) for each in modules]


def _call_back(inputs: list[Tensor], name: str, shape: list[int], channels_last: bool) -> Tensor:
    output = _running.call(name, inputs)
    return output.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def _blank_result(inputs: list[Tensor], name: str, shape: list[int], channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=inputs[-1].dtype, device=inputs[-1].device, memory_format=layout)


torch.library.define("diffloom::call_back", "(Tensor[] inputs, str name, int[] shape, bool channels_last) -> Tensor")
torch.library.impl("diffloom::call_back", "default", _call_back)
torch.library.register_fake("diffloom::call_back", _blank_result)


class _CallBack(nn.Module):
    def __init__(self, name: str, layer: Any) -> None:
        super().__init__()
        layer = getattr(layer, "base_layer", layer)
        self._name, self._is_convolution = name, hasattr(layer, "kernel_size")
        self._channels = getattr(layer, "out_channels", None) or getattr(layer, "out_features", None)

    def forward(self, states: Tensor, **text: Any) -> Tensor:
        shape, dim = list(states.shape), 1 if self._is_convolution else -1
        shape[dim] = self._channels or shape[dim]
        return torch.ops.diffloom.call_back([states], self._name, shape, self._is_convolution)


def _attend_by_calling_back(name: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    inputs = [query, key, value] if mask is None else [mask, query, key, value]
    return torch.ops.diffloom.call_back(inputs, f"{name}:kernel", list(query.shape), False)


def _is_called_back(module: nn.Module) -> bool:
    """Cross-attention is, so that a graph does not depend on the prompt's length."""
    is_layer = isinstance(module, nn.Linear | nn.Conv2d) or hasattr(module, "base_layer")
    return is_layer or getattr(module, "is_cross_attention", False)


def _skeleton(module: Any, name: str = "") -> nn.Module:
    """A copy that shares the small parameters, with a call back in place of each layer."""
    if _is_called_back(module):
        return _CallBack(name, module)
    twin = copy.copy(module)
    twin._parameters = dict(module._parameters)
    twin._modules = {key: _skeleton(child, f"{name}.{key}".lstrip(".")) for key, child in module.named_children()}
    if not name:
        del twin.forward
        twin._forward_hooks, twin._forward_pre_hooks = {}, {}
    if hasattr(getattr(module, "processor", None), "kernel"):
        twin.processor = type(module.processor)(functools.partial(_attend_by_calling_back, name))
    return twin


class _Traced(nn.Module):
    """A block as a function of its tensors. The skeleton is no child, so the graph stores none of it."""

    def __init__(self, run: Callable[[Sequence[Tensor]], Any]) -> None:
        super().__init__()
        self._run = run

    def forward(self, *tensors: Tensor) -> Any:
        return self._run(tensors)


class _Block:
    def __init__(self, module: nn.Module, text_arguments: Mapping[str, str]) -> None:
        self.module, self._signature, self._text_arguments = module, inspect.signature(module.forward), text_arguments
        self._inner: list[Any] = []
        self._parameters = [name for name, _ in module.named_parameters(recurse=False)]
        self._collect(module, "")
        self._has_cross_attention = any(getattr(each, "is_cross_attention", False) for each in module.modules())
        self._attachments = attachments(self._inner)
        shapes = [(name, each.extra_repr()) for name, each in module.named_modules() if each.extra_repr()]
        self.kind = key_of(shapes, [(type(each).__name__, getattr(each, "eps", None)) for each in self._inner])
        self.kind += key_of(
            [(type(each.processor).__name__, each.heads) for each in self._inner if hasattr(each, "heads")]
        )

    def _collect(self, module: nn.Module, prefix: str) -> None:
        for key, child in module.named_children():
            if not _is_called_back(child):
                self._inner.append(child)
                self._parameters += [f"{prefix}{key}.{name}" for name, _ in child.named_parameters(recurse=False)]
                self._collect(child, f"{prefix}{key}.")

    def is_altered(self, kwargs: dict[str, Any]) -> bool:
        """By a new processor or hook, or by options for the processors, which would not reach cross-attention."""
        has_options = self._has_cross_attention and any(isinstance(each, dict) and each for each in kwargs.values())
        return has_options or attachments(self._inner) != self._attachments

    def bind(self, args: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the graph takes, and what goes past it to cross-attention."""
        arguments, text = self._signature.bind(*args, **kwargs).arguments, {}
        if self._has_cross_attention:
            text = {inner: arguments.pop(outer, None) for outer, inner in self._text_arguments.items()}
        parameters = {name: self.module.get_parameter(name).detach() for name in self._parameters}
        return {"parameters": parameters, "arguments": dict(arguments)}, text

    def answer(self, text: dict[str, Any], name: str, inputs: list[Tensor]) -> Tensor:
        path, _, kernel = name.partition(":")
        layer: Any = self.module.get_submodule(path)
        if kernel:
            return layer.processor.kernel(*inputs[-3:], inputs[0] if len(inputs) > 3 else None)
        return layer(*inputs, **(text if getattr(layer, "is_cross_attention", False) else {}))


class CompiledBlocks:
    """Runs blocks through their compiled graphs.

    Args:
        text_arguments: From a block's name for each argument that only cross-attention reads, that one's name.
        builds: Whether to compile. If not, it uses the cached graphs that were faster than eager when built.
    """

    def __init__(
        self, blocks: Sequence[nn.Module], text_arguments: Mapping[str, str], device: torch.device, *, builds: bool
    ) -> None:
        self._builds = builds
        self.runs = 0
        """How often a graph has run."""
        self._graphs: dict[str, Any] = {}
        self._setting = key_of(artifacts.code_identity(), hardware_identity(device))
        for module in blocks:
            wrap(module, "forward", functools.partial(self._run, _Block(module, text_arguments)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graphs": {}}  # A copy loads them from the cache.

    def _run(self, block: _Block, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if block.is_altered(kwargs) or torch.is_grad_enabled() or torch.compiler.is_compiling():
            if self._builds:
                raise DiffloomError(REFUSAL)
            return forward(*args, **kwargs)
        inputs, text = block.bind(args, kwargs)
        layout = tree_map_only(Tensor, lambda each: f"{each.dtype}{list(each.shape)}", inputs)
        key = "block-" + key_of(self._setting, block.kind, repr(layout))
        _running.call = functools.partial(block.answer, text)
        try:
            if key not in self._graphs:
                self._graphs[key] = self._open(key, block, inputs, functools.partial(forward, *args, **kwargs))
            graph = self._graphs[key]
            self.runs += graph is not None
            return forward(*args, **kwargs) if graph is None else graph(*_dense_tensors(inputs))
        finally:
            del _running.call

    def _open(self, key: str, block: _Block, inputs: dict[str, Any], eager: Callable[[], Any]) -> Any:
        if not self._builds and not is_intact(artifacts.folder() / key):
            return None
        with artifacts.entry(key, functools.partial(self._build, block, inputs, eager)) as folder:
            timing = read_json(folder / _TIMING)
            if self._builds or timing["eager"] > timing["compiled"] * _REQUIRED_GAIN:
                return self._load(folder)
        return None

    def _load(self, folder: Path) -> Callable[..., Any]:
        # torch's public loader imports the whole compiler, which takes seconds.
        loader = torch._C._aoti.AOTIModelPackageLoader(str(folder / _PACKAGE), "model", False, 1, -1)

        def run(*tensors: Tensor) -> Any:
            outputs = loader.run(list(tensors))
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        return run

    def _build(self, block: _Block, inputs: dict[str, Any], eager: Callable[[], Any], folder: Path) -> None:
        log.info("compiling a %s; later runs at this size reuse it", type(block.module).__name__)
        skeleton, (leaves, packaging) = _skeleton(block.module), tree_flatten(inputs)

        def run(tensors: Sequence[Tensor]) -> Any:
            remaining = iter(tensors)
            call = tree_unflatten([next(remaining) if isinstance(each, Tensor) else each for each in leaves], packaging)
            return torch.func.functional_call(skeleton, call["parameters"], (), call["arguments"])

        tensors = _dense_tensors(inputs)
        program = torch.export.export(_Traced(run), tuple(tensor.clone() for tensor in tensors))
        try:
            torch._inductor.aoti_compile_and_package(program, package_path=str(folder / _PACKAGE))
        except Exception as error:
            raise DiffloomError(
                f"torch could not compile ({describe(error).splitlines()[0]}); "
                "it needs a C++ compiler, so install one, or use --engine eager"
            ) from error
        trials: dict[str, Any] = {"eager": eager, "compiled": functools.partial(self._load(folder), *tensors)}
        rounds = [{name: self._seconds(trial) for name, trial in trials.items()} for _ in range(3)]
        write_json(folder / _TIMING, {name: min(times[name] for times in rounds) for name in trials})

    def _seconds(self, work: Callable[[], Any]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started


def _dense_tensors(inputs: dict[str, Any]) -> list[Tensor]:
    return [leaf.contiguous() for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


def any_are_cached() -> bool:
    return any(artifacts.folder().glob("block-*"))
