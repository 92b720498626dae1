"""Replacing a denoiser's blocks by its family's fused versions, on a GPU that has the kernels for them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from diffusers.models.activations import GEGLU
from torch.utils._pytree import tree_leaves

from diffloom.kernels import choices
from diffloom.layers.layer import Layer
from diffloom.optimize.portable import PlainGEGLU
from diffloom.runtime.stock import Network
from diffloom.runtime.wrapping import wrap

FusedBlock = Callable[..., Any]
"""A fused version of a block's `forward`. It takes the block, and then the stock arguments under their stock names."""


class _Fused:
    """A wrapper that runs a block's fused version.

    The stock `forward` runs instead if the block gets further arguments, or if a program has hooked into its modules.
    """

    def __init__(self, block: Network, fused: FusedBlock) -> None:
        self._block = block
        self._fused = fused
        self._stock_names = tuple(inspect.signature(type(block).forward).parameters)[1:]
        self._fused_names = frozenset(inspect.signature(fused).parameters)
        self._skippable = [
            module for module in block.modules() if module is not block and not isinstance(module, Layer)
        ]
        self._attentions = [module for module in self._skippable if hasattr(module, "processor")]

    def __call__(self, forward: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        given: dict[str, Any] = dict(zip(self._stock_names, args, strict=False)) | kwargs
        taken = {name: value for name, value in given.items() if name in self._fused_names}
        others = tree_leaves([value for name, value in given.items() if name not in taken])
        is_usual = all(value is None or value is False for value in others)
        if is_usual and choices.fuses("normalize", given[self._stock_names[0]]) and not self._is_hooked():
            return self._fused(self._block, **taken)
        return forward(*args, **kwargs)

    def _is_hooked(self) -> bool:
        """Return whether the fused block would bypass a hook, wrapper or attention processor that the user added."""
        has_hooks = any(
            module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
            for module in self._skippable
        )
        return has_hooks or any(
            not type(module.processor).__module__.startswith("diffloom.") for module in self._attentions
        )


def fuse_blocks(denoiser: Network, fused: Mapping[type, FusedBlock], device: torch.device, dtype: torch.dtype) -> None:
    """Install the fused version of each class of block, if kernels have been chosen for this device and dtype.

    Call this before anything else wraps the blocks.
    """
    if not choices.of(device, dtype):
        return
    for module in denoiser.modules():
        if type(module) is GEGLU:
            module.__class__ = PlainGEGLU
        elif version := fused.get(type(module)):
            wrap(module, "forward", _Fused(module, version))
