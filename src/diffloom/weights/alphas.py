"""Each layer's alpha / rank, which reading an adapter multiplies into its matrices, and which trainers keep apart."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from diffloom.errors import InputError
from diffloom.layers.adapters import KEY
from diffloom.layers.adapters.dora import low_rank_in
from diffloom.weights.adapters import AdapterTarget, _peft_settings, parse_adapter
from diffloom.weights.files import read_header, read_tensors
from diffloom.weights.training_record import read_training_record, refusing_damaged_header

HEADER_KEY = "diffloom_alpha_scales"


@dataclass(frozen=True)
class AlphaScales:
    usual: float = 1.0
    others: Mapping[str, float] = field(default_factory=dict)
    """The scales that differ from the usual one, by the weight's name. A text encoder's start with its component."""

    @classmethod
    def of_layers(cls, scales: Mapping[tuple[str, str], float], target: AdapterTarget) -> "AlphaScales":
        """`scales` has them by component and weight. No matrix can be divided by an alpha of 0, so that counts as 1."""
        named = {_name(*place, target): scale or 1.0 for place, scale in scales.items()}
        usual = next((scale for scale, _ in Counter(named.values()).most_common(1)), 1.0)
        return cls(usual, {name: scale for name, scale in named.items() if scale != usual})

    def of(self, component: str, weight: str, target: AdapterTarget) -> float:
        return self.others.get(_name(component, weight, target), self.usual)

    @property
    def header(self) -> dict[str, str]:
        """Return the entry with which a file in diffusers' format, which has no alphas, remembers them."""
        return {HEADER_KEY: json.dumps({"usual": self.usual, "others": self.others})}


def _name(component: str, weight: str, target: AdapterTarget) -> str:
    return weight if component in target.denoisers else f"{component}.{weight}"


def read_alpha_scales(path: Path, target: AdapterTarget) -> AlphaScales:
    """Return the scales with which an adapter was trained."""
    header = read_header(path)
    if text := header.metadata.get(HEADER_KEY):
        try:
            recorded = json.loads(text)
            others = {name: float(scale) or 1.0 for name, scale in recorded["others"].items()}
            return AlphaScales(float(recorded["usual"]) or 1.0, others)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InputError(f"the header of the adapter {path} is damaged; export it again") from None
    record = read_training_record(header.metadata, path)
    if "alpha_scale" in record and not any(key.endswith(".alpha") for key in header.shapes):
        with refusing_damaged_header(path):
            return AlphaScales(float(record["alpha_scale"]) or 1.0)
    # With ones for the second matrices, what is read back in their place is the scale.
    tensors = {
        key: torch.ones_like(tensor) if (match := KEY.fullmatch(key)) and match.lastgroup == "up" else tensor
        for key, tensor in read_tensors(path).items()
    }
    adapter = parse_adapter(str(path), tensors, _peft_settings(path, header), target)
    scales = {
        (component, weight): float(lora.up[0, 0])
        for component, updates in adapter.items()
        for weight, update in updates.items()
        if (lora := low_rank_in(update))
    }
    return AlphaScales.of_layers(scales, target)
