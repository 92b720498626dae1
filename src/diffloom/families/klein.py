"""FLUX.2 klein, 4B and 9B, base and distilled."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from diffloom.families import seeded
from diffloom.families.base import Condition, Sampling
from diffloom.families.flux import divide_tokens
from diffloom.families.flux.names import DOUBLE, FINAL_MODULATION
from diffloom.families.joint import (
    ATTENTION_LAYERS,
    PATCH,
    TOKEN_INTERFACE,
    JointFamily,
    as_tokens,
    divide_joint_attention,
    from_tokens,
    positions,
    with_reference,
)
from diffloom.families.joint_attention import JointAttention, in_heads, normalise_and_rotate, rope_of_tables
from diffloom.families.language_models import asked_states, chat_tokens, language_model
from diffloom.families.original_layout import renamed_layers
from diffloom.kernels.attention import Kernel
from diffloom.runtime.interface import LatentSpace
from diffloom.runtime.wrapping import wrap
from diffloom.split.group import Group
from diffloom.split.tensor import TensorSharder, divide_feed_forward, scaled, shifted
from diffloom.weights.adapters import OriginalNames
from diffloom.weights.source import Source

_STATES = 9, 18, 27
_MEGAPIXEL = 1024 * 1024
_MODULATIONS = "double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation"
_ORIGINAL_ENDS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in.in_layer": "time_guidance_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_guidance_embed.timestep_embedder.linear_2",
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


def _encode(network: Any, tokenizer: Any, captions: Sequence[str], index: Mapping[str, Any]) -> Condition:
    # The denoiser has no mask, so the padding's states carry meaning and must stay.
    tokens = chat_tokens(tokenizer, captions, thinks=False, padding="max_length").to(network.device)
    output = network(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask, output_hidden_states=True)
    return {"states": torch.cat([output.hidden_states[state] for state in _STATES], -1)}


def _states_of(index: Mapping[str, Any]) -> Sequence[int]:
    return _STATES


def _with_asked_states(encode: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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
        attn: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Sequence[Tensor] | None = None,
    ) -> Tensor:
        projected, width = attn.to_qkv_mlp_proj(hidden_states), attn.heads * attn.head_dim
        *heads, hidden = projected.split([width] * 3 + [projected.shape[-1] - 3 * width], -1)
        (query, key, value), rope = (in_heads(each, attn.norm_q) for each in heads), rope_of_tables(image_rotary_emb)
        query, key = (normalise_and_rotate([part], rope) for part in ((query, attn.norm_q), (key, attn.norm_k)))
        mixed = self.kernel(query, key, value, attention_mask)
        return attn.to_out(torch.cat([mixed.flatten(2), attn.mlp_act_fn(hidden)], -1))


class Klein(JointFamily):
    title = "FLUX.2 klein"
    pipelines: ClassVar = {
        "": {"text": "Flux2KleinPipeline", "inpaint": "Flux2KleinInpaintPipeline", "edit": "Flux2KleinPipeline"}
    }
    most_references = None
    interface = TOKEN_INTERFACE(exact=("guidance", "joint_attention_kwargs"))
    text_encoders = (language_model(_encode, _states_of, reads_padding=True),)
    lora_targets = (*ATTENTION_LAYERS, "to_qkv_mlp_proj", "to_out")
    reads_originals_in_place = True

    def original_names(self, denoiser: Any) -> OriginalNames:
        lists = {
            "double_blocks": ("transformer_blocks", _ORIGINAL_DOUBLE),
            "single_blocks": ("single_transformer_blocks", _ORIGINAL_SINGLE),
        }
        return renamed_layers(denoiser, _ORIGINAL_ENDS, lists) | FINAL_MODULATION

    def base_of(self, shapes: Mapping[str, tuple[int, ...]], name: str) -> str | None:
        """The width tells the size. Only the name tells a base model from a distilled one."""
        widths = (shape[-1] for key, shape in shapes.items() if re.search(r"single_stream_modulation.*weight$", key))
        if (size := {3072: "4B", 4096: "9B"}.get(next(widths, 0))) is None:
            return None
        return f"black-forest-labs/FLUX.2-klein-{'base-' * ('base' in name.lower())}{size}"

    def architecture(self, source: Source) -> str:
        return "Flux.2-klein-" + ("9b" if source.config_of(self.denoiser)["num_attention_heads"] == 32 else "4b")

    def recognises_adapter(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Under the original names it differs from FLUX.1 in its gated MLP, which is six times as wide as a block."""
        is_gated = (
            re.search(r"single_blocks_\d+_linear1_lora_(up|B)", key) and shape[0] in (9 * 3072, 9 * 4096)
            for key, shape in shapes.items()
        )
        return any(re.search("stream_modulation|to_qkv_mlp_proj|ff_linear_in", key) for key in shapes) or any(is_gated)

    def latent_space(self, source: Source) -> LatentSpace:
        factor = 2 ** (len(source.config_of("vae")["block_out_channels"]) - 1)
        channels = source.config_of("transformer")["in_channels"] // PATCH**2
        return LatentSpace(channels, factor, PATCH * factor, PATCH * factor, 128 * factor)

    def own_settings(self, source: Source) -> Mapping[str, Any]:
        return {"steps": 4, "guidance": 1.0} if source.index.get("is_distilled") else {}

    def runs_both_branches(self, source: Source, sampling: Sampling) -> bool:
        return super().runs_both_branches(source, sampling) and not source.index.get("is_distilled")

    def call_arguments(self, pipeline: Any, sampling: Sampling, pictures: int) -> dict[str, Any]:
        """The pipeline takes a negative prompt only as embeddings."""
        arguments = super().call_arguments(pipeline, sampling, pictures)
        if sampling.negative and sampling.guidance > 1 and not pipeline.config.is_distilled:
            arguments["negative_prompt_embeds"] = pipeline.encode_prompt([sampling.negative] * pictures)[0]
        return arguments

    def reference_size(self, source: Source, size: tuple[int, int]) -> tuple[int, int]:
        scale, multiple = min(1, math.sqrt(_MEGAPIXEL / math.prod(size))), self.latent_space(source).multiple
        return int(size[0] * scale) // multiple * multiple, int(size[1] * scale) // multiple * multiple

    def largest_area(self, task: str) -> int | None:
        return _MEGAPIXEL if task == "inpaint" else None

    def encode_image(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The autoencoder's batch norm scales each channel of a patch by itself."""
        distribution = vae.encode(pixels).latent_dist
        mean, std = (F.pixel_unshuffle(each.float(), PATCH) for each in (distribution.mean, distribution.std))
        shift, variance = (each.float()[:, None, None] for each in (vae.bn.running_mean, vae.bn.running_var))
        scale = torch.rsqrt(variance + vae.config.batch_norm_eps)
        return F.pixel_shuffle((mean - shift) * scale, PATCH), F.pixel_shuffle(std * scale, PATCH)

    def pipeline_embeds(self, condition: Condition) -> Condition:
        return {"prompt_embeds": condition["states"]}

    def predict(self, denoiser: Any, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
        """A position is a frame, row, column and word. References are ten frames apart."""
        pictures, words = with_reference(noisy, condition), torch.arange(self.text_tokens, device=time.device).to(time)
        prediction = denoiser(
            hidden_states=as_tokens(pictures),
            timestep=time,
            encoder_hidden_states=condition["states"],
            txt_ids=F.pad(words[:, None], (3, 0)),
            img_ids=F.pad(torch.cat([positions(10 * frame, each) for frame, each in enumerate(pictures)]), (0, 1)),
        ).sample
        return from_tokens(prediction, noisy)

    def flow_shift(self, scheduler_config: Mapping[str, Any], latent_shape: torch.Size) -> float:
        """The pipeline's depends on the steps. This is the base model's, at 50."""
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        return math.exp(compute_empirical_mu(latent_shape[-2:].numel() // PATCH**2, 50))

    def tune(self, denoiser: Any, sequence: Group, kernel: Kernel) -> None:
        kernel = divide_tokens(denoiser, sequence, kernel)
        for block in denoiser.transformer_blocks:
            block.attn.set_processor(JointAttention(kernel))
        for block in denoiser.single_transformer_blocks:
            block.attn.set_processor(_SingleAttention(kernel))

    def tune_pipeline(self, pipeline: Any) -> None:
        wrap(pipeline, "encode_prompt", _with_asked_states)

    def blank_call(self, config: Any, rows: int, height: int, width: int) -> dict[str, Any]:
        tokens = height * width // PATCH**2
        return {
            "hidden_states": torch.zeros(rows, tokens, config.in_channels),
            "encoder_hidden_states": torch.zeros(rows, self.text_tokens, config.joint_attention_dim),
            "timestep": torch.zeros(rows),
            "img_ids": torch.zeros(tokens, 4),
            "txt_ids": torch.zeros(self.text_tokens, 4),
        }

    def divide(self, denoiser: Any, sharder: TensorSharder) -> None:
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

    def overflowing_layers(self, denoiser: Any) -> list[Any]:
        double = ((block.attn.to_add_out, block.ff_context.linear_out) for block in denoiser.transformer_blocks)
        single = (block.attn.to_out for block in denoiser.single_transformer_blocks)
        return [*(layer for pair in double for layer in pair), *single]

    def tiny_pipeline(self) -> Any:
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
