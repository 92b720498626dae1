"""The options that choose a model and say how it runs, and the settings that each prompt may have.

Each is declared here once. The command's flags and the Python API's keywords are derived from these dataclasses.
"""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from diffloom.errors import InputError, Message, require_choice
from diffloom.io.amounts import parse_amount
from diffloom.loras.choice import AdapterChoice, is_pair
from diffloom.schema import Option, Repeatable, check_values, keywords_of, options_of, take

DTYPES = ("auto", "fp32", "bf16", "fp16")
ENGINES = ("auto", "eager", "compile", "onnx")
QUANTIZATIONS = ["int8", "fp8", "nf4"]
"""The formats that `quantize` can choose. Each is the name of a file in `layers/formats`."""
SPACINGS = ("leading", "trailing", "linspace")
PROMPT_SYNTAXES = ("plain", "a1111")
NO_PRESET = "none"
TASKS = {
    "text": Message("generating from a prompt alone"),
    "redraw": Message("img2img ($image)"),
    "inpaint": Message("inpainting ($image and $mask)"),
    "edit": Message("editing by instruction ($reference)"),
    "animate": Message("animating a first frame ($image)"),
}
"""What each task is called in messages."""
VAE = "vae"
"""The name of the component that the `vae` option replaces."""
DEFAULT_TIMEOUT = 1800.0
# Chosen on the starter model; docs/performance.md has the method.
FAST_STEP_CACHE = 0.4
MAX_TIMEOUT = 100_000_000
MAX_SIDE = 16384
MAX_STEPS = 1000
MAX_FRAMES = 1001
MAX_FPS = 240
MAX_SHIFT = 100
MAX_RANKS = 4096
MAX_SEED = 2**63 - 1
MAX_PROMPT_LENGTH = 1 << 16
# With fewer images in a batch, pipeline stages mostly wait for each other.
_IMAGES_PER_STAGE = 4


class Recorded(Option):
    """Marks an option as one that changes the image, so that the image's metadata stores it and `--like` repeats it."""


def recorded_fields(request_class: type) -> list[str]:
    """Return the names of a dataclass's options that are stored in an image's metadata."""
    return [name for name, option in options_of(request_class).items() if isinstance(option, Recorded)]


def plain_name(value: object) -> str:
    """Return a value as text, with diffloom's name for a `torch.dtype`. This does not import torch."""
    names = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}
    return names.get(str(value), str(value))


AsText = Annotated[str, BeforeValidator(plain_name)]
"""The type of an option that a program may also give as a number, a `torch.dtype` or a `torch.device`."""


def _as_words(value: object) -> Any:
    """Turn a mapping into the `NAME=VALUE` words that the command line has for it."""
    return [f"{name}={item}" for name, item in value.items()] if isinstance(value, Mapping) else value


def _comma_separated(value: object) -> str:
    """Turn a list or mapping into the one comma-separated word that the command line has for it."""
    words = _as_words(value)
    return ",".join(map(str, words)) if isinstance(words, list | tuple) else str(words)


CommaSeparated = Annotated[str, BeforeValidator(_comma_separated)]


