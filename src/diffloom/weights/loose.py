"""A safetensors or GGUF file in the layout of other tools, read where it lies under diffusers' names."""

import functools
import math
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffloom.errors import InputError, some_of
from diffloom.io.slicing import Slice
from diffloom.layers.formats import IN_FILES
from diffloom.layers.formats.base import Header, WeightFormat
from diffloom.layers.formats.fp8 import SCALE_NAMES, Fp8
from diffloom.layers.formats.gguf import Gguf
from diffloom.layers.formats.half import HALVES
from diffloom.weights.files import WeightFiles, indexed_files, open_tensors, read_header, read_tensor

_PLAIN = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# These belong to a weight, whose format reads them.
_BESIDE_WEIGHT = re.compile(
    r"(.*\.)(?:weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+)|weight_scale(?:_2)?|scale_weight|comfy_quant)"
)
_OF_OTHER_QUANTIZERS = ".qweight", ".pre_quant_scale", ".weight_scale_inv", ".weight_zeros", ".weight_zero_point"

Place = tuple[str, Slice | torch.Size | None]
"""A key in the file, and the rows that make up one of diffusers' parameters, or the shape that it has there."""


@dataclass(frozen=True)
class TensorEntry:
    shape: tuple[int, ...]
    kind: str
    format: type[WeightFormat] | None = None
    bytes_a_weight: float = 0
    offset: int = 0
    data_shape: tuple[int, int] = (0, 0)
    """Of its bytes in a GGUF file."""

    @property
    def is_packed(self) -> bool:
        return self.format is not None


class LooseFile:
    def __init__(self, path: Path, pieces: Sequence[Path] = ()) -> None:
        """For a folder's weights, `pieces` are its files. `path` may also be their index."""
        pieces = indexed_files(path) if path.name.endswith(".safetensors.index.json") else pieces
        self.path, self.paths, self.is_gguf = path, [*pieces] or [path], path.suffix.lower() == ".gguf"
        self._open: dict[Path, Any] = {}
        if self.is_gguf:
            self.entries = _gguf_entries(path)
            self.header = Header({}, {}, {key: entry.kind for key, entry in self.entries.items()})
        else:
            headers = {each: read_header(each) for each in self.paths}
            self._homes = {key: each for each, header in headers.items() for key in header.shapes}
            fields = zip(*(vars(each).values() for each in headers.values()), strict=True)
            self.header = Header(*(dict(ChainMap(*each)) for each in fields))
            self.entries = self._safetensors_entries()
        self.shapes = {key: entry.shape for key, entry in self.entries.items()}

    def _safetensors_entries(self) -> dict[str, TensorEntry]:
        beside = {key: f"{match[1]}weight" for key in self._homes if (match := _BESIDE_WEIGHT.fullmatch(key))}
        with self._reading_descriptions() if beside else nullcontext():
            entries = {key: self._entry_of(key) for key in self._homes if key not in beside}
        marked = {
            weight
            for key, weight in beside.items()
            if key.endswith("absmax") or (key.endswith(SCALE_NAMES) and math.prod(self.header.shapes[key]) > 1)
        }
        if strange := [
            key
            for key, entry in entries.items()
            if key.endswith(_OF_OTHER_QUANTIZERS)
            or (not entry.is_packed and key.endswith(".weight") and (entry.kind in ("I8", "U8") or key in marked))
        ]:
            raise InputError(
                f"{self.path} is quantized in a form that diffloom cannot read ({some_of(strange, 1)}); "
                "use an fp8, int8, NF4, NVFP4, GGUF or unquantized file"
            )
        return entries

    @contextmanager
    def _reading_descriptions(self) -> Iterator[None]:
        """Keep the files open while the tensors beside each weight are read, since opening reads a whole header."""
        self._open = {each: open_tensors(each) for each in self.paths}
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError, RecursionError):
            raise InputError(
                f"{self.path} describes its quantized layers in a damaged form; download it again"
            ) from None
        finally:
            self._open = {}

    def native_formats(self, keys: Iterable[str]) -> dict[str, str]:
        """Return the format of each of these weights by which some GPUs can multiply without unpacking it."""
        if self.is_gguf:
            return {}
        with self._reading_descriptions():
            formats = {key: kind.native_format(self, key) for key in keys if (kind := self.entries[key].format)}
        return {key: name for key, name in formats.items() if name}

    def _entry_of(self, key: str) -> TensorEntry:
        for each in IN_FILES if key.endswith(".weight") else (Fp8,):
            if packing := each.packing(self, key):
                return TensorEntry(packing.shape, each.__name__, each, packing.bytes_a_weight)
        return TensorEntry(self.header.shapes[key], self.header.types[key])

    def stored(self, key: str) -> Tensor:
        if key not in self._homes:
            raise InputError(f"{self.path} lacks {key}, without which that weight cannot be read; download it again")
        home = self._homes[key]
        return self._open[home].get_tensor(key) if self._open else read_tensor(home, key)

    def read_bytes(self, key: str, rows: Slice | None) -> Tensor:
        """Return a copy. Mapped pages count as resident memory, so the mapping lasts only until it is made."""
        entry = self.entries[key]
        if self.is_gguf:
            data = torch.from_numpy(np.memmap(self.path, np.uint8, "c", entry.offset, entry.data_shape))
        else:
            with open_tensors(self._homes[key]) as file:
                data = file.get_tensor(key).reshape(-1).view(torch.uint8).reshape(math.prod(entry.shape[:1]), -1)
        return rows.of(data) if rows else data.clone()

    def read_packed(self, key: str, rows: Slice | None) -> WeightFormat:
        kind = self.entries[key].format
        assert kind
        return kind.read(self, key, rows)

    def has_rows(self, key: str) -> bool:
        """GGUF's converters reshape a tensor whose rows are no whole number of blocks."""
        return not self.is_gguf or self.entries[key].data_shape[0] == self.shapes[key][0]

    def read(self, key: str, rows: Slice | None = None) -> Tensor:
        entry, first = self.entries[key], rows if self.has_rows(key) else None
        if entry.is_packed:
            tensor = self.read_packed(key, first).rows()
        elif self.is_gguf:
            tensor = self.read_bytes(key, first).view(_PLAIN[entry.kind])
        else:
            tensor = read_tensor(self._homes[key], key, first)
        tensor = tensor.reshape(-1, *entry.shape[1:]) if entry.shape else tensor
        return rows.of(tensor) if rows and not first else tensor


