"""Z-Image, base and Turbo."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_z_image import RopeEmbedder, ZImageTransformerBlock
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffloom.device.capabilities import has_complex_numbers
from diffloom.families.shared import seeded, single_stream_blocks
from diffloom.families.shared.controlnets import config_like, count_blocks
from diffloom.families.shared.joint import (
    FLOW,
    PATCH,
    divide_joint_attention,
    joint_parallelism,
    patched_latents,
    read_together,
    unchanged,
)
from diffloom.families.shared.joint_attention import JointAttention, as_real, bias_by_key, rope_of_complex
from diffloom.families.shared.language_models import chat_tokens, count_in_chat, language_model
from diffloom.kernels.attention import Kernel
from diffloom.runtime.interface import DenoiserInterface, Inputs, LatentSpace
from diffloom.runtime.stock import Config, Network, Pipeline, Shapes, Tokenizer
from diffloom.runtime.wrapping import wrap
from diffloom.spec import (
    AdapterSpec,
    Condition,
    ControlNetSpec,
    DenoiserSpec,
    ModelSpec,
    PipelineSpec,
    Tuning,
)
from diffloom.spec.parts.attention import QKV, project_out
from diffloom.spec.parts.autoencoders import DECODER_KEYS, SHIFTED_VAE, pixels_per_latent
from diffloom.split.group import Group
from diffloom.split.sequence import DividedTokens
from diffloom.split.stages import Block
from diffloom.split.tensor import TensorSharder, divide_feed_forward
from diffloom.weights.adapters import OriginalNames
from diffloom.weights.loose import LooseFile
from diffloom.weights.original_layout import original_places, renamed_layers
from diffloom.weights.source import Source

_TOKEN_MULTIPLE, _TEXT_TOKENS = 32, 128
_CONTROL = "controlnet_block_samples"
_LISTS = "noise_refiner", "context_refiner", "layers"
_BY_TOKEN = {"x": 1, "attn_mask": 1, "freqs_cis": 1}
_ORIGINAL_ENDS = {
    "x_embedder": "all_x_embedder.2-1",
    **{f"final_layer.{name}": f"all_final_layer.2-1.{name}" for name in ("linear", "adaLN_modulation.1")},
}
_ORIGINAL_BLOCK = {
    "attention.qkv": "attention.to_q attention.to_k attention.to_v",
    "attention.out": "attention.to_out.0",
    "attention.q_norm": "attention.norm_q",
    "attention.k_norm": "attention.norm_k",
}


def _encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    tokens = chat_tokens(tokenizer, captions, thinks=True, padding=True).to(network.device)
    output = network(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask, output_hidden_states=True)
    return {"states": output.hidden_states[-2], "mask": tokens.attention_mask}


def _texts(condition: Condition) -> list[Tensor]:
    lengths = condition["mask"].sum(1).tolist()
    return [states[:length] for states, length in zip(condition["states"], lengths, strict=True)]


class _Rope(RopeEmbedder):
    freqs_cis: Any

    def __call__(self, ids: Tensor) -> Tensor:
        if self.freqs_cis is None and not has_complex_numbers(ids.device):
            self.freqs_cis = list(map(as_real, self.precompute_freqs_cis(self.axes_dims, self.axes_lens, self.theta)))
        return super().__call__(ids)


class _Attention(JointAttention):
    def __call__(  # type: ignore[override]
        self,
        attn: Network,
        hidden_states: Tensor,
        encoder_hidden_states: None = None,
        attention_mask: Tensor | None = None,
        freqs_cis: Tensor | None = None,
    ) -> Tensor:
        mask, rope = bias_by_key(attention_mask, hidden_states), freqs_cis is not None and rope_of_complex(freqs_cis)
        return project_out(attn, self.attend(attn, hidden_states, None, mask, rope or None))


def _with_control_cut(forward: Callable[..., Any], /, *args: Any, **inputs: Any) -> Any:
    """A ControlNet pads its results for the longest text of the batch, which may be another rank's."""
    if samples := inputs.get(_CONTROL):
        counts = inputs["x"][0].shape[1:].numel() // PATCH**2, max(map(len, inputs["cap_feats"]))
        length = sum(count + -count % _TOKEN_MULTIPLE for count in counts)
        inputs[_CONTROL] = tree_map_only(Tensor, lambda each: each[:, :length], samples)
    return forward(*args, **inputs)


