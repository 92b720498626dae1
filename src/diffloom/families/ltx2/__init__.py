"""The LTX-2 family: 2.0, 2.3 and 2.5, which generate a video together with its sound, from text or a first frame."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import LTX2VideoTransformer3DModel
from diffusers.models.transformers.transformer_ltx2 import AudioVisualModelOutput
from torch import Tensor, nn

from diffloom.families.ltx2 import decoding, names, sampling, text, tiny, transformer
from diffloom.families.ltx2.audio_encoding import encode_audio
from diffloom.families.ltx2.training import TOKENS, encode_video, predict
from diffloom.optimize.portable import rms_norm
from diffloom.spec import (
    CALL_NAMES,
    AdaptedSpec,
    AdapterSpec,
    AutoencoderSpec,
    ComponentSpec,
    Flow,
    Inputs,
    LatentSpace,
    ModelSpec,
    Network,
    PipelineSpec,
    Sampling,
    Source,
    transformer_denoiser,
)

_FRAMES = 121
_FPS = 24
_AUDIO_FACTOR = 4
"""How much the audio autoencoder downsamples a spectrogram, along both time and frequency."""
_TASKS = {"text": "LTX2Pipeline", "animate": "LTX2ImageToVideoPipeline"}


@dataclass(frozen=True, kw_only=True, eq=False)
class _OncePerCall(ComponentSpec):
    """A network that runs once in a call, so that only the first rank holds it."""

    on_lead = ("forward",)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Connectors(AdaptedSpec):
    """The networks between Gemma and the transformer. The distilled LoRAs change their first layer."""

    on_lead = ("forward",)


@dataclass(frozen=True)
class _AudioSpace:
    channels: int
    bins: int
    per_second: float

    def shape(self, width: int, height: int, frames: int | None = None) -> tuple[int, ...]:
        return 1, self.channels, round((frames or _FRAMES) / _FPS * self.per_second), self.bins


class _RMSNorm(nn.RMSNorm):
    """torch's RMS norm, computed with diffloom's C++ kernel where that can run."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if self.eps is None else rms_norm(x, self.weight, None, self.eps)


def _audio_space(source: Source) -> _AudioSpace:
    vae = source.config_of("audio_vae")
    bins = vae["mel_bins"] // _AUDIO_FACTOR
    channels = source.config_of("transformer")["audio_in_channels"] // bins
    return _AudioSpace(channels, bins, vae["sample_rate"] / vae["mel_hop_length"] / _AUDIO_FACTOR)


def _latent_space(source: Source) -> LatentSpace:
    vae = source.config_of("vae")
    levels = sum(vae["spatio_temporal_scaling"])
    factor = vae["spatial_compression_ratio"] or vae["patch_size"] * 2**levels
    multiple = math.lcm(32, factor)
    return LatentSpace(
        channels=source.config_of("transformer")["in_channels"],
        factor=factor,
        stride=factor,
        multiple=multiple,
        native_side=20 * max(8, factor),
        native_size=(24 * max(8, factor), 16 * max(8, factor)),
        temporal_factor=vae["temporal_compression_ratio"] or vae["patch_size_t"] * 2**levels,
        native_frames=_FRAMES,
        fps=_FPS,
    )


def _blank_call(config: Any, batch_size: int, frames: int, height: int, width: int) -> Inputs:
    """Return blank arguments for image-to-video, which needs the most memory, as each token has its own timestep."""
    tokens = frames * height * width
    seconds = ((frames - 1) * config.vae_scale_factors[0] + 1) / _FPS
    sounds = round(seconds * config.audio_sampling_rate / config.audio_hop_length / config.audio_scale_factor)
    widths = config.cross_attention_dim, config.audio_cross_attention_dim
    video_width, audio_width = (config.caption_channels,) * 2 if config.use_prompt_embeddings else widths
    return {
        "hidden_states": torch.zeros(batch_size, tokens, config.in_channels),
        "audio_hidden_states": torch.zeros(batch_size, sounds, config.audio_in_channels),
        "encoder_hidden_states": torch.zeros(batch_size, TOKENS, video_width),
        "audio_encoder_hidden_states": torch.zeros(batch_size, TOKENS, audio_width),
        "timestep": torch.zeros(batch_size, tokens),
        "audio_timestep": torch.zeros(batch_size),
        "sigma": torch.zeros(batch_size),
        "video_coords": torch.zeros(batch_size, 3, tokens, 2),
        "audio_coords": torch.zeros(batch_size, 1, sounds, 2),
        "use_cross_timestep": True,
    }


def _time_embeddings(denoiser: Network) -> list[Network]:
    return [child for child in denoiser.children() if hasattr(child, "num_mod_params")]


def _adjust(source: Source, settings: Sampling) -> Sampling:
    sampling.check(source, settings)
    tokens = math.prod(_latent_space(source).grid(settings.width, settings.height, settings.frames))
    return sampling.with_own_schedule(source, settings, tokens)


