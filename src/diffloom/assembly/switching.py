"""`load_lora_weights` for a pipeline that diffloom loaded: it reads what `lora=` reads, into switchable layers."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer

from diffloom.errors import DiffloomError, InputError
from diffloom.io import hub
from diffloom.io.adapter_choice import AdapterChoice, Portion
from diffloom.io.experts import EXPERTS
from diffloom.io.logs import log
from diffloom.io.saved_adapters import ADAPTER_NAME, is_run
from diffloom.io.slicing import Slice
from diffloom.io.storage import key_of
from diffloom.layers.adapters.base import Update
from diffloom.layers.adapters.choice import Choices, ChosenByThread
from diffloom.layers.adapters.dora import Dora, low_rank_in
from diffloom.layers.adapters.parameters import add_differences
from diffloom.layers.adapters.rounding import Dither
from diffloom.layers.adapters.switchable import add_adapter, as_switchable, base_of
from diffloom.layers.layer import is_layer
from diffloom.runtime.stock import Network, Pipeline
from diffloom.runtime.wrapping import wrap
from diffloom.weights.adapters import (
    Adapter,
    AdapterTarget,
    adapter_file,
    expert_of_file,
    names_no_expert,
    parse_adapter,
    portion_of,
    read_as_stored,
)
from diffloom.weights.networks import LOADING, NetworkReader

_WHOLE = Portion()
_HUB_OPTIONS = "local_files_only", "cache_dir", "force_download", "token", "revision"


def _file_of(source: Any, options: Mapping[str, Any]) -> Path:
    """Find or fetch the file that the arguments of `load_lora_weights` name."""
    subfolder = options.get("subfolder") or ""
    name = options.get("weight_name") or ""
    if (local := hub.local_path(os.fspath(source))) is None:
        given = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
        file = Path(subfolder, name or ADAPTER_NAME).as_posix() if subfolder or name else None
        return hub.fetch_adapter(f"{source}/{file}" if file else source, ADAPTER_NAME, **given)
    path = local if local.is_file() else local / subfolder / name
    if not path.exists():
        raise InputError(f"the adapter {path} does not exist; check weight_name")
    files = list(path.glob("*.safetensors"))
    return files[0] if len(files) == 1 and not is_run(path) else adapter_file(str(path))


def adapter_names(pipeline: Pipeline) -> set[str]:
    """Return the names of the switchable adapters that a pipeline has loaded."""
    return {name for names in pipeline.get_list_adapters().values() for name in names}


def load_by_prompt(pipeline: Pipeline, chosen: Sequence[Sequence[AdapterChoice]]) -> dict[str, list[float]]:
    """Load those of the prompts' adapters that are not there yet, and return each one's scale for each prompt."""
    scales: dict[str, list[float]] = {}
    for row, choices in enumerate(chosen):
        for choice in choices:
            name = f"file_{key_of(choice.path, vars(choice.portion))[:12]}"
            with LOADING:  # Another thread's prompt may name it too.
                if name not in adapter_names(pipeline):
                    pipeline.load_lora_weights(adapter_file(choice.path), adapter_name=name, portion=choice.portion)
            scales.setdefault(name, [0.0] * len(chosen))[row] += choice.scale
    return scales


def require_switchable(adapter: Adapter, networks: Mapping[str, Network]) -> None:
    for component, updates in adapter.items():
        for key, update in updates.items():
            path = key.rpartition(".")[0]
            module = base_of(networks[component].get_submodule(path))
            if isinstance(module, torch.nn.Embedding):
                change = f"changes the embedding table {path}"
            elif isinstance(update, Dora) and not is_layer(module):
                change = f"has a DoRA for {path}, which is no linear layer or 2-D convolution"
            else:
                continue
            raise InputError(
                f"the adapter {change}, and so cannot be switched; load the adapter with the model, as --lora or lora="
            )


def _lend_adapter_methods(pipeline: Pipeline, target: AdapterTarget) -> None:
    """Give the usual methods to a pipeline, such as PixArt's, that diffusers has left without adapters."""
    from diffusers.loaders import PeftAdapterMixin
    from diffusers.loaders.lora_base import LoraBaseMixin

    pipeline._lora_loadable_modules, pipeline.load_lora_weights = [], _without_stock_loader
    for name in ("get_list_adapters", "get_active_adapters", "set_adapters", "delete_adapters"):
        setattr(pipeline, name, functools.partial(getattr(LoraBaseMixin, name), pipeline))
    for denoiser in (getattr(pipeline, name) for name in target.denoisers):
        for name in ("set_adapters", "delete_adapters"):
            if not hasattr(denoiser, name):
                setattr(denoiser, name, functools.partial(getattr(PeftAdapterMixin, name), denoiser))


