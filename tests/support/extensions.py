"""A number format and an objective, each of which would be one file in the package and one name in a list."""

import sys
import types
from unittest import mock

import torch

from diffloom import options
from diffloom.layers.formats.base import WeightFormat
from diffloom.training import settings
from diffloom.training.adapters import RESULT
from diffloom.training.objectives.denoising import Denoising


class SixBits(WeightFormat):
    def encode(self, weight):
        self.scales = weight.flatten(1).abs().amax(1, keepdim=True).float() / 31
        return (weight.flatten(1) / self.scales).round().to(torch.int8)

    def dequantize(self, data, rows):
        return data * self.scales[rows]

    @classmethod
    def nbytes(cls, layer, device_kind, quantization):
        return layer.weight.numel(), 4 * len(layer.weight)


class WithTwin(Denoising):
    """A second learner makes the same update first, so it must end as the result does."""

    learners = types.MappingProxyType({RESULT: 1.0, "twin": 1.0})

    def updates(self, examples, step):
        return [(learner, examples.of_step(step)) for learner in ("twin", RESULT)]


def with_extensions(work, *args, **kwargs):
    files = {
        "diffloom.layers.formats.six": types.SimpleNamespace(QUANTIZED=SixBits),
        "diffloom.training.objectives.twin": types.SimpleNamespace(OBJECTIVE=WithTwin),
    }
    sys.modules.update(files)
    options.QUANTIZATIONS.append("six")
    try:
        with mock.patch.object(settings.Settings, "check"):
            return work(*args, **kwargs)
    finally:
        options.QUANTIZATIONS.remove("six")
