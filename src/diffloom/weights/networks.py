"""Building a network on the meta device, and reading its parameters one at a time with adapters merged in."""

import functools
import math
import re
import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffloom.device.memory import HOST
from diffloom.device.streams import upload
from diffloom.errors import InputError, some_of
from diffloom.io.logs import log
from diffloom.io.slicing import Slice
from diffloom.io.storage import read_json
from diffloom.layers.adapters.base import Update, merge
from diffloom.layers.adapters.rounding import Dither
from diffloom.layers.formats.base import WeightFormat
from diffloom.layers.formats.half import Half
from diffloom.runtime.stock import Network, Shapes
from diffloom.weights.files import WeightFiles
from diffloom.weights.shards import recorded_slices
from diffloom.weights.source import GENERATION_CONFIG, Source, without_quantization

_DORA_ON_SHARDS = (
    "a DoRA, GLoRA or OFT needs whole weights, and this model is sharded; merge it in with `diffloom shard --lora FILE`"
)
_RANDOM_FILLS = "normal_", "uniform_", "kaiming_uniform_"
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.")

LOADING = threading.RLock()
"""The lock to hold around diffusers' and transformers' loaders, which change torch's globals and import lazily."""


class _WithoutWeights(TorchFunctionMode):
    """A torch mode that creates layers' weights on the meta device. Unlike a patch, it affects only one thread."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A random fill of a meta tensor runs in Python, and would take half of the time that building takes.
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if getattr(function, "__name__", "") in _RANDOM_FILLS and target.is_meta:
            return target
        return function(*args, **(kwargs | {"device": "meta"} if function is torch.empty else kwargs))


def empty_network(source: Source, name: str) -> Network:
    """Build a component from its config, with its parameters on the meta device. Its buffers are real."""
    cls = source.class_of(name)
    path = source.folder_of(name) / "config.json"
    config = read_json(path) | source.changes.get(name, {})
    is_diffusers = source.library_of(name) == "diffusers"
    if is_diffusers and config.get("_class_name", cls.__name__) != cls.__name__:
        raise InputError(
            f"{path} describes {config['_class_name']}, but this model's {name} is {cls.__name__}; "
            f"use a {name} that was made for this model"
        )
    if config.get("quantization_config") and not source.is_four_bit(name):
        raise InputError(
            f"{path} describes quantized weights that diffloom cannot read; use the original model, or an NF4 one"
        )
    config = without_quantization(config)
    try:
        with LOADING, _WithoutWeights():
            network = cls.from_config(config) if is_diffusers else _from_transformers_config(cls, config)
    except (TypeError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} is not a valid config for {cls.__name__} ({error}); restore it") from None
    if (source.folder_of(name) / GENERATION_CONFIG).is_file() and hasattr(network, "generation_config"):
        network.generation_config = type(network.generation_config).from_pretrained(source.folder_of(name))
    for key, parameter in network.named_parameters(remove_duplicate=False):
        if not parameter.is_meta:
            assign(network, key, parameter.to("meta"))
    return network.eval().requires_grad_(False)


def _from_transformers_config(cls: Any, values: dict[str, Any]) -> Network:
    """Build a transformers model. The encoder of an encoder-decoder model takes its own part of the config."""
    config = cls.config_class.from_dict(values)
    return cls(getattr(config, "encoder", config) if cls.__name__.endswith("Encoder") else config)


def shapes_of(network: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor in a network's state dict."""
    return {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}


def tied_keys(network: Network) -> dict[str, str]:
    """Map each tied parameter to the one whose weight it shares. `lm_head` is tied only if the config says so."""
    tied = getattr(network, "_tied_weights_keys", None) or {}
    return {
        name: original for name, original in tied.items() if "lm_head" not in name or network.config.tie_word_embeddings
    }


