"""Adapters that can be switched, scaled and removed after the model is loaded.

They are kept in peft's wrapper around each layer, so diffusers' `set_adapters`, `disable_lora`, `delete_adapters`,
`fuse_lora` and `unload_lora_weights` work on them. The wrapper only chooses the adapters, and the layer applies them.
A scale may also be a list, with one number for each prompt.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from diffloom.errors import InputError
from diffloom.kernels.matmul import is_pointwise
from diffloom.layers.adapters.base import Scale, Update, scaled
from diffloom.layers.adapters.choice import Choice, Choices, ChosenByThread
from diffloom.layers.adapters.difference import Difference
from diffloom.layers.adapters.dora import Dora
from diffloom.layers.adapters.lora import LowRank
from diffloom.layers.adapters.parameters import switched_parameters_in
from diffloom.layers.adapters.rounding import Dither
from diffloom.layers.adapters.scales import as_tensor
from diffloom.layers.layer import Layer, Product, as_layer, is_plain
from diffloom.runtime import calls
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs
from diffloom.runtime.stock import Network

PlainLoras = Sequence[tuple[Network, Network, tuple[float, ...] | Tensor]]
"""The active LoRAs of one layer: for each, its `lora_A` module, its `lora_B` module and its scale by batch entry."""

_MAX_WEIGHTS_MERGED_PER_CALL = 1 << 17


class DoraVariant(nn.Module):
    """A DoRA's magnitudes, stored where peft expects them, with the methods through which peft merges a DoRA."""

    squares: Tensor

    def __init__(self, dora: Dora) -> None:
        super().__init__()
        self.dim = dora.dim
        self.weight = nn.Parameter(dora.magnitude.clone(), requires_grad=False)
        self.register_buffer("squares", dora.squares, persistent=False)

    def around(self, direction: Update) -> Dora:
        """Return a DoRA update made of these magnitudes and the underlying LoRA update, `direction`."""
        return Dora(direction, self.weight, self.dim, self.squares)

    def _factors(self, layer: "Switchable", name: str, weight: Tensor) -> Tensor:
        shape = [-1 if dim == self.dim else 1 for dim in range(weight.ndim)]
        return self.around(Difference((), ())).factors(layer.scaling[name], shape)

    def merge_safe(self, layer: "Switchable", name: str, weight: Tensor) -> Tensor:
        return ((weight + layer.get_delta_weight(name)) * self._factors(layer, name, weight)).to(weight.dtype)

    def merge_unsafe(self, layer: "Switchable", name: str, weight: Tensor) -> None:
        weight.data.copy_(self.merge_safe(layer, name, weight.data))

    def unmerge(self, layer: "Switchable", name: str, weight: Tensor) -> Tensor:
        return (weight.data / self._factors(layer, name, weight) - layer.get_delta_weight(name)).to(weight.dtype)


class FullChange(nn.Module):
    """A stand-in for peft's `lora_A` that holds an update which is not a pair of matrices, such as a LoKr's."""

    def __init__(self, base: Layer, update: Update) -> None:
        super().__init__()
        self._update = update
        self._base = (base,)  # The tuple keeps the layer from becoming a submodule.

    def update_on(self, device: torch.device) -> Update:
        """Move the update to a device, and return it."""
        self._update = self._update.to(device)
        return self._update

    @property
    def weight(self) -> Tensor:
        return self._update.delta().view(self._base[0].weight_shape)

    def forward(self, states: Tensor) -> Tensor:
        self.update_on(states.device)
        return self._base[0].multiply_by(states, self.weight.to(states.dtype), None)


class BiasChange(nn.Module):
    """A stand-in for peft's `lora_B` that follows a `FullChange`, and only adds the adapter's change to the bias."""

    def __init__(self, bias: Tensor | None, is_linear: bool) -> None:
        super().__init__()
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self._shape = (-1,) if is_linear else (-1, 1, 1)

    def forward(self, states: Tensor) -> Tensor:
        return states if self.bias is None else states + self.bias.view(self._shape)


