"""The FLUX.2 klein family: 4B and 9B, base and distilled. FLUX.2 [dev] reuses its transformer and autoencoder."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from diffusers.models.transformers.transformer_flux2 import Flux2SingleTransformerBlock, Flux2TransformerBlock
from torch import Tensor

from diffloom import spec
from diffloom.families.flux import names
from diffloom.families.flux.splitting import divide_tokens
from diffloom.families.shared import joint, seeded
from diffloom.families.shared.files import NameTable, has_key, last_dim
from diffloom.families.shared.fused_blocks import BlockHalf, double_block, modulate, split_modulations, within_fp16
from diffloom.families.shared.joint import PATCH
from diffloom.families.shared.joint_attention import Heads, JointAttention, attention_inputs, rope_of_tables
from diffloom.families.shared.language_models import MAX_TOKENS, asked_states, count_in_chat, language_model
from diffloom.kernels import choices
from diffloom.kernels.dispatch import run_fused
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Config, Group, Inputs, Kernel, Network, Pipeline, Sampling, Shapes, Source
from diffloom.spec.parts.attention import KernelProcessor
from diffloom.spec.parts.autoencoders import DECODER_KEYS, vae_places

_STATES = 9, 18, 27
"""The indices of the text encoder's hidden states that the denoiser gets, side by side."""
_SIZES = {3072: "4B", 4096: "9B"}
"""The name of each size of model, by the width of its transformer."""
_MEGAPIXEL = 1024 * 1024
_MODULATIONS = "double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation"
_DOUBLE_BLOCK = {
    **{original: own for original, own in names.DOUBLE_BLOCK.items() if "_attn." in original},
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_SINGLE_BLOCK = {
    "linear1": "attn.to_qkv_mlp_proj",
    "linear2": "attn.to_out",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}
_NAMES = NameTable(
    layers={
        **{name: own.replace("time_text_embed", "time_guidance_embed") for name, own in names.NAMES.layers.items()},
        **{f"{name}.lin": f"{name}.linear" for name in _MODULATIONS},
    },
    blocks={
        "double_blocks": ("transformer_blocks", _DOUBLE_BLOCK),
        "single_blocks": ("single_transformer_blocks", _SINGLE_BLOCK),
    },
    swapped=names.NAMES.swapped,
)


def _with_asked_states(encode: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Run `encode_prompt`, making the text encoder compute the layers in its `text_encoder_out_layers` argument."""
    reset = asked_states.set(inspect.signature(encode).bind(*args, **kwargs).arguments.get("text_encoder_out_layers"))
    try:
        return encode(*args, **kwargs)
    finally:
        asked_states.reset(reset)


def _gated(hidden: Tensor, before: Tensor | None = None) -> Tensor:
    """Apply SwiGLU to the two halves of the channels in a fused kernel, and put any channels of `before` in front."""
    gate, value = hidden.chunk(2, -1)
    return run_fused("activate", gate, value, before, "silu")


class _SingleAttention(KernelProcessor):
    """The attention processor of a FLUX.2 single block, whose input and output layers also hold the block's MLP."""

    def __call__(
        self,
        attn: Network,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Sequence[Tensor] | None = None,
    ) -> Tensor:
        projected = attn.to_qkv_mlp_proj(hidden_states)
        width = attn.heads * attn.head_dim
        *qkv, hidden = projected.split([width] * 3 + [projected.shape[-1] - 3 * width], -1)
        inputs = attention_inputs([Heads.split(qkv, attn.norm_q, attn.norm_k)], rope_of_tables(image_rotary_emb))
        attended = self.kernel(*inputs, attention_mask).flatten(2)
        if choices.fuses("activate", hidden):
            return attn.to_out(_gated(hidden, before=attended))
        return attn.to_out(torch.cat([attended, attn.mlp_act_fn(hidden)], -1))


def _fused_mlp(feed_forward: Network, states: Tensor) -> Tensor:
    return feed_forward.linear_out(_gated(feed_forward.linear_in(states)))


def _half(states: Tensor, embedding: Tensor, first_norm: Network, second_norm: Network, mlp: Network) -> BlockHalf:
    modulations = split_modulations(embedding, 6)
    return BlockHalf(states, modulations, first_norm, second_norm, functools.partial(_fused_mlp, mlp))


def _fused_double_block(
    block: Network,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    text = _half(encoder_hidden_states, temb_mod_txt, block.norm1_context, block.norm2_context, block.ff_context)
    image = _half(hidden_states, temb_mod_img, block.norm1, block.norm2, block.ff)
    return double_block(block.attn, text, image, image_rotary_emb=image_rotary_emb)


def _fused_single_block(
    block: Network, hidden_states: Tensor, temb_mod: Tensor, image_rotary_emb: Sequence[Tensor] | None = None
) -> Tensor:
    shift, scale, gate = split_modulations(temb_mod, 3)
    normalized = modulate(block.norm, hidden_states, shift, scale)
    attended = block.attn(hidden_states=normalized, image_rotary_emb=image_rotary_emb)
    return within_fp16(torch.addcmul(hidden_states, attended, gate))


def _base_of(shapes: Shapes, name: str) -> str | None:
    """Detect klein 4B or 9B by its width. Only the file's name tells a base model from a distilled one."""
    width = last_dim(r"single_stream_modulation.*weight$", shapes)
    if width not in _SIZES:
        return None
    return f"black-forest-labs/FLUX.2-klein-{'base-' if 'base' in name.lower() else ''}{_SIZES[width]}"


def _architecture(source: Source) -> str:
    return "Flux.2-klein-" + ("9b" if source.config_of("transformer")["num_attention_heads"] == 32 else "4b")


def _recognises_lora(shapes: Shapes) -> bool:
    """Return whether a LoRA is for FLUX.2 klein, and not for FLUX.1.

    It then has layers that FLUX.1 lacks, or a `linear1` that is nine times the block's width.
    """
    wide = [key for key, shape in shapes.items() if shape and shape[0] / 9 in _SIZES]
    has_gated_mlp = has_key(r"single_blocks_\d+_linear1_lora_(up|B)", wide)
    return has_gated_mlp or has_key("stream_modulation|to_qkv_mlp_proj|ff_linear_in", shapes)


def _more_arguments(pipeline: Pipeline, sampling: Sampling, batch_size: int) -> dict[str, Any]:
    """Encode the negative prompt, since the pipeline takes it only as embeddings."""
    if sampling.negative and sampling.guidance > 1 and not pipeline.config.is_distilled:
        return {"negative_prompt_embeds": pipeline.encode_prompt([sampling.negative] * batch_size)[0]}
    return {}


def _reference_size(source: Source, size: tuple[int, int]) -> tuple[int, int]:
    """Return a reference image's size as the pipeline makes it: at most a megapixel, rounded down."""
    scale = min(1, math.sqrt(_MEGAPIXEL / math.prod(size)))
    multiple = joint.packed_latents(source).multiple
    return int(size[0] * scale) // multiple * multiple, int(size[1] * scale) // multiple * multiple


def _encode_image(vae: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Encode pixels, and normalize the latents with the batch norm, whose channels are those of a 2×2 patch."""
    distribution = vae.encode(pixels).latent_dist
    mean, std = (F.pixel_unshuffle(tensor.float(), PATCH) for tensor in (distribution.mean, distribution.std))
    shift, variance = (tensor.float()[:, None, None] for tensor in (vae.bn.running_mean, vae.bn.running_var))
    scale = torch.rsqrt(variance + vae.config.batch_norm_eps)
    return F.pixel_shuffle((mean - shift) * scale, PATCH), F.pixel_shuffle(std * scale, PATCH)


def _position_ids(images: Sequence[Tensor], text_tokens: int) -> Inputs:
    """Return the position ids, each of which is (frame, row, column, word). A reference image is at frame 10."""
    image_ids = torch.cat([joint.positions(10 * frame, latents) for frame, latents in enumerate(images)])
    words = torch.arange(text_tokens, device=image_ids.device).float()
    return {"img_ids": F.pad(image_ids, (0, 1)), "txt_ids": F.pad(words[:, None], (3, 0))}


def _shift(scheduler_config: Config, latent_shape: torch.Size) -> float:
    """Return the timestep shift that the base model's pipeline uses for these latents at 50 steps.

    The pipeline's own shift depends on the number of steps.
    """
    from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

    return math.exp(compute_empirical_mu(latent_shape[-2:].numel() // PATCH**2, 50))


def _set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    kernel = divide_tokens(denoiser, sequence, kernel)
    spec.set_processors(denoiser.transformer_blocks, kernel, JointAttention)
    spec.set_processors(denoiser.single_transformer_blocks, kernel, _SingleAttention)


_overflowing_layers = joint.layers_named(
    "transformer_blocks.*.attn.to_add_out",
    "transformer_blocks.*.ff_context.linear_out",
    "single_transformer_blocks.*.attn.to_out",
)


def _tiny_pipeline() -> Pipeline:
    vae = seeded.vae(diffusers.AutoencoderKLFlux2, latent_channels=4)
    vae.bn.running_mean.normal_(0, 0.3)
    vae.bn.running_var.uniform_(0.5, 2)
    qwen = transformers.Qwen3Config(**seeded.qwen_sizes(29, head_dim=4, tie_word_embeddings=True))
    sizes = {"axes_dims_rope": (2, 2, 2, 2), "joint_attention_dim": len(_STATES) * qwen.hidden_size}
    transformer = seeded.transformer(diffusers.Flux2Transformer2DModel, guidance_embeds=False, **sizes)
    for name in _MODULATIONS:  # Without biases, the gates would start nearly shut.
        getattr(transformer, name).linear.weight.data *= 2.5
    return diffusers.Flux2KleinPipeline(
        transformer=transformer,
        vae=vae,
        text_encoder=transformers.Qwen3ForCausalLM(qwen),
        tokenizer=seeded.qwen_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    )


SPEC = spec.ModelSpec(
    title="FLUX.2 klein",
    licence="9B is non-commercial",
    components=(
        joint.packed_denoiser(
            diffusers.Flux2Transformer2DModel,
            text_tokens=MAX_TOKENS,
            positions_of=_position_ids,
            names=_NAMES,
            lora_targets=(*joint.ATTENTION_LAYERS, "to_qkv_mlp_proj", "to_out"),
            gathered=[f"{name}.linear" for name in (*_MODULATIONS, "norm_out")],
            overflowing_layers=_overflowing_layers,
            set_attention=_set_attention,
            fused_blocks={Flux2TransformerBlock: _fused_double_block, Flux2SingleTransformerBlock: _fused_single_block},
        ),
        language_model(
            lambda index: _STATES,
            encode=spec.encoded_by_pipeline("Flux2KleinPipeline", "states"),
            reads_padding=True,  # The denoiser has no mask, so the padding's states carry meaning.
            count_tokens=count_in_chat,
        ),
        spec.AutoencoderSpec(encode=_encode_image, file_keys=DECODER_KEYS, places=vae_places),
    ),
    pipelines=spec.PipelineSpec(
        classes={
            "": {"text": "Flux2KleinPipeline", "inpaint": "Flux2KleinInpaintPipeline", "edit": "Flux2KleinPipeline"}
        },
        tune=lambda pipeline: wrap(pipeline, "encode_prompt", _with_asked_states),
        more_arguments=_more_arguments,
        embeds=spec.embeds_named(prompt_embeds="states"),
        as_latents=joint.unpack_latents,
        ignores_guidance=lambda source: bool(source.index.get("is_distilled")),
        most_references=None,
        reference_size=_reference_size,
        largest_areas={"inpaint": _MEGAPIXEL},
    ),
    adapters=spec.AdapterSpec(
        recognises=_recognises_lora,
        architecture=_architecture,
        kohya_header=lambda source: {"ss_network_module": "networks.lora_flux_2"},
    ),
    latent_space=joint.packed_latents,
    flow=spec.Flow(shift=_shift, shifts_by_size=True, training_shift="flux"),
    base_of=_base_of,
    tiny_pipeline=_tiny_pipeline,
)