def stored_keys(
    network: Network, names: Collection[str], stored: Collection[str], folder: Path, optional: tuple[str, ...] = ()
) -> dict[str, str]:
    """Return the key under which each parameter is stored, allowing for tied weights and transformers' old prefixes.

    A missing parameter is refused, unless its name starts with one of `optional`.
    """
    tied = tied_keys(network)
    # A file may hold the network as a part of a larger one, or the other way round.
    parents = Counter(key.partition(".")[0] for key in stored if key.partition(".")[2] in names)
    parent = next((parent for parent, _ in parents.most_common() if not hasattr(network, parent)), "")
    prefix = f"{getattr(network, 'base_model_prefix', '')}."

    def spellings(name: str) -> tuple[str, ...]:
        older = _LANGUAGE_MODEL.sub("model.", name)
        return name, f"{parent}.{name}", name.removeprefix(prefix), older, f"language_model.{older}"

    keys = {}
    for name in names:
        sharing = [tied.get(name, name), name, *(other for other, original in tied.items() if original == name)]
        if found := [key for shared in sharing for key in spellings(shared) if key in stored]:
            keys[name] = found[0]
    _require_none_missing([name for name in names if name not in keys and not name.startswith(optional)], folder)
    return keys


def _require_none_missing(missing: Sequence[str], folder: Path) -> None:
    if missing:
        raise InputError(
            f"the weights in {folder} lack {some_of(missing)}; they do not fit its config.json, so download it again"
        )


