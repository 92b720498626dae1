"""Adapters that compute beside a layer, be it plain, divided, quantized or offloaded.

The layers are peft's by class, so diffusers' `set_adapters`, `disable_lora`, `delete_adapters`, `fuse_lora` and
`unload_lora_weights` drive them. A scale may also be a list, with one number for each prompt.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from diffloom.device.streams import upload
from diffloom.errors import InputError
from diffloom.io.slicing import Slice
from diffloom.kernels import dispatch
from diffloom.kernels.products import is_emulated, is_pointwise
from diffloom.optimize.blocks import may_bypass
from diffloom.optimize.layers import tune_layers
from diffloom.runtime import calls
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs
from diffloom.weights.folding import LowRank, Update

Scale = float | Tensor
"""A tensor has one number for each row, and is shaped to multiply the layer's input."""

_MOST_FOLDED_FOR_A_CALL = 1 << 17


class Magnitudes(nn.Module):
    """DoRA's factors, m / ‖W + sΔ‖. The square of that norm is a polynomial in s, so no step reads a weight."""

    coefficients: Tensor

    def __init__(self, update: Update, weight: Tensor, part: Slice | None) -> None:
        super().__init__()
        assert update.magnitude is not None
        self.dim, base = update.magnitude_dim, weight.to("cpu", torch.float32).reshape(*weight.shape[:2], -1)
        delta = update.delta().view(base.shape)
        terms = [each.sum((1 - self.dim, 2)) for each in (base * base, 2 * base * delta, delta * delta)]
        own = [
            Slice(0, part.spans).of(each) if part and part.dim == self.dim else each
            for each in (update.magnitude, *terms)
        ]
        self.weight = nn.Parameter(own[0].clone(), requires_grad=False)
        self.register_buffer("coefficients", torch.stack(own[1:]), persistent=False)

    def factors(self, scale: Scale, shape: Sequence[int]) -> Tensor:
        constant, linear, square = (each.view(shape) for each in self.coefficients.float())
        return self.weight.view(shape) * (constant + scale * (linear + scale * square)).rsqrt()

    # peft fuses through these.

    def _of_weight(self, layer: Any, name: str, weight: Tensor) -> Tensor:
        return self.factors(layer.scaling[name], [-1 if dim == self.dim else 1 for dim in range(weight.ndim)])

    def merge_safe(self, layer: Any, name: str, weight: Tensor) -> Tensor:
        return ((weight + layer.get_delta_weight(name)) * self._of_weight(layer, name, weight)).to(weight.dtype)

    def merge_unsafe(self, layer: Any, name: str, weight: Tensor) -> None:
        weight.data.copy_(self.merge_safe(layer, name, weight.data))

    def unmerge(self, layer: Any, name: str, weight: Tensor) -> Tensor:
        return (weight.data / self._of_weight(layer, name, weight) - layer.get_delta_weight(name)).to(weight.dtype)


