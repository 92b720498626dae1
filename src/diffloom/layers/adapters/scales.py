"""Converting a LoRA's scale for each prompt into its scale for each batch entry that the denoiser computes."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from diffloom.device.streams import upload
from diffloom.errors import InputError
from diffloom.runtime import calls


def scales_for_entries(name: str, by_prompt: Sequence[float], batch_size: int, call: calls.Call | None) -> list[float]:
    """Return the LoRA `name`'s scale for each batch entry that this rank computes, given its scale for each prompt."""
    entries = range(batch_size)
    images = batch_size
    if call and call.rows is not None:
        branches = call.count_branches() if len(by_prompt) > 1 else 1
        if branches is None and len(by_prompt) != call.all_rows:
            raise InputError(
                f"the LoRA {name} has a scale for each prompt, but this pipeline does not show which batch entries "
                f"belong to which prompt; give one scale, or one for each of the denoiser's {call.all_rows} entries"
            )
        entries = call.rows
        images = call.all_rows // (branches or 1)
    scales = [by_prompt[entry % images * len(by_prompt) // images] for entry in entries]
    if images % len(by_prompt) or (len(entries) != batch_size and len(set(scales)) > 1):
        raise InputError(f"the LoRA {name} has {len(by_prompt)} scales; give a single scale, or one for each prompt")
    return scales


def row_scales_of(call: calls.Call, batch_size: int) -> dict[str, tuple[float, ...]]:
    """Return the scale for each batch entry of every LoRA in a pipeline call that is active for any entry."""
    by_entry = {
        name: tuple(scales_for_entries(name, by_prompt, batch_size, call))
        for name, by_prompt in (call.adapters or {}).items()
    }
    return {name: scales for name, scales in by_entry.items() if any(scales)}


def as_tensor(scales: Sequence[float] | Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return LoRA scales as a tensor on a device. Recent ones are cached, to save the transfers."""
    return scales.to(dtype) if isinstance(scales, Tensor) else _upload_scales(tuple(scales), device, dtype)


@functools.lru_cache(64)
def _upload_scales(scales: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return upload(torch.tensor(scales, dtype=dtype), device)
