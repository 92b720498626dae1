"""A frozen adapter that undoes a model's distillation while it is trained, and is left out of the result."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.assembly.model import Model
from diffloom.errors import InputError
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.weights.adapters import read_adapter
from diffloom.weights.folding import LowRank


class Helper:
    """It stays beside the layers, so that samples can show the distilled model as it will be used."""

    def __init__(self, name: str, model: Model, denoiser: nn.Module, dtype: torch.dtype) -> None:
        self.is_on = True
        for component, updates in read_adapter(AdapterChoice.parse(name), model.adapter_target()).items():
            for key, update in updates.items():
                is_plain = isinstance(update, LowRank) and update.magnitude is None and update.down.ndim == 2
                if component != model.family.denoiser or not is_plain:
                    raise InputError(
                        f"helper_adapter must be a plain LoRA of the denoiser's linear layers, but {name} "
                        f"changes {component}.{key} otherwise"
                    )
                assert isinstance(update, LowRank)
                layer = denoiser.get_submodule(key.removesuffix(".weight"))
                layer.register_buffer("helper_down", update.down.to(dtype), persistent=False)
                layer.register_buffer("helper_up", update.up.to(dtype), persistent=False)
                layer.register_forward_hook(functools.partial(_add_change, self))


def _add_change(helper: Helper, layer: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
    if not helper.is_on:
        return output
    return output + F.linear(F.linear(args[0].to(layer.helper_down.dtype), layer.helper_down), layer.helper_up)
