"""Weights that stay in fp16 or bf16, as their file has them, while a CPU computes in fp32."""

import torch
from torch import Tensor

from diffloom.kernels.cpu import products as cpp
from diffloom.layers.adapters.lora import LowRank
from diffloom.layers.formats.base import Rows, WeightFormat
from diffloom.layers.layer import Layer

HALVES = {"F16": torch.float16, "BF16": torch.bfloat16}


class Half(WeightFormat):
    def __init__(self, data: Tensor) -> None:
        super().__init__()
        self.data = data

    def dequantize(self, data: Tensor, rows: Rows) -> Tensor:
        return data.float()

    def multiply(self, layer: Layer, states: Tensor) -> Tensor:
        """The C++ kernel reads a half type as it is. Plain LoRAs then run beside the layer."""
        loras = [each for each in self.updates if isinstance(each, LowRank)]
        is_suited = len(loras) == len(self.updates) and states.dtype == torch.float32 and not torch.is_grad_enabled()
        if not is_suited or not cpp.takes(states, self.data, layer.bias):
            return super().multiply(layer, states)
        output = cpp.linear(states, self.data, layer.bias)
        for lora in loras:
            cpp.linear(cpp.linear(states, lora.down.contiguous(), None), lora.up.contiguous(), None, output)
        return output
