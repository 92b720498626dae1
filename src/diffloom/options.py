"""The options for loading a model, parsed alike for the command and the Python API."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffloom.errors import InputError, require_choice
from diffloom.io.adapter_choice import AdapterChoice, is_pair
from diffloom.io.amounts import parse_amount

DTYPES = ("auto", "fp32", "bf16", "fp16")
ENGINES = ("auto", "eager", "compile", "onnx")
QUANTIZATIONS = ("int8", "fp8", "nf4")
"""Each is the name of a file in `layers/formats`."""
SPACINGS = ("leading", "trailing", "linspace")
PROMPT_SYNTAXES = ("plain", "a1111")
NO_PRESET = "none"
TASKS = {
    "text": "drawing from a prompt alone",
    "redraw": "redrawing (--image)",
    "inpaint": "inpainting (--image and --mask)",
    "edit": "editing by instruction (--reference)",
    "animate": "animating a first frame (--image)",
}
VAE = "vae"
"""The part that the option of this name replaces."""
DEFAULT_TIMEOUT = 1800.0
# Chosen on the starter model; docs/performance.md has the method.
FAST_STEP_CACHE = 0.4
MAX_TIMEOUT = 1e8
MAX_SIDE = 16384
MAX_STEPS = 1000
MAX_FRAMES, MAX_FPS = 1001, 240
MAX_SHIFT = 100
MAX_RANKS = 4096
MAX_SEED = 2**63 - 1
MAX_PROMPT_LENGTH = 1 << 16
# With fewer in a call, stages mostly wait for each other.
_IMAGES_PER_STAGE = 4


@dataclass(frozen=True)
class Split:
    """The degree of each axis. Later axes talk more, so they get neighbouring ranks."""

    data: int = 1
    cfg: int = 1
    stages: int = 1
    sequence: int = 1
    tensor: int = 1

    @classmethod
    def parse(cls, value: "str | Mapping[str, int] | None") -> "Split":
        if isinstance(value, Mapping):
            value = ",".join(f"{axis}={degree}" for axis, degree in value.items())
        degrees: dict[str, int] = {}
        for part in filter(str.strip, ("" if value == "none" else str(value or "")).split(",")):
            axis, _, degree = (text.strip() for text in part.partition("="))
            require_choice("split axis", axis, cls().degrees)
            if not degree.isdecimal() or int(degree) < 1:
                raise InputError(f"the split {part!r} needs a whole degree of 1 or more, as in {axis}=2")
            if axis in degrees:
                raise InputError(f"the split {value!r} names {axis} twice; keep one")
            degrees[axis] = int(degree)
        split = cls(**degrees)
        if split.ranks > MAX_RANKS:
            raise InputError(f"the split {split} needs {split.ranks} devices; the limit is {MAX_RANKS}")
        return split

    @property
    def degrees(self) -> dict[str, int]:
        return dataclasses.asdict(self)

    @property
    def ranks(self) -> int:
        return math.prod(self.degrees.values())

    def require_ranks(self, ranks: int | None, origin: str = "") -> None:
        if ranks not in (None, self.ranks):
            raise InputError(
                f"{origin}the split {self} needs {self.ranks} device(s), but this job has {ranks}; "
                f"run it on {self.ranks}, or give a split whose degrees multiply to {ranks}"
            )

    def batch_size(self, images: int, asked: int | None) -> int:
        default = _IMAGES_PER_STAGE * self.stages if self.stages > 1 else 1
        return min(asked or default, math.ceil(images / self.data))

    def __str__(self) -> str:
        return ",".join(f"{axis}={degree}" for axis, degree in self.degrees.items() if degree > 1) or "none"

    @property
    def recorded(self) -> str:
        """Return the split as the first release wrote it in files and results."""
        return str(self) if self.ranks > 1 else "tensor=1"


def _parse_embedding(value: Any) -> tuple[str, str]:
    """Parse FILE, FILE:WORD or a pair. The word is the file's name unless it is given, or the file holds one."""
    path, word = map(os.fspath, value) if isinstance(value, tuple | list) else (os.fspath(value), "")
    if not word and not Path(path).exists() and ":" in path:
        path, _, word = path.rpartition(":")
    if not Path(path := os.path.expanduser(path)).is_file():  # noqa: PTH111
        raise InputError(f"the embedding {path} does not exist; give FILE or FILE:WORD")
    return path, word


