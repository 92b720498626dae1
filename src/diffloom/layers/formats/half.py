"""Weights that stay in their file's fp16 or bf16 while a CPU computes in fp32, which halves their memory."""

import torch
from torch import Tensor

from diffloom.kernels.cpu import matmul as cpp
from diffloom.layers.adapters.lora import LowRank
from diffloom.layers.formats.base import Rows, WeightFormat
from diffloom.layers.layer import Layer

HALVES = {"F16": torch.float16, "BF16": torch.bfloat16}


class Half(WeightFormat):
    """An fp16 or bf16 weight of a layer that computes in fp32."""

    def __init__(self, data: Tensor) -> None:
        super().__init__()
        self.data = data

    def dequantize(self, data: Tensor, rows: Rows) -> Tensor:
        return data.float()

    def multiply(self, layer: Layer, states: Tensor) -> Tensor:
        """Compute the layer's output, if possible with the C++ kernel, which reads 16-bit weights directly.

        Plain LoRAs then run as two extra matmuls instead of being merged.
        """
        loras = [update for update in self.updates if isinstance(update, LowRank)]
        is_suited = len(loras) == len(self.updates) and states.dtype == torch.float32 and not torch.is_grad_enabled()
        if not is_suited or not cpp.supports(states, self.data, layer.bias):
            return super().multiply(layer, states)
        output = cpp.linear(states, self.data, layer.bias)
        for lora in loras:
            cpp.linear(cpp.linear(states, lora.down.contiguous(), None), lora.up.contiguous(), None, add_to=output)
        return output
