"""The Krea 2 family: Raw and Turbo."""

import functools
from collections.abc import Sequence

import diffusers
import torch
import torch.nn.functional as F
import transformers
from diffusers.models.transformers.transformer_krea2 import Krea2RMSNorm, Krea2TransformerBlock
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from diffloom import spec
from diffloom.families.shared import joint, seeded
from diffloom.families.shared.files import NameTable, has_key
from diffloom.families.shared.fused_blocks import rms_modulate, swiglu
from diffloom.families.shared.joint_attention import Heads, additive_mask, attention_inputs, rope_of_tables
from diffloom.families.shared.language_models import language_model
from diffloom.families.shared.qwen_autoencoder import QWEN_VAE, latent_space, tiny_autoencoder
from diffloom.optimize.projections import project_together
from diffloom.spec import Condition, Config, Group, Inputs, Kernel, Network, Pipeline, Shapes, Tokenizer
from diffloom.spec.parts.attention import QKV, KernelProcessor, project_out

_PROJECTIONS = *QKV, "to_gate"
_BY_TOKEN = {"hidden_states": 1, "image_rotary_emb": 0, "attention_mask": -1}
_OUTSIDE_BLOCKS = {
    "first": "img_in",
    "tmlp.0": "time_embed.linear_1",
    "tmlp.2": "time_embed.linear_2",
    "tproj.1": "time_mod_proj",
    "txtmlp.0": "txt_in.norm",
    "txtmlp.1": "txt_in.linear_1",
    "txtmlp.3": "txt_in.linear_2",
    "txtfusion.projector": "text_fusion.projector",
    "last.norm": "final_layer.norm",
    "last.linear": "final_layer.linear",
}
_BLOCK = {
    **{f"attn.w{name}": f"attn.to_{name}" for name in "qkv"},
    **{f"attn.qknorm.{name}norm": f"attn.norm_{name}" for name in "qk"},
    **{f"mlp.{name}": f"ff.{name}" for name in ("gate", "up", "down")},
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    "prenorm": "norm1",
    "postnorm": "norm2",
}


def _states_of(index: Config) -> Sequence[int]:
    """Return the indices of the text encoder's hidden states that the pipeline reads."""
    return index.get("text_encoder_select_layers") or range(2, 36, 3)


def _encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    """Encode captions and drop their padding, which would take 30 MB of cache for each caption."""
    pipeline = diffusers.Krea2Pipeline(None, None, network, tokenizer, None, _states_of(index))
    states, mask = pipeline.encode_prompt(list(captions), network.device)
    texts = [text[is_token] for text, is_token in zip(states, mask, strict=True)]
    masks = [mask.new_ones(len(text)) for text in texts]
    return {"states": pad_sequence(texts, batch_first=True), "mask": pad_sequence(masks, batch_first=True)}


class ZeroCentredRMSNorm(Krea2RMSNorm):
    """Krea's RMS norm, which multiplies by 1 plus its weight. It adds in fp32, so the weight can be in any dtype."""

    @property
    def gain(self) -> Tensor:
        return self.weight.float() + 1

    def forward(self, hidden_states: Tensor) -> Tensor:
        return F.rms_norm(hidden_states.float(), (self.dim,), self.gain, self.eps).to(hidden_states.dtype)


class _GatedAttention(KernelProcessor):
    """Krea's attention processor, with grouped key heads and a sigmoid gate on the result."""

    def __call__(
        self,
        attn: Network,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Sequence[Tensor] | None = None,
    ) -> Tensor:
        projected = project_together(attn, _PROJECTIONS, hidden_states)
        query, key, value, gate = (states.unflatten(-1, (-1, attn.head_dim)) for states in projected)
        heads = Heads(query, key, value, attn.norm_q, attn.norm_k)
        query, key, value = attention_inputs([heads], rope_of_tables(image_rotary_emb))
        if (per_key := attn.num_heads // attn.num_kv_heads) > 1:
            key, value = (states.to(value.dtype).repeat_interleave(per_key, 2) for states in (key, value))
        return project_out(attn, self.kernel(query, key, value, additive_mask(attention_mask, value)) * gate.sigmoid())


def _fused_block(
    block: Network,
    hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor],
    attention_mask: Tensor | None = None,
) -> Tensor:
    modulations = temb.unflatten(-1, (6, -1)) + block.scale_shift_table
    attention_scale, attention_shift, attention_gate, mlp_scale, mlp_shift, mlp_gate = modulations.unbind(-2)
    normalized = rms_modulate(block.norm1, hidden_states, scale=attention_scale, shift=attention_shift)
    attended = block.attn(normalized, attention_mask=attention_mask, image_rotary_emb=image_rotary_emb)
    states = torch.addcmul(hidden_states, attended, attention_gate)
    normalized = rms_modulate(block.norm2, states, scale=mlp_scale, shift=mlp_shift)
    return torch.addcmul(states, swiglu(block.ff.gate, block.ff.up, block.ff.down, normalized), mlp_gate)


