"""Layers whose weights stay in their file's half, 8-bit or block form, and are unpacked a few rows at a time."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from diffloom.io.logs import log
from diffloom.kernels import dispatch
from diffloom.kernels.cpu import products as cpp
from diffloom.kernels.frozen import apply_frozen
from diffloom.optimize.offload import Slot
from diffloom.runtime.wrapping import wrap
from diffloom.weights.folding import FullRank, LowRank, Update, fold
from diffloom.weights.networks import NetworkReader
from diffloom.weights.packed import HALVES, Packed


def piece_size(device_kind: str) -> int:
    """A CPU's piece stays in its cache. An accelerator needs large ones, as each takes several launches."""
    return 1 << 21 if device_kind == "cpu" else 1 << 25


def packed_layers(network: nn.Module, reader: NetworkReader) -> dict[str, nn.Module]:
    """By name. Small tables are read directly by other modules, and so are unpacked."""
    packed = {*reader.files.packed, *reader.halves} - reader.replaced.keys()
    return {
        name: layer
        for name, layer in network.named_modules()
        if reader.keys.get(f"{name}.weight") in packed
        and (
            isinstance(layer, nn.Linear) or (type(layer) is nn.Embedding and name.endswith(("shared", "embed_tokens")))
        )
    }


def keep_packed(
    layers: dict[str, nn.Module], reader: NetworkReader, device: torch.device, offloaded: Collection[str]
) -> dict[str, Slot]:
    """Returns the slots of those that are offloaded."""
    by_key: dict[str, PackedWeight] = {}  # Tied layers share theirs.
    slots = {}
    for name, layer in layers.items():
        if (key := reader.keys[f"{name}.weight"]) not in by_key:
            by_key[key] = PackedWeight(*reader.read_packed(f"{name}.weight"))
        if name in offloaded:
            slots[name] = Slot(by_key[key], "data", functools.partial(reader.read_packed_data, f"{name}.weight"))
            slots[name].put(None)
        layer.packed = by_key[key].to(device)
        wrap(layer, "forward", by_key[key])
    return slots


def unpack_before(owner: Any, methods: Iterable[str], networks: Sequence[nn.Module]) -> None:
    """Stock methods that read or replace weights give up the small form first."""
    for method in methods:
        if hasattr(owner, method):
            wrap(owner, method, functools.partial(_unpack_and_call, networks))


def _unpack_and_call(networks: Sequence[nn.Module], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    layers: Any = [each for network in networks for each in network.modules() if "packed" in each._modules]
    if layers:
        log.warning("this call needs plain weights, so the stored form is unpacked, and takes more memory")
    plain: WeakKeyDictionary[PackedWeight, nn.Parameter] = WeakKeyDictionary()
    for layer in layers:
        if layer.packed not in plain:
            plain[layer.packed] = nn.Parameter(layer.packed.rows(slice(None), layer.weight.dtype), requires_grad=False)
        layer.weight = plain[layer.packed]
        layer.forward.wrappers.remove(layer.packed)
        del layer.packed
    return method(*args, **kwargs)


class PackedWeight(nn.Module):
    """Adapters are folded into each unpacked piece, since they would not survive being quantized."""

    data: Tensor

    def __init__(self, packed: Packed, updates: Sequence[Update]) -> None:
        super().__init__()
        self.register_buffer("data", packed.data)
        self._device = packed.data.device
        # As a number, each layer's scale would need a graph of its own.
        self._form, self._updates = replace(packed, data=torch.empty(0), scale=torch.tensor(packed.scale)), updates

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedWeight":
        device = fn(torch.empty(0, device=self._device)).device
        self._device, self._updates = device, [update.to(device) for update in self._updates]
        return super()._apply(fn, recurse)

    def rows(self, indices: Any, dtype: torch.dtype) -> Tensor:
        packed, updates = replace(self._form, data=self.data), self._updates
        if updates and not torch.compiler.is_compiling():  # A graph takes all rows.
            chosen = torch.arange(len(self.data), device=self._device)[indices]
            updates = [update.select(0, chosen) for update in updates]
        return fold(packed.unpack(indices), updates).to(dtype)

    def forward(self, stock: Any, states: Tensor) -> Tensor:
        layer = stock.args[0]
        rows = functools.partial(self.rows, dtype=layer.weight.dtype)
        if isinstance(layer, nn.Embedding):
            return rows(states.flatten()).view(*states.shape, -1)
        if torch.compiler.is_compiling():  # The compiler unpacks in one pass.
            return nn.functional.linear(states, rows(slice(None)), layer.bias)
        if torch.is_grad_enabled() and not self._updates:  # Autograd would otherwise keep every unpacked piece.
            return apply_frozen(layer, states, self.data, functools.partial(self._unpacked, layer.in_features))
        if (output := self._widened_in_product(states, layer.bias)) is not None:
            return output
        step = piece_size(states.device.type) // layer.in_features // 64 * 64 or 64
        if any(isinstance(update, FullRank) for update in self._updates):  # Each piece would make the whole change.
            step = len(self.data)
        output = states.new_empty(*states.shape[:-1], len(self.data))
        for piece in (slice(start, start + step) for start in range(0, len(self.data), step)):
            operands = states, rows(piece), None if layer.bias is None else layer.bias[piece]
            output[..., piece] = (
                nn.functional.linear(*operands) if torch.is_grad_enabled() else dispatch.run("linear", *operands)
            )
        return output

    def _unpacked(self, columns: int, data: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the whole weight. It is unpacked in pieces, since each passes through fp32."""
        packed, step = replace(self._form, data=data), piece_size(data.device.type) // columns or 1
        weight = data.new_empty(len(data), columns, dtype=dtype)
        for piece in (slice(start, start + step) for start in range(0, len(data), step)):
            weight[piece] = packed.unpack(piece)
        return weight

    def _widened_in_product(self, states: Tensor, bias: Tensor | None) -> Tensor | None:
        """The C++ kernel reads a half type as it is. Plain LoRAs then run beside the layer."""
        updates: Any = self._updates
        is_plain = all(isinstance(each, LowRank) and each.magnitude is None for each in updates)
        if self._form.kind not in HALVES or not is_plain or torch.is_grad_enabled():
            return None
        if not cpp.takes(states, weight := self.data.view(HALVES[self._form.kind]), bias) or states.itemsize < 4:
            return None
        output = cpp.linear(states, weight, bias)
        for update in updates:
            cpp.linear(cpp.linear(states, update.down.contiguous(), None), update.up.contiguous(), None, output)
        return output
