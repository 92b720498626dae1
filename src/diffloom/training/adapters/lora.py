"""peft's adapter layers on networks without weights, their first values, and their export."""

import re
from collections.abc import Callable, Mapping

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from diffloom.assembly.model import Model
from diffloom.errors import InputError, nearest
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.training.settings import Settings
from diffloom.weights.adapter_export import low_rank
from diffloom.weights.adapters import Adapter, read_adapter
from diffloom.weights.files import WeightFiles
from diffloom.weights.folding import LowRank

_NAME = "default"
_PARAMETERS = {
    f".lora_A.{_NAME}.weight": ".lora_A.weight",
    f".lora_B.{_NAME}.weight": ".lora_B.weight",
    f".lora_magnitude_vector.{_NAME}.weight": ".lora_magnitude_vector",
    ".base_layer.": ".",
}


def stored_name(name: str) -> str:
    """A parameter's name without peft's wrapping, which checkpoints must not depend on."""
    for wrapped, plain in _PARAMETERS.items():
        name = name.replace(wrapped, plain)
    return name


class LowRankAdapters:
    def __init__(self, networks: Mapping[str, nn.Module], model: Model, settings: Settings) -> None:
        init = settings.lora.init
        start = low_rank(read_adapter(AdapterChoice.parse(init), model.adapter_target())) if init else None
        self._start, self.target = start, model.adapter_target(dict(networks))
        self._scales: dict[str, float] = {}
        if start is not None:
            _check_start(start, networks, settings)
        lora = settings.lora
        for component, network in networks.items():
            if start is None:
                ranks = dict.fromkeys(adapted_layers(model, component, network, settings), lora.rank or 0)
            else:
                ranks = {
                    name.removesuffix(".weight"): len(each.down) for name, each in start.get(component, {}).items()
                }
            if not ranks:
                continue
            config = LoraConfig(target_modules="|".join(map(re.escape, ranks)), use_dora=settings.method == "dora")
            config.r = usual = max(ranks.values())
            config.lora_alpha = lora.alpha or usual
            config.rank_pattern = {f"^{name}": rank for name, rank in ranks.items() if rank != usual}
            config.alpha_pattern = {} if lora.alpha else config.rank_pattern
            inject_adapter_in_model(config, network, _NAME, low_cpu_mem_usage=True)
            for name, module in network.named_modules():
                if isinstance(module, LoraLayer):
                    self._scales[f"{component}.{name}"] = module.scaling[_NAME]
                    module.cast_input_dtype_enabled = False  # Autocast does it, without a detour through fp32.

    def first_value(
        self, name: str, shape: torch.Size, base: Callable[[str], Tensor], generator: torch.Generator
    ) -> Tensor:
        """The value that leaves the model as it is, or as the starting adapter makes it."""
        layer, _, role = name.partition(".lora_")
        component, _, path = layer.partition(".")
        start = self._start[component][f"{path}.weight"] if self._start else None
        if role.startswith("A"):
            bound = shape[1:].numel() ** -0.5
            return start.down.clone() if start else torch.empty(shape).uniform_(-bound, bound, generator=generator)
        if role.startswith("B"):
            return (start.up / self._scales[layer]).reshape(shape) if start else torch.zeros(shape)
        if start and start.magnitude is not None:
            return start.magnitude.reshape(shape).clone()
        weight = base(f"{layer}.weight").float().flatten(1) + (start.delta() if start else 0)
        return torch.linalg.vector_norm(weight, dim=1).reshape(shape)

    def export(self, files: WeightFiles) -> Adapter:
        adapter: Adapter = {}
        read = files.read
        for layer, scale in self._scales.items():
            component, _, path = layer.partition(".")
            down, up = read(f"{layer}.lora_A.weight"), read(f"{layer}.lora_B.weight").flatten(1) * scale
            magnitude = f"{layer}.lora_magnitude_vector"
            update = LowRank(down, up, magnitude=read(magnitude).flatten() if magnitude in files.shapes else None)
            adapter.setdefault(component, {})[f"{path}.weight"] = update
        return adapter


def adapted_layers(model: Model, component: str, network: nn.Module, settings: Settings) -> list[str]:
    encoder = model.family.text_encoder(component)
    targets = encoder.lora_targets if encoder else settings.lora.targets or ()
    layers = [
        name
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d) and getattr(module, "groups", 1) == 1
    ]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            endings = {".".join(name.split(".")[-depth:]) for name in layers for depth in (1, 2, 3)}
            raise InputError(f"lora.targets has {target!r}, which ends no layer's name; try {nearest(target, endings)}")
    return [name for name in layers if f".{name}".endswith(tuple(f".{target}" for target in targets))]


def _check_start(start: dict[str, dict[str, LowRank]], networks: Mapping[str, nn.Module], settings: Settings) -> None:
    lora, updates = settings.lora, [update for changes in start.values() for update in changes.values()]
    for is_wrong, message in (
        (start.keys() - networks.keys(), "also adapts a text encoder; set lora.text_encoder=true"),
        (
            lora.text_encoder and len(start) < len(networks),
            "lacks a text encoder's layers; set lora.text_encoder=false",
        ),
        (any(each.magnitude_dim for each in updates), "has DoRA magnitudes by input, which peft cannot train"),
        (lora.targets, "decides the layers; leave out lora.targets"),
        (lora.rank and {len(each.down) for each in updates} != {lora.rank}, "has another rank; leave out lora.rank"),
        (
            settings.method == "lora" and any(each.magnitude is not None for each in updates),
            "is a DoRA; set method=dora",
        ),
    ):
        if is_wrong:
            raise InputError(f"the adapter {lora.init} in lora.init {message}")
