"""A safetensors or GGUF file in the layout of other tools, read where it lies under diffusers' names."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffloom.errors import InputError, some_of
from diffloom.io.slicing import Slice
from diffloom.weights.files import Header, WeightFiles, open_tensors, read_header, read_tensor
from diffloom.weights.packed import FP8, HALVES, Packed

_PLAIN = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OTHER_QUANTIZERS = (".absmax", ".quant_map", ".qweight", ".weight_scale_2")
_SCALES = "scale_weight", "weight_scale"

Place = tuple[str, Slice | torch.Size | None]
"""A key in the file, and the rows that make up one of diffusers' parameters, or the shape that it has there."""


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    kind: str
    offset: int = 0
    data_shape: tuple[int, int] = (0, 0)
    """Of its bytes in a GGUF file."""

    @property
    def is_packed(self) -> bool:
        return self.kind in FP8 or self.kind.startswith(("Q", "IQ"))


class LooseFile:
    def __init__(self, path: Path) -> None:
        self.path, self.is_gguf = path, path.suffix.lower() == ".gguf"
        self.entries = _gguf_entries(path) if self.is_gguf else _safetensors_entries(path)
        self.shapes = {key: entry.shape for key, entry in self.entries.items()}

    def _stored(self, key: str, rows: Slice | None) -> Tensor:
        """A copy. Mapped pages count as resident memory, so the mapping lasts only until it is made."""
        entry = self.entries[key]
        if self.is_gguf:
            data = torch.from_numpy(np.memmap(self.path, np.uint8, "c", entry.offset, entry.data_shape))
        elif entry.is_packed:
            with open_tensors(self.path) as file:
                data = file.get_tensor(key).view(torch.uint8).reshape(entry.shape[0], -1)
        else:
            return read_tensor(self.path, key, rows)
        return rows.of(data) if rows else data.clone()

    def read_packed(self, key: str, rows: Slice | None) -> Packed:
        names = (key.removesuffix("weight") + name for name in _SCALES)
        scale = next((float(read_tensor(self.path, name).float()) for name in names if name in self.entries), 1.0)
        return Packed(self._stored(key, rows), self.entries[key].kind, scale)

    def has_rows(self, key: str) -> bool:
        """GGUF's converters reshape a tensor whose rows are no whole number of blocks."""
        return not self.is_gguf or self.entries[key].data_shape[0] == self.shapes[key][0]

    def read(self, key: str, rows: Slice | None = None) -> Tensor:
        entry, first = self.entries[key], rows if self.has_rows(key) else None
        if entry.is_packed:
            tensor = self.read_packed(key, first).unpack()
        else:
            tensor = self._stored(key, first)
            tensor = tensor.view(_PLAIN[entry.kind]) if self.is_gguf else tensor
        tensor = tensor.reshape(-1, *entry.shape[1:]) if entry.shape else tensor
        return rows.of(tensor) if rows and not first else tensor


def _safetensors_entries(path: Path) -> dict[str, Entry]:
    shapes = read_header(path).shapes
    with open_tensors(path) as file:
        entries = {key: Entry(shape, file.get_slice(key).get_dtype()) for key, shape in shapes.items()}
    if strange := [
        key
        for key, entry in entries.items()
        if key.endswith(_OTHER_QUANTIZERS)
        or (key.endswith(".weight") and entry.kind in ("I8", "U8"))
        or (key.endswith(_SCALES) and math.prod(entry.shape) != 1)
    ]:
        raise InputError(
            f"{path} is quantized in a form that diffloom cannot read ({some_of(strange, 1)}); "
            "use an fp8, GGUF or unquantized file"
        )
    return entries


def _gguf_entries(path: Path) -> dict[str, Entry]:
    import gguf
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

    try:
        reader, entries = gguf.GGUFReader(path), {}
    except (ValueError, IndexError, KeyError, OverflowError, OSError) as error:
        raise InputError(f"{path} is cut off, damaged or not a GGUF file ({error}); download it again") from None
    for tensor in reader.tensors:
        kind, stored = tensor.tensor_type.name, tuple(map(int, reversed(tensor.shape)))
        if kind not in _PLAIN and tensor.tensor_type not in SUPPORTED_GGUF_QUANT_TYPES:
            raise InputError(
                f"{path} holds {kind} blocks, which diffloom cannot read; use a Q or K file, such as Q4_K_S"
            )
        original = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape, rows = tuple(original.contents()) if original else stored, stored[0] if len(stored) > 1 else 1
        entries[tensor.name] = Entry(shape, kind, int(tensor.data_offset), (rows, int(tensor.n_bytes) // rows))
    return entries


class LooseWeights(WeightFiles):
    """One component's weights in such a file. Messages name the file as their folder."""

    def __init__(self, file: LooseFile, places: Mapping[str, Place]) -> None:
        self._file, self.folder, self.variant, self.paths = file, file.path, None, [file.path]
        self._places = {name: (key, each if isinstance(each, Slice) else None) for name, (key, each) in places.items()}
        self.shapes = {
            name: (rows.length, *file.shapes[key][1:]) if rows else file.shapes[key]
            for name, (key, rows) in self._places.items()
        }
        for name, (key, shape) in places.items():
            if isinstance(shape, torch.Size) and shape.numel() == math.prod(file.shapes[key]):
                self.shapes[name] = tuple(shape)
        self.headers = {file.path: Header(self.shapes, {})}

    @property
    def packed(self) -> Sequence[str]:
        file, places = self._file, self._places.items()
        return [
            name
            for name, (key, _) in places
            if file.entries[key].is_packed and len(self.shapes[name]) == 2 and file.has_rows(key)
        ]

    @property
    def halves(self) -> dict[str, str]:
        kinds = {name: self._file.entries[key].kind for name, (key, _) in self._places.items()}
        return {name: kind for name, kind in kinds.items() if kind in HALVES and len(self.shapes[name]) == 2}

    @property
    def packed_width(self) -> float:
        """The bytes that such a matrix takes for each weight, on average."""
        entries = [self._file.entries[key] for key in {self._places[name][0] for name in self.packed}]
        weights = sum(math.prod(each.shape) for each in entries)
        return sum(math.prod(each.data_shape) for each in entries) / weights if self._file.is_gguf else 1

    def read(self, key: str, part: Slice | None = None, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self._file.read(*self._places[key]).reshape(self.shapes[key])
        if self._file.entries[self._places[key][0]].is_packed:
            dtype = dtype or torch.bfloat16
        tensor = part.of(tensor) if part else tensor
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    def mapped(self, key: str) -> None:
        """Its tensors may need scaling or cutting."""

    def read_packed(self, key: str, part: Slice | None) -> Packed:
        packed = self._file.read_packed(*self._places[key])
        return packed.of_part(part) if part else packed
