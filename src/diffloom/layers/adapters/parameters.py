"""Switchable adapter changes to parameters outside matmul layers: norms, modulation tables and 3-D convolutions.

Stock blocks and fused kernels read those parameters as attributes, so the changes are added as the attribute is read.
One value serves the whole batch, so `RowsApart` runs batch entries with different adapters one at a time.
"""

from collections.abc import Mapping
from typing import Any

import torch
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from diffloom.errors import InputError
from diffloom.layers.adapters.choice import Choices, ChosenByThread
from diffloom.layers.adapters.rounding import Dither
from diffloom.runtime import calls

_CHILD = "switched_parameters"
_OWNERS = "modules_with_switched_parameters"


class SwitchedParameters(nn.Module, ChosenByThread):
    """The tensors that switchable adapters add to one module's parameters, such as a norm's weight.

    It is a child of that module, and looks like a peft layer.
    """

    adapter_layer_names = ("lora_differences",)
    other_param_names = ("r", "lora_alpha", "scaling")

    def __init__(self, parameters: dict[str, Any], choices: Choices, path: str, *, in_denoiser: bool) -> None:
        super().__init__()
        self.choices = choices
        self.path = path
        self.base_layer = nn.Identity()  # When diffusers unloads adapters, it replaces this module by its base layer.
        self.lora_differences = nn.ModuleDict()
        """For each adapter, a module whose buffers are the differences, named like the parameters."""
        self.r = {}
        self.lora_alpha = {}
        self.use_rslora = {}
        self.frozen_peft_weight_names: dict[str, tuple[str, ...]] = {}
        self.merged_adapters: list[str] = []
        self.dithers: dict[str, Dither] = {}
        self._stored = parameters
        self._in_denoiser = in_denoiser
        self._before_merging: dict[str, Tensor] = {}

    def scales(self) -> dict[str, float | Tensor]:
        """Return the scale of each active adapter, for the batch entries that are being computed."""
        if self.disable_adapters:
            self.unmerge()
        if self.disable_adapters or self.merged:
            return {}
        call = calls.current()
        entries = call.rows if call else None
        if self._in_denoiser and entries is None:
            return {}
        scales: dict[str, float | Tensor] = {}
        for name, scale, factors in self.scales_by_prompt() if entries is None else self.scales_by_entry(len(entries)):
            if not isinstance(factors, Tensor) and len(set(factors)) > 1:
                raise InputError(
                    f"the LoRA {name} changes {self.path}, which cannot differ within a batch; "
                    "give it one scale, or generate these prompts in separate calls"
                )
            scales[name] = scale * factors[0]
        return scales

    def with_differences(self, leaf: str, stored: Tensor, scales: Mapping[str, float | Tensor]) -> Tensor:
        """Return a parameter's value with these adapters' scaled changes added, rounded as in merging.

        `leaf` is the parameter's name within its module.
        """
        total = None
        for name, scale in scales.items():
            if (difference := getattr(self.lora_differences[name], leaf, None)) is not None:
                change = difference.to(stored.device).view(stored.shape) * scale
                total = (stored.float() if total is None else total) + change
        if total is None:
            return stored
        self.dithers[leaf] = self.dithers[leaf].to(stored.device)
        return nn.Parameter(self.dithers[leaf].round(total, stored.dtype), requires_grad=False)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.r]
        scales = {name: self.scaling.get(name, 1.0) for name in names}
        for leaf, stored in self._stored.items():
            if names and leaf in self.dithers:
                self._before_merging.setdefault(leaf, stored.data)
                stored.data = self.with_differences(leaf, stored.data, scales)
        self.merged_adapters += names

    def unmerge(self) -> None:
        for leaf, stored in self._stored.items():
            if leaf in self._before_merging:
                stored.data = self._before_merging.pop(leaf).to(stored)
        self.merged_adapters.clear()


class _AdaptedParameters(dict[str, Any]):
    """A replacement for a module's `_parameters` that adds the active adapters' differences on each lookup.

    Attribute access goes through `__getitem__`. Saving and moving use `items`, and so see the original values.
    """

    children: Mapping[str, nn.Module | None]

    def __getitem__(self, leaf: str) -> Any:
        stored = self.get(leaf)
        if torch.compiler.is_compiling() or stored is None or not stored.numel():  # An offloaded parameter is empty.
            return stored
        switched = self.children.get(_CHILD)
        if not isinstance(switched, SwitchedParameters):
            return stored
        return switched.with_differences(leaf, stored, switched.scales())


def switched_parameters_of(module: nn.Module) -> SwitchedParameters | None:
    """Return the object that holds switchable adapters' changes to a module's own parameters, if there is one."""
    child = module._modules.get(_CHILD)
    return child if isinstance(child, SwitchedParameters) else None


def switched_parameters_in(network: nn.Module) -> list[SwitchedParameters]:
    """Return all `SwitchedParameters` of a network, without walking through its modules."""
    return list(filter(None, map(switched_parameters_of, vars(network).get(_OWNERS, {}).values())))


def add_differences(
    network: nn.Module,
    path: str,
    name: str,
    differences: Mapping[str, tuple[Tensor, Dither]],
    choices: Choices,
    *,
    component: str,
    in_denoiser: bool,
) -> None:
    """Attach the adapter `name` to the module at `path`, given each parameter's difference and rounding noise.

    The differences cover this rank's part of each parameter. A rank without any part must still call this, with no
    differences, so that all ranks split a batch in the same way.
    """
    module = network.get_submodule(path)
    if (switched := switched_parameters_of(module)) is None:
        parameters = _AdaptedParameters(module._parameters.items())
        parameters.children = module._modules
        module._parameters = parameters
        switched = SwitchedParameters(parameters, choices, f"{component}.{path}", in_denoiser=in_denoiser)
        module.add_module(_CHILD, switched.eval())
        vars(network)[_OWNERS] = vars(network).get(_OWNERS, {}) | {path: module}
    devices = {leaf: parameter.device for leaf, parameter in module.named_parameters(recurse=False)}
    buffers = nn.Module()
    for leaf, (difference, dither) in differences.items():
        buffers.register_buffer(leaf, difference.to(devices[leaf]), persistent=False)
        switched.dithers[leaf] = dither.to(devices[leaf])
    switched.lora_differences[name] = buffers
    switched.lora_alpha[name] = 1
    switched.r[name] = 1
    switched.set_scale(name, 1.0)
