"""The description of a denoiser: how to call it, split it over devices and speed it up."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from diffloom.kernels.attention import Kernel
from diffloom.optimize.fusing import FusedBlock
from diffloom.runtime.interface import DenoiserInterface, Inputs, Wrapper
from diffloom.runtime.stock import Config, Network
from diffloom.spec.components import AdaptedSpec, Condition, paths_of
from diffloom.spec.structure import most_heads, transformer_blocks
from diffloom.split.group import Group
from diffloom.split.stages import Block


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """The facts about a denoiser that are needed to split it over several devices."""

    most_heads: Callable[[Network], int] = most_heads
    """`(denoiser)`: Return the largest number of heads in any attention layer, which limits a split by heads."""
    overflowing_layers: Callable[[Network], list[Network]] = lambda denoiser: []
    """`(denoiser)`: List the row-parallel layers whose outputs may overflow fp16, and which the model then clamps."""
    prediction_width: Callable[[Network], int] | None = None
    """`(denoiser)`: Return the number of output channels.

    A cfg split needs it if the pipeline calls the denoiser once for each guidance branch.
    """
    sequence_by: Literal["tokens", "rows"] | None = None
    """What sequence parallelism divides: the tokens, or whole rows of the image. None means that it is not supported.

    A split by tokens divides the heads during attention, so it needs at least one head for each rank.
    """
    sequence_traffic: Callable[[Network, Sequence[int], int], tuple[float, int]] = lambda denoiser, grid, ranks: (0, 0)
    """`(denoiser, grid, ranks)`: Return how many elements a sequence split sends for one image, and in how many rounds.

    The planner estimates a split's speed from it. `grid` is the result of `LatentSpace.grid`.
    """

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the axes along which the denoiser can be split."""
        sequence = ["sequence"] if self.sequence_by else []
        return "data", "cfg", "stages", *sequence, "tensor"

    def sequence_units(self, grid: Sequence[int]) -> int:
        """Return the largest number of parts into which a sequence split can divide this grid of tokens."""
        return grid[-2] if self.sequence_by == "rows" else math.prod(grid)


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The optimizations that make a denoiser faster without changing its results."""

    set_attention: Callable[[Network, Group, Kernel], None]
    """`(denoiser, sequence_group, kernel)`: Install attention processors that compute attention with this kernel.

    If the group has several ranks, also divide the tokens among them, as with `DividedTokens`.
    """
    wrappers: tuple[Wrapper, ...] = ()
    """Wrappers around the denoiser's `forward` that speed it up on any device, such as by dropping padding."""
    skip_on_cpu: Callable[[Network], list[Wrapper]] = lambda denoiser: []
    """`(denoiser)`: Install the shortcuts that are used only on a CPU, and return those that are wrappers.

    These look at the inputs' values to skip work, which would make a GPU synchronize.
    """
    text_projections: Callable[[Network], list[Network]] = lambda denoiser: []
    """`(denoiser)`: List the layers whose outputs depend only on the text, and so can be cached between steps."""
    read_together: Callable[[Network], list[tuple[str, ...]]] = lambda module: []
    """`(module)`: List the groups of a module's layers, such as Q, K and V, that can be joined into one matmul.

    The module's attention processor must call each group through `project_together`.
    """
    fused_blocks: Mapping[type, FusedBlock] = field(default_factory=dict)
    """For each class of block, a function that replaces its `forward` with fused GPU kernels."""
    dynamic_dims: Mapping[str, int] = field(default_factory=dict)
    """For each argument of a block, the dimension that grows with the prompt, which `torch.compile` keeps dynamic."""
    uncompiled_blocks: tuple[type, ...] = ()
    """The classes of block that are left out when the denoiser is compiled."""


@dataclass(frozen=True, kw_only=True, eq=False)
class DenoiserSpec(AdaptedSpec):
    """The description of the UNet or transformer that runs at every step."""

    adapter_prefixes: tuple[str, ...] = ("lora_unet_", "lora_transformer_", "unet.", "transformer.")
    interface: DenoiserInterface
    """Which arguments of the denoiser's `forward` are the latents, the time and the text."""
    predict: Callable[[Network, Any, Tensor, Condition], Any]
    """`(denoiser, noisy_latents, time, condition)`: Call the denoiser for training, exactly as the pipeline does.

    `time` is σ for a flow model, and otherwise the timestep. `condition` has the text encoders' outputs, and also:

    - `frame`: each image's original height and width, its crop's top and left, and its final height and width.
    - `reference`: the latents of the image to edit, when an edit is trained.
    - `guidance`: the value for a model's guidance embedding, if that is not 1.
    - `first_frame`, and the image encoder's outputs: for an image-to-video model.
    - `fps`: a video's frame rate, on the CPU.
    - `next_time`: the time at which the step ends, when a student is distilled.

    A model with sound takes and returns a pair of latents: the video's and the sound's.
    """
    blank_call: Callable[..., Inputs]
    """`(config, batch_size, height, width)`: Return arguments for `forward` that are zeros of the pipeline's shapes.

    The planner traces the denoiser with them. The sizes are those of the latents. A video model also gets the number
    of latent frames, before the height.
    """
    blocks: Callable[[Network], list[Block]] = transformer_blocks
    """`(denoiser)`: List the blocks between the embeddings and the output layer, in the order in which they run."""
    smallest_blocks: Callable[[Network], list[Network]] | None = None
    """`(denoiser)`: List the modules to offload, checkpoint and compile one by one. The default is `blocks`."""
    parallelism: Parallelism = Parallelism()
    """How the denoiser is split over devices."""
    tuning: Tuning
    """How the denoiser is made faster."""
    noise_levels: Callable[[Config], tuple[float, float]] = lambda index: (0, 1)
    """`(index)`: Return the lowest and highest σ at which this denoiser runs, in a model with several experts."""
    needs_conversion: bool = False
    """Whether diffusers must convert an unquantized single file, because `places` does not find all of its weights."""
    blocks_are_residual: bool = True
    """Whether the blocks add to their input. The step cache then reuses what they added, and not their output."""
    text_in_blocks: Literal["before", "after"] | None = None
    """Where the text's tokens are joined to the image's in the blocks, if their number depends on the batch."""
    modules_without_rows: Callable[[Network], list[Network]] = lambda denoiser: []
    """`(denoiser)`: List the modules whose input's first dimension is not the batch.

    Their layers cannot apply a different LoRA to each batch entry in one call.
    """
    zero_centred_norms: tuple[type, ...] = ()
    """The classes of norm that multiply by 1 plus their weight, and so start at 0 when trained from scratch."""
    conditions_on_host: tuple[str, ...] = ()
    """The entries of the condition that training leaves in CPU memory, because `predict` reads their values."""

    def streamed_blocks(self, network: Network) -> list[str]:
        if self.smallest_blocks:
            return paths_of(network, self.smallest_blocks(network))
        return [block.name for block in self.blocks(network)]

    def quantized_modules(self, network: Network) -> list[str]:
        return list(dict.fromkeys(path.partition(".")[0] for path in self.streamed_blocks(network)))

    def compiled_blocks(self, network: Network) -> list[Network]:
        """Return the blocks that `torch.compile` is applied to."""
        blocks = map(network.get_submodule, self.streamed_blocks(network))
        return [block for block in blocks if not isinstance(block, self.tuning.uncompiled_blocks)]
