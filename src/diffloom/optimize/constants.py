"""Caching the small constant tensors that diffusers' denoisers create in `forward`.

Creating each of them anew would wait for the GPU at every step.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffloom.device.streams import upload
from diffloom.runtime import calls
from diffloom.runtime.wrapping import wrap

_scope: ContextVar[ExitStack | None] = ContextVar("scope", default=None)


class _CachedConstants(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in (torch.tensor, torch.as_tensor) or isinstance(args[0], Tensor) or "device" not in kwargs:
            return function(*args, **kwargs)
        kept = (calls.current() or calls.Call()).caches
        key = _CachedConstants, repr((args, kwargs))
        if key not in kept:
            kept[key] = upload(function(*args, **kwargs | {"device": "cpu"}), torch.device(kwargs["device"]))
        return kept[key]


def keep_constants(denoiser: nn.Module, until: nn.Module) -> None:
    """Make a denoiser create its constant tensors once for each pipeline call.

    Watching for them costs time, so it stops when the module `until` runs.
    """
    wrap(denoiser, "forward", functools.partial(_watch, denoiser))
    wrap(until, "forward", _stop_watching)


def _watch(denoiser: nn.Module, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    if torch.compiler.is_compiling() or next(denoiser.parameters()).is_cpu:
        return forward(*args, **kwargs)
    with ExitStack() as scope:
        scope.callback(_scope.reset, _scope.set(scope))
        scope.enter_context(_CachedConstants())
        return forward(*args, **kwargs)


def _stop_watching(forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    if not torch.compiler.is_compiling() and (scope := _scope.get()):
        scope.close()
    return forward(*args, **kwargs)
