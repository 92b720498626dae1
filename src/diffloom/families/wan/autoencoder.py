"""Wan's causal autoencoder, which takes a clip's first frame and then four frames at a time."""

import functools
import re
from collections.abc import Callable, Collection, Iterator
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
from diffloom.families.shared.qwen_autoencoder import QWEN_VAE
from diffloom.kernels.cpu import norms, products
from diffloom.runtime import calls
from diffloom.runtime.stock import Config, Network
from diffloom.runtime.wrapping import wrap
from diffloom.spec import AutoencoderSpec
from diffloom.spec.parts.autoencoders import DECODER_KEYS, posterior
from diffloom.split.group import Group
from diffloom.weights.loose import Place

_RESIDUAL = {"residual.0": "norm1", "residual.2": "conv1", "residual.3": "norm2", "residual.6": "conv2"}
_RESIDUAL |= {"shortcut": "conv_shortcut"}
_NESTED = re.compile(r"(\w+)\.(down|up)samples\.(\d+)\.\2samples\.(\d+)\.(residual\.\d|\w+)(.*)")


class FrameConv3d(WanCausalConv3d):
    """On a CPU, a 3×3×3 kernel is a 3×3 one over the channels of three frames, for which diffloom has kernels."""

    def forward(self, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
        if self.kernel_size == (1, 1, 1):
            return F.linear(x.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)
        if self.kernel_size != (3, 3, 3) or torch.is_grad_enabled() or x.shape[1] % 2 or not x.is_cpu:
            return super().forward(x, cache_x)
        weight = self.weight.permute(0, 3, 4, 2, 1).flatten(3).movedim(-1, 1)
        frames = [*(() if cache_x is None else cache_x.unbind(2)), *x.unbind(2)]
        frames[:0] = [torch.zeros_like(frames[0])] * (x.shape[2] + 2 - len(frames))
        rows, channels, count, height, width = x.shape
        stacks = x.new_empty(rows, count, height, width, 3, channels)
        for index in range(3 * count):
            stacks[:, index // 3, :, :, index % 3] = frames[index // 3 + index % 3].movedim(1, -1)
        images = stacks.flatten(0, 1).flatten(3).movedim(-1, 1)
        if products.takes(images, weight, self.bias):
            result = products.convolve_padded(images, weight, self.bias)
        else:
            result = F.conv2d(images, weight, self.bias, padding=1)
        return result.unflatten(0, (rows, count)).transpose(1, 2)


class ChannelNorm(WanRMS_norm):
    def forward(self, x: Tensor) -> Tensor:
        gain, width = self.gamma.flatten(), x.shape[1]
        if not norms.takes(x, width, gain):
            return super().forward(x)
        return norms.rms_norm(x.movedim(1, -1), gain, None, 1e-24 / width, None).movedim(-1, 1)


class Upsample(WanUpsample):
    """Repeating pixels needs no fp32."""

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x.contiguous(memory_format=torch.channels_last) if x.is_cpu else x, scale_factor=2)


class ResidualBlock(WanResidualBlock):
    """The stock block keeps earlier frames with their channels first, and turning them back is slow."""

    def forward(self, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Tensor:
        if feat_cache is None or torch.is_grad_enabled():
            return super().forward(x, feat_cache, feat_idx)
        states = x
        for norm, layer in ((self.norm1, self.conv1), (self.norm2, self.conv2)):
            states = _convolve(layer, F.silu(norm(states), inplace=True), feat_cache, feat_idx)
        return states.add_(self.conv_shortcut(x))


TUNED_ON_A_CPU: dict[type, type] = {WanCausalConv3d: FrameConv3d, WanRMS_norm: ChannelNorm}
TUNED_ON_A_CPU |= {WanResidualBlock: ResidualBlock}


def _convolve(layer: Network, states: Tensor, cache: list[Any], index: list[int]) -> Tensor:
    """As within the stock blocks, each convolution finds its last two inputs in the next place of the cache."""
    before, frames = cache[index[0]], states.movedim(1, -1)
    earlier = [] if before is None or states.shape[2] > 1 else [before.movedim(1, -1)[:, -1:]]
    cache[index[0]] = torch.cat([*earlier, frames[:, -2:]], 1).movedim(-1, 1)
    index[0] += 1
    return layer(states, before)


class _Band:
    """The rows of each frame that one rank decodes.

    It also computes as many rows around them as the remaining convolutions reach, so ranks exchange only results.
    """

    def __init__(self, decoder: Network, group: Group, height: int) -> None:
        own, blocks, scale = group.share(height), decoder.up_blocks, 1 << (len(decoder.up_blocks) - 1)
        self.lengths = [scale * each for each in group.lengths(height)]
        needed = [range(own.start * scale, own.stop * scale)]
        for place in reversed(range(len(blocks))):
            # One convolution follows the block's own: that of its upsampler, or the decoder's last.
            start, stop, reach = needed[0].start - 1, needed[0].stop + 1, 2 * len(blocks[place].resnets)
            if place < len(blocks) - 1:
                start, stop = start // 2, -(-stop // 2)
            needed.insert(0, range(max(0, start - reach), min(height << place, stop + reach)))
        firsts = [0, *(each.start * 2 for each in needed[:-2]), needed[-2].start]
        self._rows = [slice(each.start - first, each.stop - first) for each, first in zip(needed, firsts, strict=True)]

    def cut(self, place: int, states: Tensor) -> Tensor:
        """Keep the rows that the block at this place needs. The place after the last block is that of the result."""
        return states[:, :, :, self._rows[place]]


def _frames_of(decoder: Network, step: Tensor, cache: list[Any], band: _Band, *, is_first: bool) -> Iterator[Tensor]:
    """Once one latent frame has become four, they pass the largest layers one by one, in a quarter of the memory."""
    index, doubling = [0], max((place for place, each in enumerate(decoder.temperal_upsample, 1) if each), default=0)
    states = decoder.mid_block(_convolve(decoder.conv_in, step, cache, index), feat_cache=cache, feat_idx=index)
    blocks = list(enumerate(decoder.up_blocks))
    for place, block in blocks[:doubling]:
        states = block(band.cut(place, states), feat_cache=cache, feat_idx=index, first_chunk=is_first)
    for frame in states.split(1, 2):
        rest = [*index]
        for place, block in blocks[doubling:]:
            frame = block(band.cut(place, frame), feat_cache=cache, feat_idx=rest, first_chunk=is_first)
        frame = _convolve(decoder.conv_out, decoder.nonlinearity(decoder.norm_out(frame)), cache, rest)
        yield band.cut(len(blocks), frame)


def _decode(vae: Network, group: Group, stock: Callable[..., Any], /, latents: Tensor, return_dict: bool = True) -> Any:
    """The stock method joins all frames anew at each step, and keeps its state where other calls would change it.

    In diffloom's own calls, the frames go to the host at once, so the device's memory does not grow with them.
    """
    if vae.use_tiling:
        return stock(latents, return_dict=return_dict)
    home = HOST if (call := calls.current()) and call.is_declared else latents.device
    cache, pieces = [None] * sum(isinstance(each, WanCausalConv3d) for each in vae.decoder.modules()), list[Tensor]()
    band = _Band(vae.decoder, group, latents.shape[3])
    # Without a seed, each rank has drawn noise of its own.
    for step in vae.post_quant_conv(group.broadcast(latents)).split(1, 2):
        for rows in _frames_of(vae.decoder, step, cache, band, is_first=not pieces):
            frame = group.concatenate(rows, 3, band.lengths)
            pieces.append(unpatchify(frame, vae.config.patch_size or 1).clamp(-1, 1).to(home))
    return DecoderOutput(torch.cat(pieces, 2)) if return_dict else (torch.cat(pieces, 2),)


def _decode_on(vae: Network, group: Group) -> None:
    wrap(vae, "decode", functools.partial(_decode, vae, group))


def _tune(vae: Network, index: Config) -> None:
    _decode_on(vae, Group())
    for module in vae.modules():
        if type(module) is WanUpsample:
            module.__class__ = Upsample


def _encode(vae: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
    statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=pixels.device)
    shift, spread = statistics[..., None, None, None]
    return posterior(vae, pixels if pixels.ndim == 5 else pixels.unsqueeze(2), shift, 1 / spread)


def _encode_first_frame(vae: Network, pixels: Tensor) -> Tensor:
    """The condition is a clip that turns grey after its first frame, behind channels that mark that frame."""
    latents = _encode(vae, F.pad(pixels[:, :, :1], (0, 0, 0, 0, 0, pixels.shape[2] - 1)))[0]
    marks = latents.new_zeros(len(latents), vae.config.scale_factor_temporal, *latents.shape[2:])
    marks[:, :, 0] = 1
    return torch.cat([marks, latents], 1)


def _places(vae: Network, keys: Collection[str]) -> dict[str, Place]:
    """Wan 2.2's blocks are nested, which diffusers' converter does not know."""

    def renamed(match: re.Match[str]) -> str:
        half, way, block, index, layer, rest = match.groups()
        inner = f"resnets.{index}.{_RESIDUAL[layer]}" if layer in _RESIDUAL else f"{way}sampler.{layer}"
        return f"{half}.{way}_blocks.{block}.{inner}{rest}"

    nested = {key: match for key in keys if (match := _NESTED.fullmatch(key.removeprefix("vae.")))}
    others = QWEN_VAE.places(vae, [key for key in keys if key not in nested])
    return others | {renamed(match): (key, None) for key, match in nested.items()}


SPEC = AutoencoderSpec(
    stream="video",
    encode=_encode,
    encode_first_frame=_encode_first_frame,
    file_keys=DECODER_KEYS,
    places=_places,
    tune=_tune,
    share_decoding=_decode_on,
    channels=QWEN_VAE.channels,
    tile_side=QWEN_VAE.tile_side,
)
