"""Compiling a denoiser's transformer blocks with `torch.compile`, once for each kind of block.

The weights are inputs of the graph, so one graph serves every block of its kind, even if the weights are offloaded.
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
def _compiled(kind: str, dynamic: bool | None, backend: Any, is_whole: bool) -> Callable[..., Any]:
    """Return the `torch.compile`d function that runs one kind of block.

    Each kind gets its own copy of the function, since torch tracks dynamic sizes by function.
    """
    function = types.FunctionType(_forward.__code__.replace(co_name=f"{kind}_{dynamic}"), globals())
    return torch.compile(function, fullgraph=is_whole, dynamic=dynamic, backend=backend)


class _Twin:
    """A copy of a block for `torch.compile`, whose linear layers are replaced by ones that take LoRAs as inputs.

    It shares the block's weights. Switching LoRAs does not change its structure, so it needs no recompiling.
    """

    def __init__(self, block: Network, read_together: ReadTogether) -> None:
        self.read_together = read_together
        self._modules = list(block.modules())
        self._attachments = _attachments(self._modules[1:])
        self._sources: dict[Projection, list[tuple[Network, str]]] = {}
        """The parent and name of the layers that each projection replaces."""
        self._others: list[tuple[Network, str]] = []
        self.block = self._copy(block)
        lay_together(block, read_together)

    def _copy(self, module: Network) -> nn.Module:
        twin = copy.copy(module)
        twin._modules = dict(module._modules)
        fused = {}
        for names in self.read_together(module):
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
        self._sources[projection] = [(module, name) for name in names]
        return projection

    @property
    def is_altered(self) -> bool:
        """Whether a program has changed the block's hooks or attention processors since it was copied."""
        return _attachments(self._modules[1:]) != self._attachments

    def adapters(self, rows: int) -> list[list[PlainLoras]] | None:
        """Return the active LoRAs of the block's linear layers, or None if any active adapter is not a plain LoRA."""
        if any(each.scales() for each in filter(None, map(switched_parameters_of, self._modules))):
            return None
        others = (plain_loras(getattr(module, name), rows) for module, name in self._others)
        found = [
            [plain_loras(getattr(module, name), rows) for module, name in sources] for sources in self._sources.values()
        ]
        is_plain = all(each == () for each in others) and not any(None in own for own in found)
        return found if is_plain else None  # type: ignore[return-value]

    @contextmanager
    def prepared(self, adapters: list[list[PlainLoras]], rows: int) -> Iterator[nn.Module]:
        """Yield the block's copy, ready for one forward pass: its weights joined, and its active LoRAs concatenated."""
        call = calls.current() or calls.Call()
        stacks = [None] * len(adapters)
        if any(map(any, adapters)):
            kept = call.caches if call.device_scales is None else {}  # Scales on the device change between steps.
            key = self, rows, tuple(map(tuple, adapters))
            if key not in kept:
                kept[key] = [each.stack_of(own, rows) for each, own in zip(self._sources, adapters, strict=True)]
            stacks = kept[key]
        try:
            for projection, stack in zip(self._sources, stacks, strict=True):
                projection.join()
                projection.stack = stack
            yield self.block
        finally:
            for projection in self._sources:
                projection.release()


def _attachments(modules: Sequence[nn.Module]) -> list[object]:
    """Return each module's attention processor and numbers of hooks. A compiled graph would miss a change to them."""
    return [(vars(each).get("processor"), len(each._forward_hooks), len(each._forward_pre_hooks)) for each in modules]


def _with_plain_strides(tensor: Tensor) -> Tensor:
    """Return the tensor with contiguous strides. Some blocks return slices, whose layout would need a new graph."""
    return tensor.flatten().view(tensor.shape)


class _Block:
    """A block to compile. Blocks of the same `kind` share a graph."""

    def __init__(self, module: Network, varying: Mapping[str, int], twin: _Twin | None) -> None:
        self.module = module
        self.twin = twin
        self._signature = inspect.signature(module.forward)
        self._varying = varying
        self.kind = f"{type(module).__name__}_{key_of([each.extra_repr() for each in module.modules()])[:8]}"

    def allow_any_text_length(self, args: Any, kwargs: dict[str, Any]) -> None:
        arguments = self._signature.bind(*args, **kwargs).arguments if self._varying else {}
        for name, dim in self._varying.items():
            for tensor in filter(torch.is_tensor, tree_leaves(arguments.get(name))):
                torch._dynamo.maybe_mark_dynamic(tensor, dim % tensor.ndim)


class CompiledBlocks:
    """Wrap blocks so that they are compiled at their first run, and then run compiled.

    Args:
        varying: A block's arguments whose length follows the prompt, each with that dimension.
        read_together: Names a module's layers that read the same input, to be joined for generation. Training leaves it
            out, and its blocks are compiled as they are.
        is_required: Whether the user asked for it. If not, a failure to compile is only a warning.
        dynamic: As `torch.compile` takes it.
        is_whole: Whether a block must become one graph. Otherwise the code that cannot be compiled runs as it is.
    """

    def __init__(
        self,
        blocks: Sequence[Network],
        varying: Mapping[str, int],
        *,
        read_together: ReadTogether | None = None,
        is_required: bool,
        dynamic: bool | None = None,
        is_whole: bool = True,
    ) -> None:
        self._is_required = is_required
        self._dynamic = dynamic
        self._is_whole = is_whole
        self._lock = Lock()
        self._has_failed = False
        self._said: set[str] = set()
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
        if twin.is_altered and not self._is_whole:  # Some pipelines swap attention processors for each call.
            twin = block.twin = _Twin(block.module, twin.read_together)
        if twin.is_altered or torch.is_grad_enabled():
            if self._is_required:
                raise DiffloomError(
                    "compiled blocks cannot compute gradients, or run hooks or attention processors added later; "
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
        graph = _compiled(block.kind, self._dynamic, BACKEND, self._is_whole)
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
