"""Putting the adapters of a run into its networks, and making an adapter's file of what they have learnt."""

import functools
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from diffloom.assembly.model import Model, Updates
from diffloom.errors import InputError
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.storage import key_of
from diffloom.layers.adapters import LEARNED
from diffloom.layers.adapters.base import LearnedAdapter, Switch
from diffloom.layers.adapters.dora import Dora, low_rank_in, scales_inputs
from diffloom.layers.adapters.dropout import Dropout
from diffloom.layers.adapters.lora import LearnedLora, LowRank
from diffloom.layers.layer import Layer, Product, as_layer, is_layer
from diffloom.runtime.stock import Network
from diffloom.spec import AdaptedSpec
from diffloom.training.patterns import matches, require_matches, value_for
from diffloom.training.settings import Settings
from diffloom.training.video import trained_denoisers
from diffloom.weights.adapters import Adapter, read_adapter
from diffloom.weights.files import WeightFiles

RESULT = "result"
"""The name of the learner whose weights are what a run produces."""
HELPER = "helper"


class _Helper(nn.Module):
    """A frozen LoRA that undoes a model's distillation. It is not folded in, so that samples can do without it."""

    down: Tensor
    up: Tensor

    def __init__(self, update: LowRank, dtype: torch.dtype, switch: Switch) -> None:
        super().__init__()
        self.switch = switch
        self.register_buffer("down", update.down.to(dtype), persistent=False)
        self.register_buffer("up", update.up.to(dtype), persistent=False)

    def forward(self, layer: Layer, product: Product, states: Tensor) -> Tensor:
        return LowRank(self.down, self.up).apply(layer, product, states, 1.0)


class RunAdapters:
    """Each learner gets an adapter of its own, in the same layers of the same frozen networks."""

    def __init__(self, networks: Mapping[str, Network], model: Model, settings: Settings, learners: list[str]) -> None:
        self._networks, self._model = networks, model
        self.target = model.adapter_target(None if settings.teacher.adapters else networks)
        self.switches = {name: Switch(name in (RESULT, HELPER)) for name in (*learners, HELPER)}
        self._start: Adapter = {}
        self._learned: dict[tuple[str, str, str], LearnedAdapter] = {}
        """By component, layer and learner."""
        self.dropout: Dropout | None = None
        lora, layers = settings.lora, {name: _layers_of(name, network) for name, network in networks.items()}
        for name in ("ranks", "alphas", "lrs"):
            require_matches(f"lora.{name}", getattr(lora, name), [each for own in layers.values() for each in own])
        if not settings.trains_adapter:
            return
        untrained = {*model.denoisers} - {*trained_denoisers(model, settings)}
        if settings.lora.init:
            start = read_adapter(AdapterChoice.parse(settings.lora.init), model.adapter_target())
            self._start = {name: each for name, each in start.items() if name not in untrained}
            if len(model.denoisers) > 1 and {*model.denoisers} - untrained - start.keys():
                raise InputError(
                    f"the adapter {lora.init} in lora.init has nothing for an expert that this run trains; "
                    "set lora.expert to the one that it is for"
                )
            _check_start(self._start, networks, settings)
        if lora.has_dropout:
            self.dropout = Dropout(lora.dropout, lora.rank_dropout, lora.module_dropout)
        for component, network in (each for each in networks.items() if each[0] not in untrained):
            for path, rank in self._ranks(component, layers[component], settings).items():
                shape, name = as_layer(network.get_submodule(path)).weight_shape, f"{component}.{path}"
                alpha = value_for(name, lora.alphas, lora.alpha or rank)
                for learner in learners:
                    adapter = LEARNED[settings.method](shape, rank, alpha, lora.factor)
                    adapter.switch, self._learned[component, path, learner] = self.switches[learner], adapter
                    if self.dropout and isinstance(adapter, LearnedLora):
                        adapter.add_dropout(self.dropout, int(key_of(name, learner)[:8], 16))
                    _attach(network, path, learner, adapter)
        if not self._learned:
            raise InputError("lora.ranks leaves out every layer; give some of them a size above 0")

    def _ranks(self, component: str, layers: list[str], settings: Settings) -> dict[str, int]:
        if self._start:
            pairs = ((key, low_rank_in(update)) for key, update in self._start.get(component, {}).items())
            return {key.removesuffix(".weight"): len(lora.down) for key, lora in pairs if lora}
        spec, own = self._model.family.component(component), settings.lora
        assert isinstance(spec, AdaptedSpec)
        key = "targets" if component in self._model.denoisers else "text_encoder_targets"
        require_matches(f"lora.{key}", targets := getattr(own, key) or spec.lora_targets, layers)
        adapted = (name for name in layers if any(matches(name, target) for target in targets))
        ranks = {name.partition(".")[2]: value_for(name, own.ranks, own.rank or 0) for name in adapted}
        return {path: rank for path, rank in ranks.items() if rank}

    def limit_norms(self, learner: str, most: float) -> None:
        for place, adapter in self._learned.items():
            if place[2] == learner:
                adapter.limit_norm(most)

    def learning_rate(self, parameter: str, settings: Settings) -> float:
        """Return a parameter's own rate, which the schedule then scales."""
        whole = *parameter.rpartition(".")[0].partition(".")[::2], RESULT, ""
        (component, path, _, leaf), lora = self._find(parameter) or whole, settings.lora
        own = None if component in self._model.denoisers else lora.text_encoder_lr
        rate = value_for(f"{component}.{path}", lora.lrs, settings.lr if own is None else own)
        return rate * lora.up_lr_ratio if leaf == "lora_B" else rate

    def add_helper(self, name: str, dtype: torch.dtype) -> None:
        for component, updates in read_adapter(AdapterChoice.parse(name), self._model.adapter_target()).items():
            is_idle = component in self._model.denoisers and component not in self._networks
            for key, update in () if is_idle else updates.items():
                if component not in self._model.denoisers or not isinstance(update, LowRank) or update.down.ndim > 2:
                    raise InputError(
                        f"helper_adapter must be an ordinary LoRA of the denoiser's linear layers, but {name} changes "
                        f"{component}.{key} in another way"
                    )
                helper = _Helper(update, dtype, self.switches[HELPER])
                _attach(self._networks[component], key.removesuffix(".weight"), HELPER, helper)

    def _find(self, parameter: str) -> tuple[str, str, str, str] | None:
        """Return the component, the layer, the learner and its own name, for a parameter of an adapter."""
        layer, is_ours, rest = parameter.rpartition(".adapters.")
        (component, _, path), (learner, _, leaf) = layer.partition("."), rest.partition(".")
        return (component, path, learner, leaf) if is_ours else None

    def learner_of(self, parameter: str) -> str:
        return found[2] if (found := self._find(parameter)) else RESULT

    def stored_name(self, parameter: str) -> str:
        """Return a parameter's name in checkpoints, which must not depend on how adapters sit in their layers."""
        return self._stored_name(*found) if (found := self._find(parameter)) else parameter

    def _stored_name(self, component: str, path: str, learner: str, leaf: str) -> str:
        own = self._learned[component, path, learner].stored_names.get(leaf, leaf)
        return ".".join([component, path, *[learner] * (learner != RESULT), own])

    def first_value(self, parameter: str, generator: torch.Generator, read: Callable[[str], Tensor]) -> Tensor:
        """`read` returns a frozen weight by its name."""
        found = self._find(parameter)
        assert found
        component, path, learner, leaf = found
        start, weight = self._start.get(component, {}).get(f"{path}.weight"), f"{component}.{path}.weight"
        return self._learned[component, path, learner].first_value(
            leaf, generator, start, functools.partial(read, weight)
        )

    def export(self, files: WeightFiles, folded: Updates) -> Adapter:
        """Return what was learnt, joined with the LoRAs that were folded into the frozen weights."""
        adapter: Adapter = {}
        for place, learned in self._learned.items():
            if place[2] == RESULT:
                tensors = {leaf: files.read(self._stored_name(*place, leaf)) for leaf, _ in learned.named_parameters()}
                adapter.setdefault(place[0], {})[f"{place[1]}.weight"] = learned.update(
                    tensors.__getitem__, learned.scale
                )
        for component, changes in folded.items():
            own = adapter.setdefault(component, {})
            for weight, updates in changes.items():
                loras = [each for each in (*updates, own.get(weight)) if isinstance(each, LowRank)]
                own[weight] = LowRank(
                    torch.cat([each.down for each in loras]), torch.cat([each.up for each in loras], 1)
                )
        return adapter


