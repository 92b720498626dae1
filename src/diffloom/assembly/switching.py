"""`load_lora_weights` for a pipeline that diffloom loaded: it reads what `lora=` reads, into switchable layers."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer

from diffloom.errors import DiffloomError, InputError
from diffloom.io.adapter_choice import AdapterChoice, Portion
from diffloom.io.experts import EXPERTS
from diffloom.io.logs import log
from diffloom.io.storage import key_of
from diffloom.layers.adapters.dora import Dora, low_rank_in
from diffloom.layers.adapters.switchable import add_adapter, base_of
from diffloom.layers.layer import is_layer
from diffloom.runtime.stock import Network, Pipeline
from diffloom.runtime.wrapping import wrap
from diffloom.weights.adapters import Adapter, AdapterTarget, adapter_file, parse_adapter, portion_of, read_as_stored
from diffloom.weights.networks import NetworkReader

_WHOLE = Portion()
_HUB_OPTIONS = "local_files_only", "cache_dir", "force_download", "proxies", "token", "revision", "subfolder"


def _loaded(pipeline: Pipeline) -> set[str]:
    return {name for names in pipeline.get_list_adapters().values() for name in names}


def load_by_prompt(pipeline: Pipeline, chosen: Sequence[Sequence[AdapterChoice]]) -> dict[str, list[float]]:
    """Load those of the prompts' adapters that are not there yet, and return each one's scale for each prompt."""
    scales: dict[str, list[float]] = {}
    for row, choices in enumerate(chosen):
        for choice in choices:
            if (name := f"file_{key_of(choice.path, vars(choice.portion))[:12]}") not in _loaded(pipeline):
                pipeline.load_lora_weights(adapter_file(choice.path), adapter_name=name, portion=choice.portion)
            scales.setdefault(name, [0.0] * len(chosen))[row] += choice.scale
    return scales


def require_switchable(adapter: Adapter, networks: Mapping[str, Network]) -> None:
    for component, updates in adapter.items():
        for path in (key.rpartition(".")[0] for key in updates):
            if not is_layer(base_of(networks[component].get_submodule(path))):
                raise InputError(
                    f"the adapter changes {path}, a norm or an embedding table, which cannot be switched; "
                    "load the adapter with the model, as --lora or lora="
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


def _only_on_switchable(
    pipeline: Pipeline, method: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    if not _loaded(pipeline):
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

    def install(self, *, has_folded: bool) -> None:
        pipeline = self.pipeline
        if not hasattr(pipeline, "load_lora_weights"):
            _lend_adapter_methods(pipeline, self.target)
        pipeline._lora_loadable_modules = list(dict.fromkeys([*pipeline._lora_loadable_modules, *self.target.networks]))
        wrap(pipeline, "load_lora_weights", self)
        for method in ("unload_lora_weights", "disable_lora", "unfuse_lora", "set_adapters") if has_folded else ():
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
        source, before = pretrained_model_name_or_path_or_dict, _loaded(self.pipeline)
        by_stock = functools.partial(stock, source, adapter_name=adapter_name, hotswap=hotswap, **options)
        may_use_stock = not self.readers and portion in (None, _WHOLE)
        if may_use_stock and (hotswap or self._is_prepared_for_stock()):
            return by_stock()
        name = adapter_name or next(
            each for each in map("default_{}".format, range(len(before), 2 * len(before) + 1)) if each not in before
        )
        if (name in before) != hotswap:
            raise ValueError(f"the adapter name {name} is {'not ' * hotswap}in use; give another adapter_name")
        try:
            adapter = self._read(source, options)
        except InputError:
            if not may_use_stock:
                raise
            by_stock()  # On plain layers, diffusers reads further kinds of file.
            if _loaded(self.pipeline) == before:
                raise
        else:
            if portion is None and len(experts := self.target.denoisers) > 1 and experts[1] not in adapter:
                portion = Portion(expert=EXPERTS[bool(options.get(f"load_into_{experts[1]}"))])  # As in diffusers.
            file = "the adapter" if isinstance(source, Mapping) else Path(source).name
            self.add(name, portion_of(adapter, portion or _WHOLE, self.target, file))

    def _is_prepared_for_stock(self) -> bool:
        """diffusers' own offloading and its padding for hot swaps each need its loader."""
        from diffusers.hooks.group_offloading import _is_group_offload_enabled

        return any(
            getattr(network, "_prepare_lora_hotswap_kwargs", None)
            or next(network.parameters()).is_meta
            or _is_group_offload_enabled(network)
            for network in (getattr(self.pipeline, name) for name in self.target.networks)
        )

    def _read(self, source: Any, options: dict[str, Any]) -> Adapter:
        from diffusers.loaders.lora_base import _fetch_state_dict

        if isinstance(source, Mapping):
            return parse_adapter("given", source, {}, self.target)
        path = Path(os.path.expanduser(source), options.get("subfolder") or "", options.get("weight_name") or "")  # noqa: PTH111
        if path.is_file() or any(path.glob("adapter_model.safetensors")) or any(path.glob("run.json")):
            return read_as_stored(adapter_file(str(path)), self.target)
        try:
            hub = {key: options.get(key) for key in _HUB_OPTIONS} | {"user_agent": None, "allow_pickle": False}
            if not (options.get("weight_name") or ".safetensors").endswith(".safetensors"):
                raise ValueError("only safetensors files are read")
            tensors, settings = _fetch_state_dict(os.fspath(source), options.get("weight_name"), True, **hub)
        except (OSError, ValueError) as error:
            raise InputError(f"the adapter {source} cannot be read: {error}") from None
        return parse_adapter(str(source), tensors, settings or {}, self.target)

    def remove(self, name: str) -> None:
        if name in _loaded(self.pipeline):
            self.pipeline.delete_adapters(name)

    def add(self, name: str, adapter: Adapter) -> None:
        # All that can fail comes first, so that a refused file changes nothing.
        require_switchable(adapter, self.pipeline.components)
        layers = (layer for component in adapter for layer in getattr(self.pipeline, component).modules())
        if fused := [layer for layer in layers if isinstance(layer, BaseTunerLayer) and layer.merged]:
            log.warning("unfusing the loaded adapters, as diffusers does; to keep them, call unload_lora_weights first")
            for each in fused:
                each.unmerge()
        additions = []
        for component, updates in adapter.items():
            network, reader = getattr(self.pipeline, component), self.readers.get(component)
            held = dict.fromkeys(updates) if component not in self.readers else reader.held if reader else {}
            for path in dict.fromkeys(key.rpartition(".")[0] for key in updates):
                layer, keys = network.get_submodule(path), (f"{path}.weight", f"{path}.bias")
                weight, bias = (updates.get(key) if key in held else None for key in keys)
                if weight and weight.needs_whole_weight:
                    source = reader or (None if layer.weight.numel() else self.sources[component])
                    whole = source.read(keys[0], torch.float32, whole=True) if source else layer.weight
                    weight = weight.measured(whole.detach())
                if weight or bias:
                    own = weight and weight.of_part(held[keys[0]]), bias and bias.of_part(held[keys[1]])
                    additions.append((network, path, name, *own))
        self.remove(name)
        for addition in additions:
            add_adapter(*addition)
        for component, updates in adapter.items():
            network = getattr(self.pipeline, component)
            ranks = {
                key.rpartition(".")[0]: len(lora.down) if (lora := low_rank_in(each)) else 1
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