def _first_frame(sample: Tensor, height: int, width: int) -> Tensor:
    """Return the first latent frame of the scheduler's sample. Image-to-video's is not packed into tokens."""
    return sample[:, :, 0] if sample.ndim == 5 else sample[:, : height * width].mT.unflatten(2, (height, width))


_TRANSFORMER = transformer_denoiser(
    LTX2VideoTransformer3DModel,
    output=AudioVisualModelOutput,
    predictions=2,
    embeddings=("audio_hidden_states", "audio_encoder_hidden_states"),
    exact=(
        *transformer.TIMES,
        *transformer.TEXT_MASKS,
        "video_coords",
        "audio_coords",
        "perturbation_mask",
        "video_self_attention_mask",
        "video_keyframes_mask",
    ),
    predict=predict,
    blank_call=_blank_call,
    blocks=transformer.blocks,
    original_names=names.TRANSFORMER.original_names,
    places=names.TRANSFORMER.places,
    tune=transformer.tune,
    divide=transformer.divide,
    modules_without_rows=_time_embeddings,
    set_attention=transformer.set_attention,
    wrappers=(transformer.prepare_inputs,),
    text_projections=transformer.text_projections,
    read_together=transformer.read_together,
    dynamic_dims={},
)
SPEC = ModelSpec(
    title="LTX-2",
    components=(
        _TRANSFORMER,
        text.GEMMA,
        _Connectors(
            name="connectors",
            checkpoint_prefixes=("text_embedding_projection.",),
            file_keys=r"text_embedding_projection\.",
            places=names.CONNECTORS.places,
            adapter_prefixes=("lora_connectors_", "connectors.", "text_embedding_projection."),
            original_names=names.CONNECTORS.original_names,
            overflows_fp16=lambda config: True,
            tune=text.tune_connectors,
        ),
        AutoencoderSpec(
            stream="video",
            encode=encode_video,
            file_keys=r"(vae\.)?decoder\.(up_blocks\.0\.res_blocks|mid_block\.resnets)\.",
            places=names.vae_places,
            tune=decoding.decode_by_frames,
            tile_side=lambda vae: vae.tile_sample_min_height,
        ),
        AutoencoderSpec(
            name="audio_vae",
            stream="audio",
            latent_space=_audio_space,
            encode=encode_audio,
            sample_rate=lambda config: config["sample_rate"],
            companions=("vocoder",),
            checkpoint_prefixes=("audio_vae.",),
            file_keys=r"(audio_vae\.)?decoder\.mid\.block_1\.",
            places=names.AUDIO_VAE.places,
        ),
        _OncePerCall(
            name="vocoder",
            checkpoint_prefixes=("vocoder.",),
            file_keys=r"(vocoder\.)*conv_pre\.",
            places=names.VOCODER.places,
            overflows_fp16=lambda config: True,
        ),
        _OncePerCall(
            name=sampling.UPSAMPLER,
            checkpoint_prefixes=(f"{sampling.UPSAMPLER}.",),
            file_keys=r"initial_conv\.",
            places=names.UPSAMPLER.places,
        ),
    ),
    unlisted={sampling.UPSAMPLER: ("diffusers", "LTX2LatentUpsamplerModel")},
    left_out=("prompt_enhancer", "processor"),
    pipelines=PipelineSpec(
        classes={"": _TASKS, "modular": {"2": "LTX2ModularPipeline", "2.5": "LTX25ModularPipeline"}},
        call_names=CALL_NAMES
        | {
            "frames": "num_frames",
            "fps": "frame_rate",
            "guidance_rescale": "guidance_rescale",
            "audio_guidance": "audio_guidance_scale",
            "stg": "stg_scale",
            "modality_guidance": "modality_scale",
        },
        more_arguments=sampling.guidance_arguments,
        without_guidance=sampling.WITHOUT_GUIDANCE,
        further_passes=sampling.further_passes,
        second_stage=sampling.SECOND_STAGE,
        tune=sampling.tune_pipeline,
        embeds=lambda condition: {},
        as_latents=_first_frame,
        sample_rate=lambda pipeline, output: pipeline.vocoder.config.output_sampling_rate,
        defaults=lambda source: {"frames": _FRAMES},
        adjust=_adjust,
        unbatched_tasks=("animate",),
    ),
    adapters=AdapterSpec(
        recognises=names.is_lora,
        architecture=lambda source: "ltx2",
        kohya_header=lambda source: {"ss_network_module": "networks.lora_ltx2"},
    ),
    latent_space=_latent_space,
    flow=Flow(shift=sampling.shift_by_size, shifts_by_size=True),
    presets=(sampling.DISTILLED,),
    base_of=names.base_of,
    why_no_onnx="it generates video",
    licence="LTX-2 Community License: a paid licence for companies with $10 million or more of annual revenue",
    tuned_layers={nn.RMSNorm: _RMSNorm},
    tiny_pipeline=tiny.pipeline,
)
