"""Loading one network's weights, quantized and offloaded as its `ComponentPlan` says.

Generation, serving and training all load through this module.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.assembly.plan import ComponentPlan, Storage
from diffloom.device.capabilities import prefers_channels_last
from diffloom.device.memory import release_memory
from diffloom.io.slicing import Slice
from diffloom.layers.adapters.base import Update
from diffloom.layers.adapters.lora import LowRank
from diffloom.layers.formats.base import WeightFormat
from diffloom.layers.formats.blocks import Blocks
from diffloom.layers.layer import as_layer
from diffloom.optimize.fusing import fuse_blocks
from diffloom.optimize.offload import Slot, Streamer, aligned
from diffloom.optimize.projections import lay_together
from diffloom.optimize.tuning import tune_layers, tune_linear_layers
from diffloom.runtime.stock import Network, Shapes
from diffloom.spec import AdaptedSpec, DenoiserSpec, TextEncoderSpec
from diffloom.weights.files import WeightFiles
from diffloom.weights.networks import (
    NetworkReader,
    assign,
    dtype_of_weight,
    empty_network,
    load_by_library,
    shapes_of,
    stored_keys,
)

Initializer = Callable[[str, torch.Size], Tensor]
"""A function that returns the initial value of a trainable parameter, given its name and its shape."""


def open_weights(
    model: Model,
    name: str,
    network: Network,
    shapes: Shapes | None = None,
    held: Mapping[str, Slice | None] | None = None,
    updates: Mapping[str, Sequence[Update]] | None = None,
    position: str | None = None,
) -> NetworkReader | WeightFiles:
    """Check a network's files, and return their reader, or the files themselves if only their library can load them.

    For a sharded network, give the `shapes` of the whole, the parts that are `held`, and its `position` in the mesh.
    """
    spec = model.family.component(name)
    files = model.files_of(name, position)
    shapes = shapes or shapes_of(network)
    if not (isinstance(spec, AdaptedSpec) or model.is_loose(name) or shapes.keys() <= files.shapes.keys()):
        files.require_shapes(shapes)
        return files
    if model.family.is_derived and isinstance(spec, TextEncoderSpec) and not (updates or model.is_loose(name)):
        readable = stored_keys(network, shapes, files.shapes, files.folder, optional=("",))
        unread = spec.unread_prefixes(network, model.source.index)
        if any(key not in readable and not key.startswith(unread) for key in shapes):
            return files  # transformers renames or joins some models' weights as it loads them.
    reader = NetworkReader(
        network,
        files,
        shapes,
        held or dict.fromkeys(shapes),
        updates,
        optional=spec.unread_prefixes(network, model.source.index),
        replaced=model.replaced_weights(name, network, files),
    )
    if name in model.denoisers:
        reader.warn_of_unused(shapes)
    return reader


@dataclass
class _Arena:
    """One GPU allocation that holds a network's quantized weights back to back.

    CUDA's allocator suits sizes near powers of two, and would waste a tenth of the memory between packed weights.
    """

    size: int
    device: torch.device
    _free: Tensor | None = None

    def hold(self, data: Tensor) -> Tensor:
        """Copy a quantized weight's bytes into the shared GPU allocation, and return the copy.

        If the rank holds more than was planned and they do not fit, they get an allocation of their own.
        """
        if self._free is None:
            self._free = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        if data.nbytes > len(self._free):
            return data.to(self.device)
        place = self._free[: data.nbytes]
        self._free = self._free[aligned(data.nbytes) :]
        return place.view(data.shape).copy_(data)


class NetworkBuilder:
    """Load an empty network tensor by tensor, quantizing and offloading each as the plan says.

    Args:
        source: Where the weights come from, or None if this rank holds none of them.
        is_single_job: Whether the network is dropped after one job. A CPU then computes straight from the
            memory-mapped files. Otherwise it copies them, since a program may save over them.
    """

    def __init__(
        self,
        model: Model,
        name: str,
        network: Network,
        source: NetworkReader | WeightFiles | None,
        plan: ComponentPlan,
        device: torch.device,
        *,
        is_single_job: bool = False,
    ) -> None:
        if isinstance(source, WeightFiles):
            network = load_by_library(model.source, name, source, plan.dtype, device)
            source = None
        self.network = network
        self.streamer: Streamer | None = None
        """The streamer of the offloaded weights, which `finish` makes. The caller installs it, after compiling."""
        self._model = model
        self._spec = model.family.component(name)
        self._is_tuned = name not in model.family.untuned
        self._reader = source
        self._plan = plan
        self._device = device
        self._storage = Storage.of(model, name, network, plan)
        # Without a reader, a buffer keeps the value that the network's constructor gave it.
        self._missing = {
            key: tensor for key, tensor in network.state_dict(keep_vars=True).items() if source or tensor.is_meta
        }
        self._slots: dict[str, Slot] = {}
        # These two are indexed by the key in the file, since tied layers share their weight.
        self._plain: dict[str, Tensor] = {}
        self._packed: dict[str, WeightFormat] = {}
        sizes = self._packed_sizes(source) if source and device.type == "cuda" else ()
        self._arena = _Arena(sum(map(aligned, sizes)), device)
        if source:
            source.device = device
            source.maps = is_single_job and device.type == "cpu" and not plan.offloaded

    def _packed_sizes(self, reader: NetworkReader) -> Iterable[int]:
        """Return the size in bytes of each quantized weight that goes into the network's shared GPU allocation."""
        quantization = self._plan.quantization
        sizes = {}
        for path in self._storage.in_arena(quantization) - self._plan.offloaded:
            if key := reader.keys.get(f"{path}.weight"):  # Tied layers share one.
                if quantization and path in self._storage.quantized:
                    sizes[key] = quantization.format.nbytes(self._storage.quantized[path], "cuda", quantization)[0]
                else:
                    sizes[key] = round(
                        self._storage.packed[path] * self.network.get_parameter(f"{path}.weight").numel()
                    )
        return sizes.values()

    def fill(self, path: str = "", initialize: Initializer | None = None) -> Network:
        """Load the weights that a module, or by default the whole network, still lacks. Return that module."""
        module = self.network.get_submodule(path)
        for name in [name for name in self._missing if name.startswith(f"{path}." if path else "")]:
            empty = self._missing.pop(name)
            value = initialize(name, empty.shape) if initialize and empty.requires_grad else self._value(name, empty)
            assign(self.network, name, value.to(self._device))
        for name, buffer in list(module.named_buffers(path, remove_duplicate=False)):
            assign(self.network, name, buffer.to(self._device))
        self._plain.clear()  # Sharding or tuning replaces these tensors, which must then be freed.
        return module

    def fill_for_joined_matmuls(self) -> None:
        """Load a denoiser's blocks so that the layers that read the same input lie side by side in memory.

        It goes block by block, so that the next block's weights fill the holes that moving the weights leaves.
        """
        if not isinstance(self._spec, DenoiserSpec):
            return
        read_together = self._spec.tuning.read_together
        for block in self._spec.streamed_blocks(self.network):
            # Weights enter the arena in the order in which they are joined. Moving one would not free its place.
            for path, module in list(self.network.get_submodule(block).named_modules(prefix=block)):
                for name in itertools.chain.from_iterable(read_together(module)):
                    self.fill(f"{path}.{name}")
            lay_together(self.fill(block), read_together)

    def _value(self, name: str, empty: Tensor) -> Tensor:
        """Load one tensor. Return an empty one if another rank holds it, or if it is quantized or offloaded."""
        reader = self._reader
        path = name.removesuffix(".weight")
        dtype = dtype_of_weight(self.network, name, self._plan.dtype) if empty.is_floating_point() else empty.dtype
        is_offloaded = path in self._plan.offloaded or path in self._storage.unread
        if reader is None or name not in reader.held:
            pass
        elif path in self._storage.quantized:
            self._quantize(path, reader, dtype, is_offloaded=is_offloaded)
        elif path in self._storage.packed and name in reader.packable:
            self._keep_packed(path, reader, is_offloaded=is_offloaded)
        elif is_offloaded:
            channels_last = self._is_tuned and prefers_channels_last(self._device)
            read = functools.partial(_read_contiguous, reader, name, dtype, channels_last)
            self._slots[path] = Slot(self.network.get_submodule(path), "weight", read)
        else:
            return self._read(reader, name, dtype)
        return torch.empty((0,) * empty.ndim, dtype=dtype)

    def _read(self, reader: NetworkReader, name: str, dtype: torch.dtype) -> Tensor:
        key = reader.keys[name]
        if key not in self._plain:
            tensor = reader.read_to_keep(name, dtype)
            if not tensor.is_cpu:
                release_memory(self._device)  # The next weight would settle in a block that merging a LoRA has freed.
            self._plain[key] = tensor.to(self._device)
        return self._plain[key]

    def _quantize(self, path: str, reader: NetworkReader, dtype: torch.dtype, *, is_offloaded: bool) -> None:
        quantization = self._plan.quantization
        assert quantization
        layer = as_layer(self.network.get_submodule(path))
        layer.stored = stored = quantization.format.for_layer(layer, self._device, quantization)
        name = f"{path}.weight"
        read = functools.partial(reader.read, name, dtype)
        if reader.loses_updates_if_quantized(name):
            read = functools.partial(reader.read_without_updates, name, dtype)
            reader.attach_updates(name, stored)
            stored.to(self._device)
        encode = functools.partial(_read_encoded, stored, read, self._device)
        if is_offloaded:
            self._slots[path] = Slot(stored, "data", encode)
        else:
            stored.data = self._arena.hold(encode()) if isinstance(stored, Blocks) else encode()
            release_memory(self._device)  # The holes that encoding leaves would add up to the plain weights' size.

    def _keep_packed(self, path: str, reader: NetworkReader, *, is_offloaded: bool) -> None:
        name = f"{path}.weight"
        key = reader.keys[name]
        if key not in self._packed:
            stored = reader.read_packed(name)
            self._packed[key] = stored = _as_native(stored) if path in self._storage.native else stored
            if not is_offloaded and self._device.type == "cuda":
                stored.data = self._arena.hold(stored.data)
        stored = self._packed[key]
        if is_offloaded:
            self._slots[path] = Slot(stored, "data", functools.partial(_read_packed_data, reader, name, stored))
            self._slots[path].put(None)
        as_layer(self.network.get_submodule(path)).stored = stored.to(self._device)

    def finish(self, *, channels_last: bool = True, fuses: bool = True) -> Network:
        """Load the remaining weights, install the faster layers, and return the network.

        Args:
            channels_last: Whether convolutions may get that memory layout.
            fuses: Whether to install a denoiser's fused blocks too. Generation leaves that to its `fuse` pass.
        """
        network = self.fill()
        self._arena = _Arena(0, self._device)  # Only the weights may keep the arena's memory alive.
        if on_disk := {path: self._slots.pop(path) for path in self._storage.unread & self._slots.keys()}:
            Streamer(network, on_disk, (), (), self._device, stays_on_disk=True).install()
        if self._slots:
            blocks = self._spec.streamed_blocks(network) if self._plan.by_block else ()
            self.streamer = Streamer(network, self._slots, blocks, self._plan.kept_between_steps, self._device)
        if self._is_tuned:
            tune_layers(network, self._device, self._model.family.tuned_layers, channels_last=channels_last)
        else:
            tune_linear_layers(network)
        self._spec.tune(network, self._model.source.index)
        if fuses and isinstance(self._spec, DenoiserSpec):
            fuse_blocks(network, self._spec.tuning.fused_blocks, self._device, self._plan.dtype)
        return network