def read_folded(model: Model, settings: Settings) -> Updates:
    """Read the teacher's adapters. Only plain LoRAs can be joined with the student's into one."""
    folded = model.read_adapters(list(map(AdapterChoice.parse, settings.teacher.adapters)))
    if any(type(each) is not LowRank for changes in folded.values() for own in changes.values() for each in own):
        raise InputError(
            f"one of {', '.join(settings.teacher.adapters)} is no plain LoRA, so the result could not include it; "
            "add it to the model with `diffloom merge`, and distil that"
        )
    return folded


def _layers_of(component: str, network: Network) -> list[str]:
    modules = network.named_modules(prefix=component)
    return [name for name, each in modules if is_layer(each) and getattr(each, "groups", 1) == 1]


def _attach(network: Network, path: str, name: str, adapter: nn.Module) -> None:
    layer = as_layer(network.get_submodule(path))
    layer.adapters = layer.adapters or cast(Network, nn.ModuleDict())
    layer.adapters.add_module(name, adapter)


def _check_start(start: Adapter, networks: Mapping[str, Network], settings: Settings) -> None:
    lora, updates = settings.lora, [update for changes in start.values() for update in changes.values()]
    ranks = {len(each.down) if each else None for each in map(low_rank_in, updates)}
    for is_wrong, message in (
        (None in ranks, "is not a LoRA or DoRA; `diffloom merge` can add it to the model instead"),
        (start.keys() - networks.keys(), "also adapts a text encoder; set lora.text_encoder=true"),
        (
            lora.text_encoder and len(start) < len(networks),
            "lacks a text encoder's layers; set lora.text_encoder=false",
        ),
        (any(map(scales_inputs, updates)), "has DoRA magnitudes by input, which cannot be trained"),
        (lora.targets, "already decides which layers are trained; leave out lora.targets"),
        (lora.ranks, "already decides each layer's size; leave out lora.ranks"),
        (lora.rank and ranks != {lora.rank}, "has another rank than lora.rank; leave out lora.rank"),
        (settings.method == "lora" and any(isinstance(each, Dora) for each in updates), "is a DoRA; set method=dora"),
    ):
        if is_wrong:
            raise InputError(f"the adapter {lora.init} in lora.init {message}")