def parse_size(text: str) -> tuple[int, int]:
    """Return the width and height of `512` or `512x768`."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX×]\s*(\d{1,9})\s*)?", text)
    if not match:
        raise InputError(f"{text!r} is not a size; write 512 or 512x768 (width x height)")
    size = int(match[1]), int(match[2] or match[1])
    if not all(0 < side <= MAX_SIDE for side in size):
        raise InputError(f"the size {text} is out of range; each side must be from 1 to {MAX_SIDE}")
    return size


@dataclass(frozen=True)
class InputFiles:
    """The images that one call takes."""

    image: str | None = None
    mask: str | None = None
    references: tuple[str, ...] = ()
    controls: tuple[str, ...] = ()
    last_image: str | None = None

    @property
    def task(self) -> str:
        return "edit" if self.references else "inpaint" if self.mask else "redraw" if self.image else "text"

    def over(self, others: "InputFiles") -> "InputFiles":
        """Return these files, with the others filling what these leave unset."""
        return InputFiles(**{name: own or getattr(others, name) for name, own in vars(self).items()})


@dataclass(frozen=True)
class Prompt:
    """A prompt, with the settings that its own row in a file gives it."""

    text: str
    negative: str | None = None
    seed: int | None = None
    size: str | None = None
    steps: int | None = None
    guidance: float | None = None
    adapters: tuple[AdapterChoice, ...] = ()
    inputs: InputFiles = InputFiles()
    strength: float | None = None
    scheduler: str | None = None
    shift: float | None = None
    name: str | None = None
    """Of its image's file, without the suffix."""
    suffix: str | None = None
    """Of that file, which chooses its format."""

    def __post_init__(self) -> None:
        if self.strength is not None and not 0 < self.strength <= 1:
            raise InputError(f"the strength is {self.strength}; give a number above 0, up to 1")
        for text in (self.text, self.negative or ""):
            if len(text) > MAX_PROMPT_LENGTH:
                raise InputError(f"a prompt has {len(text):,} characters; the limit is {MAX_PROMPT_LENGTH:,}")
            if re.search("[\ud800-\udfff]", text):
                raise InputError(
                    f"the prompt {text[:60]!r} has a character that is not valid Unicode; write it in UTF-8"
                )
        if self.seed is not None and not 0 <= self.seed <= MAX_SEED:
            raise InputError(f"the seed is {self.seed}; give a number from 0 to {MAX_SEED}")
        if self.steps is not None and not 1 <= self.steps <= MAX_STEPS:
            raise InputError(f"the steps are {self.steps}; give a number from 1 to {MAX_STEPS}")
        if self.guidance is not None and not 0 <= self.guidance < math.inf:
            raise InputError(f"the guidance is {self.guidance}; give a finite number, 0 or more")
        if self.size is not None:
            parse_size(self.size)


@dataclass(frozen=True)
class ModelChoice:
    """Which files make up the model."""

    name: str
    revision: str | None = None
    variant: str | None = None
    vae: str | None = None
    base: str | None = None
    parts: tuple[tuple[str, str], ...] = ()
    """Components by name, each with the file that replaces it."""
    controlnets: tuple[str, ...] = ()

    @property
    def replaced(self) -> dict[str, str]:
        """The file or folder that replaces each component, whether it was given as a part or as the VAE."""
        return dict(self.parts) | ({VAE: self.vae} if self.vae else {})


def listed_adapters(lora: Any) -> list[Any]:
    """Return a list for one adapter, several, or a mapping from adapters to their scales."""
    if isinstance(lora, Mapping):
        return list(lora.items())
    return [] if lora is None else [lora] if is_pair(lora) or not isinstance(lora, list | tuple) else list(lora)


def parse_parts(values: Any) -> tuple[tuple[str, str], ...]:
    """Parse a mapping, or `NAME=FILE` words."""
    words = [values] if isinstance(values, str) else values or ()
    pairs = list(values.items()) if isinstance(values, Mapping) else [word.partition("=")[::2] for word in words]
    for name, file in pairs:
        if not file or [other for other, _ in pairs].count(name) > 1:
            raise InputError(f"the component {name!r} needs exactly one file; write --part NAME=FILE")
    return tuple((name, os.fspath(file)) for name, file in pairs)


