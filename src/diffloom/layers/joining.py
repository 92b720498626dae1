"""Storing several layers' weights next to each other in memory, so that one matmul computes all their outputs."""

import copy
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from diffloom.layers.layer import Layer, as_layer

_EMPTY_LAYER = as_layer(nn.Linear(1, 1, bias=False, device="meta"))


def as_one(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """Return a view that equals `torch.cat(tensors, dim)`, or None unless the tensors are adjacent in memory."""
    for earlier, later in itertools.pairwise(tensors):
        end = earlier.storage_offset() + earlier.shape[dim] * earlier.stride(dim)
        is_alike = later.stride() == earlier.stride() and later.dtype == earlier.dtype
        if not is_alike or later.untyped_storage() is not earlier.untyped_storage() or later.storage_offset() != end:
            return None
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
    return tensors[0].as_strided(shape, tensors[0].stride())


def join_attribute(owners: Sequence[object], name: str) -> Tensor:
    """Concatenate the tensor attribute `name` of several objects, and leave each object with a view of the result.

    A later call therefore copies nothing, unless the tensors have moved.
    """
    tensors = [getattr(owner, name) for owner in owners]
    if (whole := as_one(tensors)) is not None:
        return _detached_like(tensors[0], whole)
    with torch.inference_mode(False):
        whole = torch.cat(tensors)
        for owner, part in zip(owners, whole.split([len(tensor) for tensor in tensors]), strict=True):
            setattr(owner, name, _detached_like(tensors[0], part))
        return _detached_like(tensors[0], whole)


def _detached_like(original: Tensor, tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor, requires_grad=False) if isinstance(original, nn.Parameter) else tensor.detach()


def may_join(layers: Sequence[Layer]) -> bool:
    """Return whether one matmul can compute the outputs of these linear layers, which read the same input."""
    formats = {repr(layer.stored) for layer in layers}
    joinable = (layer.reduce is None and (layer.stored is None or layer.stored.may_join(layer)) for layer in layers)
    return len(formats) == 1 and all(joinable)


def weight_data(layer: Layer) -> Tensor | None:
    """Return a layer's weight or its quantized data, or None while that tensor is offloaded."""
    data = layer.weight if layer.stored is None else layer.stored.data
    return data if data is not None and data.numel() else None


def joined(layers: Sequence[Layer]) -> Layer:
    """Return one layer whose output is the concatenated outputs of `layers`. Their weights must not be offloaded."""
    first = layers[0]
    whole = copy.copy(_EMPTY_LAYER)
    whole._parameters = {"weight": None, "bias": None}
    whole._modules = {}
    if first.bias is not None:
        whole.bias = join_attribute(layers, "bias")
    if first.stored is None:
        whole.weight = join_attribute(layers, "weight")
    else:
        whole.stored = first.stored.join([layer.stored for layer in layers])
    return whole
