"""Hollow tensors, which have a shape but no values, so that a stock pipeline can run without weights.

Unlike a tensor on the meta device, a hollow one claims to be on the CPU and mixes with real tensors. Token ids, masks
and timesteps therefore keep their values, and code that branches on them runs as usual. Where a hollow tensor's
values are read, they are zeros.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEX = torch.ops.aten.index.Tensor
_MOST_REMEMBERED = 1 << 16
_results: dict[Hashable, Any] = {}
"""The meta results of operations, by their arguments' shapes. Computing one in Python takes far longer."""


class Hollow(Tensor):
    """A floating-point CPU tensor without values. Operations on it compute only the shapes of their results."""

    meta: Tensor
    """The tensor on the meta device that has the same layout."""
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, meta: Tensor) -> "Hollow":
        hollow: Any = Tensor._make_wrapper_subclass(
            cls, meta.size(), meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        hollow.meta = meta
        return hollow

    def __init__(self, meta: Tensor) -> None:
        super().__init__()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Hollow({tuple(self.meta.shape)}, {self.dtype})"

    def tolist(self) -> Any:
        return _zeros_like(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return _zeros_like(self).numpy()

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if function._schema.is_mutable:
            return _in_place(function, args, kwargs)
        if function is _INDEX:  # The indices are real, and a mask's values decide the result's shape.
            return Hollow(function(args[0].meta, args[1]))
        if not _NEED_VALUES.isdisjoint(function.tags):
            return _run_converted(function, _zeros_like, args, kwargs)
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("meta")}
        if function.is_view:
            return tree_map_only(Tensor, _from_meta, _run_converted(function, _as_meta, args, kwargs))
        key = function, _described(args), _described(tuple(kwargs.items()))
        if key not in _results:
            if len(_results) > _MOST_REMEMBERED:
                _results.clear()
            _results[key] = _run_converted(function, _as_meta, args, kwargs)
        result = _results[key]
        return _new_like(result) if isinstance(result, Tensor) else tree_map_only(Tensor, _new_like, result)


def _described(value: object) -> Hashable:
    """Return all that the shape of an operation's result can depend on, for one of its arguments."""
    if isinstance(value, Tensor):
        return value.size(), value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value), value


def _run_converted(function: Any, convert: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, convert, (args, kwargs))
    return function(*args, **kwargs)


def _in_place(function: Any, args: Any, kwargs: Any) -> Any:
    """Skip an operation that only overwrites values. One that changes a tensor's shape is applied."""
    target = kwargs.get("out", args[0])
    if torch.Tag.inplace_view in function.tags and isinstance(target, Hollow):
        function(target.meta, *args[1:], **kwargs)
        with torch._C._DisableTorchDispatch():
            function(*args, **kwargs)
    return target


def _as_meta(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Hollow):
        return tensor.meta
    return tensor if tensor.ndim == 0 else _empty_meta(tensor)  # A scalar on the CPU mixes with any device.


def _empty_meta(like: Tensor) -> Tensor:
    return torch.empty_strided(like.size(), like.stride(), dtype=like.dtype, device="meta")


def _zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.size(), dtype=tensor.dtype) if isinstance(tensor, Hollow) else tensor


def _from_meta(meta: Tensor) -> Tensor:
    """Return a hollow tensor, or real zeros for integers and booleans, which later operations may need to read."""
    if meta.is_floating_point() or meta.is_complex():
        return Hollow(meta)
    return torch.zeros(meta.shape, dtype=meta.dtype)


def _new_like(meta: Tensor) -> Tensor:
    return _from_meta(_empty_meta(meta))


class HollowWeight(Hollow):
    """A hollow parameter that reports when its shape is read, which offloading would change."""

    _is_param = True
    on_read: Callable[[], None] | None = None

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        if self.on_read:
            self.on_read()
        return self.meta.shape


def make_hollow(network: nn.Module) -> None:
    """Replace a network's parameters and buffers that are on the meta device by hollow ones."""
    for module in network.modules():
        for name, weight in module._parameters.items():
            if weight is not None and weight.is_meta:
                hollow: Any = HollowWeight(weight.detach()) if weight.is_floating_point() else _from_meta(weight)
                module._parameters[name] = hollow
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_meta:
                module._buffers[name] = _from_meta(buffer)


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """Return the storage that a real or hollow tensor shares with its views."""
    return (tensor.meta if isinstance(tensor, Hollow) else tensor).untyped_storage()
