"""A user's choice of a LoRA, as `--lora` and `lora=` give it: the file, its scale, and the portion to use."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from diffloom.errors import InputError
from diffloom.loras.experts import BOTH, EXPERTS
from diffloom.loras.saved import adapter_at

_HUB_ADAPTER = r"\w[\w.-]*/(?:[\w.-]+/.+\.safetensors|[\w.-]+(?<!\.safetensors))"
_VERSION_1 = "@v1"


@dataclass(frozen=True)
class Portion:
    """The part of a LoRA to use, as in A1111's `<lora:name:te=0.5:unet=1:dyn=8>`. None means no restriction."""

    networks: Literal["text", "denoiser"] | None = None
    rank: int | None = None
    expert: str | None = None
    """The denoiser of a two-expert model that gets the LoRA: `high`, `low` or `both`."""


@dataclass(frozen=True)
class AdapterChoice:
    """A LoRA that a user asked for: its path or Hub id, its scale, and the portion of it to use."""

    path: str
    scale: float = 1.0
    portion: Portion = Portion()
    in_prompt: bool = False
    """Whether a `<lora:name>` tag in the prompt chose the LoRA."""
    version: int | None = None
    """1, from `@v1`, reads and merges the LoRA by the older rules, which reproduces version 1 images and runs."""
    has_own_scale: bool = field(default=True, compare=False)
    """Whether the user gave a scale. If not, a few-step preset may set one."""

    @property
    def recorded(self) -> dict[str, Any]:
        """The choice in the form that an image's metadata stores."""
        optional = {**vars(self.portion), "in_prompt": self.in_prompt, "version": self.version}
        return {"path": self.path, "scale": self.scale} | {key: value for key, value in optional.items() if value}

    @classmethod
    def parse(cls, value: Any) -> "AdapterChoice":
        """Parse FILE[:SCALE][@high|@low|@both][@v1], or a (path, scale) pair.

        FILE may be RUN@STEP or a Hub id. A colon that no number follows is part of the path.
        """
        if isinstance(value, str) and value.endswith(_VERSION_1) and not Path(value).exists():
            return replace(cls.parse(value.removesuffix(_VERSION_1)), version=1)
        if is_pair(value):
            path, portion = _split_expert(os.fspath(value[0]))
            scale = float(value[1])
            has_own_scale = True
        elif isinstance(value, str | os.PathLike):
            text, portion = _split_expert(os.fspath(value))
            path, scale = split_scale(text)
            has_own_scale = path != text
        else:
            raise InputError(f"the LoRA {value!r} should be a path or a (path, scale) pair")
        if not math.isfinite(scale):
            raise InputError(f"the scale of the LoRA {path} is {scale}; give a finite number")
        path = os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises on an unknown ~name
        run, _, step = path.rpartition("@")
        if Path(path).exists():
            path = str(Path(path))
        elif run and Path(run).is_dir():
            path = str(adapter_at(Path(run), step))
        elif not re.fullmatch(_HUB_ADAPTER, path) or Path(path.partition("/")[0]).exists():
            raise InputError(f"the LoRA {path} does not exist; give FILE, FILE:SCALE or a Hub id")
        return cls(path, scale, portion, has_own_scale=has_own_scale)


def _split_expert(text: str) -> tuple[str, Portion]:
    rest, _, expert = text.rpartition("@")
    if rest and expert in (*EXPERTS, BOTH) and not Path(text).exists():
        return rest, Portion(expert=expert)
    return text, Portion()


def is_pair(value: object) -> bool:
    """Return whether a value is one (path, scale) pair, and not a list of two LoRAs."""
    return isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], int | float)


def split_scale(text: str) -> tuple[str, float]:
    """Split FILE:SCALE into the path and the scale, which is 1 if there is none."""
    path, colon, scale = text.rpartition(":")
    if colon and not Path(text).exists():
        with suppress(ValueError):
            return path, float(scale)
    return text, 1.0
