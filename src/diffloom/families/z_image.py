"""The Z-Image family: base and Turbo."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers
from diffusers.models.transformers.transformer_z_image import RopeEmbedder, ZImageTransformerBlock
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffloom import spec
from diffloom.device.capabilities import has_complex_numbers
from diffloom.families.shared import seeded
from diffloom.families.shared.files import NameTable, config_like, count_blocks, has_key
from diffloom.families.shared.fused_blocks import rms_modulate, split_modulations, swiglu
from diffloom.families.shared.joint import FLOW, PATCH, patched_latents
from diffloom.families.shared.joint_attention import additive_mask, as_real, attend_jointly, rope_of_complex
from diffloom.families.shared.language_models import count_in_chat, encode_chats, language_model
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Condition, Config, Group, Inputs, Kernel, Network, Pipeline, Shapes, Source, Tokenizer
from diffloom.spec.parts.attention import QKV, KernelProcessor, project_out
from diffloom.spec.parts.autoencoders import DECODER_KEYS, pixels_per_latent
from diffloom.spec.structure import input_tokens
from diffloom.weights.original_layout import original_places

_TOKEN_MULTIPLE = 32
"""The transformer pads the image's tokens, and the text's, to a multiple of this number."""
_TEXT_TOKENS = 128
"""The number of text tokens that the planner assumes, since the real number depends on the prompt."""
_CONTROL = "controlnet_block_samples"
_BLOCK_COSTS = {"noise_refiner": 1, "context_refiner": 0.03, "layers": 1}
"""The transformer's lists of blocks in running order, each with the relative cost of one block."""
_BY_TOKEN = {"x": 1, "attn_mask": 1, "freqs_cis": 1}
_BLOCK = {
    "attention.qkv": "attention.to_q attention.to_k attention.to_v",
    "attention.out": "attention.to_out.0",
    "attention.q_norm": "attention.norm_q",
    "attention.k_norm": "attention.norm_k",
}
_NAMES = NameTable(
    layers={
        "x_embedder": "all_x_embedder.2-1",
        "final_layer.linear": "all_final_layer.2-1.linear",
        "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
    },
    blocks={name: (name, _BLOCK) for name in _BLOCK_COSTS},
)
_RESHAPED = {"x_pad_token": "x_pad_token", "cap_pad_token": "cap_pad_token"}
"""The parameters whose first dimension is dropped in GGUF files."""


def _encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    states, mask = encode_chats(network, tokenizer, captions, thinks=True, padding="longest")
    return {"states": states[-2], "mask": mask}


def _unpadded_texts(condition: Condition) -> list[Tensor]:
    """Return each caption's hidden states without their padding, as the list that the transformer takes."""
    lengths = condition["mask"].sum(1).tolist()
    return [states[:length] for states, length in zip(condition["states"], lengths, strict=True)]


class _Rope(RopeEmbedder):
    """Z-Image's rotary embedder, with real tables on a device that has no complex numbers."""

    freqs_cis: Any

    def __call__(self, ids: Tensor) -> Tensor:
        if self.freqs_cis is None and not has_complex_numbers(ids.device):
            self.freqs_cis = list(map(as_real, self.precompute_freqs_cis(self.axes_dims, self.axes_lens, self.theta)))
        return super().__call__(ids)


class _Attention(KernelProcessor):
    """Z-Image's attention processor, for one sequence of tokens with a complex rotary table."""

    def __call__(
        self,
        attn: Network,
        hidden_states: Tensor,
        encoder_hidden_states: None = None,
        attention_mask: Tensor | None = None,
        freqs_cis: Tensor | None = None,
    ) -> Tensor:
        mask = additive_mask(attention_mask, hidden_states)
        rope = None if freqs_cis is None else rope_of_complex(freqs_cis)
        return project_out(attn, attend_jointly(self.kernel, attn, hidden_states, None, mask, rope))


