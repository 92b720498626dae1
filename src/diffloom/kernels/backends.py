"""Choosing a job's attention kernel, from the user's `attention_backend` option or from the device."""

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend
from torch import Tensor

from diffloom.device.capabilities import best_attention_backend
from diffloom.errors import InputError, describe, require_choice
from diffloom.io.logs import log
from diffloom.kernels import dispatch
from diffloom.kernels.attention import Backend, Kernel


def choose_attention(name: str | None, device: torch.device, dtype: torch.dtype, *, trains: bool = False) -> Kernel:
    """Return the attention kernel of the diffusers backend `name`, or without a name the best one for the device."""
    if name is not None:
        require_choice("attention backend", name, [backend.value for backend in AttentionBackendName])
        if failure := _try_backend(name, device, dtype):
            raise InputError.about("{failure}; choose another one, or leave out $attention_backend", failure=failure)
        return Backend(AttentionBackendName(name))
    if device.type == "cpu":
        return dispatch.attend
    if device.type == "cuda":
        return _attend_with_measured_kernel
    # Training uses torch's own kernel, since not every backend has a backward pass.
    best = None if trains or dtype == torch.float32 else best_attention_backend(device)
    if best is None:
        return Backend()
    if failure := _try_backend(best, device, dtype):
        log.warning("%s, so torch's own attention is used", failure)
        return Backend()
    return Backend(AttentionBackendName(best), needs_half=True)


def _attend_with_measured_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    operation = "gpu_attention_backward" if torch.is_grad_enabled() else "gpu_attention"
    return dispatch.run_first_supported(operation, query.to(value.dtype), key.to(value.dtype), value, mask)


def _try_backend(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Run an attention backend on a small input. Return a description of its failure, or None if it works."""
    backend = AttentionBackendName(name)
    ones = torch.ones(1, 128, 2, 64, dtype=dtype, device=device)
    try:
        with attention_backend(backend):  # This checks that its package is installed, and fetches any Hub kernel.
            Backend(backend)(ones, ones, ones, None)
    except Exception as error:
        return f"the attention backend {name} fails on this {device.type} ({describe(error).splitlines()[0][:300]})"
    return None
