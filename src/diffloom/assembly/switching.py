"""A replacement for `load_lora_weights` that accepts the same files as `lora=`, but leaves the LoRAs unmerged."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer

from diffloom.errors import DiffloomError, InputError
from diffloom.io import hub
from diffloom.io.logs import log
from diffloom.io.slicing import Slice
from diffloom.io.storage import key_of
from diffloom.layers.adapters.base import Update
from diffloom.layers.adapters.choice import Choices, ChosenByThread
from diffloom.layers.adapters.dora import Dora, low_rank_in
from diffloom.layers.adapters.parameters import add_differences
from diffloom.layers.adapters.rounding import Dither
from diffloom.layers.adapters.switchable import add_adapter, as_switchable, base_of
from diffloom.layers.layer import is_layer
from diffloom.loras.choice import AdapterChoice, Portion
from diffloom.loras.experts import EXPERTS
from diffloom.loras.saved import ADAPTER_NAME, is_run
from diffloom.runtime.stock import Network, Pipeline
from diffloom.runtime.wrapping import wrap
from diffloom.weights.adapter_parsing import parse_adapter
from diffloom.weights.adapter_target import Adapter, AdapterTarget
from diffloom.weights.adapters import adapter_file, expert_of_file, names_no_expert, portion_of, read_as_stored
from diffloom.weights.networks import LOADING, NetworkReader

_HUB_OPTIONS = "local_files_only", "cache_dir", "force_download", "token", "revision"


def _find_file(source: Any, options: Mapping[str, Any]) -> Path:
    """Find or download the file that the arguments of `load_lora_weights` name."""
    subfolder = options.get("subfolder") or ""
    name = options.get("weight_name") or ""
    local = hub.local_path(os.fspath(source))
    if local is None:
        given = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
        file = Path(subfolder, name or ADAPTER_NAME).as_posix() if subfolder or name else None
        return hub.fetch_adapter(f"{source}/{file}" if file else source, ADAPTER_NAME, **given)
    path = local if local.is_file() else local / subfolder / name
    if not path.exists():
        raise InputError(f"the LoRA {path} does not exist; check weight_name")
    files = list(path.glob("*.safetensors"))
    return files[0] if len(files) == 1 and not is_run(path) else adapter_file(str(path))


def adapter_names(pipeline: Pipeline) -> set[str]:
    """Return the adapter names of the switchable LoRAs that a pipeline has loaded."""
    return {name for names in pipeline.get_list_adapters().values() for name in names}


def lora_layers(pipeline: Pipeline, components: Iterable[str]) -> list[Any]:
    """List the layers that hold switchable LoRAs, in the named components of a pipeline."""
    networks = [network for name in components if isinstance(network := getattr(pipeline, name), torch.nn.Module)]
    return [layer for network in networks for layer in network.modules() if isinstance(layer, BaseTunerLayer)]


def load_by_prompt(pipeline: Pipeline, chosen: Sequence[Sequence[AdapterChoice]]) -> dict[str, list[float]]:
    """Load each prompt's LoRAs unless they are loaded already. Return their scales for each prompt, by adapter name."""
    scales: dict[str, list[float]] = {}
    for index, choices in enumerate(chosen):
        for choice in choices:
            name = f"file_{key_of(choice.path, vars(choice.portion))[:12]}"
            with LOADING:  # Another thread's prompt may name the same LoRA.
                if name not in adapter_names(pipeline):
                    pipeline.load_lora_weights(adapter_file(choice.path), adapter_name=name, portion=choice.portion)
            scales.setdefault(name, [0.0] * len(chosen))[index] += choice.scale
    return scales


def require_switchable(adapter: Adapter, networks: Mapping[str, Network]) -> None:
    """Raise if a LoRA changes a weight in a way that works only when the LoRA is merged."""
    for component, updates in adapter.items():
        for key, update in updates.items():
            path = key.rpartition(".")[0]
            module = base_of(networks[component].get_submodule(path))
            if isinstance(module, torch.nn.Embedding):
                change = f"changes the embedding table {path}"
            elif isinstance(update, Dora) and not is_layer(module):
                change = f"has a DoRA for {path}, which is not a linear layer or a 2-D convolution"
            else:
                continue
            raise InputError.about(
                "the LoRA {change}, and so cannot be switched; load it with the model instead, as $lora", change=change
            )


def _add_lora_methods(pipeline: Pipeline, target: AdapterTarget) -> None:
    """Give diffusers' usual LoRA methods to a pipeline that lacks them, such as PixArt's."""
    from diffusers.loaders import PeftAdapterMixin
    from diffusers.loaders.lora_base import LoraBaseMixin

    pipeline._lora_loadable_modules = []
    pipeline.load_lora_weights = _load_nothing
    for name in ("get_list_adapters", "get_active_adapters", "set_adapters", "delete_adapters"):
        setattr(pipeline, name, functools.partial(getattr(LoraBaseMixin, name), pipeline))
    for denoiser in (getattr(pipeline, name) for name in target.denoisers):
        for name in ("set_adapters", "delete_adapters"):
            if not hasattr(denoiser, name):
                setattr(denoiser, name, functools.partial(getattr(PeftAdapterMixin, name), denoiser))