class Switchable(ChosenByThread, lora.LoraLayer):
    """A peft LoRA layer that supports every kind of adapter, per-thread choices, and a scale for each prompt."""

    dither: Dither
    """The rounding noise with which adapters are merged into this rank's part of the weight."""
    _merged_choice: Choice

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Merge adapters into the weight as peft does, but with the stochastic rounding that loading a LoRA uses."""
        self._merged_choice = self.choices.read(self.path).copy()
        with self._weight_in_fp32(self.dither):
            super().merge(safe_merge, adapter_names)

    def unmerge(self) -> None:
        """Subtract the merged adapters, at the scales with which they were merged, even if another thread did that."""
        self.choices.push(self.path, self._merged_choice if self.merged else Choice())
        try:
            with self._weight_in_fp32(self.dither.mirrored()):
                super().unmerge()
        finally:
            self.choices.pop(self.path)

    @contextmanager
    def _weight_in_fp32(self, dither: Dither) -> Iterator[None]:
        """Hold the base weight in fp32 within the block, and round it back with `dither` afterwards."""
        weight = self.base_layer.weight
        stored = weight.data
        if stored.dtype == torch.float32 or not stored.numel():
            yield
            return
        weight.data = stored.float()
        try:
            yield
            stored.copy_(dither.to(stored.device).round(weight.data, stored.dtype))
        finally:
            weight.data = stored

    def get_delta_weight(self, adapter: str) -> Tensor:
        if adapter in self.row_scales:
            raise InputError(
                f"the LoRA {adapter} has a scale for each prompt, so it cannot be fused; give it one scale"
            )
        if isinstance(change := self.lora_A[adapter], FullChange):
            return (change.weight * self.scaling[adapter]).to(self.base_layer.weight)
        return super().get_delta_weight(adapter)

    def forward(self, input: Tensor, *args: object, **kwargs: object) -> Tensor:
        states = input
        if self.disable_adapters or self.merged or args or kwargs:
            return super().forward(states, *args, **kwargs)
        base: Layer = self.base_layer
        call = calls.current()
        if call and _is_constant_over_steps(call):
            if self not in call.caches:
                call.caches[self] = self._merged_weight_for_call(states, call)
            if (weight := call.caches[self]) is not None:
                return base.multiply_by(states, weight, base.bias)
        active = self._active_scales(states)
        if active and self._merging_is_faster(states, active):
            return base.multiply_by(states, self._merged_weight(active), base.bias)
        return base(states, switched=[functools.partial(self._apply_adapter, name, scale) for name, scale in active])

    def _apply_adapter(self, name: str, scale: Scale, layer: Layer, base_forward: Product, states: Tensor) -> Tensor:
        down = self.lora_A[name]
        up = self.lora_B[name]
        variant = self.lora_variant.get(name)
        # Only LoRAs from diffusers' own loader have other variants, or dropout.
        if variant is not None and not isinstance(variant, DoraVariant):
            return variant.forward(self, active_adapter=name, x=states, result=base_forward(states))
        if self.training and not isinstance(self.lora_dropout[name], nn.Identity):
            dropped = self.lora_dropout[name](states).to(down.weight.dtype)
            return base_forward(states) + scaled(up(down(dropped)), scale).to(states.dtype)
        is_full = isinstance(down, FullChange)
        update = down.update_on(states.device) if is_full else LowRank(down.weight, up.weight.flatten(1))
        output = (update if variant is None else variant.around(update)).apply(layer, base_forward, states, scale)
        if not self.lora_bias[name]:
            return output
        return output + scaled(up.bias.view(-1, *[1] * (len(layer.weight_shape) - 2)), scale).to(output.dtype)

    def is_plain_lora(self, name: str) -> bool:
        """Return whether an adapter is just two matrices, without DoRA magnitudes or a bias."""
        return not (name in self.lora_variant or self.lora_bias[name] or isinstance(self.lora_A[name], FullChange))

    def _active_scales(self, states: Tensor) -> list[tuple[str, Scale]]:
        """Return each active adapter's name and its scale for this batch."""
        active: list[tuple[str, Scale]] = []
        for name, scale, by_entry in self.scales_by_entry(len(states)):
            if isinstance(by_entry, Tensor) or len(by_entry) > 1:
                factors = as_tensor(by_entry, states.device, states.dtype).view(-1, *[1] * (states.ndim - 1))
                active.append((name, scale * factors))
            else:
                active.append((name, scale * by_entry[0]))
        return active

    def _merged_weight_for_call(self, states: Tensor, call: calls.Call) -> Tensor | None:
        """Return a merged copy of a small weight to use for a whole pipeline call on a CPU, or None to run unmerged.

        For a small layer, running a LoRA unmerged would cost as much as the layer itself.
        """
        is_small = self.in_features * self.out_features <= _MAX_WEIGHTS_MERGED_PER_CALL
        is_uniform = call.adapters is not None and all(len(set(scales)) == 1 for scales in call.adapters.values())
        if not (is_small and is_uniform and states.is_cpu):
            return None
        active = self._active_scales(states)
        return self._merged_weight(active) if self._can_merge(active) and is_pointwise(self.base_layer) else None

    def _merging_is_faster(self, states: Tensor, active: list[tuple[str, Scale]]) -> bool:
        """Return whether merging the LoRAs for this one matmul is faster than running them unmerged.

        It is for a layer with far fewer weights than activations, but only in fp32, since rounding would cost the gain.
        """
        if not states.is_cpu or states.dtype != torch.float32 or torch.compiler.is_compiling():
            return False
        is_small = states.numel() > 2 * self.in_features * min(self.in_features, self.out_features)
        return is_small and self._can_merge(active)

    def _can_merge(self, active: list[tuple[str, Scale]]) -> bool:
        mergeable = (self.is_plain_lora(name) and not isinstance(scale, Tensor) for name, scale in active)
        return is_plain(self.base_layer) and all(mergeable)

    def _merged_weight(self, active: list[tuple[str, Scale]]) -> Tensor:
        """Return a copy of the weight with these LoRAs merged in, rounded as it is when a LoRA is merged on loading."""
        weight = self.base_layer.weight.movedim(1, -1).float()
        for name, scale in active:
            down = self.lora_A[name].weight.movedim(1, -1).flatten(1).float()
            up = self.lora_B[name].weight.flatten(1).float()
            weight = torch.addmm(weight.flatten(1), up, down, alpha=float(scale)).view(weight.shape)
        return self.dither.round(weight.movedim(-1, 1), self.base_layer.weight.dtype)


