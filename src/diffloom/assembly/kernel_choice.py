"""Choosing the GPU kernels for generation, before the model is planned or loaded."""

import torch

from diffloom.device.capabilities import quantized_matmuls
from diffloom.kernels.measuring import choose_kernels
from diffloom.kernels.trials import operations_for
from diffloom.options import LoadOptions
from diffloom.split.world import World


def choose_kernels_for(options: LoadOptions, world: World, dtype: torch.dtype) -> None:
    """Choose the fastest GPU kernel for each operation that these options may need. Every rank must call this."""
    formats = [name for name in quantized_matmuls(world.device) if options.fast or name == options.quantize]
    choose_kernels(operations_for(formats, trains=False), world.device, dtype, world.ranks.all_gather_object)
