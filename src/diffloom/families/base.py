"""What a model family states about itself. Everything else is applied to stock modules from outside."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from diffloom.core.errors import InputError
from diffloom.kernels.attention import Kernel
from diffloom.split.group import Group
from diffloom.split.stages import Layer
from diffloom.split.tensor import TensorSharder
from diffloom.weights.adapters import OriginalNames
from diffloom.weights.source import Source

Condition = dict[str, Tensor]


@dataclass(frozen=True)
class TextEncoder:
    name: str
    tokenizer: str
    encode: Callable[[Any, Any, Sequence[str], Mapping[str, Any]], Condition]
    """From the network, its tokenizer, captions and the model's index, what the pipeline would compute."""
    trainable: bool = False
    kohya_prefix: str = "lora_te"
    most_tokens: int | None = None
    """Where captions are cut off, if not at the tokenizer's own limit."""
    overflows_fp16: bool = False
    divide: Callable[[Any, TensorSharder], None] | None = None
    tune: Callable[[Any], None] | None = None


@dataclass(frozen=True)
class Geometry:
    """In pixels."""

    native_side: int
    multiple: int
    """What the stock pipeline needs each side to be a multiple of."""
    stride: int
    """The pixels per position at the denoiser's coarsest level."""
    latent_pixels: int
    """The pixels per position of the latents."""


@dataclass(frozen=True)
class Guidance:
    """A user's wishes. None leaves the pipeline's default."""

    scale: float | None = None
    negative: str | None = None
    true_cfg: float | None = None


class Family(ABC):
    title: ClassVar[str]
    pipeline: ClassVar[str]
    denoiser: ClassVar[str]
    text_encoders: ClassVar[tuple[TextEncoder, ...]]
    lora_targets: ClassVar[tuple[str, ...]]
    kohya_prefix: ClassVar[str] = "lora_unet"
    kohya_uses_original_names: ClassVar[bool] = True
    is_flow: ClassVar[bool] = False
    shifts_by_size: ClassVar[bool] = False
    """Whether the pipeline always hands its scheduler a shift, computed from the picture's size."""
    axes: ClassVar[tuple[str, ...]] = ("data", "cfg", "stages", "tensor")
    unbatched_inputs: ClassVar[tuple[str, ...]] = ()
    fixed_arguments: ClassVar[Mapping[str, Any]] = {}
    deep_layers_are_residual: ClassVar[bool] = True

    @property
    def components(self) -> list[str]:
        """What it takes to draw from a prompt."""
        text = [name for encoder in self.text_encoders for name in (encoder.name, encoder.tokenizer)]
        return [self.denoiser, "vae", "scheduler", *text]

    def latent_channels(self, config: Mapping[str, Any]) -> int:
        """What a denoiser with this config needs of its autoencoder."""
        return config["in_channels"]

    @abstractmethod
    def geometry(self, source: Source) -> Geometry: ...

    @abstractmethod
    def recognises_adapter(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether an adapter's keys, with dots as underscores, look like this family's."""

    def original_names(self, denoiser: Any) -> OriginalNames:
        """The layers' names in the model's original code, if adapters use them."""
        return {}

    def guidance_arguments(self, guidance: Guidance) -> dict[str, Any]:
        if guidance.true_cfg is not None:
            raise InputError(f"{self.title} always runs both guidance branches; use --guidance, not --true-cfg")
        return {"guidance_scale": guidance.scale, "negative_prompt": guidance.negative}

    def runs_both_branches(self, source: Source, arguments: Mapping[str, Any]) -> bool:
        return arguments["guidance_scale"] > 1

    def vae_overflows_fp16(self, source: Source) -> bool:
        return bool(source.config_of("vae").get("force_upcast", True))

    # Training

    @abstractmethod
    def encode_image(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and deviation, in the denoiser's scale."""

    @abstractmethod
    def predict(self, denoiser: Any, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
        """Call the denoiser as the pipeline does. `time` is σ for a flow, else the timestep's number.

        Beside the text encoders' outputs, `condition` has `frame`: each picture's original height and
        width, its crop's top and left, and its final height and width.
        """

    @abstractmethod
    def pipeline_embeds(self, condition: Condition) -> Condition:
        """The text encoders' outputs, under the names by which the pipeline takes them."""

    def flow_shift(self, scheduler_config: Mapping[str, Any], latent_shape: torch.Size) -> float:
        """How far sampling shifts σ towards noise."""
        return float(scheduler_config.get("flow_shift", scheduler_config.get("shift", 1.0)))

    # Speed and splits

    @abstractmethod
    def tune(self, denoiser: Any, sequence: Group, device: torch.device, kernel: Kernel) -> None:
        """Install the attention processors, and the sequence split if the group has several ranks."""

    def skip_needless_work(self, denoiser: Any, device: torch.device) -> None:  # noqa: B027
        """Install the exact savings that depend on the inputs' values, which an exported graph cannot have."""

    @abstractmethod
    def blank_call(self, config: Any, rows: int, height: int, width: int) -> dict[str, Any]:
        """Zeros shaped like the pipeline's arguments to the denoiser, for latents of this size."""

    @abstractmethod
    def divide(self, denoiser: Any, sharder: TensorSharder) -> None:
        """Apply the tensor axis."""

    @abstractmethod
    def most_heads(self, denoiser: Any) -> int: ...

    @abstractmethod
    def layers(self, denoiser: Any) -> list[Layer]:
        """What the stages axis distributes, in the order in which it runs."""

    def blocks(self, denoiser: Any) -> list[str]:
        """The modules between the embeddings and the output, which do nearly all the work."""
        return [layer.name for layer in self.layers(denoiser)]

    def transformer_blocks(self, denoiser: Any) -> list[Any]:
        return [denoiser.get_submodule(name) for name in self.blocks(denoiser)]

    def deep_layers(self, denoiser: Any) -> list[Layer]:
        """What the step cache may skip."""
        return self.layers(denoiser)

    def sequence_traffic(self, denoiser: Any, rows: int, columns: int, ranks: int) -> tuple[float, int]:
        """The elements that the sequence axis sends for one picture's grid of tokens, and in how many exchanges."""
        return 0, 0

    def sequence_limit(self, denoiser: Any, tensor: int) -> int | None:
        """The largest sequence degree that the heads allow, if they limit it."""
        return None

    def sequence_units(self, rows: int, columns: int) -> int:
        """Into how many parts the sequence axis can divide a grid of tokens."""
        return rows * columns
