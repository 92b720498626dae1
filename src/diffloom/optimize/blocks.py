"""Fused versions of diffusers' ResNet and upsampling blocks. A block with unusual options runs the stock code."""

import torch
import torch.nn.functional as F
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from diffloom.kernels.cpu import library, norms
from diffloom.kernels.cpu import matmul as cpp
from diffloom.kernels.matmul import is_3x3
from diffloom.layers.layer import is_plain, may_bypass
from diffloom.runtime.stock import Network


class FusedResnetBlock2D(ResnetBlock2D):
    """A ResNet block for CPUs, which runs each group norm and its SiLU as one kernel."""

    def forward(self, input_tensor: Tensor, temb: Tensor | None) -> Tensor:
        if torch.is_grad_enabled() or not library.supports(input_tensor) or not self._is_usual():
            return super().forward(input_tensor, temb)
        hidden = self.conv1(self._normalise_and_activate(self.norm1, input_tensor))
        if self.time_emb_proj is not None:
            hidden += self.time_emb_proj(self.nonlinearity(temb))[:, :, None, None]
        hidden = self.conv2(self._normalise_and_activate(self.norm2, hidden))
        return hidden.add_(input_tensor if self.conv_shortcut is None else self.conv_shortcut(input_tensor))

    def _is_usual(self) -> bool:
        adds_time = self.time_embedding_norm == "default" or self.time_emb_proj is None
        has_extras = self.up or self.down or self.skip_time_act or self.training or self.output_scale_factor != 1
        return adds_time and not has_extras

    def _normalise_and_activate(self, norm: Network, image: Tensor) -> Tensor:
        is_fusable = may_bypass(norm, nn.GroupNorm) and may_bypass(self.nonlinearity, nn.SiLU) and norm.affine
        if is_fusable and norms.supports(image, image.shape[1], norm.weight, norm.bias):
            return norms.group_norm_and_silu(image, norm)
        return self.nonlinearity(norm(image))


class TransposingResnetBlock2D(FusedResnetBlock2D):
    """A ResNet block for CUDA, which changes the memory layout without extra copies.

    Convolutions want channels last, and group norms want them first. Each operation between the two writes its result
    in the layout that comes next.
    """

    def forward(self, input_tensor: Tensor, temb: Tensor | None) -> Tensor:
        is_bare = may_bypass(self.nonlinearity, nn.SiLU) and not torch.compiler.is_compiling()
        if not is_bare or not self._is_usual():
            return ResnetBlock2D.forward(self, input_tensor, temb)
        hidden = self.conv1(_silu_to_channels_last(self.norm1(input_tensor)))
        if self.time_emb_proj is not None and temb is not None:
            time = self.time_emb_proj(F.silu(temb))[:, :, None, None]
            hidden = torch.add(hidden, time, out=torch.empty_like(hidden, memory_format=torch.contiguous_format))
        hidden = self.conv2(_silu_to_channels_last(self.norm2(hidden)))
        return hidden.add_(input_tensor if self.conv_shortcut is None else self.conv_shortcut(input_tensor))


def _silu_to_channels_last(image: Tensor) -> Tensor:
    return torch.ops.aten.silu.out(image, out=torch.empty_like(image, memory_format=torch.channels_last))


def may_merge(layer: Network, image: Tensor) -> bool:
    """Return whether the C++ kernel can run a convolution and the 2x upsampling before it as one operation."""
    if not is_plain(layer):
        return False
    weight = layer.weight
    return cpp.supports(image, weight, layer.bias) and is_3x3(layer) and weight.stride(1) == layer.stride[0] == 1


class FusedUpsample2D(Upsample2D):
    """An upsampler for CPUs, which convolves without first storing the enlarged image."""

    def forward(self, image: Tensor, output_size: object = None) -> Tensor:
        doubles = self.interpolate and self.norm is None and output_size is None
        if doubles and hasattr(self, "conv") and may_merge(self.conv, image):
            return cpp.convolve(image, self.conv.weight, self.conv.bias, doubles=True)
        return super().forward(image, output_size)


TUNED: dict[type, type] = {ResnetBlock2D: FusedResnetBlock2D, Upsample2D: FusedUpsample2D}
