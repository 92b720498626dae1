"""Transformer blocks compiled whole by `torch.compile`, once for each kind of block.

Weights are inputs of the graph, so it serves every block of its kind, be that resident or streamed.
"""

import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from diffloom.errors import DiffloomError, describe
from diffloom.io.logs import log
from diffloom.io.storage import key_of
from diffloom.kernels.matmul import is_pointwise
from diffloom.layers.adapters.parameters import switched_parameters_of
from diffloom.layers.adapters.switchable import PlainLoras, plain_loras
from diffloom.layers.joining import may_join
from diffloom.layers.layer import Layer
from diffloom.optimize.projections import Projection, ReadTogether, lay_together
from diffloom.runtime import calls
from diffloom.runtime.stock import Network
from diffloom.runtime.wrapping import Lock, wrap

BACKEND: Any = "inductor"
_DYNAMO = {
    "recompile_limit": 64,
    "accumulated_recompile_limit": 4096,
    "force_nn_module_property_static_shapes": False,  # Adapters have any rank.
    "allow_unspec_int_on_nn_module": True,  # A sequence split's token counts follow the prompt.
    "optimize_ddp": False,  # It would cut graphs, to overlap what the gaps between blocks already do.
}


def _forward(forward: Callable[..., Any], block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return forward(block, *args, **kwargs)


@functools.cache
def _compiled(kind: str, dynamic: bool | None, backend: Any) -> Callable[..., Any]:
    """torch learns by function which sizes vary, so each kind of block gets a function of its own."""
    function = types.FunctionType(_forward.__code__.replace(co_name=f"{kind}_{dynamic}"), globals())
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)


class _Twin:
    """A block with projections in place of its layers. It shares all weights, and adapters do not change its form."""

    def __init__(self, block: Network, read_together: ReadTogether) -> None:
        self._read_together, self._modules = read_together, list(block.modules())
        self._attachments = _attachments(self._modules[1:])
        self._places: dict[Projection, list[tuple[Network, str]]] = {}
        self._others: list[tuple[Network, str]] = []
        self.block = self._copy(block)
        lay_together(block, read_together)

    def _copy(self, module: Network) -> nn.Module:
        twin = copy.copy(module)
        twin._modules, fused = dict(module._modules), {}
        for names in self._read_together(module):
            if may_join([getattr(module, name) for name in names]):
                fused[names[0]] = self._project(module, names)
                twin._modules |= dict.fromkeys(names)
        for name, child in cast(dict[str, Network | None], twin._modules).items():
            if isinstance(child, Layer) and is_pointwise(child):
                twin._modules[name] = self._project(module, [name])
            elif child is not None and child._modules and not isinstance(child, Layer):
                twin._modules[name] = self._copy(child)
            elif child is not None:
                self._others.append((module, name))
        if fused:
            twin.fused = nn.ModuleDict(fused)
        return twin

    def _project(self, module: Network, names: Sequence[str]) -> Projection:
        projection = Projection([getattr(module, name) for name in names])
        self._places[projection] = [(module, name) for name in names]
        return projection

    @property
    def is_altered(self) -> bool:
        return _attachments(self._modules[1:]) != self._attachments

    def adapters(self, rows: int) -> list[list[PlainLoras]] | None:
        """Return the adapters of each projection's layers, or None if one is more than a product of two matrices."""
        if any(each.scales() for each in filter(None, map(switched_parameters_of, self._modules))):
            return None
        others = (plain_loras(getattr(module, name), rows) for module, name in self._others)
        found = [
            [plain_loras(getattr(module, name), rows) for module, name in places] for places in self._places.values()
        ]
        is_plain = all(each == () for each in others) and not any(None in own for own in found)
        return found if is_plain else None  # type: ignore[return-value]

    @contextmanager
    def prepared(self, adapters: list[list[PlainLoras]], rows: int) -> Iterator[nn.Module]:
        call, stacks = calls.current() or calls.Call(), [None] * len(adapters)
        if any(map(any, adapters)):
            kept = call.caches if call.device_scales is None else {}  # Scales on the device change between steps.
            if (key := (self, rows, tuple(map(tuple, adapters)))) not in kept:
                kept[key] = [each.stack_of(own, rows) for each, own in zip(self._places, adapters, strict=True)]
            stacks = kept[key]
        try:
            for projection, stack in zip(self._places, stacks, strict=True):
                projection.join()
                projection.stack = stack
            yield self.block
        finally:
            for projection in self._places:
                projection.release()


