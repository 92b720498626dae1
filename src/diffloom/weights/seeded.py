"""Weights that are made from a seed as they are read, so that a large model can be timed without its files."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from diffloom.io.slicing import Slice
from diffloom.io.storage import key_of, read_json, write_json
from diffloom.layers.formats.base import Header
from diffloom.weights.files import WeightFiles

SEEDED_NAME = "seeded_weights.json"
"""The file that a network's folder has in place of its weights."""
_SPREAD = 0.02


def seeded_tensor(key: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Make a weight in bf16, at a scale that keeps activations finite. It depends on no other weight."""
    if key.endswith("gamma") or (len(shape) <= 1 and key.endswith(("weight", "running_var"))):
        centre, spread = 1, _SPREAD  # The gain of a norm.
    elif len(shape) <= 1:
        centre, spread = 0, _SPREAD
    else:
        centre, spread = 0, torch.Size(shape[1:]).numel() ** -0.5
    generator = torch.Generator(device).manual_seed(int(key_of(key)[:15], 16))
    values = torch.empty(shape, dtype=torch.bfloat16, device=device)
    return values.uniform_(centre - spread, centre + spread, generator=generator)


def declare_seeded(folder: Path, tensors: Mapping[str, Tensor], device: torch.device) -> None:
    """Give a network's folder seeded weights, with the shapes of these tensors."""
    shapes = {key: list(each.shape) for key, each in tensors.items()}
    types = {key: "BF16" if each.is_floating_point() else "I64" for key, each in tensors.items()}
    write_json(folder / SEEDED_NAME, {"device": str(device), "shapes": shapes, "types": types})


class SeededWeights(WeightFiles):
    """Weights made from a seed instead of read from a file: in bf16, on the declared device. Integers are zero."""

    def __init__(self, folder: Path) -> None:
        path = folder / SEEDED_NAME
        declared = read_json(path)
        self.folder = folder
        self.variant = None
        self.paths = [path]
        self.shapes = {key: tuple(shape) for key, shape in declared["shapes"].items()}
        self.headers = {path: Header(self.shapes, {}, declared["types"])}
        self._types = declared["types"]
        self._device = torch.device(declared["device"])

    def read(self, key: str, part: Slice | None = None, dtype: torch.dtype | None = None) -> Tensor:
        if self._types[key] == "I64":
            tensor = torch.zeros(self.shapes[key], dtype=torch.int64)
        else:
            tensor = seeded_tensor(key, self.shapes[key], self._device).to(dtype or torch.bfloat16)
        return part.of(tensor) if part else tensor

    def mapped(self, key: str) -> None:
        return None

    def close(self) -> None:
        """Nothing is open."""