def _without_stock_loader(*args: object, **kwargs: object) -> None:
    """Load nothing, so that the error of diffloom's own reader stands."""


def _one_at_a_time(load: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with LOADING:
        return load(*args, **kwargs)


def _only_on_switchable(
    pipeline: Pipeline, method: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    if not adapter_names(pipeline):
        raise DiffloomError(
            "the adapters given to diffloom.load are part of the weights; to switch one, use load_lora_weights instead"
        )
    return method(*args, **kwargs)


@dataclass(repr=False, eq=False)
class AdapterLoader:
    pipeline: Pipeline
    target: AdapterTarget
    readers: Mapping[str, NetworkReader | None]
    """For each network whose layers lack plain, whole weights. None if this rank holds nothing of it."""
    sources: Mapping[str, Any]
    """For the layers that no pipeline runs, which stay on disk in any model."""

    def install(self, *, has_merged: bool) -> None:
        pipeline = self.pipeline
        if not hasattr(pipeline, "load_lora_weights"):
            _lend_adapter_methods(pipeline, self.target)
        pipeline._lora_loadable_modules = list(dict.fromkeys([*pipeline._lora_loadable_modules, *self.target.networks]))
        wrap(pipeline, "load_lora_weights", _one_at_a_time, self)
        for method in ("unload_lora_weights", "disable_lora", "unfuse_lora", "set_adapters") if has_merged else ():
            wrap(pipeline, method, functools.partial(_only_on_switchable, pipeline))

    def __call__(
        self,
        stock: Callable[..., Any],
        pretrained_model_name_or_path_or_dict: Any,
        adapter_name: str | None = None,
        hotswap: bool = False,
        portion: Portion | None = None,
        **options: object,
    ) -> None:
        source, before = pretrained_model_name_or_path_or_dict, adapter_names(self.pipeline)
        if not isinstance(source, Mapping):
            source = _file_of(source, options)
            options = {key: each for key, each in options.items() if key not in ("subfolder", "weight_name")}
        file = source if isinstance(source, Path) else None
        by_stock = functools.partial(stock, source, adapter_name=adapter_name, hotswap=hotswap, **options)
        if file:  # Offline, diffusers wants a folder and a name.
            by_stock = functools.partial(stock, file.parent, weight_name=file.name, **by_stock.keywords)
        may_use_stock = not self.readers and portion in (None, _WHOLE)
        if may_use_stock and (hotswap or self._is_prepared_for_stock()):
            return by_stock()
        name = adapter_name or next(
            each for each in map("default_{}".format, range(len(before), 2 * len(before) + 1)) if each not in before
        )
        if (name in before) != hotswap:
            raise ValueError(f"the adapter name {name} is {'not ' * hotswap}in use; give another adapter_name")
        try:
            adapter = read_as_stored(file, self.target) if file else parse_adapter("given", source, {}, self.target)
        except InputError:
            if not may_use_stock:
                raise
            by_stock()  # On plain layers, diffusers reads further kinds of file.
            if adapter_names(self.pipeline) == before:
                raise
            self._take_over_stock_layers()
        else:
            if names_no_expert(adapter, self.target) and not (portion and portion.expert):
                portion = self._with_expert(portion, file, options)
            self.add(name, portion_of(adapter, portion or _WHOLE, self.target, file.name if file else "the adapter"))

    def _with_expert(self, portion: Portion | None, file: Path | None, options: Mapping[str, Any]) -> Portion:
        """Choose the expert that diffusers' keyword names, or else the file's own.

        If neither tells, a program's file goes to the first, as in diffusers, and a prompt's to both.
        """
        if (into_second := options.get(f"load_into_{self.target.denoisers[1]}")) is not None:
            return Portion(expert=EXPERTS[bool(into_second)])
        expert = expert_of_file(file) if file else None
        return replace(portion, expert=expert) if portion else Portion(expert=expert or EXPERTS[0])

    def _take_over_stock_layers(self) -> None:
        """Make the layers that diffusers' loader has added follow each thread's choice too."""
        choices = self._choices()
        for component in self.target.networks:
            network = getattr(self.pipeline, component)
            for path, layer in list(network.named_modules()):
                if type(layer) in (lora.Linear, lora.Conv2d) and is_layer(layer.base_layer):
                    dither = Dither.of(f"{path}.weight", layer.base_layer.weight.shape)
                    as_switchable(network, path, choices, dither, component=component)

    def _choices(self) -> Choices:
        """Return the model's record of which adapters each thread has turned on, or a new one if it has none."""
        layers = (layer for component in self.target.networks for layer in getattr(self.pipeline, component).modules())
        return next((layer.choices for layer in layers if isinstance(layer, ChosenByThread)), None) or Choices()

    def _is_prepared_for_stock(self) -> bool:
        """diffusers' own offloading and its padding for hot swaps each need its loader."""
        from diffusers.hooks.group_offloading import _is_group_offload_enabled

        return any(
            getattr(network, "_prepare_lora_hotswap_kwargs", None)
            or next(network.parameters()).is_meta
            or _is_group_offload_enabled(network)
            for network in (getattr(self.pipeline, name) for name in self.target.networks)
        )

    def remove(self, name: str) -> None:
        if name in adapter_names(self.pipeline):
            self.pipeline.delete_adapters(name)

    def _held(self, component: str) -> Mapping[str, Slice | None]:
        """Return the part of each parameter that this rank holds. Those that it lacks are missing."""
        if component not in self.readers:
            return dict.fromkeys(self.target.networks[component].shapes)
        reader = self.readers[component]
        return reader.held if reader else {}

    def _own_parts(self, component: str, updates: Mapping[str, Update]) -> dict[str, dict[str, Update]]:
        """Return this rank's part of each update, by the module's path and then by the parameter's name."""
        held = self._held(component)
        parts: dict[str, dict[str, Update]] = {}
        for key, update in updates.items():
            path, _, leaf = key.rpartition(".")
            of_module = parts.setdefault(path, {})
            if key in held:
                measured = update.measured(self._whole(component, key)) if update.needs_whole_weight else update
                of_module[leaf] = measured.of_part(held[key])
        return parts

    def _whole(self, component: str, key: str) -> torch.Tensor:
        """Return an undivided parameter, without the switchable adapters."""
        path, _, leaf = key.rpartition(".")
        module = base_of(getattr(self.pipeline, component).get_submodule(path))
        present = dict(module.named_parameters(recurse=False))[leaf]
        source = self.readers.get(component) or (None if present.numel() else self.sources[component])
        return source.read(key, torch.float32, whole=True) if source else present.detach()

    def _add_to_network(
        self, component: str, name: str, parts: Mapping[str, Mapping[str, Update]], choices: Choices
    ) -> None:
        network = getattr(self.pipeline, component)
        held = self._held(component)
        shapes = self.target.networks[component].shapes

        def dither_of(path: str, leaf: str) -> Dither:
            key = f"{path}.{leaf}".lstrip(".")
            return Dither.of(key, shapes[key]).of_part(held.get(key))

        for path, updates in parts.items():
            if not is_layer(base_of(network.get_submodule(path))):
                differences = {leaf: (update.delta(), dither_of(path, leaf)) for leaf, update in updates.items()}
                in_denoiser = component in self.target.denoisers
                add_differences(network, path, name, differences, choices, component=component, in_denoiser=in_denoiser)
            elif updates:
                layer = as_switchable(network, path, choices, dither_of(path, "weight"), component=component)
                add_adapter(layer, name, updates.get("weight"), updates.get("bias"))

    def add(self, name: str, adapter: Adapter) -> None:
        # All that can fail comes first, so that a refused file changes nothing.
        require_switchable(adapter, self.pipeline.components)
        layers = (layer for component in adapter for layer in getattr(self.pipeline, component).modules())
        if fused := [layer for layer in layers if isinstance(layer, BaseTunerLayer) and layer.merged]:
            log.warning("unfusing the loaded adapters, as diffusers does; to keep them, call unload_lora_weights first")
            for each in fused:
                each.unmerge()
        own = {component: self._own_parts(component, updates) for component, updates in adapter.items()}
        self.remove(name)
        choices = self._choices()
        for component, parts in own.items():
            self._add_to_network(component, name, parts, choices)
        for component, updates in adapter.items():
            network = getattr(self.pipeline, component)
            ranks = {
                key.rpartition(".")[0]: len(pair.down) if (pair := low_rank_in(each)) else 1
                for key, each in reversed(updates.items())
            }
            usual, is_dora = max(ranks.values()), any(isinstance(update, Dora) for update in updates.values())
            others = {f"^{layer}": rank for layer, rank in ranks.items() if rank != usual}
            config = LoraConfig(
                r=usual,
                lora_alpha=usual,
                target_modules=list(ranks),
                rank_pattern=others,
                alpha_pattern=others,
                use_dora=is_dora,
            )
            network.peft_config, network._hf_peft_config_loaded = (
                getattr(network, "peft_config", {}) | {name: config},
                True,
            )
            for layer in network.modules():  # As in diffusers, the newest adapter is the active one.
                if isinstance(layer, BaseTunerLayer):
                    layer.set_adapter(name)
