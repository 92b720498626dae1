"""Reading a standalone safetensors or GGUF file from another tool in place, without converting it first."""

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

_UNQUANTIZED = {"F64": torch.float64, "F32": torch.float32, **HALVES}
# Keys of a quantized weight's scales and descriptions, which its format reads along with the weight.
_QUANTIZATION_STATE = re.compile(
    r"(.*\.)(?:weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+)|weight_scale(?:_2)?|scale_weight|comfy_quant)"
)
# Key endings that show a quantization format that diffloom cannot read.
_UNSUPPORTED = ".qweight", ".pre_quant_scale", ".weight_scale_inv", ".weight_zeros", ".weight_zero_point"

Place = tuple[str, Slice | torch.Size | None]
"""Where a diffusers parameter is in a file: its key there, with the rows to take or the shape to give it, if any."""


@dataclass(frozen=True)
class TensorEntry:
    """How one tensor is stored in a safetensors or GGUF file."""

    shape: tuple[int, ...]
    """The shape after dequantizing."""
    kind: str
    """The name of the stored dtype or quantization format."""
    format: type[WeightFormat] | None = None
    bytes_a_weight: float = 0
    offset: int = 0
    """Where the tensor's bytes start in a GGUF file."""
    data_shape: tuple[int, int] = (0, 0)
    """The number of rows, and of bytes in each row, in a GGUF file."""

    @property
    def is_packed(self) -> bool:
        """Whether the tensor is stored quantized."""
        return self.format is not None


class LooseFile:
    """A standalone safetensors or GGUF file, whose tensors may be quantized. It is read one tensor at a time.

    For weights in several files, either `path` is their index, or it is their folder and `pieces` lists them.
    """

    def __init__(self, path: Path, pieces: Sequence[Path] = ()) -> None:
        self.path = path
        pieces = indexed_files(path) if path.name.endswith(".safetensors.index.json") else pieces
        self.paths = list(pieces) or [path]
        self.is_gguf = path.suffix.lower() == ".gguf"
        self._open: dict[Path, Any] = {}
        if self.is_gguf:
            self.entries = _gguf_entries(path)
            self.header = Header({}, {}, {key: entry.kind for key, entry in self.entries.items()})
        else:
            headers = {piece: read_header(piece) for piece in self.paths}
            self._file_of = {key: piece for piece, header in headers.items() for key in header.shapes}
            self.header = Header(
                dict(ChainMap(*(header.shapes for header in headers.values()))),
                dict(ChainMap(*(header.metadata for header in headers.values()))),
                dict(ChainMap(*(header.types for header in headers.values()))),
            )
            self.entries = self._safetensors_entries()
        self.shapes = {key: entry.shape for key, entry in self.entries.items()}

    def _safetensors_entries(self) -> dict[str, TensorEntry]:
        """Describe each tensor but the quantized weights' scales, and refuse unknown quantization formats."""
        weight_of = {key: f"{match[1]}weight" for key in self._file_of if (match := _QUANTIZATION_STATE.fullmatch(key))}
        with self._reading_quantization_state() if weight_of else nullcontext():
            entries = {key: self._entry_of(key) for key in self._file_of if key not in weight_of}
        has_scales = {
            weight
            for key, weight in weight_of.items()
            if key.endswith("absmax") or (key.endswith(SCALE_NAMES) and math.prod(self.header.shapes[key]) > 1)
        }
        if unreadable := [
            key
            for key, entry in entries.items()
            if key.endswith(_UNSUPPORTED)
            or (not entry.is_packed and key.endswith(".weight") and (entry.kind in ("I8", "U8") or key in has_scales))
        ]:
            raise InputError(
                f"{self.path} is quantized in a form that diffloom cannot read ({some_of(unreadable, 1)}); "
                "use an fp8, int8, NF4, NVFP4, GGUF or unquantized file"
            )
        return entries

    @contextmanager
    def _reading_quantization_state(self) -> Iterator[None]:
        """Keep the files open while many small tensors are read, since each opening parses the whole header."""
        self._open = {piece: open_tensors(piece) for piece in self.paths}
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError, RecursionError):
            raise InputError(
                f"{self.path} describes its quantized layers in a damaged form; download it again"
            ) from None
        finally:
            self._open = {}

    def native_formats(self, keys: Iterable[str]) -> dict[str, str]:
        """Return the format's name for each of these weights that some GPUs can multiply by without dequantizing."""
        if self.is_gguf:
            return {}
        with self._reading_quantization_state():
            formats = {key: kind.native_format(self, key) for key in keys if (kind := self.entries[key].format)}
        return {key: name for key, name in formats.items() if name}

    def _entry_of(self, key: str) -> TensorEntry:
        for candidate in IN_FILES if key.endswith(".weight") else (Fp8,):
            if packing := candidate.packing(self, key):
                return TensorEntry(packing.shape, candidate.__name__, candidate, packing.bytes_a_weight)
        return TensorEntry(self.header.shapes[key], self.header.types[key])

    def stored(self, key: str) -> Tensor:
        """Return a safetensors tensor exactly as it is stored, such as a quantized weight's scales."""
        if key not in self._file_of:
            raise InputError(f"{self.path} lacks {key}, without which that weight cannot be read; download it again")
        piece = self._file_of[key]
        return self._open[piece].get_tensor(key) if self._open else read_tensor(piece, key)

    def read_bytes(self, key: str, rows: Slice | None) -> Tensor:
        """Return a copy of a tensor's raw bytes, as a uint8 matrix with one row for each of the tensor's rows."""
        entry = self.entries[key]
        # Mapped pages count as resident memory, so the mapping lasts only until the copy is made.
        if self.is_gguf:
            data = torch.from_numpy(np.memmap(self.path, np.uint8, "c", entry.offset, entry.data_shape))
        else:
            with open_tensors(self._file_of[key]) as file:
                data = file.get_tensor(key).reshape(-1).view(torch.uint8).reshape(math.prod(entry.shape[:1]), -1)
        return rows.of(data) if rows else data.clone()

    def read_packed(self, key: str, rows: Slice | None) -> WeightFormat:
        """Return a quantized tensor, or some of its rows, without dequantizing it."""
        kind = self.entries[key].format
        assert kind
        return kind.read(self, key, rows)

    def has_rows(self, key: str) -> bool:
        """Return whether a tensor is stored row by row, so that some of its rows can be read alone.

        GGUF converters reshape a tensor whose rows are not a whole number of blocks.
        """
        return not self.is_gguf or self.entries[key].data_shape[0] == self.shapes[key][0]

    def read(self, key: str, rows: Slice | None = None) -> Tensor:
        """Return a tensor, or some of its rows, dequantized if it is stored quantized."""
        entry = self.entries[key]
        stored_rows = rows if self.has_rows(key) else None
        if entry.is_packed:
            tensor = self.read_packed(key, stored_rows).rows()
        elif self.is_gguf:
            tensor = self.read_bytes(key, stored_rows).view(_UNQUANTIZED[entry.kind])
        else:
            tensor = read_tensor(self._file_of[key], key, stored_rows)
        tensor = tensor.reshape(-1, *entry.shape[1:]) if entry.shape else tensor
        return rows.of(tensor) if rows and not stored_rows else tensor


