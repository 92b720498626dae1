"""Random weights that are generated from a seed as they are read, to benchmark a large model without its files."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from diffloom.io.slicing import Slice
from diffloom.io.storage import key_of, read_json, write_json
from diffloom.layers.formats.base import Header
from diffloom.weights.files import WeightFiles

SEEDED_NAME = "seeded_weights.json"
"""The file that lists a network's tensor shapes, in place of its weight files."""
_SPREAD = 0.02


def seeded_tensor(key: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return a random bf16 weight, seeded by its key alone, at a scale that keeps activations finite."""
    is_norm_gain = key.endswith("gamma") or (len(shape) <= 1 and key.endswith(("weight", "running_var")))
    centre = 1 if is_norm_gain else 0
    spread = _SPREAD if is_norm_gain or len(shape) <= 1 else torch.Size(shape[1:]).numel() ** -0.5
    generator = torch.Generator(device).manual_seed(int(key_of(key)[:15], 16))
    values = torch.empty(shape, dtype=torch.bfloat16, device=device)
    return values.uniform_(centre - spread, centre + spread, generator=generator)


def declare_seeded(folder: Path, tensors: Mapping[str, Tensor], device: torch.device) -> None:
    """Write the file that gives a network's folder seeded random weights, shaped like `tensors`."""
    shapes = {key: list(tensor.shape) for key, tensor in tensors.items()}
    types = {key: "BF16" if tensor.is_floating_point() else "I64" for key, tensor in tensors.items()}
    write_json(folder / SEEDED_NAME, {"device": str(device), "shapes": shapes, "types": types})


class SeededWeights(WeightFiles):
    """A component's weights, generated from a seed on the declared device instead of read. Integer tensors are zero."""

    def __init__(self, folder: Path) -> None:
        path = folder / SEEDED_NAME
        declared = read_json(path)
        self.folder = folder
        self.variant = None
        self.paths = [path]
        self.shapes = {key: tuple(shape) for key, shape in declared["shapes"].items()}
        self.headers = {path: Header(self.shapes, {}, declared["types"])}
        self._device = torch.device(declared["device"])

    def read(self, key: str, part: Slice | None = None, dtype: torch.dtype | None = None) -> Tensor:
        if self.headers[self.paths[0]].types[key] == "I64":
            tensor = torch.zeros(self.shapes[key], dtype=torch.int64)
        else:
            tensor = seeded_tensor(key, self.shapes[key], self._device).to(dtype or torch.bfloat16)
        return part.of(tensor) if part else tensor

    def mapped(self, key: str) -> None:
        """Return None, to say that no memory-mapped view of the tensor is available, since there is no file."""
