"""What trial calls have shown of a model, as plain data that can be cached."""

from dataclasses import dataclass
from typing import Literal

from diffloom.families.derived.dataflow import BlockFacts
from diffloom.families.derived.trial import Conventions


@dataclass(frozen=True)
class NetworkFacts:
    """How a pipeline uses one network."""

    runs_through_entries: bool
    """Whether its weights are used only within its `forward`, `encode` or `decode`, so that one rank can run it."""
    read_directly: tuple[str, ...]
    unread: tuple[str, ...]


@dataclass(frozen=True)
class TextFacts:
    """How a text encoder gets the prompt."""

    tokenizer: str
    room: int | None
    """The number of a prompt's own tokens at which the pipeline cuts it off, or None if it never does."""


@dataclass(frozen=True)
class DenoiserFacts:
    """How a pipeline calls its denoisers."""

    names: tuple[str, ...]
    latents: str
    """The argument for the noisy latents."""
    branches: Literal["batch", "calls"]
    by_entry: tuple[tuple[str, ...], tuple[str, ...]] | None
    """The tensors and the lists that have a value for each batch entry, or None if a batch cannot be divided."""
    blocks: tuple[BlockFacts, ...]
    """The blocks at which stages may start. It is empty if the denoiser cannot be cut."""


@dataclass(frozen=True)
class OutputFacts:
    """What a pipeline generates."""

    size: tuple[int, int]
    """The default width and height."""
    multiple: int
    is_size_free: bool
    """Whether the pipeline has been seen to follow sizes far from its default. Some scale every size to one area."""
    factor: int
    frames: int | None
    """The default number of frames, or None for an image."""
    temporal_factor: int | None
    fps: int | None
    sample_rate: int | None
    """The samples per second of a video's sound, or None if it is silent."""


@dataclass(frozen=True)
class Facts:
    """All that is derived about a model that has no family."""

    conventions: Conventions
    defaults: dict[str, float | None]
    """The pipeline's default for each of the arguments that a request can set."""
    steps: int
    """The default number of steps."""
    per_step_arguments: tuple[str, ...]
    networks: dict[str, NetworkFacts]
    text_encoders: dict[str, TextFacts]
    autoencoder: str | None
    denoiser: DenoiserFacts
    output: OutputFacts
