"""FLUX.1: dev, schnell, Kontext, Fill, and the Canny and Depth models."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from torch import Tensor

from diffloom.errors import InputError
from diffloom.families.flux import blocks
from diffloom.families.flux.names import of_flux
from diffloom.families.flux.splitting import divide_tokens, divide_with_modulation, overflowing_layers
from diffloom.families.shared import seeded
from diffloom.families.shared.controlnets import config_like, count_blocks
from diffloom.families.shared.joint import (
    ATTENTION_LAYERS,
    FLOW,
    PATCH,
    TOKEN_INTERFACE,
    as_latents,
    as_tokens,
    from_tokens,
    joint_blocks,
    joint_parallelism,
    patched_latents,
    positions,
    read_together,
    with_reference,
)
from diffloom.families.shared.joint_attention import JointAttention
from diffloom.io.logs import log
from diffloom.kernels.attention import Kernel
from diffloom.optimize.activations import InPlaceGELU
from diffloom.runtime.interface import Inputs, LatentSpace
from diffloom.runtime.stock import Config, Network, Pipeline, Shapes, Tokenizer
from diffloom.runtime.wrapping import wrap
from diffloom.spec import (
    AdapterSpec,
    Condition,
    ControlNetSpec,
    DenoiserSpec,
    ModelSpec,
    PipelineSpec,
    Sampling,
    Tuning,
)
from diffloom.spec.parts.autoencoders import SHIFTED_VAE, pixels_per_latent
from diffloom.spec.parts.encoders import (
    FIRST_PREFIXES,
    SECOND_PREFIXES,
    clip_encoder,
    run_clip,
    t5_encoder,
    tokenize,
)
from diffloom.spec.pipelines import CALL_NAMES, READS_CONTROL, Tasks
from diffloom.split.group import Group
from diffloom.weights.loose import LooseFile
from diffloom.weights.original_layout import original_places
from diffloom.weights.source import Source

_T5_TOKENS = 512
_TASKS = {"text": "", "redraw": "Img2Img", "inpaint": "Inpaint"}
_CONTROL = "controlnet_block_samples", "controlnet_single_block_samples"
_PLACES = functools.partial(original_places, names_of=of_flux)


def _encode_clip(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    return {"pooled": run_clip(network, tokenizer, captions).pooler_output}


def _encode_t5(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    # FLUX was trained without a mask, so its padding carries meaning and must stay.
    return _t5_states(network, tokenize(tokenizer, captions, _T5_TOKENS, network.device).input_ids)


def _t5_states(network: Network, tokens: Tensor) -> Condition:
    return {"states": network(tokens)[0]}


def _clip_pooled(network: Network, tokens: Tensor) -> Condition:
    return {"pooled": network(tokens).pooler_output}


_PIPELINES = {
    kind: {task: f"Flux{prefix}{name}Pipeline" for task, name in _TASKS.items()}
    for kind, prefix in (("", ""), ("FluxControlNetModel", "ControlNet"), (READS_CONTROL, "Control"))
} | {"fill": {"inpaint": "FluxFillPipeline"}}
_PIPELINES[""]["edit"] = "FluxKontextPipeline"


def _variant(source: Source) -> str:
    """Fill takes the masked image and its mask beside the latents, and Canny and Depth a control image."""
    config = source.known_config_of("transformer")
    ratio = config["in_channels"] / (config["out_channels"] or config["in_channels"]) if config else 1
    return "" if ratio == 1 else READS_CONTROL if ratio == 2 else "fill"


def _with_mode_by_row(forward: Any, /, *args: Any, **inputs: Any) -> Any:
    """The pipelines that redraw give one mode for the whole batch, which the ControlNet cannot take."""
    if inputs.get("controlnet_mode") is not None and not args:
        inputs["controlnet_mode"] = inputs["controlnet_mode"].expand(len(inputs["hidden_states"]), 1)
    return forward(*args, **inputs)


def _latent_space(source: Source) -> LatentSpace:
    config = source.config_of("transformer")
    return patched_latents((config["out_channels"] or config["in_channels"]) // PATCH**2, pixels_per_latent(source))


def _narrow_tasks(source: Source, tasks: Tasks) -> Tasks:
    if (variant := _variant(source)) and source.controlnets:
        raise InputError(
            f"diffusers has no pipeline for a ControlNet on FLUX.1's {variant} models; leave out the ControlNet"
        )
    return _PIPELINES[variant] if variant else tasks


def _controlnet_config(denoiser: Config, file: LooseFile) -> Config | None:
    shapes = file.shapes
    if "controlnet_blocks.0.weight" not in shapes or not any(
        re.search("vector_in|text_embedder", key) for key in shapes
    ):
        return None
    # XLabs' read the control image's pixels, and pack them 2×2 themselves.
    from_pixels = {"conditioning_embedding_channels": denoiser["in_channels"] // 4, "patch_size": 2}
    return config_like(
        "FluxControlNetModel",
        denoiser,
        num_layers=count_blocks(shapes, "controlnet_blocks"),
        num_single_layers=count_blocks(shapes, "controlnet_single_blocks"),
        guidance_embeds=any("guidance" in key for key in shapes),
        num_mode=shapes.get("controlnet_mode_embedder.weight", [None])[0],
        **(from_pixels if count_blocks(shapes, "input_hint_block") else {}),
    )


def _widened_by(denoiser: Config, shapes: Shapes) -> dict[str, Any]:
    """A control LoRA turns dev into the Canny or Depth model."""
    own = denoiser["in_channels"]
    downs = [shape for key, shape in shapes.items() if re.search(r"(img_in|x_embedder)\.lora_(A|down)\.", key)]
    return {"in_channels": 2 * own, "out_channels": own} if downs and downs[0][-1] == 2 * own else {}


def _base_of(shapes: Shapes, name: str) -> str | None:
    """Kontext has the shapes of dev."""
    is_flux = any("vector_in" in key for key in shapes)
    return "black-forest-labs/FLUX.1-Kontext-dev" if is_flux and re.search("kontext", name, re.IGNORECASE) else None


def _architecture(source: Source) -> str:
    return "flux-1-dev" if source.config_of("transformer").get("guidance_embeds") else "flux-1-schnell"


def _recognises_adapter(shapes: Shapes) -> bool:
    signs = "single_transformer_blocks", "double_blocks", "single_blocks", "transformer_blocks_0_attn_"
    return any(sign in key for key in shapes for sign in signs)


def _adjust(source: Source, sampling: Sampling) -> Sampling:
    runs_both = (sampling.true_cfg or 1) > 1
    if sampling.negative and not runs_both:
        raise InputError("FLUX.1 uses a negative prompt only with --true-cfg above 1; add --true-cfg 4, say")
    names = source.index["_class_name"], source.choice.name, *dict(source.choice.parts).values()
    if sampling.task == "edit" and not re.search("kontext", " ".join(names), re.IGNORECASE):
        log.warning("%s does not seem to be Kontext, the only FLUX.1 that has learnt to edit", source.choice.name)
    return replace(sampling, negative=(sampling.negative or "") if runs_both else None)


def _more_arguments(pipeline: Pipeline, sampling: Sampling, images: int) -> dict[str, Any]:
    """Kontext would scale any size to a megapixel."""
    return {"max_area": sampling.width * sampling.height} if sampling.task == "edit" else {}


def _reference_size(source: Source, size: tuple[int, int]) -> tuple[int, int]:
    from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS

    return min(PREFERRED_KONTEXT_RESOLUTIONS, key=lambda each: abs(each[0] / each[1] - size[0] / size[1]))


def _embeds(condition: Condition) -> Condition:
    return {"prompt_embeds": condition["states"], "pooled_prompt_embeds": condition["pooled"]}


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    images = with_reference(noisy, condition)
    prediction = denoiser(
        hidden_states=as_tokens(images),
        timestep=time,
        # At 1, the distilled model predicts the plain flow, which is what the loss asks of it.
        guidance=condition.get("guidance", torch.ones_like(time)) if denoiser.config.guidance_embeds else None,
        pooled_projections=condition["pooled"],
        encoder_hidden_states=condition["states"],
        txt_ids=time.new_zeros(condition["states"].shape[1], 3),
        img_ids=torch.cat([positions(frame, each) for frame, each in enumerate(images)]),
    ).sample
    return from_tokens(prediction, noisy)


def _set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    denoiser.set_attn_processor(JointAttention(divide_tokens(denoiser, sequence, kernel, dict.fromkeys(_CONTROL, -2))))


def _set_control_attention(controlnet: Network, kernel: Kernel) -> None:
    controlnet.set_attn_processor(JointAttention(kernel))
    wrap(controlnet, "forward", _with_mode_by_row)


def _blank_call(config: Any, rows: int, height: int, width: int) -> Inputs:
    tokens = height * width // PATCH**2
    return {
        "hidden_states": torch.zeros(rows, tokens, config.in_channels),
        "encoder_hidden_states": torch.zeros(rows, _T5_TOKENS, config.joint_attention_dim),
        "pooled_projections": torch.zeros(rows, config.pooled_projection_dim),
        "timestep": torch.zeros(rows),
        "guidance": torch.zeros(rows) if config.guidance_embeds else None,
        "img_ids": torch.zeros(tokens, 3),
        "txt_ids": torch.zeros(_T5_TOKENS, 3),
    }


def _tiny_pipeline() -> Pipeline:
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
        text_encoder_2=seeded.t5(),
        tokenizer=seeded.clip_tokenizer(),
        tokenizer_2=seeded.t5_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    )


SPEC = ModelSpec(
    title="FLUX.1",
    components=(
        DenoiserSpec(
            name="transformer",
            interface=TOKEN_INTERFACE(
                embeddings=("pooled_projections",), exact=("guidance", "joint_attention_kwargs"), control=_CONTROL
            ),
            predict=_predict,
            blank_call=_blank_call,
            blocks=joint_blocks,
            lora_targets=ATTENTION_LAYERS,
            original_names=of_flux,
            places=_PLACES,
            needs_conversion=True,
            divide=divide_with_modulation,
            parallelism=joint_parallelism(_T5_TOKENS, overflowing_layers=overflowing_layers),
            tuning=Tuning(
                set_attention=_set_attention,
                read_together=read_together,
                fused_blocks={FluxTransformerBlock: blocks.double, FluxSingleTransformerBlock: blocks.single},
            ),
        ),
        clip_encoder(FIRST_PREFIXES, encode=_encode_clip, from_tokens=_clip_pooled, embedding_keys=("clip_l",)),
        t5_encoder(
            ("lora_te3_", *SECOND_PREFIXES),
            name="text_encoder_2",
            tokenizer="tokenizer_2",
            encode=_encode_t5,
            from_tokens=_t5_states,
            embedding_keys=("t5",),
            most_tokens=_T5_TOKENS,
        ),
        SHIFTED_VAE,
        ControlNetSpec(
            stackable=("FluxControlNetModel",),
            config_of_file=_controlnet_config,
            places=_PLACES,
            set_attention=_set_control_attention,
        ),
    ),
    pipelines=PipelineSpec(
        classes=_PIPELINES,
        narrow_tasks=_narrow_tasks,
        call_names=CALL_NAMES | {"true_cfg": "true_cfg_scale"},
        more_arguments=_more_arguments,
        embeds=_embeds,
        as_latents=as_latents,
        adjust=_adjust,
        negative_text=lambda index, negative: None,  # The pipeline encodes it in a call of its own.
        reference_size=_reference_size,
    ),
    adapters=AdapterSpec(
        recognises=_recognises_adapter,
        extra_layers=rf"{AdapterSpec.extra_layers}|guidance_(in|embedder)_",  # schnell has no guidance.
        architecture=_architecture,
        kohya_header=lambda source: {"ss_base_model_version": "flux1", "ss_network_module": "networks.lora_flux"},
        input_layer="x_embedder",
        widened_by=_widened_by,
    ),
    latent_space=_latent_space,
    flow=FLOW,
    base_of=_base_of,
    tuned_layers={torch.nn.GELU: InPlaceGELU},
    tiny_pipeline=_tiny_pipeline,
)