def _original_names(denoiser: Network) -> OriginalNames:
    return renamed_layers(denoiser, _ORIGINAL_ENDS, {name: (name, _ORIGINAL_BLOCK) for name in _LISTS})


def _controlnet_config(denoiser: Config, file: LooseFile) -> Config | None:
    """The ControlNet's blocks are spread evenly. From version 2.1, further blocks control the refiner."""
    if (embedder := file.shapes.get("control_all_x_embedder.2-1.weight")) is None:
        return None
    layers, first = denoiser["n_layers"], "control_noise_refiner.0.before_proj.weight"
    channels = embedder[1] // PATCH**2
    has_own = first in file.shapes and bool(file.read(first).any())
    refiner = "control_noise_refiner" if has_own else "control_layers" if channels > denoiser["in_channels"] else None
    return config_like(
        "ZImageControlNetModel",
        denoiser,
        control_in_dim=channels,
        control_layers_places=list(range(0, layers, layers // count_blocks(file.shapes, "control_layers"))),
        control_refiner_layers_places=list(range(denoiser["n_refiner_layers"])),
        add_control_noise_refiner=refiner,
    )


def _base_of(shapes: Shapes, name: str) -> str | None:
    """Most files descend from Turbo. The base model's own are called z_image_bf16 and the like."""
    if not any(key.endswith("cap_pad_token") for key in shapes):
        return None
    is_base = re.search(r"base|z.?image.(bf16|fp|q\d)", name, re.IGNORECASE)
    return "Tongyi-MAI/Z-Image" + "-Turbo" * (not is_base)


def _recognises_adapter(shapes: Shapes) -> bool:
    signs = r"layers_\d+_(attention_(to_|qkv)|adaLN_modulation|feed_forward_w)|noise_refiner"
    return any(re.search(signs, key) for key in shapes)


def _latent_space(source: Source) -> LatentSpace:
    return patched_latents(source.config_of("transformer")["in_channels"], pixels_per_latent(source))


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    """Z-Image's time rises from noise to the image, so its flow points the other way."""
    return -torch.stack(denoiser(list(noisy.unsqueeze(2)), 1 - time, _texts(condition)).sample).squeeze(2)


def _set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    _set_control_attention(denoiser, kernel)
    denoiser.rope_embedder.__class__ = _Rope
    if sequence.size > 1:
        divided = DividedTokens(sequence, kernel)
        divided.divide_inputs(denoiser, {_CONTROL: 1})
        divided.divide_at(denoiser.layers, _BY_TOKEN, ["x"])
        divided.gather_after(next(iter(denoiser.all_final_layer.values())))
        for block in denoiser.noise_refiner:  # A ControlNet runs these too, and adds to all tokens in between.
            divided.divide_at([block], _BY_TOKEN, ["x"])
            divided.gather_after(block)
        for block in (*denoiser.noise_refiner, *denoiser.layers):
            block.attention.set_processor(_Attention(divided))
    wrap(denoiser, "forward", _with_control_cut)


def _set_control_attention(controlnet: Network, kernel: Kernel) -> None:
    for attention in (each for each in controlnet.modules() if hasattr(each, "processor")):
        attention.set_processor(_Attention(kernel))


def _blank_call(config: Any, rows: int, height: int, width: int) -> Inputs:
    return {
        "x": [torch.zeros(config.in_channels, 1, height, width)] * rows,
        "t": torch.zeros(rows),
        "cap_feats": [torch.zeros(_TEXT_TOKENS, config.cap_feat_dim)] * rows,
    }


def _divide(denoiser: Network, sharder: TensorSharder) -> None:
    for block in (block for name in _LISTS for block in getattr(denoiser, name)):
        divide_joint_attention(sharder, block.attention)
        divide_feed_forward(sharder, [block.feed_forward.w1, block.feed_forward.w3], block.feed_forward.w2)
        if block.modulation:
            sharder.gathered(block.adaLN_modulation[0])


def _blocks(denoiser: Network) -> list[Block]:
    """The refiners stay on the first stage, where the block that joins their tokens is."""
    costs = dict(zip(_LISTS, (1, 0.03, 1), strict=True))
    layers = [(name, index) for name in _LISTS for index in range(len(getattr(denoiser, name)))]
    starts = {layers[0], *(("layers", index) for index in range(1, len(denoiser.layers)))}
    # The step cache adds to the refined tokens, so the last stage needs them too.
    skips = {("noise_refiner", len(denoiser.noise_refiner) - 1): "{}.{}".format(*layers[-1])}
    return [
        Block(f"{name}.{i}", costs[name], unchanged, skips.get((name, i)), (name, i) in starts, name == "layers")
        for name, i in layers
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
        vae=seeded.vae(scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False),
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**seeded.qwen_sizes(3, head_dim=8))),
        tokenizer=seeded.qwen_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0),
    )


