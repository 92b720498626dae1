"""Starting from an existing adapter (`lora.init`), which gives the initial weights, and may give layers and ranks."""

from collections.abc import Collection
from dataclasses import replace

import torch.nn.functional as F

from diffloom.assembly.model import Model
from diffloom.errors import InputError
from diffloom.layers.adapters.base import Update
from diffloom.layers.adapters.dora import Dora, low_rank_in, scales_inputs
from diffloom.loras.choice import AdapterChoice
from diffloom.training.settings import Settings
from diffloom.training.video import trained_denoisers
from diffloom.weights.adapters import adapter_file, read_adapter
from diffloom.weights.alphas import read_alpha_scales


class StartingAdapter:
    """The LoRA or DoRA in `lora.init`, checked against the run's settings."""

    def __init__(self, model: Model, settings: Settings, networks: Collection[str]) -> None:
        """`networks` names the networks that the run loads."""
        assert settings.lora.init
        self._settings = settings
        self._target = model.adapter_target()
        choice = AdapterChoice.parse(settings.lora.init)
        trained = trained_denoisers(model, settings)
        left_out = {*model.denoisers} - {*trained}
        if settings.conventions != "diffloom":  # Other trainers ignore the layers that they do not train.
            left_out |= {encoder.name for encoder in model.family.text_encoders} - {*networks}
        adapter = read_adapter(choice, self._target)
        self._updates = {name: updates for name, updates in adapter.items() if name not in left_out}
        self._scales = read_alpha_scales(adapter_file(choice.path), self._target)
        if len(model.denoisers) > 1 and {*trained} - self._updates.keys():
            raise self._refusal(
                "has nothing for an expert that this run trains; set lora.expert to the one that it is for"
            )
        self._check(networks)

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"the LoRA {self._settings.lora.init} in lora.init {reason}")

    @property
    def decides_layers(self) -> bool:
        """Whether the run takes its layers and ranks from this adapter."""
        return self._settings.lora.init_takes != "matrices"

    def ranks(self, component: str) -> dict[str, int]:
        """Return the rank of each of a network's layers that this adapter changes."""
        pairs = ((key, low_rank_in(update)) for key, update in self._updates.get(component, {}).items())
        return {key.removesuffix(".weight"): len(lora.down) for key, lora in pairs if lora}

    def scale(self, component: str, layer: str) -> float:
        """Return the alpha / rank with which a layer was trained."""
        return self._scales.of(component, f"{layer}.weight", self._target)

    def update(self, component: str, layer: str, rank: int, scale: float) -> Update | None:
        """Return the update that a layer starts with, converted to this rank and this alpha / rank."""
        update = self._updates.get(component, {}).get(f"{layer}.weight")
        if update is None or self.decides_layers:
            return update
        lora = low_rank_in(update)
        assert lora
        missing = rank - len(lora.down)
        if missing and not self._settings.follows.resizes_start:
            raise self._refusal(
                f"has rank {len(lora.down)} in {layer}, where the run has {rank}; give the config that rank or "
                "dim_from_weights, or set lora.init_takes=all"
            )
        down = F.pad(lora.down.movedim(0, -1), (0, missing)).movedim(-1, 0).contiguous()
        up = F.pad(lora.up, (0, missing)) * (scale / self.scale(component, layer))
        lora = replace(lora, down=down, up=up)
        return replace(update, direction=lora) if isinstance(update, Dora) else lora

    def _check(self, networks: Collection[str]) -> None:
        lora = self._settings.lora
        updates = [update for changes in self._updates.values() for update in changes.values()]
        ranks = {len(matrices.down) if matrices else None for matrices in map(low_rank_in, updates)}
        is_own = self._settings.conventions == "diffloom"
        rules = (
            (None in ranks, "is not a LoRA or DoRA; `diffloom merge` can add it to the model instead"),
            (self._updates.keys() - {*networks}, "also adapts a text encoder; set lora.text_encoder=true"),
            (
                is_own and self.decides_layers and lora.text_encoder and len(self._updates) < len(networks),
                "lacks a text encoder's layers; set lora.text_encoder=false",
            ),
            (
                any(map(scales_inputs, updates)),
                "has DoRA magnitudes by input, which cannot be trained; leave out lora.init",
            ),
            (self.decides_layers and lora.targets, "already decides which layers are trained; leave out lora.targets"),
            (
                self.decides_layers and any(lora.ranks.values()),
                "already decides each layer's rank; leave out lora.ranks",
            ),
            (
                self.decides_layers and lora.rank and ranks != {lora.rank},
                "has another rank than lora.rank; leave out lora.rank",
            ),
            (
                self._settings.method == "lora" and any(isinstance(update, Dora) for update in updates),
                "is a DoRA; set method=dora",
            ),
        )
        for is_wrong, reason in rules:
            if is_wrong:
                raise self._refusal(reason)
