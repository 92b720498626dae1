"""Single layers in diffloom's formats, and with its adapters."""

import copy

import torch

from diffloom.layers.adapters import LEARNED
from diffloom.layers.adapters.base import Switch
from diffloom.layers.formats.base import Quantization
from diffloom.layers.layer import as_layer


def quantize(layer, name="int8", *, multiplies=True, is_compiled=False, trains=False):
    quantization = Quantization(name, multiplies, is_compiled, trains)
    as_layer(layer).stored = quantization.format.for_layer(layer, torch.device("cpu"), quantization)
    layer.stored.data = layer.stored.encode(layer.weight.detach())
    return layer


def with_learned_adapter(wrapped, method):
    """The layer within peft's wrapper, with a trainable adapter of diffloom's that has the same values in fp32."""
    layer = as_layer(copy.deepcopy(wrapped.base_layer))
    adapter = LEARNED[method](layer.weight_shape, wrapped.r["default"], wrapped.lora_alpha["default"], None)
    for name, _ in list(adapter.named_parameters()):
        setattr(adapter, name, torch.nn.Parameter(getattr(wrapped, name)["default"].weight.detach().float().clone()))
    adapter.switch, layer.adapters = Switch(), torch.nn.ModuleDict({"result": adapter})
    return layer