class FullChange(nn.Module):
    """The layer itself, with a change of full rank for its weight. That is made from its factors at each use."""

    def __init__(self, base: Any, update: Update) -> None:
        super().__init__()
        self._update = update
        self._geometry: Any = None
        if isinstance(base, nn.Conv2d):
            self._geometry = base.stride, base.padding, base.dilation, base.groups
        self._shape = (
            (-1, base.in_channels // base.groups, *base.kernel_size) if self._geometry else (-1, base.in_features)
        )

    @property
    def weight(self) -> Tensor:
        return self._update.delta().view(self._shape)

    def forward(self, states: Tensor) -> Tensor:
        update = self._update = self._update.to(states.device)
        weight = update.delta().view(self._shape).to(states.dtype)
        return F.conv2d(states, weight, None, *self._geometry) if self._geometry else F.linear(states, weight)


class Offset(nn.Module):
    """Follows a `FullChange`, and adds the change to the bias."""

    def __init__(self, bias: Tensor | None, is_linear: bool) -> None:
        super().__init__()
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self._shape = (-1,) if is_linear else (-1, 1, 1)

    def forward(self, states: Tensor) -> Tensor:
        return states if self.bias is None else states + self.bias.view(self._shape)


class Switchable(lora.LoraLayer):
    row_scales: dict[str, tuple[float, ...]]

    def set_scale(self, adapter: str, scale: Any) -> None:
        self.row_scales.pop(adapter, None)
        if isinstance(scale, list | tuple):
            self.row_scales[adapter], scale = tuple(map(float, scale)), 1.0
        super().set_scale(adapter, scale)

    def get_delta_weight(self, adapter: str) -> Tensor:
        if adapter in self.row_scales:
            raise InputError(f"{adapter} has a scale for each prompt, and so cannot be fused; give it one scale")
        if isinstance(change := self.lora_A[adapter], FullChange):
            return (change.weight * self.scaling[adapter]).to(self.base_layer.weight)
        return super().get_delta_weight(adapter)

    def forward(self, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged or args or kwargs:
            return super().forward(states, *args, **kwargs)
        base: Any = self.base_layer
        if (call := calls.current()) and _is_steady(call):
            if self not in call.caches:
                call.caches[self] = self._folded_for_call(states, call)
            if (weight := call.caches[self]) is not None:
                return dispatch.apply(base, states, weight, base.bias)
        adapted = functools.partial(self._apply_adapters, base.forward, chosen=self._chosen(states))
        if not base._forward_hooks and not base._forward_pre_hooks:
            return adapted(states)
        # A split divides the input and joins the output in hooks, which must enclose the adapters too.
        twin = copy.copy(base)
        twin.forward = adapted
        return twin(states)

    def scales_by_row(self, rows: int) -> Iterator[tuple[str, float, Sequence[float] | Tensor]]:
        """Each adapter that is on, with its own scale and the rows' factors. One factor stands for all rows."""
        call = calls.current()
        if call is not None and call.device_scales is not None:
            for name, on_device in call.device_scales.items():
                if name in self.lora_A:  # A layer that sees other rows than the call's has one scale for all.
                    yield name, self.lora_alpha[name] / self.r[name], on_device[: rows if rows == len(on_device) else 1]
            return
        by_call = None if call is None else call.adapters
        for name in self.active_adapters if by_call is None else by_call:
            if name not in self.lora_A:
                continue
            by_prompt = self.row_scales.get(name, (1.0,)) if by_call is None else by_call[name]
            scale = self.scaling[name] if by_call is None else self.lora_alpha[name] / self.r[name]
            by_row = by_prompt if len(by_prompt) == 1 else _by_row(name, by_prompt, rows, call)
            if any(by_row):
                yield name, scale, by_row if len(set(by_row)) > 1 else by_row[:1]

    def _chosen(self, states: Tensor) -> list[tuple[str, Scale, Any]]:
        """Each adapter with its scale, and which rows it is on for."""
        chosen: list[tuple[str, Scale, Any]] = []
        for name, scale, by_row in self.scales_by_row(len(states)):
            if isinstance(by_row, Tensor) or len(by_row) > 1:
                rows = as_tensor(by_row, states.device, states.dtype).view(-1, *[1] * (states.ndim - 1))
                chosen.append((name, scale * rows, rows != 0))
            else:
                chosen.append((name, scale * by_row[0], None))
        return chosen

    def _apply_adapters(self, base: Callable[[Tensor], Tensor], states: Tensor, chosen: list[Any]) -> Tensor:
        """They stack as they do when folded: a DoRA rescales all that came before it."""
        if not chosen:
            return base(states)
        if self._folding_is_faster(states, chosen):
            return dispatch.apply(self.base_layer, states, self._folded(chosen), self.base_layer.bias)
        *earlier, (name, scale, is_on) = chosen
        if not isinstance(variant := self.lora_variant.get(name), Magnitudes):
            output = self._apply_adapters(base, states, earlier)
            if variant is not None:  # One that diffusers' own loader put here.
                return variant.forward(self, active_adapter=name, x=states, result=output)
            return self._add(output, states, name, scale)
        shape = (-1,) if isinstance(self, lora.Linear) else (-1, 1, 1)
        factors = variant.factors(scale, shape).to(states.dtype)
        factors = factors if is_on is None else factors.where(is_on, 1)
        states = states * factors if variant.dim else states
        output = self._add(self._apply_adapters(base, states, earlier), states, name, scale)
        bias = 0 if self.base_layer.bias is None else self.base_layer.bias.view(shape)
        return output if variant.dim else (output - bias) * factors + bias

    def _add(self, output: Tensor, states: Tensor, name: str, scale: Scale) -> Tensor:
        down, up = self.lora_A[name], self.lora_B[name]
        is_plain = not isinstance(down, FullChange) and not self.lora_bias[name] and not torch.is_grad_enabled()
        if not is_plain or (matrix := down.weight).dtype != output.dtype or is_emulated(output):
            given = self.lora_dropout[name](states).to(next(down.parameters(), states).dtype)
            return output + scaled(up(down(given)), scale).to(output.dtype)
        # Without the inner layers' calls, and in place, which saves two passes over the wide result.
        is_linear = matrix.ndim == 2
        wide = (output if is_linear else output.movedim(1, -1)).contiguous()
        if is_linear or is_pointwise(down):
            narrow = F.linear(states if is_linear else states.movedim(1, -1), matrix.flatten(1))
        else:
            narrow = down(states).movedim(1, -1)
        narrow, alpha = (scaled(narrow, scale), 1) if isinstance(scale, Tensor) else (narrow, scale)
        wide.view(-1, wide.shape[-1]).addmm_(narrow.reshape(-1, len(matrix)), up.weight.flatten(1).T, alpha=alpha)
        return wide if is_linear else wide.movedim(-1, 1)

    def _folded_for_call(self, states: Tensor, call: calls.Call) -> Tensor | None:
        """Beside a small layer, an adapter would cost as much as the layer. This rounds as `--lora` does."""
        is_small = self.in_features * self.out_features <= _MOST_FOLDED_FOR_A_CALL
        is_alike = call.adapters is not None and all(len(set(each)) == 1 for each in call.adapters.values())
        if not (is_small and is_alike and states.is_cpu and self._may_fold(chosen := self._chosen(states))):
            return None
        return self._folded(chosen) if is_pointwise(self.base_layer) else None

    def _folding_is_faster(self, states: Tensor, chosen: list[Any]) -> bool:
        """A narrow layer has far fewer weights than activations. A half type would round small updates away."""
        if not states.is_cpu or states.dtype != torch.float32 or torch.compiler.is_compiling():
            return False
        is_narrow = states.numel() > 2 * self.in_features * min(self.in_features, self.out_features)
        return is_narrow and self._may_fold(chosen)

    def _may_fold(self, chosen: list[Any]) -> bool:
        return (
            may_bypass(self.base_layer, nn.Linear | nn.Conv2d)
            and all(is_on is None and not self.lora_bias[name] for name, _, is_on in chosen)
            and not any(name in self.lora_variant or isinstance(self.lora_A[name], FullChange) for name, _, _ in chosen)
        )

    def _folded(self, chosen: list[Any]) -> Tensor:
        weight = self.base_layer.weight.movedim(1, -1).float()
        for name, scale, _ in chosen:
            down, up = self.lora_A[name].weight.movedim(1, -1).flatten(1), self.lora_B[name].weight.flatten(1)
            weight = torch.addmm(weight.flatten(1), up.float(), down.float(), alpha=scale).view(weight.shape)
        return weight.movedim(-1, 1).to(self.base_layer.weight.dtype)


def _is_steady(call: calls.Call) -> bool:
    """Whether its rows and the weights stay the same over its steps."""
    return call.loop is not None and not call.has_callback and not call.owners


class SwitchableLinear(Switchable, lora.Linear):
    pass


class SwitchableConv2d(Switchable, lora.Conv2d):
    pass


def _by_row(name: str, by_prompt: Sequence[float], rows: int, call: calls.Call | None) -> list[float]:
    own, pictures = range(rows), rows
    if call and call.rows is not None:
        branches = call.count_branches() if len(by_prompt) > 1 else 1
        if branches is None and len(by_prompt) != call.all_rows:
            raise InputError(
                f"the adapter {name} has a scale for each prompt, but this pipeline's loop does not show which rows "
                f"belong to which prompt; give one scale, or one for each of the denoiser's {call.all_rows} rows"
            )
        own, pictures = call.rows, call.all_rows // (branches or 1)
    scales = [by_prompt[row % pictures * len(by_prompt) // pictures] for row in own]
    if pictures % len(by_prompt) or (len(own) != rows and len(set(scales)) > 1):
        raise InputError(f"the adapter {name} has {len(by_prompt)} scales; give one, or one for each prompt")
    return scales


@dataclass(repr=False, eq=False)
class RowsApart:
    """Runs a call's rows one by one if their adapters differ in `modules`, which see all rows' tokens as one."""

    interface: DenoiserInterface
    modules: Sequence[nn.Module]

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        layers = (each for module in self.modules for each in module.modules() if isinstance(each, Switchable))
        rows = self.interface.rows(inputs)
        if rows > 1 and any(len(by_row) > 1 for layer in layers for *_, by_row in layer.scales_by_row(rows)):
            return self.interface.predict_row_by_row(forward, inputs)
        return forward(inputs)


def scaled(change: Tensor, scale: Scale) -> Tensor:
    """An adapter that overflows must not reach the rows that it is off for, as zero times infinity would."""
    return (change * scale).masked_fill(scale == 0, 0) if isinstance(scale, Tensor) else change * scale


def row_scales_of(call: calls.Call, rows: int) -> dict[str, tuple[float, ...]]:
    """Return each row's scale for those of a call's adapters that are on for any row."""
    by_row = {name: tuple(_by_row(name, each, rows, call)) for name, each in (call.adapters or {}).items()}
    return {name: each for name, each in by_row.items() if any(each)}


def as_tensor(values: Sequence[float] | Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return values.to(dtype) if isinstance(values, Tensor) else _uploaded(tuple(values), device, dtype)


@functools.lru_cache(64)  # Each new one is a transfer to the device.
def _uploaded(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return upload(torch.tensor(values, dtype=dtype), device)


def add_adapter(
    network: nn.Module, path: str, name: str, update: Update | None, bias: Update | None, dora: Magnitudes | None
) -> None:
    """Put the changes to a layer's weight and bias beside it. They are for the part that this rank holds."""
    layer: Any = network.get_submodule(path)
    base = getattr(layer, "base_layer", layer)
    is_linear = isinstance(base, nn.Linear)
    kind: Any = SwitchableLinear if is_linear else SwitchableConv2d
    if layer is base:  # peft's constructors would allocate and draw an adapter.
        layer = kind.__new__(kind)
        nn.Module.__init__(layer)
        lora.LoraLayer.__init__(layer, base)
        vars(layer).update(fan_in_fan_out=False, is_target_conv_1d_layer=False, _kernel_dim=4, training=base.training)
        layer.conv_fn, layer._active_adapter = F.conv2d, name
        network.set_submodule(path, layer)
    layer.__class__, layer.row_scales = kind, getattr(layer, "row_scales", {})
    offsets = None if bias is None else bias.delta().flatten() * getattr(base, "bias_scale", 1)
    if update is None:
        sides = (base.in_features,) if is_linear else (base.in_channels // base.groups, *base.kernel_size)
        update = LowRank(torch.zeros(1, *sides), torch.zeros(layer.out_features, 1))
    if isinstance(update, LowRank) and getattr(base, "groups", 1) == 1:
        up = _like(base, update.up.view(*update.up.shape, *[1] * (update.down.ndim - 2)), pointwise=True)
        up.bias = None if offsets is None else nn.Parameter(offsets, requires_grad=False)
        pair, rank = nn.Sequential(_like(base, update.down), up), len(update.down)
    else:  # The change to a depthwise convolution has no low rank as a convolution either.
        pair, rank = nn.Sequential(FullChange(base, update), Offset(offsets, is_linear)), 1
    # safetensors, and so `save_lora_adapter`, takes only the plain layout.
    tune_layers(pair.to(base.weight.device, base.weight.dtype), base.weight.device, {}, channels_last=False)
    layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name] = *pair, nn.Identity()
    layer.r[name] = layer.lora_alpha[name] = rank
    layer.lora_bias[name], layer.use_dora[name] = bias is not None, dora is not None
    layer.set_scale(name, layer.scaling.setdefault(name, 1.0))
    layer.lora_variant.pop(name, None)
    if dora is not None:
        layer.lora_magnitude_vector[name] = layer.lora_variant[name] = dora.to(base.weight.device)
        layer.adapter_layer_names = (*lora.LoraLayer.adapter_layer_names, "lora_magnitude_vector")


def _like(base: Any, weight: Tensor, *, pointwise: bool = False) -> Any:
    sizes = weight.shape[1], len(weight)
    if isinstance(base, nn.Linear):
        layer: Any = nn.Linear(*sizes, bias=False, device="meta")
    else:
        geometry: Any = (1,) if pointwise else (base.kernel_size, base.stride, base.padding, base.dilation)
        layer = nn.Conv2d(*sizes, *geometry, bias=False, device="meta")  # type: ignore[misc]
    largest = torch.finfo(base.weight.dtype).max  # An infinite weight would reach the rows that it is off for.
    layer.weight = nn.Parameter(weight.clamp(-largest, largest), requires_grad=False)
    return layer