@dataclass(frozen=True)
class Split:
    """How many ways the work is divided along each axis of parallelism.

    Later axes communicate more, so they get neighbouring ranks.
    """

    data: int = 1
    cfg: int = 1
    stages: int = 1
    sequence: int = 1
    tensor: int = 1

    @classmethod
    def parse(cls, value: "str | Mapping[str, int] | None") -> "Split":
        """Parse a split such as `cfg=2,tensor=2`, `none`, or a mapping from axes to degrees."""
        text = "" if value in (None, "none") else _comma_separated(value)
        degrees: dict[str, int] = {}
        for part in filter(str.strip, text.split(",")):
            axis, _, degree = map(str.strip, part.partition("="))
            require_choice("split axis", axis, cls().degrees)
            if not degree.isdecimal() or int(degree) < 1:
                raise InputError(f"the split {part!r} needs a whole degree of 1 or more, as in {axis}=2")
            if axis in degrees:
                raise InputError(f"the split {text!r} names {axis} twice; keep one")
            degrees[axis] = int(degree)
        split = cls(**degrees)
        if split.ranks > MAX_RANKS:
            raise InputError(f"the split {split} needs {split.ranks} devices; use at most {MAX_RANKS}")
        return split

    @property
    def degrees(self) -> dict[str, int]:
        return asdict(self)

    @property
    def ranks(self) -> int:
        return math.prod(self.degrees.values())

    def require_ranks(self, ranks: int | None, origin: str = "") -> None:
        """Refuse a number of processes that does not match this split. `origin` is a prefix for the error message."""
        if ranks not in (None, self.ranks):
            raise InputError(
                f"{origin}the split {self} needs {self.ranks} device(s), but this job has {ranks}; "
                f"run it on {self.ranks}, or give a split whose degrees multiply to {ranks}"
            )

    def batch_size(self, images: int, asked: int | None) -> int:
        """Return how many of a job's images one replica generates at once."""
        default = _IMAGES_PER_STAGE * self.stages if self.stages > 1 else 1
        return min(asked or default, math.ceil(images / self.data))

    def __str__(self) -> str:
        return ",".join(f"{axis}={degree}" for axis, degree in self.degrees.items() if degree > 1) or "none"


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
    """The paths of the input images of one pipeline call."""

    image: Annotated[str | None, Option("The image for img2img, or a video's first frame.", metavar="FILE")] = None
    mask: Annotated[
        str | None, Option("Inpaint $image only where this mask is white, painted or erased.", metavar="FILE")
    ] = None
    references: Annotated[
        tuple[str, ...],
        Option(
            "An image to edit by instruction.",
            keyword="reference",
            http_name="image",
            given_as=Repeatable[str],
            parse=tuple,
            metavar="FILE",
        ),
    ] = ()
    controls: Annotated[
        tuple[str, ...],
        Option(
            "The edges, depth or pose for each ControlNet.",
            keyword="control",
            given_as=Repeatable[str],
            parse=tuple,
            metavar="FILE",
        ),
    ] = ()
    last_image: Annotated[str | None, Option("A video's last frame. $image is its first.", metavar="FILE")] = None

    @property
    def task(self) -> str:
        return task_of(self)

    def over(self, others: "InputFiles") -> "InputFiles":
        """Return these files, with each one that is unset taken from `others`."""
        return InputFiles(**{name: own or getattr(others, name) for name, own in vars(self).items()})


def task_of(inputs: Any) -> str:
    """Return the task, such as `inpaint`, that an `InputFiles` or an `InputImages` implies."""
    if inputs.references:
        return "edit"
    if inputs.mask:
        return "inpaint"
    return "redraw" if inputs.image else "text"


# These are settings of a whole request, which a prompt may also have for itself.
Negative = Annotated[str | None, Recorded("What to steer away from.", metavar="TEXT", http_name="negative_prompt")]
Seed = Annotated[
    int | None, Recorded("The first image's seed; each further image adds 1.", ge=0, le=MAX_SEED, unset="random")
]
Size = Annotated[
    str | None, Option("The width and height.", given_as=AsText, metavar="WxH", unset="the model's native size")
]
Steps = Annotated[
    int | None,
    Recorded(
        "Denoising steps.", ge=1, le=MAX_STEPS, unset="the preset's, or the pipeline's", http_name="num_inference_steps"
    ),
]
Guidance = Annotated[
    float | None,
    Recorded("The guidance scale.", ge=0, unset="the preset's, or the pipeline's", http_name="guidance_scale"),
]
Strength = Annotated[
    float | None, Recorded("How much img2img changes $image, up to 1.", gt=0, le=1, metavar="S", unset="the pipeline's")
]


@dataclass(frozen=True)
class Prompt:
    """The text of one prompt, with any settings of its own, such as those from its row in a prompt file."""

    text: str
    negative: Negative = None
    seed: Seed = None
    size: Size = None
    steps: Steps = None
    guidance: Guidance = None
    adapters: tuple[AdapterChoice, ...] = ()
    inputs: InputFiles = InputFiles()
    strength: Strength = None
    scheduler: str | None = None
    shift: float | None = None
    name: str | None = None
    """The name of the output file, without its suffix."""
    suffix: str | None = None
    """The suffix of the output file, which chooses its format."""

    def __post_init__(self) -> None:
        check_values(self, name_of=str)  # They are a table's columns, and no flags.
        for text in (self.text, self.negative or ""):
            if len(text) > MAX_PROMPT_LENGTH:
                raise InputError(
                    f"a prompt has {len(text):,} characters; the limit is {MAX_PROMPT_LENGTH:,}, so shorten it"
                )
            if re.search("[\ud800-\udfff]", text):
                raise InputError(
                    f"the prompt {text[:60]!r} has a character that is not valid Unicode; write it in UTF-8"
                )
        if self.size is not None:
            parse_size(self.size)


def parse_parts(values: Any) -> tuple[tuple[str, str], ...]:
    """Return each replaced component's name and file, from a mapping or from `NAME=FILE` words."""
    pairs = [word.partition("=")[::2] for word in _as_words(values) or ()]
    names = [name for name, _ in pairs]
    for name, file in pairs:
        if not file or names.count(name) > 1:
            raise InputError.about("the component {name!r} needs exactly one file; give $part as NAME=FILE", name=name)
    return tuple(pairs)


