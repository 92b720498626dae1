"""Keeping a stock scheduler from waiting for the GPU at each step.

Schedulers move noise, tables and single numbers to the GPU with copies that wait until its queue is empty. The GPU
then idles while the CPU queues the next step. The schedulers' own code still runs; only those copies change.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffloom.device.streams import upload
from diffloom.runtime import calls
from diffloom.runtime.stock import Scheduler
from diffloom.runtime.wrapping import wrap

_METHODS_WITH_LATENTS = "step", "add_noise", "scale_noise"


def avoid_waits(scheduler: Scheduler) -> None:
    """Keep a scheduler from waiting for the GPU. This applies only in diffloom's own calls, not in a program's loop."""
    wrap(scheduler, "set_timesteps", functools.partial(_with_tables_on_cpu, scheduler))
    for method in _METHODS_WITH_LATENTS:
        if hasattr(scheduler, method):
            wrap(scheduler, method, _without_waiting)


def _is_own_call() -> bool:
    call = calls.current()
    return call is not None and call.is_declared


def _with_tables_on_cpu(
    scheduler: Scheduler, set_timesteps: Callable[..., object], /, *args: object, **kwargs: object
) -> None:
    """Move the timesteps and noise levels to the CPU, where schedulers and pipelines read single values of them."""
    set_timesteps(*args, **kwargs)
    if _is_own_call():
        for name, value in vars(scheduler).items():
            if isinstance(value, Tensor) and value.is_cuda:
                setattr(scheduler, name, value.cpu())


def _without_waiting(method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    if all(each.is_cpu for each in tensors) or not _is_own_call():
        return method(*args, **kwargs)
    with _QueuedCopies():
        return method(*args, **kwargs)


class _QueuedCopies(TorchFunctionMode):
    """A torch function mode that makes copies to the GPU asynchronous, and leaves scalars on the CPU.

    GPU kernels take those scalars by value.
    What is computed from those numbers alone then stays on the CPU too, such as UniPC's small linear systems.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.to and args[0].is_cpu:
            return _moved(*args, **kwargs)
        if function is torch.ones and args == ((),):
            return function(*args, **kwargs | {"device": "cpu"})
        if function is Tensor.__getitem__ and not args[0].is_cpu and _is_list_of_indices(args[1]):
            return args[0][upload(torch.tensor(args[1]), args[0].device)]
        return function(*args, **kwargs)


def _moved(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Do `Tensor.to` for a CPU tensor without waiting for the GPU. A scalar stays on the CPU."""
    target = tensor.new_empty(0).to(*args, **kwargs)
    if target.is_cpu:
        return tensor.to(*args, **kwargs)
    tensor = tensor.to(target.dtype)
    return upload(tensor, target.device) if tensor.ndim else tensor


def _is_list_of_indices(index: object) -> bool:
    return isinstance(index, list) and bool(index) and all(type(each) is int for each in index)
