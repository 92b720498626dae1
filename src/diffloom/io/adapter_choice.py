"""Naming an adapter and its scale, as `--lora` and `lora=` do."""

import math
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from diffloom.errors import InputError
from diffloom.io.experts import BOTH, EXPERTS
from diffloom.io.saved_adapters import adapter_at

_HUB_ADAPTER = r"\w[\w.-]*/(?:[\w.-]+/.+\.safetensors|[\w.-]+(?<!\.safetensors))"
_VERSION_1 = "@v1"


@dataclass(frozen=True)
class Portion:
    """The part of an adapter that is used, as A1111's `<lora:name:te=0.5:unet=1:dyn=8>` can ask. None means all."""

    networks: Literal["text", "denoiser"] | None = None
    rank: int | None = None
    expert: str | None = None
    """Of a model with two denoisers, the one that gets it: `high`, `low` or `both`."""


@dataclass(frozen=True)
class AdapterChoice:
    path: str
    scale: float = 1.0
    portion: Portion = Portion()
    in_prompt: bool = False
    """Whether a `<lora:name>` mark chose it."""
    version: int | None = None
    """1 reads and merges it as for the images and runs of version 1, which `@v1` asks for."""
    has_own_scale: bool = field(default=True, compare=False)
    """False if the user gave no scale, so that a preset may."""

    @property
    def recorded(self) -> dict[str, Any]:
        """Return the choice as an image's record has it."""
        optional = {**vars(self.portion), "in_prompt": self.in_prompt, "version": self.version}
        return {"path": self.path, "scale": self.scale} | {key: each for key, each in optional.items() if each}

    @classmethod
    def parse(cls, value: Any) -> "AdapterChoice":
        """Parse FILE[:SCALE][@high|@low|@both][@v1], or a pair.

        FILE may be RUN@STEP. A colon without a number is the path's.
        """
        if isinstance(value, str) and value.endswith(_VERSION_1) and not Path(value).exists():
            return replace(cls.parse(value.removesuffix(_VERSION_1)), version=1)
        has_own_scale = True
        if is_pair(value):
            (path, portion), scale = _split_expert(os.fspath(value[0])), float(value[1])
        elif isinstance(value, str | os.PathLike):
            text, portion = _split_expert(os.fspath(value))
            path, scale = split_scale(text)
            has_own_scale = path != text
        else:
            raise InputError(f"the adapter {value!r} should be a path or a (path, scale) pair")
        if not math.isfinite(scale):
            raise InputError(f"the scale of the adapter {path} is {scale}; give a finite number")
        path = os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises on an unknown ~name
        run, _, step = path.rpartition("@")
        if run and not Path(path).exists() and Path(run).is_dir():
            return cls(str(adapter_at(Path(run), step)), scale, portion, has_own_scale=has_own_scale)
        if not Path(path).exists():
            if not re.fullmatch(_HUB_ADAPTER, path) or Path(path.partition("/")[0]).exists():
                raise InputError(f"the adapter {path} does not exist; give FILE, FILE:SCALE or a Hub id")
            return cls(path, scale, portion, has_own_scale=has_own_scale)
        return cls(str(Path(path)), scale, portion, has_own_scale=has_own_scale)


def _split_expert(text: str) -> tuple[str, Portion]:
    rest, _, expert = text.rpartition("@")
    if rest and expert in (*EXPERTS, BOTH) and not Path(text).exists():
        return rest, Portion(expert=expert)
    return text, Portion()


def is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], int | float)


def split_scale(text: str) -> tuple[str, float]:
    path, colon, scale = text.rpartition(":")
    if colon and not Path(text).exists():
        try:
            return path, float(scale)
        except ValueError:
            pass
    return text, 1.0
