"""FLUX.2 klein, 4B and 9B, base and distilled. FLUX.2 [dev] has the same transformer and autoencoder."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from diffusers.models.transformers.transformer_flux2 import Flux2SingleTransformerBlock, Flux2TransformerBlock
from torch import Tensor

from diffloom.families.flux.names import DOUBLE, FINAL_MODULATION
from diffloom.families.flux.splitting import divide_tokens
from diffloom.families.shared import flux2_blocks, seeded
from diffloom.families.shared.joint import (
    ATTENTION_LAYERS,
    PATCH,
    TOKEN_INTERFACE,
    as_latents,
    as_tokens,
    divide_joint_attention,
    from_tokens,
    joint_blocks,
    joint_parallelism,
    patched_latents,
    positions,
    read_together,
    with_reference,
)
from diffloom.families.shared.joint_attention import Heads, JointAttention, attention_inputs, in_heads, rope_of_tables
from diffloom.families.shared.language_models import asked_states, chat_tokens, count_in_chat, language_model
from diffloom.kernels import choices
from diffloom.kernels.attention import Kernel
from diffloom.runtime.interface import Inputs, LatentSpace
from diffloom.runtime.stock import Config, Network, Pipeline, Shapes, Tokenizer
from diffloom.runtime.wrapping import wrap
from diffloom.spec import (
    AdapterSpec,
    AutoencoderSpec,
    Condition,
    DenoiserSpec,
    Flow,
    ModelSpec,
    PipelineSpec,
    Sampling,
    Tuning,
)
from diffloom.spec.parts.autoencoders import DECODER_KEYS, pixels_per_latent, vae_places
from diffloom.split.group import Group
from diffloom.split.tensor import TensorSharder, divide_feed_forward, scaled, shifted
from diffloom.weights.adapters import OriginalNames
from diffloom.weights.original_layout import original_places, renamed_layers
from diffloom.weights.source import Source

_STATES, _TEXT_TOKENS = (9, 18, 27), 512
_MEGAPIXEL = 1024 * 1024
_MODULATIONS = "double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation"
_ORIGINAL_ENDS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in.in_layer": "time_guidance_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_guidance_embed.timestep_embedder.linear_2",
    "guidance_in.in_layer": "time_guidance_embed.guidance_embedder.linear_1",
    "guidance_in.out_layer": "time_guidance_embed.guidance_embedder.linear_2",
    "final_layer.linear": "proj_out",
    **{f"{name}.lin": f"{name}.linear" for name in _MODULATIONS},
}
_ORIGINAL_DOUBLE = {name: own for name, own in DOUBLE.items() if "_attn." in name} | {
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_ORIGINAL_SINGLE = {
    "linear1": "attn.to_qkv_mlp_proj",
    "linear2": "attn.to_out",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}


def _encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    # The denoiser has no mask, so the padding's states carry meaning and must stay.
    tokens = chat_tokens(tokenizer, captions, thinks=False, padding="max_length").to(network.device)
    output = network(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask, output_hidden_states=True)
    return {"states": torch.cat([output.hidden_states[state] for state in _STATES], -1)}


def _with_asked_states(encode: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    reset = asked_states.set(inspect.signature(encode).bind(*args, **kwargs).arguments.get("text_encoder_out_layers"))
    try:
        return encode(*args, **kwargs)
    finally:
        asked_states.reset(reset)


class _SingleAttention:
    """One layer gives queries, keys, values and the gated MLP's channels, and one takes both results."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def __call__(
        self,
        attn: Network,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Sequence[Tensor] | None = None,
    ) -> Tensor:
        projected, width = attn.to_qkv_mlp_proj(hidden_states), attn.heads * attn.head_dim
        *heads, hidden = projected.split([width] * 3 + [projected.shape[-1] - 3 * width], -1)
        query, key, value = (in_heads(each, attn.norm_q) for each in heads)
        inputs = attention_inputs(
            [Heads(query, key, value, attn.norm_q, attn.norm_k)], rope_of_tables(image_rotary_emb)
        )
        mixed = self.kernel(*inputs, attention_mask).flatten(2)
        if choices.fuses("activate", hidden):
            return attn.to_out(flux2_blocks.gated(hidden, before=mixed))
        return attn.to_out(torch.cat([mixed, attn.mlp_act_fn(hidden)], -1))


def _original_names(denoiser: Network) -> OriginalNames:
    lists = {
        "double_blocks": ("transformer_blocks", _ORIGINAL_DOUBLE),
        "single_blocks": ("single_transformer_blocks", _ORIGINAL_SINGLE),
    }
    return renamed_layers(denoiser, _ORIGINAL_ENDS, lists) | FINAL_MODULATION


