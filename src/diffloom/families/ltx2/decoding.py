"""Decoding LTX-2's video as a stream of frames, so that its memory does not grow with the length.

Only the convolutions mix frames, and each reads three. So the result is that of the stock decoder, without tiles.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor

from diffloom.device.memory import HOST
from diffloom.runtime import calls
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Config, Network

Frames = Iterator[Tensor]
"""Feature maps of [batch, channels, 1, height, width], in order."""


def _convolved(layer: Network, frames: Frames, is_causal: bool) -> Frames:
    """Apply a convolution over three frames, which repeats the first frame and, unless it is causal, the last."""
    earlier: list[Tensor] = []
    for frame in frames:
        earlier = earlier or [frame] * (2 if is_causal else 1)
        earlier.append(frame)
        if len(earlier) == 3:
            yield layer.conv(torch.cat([earlier.pop(0), *earlier], 2))
    if not is_causal:
        yield layer.conv(torch.cat([*earlier, earlier[-1]], 2))


def _activated(norm: Network, frames: Frames) -> Frames:
    return (F.silu(norm(frame), inplace=True) for frame in frames)


def _noted(frames: Frames, waiting: deque[Tensor]) -> Frames:
    """Pass frames on, and queue each for a residual connection, since a convolution's result lags behind its input."""
    for frame in frames:
        waiting.append(frame)
        yield frame


def _through_resnet(block: Network, frames: Frames, is_causal: bool) -> Frames:
    waiting: deque[Tensor] = deque()
    frames = _convolved(block.conv1, _activated(block.norm1, _noted(frames, waiting)), is_causal)
    for frame in _convolved(block.conv2, _activated(block.norm2, frames), is_causal):
        if block.conv_shortcut is None:
            yield frame.add_(waiting.popleft())
        else:
            yield frame.add_(block.conv_shortcut(block.norm3(waiting.popleft().movedim(1, -1)).movedim(-1, 1)))


def _spread(frame: Tensor, stride: tuple[int, int, int]) -> Tensor:
    """Turn a frame's channels into `stride` times as many frames, rows and columns."""
    cells = frame[:, :, 0].unflatten(1, (-1, *stride))
    return cells.permute(0, 1, 2, 5, 3, 6, 4).flatten(5, 6).flatten(3, 4)


def _upsampled(layer: Network, frames: Frames, is_causal: bool) -> Frames:
    waiting: deque[Tensor] = deque()
    for frame in _convolved(layer.conv, _noted(frames, waiting) if layer.residual else frames, is_causal):
        frame = _spread(frame, layer.stride)
        if layer.residual:
            shortcut = _spread(waiting.popleft(), layer.stride)
            frame = frame + shortcut.repeat(1, frame.shape[1] // shortcut.shape[1], 1, 1, 1)
        yield from frame.split(1, 2)


def _pixel_frames(decoder: Network, latents: Tensor, is_causal: bool) -> Frames:
    states = decoder.mid_block(decoder.conv_in(latents, causal=is_causal), causal=is_causal)
    frames = iter(states.split(1, 2))
    for block in decoder.up_blocks:
        if block.conv_in is not None:
            frames = _through_resnet(block.conv_in, frames, is_causal)
        for layer in block.upsamplers or ():  # The first frame stays a single one.
            frames = itertools.islice(_upsampled(layer, frames, is_causal), layer.stride[0] - 1, None)
        for resnet in block.resnets:
            frames = _through_resnet(resnet, frames, is_causal)
    for frame in _convolved(decoder.conv_out, _activated(decoder.norm_out, frames), is_causal):
        yield F.pixel_shuffle(frame.movedim(2, 1).mT, decoder.patch_size).mT.movedim(1, 2)


def _decode(
    vae: Network,
    stock: Callable[..., Any],
    /,
    latents: Tensor,
    temb: Tensor | None = None,
    causal: bool | None = None,
    return_dict: bool = True,
) -> Any:
    """Decode a video frame by frame. In diffloom's own calls, each frame moves to CPU memory at once."""
    if vae.use_tiling or vae.use_framewise_decoding or temb is not None or torch.is_grad_enabled():
        return stock(latents, temb, causal, return_dict)
    destination = HOST if calls.in_declared_call() else latents.device
    frames = _pixel_frames(vae.decoder, latents, causal or vae.decoder.is_causal)
    video = torch.cat([frame.to(destination) for frame in frames], 2)
    return DecoderOutput(video) if return_dict else (video,)


def decode_by_frames(vae: Network, index: Config) -> None:
    """Make the autoencoder decode frame by frame, unless its layers add noise or take several frames as a patch."""
    if vae.config.patch_size_t == 1 and not any("per_channel_scale" in name for name, _ in vae.named_parameters()):
        wrap(vae, "decode", functools.partial(_decode, vae))