def _gguf_entries(path: Path) -> dict[str, TensorEntry]:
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
        size, packed = int(tensor.n_bytes), None if kind in _PLAIN else Gguf
        entries[tensor.name] = TensorEntry(
            shape, kind, packed, size / math.prod(shape), int(tensor.data_offset), (rows, size // rows)
        )
    return entries


class LooseWeights(WeightFiles):
    """One component's weights in a file of another tool's layout. Messages name the file as their folder."""

    def __init__(self, file: LooseFile, places: Mapping[str, Place]) -> None:
        self._file, self.folder, self.variant, self.paths = file, file.path, None, file.paths
        self._places = {name: (key, each if isinstance(each, Slice) else None) for name, (key, each) in places.items()}
        self.shapes = {
            name: (rows.length, *file.shapes[key][1:]) if rows else file.shapes[key]
            for name, (key, rows) in self._places.items()
        }
        for name, (key, shape) in places.items():
            if isinstance(shape, torch.Size) and shape.numel() == math.prod(file.shapes[key]):
                self.shapes[name] = tuple(shape)
        self.headers, self._mappings = {file.paths[0]: Header(self.shapes, {})}, {}

    @functools.cached_property
    def packed(self) -> Mapping[str, float]:
        file, entries = self._file, {name: (key, self._file.entries[key]) for name, (key, _) in self._places.items()}
        return {
            name: entry.bytes_a_weight
            for name, (key, entry) in entries.items()
            if entry.is_packed and len(self.shapes[name]) == 2 and file.has_rows(key)
        }

    @functools.cached_property
    def native_formats(self) -> Mapping[str, str]:
        formats = self._file.native_formats({self._places[name][0] for name in self.packed})
        return {name: formats[key] for name in self.packed if (key := self._places[name][0]) in formats}

    @property
    def halves(self) -> set[str]:
        kinds = {name: self._file.entries[key].kind for name, (key, _) in self._places.items()}
        return {name for name, kind in kinds.items() if kind in HALVES and len(self.shapes[name]) == 2}

    def read(self, key: str, part: Slice | None = None, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self._file.read(*self._places[key]).reshape(self.shapes[key])
        if self._file.entries[self._places[key][0]].is_packed:
            dtype = dtype or torch.bfloat16
        tensor = part.of(tensor) if part else tensor
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    def mapped(self, key: str) -> None:
        """Map nothing, since the file's tensors may need scaling or cutting."""

    def read_packed(self, key: str, part: Slice | None) -> WeightFormat:
        return self._file.read_packed(*self._places[key]).shard(part)
