"""Putting the adapters of a run into its networks, and making an adapter's file of what they have learnt."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from diffloom.assembly.model import Model, Updates
from diffloom.errors import InputError
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.storage import key_of
from diffloom.layers.adapters import LEARNED
from diffloom.layers.adapters.base import LearnedAdapter, Switch, Update
from diffloom.layers.adapters.dropout import Dropout
from diffloom.layers.adapters.fused import FusedPart, limit_fused_norm
from diffloom.layers.adapters.lora import LearnedLora, LowRank
from diffloom.layers.layer import Layer, Product, as_layer, is_layer
from diffloom.runtime.stock import Network
from diffloom.spec import AdaptedSpec
from diffloom.training.patterns import matches, require_matches, value_for
from diffloom.training.settings import Settings
from diffloom.training.starting_adapter import StartingAdapter
from diffloom.training.video import trained_denoisers
from diffloom.weights.adapters import Adapter, read_adapter
from diffloom.weights.alphas import AlphaScales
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
        self._networks = networks
        self._model = model
        self._learners = learners
        self.target = model.adapter_target(None if settings.teacher.adapters else networks)
        self.switches = {name: Switch(name in (RESULT, HELPER)) for name in (*learners, HELPER)}
        self._starts: dict[tuple[str, str], Update | None] = {}
        """The change with which each layer starts."""
        self._fused: dict[tuple[str, str, str], list[LearnedLora]] = {}
        """The parts of each LoRA that several layers share, under the place of the first."""
        self._first_parts: dict[tuple[str, str], str] = {}
        """For each further part of such a LoRA, the layer that has the first."""
        self._learned: dict[tuple[str, str, str], LearnedAdapter] = {}
        """By component, layer and learner."""
        self.dropout: Dropout | None = None
        lora, layers = settings.lora, {name: _layers_of(name, network) for name, network in networks.items()}
        for name in ("ranks", "alphas", "lrs"):
            patterns = [each for each, value in getattr(lora, name).items() if _must_match(value, settings)]
            require_matches(f"lora.{name}", patterns, [each for own in layers.values() for each in own])
        if not settings.trains_adapter:
            return
        untrained = {*model.denoisers} - {*trained_denoisers(model, settings)}
        start = StartingAdapter(model, settings, networks) if lora.init else None
        if lora.has_dropout:
            self.dropout = Dropout(lora.dropout, lora.rank_dropout, lora.module_dropout)
        for component in (name for name in networks if name not in untrained):
            self._add_adapters(component, self._ranks(component, layers[component], settings, start), settings, start)
        if not self._learned:
            raise InputError("lora.ranks leaves out every layer; give some of them a size above 0")

    def _add_adapters(
        self, component: str, ranks: Mapping[str, int], settings: Settings, start: StartingAdapter | None
    ) -> None:
        lora = settings.lora
        network = self._networks[component]
        alphas = {}
        for path, rank in ranks.items():
            usual = rank * start.scale(component, path) if start and lora.init_takes == "all" else rank
            alphas[path] = value_for(f"{component}.{path}", lora.alphas, lora.alpha or usual)
            self._starts[component, path] = start.update(component, path, rank, alphas[path] / rank) if start else None
        firsts = self._find_first_parts(component, ranks, alphas) if lora.fused else {}
        self._first_parts |= {(component, path): first for path, first in firsts.items()}
        for path in sorted(ranks, key=firsts.__contains__):
            shape = as_layer(network.get_submodule(path)).weight_shape
            for learner in self._learners:
                adapter: LearnedAdapter
                if path in firsts:
                    place = component, firsts[path], learner
                    parts = self._fused.setdefault(place, [cast(LearnedLora, self._learned[place])])
                    adapter = FusedPart(shape, parts[0])
                    parts.append(adapter)
                else:
                    adapter = LEARNED[settings.method](shape, ranks[path], alphas[path], lora.factor)
                adapter.switch = self.switches[learner]
                self._learned[component, path, learner] = adapter
                if self.dropout and isinstance(adapter, LearnedLora):
                    salt = key_of(f"{component}.{firsts.get(path, path)}", learner)
                    adapter.add_dropout(self.dropout, int(salt[:8], 16))
                _attach(network, path, learner, adapter)

    def _find_first_parts(
        self, component: str, ranks: Mapping[str, int], alphas: Mapping[str, float]
    ) -> dict[str, str]:
        """Map each layer that can share its first matrix to the first layer of the original's fused one."""
        firsts = {}
        for pieces in self.target.networks[component].original_names.values():
            first, *others = [each.layer for each in pieces if each.layer in ranks] or [""]
            for path in others:
                is_alike = ranks[path] == ranks[first] and alphas[path] == alphas[first]
                if is_alike and _start_alike(self._starts[component, path], self._starts[component, first]):
                    firsts[path] = first
        return firsts

    def _ranks(
        self, component: str, layers: list[str], settings: Settings, start: StartingAdapter | None
    ) -> dict[str, int]:
        own = settings.lora
        if start and start.decides_layers:
            ranks = start.ranks(component)
            return {path: rank for path, rank in ranks.items() if value_for(f"{component}.{path}", own.ranks, rank)}
        spec = self._model.family.component(component)
        assert isinstance(spec, AdaptedSpec)
        key = "targets" if component in self._model.denoisers else "text_encoder_targets"
        require_matches(f"lora.{key}", targets := getattr(own, key) or spec.lora_targets, layers)
        adapted = (name for name in layers if any(matches(name, target) for target in targets))
        ranks = {name.partition(".")[2]: value_for(name, own.ranks, own.rank or 0) for name in adapted}
        return {path: rank for path, rank in ranks.items() if rank}

    def limit_norms(self, learner: str, most: float) -> None:
        for place, adapter in self._learned.items():
            if place[2] != learner or isinstance(adapter, FusedPart):
                continue
            if place in self._fused:
                limit_fused_norm(self._fused[place], most)
            else:
                adapter.limit_norm(most)

    @property
    def alpha_scales(self) -> AlphaScales:
        scales = {
            (component, f"{path}.weight"): adapter.scale
            for (component, path, learner), adapter in self._learned.items()
            if learner == RESULT
        }
        return AlphaScales.of_layers(scales, self.target)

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
        weight = functools.partial(read, f"{component}.{path}.weight")
        adapter = self._learned[component, path, learner]
        return adapter.first_value(leaf, generator, self._starts[component, path], weight)

    def export(self, files: WeightFiles, folded: Updates) -> Adapter:
        """Return what was learnt, joined with the LoRAs that were folded into the frozen weights."""
        adapter: Adapter = {}
        for place, learned in self._learned.items():
            if place[2] == RESULT:
                tensors = {leaf: files.read(self._stored_name(*place, leaf)) for leaf, _ in learned.named_parameters()}
                if first := self._first_parts.get(place[:2]):
                    tensors["lora_A"] = files.read(self._stored_name(place[0], first, RESULT, "lora_A"))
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


