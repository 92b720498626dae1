"""Adding trainable adapters to a run's networks, and exporting what they have learnt."""

import functools
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from diffloom.assembly.model import Model, Updates
from diffloom.errors import InputError
from diffloom.io.storage import key_of
from diffloom.layers.adapters import LEARNED
from diffloom.layers.adapters.base import LearnedAdapter, Switch, Update
from diffloom.layers.adapters.dropout import Dropout
from diffloom.layers.adapters.fused import FusedPart, limit_fused_norm
from diffloom.layers.adapters.lora import LearnedLora, LowRank
from diffloom.layers.layer import Layer, Product, as_layer, is_layer
from diffloom.loras.choice import AdapterChoice
from diffloom.runtime.stock import Network
from diffloom.spec import AdaptedSpec
from diffloom.training.patterns import matches, require_matches, value_for
from diffloom.training.settings import Settings
from diffloom.training.starting_adapter import StartingAdapter
from diffloom.training.video import trained_denoisers
from diffloom.weights.adapter_target import Adapter
from diffloom.weights.adapters import read_adapter
from diffloom.weights.alphas import AlphaScales
from diffloom.weights.files import WeightFiles

RESULT = "result"
"""The name of the learner whose weights are what a run produces."""
HELPER = "helper"


class _Helper(nn.Module):
    """A frozen LoRA that undoes a model's distillation. It is not merged, so that samples can turn it off."""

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
    """The adapters that a run trains, such as LoRAs, attached to the layers of the frozen networks.

    A learner is one set of trained weights, such as the student or the critic in distillation. Each learner has its own
    adapters, in the same layers of the same networks.
    """

    def __init__(self, networks: Mapping[str, Network], model: Model, settings: Settings, learners: list[str]) -> None:
        self._networks = networks
        self._model = model
        self._learners = learners
        self.target = model.adapter_target(None if settings.merged_adapters else networks)
        self.switches = {name: Switch(name in (RESULT, HELPER)) for name in (*learners, HELPER)}
        self._starts: dict[tuple[str, str], Update | None] = {}
        """The update from `lora.init` that each layer starts with, by component and layer."""
        self._fused: dict[tuple[str, str, str], list[LearnedLora]] = {}
        """The parts of each LoRA that several layers share, by the component, layer and learner of the first."""
        self._first_parts: dict[tuple[str, str], str] = {}
        """For each further part of such a LoRA, the layer that has the first."""
        self._learned: dict[tuple[str, str, str], LearnedAdapter] = {}
        """Every trained adapter, by component, layer and learner."""
        lora = settings.lora
        self.dropout = Dropout(lora.dropout, lora.rank_dropout, lora.module_dropout) if lora.has_dropout else None
        layers = {name: _layers_of(name, network) for name, network in networks.items()}
        for name in ("ranks", "alphas", "lrs"):
            patterns = [pattern for pattern, value in getattr(lora, name).items() if _must_match(value, settings)]
            require_matches(f"lora.{name}", patterns, [layer for names in layers.values() for layer in names])
        if not settings.trains_adapter:
            return
        untrained = {*model.denoisers} - {*trained_denoisers(model, settings)}
        start = StartingAdapter(model, settings, networks) if lora.init else None
        for component in networks:
            if component not in untrained:
                self._add_adapters(
                    component, self._ranks(component, layers[component], settings, start), settings, start
                )
        if not self._learned:
            raise InputError("lora.ranks leaves out every layer; give some of them a rank above 0")

    def _add_adapters(
        self, component: str, ranks: Mapping[str, int], settings: Settings, start: StartingAdapter | None
    ) -> None:
        """Create the trainable adapters for one network's layers in `ranks`: one per layer for each set of weights."""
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
        """Map each layer that can share its LoRA's down matrix to the layer that owns that matrix.

        These are layers such as q, k and v, which the original model fuses into one. The first of them is the owner.
        """
        firsts = {}
        for pieces in self.target.networks[component].original_names.values():
            first, *others = [piece.layer for piece in pieces if piece.layer in ranks] or [""]
            for path in others:
                is_alike = ranks[path] == ranks[first] and alphas[path] == alphas[first]
                if is_alike and _start_alike(self._starts[component, path], self._starts[component, first]):
                    firsts[path] = first
        return firsts

    def _ranks(
        self, component: str, layers: list[str], settings: Settings, start: StartingAdapter | None
    ) -> dict[str, int]:
        """Return the rank of each layer of one network that gets an adapter."""
        lora = settings.lora
        if start and start.decides_layers:
            ranks = start.ranks(component)
            return {path: rank for path, rank in ranks.items() if value_for(f"{component}.{path}", lora.ranks, rank)}
        spec = self._model.family.component(component)
        assert isinstance(spec, AdaptedSpec)
        key = "targets" if component in self._model.denoisers else "text_encoder_targets"
        targets = getattr(lora, key) or spec.lora_targets
        require_matches(f"lora.{key}", targets, layers)
        adapted = (name for name in layers if any(matches(name, target) for target in targets))
        ranks = {name.partition(".")[2]: value_for(name, lora.ranks, lora.rank or 0) for name in adapted}
        return {path: rank for path, rank in ranks.items() if rank}

    def limit_norms(self, learner: str, max_norm: float) -> None:
        """Scale down each layer's adapter whose weight update has a norm above `max_norm`, among those of `learner`."""
        for place, adapter in self._learned.items():
            if place[2] != learner or isinstance(adapter, FusedPart):
                continue
            if place in self._fused:
                limit_fused_norm(self._fused[place], max_norm)
            else:
                adapter.limit_norm(max_norm)

    @property
    def alpha_scales(self) -> AlphaScales:
        """The LoRA scale, alpha divided by rank, of each layer that is exported."""
        scales = {
            (component, f"{path}.weight"): adapter.scale
            for (component, path, learner), adapter in self._learned.items()
            if learner == RESULT
        }
        return AlphaScales.of_layers(scales, self.target)

    def learning_rate(self, parameter: str, settings: Settings) -> float:
        """Return a parameter's learning rate, which the schedule then scales."""
        module, _, leaf = parameter.rpartition(".")
        component, _, path = module.partition(".")
        if found := _parse_name(parameter):
            component, path, _, leaf = found
        own = None if component in self._model.denoisers else settings.lora.text_encoder_lr
        rate = value_for(f"{component}.{path}", settings.lora.lrs, settings.lr if own is None else own)
        return rate * settings.lora.up_lr_ratio if leaf == "lora_B" else rate

    def add_helper(self, name: str, dtype: torch.dtype) -> None:
        """Attach the frozen LoRA that `helper_adapter` names."""
        for component, updates in read_adapter(AdapterChoice.parse(name), self._model.adapter_target()).items():
            if component in self._model.denoisers and component not in self._networks:
                continue  # The run does not hold this expert.
            for key, update in updates.items():
                if component not in self._model.denoisers or not isinstance(update, LowRank) or update.down.ndim > 2:
                    raise InputError(
                        f"helper_adapter must be an ordinary LoRA of the denoiser's linear layers, but {name} changes "
                        f"{component}.{key} in another way"
                    )
                helper = _Helper(update, dtype, self.switches[HELPER])
                _attach(self._networks[component], key.removesuffix(".weight"), HELPER, helper)

    def learner_of(self, parameter: str) -> str:
        """Return the name of the set of trained weights that a parameter belongs to, such as `result` or `critic`."""
        found = _parse_name(parameter)
        return found[2] if found else RESULT

    def stored_name(self, parameter: str) -> str:
        """Return a parameter's name in checkpoints, which must not depend on how adapters sit in their layers."""
        found = _parse_name(parameter)
        return self._stored_name(*found) if found else parameter

    def _stored_name(self, component: str, path: str, learner: str, leaf: str) -> str:
        own = self._learned[component, path, learner].stored_names.get(leaf, leaf)
        return f"{component}.{path}.{own}" if learner == RESULT else f"{component}.{path}.{learner}.{own}"

    def first_value(self, parameter: str, generator: torch.Generator, read: Callable[[str], Tensor]) -> Tensor:
        """Return the value with which an adapter's parameter starts. `read` returns a frozen weight by its name."""
        found = _parse_name(parameter)
        assert found
        component, path, learner, leaf = found
        weight = functools.partial(read, f"{component}.{path}.weight")
        adapter = self._learned[component, path, learner]
        return adapter.first_value(leaf, generator, self._starts[component, path], weight)

    def export(self, files: WeightFiles) -> Adapter:
        """Read the adapter that the run exports from a checkpoint's files, leaving out others such as a critic."""
        adapter: Adapter = {}
        for (component, path, learner), learned in self._learned.items():
            if learner != RESULT:
                continue
            leaves = [leaf for leaf, _ in learned.named_parameters()]
            tensors = {leaf: files.read(self._stored_name(component, path, RESULT, leaf)) for leaf in leaves}
            if first := self._first_parts.get((component, path)):
                tensors["lora_A"] = files.read(self._stored_name(component, first, RESULT, "lora_A"))
            adapter.setdefault(component, {})[f"{path}.weight"] = learned.update(tensors.__getitem__, learned.scale)
        return adapter


