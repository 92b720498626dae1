"""Building a network without weights, and filling it tensor by tensor."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from diffloom.core.errors import InputError, some_of
from diffloom.core.logs import log
from diffloom.core.slicing import Slice
from diffloom.core.storage import read_json
from diffloom.weights.files import WeightFiles
from diffloom.weights.folding import Rounding, Update, fold
from diffloom.weights.shards import recorded_slices
from diffloom.weights.source import Source

Keeper = Callable[[Callable[[], Tensor]], None]
"""It keeps a weight in a form of its own, given a function that reads it."""


def empty_network(source: Source, name: str) -> Any:
    """A component with its parameters on the meta device. Buffers are small, and real."""
    cls, path = source.class_of(name), source.folder_of(name) / "config.json"
    config = read_json(path)
    is_diffusers = source.library_of(name) == "diffusers"
    if is_diffusers and config.get("_class_name", cls.__name__) != cls.__name__:
        raise InputError(f"{path} describes {config['_class_name']}, but this model's {name} is {cls.__name__}")
    if config.get("quantization_config"):
        raise InputError(f"{path} describes quantized weights, which diffloom cannot read; use the original model")
    try:
        with init_empty_weights(include_buffers=False):
            network = cls.from_config(config) if is_diffusers else cls(cls.config_class.from_dict(config))
    except (TypeError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} is not a valid config for {cls.__name__} ({error}); restore it") from None
    return network.eval().requires_grad_(False)


def shapes_of(network: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}


def stored_keys(network: nn.Module, names: Collection[str], stored: Collection[str], folder: Path) -> dict[str, str]:
    """The key under which each parameter is stored. transformers has moved prefixes, and ties some."""
    tied = getattr(network, "_tied_weights_keys", None) or {}
    keys, missing = {}, []
    for name in names:
        spellings = [tied.get(name), name, f"text_model.{name}", f"model.{name}", name.removeprefix("text_model.")]
        spellings += [twin for twin, original in tied.items() if original == name]
        if key := next((spelling for spelling in spellings if spelling in stored), None):
            keys[name] = key
        else:
            missing.append(name)
    _require_none_missing(missing, folder)
    return keys


def _require_none_missing(missing: Sequence[str], folder: Path) -> None:
    if missing:
        raise InputError(f"the weights in {folder} lack {some_of(missing)}; they do not fit its config.json")


def _require_shape(key: str, stored: tuple[int, ...], needed: tuple[int, ...], folder: Path) -> None:
    if stored != needed:
        raise InputError(
            f"{key} in {folder} has the shape {stored}, but its config.json asks for {needed}; "
            "the two come from different models"
        )


def require_shapes(network: nn.Module, files: WeightFiles) -> None:
    """Check a component that its library will load. Keys in an old spelling are left to that library."""
    for key, shape in shapes_of(network).items():
        _require_shape(key, files.shapes.get(key, shape), shape, files.folder)


class NetworkReader:
    """Reads the parameters that one rank holds, with adapters folded in. Making one checks the headers."""

    def __init__(
        self,
        network: nn.Module,
        files: WeightFiles,
        whole_shapes: Mapping[str, tuple[int, ...]],
        held: Mapping[str, Slice | None],
        updates: Mapping[str, Sequence[Update]] | None = None,
    ) -> None:
        self.files, self.held, self._updates = files, held, updates or {}
        self.keys = stored_keys(network, held, files.shapes, files.folder)
        self._already_cut = recorded_slices(files)
        self.rounding = Rounding(files.folder.name)
        for name, key in self.keys.items():
            part, shape = self._already_cut.get(key, (None, files.shapes[key]))
            _require_shape(key, shape, whole_shapes[name], files.folder)
            if part not in (None, held[name]):
                raise InputError(f"{files.folder} was divided differently; run `diffloom merge`, then shard again")
            if part and any(update.magnitude is not None for update in self._updates.get(name, ())):
                raise InputError("a DoRA adapter needs whole weights; give it to `diffloom shard` with --lora")

    @classmethod
    def of_whole(cls, network: nn.Module, files: WeightFiles) -> "NetworkReader":
        shapes = shapes_of(network)
        return cls(network, files, shapes, dict.fromkeys(shapes))

    def warn_of_unused(self, whole_shapes: Collection[str]) -> None:
        if unused := sorted(self.files.shapes.keys() - set(whole_shapes)):
            log.warning("%s holds weights that its config has no place for: %s", self.files.folder, some_of(unused))

    def read(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """This rank's part of one parameter, in `dtype` or else as stored."""
        key, part, updates = self.keys[name], self.held[name], self._updates.get(name, ())
        # DoRA normalises whole rows, so it is folded before the tensor is cut.
        cut_last = part is not None and any(update.magnitude is not None for update in updates)
        tensor = self.files.read(
            key, None if cut_last or key in self._already_cut else part, None if updates else dtype
        )
        dtype = (dtype or tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        if updates:
            tensor = self.rounding.cast(tensor, fold(tensor, updates, None if cut_last else part), dtype)
        return (part.of(tensor) if part and cut_last else tensor).to(dtype)


def fill(
    network: nn.Module,
    reader: NetworkReader | None,
    dtype: torch.dtype,
    device: torch.device,
    keepers: Mapping[str, Keeper] | None = None,
) -> None:
    """Give a network its weights. Those that this rank does not hold, or that have a keeper, become empty tensors."""
    # T5's output projections overflow fp16, and transformers keeps them in fp32.
    wide = set(getattr(network, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else set()
    state: dict[str, Tensor] = {}
    by_key: dict[str, Tensor] = {}
    for name, empty in network.state_dict().items():
        own_dtype = torch.float32 if wide & set(name.split(".")) else dtype
        state[name] = torch.empty((0,) * empty.ndim, dtype=own_dtype, device=device)
        if reader is None or name not in reader.held:
            continue
        if keepers and name in keepers:
            keepers[name](functools.partial(reader.read, name, own_dtype))
            continue
        if (key := reader.keys[name]) not in by_key:
            by_key[key] = reader.read(name, own_dtype).to(device)
        state[name] = by_key[key]
    for name, tensor in state.items():
        assign(network, name, tensor)
    nn.Module.to(network, device)
    if reader:
        reader.rounding.warn_of_loss()


def assign(network: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    module = network.get_submodule(path)
    old = getattr(module, leaf)
    setattr(module, leaf, nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor)


def load_whole(source: Source, name: str, files: WeightFiles, dtype: torch.dtype, device: torch.device) -> Any:
    """A component that is never divided or adapted, by its library's loader, which knows its old formats."""
    network, report = source.class_of(name).from_pretrained(
        files.folder, variant=files.variant, dtype=dtype, use_safetensors=True, output_loading_info=True
    )
    _require_none_missing(sorted(report["missing_keys"]), files.folder)
    return network.to(device).eval().requires_grad_(False)
