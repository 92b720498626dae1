"""Laying several layers' tensors side by side in memory, so that one product can serve them all."""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from diffloom.layers.layer import Layer, as_layer

_BLANK = as_layer(nn.Linear(1, 1, bias=False, device="meta"))


def as_one(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """Return what `torch.cat` would as a view, if the tensors follow each other in memory along this dimension."""
    for earlier, later in itertools.pairwise(tensors):
        end = earlier.storage_offset() + earlier.shape[dim] * earlier.stride(dim)
        is_alike = later.stride() == earlier.stride() and later.dtype == earlier.dtype
        if not is_alike or later.untyped_storage() is not earlier.untyped_storage() or later.storage_offset() != end:
            return None
    shape = list(tensors[0].shape)
    shape[dim] = sum(each.shape[dim] for each in tensors)
    return tensors[0].as_strided(shape, tensors[0].stride())


def in_one_piece(owners: Sequence[object], name: str) -> Tensor:
    """Return the owners' tensors as one. They become views of it, so it is copied only if they have moved."""
    tensors = [getattr(owner, name) for owner in owners]
    is_parameter = isinstance(tensors[0], nn.Parameter)
    like: Any = functools.partial(nn.Parameter, requires_grad=False) if is_parameter else Tensor.detach
    if (whole := as_one(tensors)) is not None:
        return like(whole)
    with torch.inference_mode(False):
        whole = torch.cat(tensors)
        for owner, part in zip(owners, whole.split([len(each) for each in tensors]), strict=True):
            setattr(owner, name, like(part))
        return like(whole)


def may_join(layers: Sequence[Layer]) -> bool:
    """Return whether one matmul can serve these linear layers, which read the same input."""
    formats = {repr(each.stored) for each in layers}
    are_joinable = (each.reduce is None and (each.stored is None or each.stored.may_join(each)) for each in layers)
    return len(formats) == 1 and all(are_joinable)


def weight_data(layer: Layer) -> Tensor | None:
    """Return a layer's large tensor, in whatever format it has, or None while that is offloaded."""
    data = layer.weight if layer.stored is None else layer.stored.data
    return data if data is not None and data.numel() else None


def joined(layers: Sequence[Layer]) -> Layer:
    """Return a layer that gives the outputs of all these, side by side. Call it while they hold their weights."""
    first = layers[0]
    whole = copy.copy(_BLANK)
    whole._parameters = {"weight": None, "bias": None}
    whole._modules = {}
    if first.bias is not None:
        whole.bias = in_one_piece(layers, "bias")
    if first.stored is None:
        whole.weight = in_one_piece(layers, "weight")
    else:
        whole.stored = first.stored.join([layer.stored for layer in layers if layer.stored is not None])
    return whole