def _trim_control_padding(forward: Callable[..., Any], /, *args: Any, **inputs: Any) -> Any:
    """Trim a ControlNet's residuals to this call's tokens. They are padded for the longest prompt of any rank."""
    if samples := inputs.get(_CONTROL):
        counts = inputs["x"][0].shape[1:].numel() // PATCH**2, max(map(len, inputs["cap_feats"]))
        length = sum(count + -count % _TOKEN_MULTIPLE for count in counts)
        inputs[_CONTROL] = tree_map_only(Tensor, lambda residual: residual[:, :length], samples)
    return forward(*args, **inputs)


def _fused_block(
    block: Network, x: Tensor, attn_mask: Tensor | None, freqs_cis: Tensor, adaln_input: Tensor | None = None
) -> Tensor:
    attention_scale = attention_gate = mlp_scale = mlp_gate = None
    if block.modulation:
        embedding = block.adaLN_modulation(adaln_input)
        attention_scale, _, mlp_scale, _ = split_modulations(embedding, 4)
        _, attention_gate, _, mlp_gate = split_modulations(embedding.tanh(), 4)
    normalized = rms_modulate(block.attention_norm1, x, scale=attention_scale)
    attended = block.attention(normalized, attention_mask=attn_mask, freqs_cis=freqs_cis)
    x = rms_modulate(block.attention_norm2, attended, gate=attention_gate, residual=x)
    mlp = block.feed_forward
    hidden = swiglu(mlp.w1, mlp.w3, mlp.w2, rms_modulate(block.ffn_norm1, x, scale=mlp_scale))
    return rms_modulate(block.ffn_norm2, hidden, gate=mlp_gate, residual=x)


def _controlnet_config(denoiser: Config, file: spec.LooseFile) -> Config | None:
    """Return the config of a single-file Z-Image ControlNet, from its shapes, or None for any other file.

    Its blocks are spread evenly over the transformer's. From version 2.1, further blocks control the refiner.
    """
    if (embedder := file.shapes.get("control_all_x_embedder.2-1.weight")) is None:
        return None
    layers = denoiser["n_layers"]
    channels = embedder[1] // PATCH**2
    refiner_input = "control_noise_refiner.0.before_proj.weight"
    if refiner_input in file.shapes and file.read(refiner_input).any():
        refiner: str | None = "control_noise_refiner"
    else:
        refiner = "control_layers" if channels > denoiser["in_channels"] else None
    return config_like(
        "ZImageControlNetModel",
        denoiser,
        control_in_dim=channels,
        control_layers_places=list(range(0, layers, layers // count_blocks(file.shapes, "control_layers"))),
        control_refiner_layers_places=list(range(denoiser["n_refiner_layers"])),
        add_control_noise_refiner=refiner,
    )


def _base_of(shapes: Shapes, name: str) -> str | None:
    """Detect Z-Image, and assume Turbo unless the file is named like the base model's own, such as z_image_bf16."""
    if not has_key("cap_pad_token$", shapes):
        return None
    is_base = re.search(r"base|z.?image.(bf16|fp|q\d)", name, re.IGNORECASE)
    return "Tongyi-MAI/Z-Image" if is_base else "Tongyi-MAI/Z-Image-Turbo"


def _latent_space(source: Source) -> spec.LatentSpace:
    return patched_latents(source.config_of("transformer")["in_channels"], pixels_per_latent(source))


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    """Call the transformer for training. Z-Image's time rises from noise to image, so time and flow are flipped."""
    return -torch.stack(denoiser(list(noisy.unsqueeze(2)), 1 - time, _unpadded_texts(condition)).sample).squeeze(2)


def _set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    spec.set_processors(denoiser, kernel, _Attention)
    denoiser.rope_embedder.__class__ = _Rope
    if sequence.size > 1:
        divided = spec.DividedTokens(sequence, kernel)
        divided.divide_inputs(denoiser, {_CONTROL: 1})
        divided.divide_at(denoiser.layers, _BY_TOKEN, ["x"])
        divided.gather_after(next(iter(denoiser.all_final_layer.values())))
        for block in denoiser.noise_refiner:  # A ControlNet adds to all tokens between these blocks.
            divided.divide_at([block], _BY_TOKEN, ["x"])
            divided.gather_after(block)
        for blocks in (denoiser.noise_refiner, denoiser.layers):
            spec.set_processors(blocks, divided, _Attention)
    wrap(denoiser, "forward", _trim_control_padding)


def _blank_call(config: Any, batch_size: int, height: int, width: int) -> Inputs:
    return {
        "x": [torch.zeros(config.in_channels, 1, height, width)] * batch_size,
        "t": torch.zeros(batch_size),
        "cap_feats": [torch.zeros(_TEXT_TOKENS, config.cap_feat_dim)] * batch_size,
    }


def _blocks(denoiser: Network) -> list[spec.Block]:
    """List the transformer's blocks, for pipeline parallelism and the step cache.

    The refiner blocks stay on the first stage, with the block that joins their tokens.
    """
    # The step cache adds to the refined image tokens, so the last stage needs them too.
    skips = {f"noise_refiner.{len(denoiser.noise_refiner) - 1}": f"layers.{len(denoiser.layers) - 1}"}
    return [
        spec.Block(
            f"{name}.{index}",
            cost,
            input_tokens,
            skips_to=skips.get(f"{name}.{index}"),
            may_start_stage=index > 0 if name == "layers" else (name, index) == ("noise_refiner", 0),
            may_be_skipped=name == "layers",
        )
        for name, cost in _BLOCK_COSTS.items()
        for index in range(len(getattr(denoiser, name)))
    ]


def _tiny_pipeline() -> Pipeline:
    return diffusers.ZImagePipeline(
        transformer=diffusers.ZImageTransformer2DModel(
            in_channels=4,
            dim=40,
            n_heads=5,
            n_kv_heads=5,
            axes_dims=[2, 2, 4],
            n_layers=4,
            n_refiner_layers=1,
            cap_feat_dim=24,
        ),
        vae=seeded.flux_vae(),
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**seeded.qwen_sizes(3, head_dim=8))),
        tokenizer=seeded.qwen_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0),
    )