def _is_constant_over_steps(call: calls.Call) -> bool:
    """Return whether a pipeline call's batch and the model's weights stay the same over its denoising steps."""
    return call.loop is not None and not call.has_callback and not call.owners


class SwitchableLinear(Switchable, lora.Linear):
    """A linear layer with switchable adapters."""


class SwitchableConv2d(Switchable, lora.Conv2d):
    """A 2-D convolution with switchable adapters."""


def plain_loras(module: nn.Module, batch_size: int) -> PlainLoras | None:
    """Return a module's active LoRAs, or None if any active adapter is more than a pair of matrices."""
    if not isinstance(module, BaseTunerLayer) or module.disable_adapters or module.merged:
        return ()
    if not isinstance(module, Switchable):
        return None
    loras = []
    for name, scale, by_entry in module.scales_by_entry(batch_size):
        if not module.is_plain_lora(name):
            return None
        scales = scale * by_entry if isinstance(by_entry, Tensor) else tuple(scale * factor for factor in by_entry)
        loras.append((module.lora_A[name], module.lora_B[name], scales))
    return tuple(loras)


@dataclass(repr=False, eq=False)
class RowsApart:
    """A denoiser wrapper that runs batch entries one at a time if a layer cannot apply their different LoRA scales.

    That holds for `SwitchedParameters`, and for layers in `modules`, which see all entries' tokens as one sequence.
    """

    interface: DenoiserInterface
    denoiser: nn.Module
    modules: Sequence[nn.Module]

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        layers: list[ChosenByThread] = [*switched_parameters_in(self.denoiser)]
        layers += [layer for module in self.modules for layer in module.modules() if isinstance(layer, Switchable)]
        size = self.interface.rows(inputs)
        if size > 1 and any(len(by_entry) > 1 for layer in layers for *_, by_entry in layer.scales_by_entry(size)):
            return self.interface.predict_row_by_row(forward, inputs)
        return forward(inputs)