# GGUF's converters drop the leading dimension of these.
_RESHAPED = {each: each for each in ("x_pad_token", "cap_pad_token")}
SPEC = ModelSpec(
    title="Z-Image",
    components=(
        DenoiserSpec(
            name="transformer",
            interface=DenoiserInterface(
                latents="x",
                time="t",
                text="cap_feats",
                output=Transformer2DModelOutput,
                control=(_CONTROL,),
                rows_are_lists=True,
            ),
            predict=_predict,
            conditions_on_host=("mask",),
            blank_call=_blank_call,
            blocks=_blocks,
            text_in_blocks="after",
            modules_without_rows=lambda denoiser: [denoiser.all_x_embedder, denoiser.cap_embedder],
            lora_targets=(*QKV, "to_out.0", "w1", "w2", "w3"),
            original_names=_original_names,
            places=functools.partial(original_places, names_of=_original_names, renamed=_RESHAPED),
            divide=_divide,
            parallelism=joint_parallelism(_TEXT_TOKENS, _blocks, most_heads=lambda denoiser: denoiser.config.n_heads),
            tuning=Tuning(
                set_attention=_set_attention,
                read_together=read_together,
                fused_blocks={ZImageTransformerBlock: single_stream_blocks.z_image},
                dynamic_dims=_BY_TOKEN,
            ),
        ),
        language_model(lambda index: [-2], encode=_encode, count_tokens=count_in_chat),
        replace(SHIFTED_VAE, file_keys=DECODER_KEYS),
        ControlNetSpec(
            config_of_file=_controlnet_config,
            places=functools.partial(original_places, names_of=_original_names),
            set_attention=_set_control_attention,
        ),
    ),
    pipelines=PipelineSpec(
        classes={
            "": {"text": "ZImagePipeline", "redraw": "ZImageImg2ImgPipeline", "inpaint": "ZImageInpaintPipeline"},
            "ZImageControlNetModel": {"text": "ZImageControlNetPipeline", "inpaint": "ZImageControlNetInpaintPipeline"},
        },
        embeds=lambda condition: {"prompt_embeds": _texts(condition)},
        guidance_is_off_at=0,
    ),
    adapters=AdapterSpec(
        recognises=_recognises_adapter, kohya_header=lambda source: {"ss_network_module": "networks.lora_zimage"}
    ),
    latent_space=_latent_space,
    flow=dataclasses.replace(FLOW, training_shift=2.0),
    base_of=_base_of,
    why_no_onnx="its denoiser takes lists whose lengths follow the prompt, and rotates with complex numbers",
    tiny_pipeline=_tiny_pipeline,
)