class NetworkReader:
    """A reader of the parameters that one distributed rank holds of a network, with adapters merged in.

    Shapes are checked on construction.

    `held` maps each parameter that the rank holds to its slice, or to None for all of it. `replaced` has whole tensors
    to use in place of the stored ones.
    """

    def __init__(
        self,
        network: Network,
        files: WeightFiles,
        whole_shapes: Shapes,
        held: Mapping[str, Slice | None],
        updates: Mapping[str, Sequence[Update]] | None = None,
        *,
        optional: tuple[str, ...] = (),
        replaced: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.files = files
        self.replaced = replaced or {}
        self._updates = updates or {}
        self.keys = stored_keys(network, held, files.shapes, files.folder, optional)
        self.held = {name: held[name] for name in self.keys}
        self._shard_slices = recorded_slices(files)
        self.maps = False
        """Whether matrices that need no change are returned as views of their memory-mapped file."""
        self.device = HOST
        """The device on which adapters are merged. A weight that an adapter changes is returned on that device."""
        self._whole_shapes = whole_shapes
        for name, key in self.keys.items():
            part, shape = self._shard_slices.get(key, (None, files.shapes[key]))
            shape = tuple(self.replaced[name].shape) if name in self.replaced else shape
            files.require_shape(key, shape, whole_shapes[name])
            if part not in (None, held[name]):
                raise InputError(
                    f"{files.folder} was sharded for another parallel split; run `diffloom merge`, then shard again"
                )
            if part and any(update.needs_whole_weight for update in self._updates.get(name, ())):
                raise InputError(_DORA_ON_SHARDS)

    def close(self) -> None:
        """Release the adapters, the replacement tensors and the files."""
        self._updates = {}
        self.replaced = {}
        self.files.close()

    def warn_of_unused(self, whole_shapes: Collection[str]) -> None:
        """Log a warning if the files hold weights that the network does not have."""
        if unused := sorted(self.files.shapes.keys() - set(whole_shapes)):
            log.warning("%s holds weights that its config does not use: %s", self.files.folder, some_of(unused))

    def read(self, name: str, dtype: torch.dtype | None = None, *, whole: bool = False) -> Tensor:
        """Return this rank's part of a parameter with adapters merged in, in `dtype` or else as stored."""
        key = self.keys[name]
        part = None if whole else self.held[name]
        updates = self._updates.get(name, ())
        if whole and key in self._shard_slices:
            raise InputError(_DORA_ON_SHARDS)
        # DoRA normalises whole rows, so it is merged before the tensor is sliced.
        slices_last = part is not None and any(update.needs_whole_weight for update in updates)
        stored_part = None if slices_last or key in self._shard_slices else part
        if name in self.replaced:
            tensor = stored_part.of(self.replaced[name]) if stored_part else self.replaced[name]
        elif updates and dtype and key in self.files.packed:
            tensor = self.files.read(key, stored_part, torch.float32)
        else:
            tensor = self.files.read(key, stored_part, None if updates else dtype)
        dtype = (dtype or tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        if updates:
            tensor = self._merge(name, tensor, None if slices_last else part, dtype)
        return (part.of(tensor) if part and slices_last else tensor).to(dtype)

    def _merge(self, name: str, weight: Tensor, part: Slice | None, dtype: torch.dtype) -> Tensor:
        weight = upload(weight, self.device)
        updates = [update.of_part(part).to(self.device) for update in self._updates[name]]
        merged = merge(weight, updates, self._dither(name, part).to(self.device), dtype)
        if weight.dtype == dtype and not weight.is_cpu:
            return weight.copy_(merged)  # Taking the uploaded weight's place leaves no hole in the GPU's memory.
        return merged

    def _dither(self, name: str, part: Slice | None) -> Dither:
        return Dither.of(name, self._whole_shapes[name]).of_part(part)

    def read_to_keep(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a weight to assign to the network: a memory-mapped view if it needs no change, and otherwise a copy.

        Mapped pages count as resident memory, so a weight that will be converted or rearranged is not mapped.
        """
        will_change = name in self._updates or name in self.replaced or math.prod(self._whole_shapes[name][2:]) > 1
        view = None if will_change else self._view(name)
        if view is None or view.dtype != dtype:
            return self.read(name, dtype)
        return view if view.ndim > 1 else view.clone()

    def _view(self, name: str) -> Tensor | None:
        """Return this rank's part of a parameter as a view of its file, or None if it cannot be one."""
        key = self.keys[name]
        return self.files.mapped(key) if self.maps and (self.held[name] is None or key in self._shard_slices) else None

    @functools.cached_property
    def packable(self) -> set[str]:
        """The names of the parameters that `read_packed` can return as stored: in fp16, bf16 or quantized."""
        small = {*self.files.packed, *self.files.halves}
        return {name for name, key in self.keys.items() if key in small and name not in self.replaced}

    def read_packed(self, name: str) -> WeightFormat:
        """Return a weight in its file's own format, with the adapters' updates attached and not merged."""
        stored = self._as_stored(name)
        self.attach_updates(name, stored)
        return stored

    def attach_updates(self, name: str, stored: WeightFormat) -> None:
        """Attach the adapters' updates to a quantized weight, which applies them at each use."""
        updates = self._updates.get(name)
        if not updates:
            return
        if any(update.needs_whole_weight for update in updates):
            whole = self.files.read(self.keys[name], dtype=torch.float32)
            updates = [update.measured(whole) for update in updates]
        stored.updates = [update.of_part(self.held[name]) for update in updates]
        stored.dither = self._dither(name, self.held[name])

    def loses_updates_if_quantized(self, name: str) -> bool:
        """Return whether merging adapters into a weight and quantizing it again may round their changes away."""
        is_packed = name in self.packable and self.keys[name] in self.files.packed
        return is_packed and not all(update.rounds_to_nearest for update in self._updates.get(name, ()))

    def read_without_updates(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return this rank's part of a parameter with no adapter merged in."""
        return self.files.read(self.keys[name], self.held[name], dtype)

    def read_packed_data(self, name: str) -> Tensor:
        """Return only the stored values of a weight that `read_packed` reads, without its scales or updates."""
        return self._as_stored(name).data

    def _as_stored(self, name: str) -> WeightFormat:
        key = self.keys[name]
        if key in self.files.packed:
            return self.files.read_packed(key, self.held[name])
        matrix = self._view(name)
        if matrix is None:
            matrix = self.files.read(key, None if key in self._shard_slices else self.held[name])
        return Half(matrix.contiguous())


def dtype_of_weight(network: nn.Module, name: str, dtype: torch.dtype) -> torch.dtype:
    """Return a weight's dtype in a network of `dtype`. Like `from_pretrained`, this keeps some modules in fp32."""
    usual = getattr(network, "_keep_in_fp32_modules", None) or ()
    # In transformers, that list applies only to fp16, and the strict one to both half types.
    strict = getattr(network, "_keep_in_fp32_modules_strict", usual) or ()
    kept = {*strict, *usual} if dtype == torch.float16 else strict
    return torch.float32 if any(f".{module}." in f".{name}." for module in kept) else dtype


def assign(network: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace a network's parameter or buffer, given by its dotted name, with a tensor."""
    path, _, leaf = name.rpartition(".")
    module = network.get_submodule(path)
    old = getattr(module, leaf)
    setattr(module, leaf, nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor)


def load_by_library(source: Source, name: str, files: WeightFiles, dtype: torch.dtype, device: torch.device) -> Network:
    """Load a component with its class's `from_pretrained`, which converts old key names that diffloom does not know."""
    with LOADING:
        network, report = source.class_of(name).from_pretrained(
            files.folder, variant=files.variant, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
    _require_none_missing(sorted(report["missing_keys"]), files.folder)
    return network.to(device).eval().requires_grad_(False)
