"""Running a denoiser's blocks through a family's fused versions, where a GPU has the kernels for them."""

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
"""Takes a block and then its usual arguments, under their stock names, and returns what the block would."""


class _Fused:
    """Wraps a block's `forward`. The stock one runs if it gets further arguments, or if a program watches its parts."""

    def __init__(self, block: Network, fused: FusedBlock) -> None:
        self._block = block
        self._fused = fused
        self._stock_names = tuple(inspect.signature(type(block).forward).parameters)[1:]
        self._fused_names = frozenset(inspect.signature(fused).parameters)
        self._skippable = [each for each in block.modules() if each is not block and not isinstance(each, Layer)]
        self._attentions = [each for each in self._skippable if hasattr(each, "processor")]

    def __call__(self, forward: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        given: dict[str, Any] = dict(zip(self._stock_names, args, strict=False)) | kwargs
        taken = {name: value for name, value in given.items() if name in self._fused_names}
        others = tree_leaves([value for name, value in given.items() if name not in taken])
        is_usual = all(each is None or each is False for each in others)
        if is_usual and choices.fuses("normalize", given[self._stock_names[0]]) and not self._is_watched():
            return self._fused(self._block, **taken)
        return forward(*args, **kwargs)

    def _is_watched(self) -> bool:
        if any(each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) for each in self._skippable):
            return True
        return not all(type(each.processor).__module__.startswith("diffloom.") for each in self._attentions)


def fuse_blocks(denoiser: Network, fused: Mapping[type, FusedBlock]) -> None:
    """Install the fused versions of these classes of block. It must come before any other wrapper of a block."""
    for module in denoiser.modules():
        if type(module) is GEGLU:
            module.__class__ = PlainGEGLU
        elif version := fused.get(type(module)):
            wrap(module, "forward", _Fused(module, version))