@dataclass(frozen=True)
class LoadOptions:
    """How the model is to run. A `split` of None leaves the choice to a shard folder."""

    device: str = "auto"
    dtype: str = "auto"
    split: Split | None = None
    cuts: tuple[str, ...] = ()
    adapters: tuple[AdapterChoice, ...] = ()
    scheduler: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    attention_slice: int | None = None
    vae_tiling: bool = False
    max_memory: int | None = None
    offload: bool = False
    engine: str = "auto"
    provider: str | None = None
    graphs: str | None = None
    quantize: str | None = None
    quantize_text: bool = False
    attention_backend: str | None = None
    step_cache: float | None = None
    fast: bool = False
    spacing: str | None = None
    shift: float | None = None
    embeddings: tuple[tuple[str, str], ...] = ()
    """Each file, with its word."""
    clip_skip: int | None = None
    prompt_syntax: str = "plain"
    loras: str | None = None
    preset: str | None = None
    """The name of a row of the family's table, or `none`. By default the files are recognised."""
    truncate: bool = False
    """Whether a prompt is cut off at the text encoder's limit, as stock diffusers does."""

    @classmethod
    def parse(
        cls,
        *,
        split: Any = None,
        cuts: Any = None,
        lora: Any = None,
        max_memory: Any = None,
        embedding: Any = None,
        **plain: Any,
    ) -> "LoadOptions":
        if isinstance(cuts, str):
            cuts = [name.strip() for name in cuts.split(",")]
        options = cls(
            split=None if split is None else Split.parse(split),
            cuts=tuple(cuts or ()),
            adapters=tuple(map(AdapterChoice.parse, listed_adapters(lora))),
            embeddings=tuple(
                map(_parse_embedding, [embedding] if isinstance(embedding, str | os.PathLike) else embedding or ())
            ),
            max_memory=None if max_memory is None else parse_amount(max_memory),
            **plain,
        )
        options._check_values()
        return options

    def _check_values(self) -> None:
        require_choice("dtype", self.dtype, DTYPES)
        require_choice("engine", self.engine, ENGINES)
        if self.quantize is not None:
            require_choice("quantization", self.quantize, QUANTIZATIONS)
        require_choice("prompt syntax", self.prompt_syntax, PROMPT_SYNTAXES)
        if self.spacing is not None:
            require_choice("spacing", self.spacing, SPACINGS)
        if self.shift is not None and (type(self.shift) not in (int, float) or not 0.01 <= self.shift <= MAX_SHIFT):
            raise InputError(f"--shift is {self.shift!r}; give a number from 0.01 to {MAX_SHIFT}, such as 3")
        if self.clip_skip is not None and (type(self.clip_skip) is not int or self.clip_skip < 1):
            raise InputError(
                f"--clip-skip is {self.clip_skip!r}; give 1 for the last layer, 2 for the one before, and so on"
            )
        if self.loras is not None and not Path(self.loras).is_dir():
            raise InputError(f"--loras {self.loras} is not a folder; give the folder that holds the adapters")
        heads, threshold = self.attention_slice, self.step_cache
        if heads is not None and (type(heads) is not int or heads < 1):
            raise InputError(f"the attention slice is {heads!r}; give a number of heads, 1 or more")
        if threshold is not None and (type(threshold) not in (int, float) or not 0 <= threshold < math.inf):
            raise InputError(
                f"the step cache's threshold is {threshold!r}; give a number, 0 or more, such as {FAST_STEP_CACHE}"
            )
        if not 0 < self.timeout <= MAX_TIMEOUT:
            raise InputError(
                f"the timeout is {self.timeout}; give a number of seconds above 0, up to {MAX_TIMEOUT:.0f}"
            )

    def ranks_of(self, split: Split, ranks: int | None) -> Split:
        """The part of a split that takes ranks. ONNX stages share a process, unless there are ranks for each."""
        if self.engine == "onnx" and ranks != split.ranks:
            return dataclasses.replace(split, stages=1)
        return split

    @property
    def torch_device(self) -> str:
        return "cpu" if self.engine == "onnx" else self.device


OPTION_NAMES = frozenset({"lora", "embedding", *vars(LoadOptions())} - {"adapters", "embeddings"})
"""The keywords of `LoadOptions.parse`, which are also those of `load` and the command's flags."""


def plain_name(dtype: object) -> str:
    """Our name for a `torch.dtype`, found without importing torch."""
    names = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}
    return names.get(str(dtype), str(dtype))