def teacher_adapters(settings: Settings) -> list[AdapterChoice]:
    choices = list(map(AdapterChoice.parse, settings.teacher.adapters))
    return choices if settings.teacher.unbiased_merge else [replace(each, version=1) for each in choices]


def read_merged(model: Model, settings: Settings) -> Updates:
    """Read the teacher's adapters. Only plain LoRAs can be joined with the student's into one."""
    folded = model.read_adapters(teacher_adapters(settings))
    if any(type(each) is not LowRank for changes in folded.values() for own in changes.values() for each in own):
        raise InputError(
            f"one of {', '.join(settings.teacher.adapters)} is no plain LoRA, so the result could not include it; "
            "add it to the model with `diffloom merge`, and distil that"
        )
    return folded


def _must_match(value: float, settings: Settings) -> bool:
    """Return whether a pattern must fit some layer. Other trainers leave out layers that a model may well lack."""
    return settings.conventions == "diffloom" or (bool(value) and not settings.follows.ignores_stray_patterns)


def _layers_of(component: str, network: Network) -> list[str]:
    modules = network.named_modules(prefix=component)
    return [name for name, each in modules if is_layer(each) and getattr(each, "groups", 1) == 1]


def _attach(network: Network, path: str, name: str, adapter: nn.Module) -> None:
    layer = as_layer(network.get_submodule(path))
    layer.adapters = layer.adapters or cast(Network, nn.ModuleDict())
    layer.adapters.add_module(name, adapter)


def _start_alike(first: Update | None, second: Update | None) -> bool:
    """Return whether two layers start afresh, or from the same first matrix."""
    if isinstance(first, LowRank) and isinstance(second, LowRank):
        return first.down.equal(second.down)
    return first is second