def read_merged(model: Model, settings: Settings) -> Updates:
    """Read the LoRAs to merge into the frozen weights before training.

    Anything but a plain LoRA is refused, since it could not be exported as part of the trained LoRA.
    """
    merged = model.read_adapters(settings.merged_adapters)
    updates = (update for changes in merged.values() for of_weight in changes.values() for update in of_weight)
    if any(type(update) is not LowRank for update in updates):
        raise InputError(
            f"one of {', '.join(adapter.path for adapter in settings.merged_adapters)} is not a plain LoRA, so the "
            "trained LoRA could not include it; add it to the model with `diffloom merge`, and use that model"
        )
    return merged


def _parse_name(parameter: str) -> tuple[str, str, str, str] | None:
    """Split an adapter parameter's name, `component.layer.adapters.learner.tensor`, into its four names.

    Return None for a parameter that is not an adapter's.
    """
    layer, is_adapter, rest = parameter.rpartition(".adapters.")
    component, _, path = layer.partition(".")
    learner, _, leaf = rest.partition(".")
    return (component, path, learner, leaf) if is_adapter else None


def _must_match(value: float, settings: Settings) -> bool:
    """Return whether it is an error for a layer-name pattern with this value to match no layer.

    Other trainers' configs exclude layers that a model may lack, by giving them a value of 0.
    """
    return settings.conventions == "diffloom" or (bool(value) and not settings.follows.ignores_stray_patterns)


def _layers_of(component: str, network: Network) -> list[str]:
    """Return the full names of a network's layers that can take an adapter."""
    modules = network.named_modules(prefix=component)
    return [name for name, module in modules if is_layer(module) and getattr(module, "groups", 1) == 1]


def _attach(network: Network, path: str, name: str, adapter: nn.Module) -> None:
    layer = as_layer(network.get_submodule(path))
    layer.adapters = layer.adapters or cast(Network, nn.ModuleDict())
    layer.adapters.add_module(name, adapter)


def _start_alike(first: Update | None, second: Update | None) -> bool:
    """Return whether two layers' LoRAs both start untrained, or both start from the same down matrix."""
    if isinstance(first, LowRank) and isinstance(second, LowRank):
        return first.down.equal(second.down)
    return first is second
