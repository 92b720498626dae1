"""The FLUX.1 family: dev, schnell, Kontext, Fill, and the Canny and Depth models."""

import functools
import re
from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from torch import Tensor

from diffloom import spec
from diffloom.errors import InputError
from diffloom.families.flux import blocks
from diffloom.families.flux.names import NAMES
from diffloom.families.flux.splitting import divide_tokens, overflowing_layers
from diffloom.families.shared import joint, seeded
from diffloom.families.shared.files import config_like, count_blocks, has_key, last_dim
from diffloom.families.shared.joint_attention import JointAttention
from diffloom.io.logs import log
from diffloom.optimize.activations import InPlaceGELU
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Condition, Config, Group, Kernel, Network, Pipeline, Sampling, Shapes, Source, Tasks
from diffloom.spec.parts.encoders import FIRST_PREFIXES, SECOND_PREFIXES, clip_encoder, encoded_from_tokens
from diffloom.spec.pipelines import READS_CONTROL

_T5_TOKENS = 512
_CONTROL = "controlnet_block_samples", "controlnet_single_block_samples"
_PIPELINES = {
    "": spec.usual_tasks("Flux") | {"edit": "FluxKontextPipeline"},
    "FluxControlNetModel": spec.usual_tasks("FluxControlNet"),
    READS_CONTROL: spec.usual_tasks("FluxControl"),
    "fill": {"inpaint": "FluxFillPipeline"},
}


def _t5_states(network: Network, tokens: Tensor) -> Condition:
    # FLUX was trained without a mask, so its padding carries meaning and must stay.
    return {"states": network(tokens)[0]}


def _pooled(network: Network, tokens: Tensor) -> Condition:
    return {"pooled": network(tokens).pooler_output}


def _variant(source: Source) -> str:
    """Return which kind of FLUX.1 a model is (plain, Canny or Depth, or Fill), as a key of `_PIPELINES`.

    The ratio of its input channels to its output channels tells them apart.
    Canny and Depth take a control image beside the latents, and Fill takes the masked image and its mask.
    """
    config = source.known_config_of("transformer")
    ratio = config["in_channels"] / (config["out_channels"] or config["in_channels"]) if config else 1
    return {1: "", 2: READS_CONTROL}.get(ratio, "fill")


def _with_mode_per_image(forward: Any, /, *args: Any, **inputs: Any) -> Any:
    """Repeat a union ControlNet's mode for each batch entry. The img2img pipelines pass only one, which fails."""
    if inputs.get("controlnet_mode") is not None and not args:
        inputs["controlnet_mode"] = inputs["controlnet_mode"].expand(len(inputs["hidden_states"]), 1)
    return forward(*args, **inputs)


def _narrow_tasks(source: Source, tasks: Tasks) -> Tasks:
    if (variant := _variant(source)) and source.controlnets:
        raise InputError(
            f"diffusers has no pipeline for a ControlNet on FLUX.1's {variant} models; leave out the ControlNet"
        )
    return _PIPELINES[variant] if variant else tasks