@dataclass(frozen=True)
class ModelChoice:
    """The files that make up a model."""

    name: str
    """A Hub id, a folder, a single-file checkpoint or a bundled model."""
    revision: Annotated[str | None, Recorded("A branch, tag or commit on the Hub.")] = None
    variant: Annotated[str | None, Recorded("Which stored weights to read, such as fp16.")] = None
    vae: Annotated[
        str | None, Recorded("Another autoencoder: a file, a diffusers folder or a Hub id.", metavar="VAE")
    ] = None
    base: Annotated[
        str | None,
        Recorded("The model whose configs a single-file checkpoint uses.", metavar="MODEL", unset="recognised"),
    ] = None
    parts: Annotated[
        tuple[tuple[str, str], ...],
        Option(
            "Replace one component, such as text_encoder, with a safetensors or GGUF file.",
            keyword="part",
            given_as=Annotated[Repeatable[str], BeforeValidator(_as_words)],
            parse=parse_parts,
            metavar="NAME=FILE",
        ),
    ] = ()
    controlnets: Annotated[
        tuple[str, ...],
        Option(
            "A ControlNet's file, folder or Hub id.",
            keyword="controlnet",
            given_as=Repeatable[str],
            parse=tuple,
            metavar="MODEL",
        ),
    ] = ()

    @property
    def replaced(self) -> dict[str, str]:
        """The file or folder that replaces each component, whether it was given as a part or as the VAE."""
        return dict(self.parts) | ({VAE: self.vae} if self.vae else {})


ModelKeywords: Any = keywords_of(ModelChoice, without=["controlnet"])
"""The options that every command which opens a model takes."""


def listed_adapters(lora: Any) -> list[Any]:
    """Return a list of LoRAs, given none, one, several, or a mapping from their files to their scales."""
    if isinstance(lora, Mapping):
        return list(lora.items())
    if isinstance(lora, list | tuple) and not is_pair(lora):
        return list(lora)
    return [] if lora is None else [lora]


def lora_option(description: str, *, keyword: str) -> Option:
    """Return an option that takes LoRAs, each with an optional scale."""
    return Option(
        description,
        keyword=keyword,
        given_as=Annotated[list[str | tuple[str, float]], BeforeValidator(listed_adapters)],
        parse=lambda values: tuple(map(AdapterChoice.parse, values)),
        metavar="FILE[:SCALE]",
    )


def _parse_embeddings(values: list[Any]) -> tuple[tuple[str, str], ...]:
    """Return each textual inversion's file and trigger word. An empty word means the file's own, or else its name."""
    embeddings = []
    for value in values:
        path, word = (value, "") if isinstance(value, str) else value
        if not word and not Path(path).exists() and ":" in path:
            path, _, word = path.rpartition(":")
        path = os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises on an unknown ~name
        if not Path(path).is_file():
            raise InputError(f"the embedding {path} does not exist; give FILE or FILE:WORD")
        embeddings.append((path, word))
    return tuple(embeddings)


def _require_lora_folder(path: str) -> str:
    if not Path(path).is_dir():
        raise InputError.about("$loras {path} is not a folder; give the folder that holds the LoRAs", path=path)
    return path