def _modulation_tables(denoiser: Network) -> dict[str, str]:
    """Map the original names of the modulation tables to diffusers' names."""
    numbers = range(len(denoiser.transformer_blocks))
    in_blocks = {f"blocks.{number}.mod.lin": f"transformer_blocks.{number}.scale_shift_table" for number in numbers}
    return in_blocks | {"last.modulation.lin": "final_layer.scale_shift_table"}


_NAMES = NameTable(
    layers=_OUTSIDE_BLOCKS,
    blocks={
        "txtfusion.layerwise_blocks": ("text_fusion.layerwise_blocks", _BLOCK),
        "txtfusion.refiner_blocks": ("text_fusion.refiner_blocks", _BLOCK),
        "blocks": ("transformer_blocks", _BLOCK),
    },
    parameters=_modulation_tables,
)


def _base_of(shapes: Shapes, name: str) -> str | None:
    """Detect Krea 2 by its text fusion layers. Only the file's name tells Turbo from Raw."""
    if not has_key(r"(txtfusion|text_fusion)\.projector", shapes):
        return None
    return "krea/Krea-2-" + ("Turbo" if "turbo" in name.lower() else "Raw")


def _position_ids(images: Sequence[Tensor], text_tokens: int) -> Inputs:
    return {"position_ids": F.pad(joint.positions(0, images[0]), (0, 0, text_tokens, 0))}


def _set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    joint.replace_class(denoiser, Krea2RMSNorm, ZeroCentredRMSNorm)
    spec.install_attention(denoiser, sequence, kernel, _GatedAttention, _BY_TOKEN)


def _tiny_pipeline() -> Pipeline:
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 24}
    qwen = transformers.Qwen3VLConfig(
        text_config=seeded.qwen_sizes(4, head_dim=8, rope_parameters=rope),
        vision_config=vision | {"deepstack_visual_indexes": [], "num_position_embeddings": 4, "patch_size": 2},
    )
    return diffusers.Krea2Pipeline(
        transformer=seeded.transformer(
            diffusers.Krea2Transformer2DModel,
            num_layers=4,
            num_attention_heads=6,
            num_key_value_heads=3,
            intermediate_size=53,
            text_hidden_dim=24,
            num_text_layers=2,
            text_num_attention_heads=3,
            text_num_key_value_heads=3,
            text_intermediate_size=37,
            num_layerwise_text_blocks=1,
            num_refiner_text_blocks=1,
        ),
        vae=tiny_autoencoder(),
        text_encoder=transformers.Qwen3VLModel(qwen),
        tokenizer=seeded.qwen_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
        text_encoder_select_layers=(1, 3),
    )


SPEC = spec.ModelSpec(
    title="Krea 2",
    licence="Krea 2 Community License: a revenue limit, and content filters are required",
    components=(
        joint.packed_denoiser(
            diffusers.Krea2Transformer2DModel,
            text_shape=lambda config: (config.num_text_layers, config.text_hidden_dim),
            positions_of=_position_ids,
            names=_NAMES,
            text_in_blocks="before",
            modules_without_rows=lambda denoiser: [denoiser.text_fusion.layerwise_blocks],
            zero_centred_norms=(Krea2RMSNorm,),
            lora_targets=(*_PROJECTIONS, "to_out.0"),
            gathered=["time_mod_proj"],
            set_attention=_set_attention,
            fused_blocks={Krea2TransformerBlock: _fused_block},
            dynamic_dims=_BY_TOKEN,
        ),
        language_model(_states_of, encode=_encode, preamble_tokens=34),
        QWEN_VAE,
    ),
    pipelines=spec.PipelineSpec(
        classes={"": {"text": "Krea2Pipeline"}},
        embeds=spec.embeds_named(prompt_embeds="states", prompt_embeds_mask="mask"),
        as_latents=joint.unpack_latents,
        guidance_is_off_at=0,
    ),
    adapters=spec.AdapterSpec(
        recognises=functools.partial(has_key, r"blocks_\d+_attn_(w[qkvo]|to_gate)|txtfusion|text_fusion"),
        kohya_header=lambda source: {"ss_network_module": "networks.lora_krea2"},
    ),
    latent_space=latent_space,
    flow=joint.FLOW,
    base_of=_base_of,
    why_no_onnx="its text is cut to the prompt's length, while a graph needs a fixed length",
    tiny_pipeline=_tiny_pipeline,
)