def _load_nothing(*args: object, **kwargs: object) -> None:
    """Stand in for a missing stock loader, so that a file that diffloom cannot read raises diffloom's error."""


def _require_loaded_lora(
    pipeline: Pipeline, method: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """Wrap a method that switches LoRAs, so that it raises if the only LoRAs are merged ones."""
    if not adapter_names(pipeline):
        raise DiffloomError(
            "the LoRAs given to diffloom.load are part of the weights; to switch one, use load_lora_weights instead"
        )
    return method(*args, **kwargs)


@dataclass(repr=False, eq=False)
class AdapterLoader:
    """Load LoRAs beside a pipeline's weights, so that they can be switched. This wraps `load_lora_weights`."""

    pipeline: Pipeline
    target: AdapterTarget
    readers: Mapping[str, NetworkReader | None]
    """The reader of each network that is sharded, quantized or offloaded. None if this rank holds nothing of it."""
    sources: Mapping[str, Any]
    """The reader of every network, for the layers that no pipeline runs and that therefore stay on disk."""

    def install(self, *, has_merged: bool) -> None:
        """Wrap the pipeline's LoRA methods. `has_merged` says whether any LoRA was merged into the weights."""
        pipeline = self.pipeline
        if not hasattr(pipeline, "load_lora_weights"):
            _add_lora_methods(pipeline, self.target)
        pipeline._lora_loadable_modules = list(dict.fromkeys([*pipeline._lora_loadable_modules, *self.target.networks]))
        wrap(pipeline, "load_lora_weights", self)
        for method in ("unload_lora_weights", "disable_lora", "unfuse_lora", "set_adapters") if has_merged else ():
            wrap(pipeline, method, functools.partial(_require_loaded_lora, pipeline))

    def __call__(
        self,
        stock: Callable[..., Any],
        pretrained_model_name_or_path_or_dict: Any,
        adapter_name: str | None = None,
        hotswap: bool = False,
        portion: Portion | None = None,
        **options: object,
    ) -> Path | None:
        """Load a LoRA, one thread at a time. Return the file that was read, or None for a state dict."""
        source = pretrained_model_name_or_path_or_dict
        with LOADING:
            file = None if isinstance(source, Mapping) else _find_file(source, options)
            if file:  # Offline, diffusers wants a folder and a name.
                source = file.parent
                options["weight_name"] = file.name
                options.pop("subfolder", None)
            load_by_stock = functools.partial(stock, source, adapter_name=adapter_name, hotswap=hotswap, **options)
            may_use_stock = not self.readers and portion in (None, Portion())
            if may_use_stock and (hotswap or self._needs_stock_loader()):
                load_by_stock()
                return file
            before = adapter_names(self.pipeline)
            name = _choose_name(adapter_name, before, hotswap=hotswap)
            try:
                adapter = read_as_stored(file, self.target) if file else parse_adapter("given", source, {}, self.target)
            except InputError:
                if may_use_stock:
                    load_by_stock()  # On plain layers, diffusers can read further kinds of file.
                if adapter_names(self.pipeline) == before:
                    raise
                self._take_over_stock_layers()
                return file
            if names_no_expert(adapter, self.target) and not (portion and portion.expert):
                portion = self._with_expert(portion, file, options)
            self.add(name, portion_of(adapter, portion or Portion(), self.target, file.name if file else "the LoRA"))
            return file

    def _with_expert(self, portion: Portion | None, file: Path | None, options: Mapping[str, Any]) -> Portion:
        """Choose which denoiser (expert) of a two-denoiser model gets a LoRA, from diffusers' keyword or from the file.

        If neither tells, a program's file goes to the first expert, as in diffusers, and a tag's goes to both.
        """
        into_second = options.get(f"load_into_{self.target.denoisers[1]}")
        if into_second is not None:
            return Portion(expert=EXPERTS[bool(into_second)])
        expert = expert_of_file(file) if file else None
        return replace(portion, expert=expert) if portion else Portion(expert=expert or EXPERTS[0])

    def _take_over_stock_layers(self) -> None:
        """Make the LoRA layers that diffusers' loader has added follow each thread's own choice of LoRAs too."""
        choices = self._choices()
        for component in self.target.networks:
            network = getattr(self.pipeline, component)
            for path, layer in list(network.named_modules()):
                if type(layer) in (lora.Linear, lora.Conv2d) and is_layer(layer.base_layer):
                    dither = Dither.of(f"{path}.weight", layer.base_layer.weight.shape)
                    as_switchable(network, path, choices, dither, component=component)

    def _choices(self) -> Choices:
        """Return the model's record of which LoRAs each thread has switched on, or a new one if it has none."""
        layers = lora_layers(self.pipeline, self.target.networks)
        return next((layer.choices for layer in layers if isinstance(layer, ChosenByThread)), None) or Choices()

    def _needs_stock_loader(self) -> bool:
        """Return whether diffusers' own offloading or hot-swap padding is on, which only its own loader respects."""
        from diffusers.hooks.group_offloading import _is_group_offload_enabled

        return any(
            getattr(network, "_prepare_lora_hotswap_kwargs", None)
            or next(network.parameters()).is_meta
            or _is_group_offload_enabled(network)
            for network in (getattr(self.pipeline, name) for name in self.target.networks)
        )

    def remove(self, name: str) -> None:
        """Delete the LoRA with this adapter name, if it is loaded."""
        if name in adapter_names(self.pipeline):
            self.pipeline.delete_adapters(name)

    def add(self, name: str, adapter: Adapter) -> None:
        """Add a LoRA that has been read, in place of any with that adapter name, and make it the active one."""
        # Everything that can fail comes first, so that a refused file changes nothing.
        require_switchable(adapter, self.pipeline.components)
        if fused := [layer for layer in lora_layers(self.pipeline, adapter) if layer.merged]:
            log.warning(
                "loading a LoRA unfuses the fused ones, as in diffusers; "
                "to keep them in the weights, call unload_lora_weights before loading another"
            )
            for layer in fused:
                layer.unmerge()
        shares = {component: self._share_of(component, updates) for component, updates in adapter.items()}
        self.remove(name)
        choices = self._choices()
        for component, share in shares.items():
            self._add_to_network(component, name, share, choices)
            network = getattr(self.pipeline, component)
            network.peft_config = getattr(network, "peft_config", {}) | {name: _peft_config(adapter[component])}
            network._hf_peft_config_loaded = True
        for layer in lora_layers(self.pipeline, adapter):
            layer.set_adapter(name)

    def _held(self, component: str) -> Mapping[str, Slice | None]:
        """Return the slice of each parameter that this rank holds. Parameters that it lacks are left out."""
        if component not in self.readers:
            return dict.fromkeys(self.target.networks[component].shapes)
        reader = self.readers[component]
        return reader.held if reader else {}

    def _share_of(self, component: str, updates: Mapping[str, Update]) -> dict[str, dict[str, Update]]:
        """Slice a LoRA's weight updates to match this rank's shard. Key them by module path, then by parameter name."""
        held = self._held(component)
        share: dict[str, dict[str, Update]] = {}
        for key, update in updates.items():
            path, _, leaf = key.rpartition(".")
            of_module = share.setdefault(path, {})
            if key in held:
                measured = update.measured(self._whole_weight(component, key)) if update.needs_whole_weight else update
                of_module[leaf] = measured.of_part(held[key])
        return share

    def _whole_weight(self, component: str, key: str) -> torch.Tensor:
        """Return a parameter unsharded, and without the switchable LoRAs."""
        path, _, leaf = key.rpartition(".")
        module = base_of(getattr(self.pipeline, component).get_submodule(path))
        present = dict(module.named_parameters(recurse=False))[leaf]
        source = self.readers.get(component) or (None if present.numel() else self.sources[component])
        return source.read(key, torch.float32, whole=True) if source else present.detach()

    def _add_to_network(
        self, component: str, name: str, share: Mapping[str, Mapping[str, Update]], choices: Choices
    ) -> None:
        network = getattr(self.pipeline, component)
        held = self._held(component)

        def dither_of(path: str, leaf: str) -> Dither:
            key = f"{path}.{leaf}".lstrip(".")
            return Dither.of(key, self.target.networks[component].shapes[key]).of_part(held.get(key))

        for path, updates in share.items():
            if not is_layer(base_of(network.get_submodule(path))):
                differences = {leaf: (update.delta(), dither_of(path, leaf)) for leaf, update in updates.items()}
                in_denoiser = component in self.target.denoisers
                add_differences(network, path, name, differences, choices, component=component, in_denoiser=in_denoiser)
            elif updates:
                layer = as_switchable(network, path, choices, dither_of(path, "weight"), component=component)
                add_adapter(layer, name, updates.get("weight"), updates.get("bias"))


def _choose_name(asked: str | None, taken: set[str], *, hotswap: bool) -> str:
    """Return the adapter name for a LoRA, by default `default_N` as in diffusers. Only a hot swap may reuse one."""
    defaults = (f"default_{number}" for number in itertools.count(len(taken)))
    name = asked or next(default for default in defaults if default not in taken)
    if (name in taken) != hotswap:
        raise ValueError(
            f"the adapter name {name} is {'not in use' if hotswap else 'in use'}; give another adapter_name"
        )
    return name


def _peft_config(updates: Mapping[str, Update]) -> LoraConfig:
    """Return the config by which peft and diffusers know one network's part of a LoRA."""
    ranks = {
        key.rpartition(".")[0]: len(pair.down) if (pair := low_rank_in(update)) else 1
        for key, update in reversed(list(updates.items()))
    }
    largest = max(ranks.values())
    others = {f"^{layer}": rank for layer, rank in ranks.items() if rank != largest}
    return LoraConfig(
        r=largest,
        lora_alpha=largest,
        target_modules=list(ranks),
        rank_pattern=others,
        alpha_pattern=others,
        use_dora=any(isinstance(update, Dora) for update in updates.values()),
    )