def _gguf_entries(path: Path) -> dict[str, TensorEntry]:
    """Describe each tensor of a GGUF file, and refuse block types that diffusers cannot dequantize."""
    import gguf
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError, OSError) as error:
        raise InputError(f"{path} is cut off, damaged or not a GGUF file ({error}); download it again") from None
    entries = {}
    for tensor in reader.tensors:
        kind = tensor.tensor_type.name
        if kind not in _UNQUANTIZED and tensor.tensor_type not in SUPPORTED_GGUF_QUANT_TYPES:
            raise InputError(
                f"{path} holds {kind} blocks, which diffloom cannot read; use a Q or K file, such as Q4_K_S"
            )
        stored_shape = tuple(map(int, reversed(tensor.shape)))
        original_shape = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = tuple(original_shape.contents()) if original_shape else stored_shape
        rows = stored_shape[0] if len(stored_shape) > 1 else 1
        entries[tensor.name] = TensorEntry(
            shape,
            kind,
            None if kind in _UNQUANTIZED else Gguf,
            int(tensor.n_bytes) / math.prod(shape),
            offset=int(tensor.data_offset),
            data_shape=(rows, int(tensor.n_bytes) // rows),
        )
    return entries


class LooseWeights(WeightFiles):
    """One component's weights in another tool's file, presented under diffusers' parameter names."""

    def __init__(self, file: LooseFile, places: Mapping[str, Place]) -> None:
        self.folder = file.path  # Messages name the file where they would name a folder.
        self.variant = None
        self.paths = file.paths
        self._file = file
        self._keys = {name: key for name, (key, _) in places.items()}
        self._rows = {name: rows for name, (_, rows) in places.items() if isinstance(rows, Slice)}
        self.shapes = {name: file.shapes[key] for name, key in self._keys.items()}
        for name, (key, part) in places.items():
            if isinstance(part, Slice):
                self.shapes[name] = (part.length, *file.shapes[key][1:])
            elif part is not None and part.numel() == math.prod(file.shapes[key]):
                self.shapes[name] = tuple(part)
        self.headers = {file.paths[0]: Header(self.shapes, {})}

    @property
    def _matrices(self) -> dict[str, TensorEntry]:
        return {name: self._file.entries[key] for name, key in self._keys.items() if len(self.shapes[name]) == 2}

    @functools.cached_property
    def packed(self) -> Mapping[str, float]:
        return {
            name: entry.bytes_a_weight
            for name, entry in self._matrices.items()
            if entry.is_packed and self._file.has_rows(self._keys[name])
        }

    @functools.cached_property
    def native_formats(self) -> Mapping[str, str]:
        formats = self._file.native_formats({self._keys[name] for name in self.packed})
        return {name: formats[self._keys[name]] for name in self.packed if self._keys[name] in formats}

    @property
    def halves(self) -> set[str]:
        return {name for name, entry in self._matrices.items() if entry.kind in HALVES}

    def read(self, key: str, part: Slice | None = None, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self._file.read(self._keys[key], self._rows.get(key)).reshape(self.shapes[key])
        if self._file.entries[self._keys[key]].is_packed:
            dtype = dtype or torch.bfloat16
        tensor = part.of(tensor) if part else tensor
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    def mapped(self, key: str) -> None:
        """Return None, to say that no memory-mapped view of the tensor is available.

        The file's tensors may need scaling or slicing, so they must be copied.
        """

    def read_packed(self, key: str, part: Slice | None) -> WeightFormat:
        return self._file.read_packed(self._keys[key], self._rows.get(key)).shard(part)
