"""Stand-ins for a denoiser's costly operations, which write their ONNX nodes while tracing, but compute nothing."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffloom.optimize.portable import rms_norm, use_plain_layers
from diffloom.weights.networks import assign


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, states: Tensor, weight: Tensor) -> Tensor:
        return states.new_zeros(*states.shape[:-1], weight.shape[0])

    @staticmethod
    def symbolic(graph: Any, states: Any, weight: Any) -> Any:
        return graph.op("MatMul", states, graph.op("Transpose", weight, perm_i=[1, 0]))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
        kernel, stride, padding, dilation, _ = geometry
        sides = zip(image.shape[2:], kernel, stride, padding, dilation, strict=True)
        size = [(int(side) + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, step, pad, gap in sides]
        return image.new_zeros(image.shape[0], weight.shape[0], *size)

    @staticmethod
    def symbolic(graph: Any, image: Any, weight: Any, bias: Any, geometry: Any) -> Any:
        kernel, stride, padding, dilation, groups = geometry
        inputs = (image, weight) if bias is None else (image, weight, bias)
        return graph.op(
            "Conv",
            *inputs,
            kernel_shape_i=kernel,
            strides_i=stride,
            pads_i=padding * 2,
            dilations_i=dilation,
            group_i=groups,
        )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return torch.zeros_like(query)

    @staticmethod
    def symbolic(graph: Any, query: Any, key: Any, value: Any, mask: Any) -> Any:
        scores = graph.op("MatMul", query, key)
        scores = scores if mask is None else graph.op("Add", scores, mask)
        return graph.op("MatMul", graph.op("Softmax", scores, axis_i=3), value)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Trace attention as MatMul and Softmax nodes, without computing it."""
    query = (query * int(query.shape[-1]) ** -0.5).transpose(1, 2)
    return _Attention.apply(query, key.permute(0, 2, 3, 1), value.transpose(1, 2), mask).transpose(1, 2)


def _linear(layer: nn.Linear, states: Tensor) -> Tensor:
    output = _Linear.apply(states, layer.weight)
    return output if layer.bias is None else output + layer.bias


def _convolve(layer: nn.Conv2d, image: Tensor) -> Tensor:
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
    return _Convolution.apply(image, layer.weight, layer.bias, geometry)


def _normalise(layer: nn.RMSNorm, states: Tensor) -> Tensor:
    return rms_norm(states, layer.weight, None, layer.eps or torch.finfo(torch.float32).eps)


def make_traceable(denoiser: nn.Module, dtype: torch.dtype) -> None:
    """Give a denoiser on the meta device uninitialized weights, and layers that trace without computing."""
    for name, empty in denoiser.state_dict().items():
        assign(denoiser, name, torch.empty(empty.shape, dtype=dtype))  # Untouched pages take no memory.
    use_plain_layers(denoiser)
    forwards: dict[type, Any] = {nn.Linear: _linear, nn.Conv2d: _convolve, nn.RMSNorm: _normalise}
    for layer in denoiser.modules():
        if forward := forwards.get(type(layer)):
            layer.forward = functools.partial(forward, layer)


class WithoutFloat64(TorchFunctionMode):
    """A torch mode that replaces float64, which some models use for RoPE and ONNX accelerators lack, by float32."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("dtype") is torch.float64:
            kwargs = kwargs | {"dtype": torch.float32}
        return function(*args, **kwargs or {})
