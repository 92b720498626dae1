"""Safetensors files: finding a component's, reading one tensor at a time, and writing in pieces."""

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
    """Open a file by mapping it where that is safe, and else for plain reads.

    Windows charges a whole mapped file against its memory, and Linux refuses one that is larger than its memory.
    For Apple's GPUs, mapping doubles what a tensor takes.
    """
    may_map = sys.platform != "win32" and not torch.backends.mps.is_available() and path.stat().st_size < _host_bytes()
    return safe_open(path, framework="pt", backend="mmap" if may_map else "pread")


@functools.cache
def _host_bytes() -> int:
    return total_memory(HOST)


def read_tensors(path: Path) -> dict[str, Tensor]:
    with open_tensors(path) as file:
        return {key: file.get_tensor(key) for key in file.offset_keys()}


def read_header(path: Path) -> Header:
    """Return what a file holds. This also proves that the file is as long as it claims."""
    if not path.is_file():
        raise InputError(f"{path} is missing; restore it or download it again")
    try:
        with open_tensors(path) as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            shapes = {key: tuple(each.get_shape()) for key, each in slices.items()}
            return Header(shapes, file.metadata() or {}, {key: each.get_dtype() for key, each in slices.items()})
    except SafetensorError as error:
        raise InputError(f"{path} {_diagnose(path, error)}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error}); check its permissions") from None


def _diagnose(path: Path, error: Exception) -> str:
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
    # Mapped pages count as resident memory, so the mapping lasts only until the copy is made.
    with open_tensors(path) as file:
        mapped = file.get_tensor(key)
        dtype = dtype if dtype and mapped.is_floating_point() else mapped.dtype
        return mapped.to(dtype, copy=True) if part is None else part.of(mapped).to(dtype)


class WeightFiles:
    """The weights of one component, in one file or several with an index."""

    def __init__(self, folder: Path, variant: str | None = None) -> None:
        stored = stored_variants(folder)
        if not stored:
            if any(path.suffix in _PICKLE_SUFFIXES for path in folder.glob("*")):
                raise InputError(
                    f"{folder} has only pickled weights, which could run code and are never loaded; "
                    "save the model again with diffusers' save_pretrained"
                )
            raise InputError(f"{folder} has no safetensors weights; restore them or download the model again")
        if variant not in stored:
            if None not in stored and len(stored) > 1:
                raise InputError(f"{folder} has the variants {', '.join(map(str, stored))}; choose with --variant")
            variant = None if None in stored else next(iter(stored))
        self.folder, self.variant, entry = folder, variant, stored[variant]
        self.paths = indexed_files(entry) if entry.suffix == ".json" else [entry]
        self.headers = {path: read_header(path) for path in self.paths}
        self.shapes = {key: shape for header in self.headers.values() for key, shape in header.shapes.items()}
        self._homes = {key: path for path, header in self.headers.items() for key in header.shapes}
        self._mappings: dict[Path, Any] = {}

    @property
    def packed(self) -> Mapping[str, float]:
        """The matrices that are stored in 8 bits or in blocks, each with its bytes per weight."""
        return {}

    @property
    def native_formats(self) -> Mapping[str, str]:
        """Those of them by which some GPUs can multiply as they are, each with the name of its format."""
        return {}

    @property
    def halves(self) -> set[str]:
        """The matrices that are stored in a half type."""
        types = (pair for header in self.headers.values() for pair in header.types.items())
        return {key for key, kind in types if kind in HALVES and len(self.shapes[key]) == 2}

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """Return the dtypes of the tensors that are stored in a type that torch computes in."""
        known = {"F32": torch.float32, **HALVES}
        return {key: known[kind] for each in self.headers.values() for key, kind in each.types.items() if kind in known}

    def require_shape(self, key: str, stored: tuple[int, ...], needed: tuple[int, ...]) -> None:
        if stored != needed:
            raise InputError(
                f"{key} in {self.folder} has the shape {stored}, but its config.json asks for {needed}; "
                "the two come from different models"
            )

    def require_shapes(self, shapes: Shapes) -> None:
        """Keys in an old spelling are left to their library."""
        for key, shape in shapes.items():
            self.require_shape(key, self.shapes.get(key, shape), shape)

    def read(self, key: str, part: Slice | None = None, dtype: torch.dtype | None = None) -> Tensor:
        return read_tensor(self._homes[key], key, part, dtype)

    def read_packed(self, key: str, part: Slice | None) -> WeightFormat:
        """Return one of the `packed` matrices as the file has it."""
        raise KeyError(key)

    def close(self) -> None:
        self._mappings.clear()

    def mapped(self, key: str) -> Tensor | None:
        """A view of the file where that is mapped, which costs no copy. Nobody may write over it while that lives."""
        if (path := self._homes[key]) not in self._mappings:
            self._mappings[path] = open_tensors(path)
        return self._mappings[path].get_tensor(key)


def stored_variants(folder: Path) -> dict[str | None, Path]:
    """The weight file or index of each variant. An index wins, as it does in diffusers."""
    matches = ((path, _WEIGHT_FILE.fullmatch(path.name)) for path in sorted(folder.glob("*")))
    return {match["variant"] or match["indexed"]: path for path, match in matches if match}


def indexed_files(index: Path) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or any(Path(str(name)).name != name for name in weight_map.values()):
        raise InputError(f"{index} does not list weight files of its own folder; download it again")
    return [index.parent / name for name in sorted(set(weight_map.values()))]


def write_weights(
    folder: Path, library: str, tensors: Iterable[tuple[str, Tensor]], metadata: dict[str, str] | None = None
) -> None:
    """Write tensors as they arrive, in the layout that `library` reads, holding one piece at a time."""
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
    dense = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors would leave the file readable by its owner only.
    try:
        save_file(dense, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        number = int(match[1]) if (match := re.search(r"os error (\d+)", str(error))) else errno.EIO
        raise OSError(number, os.strerror(number) if match else str(error), str(path)) from None
    path.chmod(usual_mode)
    if metadata:
        _sort_metadata(path)


def _sort_metadata(path: Path) -> None:
    """safetensors writes it in a random order, and the same content must have the same hash."""
    with path.open("r+b") as file:
        header = json.loads(file.read(length := int.from_bytes(file.read(8), "little")))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        assert len(text) <= length
        file.seek(8)
        file.write(text.ljust(length))