def _controlnet_config(denoiser: Config, file: spec.LooseFile) -> Config | None:
    """Return the config of a single-file FLUX.1 ControlNet, from its shapes, or None for any other file."""
    shapes = file.shapes
    if "controlnet_blocks.0.weight" not in shapes or not has_key("vector_in|text_embedder", shapes):
        return None
    # XLabs' ControlNets take the control image's pixels, and pack them 2×2 themselves.
    from_pixels = {"conditioning_embedding_channels": denoiser["in_channels"] // 4, "patch_size": 2}
    return config_like(
        "FluxControlNetModel",
        denoiser,
        num_layers=count_blocks(shapes, "controlnet_blocks"),
        num_single_layers=count_blocks(shapes, "controlnet_single_blocks"),
        guidance_embeds=has_key("guidance", shapes),
        num_mode=shapes.get("controlnet_mode_embedder.weight", [None])[0],
        **(from_pixels if count_blocks(shapes, "input_hint_block") else {}),
    )


def _widened_by(denoiser: Config, shapes: Shapes) -> dict[str, Any]:
    """Return the config changes for a control LoRA, which doubles the input layer to turn dev into Canny or Depth."""
    channels = denoiser["in_channels"]
    is_control_lora = last_dim(r"(img_in|x_embedder)\.lora_(A|down)\.", shapes) == 2 * channels
    return {"in_channels": 2 * channels, "out_channels": channels} if is_control_lora else {}


def _base_of(shapes: Shapes, name: str) -> str | None:
    """Detect Kontext by its file name, since its shapes match those of FLUX.1-dev."""
    is_kontext = has_key("vector_in", shapes) and "kontext" in name.lower()
    return "black-forest-labs/FLUX.1-Kontext-dev" if is_kontext else None


def _architecture(source: Source) -> str:
    return "flux-1-dev" if source.config_of("transformer").get("guidance_embeds") else "flux-1-schnell"


def _adjust(source: Source, sampling: Sampling) -> Sampling:
    """Refuse a negative prompt without true CFG, and warn about an edit with a model other than Kontext."""
    uses_true_cfg = (sampling.true_cfg or 1) > 1
    if sampling.negative and not uses_true_cfg:
        raise InputError.about("FLUX.1 uses a negative prompt only with $true_cfg above 1; set $true_cfg to 4, say")
    names = source.index["_class_name"], source.choice.name, *dict(source.choice.parts).values()
    if sampling.task == "edit" and not re.search("kontext", " ".join(names), re.IGNORECASE):
        log.warning(
            "%s does not seem to be Kontext, the only FLUX.1 model that was trained to edit; "
            "if the edit is poor, use FLUX.1 Kontext",
            source.choice.name,
        )
    return replace(sampling, negative=(sampling.negative or "") if uses_true_cfg else None)


def _more_arguments(pipeline: Pipeline, sampling: Sampling, batch_size: int) -> dict[str, Any]:
    """Pass an edit's size as `max_area`, since Kontext's pipeline would otherwise scale it to a megapixel."""
    return {"max_area": sampling.width * sampling.height} if sampling.task == "edit" else {}


def _reference_size(source: Source, size: tuple[int, int]) -> tuple[int, int]:
    """Return the resolution, of those that Kontext was trained on, that is nearest to this aspect ratio."""
    from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS

    return min(PREFERRED_KONTEXT_RESOLUTIONS, key=lambda sides: abs(sides[0] / sides[1] - size[0] / size[1]))


def _set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    denoiser.set_attn_processor(JointAttention(divide_tokens(denoiser, sequence, kernel, dict.fromkeys(_CONTROL, -2))))


def _set_control_attention(controlnet: Network, kernel: Kernel) -> None:
    controlnet.set_attn_processor(JointAttention(kernel))
    wrap(controlnet, "forward", _with_mode_per_image)


def _tiny_pipeline() -> Pipeline:
    return diffusers.FluxPipeline(
        transformer=seeded.transformer(
            diffusers.FluxTransformer2DModel, pooled_projection_dim=16, guidance_embeds=True
        ),
        vae=seeded.flux_vae(),
        text_encoder=seeded.clip(transformers.CLIPTextModel, 16),
        text_encoder_2=seeded.t5(),
        tokenizer=seeded.clip_tokenizer(),
        tokenizer_2=seeded.t5_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    )


SPEC = spec.ModelSpec(
    title="FLUX.1",
    licence="Non-commercial, except schnell",
    components=(
        joint.packed_denoiser(
            diffusers.FluxTransformer2DModel,
            text_tokens=_T5_TOKENS,
            names=NAMES,
            needs_conversion=True,
            gathered=["norm_out.linear"],
            overflowing_layers=overflowing_layers,
            set_attention=_set_attention,
            fused_blocks={FluxTransformerBlock: blocks.double, FluxSingleTransformerBlock: blocks.single},
        ),
        clip_encoder(
            FIRST_PREFIXES, encode=encoded_from_tokens(_pooled), from_tokens=_pooled, embedding_keys=("clip_l",)
        ),
        spec.t5_encoder(
            ("lora_te3_", *SECOND_PREFIXES),
            name="text_encoder_2",
            tokenizer="tokenizer_2",
            encode=encoded_from_tokens(_t5_states, _T5_TOKENS),
            from_tokens=_t5_states,
            embedding_keys=("t5",),
            most_tokens=_T5_TOKENS,
        ),
        spec.SHIFTED_VAE,
        spec.ControlNetSpec(
            stackable=("FluxControlNetModel",),
            config_of_file=_controlnet_config,
            places=NAMES.places,
            set_attention=_set_control_attention,
        ),
    ),
    pipelines=spec.PipelineSpec(
        classes=_PIPELINES,
        narrow_tasks=_narrow_tasks,
        call_names=spec.CALL_NAMES | {"true_cfg": "true_cfg_scale"},
        more_arguments=_more_arguments,
        embeds=spec.embeds_named(prompt_embeds="states", pooled_prompt_embeds="pooled"),
        as_latents=joint.unpack_latents,
        adjust=_adjust,
        negative_text=lambda index, negative: None,  # The pipeline encodes the negative in a separate call.
        reference_size=_reference_size,
    ),
    adapters=spec.AdapterSpec(
        recognises=functools.partial(
            has_key, "single_transformer_blocks|(double|single)_blocks|transformer_blocks_0_attn_"
        ),
        extra_layers=rf"{spec.AdapterSpec.extra_layers}|guidance_(in|embedder)_",  # schnell has no guidance.
        architecture=_architecture,
        kohya_header=lambda source: {"ss_base_model_version": "flux1", "ss_network_module": "networks.lora_flux"},
        input_layer="x_embedder",
        widened_by=_widened_by,
    ),
    latent_space=joint.packed_latents,
    flow=joint.FLOW,
    base_of=_base_of,
    tuned_layers={torch.nn.GELU: InPlaceGELU},
    tiny_pipeline=_tiny_pipeline,
)
