"""Laying several layers' tensors side by side in memory, so that one product can serve them all."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def in_one_piece(owners: Sequence[object], name: str) -> Tensor:
    """Return the owners' tensors as one. They become views of it, so it is copied only if they have moved."""
    tensors = [getattr(owner, name) for owner in owners]
    first, rows = tensors[0], [len(each) for each in tensors]
    like: Any = (
        functools.partial(nn.Parameter, requires_grad=False) if isinstance(first, nn.Parameter) else Tensor.detach
    )
    if all(
        later.untyped_storage() is earlier.untyped_storage()
        and later.storage_offset() == earlier.storage_offset() + earlier.numel()
        for earlier, later in itertools.pairwise(tensors)
    ):
        return like(first.as_strided((sum(rows), *first.shape[1:]), first.stride()))
    with torch.inference_mode(False):
        whole = torch.cat(tensors)
        for owner, part in zip(owners, whole.split(rows), strict=True):
            setattr(owner, name, like(part))
        return like(whole)
