"""Safetensors weights: finding a component's files, reading one tensor at a time, and writing in bounded memory."""

import errno
import functools
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from diffloom.device.memory import HOST, total_memory
from diffloom.errors import InputError
from diffloom.io.slicing import Slice
from diffloom.io.storage import read_json, write_json
from diffloom.layers.formats.base import Header, WeightFormat
from diffloom.layers.formats.half import HALVES
from diffloom.runtime.stock import Shapes

WEIGHT_STEMS = {"diffusers": "diffusion_pytorch_model", "transformers": "model"}

_WEIGHT_FILE = re.compile(
    r"(?:diffusion_pytorch_)?model(?:\.(?P<variant>[^.]+?))?(?<!-of-\d{5})\.safetensors(?:\.index(?:\.(?P<indexed>[^.]+))?\.json)?"
)
_PICKLE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")
_PIECE_BYTES = 512 << 20


def open_tensors(path: Path) -> Any:
    """Open a safetensors file, memory-mapped where that is safe, and otherwise for plain reads.

    Windows charges a whole mapped file against its memory, and Linux refuses one that is larger than its memory.
    For Apple's GPUs, mapping doubles what a tensor takes.
    """
    may_map = sys.platform != "win32" and not torch.backends.mps.is_available() and path.stat().st_size < _host_bytes()
    return safe_open(path, framework="pt", backend="mmap" if may_map else "pread")


@functools.cache
def _host_bytes() -> int:
    return total_memory(HOST)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read every tensor of a safetensors file."""
    with open_tensors(path) as file:
        return {key: file.get_tensor(key) for key in file.offset_keys()}


def read_header(path: Path) -> Header:
    """Return a safetensors file's shapes, metadata and dtypes, and refuse a file that is truncated or damaged."""
    if not path.is_file():
        raise InputError(f"{path} is missing; restore it or download it again")
    try:
        with open_tensors(path) as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            shapes = {key: tuple(tensor.get_shape()) for key, tensor in slices.items()}
            return Header(shapes, file.metadata() or {}, {key: tensor.get_dtype() for key, tensor in slices.items()})
    except SafetensorError as error:
        raise InputError(f"{path} {_diagnose(path, error)}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error}); check its permissions") from None


def _diagnose(path: Path, error: Exception) -> str:
    """Return why a file is not valid safetensors, and what to do, judging by its first bytes."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights; fetch them with `git lfs pull`"
    if start[8:9] == b"{" or len(start) < 9:
        return f"is cut off or damaged ({error}); download it again"
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return "is a pickle, which could run code and is never loaded; convert it to safetensors"
    return "is not a safetensors file; check that the download gave the weights and not a web page"


def read_tensor(path: Path, key: str, part: Slice | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Return a copy of one tensor, or of a slice of it. `dtype` applies only to floating-point tensors."""
    # Mapped pages count as resident memory, so the mapping lasts only until the copy is made.
    with open_tensors(path) as file:
        mapped = file.get_tensor(key)
        dtype = dtype if dtype and mapped.is_floating_point() else mapped.dtype
        return mapped.to(dtype, copy=True) if part is None else part.of(mapped).to(dtype)