def _read_contiguous(reader: NetworkReader, name: str, dtype: torch.dtype, channels_last: bool) -> Tensor:
    weight = reader.read(name, dtype)
    is_last = weight.ndim == 4 and channels_last
    return weight.contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)


def _as_native(stored: WeightFormat) -> WeightFormat:
    """Convert a file's quantized weight to a layout that a GPU can multiply by without dequantizing it.

    Return it unchanged if its shape is unsupported, or if it has an adapter other than a plain LoRA.
    """
    are_loras = all(isinstance(update, LowRank) for update in stored.updates)
    if not are_loras or (native := stored.as_native()) is None:
        return stored
    native.data = native.repack(stored.data)
    native.updates = stored.updates
    native.dither = stored.dither
    return native


def _read_packed_data(reader: NetworkReader, name: str, stored: WeightFormat) -> Tensor:
    return stored.repack(reader.read_packed_data(name))


def _read_encoded(stored: WeightFormat, read: Callable[[], Tensor], device: torch.device) -> Tensor:
    return stored.encode(read().to(device))


def load_alone(
    model: Model,
    name: str,
    plan: ComponentPlan,
    device: torch.device,
    updates: Mapping[str, Sequence[Update]] | None = None,
) -> Network:
    """Load an autoencoder or a text encoder by itself, unsharded and without a pipeline."""
    network = empty_network(model.source, name)
    source = open_weights(model, name, network, updates=updates)
    builder = NetworkBuilder(model, name, network, source, plan, device, is_single_job=True)
    builder.finish()
    if builder.streamer:
        builder.streamer.install()
    return builder.network
