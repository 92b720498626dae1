"""From an adapter's scale for each prompt to its scale for each row that the denoiser computes."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from diffloom.device.streams import upload
from diffloom.errors import InputError
from diffloom.runtime import calls


def by_row_of(name: str, by_prompt: Sequence[float], rows: int, call: calls.Call | None) -> list[float]:
    own, images = range(rows), rows
    if call and call.rows is not None:
        branches = call.count_branches() if len(by_prompt) > 1 else 1
        if branches is None and len(by_prompt) != call.all_rows:
            raise InputError(
                f"the adapter {name} has a scale for each prompt, but this pipeline's loop does not show which rows "
                f"belong to which prompt; give one scale, or one for each of the denoiser's {call.all_rows} rows"
            )
        own, images = call.rows, call.all_rows // (branches or 1)
    scales = [by_prompt[row % images * len(by_prompt) // images] for row in own]
    if images % len(by_prompt) or (len(own) != rows and len(set(scales)) > 1):
        raise InputError(f"the adapter {name} has {len(by_prompt)} scales; give a single scale, or one for each prompt")
    return scales


def row_scales_of(call: calls.Call, rows: int) -> dict[str, tuple[float, ...]]:
    """Return each row's scale for those of a call's adapters that are on for any row."""
    by_row = {name: tuple(by_row_of(name, each, rows, call)) for name, each in (call.adapters or {}).items()}
    return {name: each for name, each in by_row.items() if any(each)}


def as_tensor(values: Sequence[float] | Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return values.to(dtype) if isinstance(values, Tensor) else _uploaded(tuple(values), device, dtype)


@functools.lru_cache(64)  # Each new one is a transfer to the device.
def _uploaded(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return upload(torch.tensor(values, dtype=dtype), device)