def base_of(module: Network) -> Network:
    """Return the layer inside peft's wrapper, or the module itself if it is not wrapped."""
    return module.get_base_layer() if isinstance(module, BaseTunerLayer) else module


def as_switchable(network: Network, path: str, choices: Choices, dither: Dither, *, component: str) -> Any:
    """Replace the layer at `path` by a `Switchable` wrapper, and return that. Any peft adapters on it are kept."""
    layer: Any = network.get_submodule(path)
    if isinstance(layer, Switchable):
        return layer
    base = as_layer(base_of(layer))
    is_linear = len(base.weight_shape) == 2
    if layer is base:  # Skip peft's constructors, which would allocate an adapter and consume random numbers.
        layer = object.__new__(lora.Linear if is_linear else lora.Conv2d)
        nn.Module.__init__(layer)
        lora.LoraLayer.__init__(layer, base)
        vars(layer).update(fan_in_fan_out=False, is_target_conv_1d_layer=False, _kernel_dim=4, training=base.training)
        layer.conv_fn = F.conv2d
    switchable: Any = object.__new__(SwitchableLinear if is_linear else SwitchableConv2d)
    state = vars(switchable)
    state.update(vars(layer), choices=choices, path=f"{component}.{path}", dither=dither)
    choice = choices.edit(switchable.path)
    choice.active = state.pop("_active_adapter", [])
    choice.is_disabled = state.pop("_disable_adapters")
    choice.scaling = state.pop("scaling")
    network.set_submodule(path, switchable)
    return switchable


def add_adapter(layer: Any, name: str, update: Update | None, bias: Update | None) -> None:
    """Add the adapter `name` to a `Switchable` layer, given its updates to this rank's part of the weight and bias."""
    base = layer.base_layer
    shape = base.weight_shape
    dora = update if isinstance(update, Dora) else None
    if dora:
        update = dora.direction
    elif update is None:
        update = LowRank(torch.zeros(1, *shape[1:]), torch.zeros(shape[0], 1))
    bias_change = None if bias is None else bias.delta().flatten() / base.headroom
    if isinstance(update, LowRank) and getattr(base, "groups", 1) == 1:
        down = _lora_module(base, update.down)
        up = _lora_module(base, update.up.view(*update.up.shape, *[1] * (update.down.ndim - 2)), pointwise=True)
        up.bias = None if bias_change is None else nn.Parameter(bias_change, requires_grad=False)
        rank = len(update.down)
    else:  # This includes a grouped convolution's LoRA, which cannot run as two small convolutions.
        down = FullChange(base, update)
        up = BiasChange(bias_change, is_linear=len(shape) == 2)
        rank = 1
    layer.lora_A[name] = down.to(base.weight.device, base.weight.dtype)
    layer.lora_B[name] = up.to(base.weight.device, base.weight.dtype)
    layer.lora_dropout[name] = nn.Identity()
    layer.lora_alpha[name] = rank
    layer.r[name] = rank
    layer.lora_bias[name] = bias is not None
    layer.use_dora[name] = dora is not None
    layer.set_scale(name, 1.0)
    layer.lora_variant.pop(name, None)
    if dora:
        layer.lora_magnitude_vector[name] = DoraVariant(dora).to(base.weight.device)
        layer.lora_variant[name] = layer.lora_magnitude_vector[name]
        layer.adapter_layer_names = (*lora.LoraLayer.adapter_layer_names, "lora_magnitude_vector")


def _lora_module(base: Layer, weight: Tensor, *, pointwise: bool = False) -> Any:
    """Build the linear layer or convolution that holds one of a LoRA's two matrices for the layer `base`."""
    outputs, inputs = weight.shape[:2]
    if isinstance(base, nn.Linear):
        module: nn.Module = nn.Linear(inputs, outputs, bias=False, device="meta")
    else:
        geometry: Any = (1,) if pointwise else (base.kernel_size, base.stride, base.padding, base.dilation)
        module = nn.Conv2d(inputs, outputs, *geometry, bias=False, device="meta")  # type: ignore[misc]
    largest = torch.finfo(base.weight.dtype).max  # An infinite weight would give NaN in entries whose scale is 0.
    module.weight = nn.Parameter(weight.clamp(-largest, largest), requires_grad=False)
    return module
