"""FLUX.1, dev and schnell."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import diffusers
import torch
import torch.nn.functional as F
import transformers
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from diffloom.core.errors import InputError
from diffloom.core.interface import DenoiserInterface, LatentSpace
from diffloom.families import seeded
from diffloom.families.attention import QKV
from diffloom.families.base import Condition, Family, Sampling, TextEncoder
from diffloom.families.encoders import (
    FIRST_PREFIXES,
    SECOND_PREFIXES,
    T5_IN_GGUF,
    T5_KEYS,
    clip_encoder,
    divide_t5,
    posterior,
    run_clip,
    tokenize,
)
from diffloom.families.flux.attention import TEXT_QKV, DividedTokens, JointAttention
from diffloom.families.flux.names import of_flux
from diffloom.kernels.attention import Kernel
from diffloom.split.group import Group
from diffloom.split.stages import Layer
from diffloom.split.tensor import TensorSharder, divide_feed_forward, scaled, shifted
from diffloom.weights.adapters import OriginalNames
from diffloom.weights.source import Source

_T5_TOKENS = 512
_PATCH = 2


def _encode_clip(network: Any, tokenizer: Any, captions: Sequence[str], index: Mapping[str, Any]) -> Condition:
    return {"pooled": run_clip(network, tokenizer, captions).pooler_output}


def _encode_t5(network: Any, tokenizer: Any, captions: Sequence[str], index: Mapping[str, Any]) -> Condition:
    # FLUX was trained without a mask, so its padding carries meaning and must stay.
    return _t5_states(network, tokenize(tokenizer, captions, _T5_TOKENS, network.device).input_ids)


def _t5_states(network: Any, tokens: Tensor) -> Condition:
    return {"states": network(tokens)[0]}


def _clip_pooled(network: Any, tokens: Tensor) -> Condition:
    return {"pooled": network(tokens).pooler_output}


def _unchanged(block: Any, *, hidden_states: Tensor, encoder_hidden_states: Tensor, **rest: Any) -> Any:
    return encoder_hidden_states, hidden_states


class Flux(Family):
    title = "FLUX.1"
    pipeline = "FluxPipeline"
    denoiser = "transformer"
    interface = DenoiserInterface(
        latents="hidden_states",
        time="timestep",
        text="encoder_hidden_states",
        output=Transformer2DModelOutput,
        embeddings=("pooled_projections",),
        exact=("guidance", "joint_attention_kwargs"),
        control=("controlnet_block_samples", "controlnet_single_block_samples"),
        branches="calls",
    )
    text_encoders = (
        clip_encoder(
            "text_encoder",
            "tokenizer",
            _encode_clip,
            FIRST_PREFIXES,
            from_tokens=_clip_pooled,
            embedding_keys=("clip_l",),
        ),
        TextEncoder(
            "text_encoder_2",
            "tokenizer_2",
            _encode_t5,
            ("lora_te3_", *SECOND_PREFIXES),
            file_keys=T5_KEYS,
            from_tokens=_t5_states,
            embedding_keys=("t5",),
            gguf_names=T5_IN_GGUF,
            most_tokens=_T5_TOKENS,
            divide=divide_t5,
        ),
    )
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
    adapter_extras = rf"{Family.adapter_extras}|guidance_(in|embedder)_"  # schnell has no guidance.
    is_flow = True
    shifts_by_size = True
    axes = ("data", "stages", "sequence", "tensor")
    call_names: ClassVar = {**Family.call_names, "true_cfg": "true_cfg_scale"}

    def original_names(self, denoiser: Any) -> OriginalNames:
        return of_flux(denoiser)

    def latent_space(self, source: Source) -> LatentSpace:
        factor = 2 ** (len(source.config_of("vae")["block_out_channels"]) - 1)
        channels = source.config_of("transformer")["in_channels"] // _PATCH**2
        return LatentSpace(channels, factor, _PATCH * factor, _PATCH * factor, 128 * factor)

    def recognises_adapter(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        signs = "single_transformer_blocks", "double_blocks", "single_blocks", "transformer_blocks_0_attn_"
        return any(sign in key for key in shapes for sign in signs)

    def complete(self, sampling: Sampling) -> Sampling:
        runs_both = (sampling.true_cfg or 1) > 1
        if sampling.negative and not runs_both:
            raise InputError("FLUX.1 uses a negative prompt only with --true-cfg above 1; add --true-cfg 4, say")
        return replace(super().complete(sampling), negative=(sampling.negative or "") if runs_both else None)

    def few_step_settings(self, source: Source) -> str | None:
        return None if source.config_of("transformer")["guidance_embeds"] else "--steps 4"

    def embeds_for_negative(self, index: Mapping[str, Any], negative: str | None) -> str | None:
        return None  # It has a call of its own.

    def runs_both_branches(self, source: Source, sampling: Sampling) -> bool:
        return sampling.true_cfg > 1

    def encode_image(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return posterior(vae, pixels, vae.config.shift_factor or 0.0, vae.config.scaling_factor)

    def pipeline_embeds(self, condition: Condition) -> Condition:
        return {"prompt_embeds": condition["states"], "pooled_prompt_embeds": condition["pooled"]}

    def predict(self, denoiser: Any, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
        patches = F.pixel_unshuffle(noisy, _PATCH)
        rows, columns = patches.shape[2:]
        positions = torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns))
        prediction = denoiser(
            hidden_states=patches.flatten(2).mT,
            timestep=time,
            # At 1, the distilled model predicts the plain flow, which is what the loss asks of it.
            guidance=torch.ones_like(time) if denoiser.config.guidance_embeds else None,
            pooled_projections=condition["pooled"],
            encoder_hidden_states=condition["states"],
            txt_ids=time.new_zeros(condition["states"].shape[1], 3),
            img_ids=positions.to(time),
        ).sample
        return F.pixel_shuffle(prediction.mT.unflatten(2, (rows, columns)), _PATCH)

    def flow_shift(self, scheduler_config: Mapping[str, Any], latent_shape: torch.Size) -> float:
        from diffusers.pipelines.flux.pipeline_flux import calculate_shift

        if not scheduler_config.get("use_dynamic_shifting"):
            return super().flow_shift(scheduler_config, latent_shape)
        names = "base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift"
        line = [scheduler_config[name] for name in names if name in scheduler_config]
        return math.exp(calculate_shift(latent_shape[-2:].numel() // _PATCH**2, *line))

    def tune(self, denoiser: Any, sequence: Group, kernel: Kernel) -> None:
        if sequence.size > 1:
            kernel = DividedTokens(denoiser, sequence, kernel)
        denoiser.set_attn_processor(JointAttention(kernel))

    def read_together(self, module: Any) -> list[tuple[str, ...]]:
        return [names for names in (QKV, TEXT_QKV) if hasattr(module, names[0])]

    def blank_call(self, config: Any, rows: int, height: int, width: int) -> dict[str, Any]:
        tokens = height * width // _PATCH**2
        return {
            "hidden_states": torch.zeros(rows, tokens, config.in_channels),
            "encoder_hidden_states": torch.zeros(rows, _T5_TOKENS, config.joint_attention_dim),
            "pooled_projections": torch.zeros(rows, config.pooled_projection_dim),
            "timestep": torch.zeros(rows),
            "guidance": torch.zeros(rows) if config.guidance_embeds else None,
            "img_ids": torch.zeros(tokens, 3),
            "txt_ids": torch.zeros(_T5_TOKENS, 3),
        }

    def sequence_traffic(self, denoiser: Any, rows: int, columns: int, ranks: int) -> tuple[float, int]:
        blocks = len(self.layers(denoiser))  # In each, queries, keys and values go out, and the result comes back.
        return 4 * blocks * (rows * columns + _T5_TOKENS) * denoiser.inner_dim * (ranks - 1) / ranks, 2 * blocks

    def divide(self, denoiser: Any, sharder: TensorSharder) -> None:
        heads = sharder.group.share(denoiser.config.num_attention_heads)
        channels = scaled(heads, denoiser.config.attention_head_dim)
        for block in (*denoiser.transformer_blocks, *denoiser.single_transformer_blocks):
            for projection in (block.attn.to_q, block.attn.to_k, block.attn.to_v):
                sharder.column_parallel(projection, channels)
            block.attn.heads = len(heads)
        for block in denoiser.transformer_blocks:
            for projection in (block.attn.add_q_proj, block.attn.add_k_proj, block.attn.add_v_proj):
                sharder.column_parallel(projection, channels)
            for projection in (block.attn.to_out[0], block.attn.to_add_out):
                sharder.row_parallel(projection, channels)
            for feed_forward, norm in ((block.ff, block.norm1), (block.ff_context, block.norm1_context)):
                divide_feed_forward(sharder, [feed_forward.net[0].proj], feed_forward.net[2])
                sharder.gathered(norm.linear)
        for block in denoiser.single_transformer_blocks:
            hidden = sharder.channel_share(block.mlp_hidden_dim)
            assert hidden is not None
            sharder.column_parallel(block.proj_mlp, hidden)
            # One projection takes the heads' channels and then the MLP's.
            sharder.row_parallel(block.proj_out, channels, shifted(hidden, denoiser.inner_dim))
            sharder.gathered(block.norm.linear)
        sharder.gathered(denoiser.norm_out.linear)

    def overflowing_layers(self, denoiser: Any) -> list[Any]:
        double = [
            layer for block in denoiser.transformer_blocks for layer in (block.attn.to_add_out, block.ff_context.net[2])
        ]
        return double + [block.proj_out for block in denoiser.single_transformer_blocks]

    def most_heads(self, denoiser: Any) -> int:
        return denoiser.config.num_attention_heads

    def sequence_limit(self, denoiser: Any, tensor: int) -> int:
        return self.most_heads(denoiser) // tensor

    def layers(self, denoiser: Any) -> list[Layer]:
        # A double block has twice the weights of a single one, but each token meets only half of them.
        lists = "transformer_blocks", "single_transformer_blocks"
        return [Layer(f"{name}.{i}", 1, _unchanged) for name in lists for i in range(len(getattr(denoiser, name)))]

    def tiny_pipeline(self) -> Any:
        tokenizer = seeded.t5_tokenizer()
        t5 = transformers.T5Config(
            vocab_size=len(tokenizer),
            d_model=16,
            d_kv=4,
            d_ff=37,
            num_layers=2,
            num_heads=5,
            feed_forward_proj="gated-gelu",
        )
        return diffusers.FluxPipeline(
            transformer=diffusers.FluxTransformer2DModel(
                in_channels=16,
                num_layers=2,
                num_single_layers=2,
                num_attention_heads=5,
                attention_head_dim=8,
                axes_dims_rope=(2, 2, 4),
                joint_attention_dim=16,
                pooled_projection_dim=16,
                guidance_embeds=True,
            ),
            vae=seeded.vae(scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False),
            text_encoder=seeded.clip(transformers.CLIPTextModel, 16),
            text_encoder_2=transformers.T5EncoderModel(t5),
            tokenizer=seeded.clip_tokenizer(),
            tokenizer_2=tokenizer,
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        )
