"""The network that runs at every step: how it is called, divided and tuned."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from diffloom.kernels.attention import Kernel
from diffloom.optimize.fusing import FusedBlock
from diffloom.runtime.interface import DenoiserInterface, Inputs, Wrapper
from diffloom.runtime.stock import Config, Network
from diffloom.spec.components import AdaptedSpec, Condition, paths_of
from diffloom.split.group import Group
from diffloom.split.stages import Block


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """What the axes of a split must know of a denoiser."""

    most_heads: Callable[[Network], int]
    overflowing_layers: Callable[[Network], list[Network]] = lambda denoiser: []
    """Lists the row-parallel layers whose results may overflow fp16, and which the model then clamps."""
    prediction_width: Callable[[Network], int] | None = None
    """Returns the number of output channels. The cfg axis needs it if each guidance branch has a call of its own."""
    sequence_by: Literal["tokens", "rows"] | None = None
    """What the sequence axis divides. Tokens are traded for heads in attention, so the heads limit that kind."""
    sequence_traffic: Callable[[Network, Sequence[int], int], tuple[float, int]] = lambda denoiser, grid, ranks: (0, 0)
    """Returns the elements that the sequence axis sends for one grid of tokens, and the number of exchanges."""

    @property
    def axes(self) -> tuple[str, ...]:
        return "data", "cfg", "stages", *["sequence"] * bool(self.sequence_by), "tensor"

    def sequence_units(self, grid: Sequence[int]) -> int:
        """Return into how many parts the sequence axis can divide a grid of tokens."""
        return grid[-2] if self.sequence_by == "rows" else math.prod(grid)


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """What makes a denoiser faster without changing its results."""

    set_attention: Callable[[Network, Group, Kernel], None]
    """Installs the attention processors, and the sequence split if the group has several ranks."""
    wrappers: tuple[Wrapper, ...] = ()
    """The wrappers that speed up the denoiser on any device."""
    skip_on_cpu: Callable[[Network], list[Wrapper]] = lambda denoiser: []
    """Installs the shortcuts that read the inputs' values, for which an accelerator would have to wait."""
    text_projections: Callable[[Network], list[Network]] = lambda denoiser: []
    """Lists the layers whose results depend on the text alone, and so are the same at every step."""
    read_together: Callable[[Network], list[tuple[str, ...]]] = lambda module: []
    """Lists the groups of a module's layers that its processor hands to `project_together`."""
    fused_blocks: Mapping[type, FusedBlock] = field(default_factory=dict)
    """Maps classes of block to their versions for a GPU's fused kernels."""
    dynamic_dims: Mapping[str, int] = field(default_factory=dict)
    """Maps each argument of a block to its text-length dimension."""
    uncompiled_blocks: tuple[type, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class DenoiserSpec(AdaptedSpec):
    adapter_prefixes: tuple[str, ...] = ("lora_unet_", "lora_transformer_", "unet.", "transformer.")
    interface: DenoiserInterface
    predict: Callable[[Network, Tensor, Tensor, Condition], Tensor]
    """Calls the denoiser on noisy latents as the pipeline does. The time is σ for a flow, else the timestep.

    Beside the text encoders' outputs, the condition has `frame`: each image's original height and width, its
    crop's top and left, and its final height and width. To learn an edit, it has the `reference`'s latents too.
    It has `guidance` if a model that embeds one is to be told another than 1. A model that can only animate a
    image gets the `first_frame` and the outputs of its image encoder.
    """
    blank_call: Callable[..., Inputs]
    """Returns zeros shaped like the pipeline's arguments, from the config, the rows and the sides of the latents."""
    blocks: Callable[[Network], list[Block]]
    """Lists the modules between the embeddings and the output, in the order in which they run."""
    smallest_blocks: Callable[[Network], list[Network]] | None = None
    """Lists the modules that are streamed, recomputed and compiled one at a time, if they are parts of `blocks`."""
    parallelism: Parallelism
    tuning: Tuning
    noise_levels: Callable[[Config], tuple[float, float]] = lambda index: (0, 1)
    """Returns the least and the greatest σ at which this expert runs, from the model's index."""
    needs_conversion: bool = False
    """Whether `places` misses some weights of an unquantized single file, which diffusers must then convert."""
    blocks_are_residual: bool = True
    """Whether the blocks add to their input, so that the step cache can reuse what they add."""
    text_in_blocks: Literal["before", "after"] | None = None
    """Where the text's tokens stand beside the image's in the blocks, if their number depends on the batch."""
    modules_without_rows: Callable[[Network], list[Network]] = lambda denoiser: []
    """Lists the modules whose layers see the tokens of all rows as one batch."""
    zero_centred_norms: tuple[type, ...] = ()
    """The classes of norms that multiply by 1 plus their weight."""
    conditions_on_host: tuple[str, ...] = ()
    """The conditions that `predict` reads on the host, where training therefore leaves them."""

    def streamed_blocks(self, network: Network) -> list[str]:
        if self.smallest_blocks:
            return paths_of(network, self.smallest_blocks(network))
        return [block.name for block in self.blocks(network)]

    def quantized_modules(self, network: Network) -> list[str]:
        return list(dict.fromkeys(path.partition(".")[0] for path in self.streamed_blocks(network)))

    def compiled_blocks(self, network: Network) -> list[Network]:
        blocks = map(network.get_submodule, self.streamed_blocks(network))
        return [block for block in blocks if not isinstance(block, self.tuning.uncompiled_blocks)]