SPEC = spec.ModelSpec(
    title="Z-Image",
    components=(
        spec.transformer_denoiser(
            diffusers.ZImageTransformer2DModel,
            time="t",
            text="cap_feats",
            rows_are_lists=True,
            text_tokens=_TEXT_TOKENS,
            predict=_predict,
            conditions_on_host=("mask",),
            blank_call=_blank_call,
            blocks=_blocks,
            text_in_blocks="after",
            modules_without_rows=lambda denoiser: [denoiser.all_x_embedder, denoiser.cap_embedder],
            lora_targets=(*QKV, "to_out.0", "w1", "w2", "w3"),
            original_names=_NAMES.original_names,
            places=functools.partial(original_places, names_of=_NAMES.original_names, renamed=_RESHAPED),
            set_attention=_set_attention,
            fused_blocks={ZImageTransformerBlock: _fused_block},
            dynamic_dims=_BY_TOKEN,
        ),
        language_model(lambda index: [-2], encode=_encode, count_tokens=count_in_chat),
        replace(spec.SHIFTED_VAE, file_keys=DECODER_KEYS),
        spec.ControlNetSpec(
            config_of_file=_controlnet_config,
            places=_NAMES.places,
            set_attention=functools.partial(spec.set_processors, processor=_Attention),
        ),
    ),
    pipelines=spec.PipelineSpec(
        classes={
            "": spec.usual_tasks("ZImage"),
            "ZImageControlNetModel": {"text": "ZImageControlNetPipeline", "inpaint": "ZImageControlNetInpaintPipeline"},
        },
        embeds=lambda condition: {"prompt_embeds": _unpadded_texts(condition)},
        guidance_is_off_at=0,
    ),
    adapters=spec.AdapterSpec(
        recognises=functools.partial(
            has_key, r"layers_\d+_(attention_(to_|qkv)|adaLN_modulation|feed_forward_w)|noise_refiner"
        ),
        kohya_header=lambda source: {"ss_network_module": "networks.lora_zimage"},
    ),
    latent_space=_latent_space,
    flow=replace(FLOW, training_shift=2.0),
    base_of=_base_of,
    why_no_onnx="its denoiser takes lists whose lengths follow the prompt, and rotates with complex numbers",
    tiny_pipeline=_tiny_pipeline,
)