class WeightFiles:
    """The weights of one component in a diffusers folder: one safetensors file, or several with an index."""

    def __init__(self, folder: Path, variant: str | None = None) -> None:
        stored = stored_variants(folder)
        if not stored and any(path.suffix in _PICKLE_SUFFIXES for path in folder.glob("*")):
            raise InputError(
                f"{folder} has only pickled weights, which could run code and are never loaded; "
                "save the model again with diffusers' save_pretrained"
            )
        if not stored:
            raise InputError(f"{folder} has no safetensors weights; restore them or download the model again")
        if variant not in stored:
            if None not in stored and len(stored) > 1:
                raise InputError.about(
                    "{folder} has the variants {names}; choose one with $variant",
                    folder=folder,
                    names=", ".join(map(str, stored)),
                )
            variant = None if None in stored else next(iter(stored))
        self.folder = folder
        self.variant = variant
        self.paths = indexed_files(stored[variant]) if stored[variant].suffix == ".json" else [stored[variant]]
        self.headers = {path: read_header(path) for path in self.paths}
        self.shapes = {key: shape for header in self.headers.values() for key, shape in header.shapes.items()}
        self._homes = {key: path for path, header in self.headers.items() for key in header.shapes}
        self._mappings: dict[Path, Any] = {}

    @property
    def packed(self) -> Mapping[str, float]:
        """The bytes per weight of each matrix that is stored quantized, by key."""
        return {}

    @property
    def native_formats(self) -> Mapping[str, str]:
        """The format of each quantized matrix that some GPUs can multiply by without dequantizing it, by key."""
        return {}

    @property
    def halves(self) -> set[str]:
        """The keys of the matrices that are stored in fp16 or bf16."""
        return {key for key, dtype in self.dtypes.items() if dtype != torch.float32 and len(self.shapes[key]) == 2}

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """The dtype of each tensor that is stored in fp32, fp16 or bf16, by key."""
        known = {"F32": torch.float32, **HALVES}
        return {
            key: known[kind] for header in self.headers.values() for key, kind in header.types.items() if kind in known
        }

    def require_shape(self, key: str, stored: tuple[int, ...], needed: tuple[int, ...]) -> None:
        """Refuse a stored tensor whose shape is not the one that the config needs."""
        if stored != needed:
            raise InputError(
                f"{key} in {self.folder} has the shape {stored}, but its config.json asks for {needed}; "
                "the two come from different models, so download the model again"
            )

    def require_shapes(self, shapes: Shapes) -> None:
        """Refuse stored tensors of the wrong shape. Missing keys pass, since their library may know an old name."""
        for key, shape in shapes.items():
            self.require_shape(key, self.shapes.get(key, shape), shape)

    def read(self, key: str, part: Slice | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Return a copy of one tensor, or of a slice of it, in `dtype` or else as stored."""
        return read_tensor(self._homes[key], key, part, dtype)

    def read_packed(self, key: str, part: Slice | None) -> WeightFormat:
        """Return a quantized matrix, or a slice of it, without dequantizing it."""
        raise KeyError(key)

    def close(self) -> None:
        """Release the memory maps that `mapped` opened."""
        self._mappings = {}

    def mapped(self, key: str) -> Tensor | None:
        """Return a tensor as a view of its memory-mapped file, which must not be overwritten while the view lives."""
        path = self._homes[key]
        if path not in self._mappings:
            self._mappings[path] = open_tensors(path)
        return self._mappings[path].get_tensor(key)


def files_without_weights(folder: Path) -> list[Path]:
    """List the files of a tokenizer or a scheduler. A tokenizer may share its folder with a network's weights."""
    files = (path for path in folder.glob("[!.]*") if path.is_file())
    return sorted(path for path in files if ".safetensors" not in path.suffixes)


def stored_variants(folder: Path) -> dict[str | None, Path]:
    """Return the weight file or index of each variant in a folder. An index is preferred, as it is by diffusers."""
    matches = ((path, _WEIGHT_FILE.fullmatch(path.name)) for path in sorted(folder.glob("*")))
    return {match["variant"] or match["indexed"]: path for path, match in matches if match}


def indexed_files(index: Path) -> list[Path]:
    """Return the weight files that a `.safetensors.index.json` lists, which must all be in its own folder."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or any(Path(str(name)).name != name for name in weight_map.values()):
        raise InputError(f"{index} does not list weight files of its own folder; download it again")
    return [index.parent / name for name in sorted(set(weight_map.values()))]


def write_weights(
    folder: Path, library: str, tensors: Iterable[tuple[str, Tensor]], metadata: dict[str, str] | None = None
) -> None:
    """Write tensors as the safetensors files that `library` reads, holding only one file's tensors at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    stem = WEIGHT_STEMS[library]
    pieces: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_tensors(pending, folder / f"{len(pieces)}.piece", metadata)
        pieces.append(list(pending))
        pending.clear()

    for key, tensor in tensors:
        if pending and sum(held.nbytes for held in pending.values()) + tensor.nbytes > _PIECE_BYTES:
            flush()
        pending[key] = tensor
        total += tensor.nbytes
    flush()
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(pieces):
        numbering = f"-{number + 1:05}-of-{len(pieces):05}" if len(pieces) > 1 else ""
        name = f"{stem}{numbering}.safetensors"
        (folder / f"{number}.piece").rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    if len(pieces) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file whose bytes depend only on its content. A failed write raises `OSError`."""
    dense = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors would leave the file readable by its owner only.
    try:
        save_file(dense, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        match = re.search(r"os error (\d+)", str(error))
        number = int(match[1]) if match else errno.EIO
        raise OSError(number, os.strerror(number) if match else str(error), str(path)) from None
    path.chmod(usual_mode)
    if metadata:
        _sort_metadata(path)


def _sort_metadata(path: Path) -> None:
    """Sort a file's metadata in place. safetensors writes it in a random order, which would change the file's hash."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        assert len(text) <= length
        file.seek(8)
        file.write(text.ljust(length))
