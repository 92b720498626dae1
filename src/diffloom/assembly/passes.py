"""The transformations, called passes, that speed up a loaded denoiser and split its work across ranks.

`Plan.passes` sets their order.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from diffloom.assembly.plan import LOADING_PASSES, Plan
from diffloom.kernels.attention import Kernel
from diffloom.layers.adapters.switchable import RowsApart
from diffloom.optimize.compile import CompiledBlocks
from diffloom.optimize.fusing import fuse_blocks
from diffloom.optimize.offload import Streamer
from diffloom.optimize.precision import Cast
from diffloom.optimize.replay import Replay, ServerReplay
from diffloom.optimize.step_cache import StepCache
from diffloom.optimize.text_cache import TextCache
from diffloom.runtime.interface import Forward, Inputs, Wrapper
from diffloom.runtime.stock import Network
from diffloom.spec import DenoiserSpec
from diffloom.split.batch import DivideBranches, SplitBatch
from diffloom.split.lead import FollowLead
from diffloom.split.mesh import Mesh
from diffloom.split.stages import Block, Stages
from diffloom.split.tensor import sum_with_headroom

BatchingHook = Callable[[str, Forward, Inputs], Tensor]
"""A wrapper that lets several pipeline calls share a denoiser's runs. Its first argument is the denoiser's name."""


@dataclass(kw_only=True, repr=False, eq=False)
class DenoiserPasses:
    """The transformations (passes) that can be applied to a loaded denoiser, with a method for each in `Plan.passes`.

    A pass changes the denoiser's blocks, or adds a wrapper around its `forward`, or does both.
    """

    spec: DenoiserSpec
    denoiser: Network
    plan: Plan
    mesh: Mesh
    device: torch.device
    attend: Kernel
    streamer: Streamer | None
    blocks: list[Block]
    """The denoiser's blocks. They are listed only if there are stages or a step cache."""
    cuts: tuple[str, ...]
    must_compile: bool
    """Whether the user asked for compiling, so that a failure to compile is an error."""
    batching_hook: BatchingHook | None
    run_onnx: Wrapper | None
    """The wrapper that runs the ONNX stages in the denoiser's place."""

    compiled: CompiledBlocks | None = None
    replay: Replay | None = None
    _wrappers: list[Wrapper] = field(default_factory=list)
    """The wrappers for the denoiser's `forward`, innermost first."""

    def apply(self) -> None:
        """Apply the plan's passes in order. `denoiser.forward.wrappers` then shows the wrappers, outermost first."""
        for name in self.plan.passes[len(LOADING_PASSES) :]:
            getattr(self, name)()
        self.spec.interface.wrap(self.denoiser, reversed(self._wrappers))

    def fuse(self) -> None:
        """Install the family's fused blocks, if the device has kernels for them, and diffloom's attention."""
        fuse_blocks(
            self.denoiser, self.spec.tuning.fused_blocks, self.device, self.plan.components[self.spec.name].dtype
        )
        self.spec.tuning.set_attention(self.denoiser, self.mesh.sequence, self.attend)

    def protect_sums(self) -> None:
        """Keep the partial results of tensor-parallel layers from overflowing in fp16."""
        if self.plan.components[self.spec.name].dtype == torch.float16:
            for layer in self.spec.parallelism.overflowing_layers(self.denoiser):
                sum_with_headroom(layer)

    def compile(self) -> None:
        """Compile the blocks with `torch.compile`."""
        self.compiled = CompiledBlocks(
            self.spec.compiled_blocks(self.denoiser),
            self.spec.tuning.dynamic_dims,
            read_together=self.spec.tuning.read_together,
            is_required=self.must_compile,
            is_whole=not self.plan.is_derived,
        )

    def offload(self) -> None:
        """Fetch each block's offloaded weights when the block runs."""
        if self.streamer:
            self.streamer.install()

    def onnx(self) -> None:
        """Run the exported ONNX stages instead of the denoiser."""
        assert self.run_onnx
        self._wrappers.append(self.run_onnx)

    def graph(self) -> None:
        """Record steps as CUDA graphs and replay them."""
        if self.plan.is_server:
            self.replay = ServerReplay(self.denoiser, self.spec.interface)
        else:
            self.replay = Replay(self.denoiser, self.spec.interface, self.streamer)
        self._wrappers.append(self.replay)

    def per_prompt_loras(self) -> None:
        """Make the denoiser run batch entries one at a time when a layer cannot apply a different LoRA to each."""
        modules = self.spec.modules_without_rows(self.denoiser)
        self._wrappers.append(RowsApart(self.spec.interface, self.denoiser, modules))

    def split_stages(self) -> None:
        """Run only this rank's blocks, and pass the activations on to the next stage."""
        self._wrappers.append(Stages(self.denoiser, self.spec.interface, self.blocks, self.cuts, self.mesh.stages))

    def split_batch(self) -> None:
        """Divide the denoiser's batch between the ranks.

        All ranks that share one copy of the model first receive the inputs of the first of them.
        """
        interface = self.spec.interface
        group = self.mesh.data if interface.branches == "calls" else self.mesh.batch
        if group.size > 1 and interface.is_divisible:
            self._wrappers.append(SplitBatch(interface, group))
        if self.mesh.replica.size > 1:
            self._wrappers.append(FollowLead(interface, self.mesh.replica))

    def cast(self) -> None:
        """Cast the inputs to the denoiser's dtype, and the prediction to fp32."""
        self._wrappers.append(Cast(self.spec.interface, self.denoiser))

    def text_cache(self) -> None:
        """Compute cross-attention's keys and values once for each call, and install the family's CPU optimizations."""
        if self.device.type == "cpu":
            self._wrappers += reversed(self.spec.tuning.skip_on_cpu(self.denoiser))
        self._wrappers.append(TextCache(self.spec.interface, self.spec.tuning.text_projections(self.denoiser)))

    def family(self) -> None:
        """Wrap the denoiser's `forward` in the wrappers that are specific to its architecture."""
        self._wrappers += reversed(self.spec.tuning.wrappers)

    def batch_requests(self) -> None:
        """Let the server join the denoiser runs of several requests into one batch."""
        assert self.batching_hook
        self._wrappers.append(functools.partial(self.batching_hook, self.spec.name))

    def step_cache(self) -> None:
        """Reuse the deep blocks' features in the steps where they barely change."""
        assert self.plan.step_cache
        skippable = [block for block in self.blocks if block.may_be_skipped]
        cache = StepCache(
            self.spec.interface,
            [(self.denoiser.get_submodule(block.name), block.stand_in) for block in skippable],
            self.plan.step_cache,
            is_residual=self.spec.blocks_are_residual,
            text_is_last=self.spec.text_in_blocks == "after",
            agree=self.mesh.replica.broadcast_object,
        )
        self._wrappers.append(cache)

    def split_guidance(self) -> None:
        """Run the two guidance branches on different ranks, if the pipeline calls the denoiser once for each."""
        if self.spec.interface.branches == "calls":
            assert self.spec.parallelism.prediction_width
            width = self.spec.parallelism.prediction_width(self.denoiser)
            self._wrappers.append(DivideBranches(self.spec.interface, self.mesh.cfg, width))