@dataclass(frozen=True)
class LoadOptions:
    """How a model is loaded and run: on which devices, in which precision, and with which LoRAs and scheduler."""

    scheduler: Annotated[
        str | None, Recorded("euler, euler-a, dpmpp-2m-karras, ..., or a diffusers class.", metavar="NAME")
    ] = None
    spacing: Annotated[str | None, Recorded("How the timesteps are spaced.", choices=SPACINGS)] = None
    shift: Annotated[
        float | None,
        Recorded("Fix the shift of a flow model's schedule at this value.", ge=0.01, le=MAX_SHIFT, metavar="S"),
    ] = None
    adapters: Annotated[
        tuple[AdapterChoice, ...],
        lora_option(
            "A LoRA's file, its Hub id, or a training run (also RUN@200 or RUN@best).",
            keyword="lora",
        ),
    ] = ()
    preset: Annotated[
        str | None,
        Recorded("The settings of a few-step model, such as lightning.", metavar="NAME|none", unset="recognised"),
    ] = None
    embeddings: Annotated[
        tuple[tuple[str, str], ...],
        Option(
            "A textual inversion.",
            keyword="embedding",
            given_as=Repeatable[str | tuple[str, str]],
            parse=_parse_embeddings,
            metavar="FILE[:WORD]",
        ),
    ] = ()
    clip_skip: Annotated[
        int | None, Recorded("Which text encoder layer to read: 1 is the last, 2 the one before.", ge=1, metavar="N")
    ] = None
    prompt_syntax: Annotated[str, Recorded("a1111 reads (word:1.3) and BREAK.", choices=PROMPT_SYNTAXES)] = "plain"
    truncate: Annotated[bool, Recorded("Cut a prompt off at the text encoder's limit, as diffusers does.")] = False
    raw_prompts: Annotated[
        bool, Recorded("Use prompts as they are written, without downloading or running a model's prompt upsampler.")
    ] = False
    loras: Annotated[
        str | None,
        Option(
            "A folder of LoRAs, which <lora:name> in a prompt chooses from.", parse=_require_lora_folder, metavar="DIR"
        ),
    ] = None
    split: Annotated[
        Split | None,
        Option(
            "How to divide the work: by the axes tensor, stages, sequence, cfg and data. `none` uses one device.",
            given_as=CommaSeparated,
            parse=Split.parse,
            metavar="AXIS=N,...",
            unset="the planner's choice, with several devices or a memory limit",
        ),
    ] = None
    """None leaves the split to a shard folder or the planner."""
    cuts: Annotated[
        tuple[str, ...],
        Option(
            "The first layer of each stage after the first.",
            given_as=CommaSeparated,
            parse=lambda text: tuple(name.strip() for name in text.split(",") if name),
            metavar="LAYER,...",
            unset="balanced",
        ),
    ] = ()
    device: Annotated[str, Option("auto, cpu, cuda, xpu, mps, npu, ...", given_as=AsText)] = "auto"
    dtype: Annotated[str, Recorded("The precision to compute in.", given_as=AsText, choices=DTYPES)] = "auto"
    engine: Annotated[str, Option("What runs the denoiser.", choices=ENGINES)] = "auto"
    attention_backend: Annotated[
        str | None, Option("The attention back end, by diffusers' name.", metavar="NAME", unset="the best lossless one")
    ] = None
    step_cache: Annotated[
        float | None,
        Recorded(f"Reuse features between steps; try {FAST_STEP_CACHE}. Lossy.", ge=0, metavar="THRESHOLD"),
    ] = None
    fast: Annotated[bool, Option("Use the step cache, and the $quantize that is fastest on the device. Lossy.")] = False
    provider: Annotated[str | None, Option("onnxruntime's execution provider.", metavar="NAME", unset="cpu")] = None
    graphs: Annotated[
        str | None, Option("Stages from `export onnx`, for $engine onnx.", metavar="DIR", unset="cached")
    ] = None
    attention_slice: Annotated[int | None, Option("Compute N attention heads at a time.", ge=1, metavar="N")] = None
    max_memory: Annotated[
        int | None,
        Option(
            "The memory to use on each device, such as 12GiB.",
            given_as=AsText,
            parse=parse_amount,
            metavar="AMOUNT",
            unset="what is free",
        ),
    ] = None
    offload: Annotated[bool, Option("Offload weights to the CPU: all, or only enough to fit $max_memory.")] = False
    vae_tiling: Annotated[bool, Recorded("Decode large images in tiles. Slightly lossy.")] = False
    quantize: Annotated[
        str | None,
        Recorded(
            "Store and multiply the denoiser's weights in 8 bits, or store them in 4. Lossy.", choices=QUANTIZATIONS
        ),
    ] = None
    quantize_text: Annotated[bool, Recorded("Store the text encoders' weights in 8 bits. Lossy.")] = False
    timeout: Annotated[
        float,
        Option(
            "Seconds for which one process waits for another.",
            gt=0,
            le=MAX_TIMEOUT,
            unset=f"{DEFAULT_TIMEOUT:g}",
        ),
    ] = DEFAULT_TIMEOUT

    @classmethod
    def parse(cls, **keywords: Any) -> "LoadOptions":
        """Validate options that are given as `diffloom.load` takes them."""
        return take(cls, LoadKeywords.from_keywords(**keywords).given())

    def ranks_of(self, split: Split, ranks: int | None) -> Split:
        """Return the split without the axes that need no process of their own.

        ONNX stages run in one process, unless the job has a rank for each.
        """
        if self.engine == "onnx" and ranks != split.ranks:
            return replace(split, stages=1)
        return split

    @property
    def torch_device(self) -> str:
        """The device that torch computes on, which is the CPU if onnxruntime runs the denoiser."""
        return "cpu" if self.engine == "onnx" else self.device


LoadKeywords: Any = keywords_of(LoadOptions)
OPTION_NAMES = frozenset(LoadKeywords.model_fields)
"""The keywords of `LoadOptions.parse`, which are also those of `load` and the command's flags."""
