"""The Qwen-Image 2.1 family, with Turbo. One model generates and edits, and its images have transparency."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21ZeroCenterRMSNorm
from torch import Tensor

from diffloom import spec
from diffloom.families.qwen_image21 import autoencoder, schedules, transformer
from diffloom.families.qwen_image21.layout import TOKENS_PER_SLOT, Layout
from diffloom.families.qwen_image21.prefix_cache import MASK, keep_prefix
from diffloom.families.qwen_image21.text import ENCODER, with_slots
from diffloom.families.qwen_image21.tiny import tiny_pipeline
from diffloom.families.shared.files import NameTable, has_key
from diffloom.families.shared.joint import layers_named
from diffloom.runtime import calls
from diffloom.spec import Condition, Inputs, Network, Pipeline, Sampling, Shapes, Source, TensorSharder
from diffloom.spec.parts.sharding import divide_attention

REFERENCE_SIDE = 1024
"""The side of the square to whose area the pipeline scales each reference image."""
_PIPELINE = "QwenImage21Pipeline"
_TEXT_TOKENS = 128
"""The number of text tokens that the planner assumes, since the real number depends on the prompt."""
_NAMES = NameTable(
    layers={},
    blocks={"transformer_blocks": ("transformer_blocks", {"img_mlp.gate_up": "img_mlp.gate_layer img_mlp.proj"})},
)


def _as_latents(tokens: Tensor, height: int, width: int) -> Tensor:
    """Return the latents of the last image in a sequence of tokens."""
    return tokens[:, -height * width :].mT.unflatten(2, (height, width))


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    images = [noisy]
    text = condition["states"]
    is_slot = torch.zeros_like(text[..., 0], dtype=torch.bool)
    slots = []
    if "reference" in condition:
        images.insert(0, condition["reference"])
        start = condition["lead"].shape[1]
        slots.append(range(start, start + images[0].shape[2:].numel() // TOKENS_PER_SLOT))
        text, is_slot = with_slots(condition["lead"], len(slots[0]), text)
    shapes = [(1, *image.shape[2:]) for image in images]
    mask = F.pad(condition["mask"], (text.shape[1] - condition["mask"].shape[1], 0), value=1)
    # Given the layout, diffloom's transformer need not wait for the GPU to read the mask. A baseline's is stock.
    known = {} if transformer.is_stock(denoiser) else {"layout": Layout.of(text.shape[1], shapes, slots)}
    prediction = denoiser(
        hidden_states=torch.cat([image.flatten(2).mT for image in images], 1),
        timestep=time,
        encoder_hidden_states=text,
        encoder_hidden_states_mask=mask if len(noisy) > 1 else None,
        img_shapes=[shapes] * len(noisy),
        img_mask=F.pad(is_slot, (0, noisy.shape[2:].numel() // TOKENS_PER_SLOT), value=True),
        **known,
    ).sample
    return _as_latents(prediction, *noisy.shape[2:])


def _blank_call(config: Any, batch_size: int, height: int, width: int) -> Inputs:
    is_slot = torch.arange(_TEXT_TOKENS + height * width // TOKENS_PER_SLOT) >= _TEXT_TOKENS
    return {
        "hidden_states": torch.zeros(batch_size, height * width, config.in_channels),
        "encoder_hidden_states": torch.zeros(batch_size, _TEXT_TOKENS, config.context_in_dim),
        "timestep": torch.zeros(batch_size),
        "img_shapes": [[(1, height, width)]] * batch_size,
        "img_mask": is_slot.expand(batch_size, -1),
    }


def _divide(denoiser: Network, sharder: TensorSharder) -> None:
    for block in denoiser.transformer_blocks:
        divide_attention(sharder, block.attn)
        spec.divide_feed_forward(sharder, [block.img_mlp.gate_layer, block.img_mlp.proj], block.img_mlp.out)
    sharder.gathered(denoiser.modulation[1])


def _base_of(shapes: Shapes, name: str) -> str | None:
    """Detect Qwen-Image 2.1. Only the file's name tells Turbo, which is not what Viggle's merges of that name are."""
    if not (has_key(r"txt_in\.text_norm\.", shapes) and has_key(r"transformer_blocks\.0\.img_mlp\.out\.", shapes)):
        return None
    is_turbo = "turbo" in name.lower() and "viggle" not in name.lower()
    return "Qwen/Qwen-Image-2.1-Turbo" if is_turbo else "Qwen/Qwen-Image-2.1"


def _recognises(shapes: Shapes) -> bool:
    """Recognise a LoRA by its MLP's names, or else by 32 blocks of width 4096 that have one attention and no more."""
    if has_key(r"transformer_blocks_\d+_img_mlp_(gate_layer|gate_up|proj|out)_", shapes):
        return True
    is_attention_only = all("_attn_to_" in key and "single_" not in key for key in shapes)
    of_last_block = (shape for key, shape in shapes.items() if "transformer_blocks_31_attn_to_" in key)
    return is_attention_only and any(4096 in shape for shape in of_last_block)