def _base_of(shapes: Shapes, name: str) -> str | None:
    """The width tells the size. Only the name tells a base model from a distilled one."""
    widths = (shape[-1] for key, shape in shapes.items() if re.search(r"single_stream_modulation.*weight$", key))
    if (size := {3072: "4B", 4096: "9B"}.get(next(widths, 0))) is None:
        return None
    return f"black-forest-labs/FLUX.2-klein-{'base-' * ('base' in name.lower())}{size}"


def _architecture(source: Source) -> str:
    return "Flux.2-klein-" + ("9b" if source.config_of("transformer")["num_attention_heads"] == 32 else "4b")


def _recognises_adapter(shapes: Shapes) -> bool:
    """Tell klein's adapters from FLUX.1's by the gated MLP, which is six times as wide as a block."""
    is_gated = (
        re.search(r"single_blocks_\d+_linear1_lora_(up|B)", key) and shape[0] in (9 * 3072, 9 * 4096)
        for key, shape in shapes.items()
    )
    return any(re.search("stream_modulation|to_qkv_mlp_proj|ff_linear_in", key) for key in shapes) or any(is_gated)


def _latent_space(source: Source) -> LatentSpace:
    return patched_latents(source.config_of("transformer")["in_channels"] // PATCH**2, pixels_per_latent(source))


def _more_arguments(pipeline: Pipeline, sampling: Sampling, images: int) -> dict[str, Any]:
    """The pipeline takes a negative prompt only as embeddings."""
    if sampling.negative and sampling.guidance > 1 and not pipeline.config.is_distilled:
        return {"negative_prompt_embeds": pipeline.encode_prompt([sampling.negative] * images)[0]}
    return {}


def _reference_size(source: Source, size: tuple[int, int]) -> tuple[int, int]:
    scale, multiple = min(1, math.sqrt(_MEGAPIXEL / math.prod(size))), _latent_space(source).multiple
    return int(size[0] * scale) // multiple * multiple, int(size[1] * scale) // multiple * multiple


def _encode_image(vae: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """The autoencoder's batch norm scales each channel of a patch by itself."""
    distribution = vae.encode(pixels).latent_dist
    mean, std = (F.pixel_unshuffle(each.float(), PATCH) for each in (distribution.mean, distribution.std))
    shift, variance = (each.float()[:, None, None] for each in (vae.bn.running_mean, vae.bn.running_var))
    scale = torch.rsqrt(variance + vae.config.batch_norm_eps)
    return F.pixel_shuffle((mean - shift) * scale, PATCH), F.pixel_shuffle(std * scale, PATCH)


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    """A position is a frame, row, column and word. References are ten frames apart."""
    images, words = with_reference(noisy, condition), torch.arange(_TEXT_TOKENS, device=time.device).to(time)
    prediction = denoiser(
        hidden_states=as_tokens(images),
        timestep=time,
        guidance=condition.get("guidance", torch.ones_like(time)) if denoiser.config.guidance_embeds else None,
        encoder_hidden_states=condition["states"],
        txt_ids=F.pad(words[:, None], (3, 0)),
        img_ids=F.pad(torch.cat([positions(10 * frame, each) for frame, each in enumerate(images)]), (0, 1)),
    ).sample
    return from_tokens(prediction, noisy)


def _shift(scheduler_config: Config, latent_shape: torch.Size) -> float:
    """The pipeline's shift depends on the steps. This is the base model's, at 50."""
    from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

    return math.exp(compute_empirical_mu(latent_shape[-2:].numel() // PATCH**2, 50))


def _set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    kernel = divide_tokens(denoiser, sequence, kernel)
    for block in denoiser.transformer_blocks:
        block.attn.set_processor(JointAttention(kernel))
    for block in denoiser.single_transformer_blocks:
        block.attn.set_processor(_SingleAttention(kernel))


def _blank_call(config: Any, rows: int, height: int, width: int) -> Inputs:
    tokens = height * width // PATCH**2
    return {
        "hidden_states": torch.zeros(rows, tokens, config.in_channels),
        "encoder_hidden_states": torch.zeros(rows, _TEXT_TOKENS, config.joint_attention_dim),
        "timestep": torch.zeros(rows),
        **({"guidance": torch.zeros(rows)} if config.guidance_embeds else {}),
        "img_ids": torch.zeros(tokens, 4),
        "txt_ids": torch.zeros(_TEXT_TOKENS, 4),
    }


def _divide(denoiser: Network, sharder: TensorSharder) -> None:
    for block in denoiser.transformer_blocks:
        divide_joint_attention(sharder, block.attn)
        for feed_forward in (block.ff, block.ff_context):
            divide_feed_forward(sharder, [feed_forward.linear_in], feed_forward.linear_out)
    for attention in (block.attn for block in denoiser.single_transformer_blocks):
        width, wide = attention.inner_dim, attention.mlp_hidden_dim
        heads, hidden = sharder.group.share(attention.heads), sharder.channel_share(wide)
        assert hidden is not None
        channels = scaled(heads, attention.head_dim)
        sharder.column_parallel(
            attention.to_qkv_mlp_proj,
            *(shifted(channels, part * width) for part in range(3)),
            *(shifted(hidden, 3 * width + half * wide) for half in range(2)),
        )
        sharder.row_parallel(attention.to_out, channels, shifted(hidden, width))
        attention.heads = len(heads)
    for name in (*_MODULATIONS, "norm_out"):
        sharder.gathered(getattr(denoiser, name).linear)


def _overflowing_layers(denoiser: Network) -> list[Network]:
    double = ((block.attn.to_add_out, block.ff_context.linear_out) for block in denoiser.transformer_blocks)
    single = (block.attn.to_out for block in denoiser.single_transformer_blocks)
    return [*(layer for pair in double for layer in pair), *single]


def _tiny_pipeline() -> Pipeline:
    vae = seeded.vae(diffusers.AutoencoderKLFlux2, latent_channels=4)
    vae.bn.running_mean.normal_(0, 0.3)
    vae.bn.running_var.uniform_(0.5, 2)
    qwen = transformers.Qwen3Config(**seeded.qwen_sizes(29, head_dim=4, tie_word_embeddings=True))
    pipeline = diffusers.Flux2KleinPipeline(
        transformer=diffusers.Flux2Transformer2DModel(
            in_channels=16,
            num_layers=2,
            num_single_layers=2,
            num_attention_heads=5,
            attention_head_dim=8,
            axes_dims_rope=(2, 2, 2, 2),
            joint_attention_dim=len(_STATES) * qwen.hidden_size,
            guidance_embeds=False,
        ),
        vae=vae,
        text_encoder=transformers.Qwen3ForCausalLM(qwen),
        tokenizer=seeded.qwen_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    )
    for name in _MODULATIONS:  # Without biases, the gates would start nearly shut.
        getattr(pipeline.transformer, name).linear.weight.data *= 2.5
    return pipeline


SPEC = ModelSpec(
    title="FLUX.2 klein",
    components=(
        DenoiserSpec(
            name="transformer",
            interface=TOKEN_INTERFACE(exact=("guidance", "joint_attention_kwargs")),
            predict=_predict,
            blank_call=_blank_call,
            blocks=joint_blocks,
            lora_targets=(*ATTENTION_LAYERS, "to_qkv_mlp_proj", "to_out"),
            original_names=_original_names,
            places=functools.partial(original_places, names_of=_original_names),
            divide=_divide,
            parallelism=joint_parallelism(_TEXT_TOKENS, overflowing_layers=_overflowing_layers),
            tuning=Tuning(
                set_attention=_set_attention,
                read_together=read_together,
                fused_blocks={
                    Flux2TransformerBlock: flux2_blocks.double,
                    Flux2SingleTransformerBlock: flux2_blocks.single,
                },
            ),
        ),
        language_model(lambda index: _STATES, encode=_encode, reads_padding=True, count_tokens=count_in_chat),
        AutoencoderSpec(encode=_encode_image, file_keys=DECODER_KEYS, places=vae_places),
    ),
    pipelines=PipelineSpec(
        classes={
            "": {"text": "Flux2KleinPipeline", "inpaint": "Flux2KleinInpaintPipeline", "edit": "Flux2KleinPipeline"}
        },
        tune=lambda pipeline: wrap(pipeline, "encode_prompt", _with_asked_states),
        more_arguments=_more_arguments,
        embeds=lambda condition: {"prompt_embeds": condition["states"]},
        as_latents=as_latents,
        ignores_guidance=lambda source: bool(source.index.get("is_distilled")),
        most_references=None,
        reference_size=_reference_size,
        largest_areas={"inpaint": _MEGAPIXEL},
    ),
    adapters=AdapterSpec(
        recognises=_recognises_adapter,
        architecture=_architecture,
        kohya_header=lambda source: {"ss_network_module": "networks.lora_flux_2"},
    ),
    latent_space=_latent_space,
    flow=Flow(shift=_shift, shifts_by_size=True, training_shift="flux"),
    base_of=_base_of,
    tiny_pipeline=_tiny_pipeline,
)
