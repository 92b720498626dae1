"""Choosing the attention kernel of a job, by the user's option or by the device."""

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend
from torch import Tensor

from diffloom.device.capabilities import best_attention_backend
from diffloom.errors import InputError, describe, require_choice
from diffloom.io.logs import log
from diffloom.kernels import dispatch
from diffloom.kernels.attention import Backend, Kernel


def _attend_as_measured(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    operation = "gpu_attention_backward" if torch.is_grad_enabled() else "gpu_attention"
    return dispatch.first_that_takes(operation, query.to(value.dtype), key.to(value.dtype), value, mask)


def choose_attention(name: str | None, device: torch.device, dtype: torch.dtype, *, trains: bool = False) -> Kernel:
    if name is None and device.type == "cpu":
        return dispatch.attend
    if name is not None:
        require_choice("attention back end", name, [each.value for each in AttentionBackendName])
        if failure := _failure_of(name, device, dtype):
            raise InputError(f"{failure}; choose another back end, or leave out --attention-backend")
        return Backend(AttentionBackendName(name))
    if device.type == "cuda":
        return _attend_as_measured
    # Not all of them have a backward pass.
    if trains or dtype == torch.float32 or not (best := best_attention_backend(device)):
        return Backend()
    if failure := _failure_of(best, device, dtype):
        log.warning("%s, so torch's own attention is used", failure)
        return Backend()
    return Backend(AttentionBackendName(best), needs_half=True)


def _failure_of(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    backend, trial = AttentionBackendName(name), torch.ones(1, 128, 2, 64, dtype=dtype, device=device)
    try:
        with attention_backend(backend):  # It checks the package, and fetches a kernel from the Hub.
            Backend(backend)(trial, trial, trial, None)
    except Exception as error:
        return f"the attention back end {name} fails on this {device.type} ({describe(error).splitlines()[0][:300]})"
    return None
