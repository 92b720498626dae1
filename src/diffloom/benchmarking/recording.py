"""Recording one real call of a benchmarked denoiser, which the reference repeats in higher precision."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_map_only

RECORDED_CALL = "denoiser_call.pt"


def prediction_of(output: Any) -> Tensor:
    """Return a denoiser's prediction as one tensor. Some return a list with a tensor for each batch entry."""
    return torch.stack(list(output[0]))


class Recorder:
    """Counts the calls of the first denoiser of a class that runs, and records the last one before `stop`.

    The commands hand out no networks, so a hook on all modules finds the denoiser. That hook is gone before any of the
    denoiser's blocks runs, and so is never compiled.
    """

    def __init__(self, denoiser_class: type, *, only_first_call: bool) -> None:
        self.calls = 0
        self._class = denoiser_class
        self._only_first_call = only_first_call
        self._call: dict[str, Any] | None = None
        self._hook = register_module_forward_pre_hook(self._find)

    def _find(self, module: nn.Module, args: object) -> None:
        # The planner also runs a denoiser, on the meta device.
        if isinstance(module, self._class) and not next(module.parameters()).is_meta:
            self._hook.remove()
            self._hook = module.register_forward_hook(self._keep, with_kwargs=True)

    def _keep(self, module: nn.Module, args: object, kwargs: object, output: object) -> None:
        call = {"args": args, "kwargs": kwargs, "prediction": prediction_of(output)}
        self._call = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), call)
        self.calls += 1
        if self._only_first_call:
            self.stop()

    def stop(self) -> None:
        self._hook.remove()

    def save(self, folder: Path) -> None:
        """Write the recorded arguments and prediction into a side's folder."""
        folder.mkdir(exist_ok=True)
        torch.save(tree_map_only(Tensor, Tensor.cpu, self._call), folder / RECORDED_CALL)