def _adjust(source: Source, sampling: Sampling) -> Sampling:
    """Default to an empty negative prompt, without which the pipeline would ignore the guidance."""
    return replace(sampling, negative=sampling.negative or ("" if sampling.guidance > 1 else None))


def _more_arguments(pipeline: Pipeline, sampling: Sampling, count: int) -> Mapping[str, object]:
    return {
        "sigmas": schedules.sigmas_for(pipeline, sampling.steps),
        "output_resolution": REFERENCE_SIDE,
        # `keep_prefix` has a cache of its own, and the pipeline's would keep a server from batching requests.
        "use_kv_cache": not calls.in_declared_call(),
    }


def _reference_size(source: Source, size: tuple[int, int]) -> tuple[int, int]:
    from diffusers.pipelines.qwenimage21.pipeline_qwenimage21 import calculate_dimensions

    return calculate_dimensions(REFERENCE_SIDE**2, size[0] / size[1])[:2]


def _kept_per_token(denoiser: Network) -> int:
    """Return the number of values in a token's keys and values, over all blocks."""
    return 2 * denoiser.config.num_layers * denoiser.inner_dim if denoiser.config.causal_condition else 0


SPEC = spec.ModelSpec(
    title="Qwen-Image 2.1",
    components=(
        spec.transformer_denoiser(
            diffusers.QwenImage21Transformer2DModel,
            branches="calls",
            listed=("img_shapes", "img_mask"),
            text_mask=MASK,
            text_tokens=_TEXT_TOKENS,
            text_in_blocks="before",
            predict=_predict,
            blank_call=_blank_call,
            tune=transformer.tune,
            set_attention=transformer.set_attention,
            wrappers=(keep_prefix,),
            fused_blocks={transformer.Block: transformer.fused_block},
            divide=_divide,
            overflowing_layers=layers_named("transformer_blocks.*.attn.to_out.0", "transformer_blocks.*.img_mlp.out"),
            zero_centred_norms=(QwenImage21ZeroCenterRMSNorm,),
            original_names=_NAMES.original_names,
            places=_NAMES.places,
        ),
        ENCODER,
        autoencoder.SPEC,
    ),
    pipelines=spec.PipelineSpec(
        classes={
            "": {"text": _PIPELINE, "edit": _PIPELINE},
            "modular": {"text": "QwenImage21ModularPipeline"},
            "modular Turbo": {"text": "QwenImage21TurboModularPipeline"},
        },
        call_names=spec.CALL_NAMES | {"guidance": "true_cfg_scale"},
        more_arguments=_more_arguments,
        embeds=spec.embeds_named(prompt_embeds="states", prompt_embeds_mask="mask"),
        as_latents=_as_latents,
        defaults=schedules.defaults,
        adjust=_adjust,
        transparent_prompt=(
            "This is an RGBA image with transparency. {}. "
            "The image has alpha channel and the background is transparent."
        ),
        most_references=10,
        reference_size=_reference_size,
        kept_per_reference_token=_kept_per_token,
    ),
    adapters=spec.AdapterSpec(
        recognises=_recognises,
        kohya_uses_original_names=False,
        kohya_header=lambda source: {"ss_network_module": "networks.lora_qwen_image_21"},
    ),
    latent_space=autoencoder.latent_space,
    flow=schedules.FLOW,
    presets=schedules.PRESETS,
    base_of=_base_of,
    why_no_onnx="its text varies in length, and its denoiser keeps the text's keys and values between steps",
    tuned_layers=autoencoder.TUNED_ON_A_CPU,
    licence="Qwen Research License: no commercial use",
    tiny_pipeline=tiny_pipeline,
)
