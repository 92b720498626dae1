"""The Sana family: Sana (Xie et al. 2024) and Sana 1.5."""

import functools
from collections.abc import Sequence
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor

from diffloom import spec
from diffloom.families.sana import instruction
from diffloom.families.sana.instruction import TEXT_TOKENS
from diffloom.families.sana.layers import TUNED, LinearAttention, RowSplit
from diffloom.families.shared import seeded
from diffloom.families.shared.joint import layers_named
from diffloom.families.shared.language_models import divide_language_model
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Condition, Group, Inputs, Kernel, Network, Pipeline, Shapes
from diffloom.spec.parts.encoders import FIRST_PREFIXES, embeds_named
from diffloom.weights.original_layout import prefixed_places

_TEXT_PREFIXES = "lora_te_", *FIRST_PREFIXES


def _fail_when_out_of_memory(decode: Any, /, *args: object, **kwargs: object) -> Any:
    """Raise MemoryError if decoding runs out of memory. The pipeline would swallow torch's own error."""
    try:
        return decode(*args, **kwargs)
    except torch.OutOfMemoryError as error:
        raise MemoryError(f"decoding ran out of memory; turn on VAE tiling, which needs less: {error}") from error


def _find_class(name: str) -> Any:
    """Return a Sana pipeline class: diffloom's own for img2img and inpainting, and otherwise diffusers'."""
    from diffloom.families.sana import img2img

    return getattr(img2img, name, None) or getattr(diffusers, name)


def _recognises_lora(shapes: Shapes) -> bool:
    return any("transformer_blocks_0_attn1" in key and "attentions" not in key for key in shapes)


def _encode_image(vae: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
    latent = vae.encode(pixels).latent.float() * vae.config.scaling_factor
    return latent, torch.zeros_like(latent)


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    prediction = denoiser(
        noisy,
        encoder_hidden_states=condition["states"],
        encoder_attention_mask=condition["mask"],
        timestep=time * 1000 * denoiser.config.timestep_scale,
    ).sample
    return prediction[:, : noisy.shape[1]]  # Any further channels are a learnt variance.


def _set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    # The first models were trained in fp16, and rely on its clamp. Sana 1.5 and the 2K and 4K models used bf16.
    always_clamps = denoiser.config.qk_norm is None and denoiser.config.sample_size < 64
    for block in denoiser.transformer_blocks:
        block.attn1.set_processor(LinearAttention(sequence.sum, always_clamps=always_clamps))
        block.attn2.set_processor(spec.SoftmaxAttention(kernel))
    if sequence.size > 1:
        RowSplit(denoiser, sequence)


def _blank_call(config: Any, batch_size: int, height: int, width: int) -> Inputs:
    return {
        "hidden_states": torch.zeros(batch_size, config.in_channels, height, width),
        "encoder_hidden_states": torch.zeros(batch_size, TEXT_TOKENS, config.caption_channels),
        "encoder_attention_mask": torch.zeros(batch_size, TEXT_TOKENS),
        "timestep": torch.zeros(batch_size),
    }


def _sequence_traffic(denoiser: Network, grid: Sequence[int], ranks: int) -> tuple[float, int]:
    """Return how many elements Sana's sequence parallelism sends between ranks, and in how many rounds.

    It sends the linear attention's state, and the border rows for each convolution.
    """
    config = denoiser.config
    width = config.num_attention_heads * config.attention_head_dim
    state = width * (config.attention_head_dim + 1)
    borders = 2 * grid[-1] * 2 * int(config.mlp_ratio * width)
    return config.num_layers * (ranks - 1) * (2 * state + ranks * borders), 2 * config.num_layers


def _tiny_pipeline() -> Pipeline:
    tokenizer = seeded.gemma_tokenizer()
    gemma = transformers.Gemma2Config(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=37,
        num_hidden_layers=1,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=4,
    )
    levels = {
        "block_types": "ResBlock",
        "block_out_channels": (8, 8, 16, 16),
        "layers_per_block": (1,) * 4,
        "qkv_multiscales": ((),) * 4,
    }
    return diffusers.SanaPipeline(
        transformer=diffusers.SanaTransformer2DModel(
            in_channels=4,
            out_channels=4,
            num_attention_heads=7,
            attention_head_dim=10,
            num_cross_attention_heads=5,
            cross_attention_head_dim=14,
            cross_attention_dim=70,
            caption_channels=16,
            num_layers=4,
            sample_size=4,
        ),
        vae=diffusers.AutoencoderDC(
            latent_channels=4,
            scaling_factor=0.41407,
            downsample_block_type="conv",
            upsample_block_type="interpolate",
            **{f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in levels.items()},
        ),
        text_encoder=transformers.Gemma2Model(gemma),
        tokenizer=tokenizer,
        scheduler=diffusers.DPMSolverMultistepScheduler(
            flow_shift=3.0, use_flow_sigmas=True, prediction_type="flow_prediction"
        ),
    )


SPEC = spec.ModelSpec(
    title="Sana",
    licence="Gemma's terms apply to the text encoder",
    components=(
        spec.transformer_denoiser(
            diffusers.SanaTransformer2DModel,
            predict=_predict,
            blank_call=_blank_call,
            adapter_prefixes=("lora_transformer_", *spec.DenoiserSpec.adapter_prefixes),
            needs_conversion=True,
            overflowing_layers=layers_named("transformer_blocks.*.attn1.to_out.0"),
            sequence_by="rows",
            sequence_traffic=_sequence_traffic,
            set_attention=_set_attention,
            skip_on_cpu=lambda denoiser: [instruction.skip_padding_in_denoiser],
        ),
        spec.TextEncoderSpec(
            encode=instruction.encode,
            adapter_prefixes=_TEXT_PREFIXES,
            file_keys=r"(model\.)?embed_tokens\.",
            places=functools.partial(prefixed_places, _TEXT_PREFIXES, {}),
            most_tokens=TEXT_TOKENS,
            preamble_tokens=210,
            keep_preamble=instruction.keep_instruction,
            overflows_fp16=lambda config: True,
            divide=divide_language_model,
            tune=lambda encoder, index: wrap(encoder, "forward", instruction.skip_padding_in_encoder),
        ),
        spec.AutoencoderSpec(
            encode=_encode_image,
            tile_side=lambda vae: vae.tile_sample_min_height,
            tune=lambda vae, index: wrap(vae, "decode", _fail_when_out_of_memory),
        ),
        spec.ControlNetSpec(),
    ),
    pipelines=spec.PipelineSpec(
        classes={
            "": spec.usual_tasks("Sana"),
            "SanaControlNetModel": {"text": "SanaControlNetPipeline"},
        },
        find_class=_find_class,
        fixed_arguments={"use_resolution_binning": False},
        embeds=embeds_named(prompt_embeds="states", prompt_attention_mask="mask"),
    ),
    adapters=spec.AdapterSpec(recognises=_recognises_lora),
    latent_space=functools.partial(spec.transformer_latents, multiple=32),
    flow=spec.Flow(),
    tuned_layers=TUNED,
    tiny_pipeline=_tiny_pipeline,
)