def _attachments(modules: Sequence[nn.Module]) -> list[object]:
    """Return what a program may add to modules, and a graph that was made before would leave out."""
    return [(vars(each).get("processor"), len(each._forward_hooks), len(each._forward_pre_hooks)) for each in modules]


def _with_plain_strides(tensor: Tensor) -> Tensor:
    """A graph is for one layout, and some blocks hand on slices of a larger tensor."""
    return tensor.flatten().view(tensor.shape)


class _Block:
    def __init__(self, module: nn.Module, varying: Mapping[str, int], twin: _Twin | None) -> None:
        self.module, self.twin, self._signature = module, twin, inspect.signature(module.forward)
        self._varying = varying
        self.kind = f"{type(module).__name__}_{key_of([each.extra_repr() for each in module.modules()])[:8]}"

    def allow_any_text_length(self, args: Any, kwargs: dict[str, Any]) -> None:
        arguments = self._signature.bind(*args, **kwargs).arguments if self._varying else {}
        for name, dim in self._varying.items():
            for tensor in filter(torch.is_tensor, tree_leaves(arguments.get(name))):
                torch._dynamo.maybe_mark_dynamic(tensor, dim % tensor.ndim)


class CompiledBlocks:
    """Runs blocks through their graphs.

    Args:
        varying: A block's arguments whose length follows the prompt, each with that dimension.
        read_together: For drawing. Without it the blocks are compiled as they are, for a backward pass.
        is_required: Whether the user asked for it. If not, a failure to compile is only a warning.
        dynamic: As `torch.compile` takes it.
    """

    def __init__(
        self,
        blocks: Sequence[Network],
        varying: Mapping[str, int],
        *,
        read_together: ReadTogether | None = None,
        is_required: bool,
        dynamic: bool | None = None,
    ) -> None:
        self._is_required, self._dynamic, self._lock = is_required, dynamic, Lock()
        self._has_failed, self._said = False, set[str]()
        self.runs = 0
        """How often a graph has run."""
        for module in blocks:
            block = _Block(module, varying, read_together and _Twin(module, read_together))
            wrap(module, "forward", functools.partial(self._run, block))

    def _run(self, block: _Block, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        eager = functools.partial(forward, *args, **kwargs)
        if self._has_failed or torch.compiler.is_compiling():
            return eager()
        if (twin := block.twin) is None:  # Samples and validation are too rare to repay graphs of their own.
            return self._call(block, block.module, args, kwargs, eager) if torch.is_grad_enabled() else eager()
        if twin.is_altered or torch.is_grad_enabled():
            if self._is_required:
                raise DiffloomError(
                    "compiled blocks take no gradients, and no new hooks or attention processors; "
                    'to use those, load the model with engine="eager"'
                )
            return eager()
        rows = len(next(each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)))
        if (adapters := twin.adapters(rows)) is None:
            self._say_once(
                log.warning,
                "blocks run uncompiled with a switchable adapter that is more than a LoRA; "
                "to keep them compiled, load the adapter with the model, as --lora",
            )
            return eager()
        with self._lock.held, twin.prepared(adapters, rows) as module:
            return self._call(block, module, args, kwargs, eager)

    def _call(self, block: _Block, module: nn.Module, args: object, kwargs: object, eager: Callable[[], Any]) -> Any:
        self._say_once(log.info, f"compiling the {type(module).__name__}s; torch caches the result for later runs")
        graph = _compiled(block.kind, self._dynamic, BACKEND)
        args, kwargs = tree_map_only(Tensor, _with_plain_strides, (args, kwargs))
        block.allow_any_text_length(args, kwargs)
        # With `dynamic=True`, torch takes even constant floats as inputs, and then fails inside autograd functions.
        options = _DYNAMO | {"specialize_float": self._dynamic is True}
        try:
            with torch._dynamo.config.patch(options), torch.fx.experimental._config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
                output = graph(type(module).forward, module, args, kwargs)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            cause = f"torch could not compile ({describe(error).splitlines()[0][:300]})"
            if self._is_required:
                raise DiffloomError(
                    f"{cause}; install a C compiler, and Triton for a GPU, or use the eager engine"
                ) from error
            log.warning("%s, so the job goes on uncompiled, which is slower", cause)
            self._has_failed = True
            return eager()
        self.runs += 1
        return output

    def _say_once(self, say: Callable[[str], None], message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)
