"""A quantization format, which would be one file and one name in a list, and objectives, which are one file each."""

import sys
import types
from pathlib import Path
from unittest import mock

import torch

from diffloom import options
from diffloom.layers.formats.base import WeightFormat
from diffloom.training import objectives


class SixBits(WeightFormat):
    def encode(self, weight):
        self.scales = weight.flatten(1).abs().amax(1, keepdim=True).float() / 31
        return (weight.flatten(1) / self.scales).round().to(torch.int8)

    def dequantize(self, data, rows):
        return data * self.scales[rows]

    @classmethod
    def nbytes(cls, layer, device_kind, quantization):
        return layer.weight.numel(), 4 * len(layer.weight)


def with_extensions(work, *args, **kwargs):
    """Call `work` as if the format, and the files in `objectives/` beside this one, were in the package."""
    sys.modules["diffloom.layers.formats.six"] = types.SimpleNamespace(QUANTIZED=SixBits)
    folders = [*objectives.__path__, str(Path(__file__).with_name("objectives"))]
    options.QUANTIZATIONS.append("six")
    try:
        with mock.patch.object(objectives, "__path__", folders):
            return work(*args, **kwargs)
    finally:
        options.QUANTIZATIONS.remove("six")
