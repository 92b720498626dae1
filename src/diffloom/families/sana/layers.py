"""Faster versions of Sana's layers, and its sequence parallelism."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_dc import DCDownBlock2d, DCUpBlock2d, ResBlock
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers.sana_transformer import GLUMBConv
from torch import Tensor, nn

from diffloom.families.shared.fused_blocks import LARGEST_FP16
from diffloom.kernels.cpu import depthwise, library, linear_attention, matmul, norms
from diffloom.layers.layer import is_plain, may_bypass
from diffloom.optimize.activations import gated
from diffloom.optimize.blocks import may_merge
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Group, Network
from diffloom.spec.parts.attention import project, project_out
from diffloom.split.sequence import add_border_rows, drop_border_rows, require_enough


class LinearAttention:
    """The processor for Sana's ReLU linear attention (Xie et al. 2024), computed in fp32."""

    def __init__(self, sum_over_ranks: Callable[[Tensor], Tensor], *, always_clamps: bool = False) -> None:
        self._sum_over_ranks = sum_over_ranks
        self._always_clamps = always_clamps

    def _project_out(self, attn: Network, attended: Tensor) -> Tensor:
        output = project_out(attn, attended)
        return (
            output.clamp(-LARGEST_FP16, LARGEST_FP16)
            if self._always_clamps or output.dtype == torch.float16
            else output
        )

    def __call__(
        self,
        attn: Network,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        query, key, value = project(attn, hidden_states, encoder_hidden_states)
        if linear_attention.supports(query, key, value):
            return self._project_out(attn, linear_attention.attend(query, key, value, self._sum_over_ranks))
        query, key, value = (
            tensor.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format)
            for tensor in (query, key, value)
        )
        with torch.autocast(query.device.type, enabled=False):  # Sums over all tokens overflow fp16.
            key = key.relu().transpose(2, 3)
            # The state is summed in the C++ kernel's layout, since other ranks may be running that kernel.
            state = self._sum_over_ranks(torch.cat([key @ value, key.sum(-1).unsqueeze(-2)], -2))
            weighted = query.relu() @ torch.cat([state[..., :-1, :], state[..., -1:, :].transpose(2, 3)], -1)
            attended = weighted[..., :-1] / (weighted[..., -1:] + 1e-15)
        return self._project_out(
            attn, attended.transpose(1, 2).to(hidden_states.dtype, memory_format=torch.contiguous_format)
        )


class TunedGLUMBConv(GLUMBConv):
    """Sana's gated convolution, kept in channels-last layout. Its gradient would otherwise be slow to convert."""

    def forward(self, image: Tensor) -> Tensor:
        wide = self.conv_inverted(image)
        depth = self.conv_depth
        is_fusable = is_plain(depth) and may_bypass(self.nonlinearity, nn.SiLU)
        if is_fusable and library.supports(wide, depth.weight, depth.bias):
            output = self.conv_point(depthwise.mix_and_gate(wide, depth.weight, depth.bias))
        else:
            output = self.conv_point(gated(depth(self.nonlinearity(wide)).movedim(1, -1), "silu").movedim(-1, 1))
        if self.norm_type == "rms_norm":
            output = self.norm(output.movedim(1, -1)).movedim(-1, 1)
        return output + image if self.residual_connection else output


class MergedDCUpBlock2d(DCUpBlock2d):
    """The autoencoder's upsampling block, with the upsampling merged into its convolution."""

    def forward(self, image: Tensor) -> Tensor:
        doubles = self.interpolate and self.interpolation_mode == "nearest" and self.factor == 2
        if not doubles or not may_merge(self.conv, image):
            return super().forward(image)
        output = matmul.convolve(image, self.conv.weight, self.conv.bias, doubles=True)
        if self.shortcut and 4 % self.repeats:
            output += F.pixel_shuffle(image.repeat_interleave(self.repeats, 1), 2)
        elif self.shortcut:  # The same shortcut, without its two large intermediate tensors.
            for phase in range(4):
                output[:, :, phase // 2 :: 2, phase % 2 :: 2] += image[:, phase // self.repeats :: 4 // self.repeats]
        return output


class PooledDCDownBlock2d(DCDownBlock2d):
    """The autoencoder's downsampling block, with its shortcut computed by pooling, which keeps the channels last."""

    def forward(self, image: Tensor) -> Tensor:
        if self.downsample or not self.shortcut or self.group_size not in (2, 4):
            return super().forward(image)
        pooled = F.avg_pool2d(image, (self.group_size // 2, 2)).movedim(1, -1)
        rows = pooled.unflatten(1, (-1, 4 // self.group_size)).movedim(2, -1)
        return self.conv(image) + rows.flatten(3).movedim(-1, 1)


class InPlaceResBlock(ResBlock):
    """The autoencoder's residual block, with its norm and its addition done in place."""

    def forward(self, image: Tensor) -> Tensor:
        norm: Any = self.norm
        is_fusable = may_bypass(norm, RMSNorm) and not torch.is_autocast_enabled("cpu")
        if not is_fusable or not norms.supports(image, norm.dim[0], norm.weight, norm.bias):
            return super().forward(image)
        pixels = self.conv2(self.nonlinearity(self.conv1(image))).movedim(1, -1)
        return norms.rms_norm_in_place(pixels, norm.weight, norm.bias, norm.eps).movedim(-1, 1).add_(image)


TUNED: dict[type, type] = {
    GLUMBConv: TunedGLUMBConv,
    DCUpBlock2d: MergedDCUpBlock2d,
    DCDownBlock2d: PooledDCDownBlock2d,
    ResBlock: InPlaceResBlock,
}


class RowSplit:
    """Sana's sequence parallelism, in which each rank computes a band of whole rows of the image.

    The constructor installs its hooks, which reach from the patch embedding to the output layer.
    """

    def __init__(self, denoiser: Network, group: Group) -> None:
        self._group = group
        self._patch = denoiser.config.patch_size
        wrap(denoiser, "forward", self._with_own_control)
        denoiser.patch_embed.register_forward_hook(self._own_band)
        for block in denoiser.transformer_blocks:
            block.register_forward_pre_hook(self._band_height)
            block.ff.conv_depth.register_forward_pre_hook(functools.partial(add_border_rows, group))
            block.ff.conv_depth.register_forward_hook(functools.partial(drop_border_rows, group))
        denoiser.proj_out.register_forward_hook(self._all_bands)

    def _with_own_control(self, forward: Any, /, **inputs: Any) -> Any:
        """Cut a ControlNet's residuals to this rank's band of rows."""
        if samples := inputs.get("controlnet_block_samples"):
            height = inputs["hidden_states"].shape[2] // self._patch
            bands = (self._group.own_part(sample.unflatten(1, (height, -1)), 1) for sample in samples)
            inputs["controlnet_block_samples"] = [band.flatten(1, 2) for band in bands]
        return forward(**inputs)

    def _own_band(self, module: Network, args: Any, tokens: Tensor) -> Tensor:
        height, width = (side // self._patch for side in args[0].shape[2:])
        require_enough(height, "token rows", self._group.size)
        self._lengths = [rows * width for rows in self._group.lengths(height)]
        return self._group.own_part(tokens.unflatten(1, (height, width)), 1).flatten(1, 2)

    def _band_height(self, module: Network, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Replace the image's height in a block's arguments with the height of this rank's band."""
        *others, height, width = args
        return (*others, len(self._group.share(height)), width)

    def _all_bands(self, module: Network, args: object, band: Tensor) -> Tensor:
        return self._group.concatenate(band, 1, self._lengths)
