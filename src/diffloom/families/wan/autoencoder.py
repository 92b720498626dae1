"""Wan's causal video autoencoder, with faster layers and a decoder that needs less memory and can use several ranks."""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import (
    WanCausalConv3d,
    WanResidualBlock,
    WanRMS_norm,
    WanUpsample,
    unpatchify,
)
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor

from diffloom.device.memory import HOST
from diffloom.families.shared.joint import replace_class
from diffloom.families.shared.qwen_autoencoder import QWEN_VAE, encode_video
from diffloom.kernels.cpu import matmul, norms
from diffloom.runtime import calls
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Config, Group, Network, Place

_RESIDUAL = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}
_NESTED = re.compile(r"(\w+)\.(down|up)samples\.(\d+)\.\2samples\.(\d+)\.(residual\.\d|\w+)(.*)")


class FrameConv3d(WanCausalConv3d):
    """A causal 3D convolution that runs on a CPU as a 2D one over three frames' channels, which has faster kernels."""

    def forward(self, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
        if self.kernel_size == (1, 1, 1):
            return F.linear(x.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)
        if self.kernel_size != (3, 3, 3) or torch.is_grad_enabled() or x.shape[1] % 2 or not x.is_cpu:
            return super().forward(x, cache_x)
        weight = self.weight.permute(0, 3, 4, 2, 1).flatten(3).movedim(-1, 1)
        frames = [*(() if cache_x is None else cache_x.unbind(2)), *x.unbind(2)]
        # Zeros stand in for the frames before the first.
        frames[:0] = [torch.zeros_like(frames[0])] * (x.shape[2] + 2 - len(frames))
        batch_size, channels, count, height, width = x.shape
        stacks = x.new_empty(batch_size, count, height, width, 3, channels)
        for index in range(3 * count):  # Each output frame gets the channels of its three input frames.
            stacks[:, index // 3, :, :, index % 3] = frames[index // 3 + index % 3].movedim(1, -1)
        images = stacks.flatten(0, 1).flatten(3).movedim(-1, 1)
        if matmul.supports(images, weight, self.bias):
            result = matmul.convolve_padded(images, weight, self.bias)
        else:
            result = F.conv2d(images, weight, self.bias, padding=1)
        return result.unflatten(0, (batch_size, count)).transpose(1, 2)


class NormByKernel(Network):
    """A mixin for Wan's RMS norm over the channels, which uses diffloom's C++ kernel where that can run."""

    def forward(self, x: Tensor) -> Tensor:
        gain = self.gamma.flatten()
        width = x.shape[1]
        if not norms.supports(x, width, gain):
            return super().forward(x)
        return norms.rms_norm(x.movedim(1, -1), gain, None, 1e-24 / width, None).movedim(-1, 1)


class UpsampleWithoutCast(Network):
    """A mixin for Wan's nearest-neighbour upsampling, without the stock layer's needless cast to fp32."""

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x.contiguous(memory_format=torch.channels_last) if x.is_cpu else x, scale_factor=2)


class ChannelNorm(NormByKernel, WanRMS_norm):
    """Wan's RMS norm with the C++ kernel."""


class Upsample(UpsampleWithoutCast, WanUpsample):
    """Wan's upsampling without the cast."""


class ResidualBlock(WanResidualBlock):
    """Wan's residual block, with its cached frames kept channels-last. The stock block's layout is slow to convert."""

    def forward(self, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Tensor:
        if feat_cache is None or torch.is_grad_enabled():
            return super().forward(x, feat_cache, feat_idx)
        states = x
        for norm, layer in ((self.norm1, self.conv1), (self.norm2, self.conv2)):
            states = _convolve_with_cache(layer, F.silu(norm(states), inplace=True), feat_cache, feat_idx)
        return states.add_(self.conv_shortcut(x))


TUNED_ON_A_CPU: dict[type, type] = {
    WanCausalConv3d: FrameConv3d,
    WanRMS_norm: ChannelNorm,
    WanResidualBlock: ResidualBlock,
}


def _convolve_with_cache(layer: Network, states: Tensor, cache: list[Any], index: list[int]) -> Tensor:
    """Run a causal convolution with its last two input frames from the cache's next slot, and update that slot."""
    before = cache[index[0]]
    earlier = [] if before is None or states.shape[2] > 1 else [before.movedim(1, -1)[:, -1:]]
    cache[index[0]] = torch.cat([*earlier, states.movedim(1, -1)[:, -2:]], 1).movedim(-1, 1)
    index[0] += 1
    return layer(states, before)


class _Band:
    """The band of each frame's rows that one rank decodes.

    The rank also computes as many rows around the band as the remaining convolutions reach, so ranks exchange only
    finished rows.
    """

    def __init__(self, decoder: Network, group: Group, height: int) -> None:
        own = group.share(height)
        blocks = decoder.up_blocks
        scale = 2 ** (len(blocks) - 1)
        self.lengths = [scale * rows for rows in group.lengths(height)]
        needed = [range(own.start * scale, own.stop * scale)]
        for level in reversed(range(len(blocks))):
            # One convolution follows the block's own: that of its upsampler, or the decoder's last.
            upsampling = 2 if level < len(blocks) - 1 else 1
            start = (needed[0].start - 1) // upsampling
            stop = math.ceil((needed[0].stop + 1) / upsampling)
            reach = 2 * len(blocks[level].resnets)
            needed.insert(0, range(max(0, start - reach), min(height * 2**level, stop + reach)))
        # Each level's rows are counted from the first row that the level before it has kept.
        firsts = [0, *(rows.start * 2 for rows in needed[:-2]), needed[-2].start]
        self._rows = [slice(rows.start - first, rows.stop - first) for rows, first in zip(needed, firsts, strict=True)]

    def cut(self, level: int, states: Tensor) -> Tensor:
        """Crop feature maps to the rows that this rank needs in up block number `level`.

        The level after the last block is the decoded frame.
        """
        return states[:, :, :, self._rows[level]]


def _decode_latent_frame(
    decoder: Network, step: Tensor, cache: list[Any], band: _Band, *, is_first: bool
) -> Iterator[Tensor]:
    """Decode one latent frame, and yield this rank's rows of each resulting frame.

    Once it has become four frames, these pass the largest layers one by one, in a quarter of the memory.
    """
    index = [0]
    time_levels = max((level for level, doubles in enumerate(decoder.temperal_upsample, 1) if doubles), default=0)
    states = decoder.mid_block(
        _convolve_with_cache(decoder.conv_in, step, cache, index), feat_cache=cache, feat_idx=index
    )
    blocks = list(enumerate(decoder.up_blocks))
    for level, block in blocks[:time_levels]:
        states = block(band.cut(level, states), feat_cache=cache, feat_idx=index, first_chunk=is_first)
    for frame in states.split(1, 2):
        rest = [*index]
        for level, block in blocks[time_levels:]:
            frame = block(band.cut(level, frame), feat_cache=cache, feat_idx=rest, first_chunk=is_first)
        frame = _convolve_with_cache(decoder.conv_out, decoder.nonlinearity(decoder.norm_out(frame)), cache, rest)
        yield band.cut(len(blocks), frame)


def _decode(vae: Network, group: Group, stock: Callable[..., Any], /, latents: Tensor, return_dict: bool = True) -> Any:
    """Decode a video frame by frame, with the rows divided among the group's ranks.

    The stock method copies all earlier frames at each step, and keeps its cache where concurrent calls would change
    it. In diffloom's own calls, each frame moves to CPU memory at once, so GPU memory does not grow with the length.
    """
    if vae.use_tiling:
        return stock(latents, return_dict=return_dict)
    call = calls.current()
    destination = HOST if call and call.is_declared else latents.device
    cache = [None for module in vae.decoder.modules() if isinstance(module, WanCausalConv3d)]
    pieces: list[Tensor] = []
    band = _Band(vae.decoder, group, latents.shape[3])
    # Without a seed, each rank has sampled its own noise, so all decode the first rank's latents.
    for step in vae.post_quant_conv(group.broadcast(latents)).split(1, 2):
        for rows in _decode_latent_frame(vae.decoder, step, cache, band, is_first=not pieces):
            frame = group.concatenate(rows, 3, band.lengths)
            pieces.append(unpatchify(frame, vae.config.patch_size or 1).clamp(-1, 1).to(destination))
    return DecoderOutput(torch.cat(pieces, 2)) if return_dict else (torch.cat(pieces, 2),)


def _decode_on(vae: Network, group: Group) -> None:
    """Make the autoencoder decode frame by frame, with each frame's rows divided among the ranks of this group."""
    wrap(vae, "decode", functools.partial(_decode, vae, group))


def _tune(vae: Network, index: Config) -> None:
    _decode_on(vae, Group())
    replace_class(vae, WanUpsample, Upsample)


def _encode_first_frame(vae: Network, pixels: Tensor) -> Tensor:
    """Return the image-to-video condition: a first-frame mask, and the latents of that frame followed by grey."""
    latents = encode_video(vae, F.pad(pixels[:, :, :1], (0, 0, 0, 0, 0, pixels.shape[2] - 1)))[0]
    mask = latents.new_zeros(len(latents), vae.config.scale_factor_temporal, *latents.shape[2:])
    mask[:, :, 0] = 1
    return torch.cat([mask, latents], 1)


def _places(vae: Network, keys: Collection[str]) -> dict[str, Place]:
    """Map each autoencoder parameter to its key in a single file, even in Wan 2.2's, which diffusers cannot read."""

    def renamed(match: re.Match[str]) -> str:
        half, way, block, index, layer, rest = match.groups()
        inner = f"resnets.{index}.{_RESIDUAL[layer]}" if layer in _RESIDUAL else f"{way}sampler.{layer}"
        return f"{half}.{way}_blocks.{block}.{inner}{rest}"

    nested = {key: match for key in keys if (match := _NESTED.fullmatch(key.removeprefix("vae.")))}
    others = QWEN_VAE.places(vae, [key for key in keys if key not in nested])
    return others | {renamed(match): (key, None) for key, match in nested.items()}


SPEC = replace(
    QWEN_VAE,
    stream="video",
    encode=encode_video,
    encode_first_frame=_encode_first_frame,
    places=_places,
    tune=_tune,
    share_decoding=_decode_on,
)
