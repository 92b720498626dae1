"""What training needs of LTX-2: encoding captions and videos, and predicting a video together with its sound."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from diffusers import LTX2Pipeline
from torch import Tensor

from diffloom.runtime.stock import Config, Network, Pipeline, Tokenizer
from diffloom.spec import Condition

TOKENS = 1024
"""The length to which the pipeline pads or truncates every prompt."""


def encode_text(
    network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config, *, connectors: Network
) -> Condition:
    """Return the connectors' outputs for each stream, which are far smaller than the states of all Gemma's layers.

    They have no mask, since the connectors leave no position unused.
    """
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    tokens = tokenizer(
        [caption.strip() for caption in captions],
        padding="max_length",
        padding_side="left",
        max_length=TOKENS,
        truncation=True,
        return_tensors="pt",
    ).to(connectors.device)
    layers = network(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask, output_hidden_states=True)
    states = torch.stack(layers.hidden_states, -1).flatten(2).to(connectors.dtype)
    del layers
    video, audio, _ = connectors(states, tokens.attention_mask, padding_side="left")
    return {"states": video, "audio_states": audio}


@dataclass(frozen=True)
class _Connected:
    """Stands in for the connectors, in a pipeline whose prompt embeddings are their two outputs side by side."""

    video_width: int

    def __call__(self, states: Tensor, mask: Tensor, padding_side: str) -> tuple[Tensor, Tensor, Tensor]:
        return states[..., : self.video_width].contiguous(), states[..., self.video_width :].contiguous(), mask


def hand_over(pipeline: Pipeline, condition: Condition, negative: Condition) -> dict[str, Tensor]:
    """Make a pipeline take what `encode_text` has returned, and return its arguments for that."""
    pipeline.connectors = _Connected(condition["states"].shape[-1])
    arguments = {}
    for prefix, encoded in (("", condition), ("negative_", negative)):
        states = torch.cat([encoded["states"], encoded["audio_states"]], -1)
        arguments[f"{prefix}prompt_embeds"] = states
        arguments[f"{prefix}prompt_attention_mask"] = states.new_ones(states.shape[:2], dtype=torch.int64)
    return arguments


def encode_video(vae: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the normalised latents of a video or a still. They have no deviation, as in LTX-2's own trainer."""
    frames = pixels if pixels.ndim == 5 else pixels[:, :, None]
    latents = vae.encode(frames).latent_dist.mode().float()
    mean = LTX2Pipeline._normalize_latents(latents, vae.latents_mean, vae.latents_std, vae.config.scaling_factor)
    return mean, torch.zeros_like(mean)


def predict(
    denoiser: Network, noisy: tuple[Tensor, Tensor], time: Tensor, condition: Condition
) -> tuple[Tensor, Tensor]:
    """Predict the velocities of a video and of its sound, which are at the same noise level."""
    video, audio = noisy
    batch_size, _, frames, height, width = video.shape
    _, _, length, bins = audio.shape
    patch = denoiser.config.patch_size, denoiser.config.patch_size_t
    fps = float(condition["fps"])
    video_velocity, audio_velocity = denoiser(
        hidden_states=LTX2Pipeline._pack_latents(video, *patch),
        audio_hidden_states=LTX2Pipeline._pack_audio_latents(audio),
        encoder_hidden_states=condition["states"],
        audio_encoder_hidden_states=condition["audio_states"],
        timestep=time * 1000,
        sigma=time * 1000,
        num_frames=frames,
        height=height,
        width=width,
        fps=fps,
        audio_num_frames=length,
        video_coords=denoiser.rope.prepare_video_coords(batch_size, frames, height, width, video.device, fps=fps),
        audio_coords=denoiser.audio_rope.prepare_audio_coords(batch_size, length, audio.device),
        use_cross_timestep=True,
        return_dict=False,
    )
    return (
        LTX2Pipeline._unpack_latents(video_velocity, frames, height, width, *patch),
        LTX2Pipeline._unpack_audio_latents(audio_velocity, length, bins),
    )
