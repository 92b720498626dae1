"""The alpha / rank scale that each layer of an adapter was trained with.

Reading an adapter multiplies that scale into its matrices. Training it further, or exporting it, needs the scale apart.
"""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from diffloom.layers.adapters import KEY
from diffloom.layers.adapters.dora import low_rank_in
from diffloom.weights.adapter_parsing import parse_adapter, read_peft_config
from diffloom.weights.adapter_target import AdapterTarget
from diffloom.weights.files import read_header, read_tensors
from diffloom.weights.training_record import read_training_record, refusing_damaged_header

ALPHA_SCALES_KEY = "diffloom_alpha_scales"


@dataclass(frozen=True)
class AlphaScales:
    """The alpha / rank of every layer of an adapter, as the most common value and the exceptions."""

    usual: float = 1.0
    others: Mapping[str, float] = field(default_factory=dict)
    """The scales that differ from the usual one, by weight name. A text encoder's names start with its component."""

    @classmethod
    def of_layers(cls, scales: Mapping[tuple[str, str], float], target: AdapterTarget) -> "AlphaScales":
        """Build the scales from the alpha / rank of each `(component, weight name)`.

        A scale of 0 counts as 1, since exports divide by it.
        """
        named = {_name(component, weight, target): scale or 1.0 for (component, weight), scale in scales.items()}
        usual = Counter(named.values()).most_common(1)[0][0] if named else 1.0
        return cls(usual, {name: scale for name, scale in named.items() if scale != usual})

    def of(self, component: str, weight: str, target: AdapterTarget) -> float:
        """Return one weight's alpha / rank."""
        return self.others.get(_name(component, weight, target), self.usual)

    @property
    def header(self) -> dict[str, str]:
        """The header entry that stores the scales in a file of diffusers' format, which has no alpha tensors."""
        return {ALPHA_SCALES_KEY: json.dumps(asdict(self))}


def _name(component: str, weight: str, target: AdapterTarget) -> str:
    return weight if component in target.denoisers else f"{component}.{weight}"


def read_alpha_scales(path: Path, target: AdapterTarget) -> AlphaScales:
    """Return the alpha / rank scales that an adapter file was trained with."""
    header = read_header(path)
    with refusing_damaged_header(path):
        if text := header.metadata.get(ALPHA_SCALES_KEY):
            recorded = json.loads(text)
            others = {name: float(scale) or 1.0 for name, scale in recorded["others"].items()}
            return AlphaScales(float(recorded["usual"]) or 1.0, others)
        record = read_training_record(header.metadata, path)
        if "alpha_scale" in record and not any(key.endswith(".alpha") for key in header.shapes):
            return AlphaScales(float(record["alpha_scale"]) or 1.0)
    # Parsing multiplies each `up` matrix by its scale, so a matrix of ones comes back holding the scale.
    tensors = read_tensors(path)
    for key, tensor in tensors.items():
        match = KEY.fullmatch(key)
        if match and match.lastgroup == "up":
            tensors[key] = torch.ones_like(tensor)
    adapter = parse_adapter(str(path), tensors, read_peft_config(path, header.metadata), target)
    scales = {
        (component, weight): float(lora.up[0, 0])
        for component, updates in adapter.items()
        for weight, update in updates.items()
        if (lora := low_rank_in(update))
    }
    return AlphaScales.of_layers(scales, target)
