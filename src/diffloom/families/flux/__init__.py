"""FLUX.1: dev, schnell, Kontext, Fill, and the Canny and Depth models."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import diffusers
import torch
import transformers
from torch import Tensor

from diffloom.errors import InputError
from diffloom.families import seeded
from diffloom.families.base import Condition, Family, Sampling, TextEncoder, config_like, count_blocks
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
from diffloom.families.flux.names import of_flux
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
from diffloom.families.joint_attention import JointAttention
from diffloom.io.logs import log
from diffloom.kernels.attention import Kernel
from diffloom.optimize.activations import InPlaceGELU
from diffloom.runtime.interface import LatentSpace
from diffloom.runtime.wrapping import wrap
from diffloom.split.group import Group
from diffloom.split.sequence import DividedTokens
from diffloom.split.tensor import TensorSharder, divide_feed_forward, scaled, shifted
from diffloom.weights.adapters import OriginalNames
from diffloom.weights.loose import LooseFile
from diffloom.weights.source import Source

_T5_TOKENS = 512
_TASKS = {"text": "", "redraw": "Img2Img", "inpaint": "Inpaint"}
_KONTEXT = "FluxKontextPipeline"


def _encode_clip(network: Any, tokenizer: Any, captions: Sequence[str], index: Mapping[str, Any]) -> Condition:
    return {"pooled": run_clip(network, tokenizer, captions).pooler_output}


def _encode_t5(network: Any, tokenizer: Any, captions: Sequence[str], index: Mapping[str, Any]) -> Condition:
    # FLUX was trained without a mask, so its padding carries meaning and must stay.
    return _t5_states(network, tokenize(tokenizer, captions, _T5_TOKENS, network.device).input_ids)


def _t5_states(network: Any, tokens: Tensor) -> Condition:
    return {"states": network(tokens)[0]}


def _clip_pooled(network: Any, tokens: Tensor) -> Condition:
    return {"pooled": network(tokens).pooler_output}


def _named(prefix: str) -> dict[str, str]:
    return {task: f"{prefix}{name}Pipeline" for task, name in _TASKS.items()}


def _variant(source: Source) -> str:
    """Fill takes the masked picture and its mask beside the latents, and Canny and Depth a control picture."""
    config = source.known_config_of("transformer")
    ratio = config["in_channels"] / (config["out_channels"] or config["in_channels"]) if config else 1
    return "" if ratio == 1 else "control" if ratio == 2 else "fill"


def _with_mode_by_row(forward: Any, /, *args: Any, **inputs: Any) -> Any:
    """The pipelines that redraw give one mode for the whole batch, which the ControlNet cannot take."""
    if inputs.get("controlnet_mode") is not None and not args:
        inputs["controlnet_mode"] = inputs["controlnet_mode"].expand(len(inputs["hidden_states"]), 1)
    return forward(*args, **inputs)


def divide_tokens(denoiser: Any, group: Group, kernel: Kernel, control: Sequence[str] = ()) -> Kernel:
    """Also for FLUX.2, which takes its tokens alike."""
    if group.size == 1:
        return kernel
    divided, streams = DividedTokens(group, kernel), ("encoder_hidden_states", "hidden_states")
    divided.divide_inputs(denoiser, dict.fromkeys((*streams, *control, "img_ids", "txt_ids"), -2), streams)
    divided.gather_after(denoiser.proj_out)
    return divided


class Flux(JointFamily):
    title = "FLUX.1"
    pipelines: ClassVar = {
        "": _named("Flux") | {"edit": _KONTEXT},
        "FluxControlNetModel": _named("FluxControlNet"),
        "control": _named("FluxControl"),
        "fill": {"inpaint": "FluxFillPipeline"},
    }
    several_controlnets = ("FluxControlNetModel",)
    tuned_layers: ClassVar = {torch.nn.GELU: InPlaceGELU}
    interface = TOKEN_INTERFACE(
        embeddings=("pooled_projections",),
        exact=("guidance", "joint_attention_kwargs"),
        control=("controlnet_block_samples", "controlnet_single_block_samples"),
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
    input_layer = "x_embedder"
    lora_targets = ATTENTION_LAYERS
    adapter_extras = rf"{Family.adapter_extras}|guidance_(in|embedder)_"  # schnell has no guidance.
    call_names: ClassVar = {**Family.call_names, "true_cfg": "true_cfg_scale"}

    def original_names(self, denoiser: Any) -> OriginalNames:
        return of_flux(denoiser)

    def latent_space(self, source: Source) -> LatentSpace:
        factor = 2 ** (len(source.config_of("vae")["block_out_channels"]) - 1)
        config = source.config_of("transformer")
        channels = (config["out_channels"] or config["in_channels"]) // PATCH**2
        return LatentSpace(channels, factor, PATCH * factor, PATCH * factor, 128 * factor)

    def tasks(self, source: Source) -> Mapping[str, str]:
        if (variant := _variant(source)) and source.controlnets:
            raise InputError(f"diffusers has no pipeline for a ControlNet on FLUX.1's {variant} models; leave it out")
        return self.pipelines[variant] if variant else super().tasks(source)

    def control_pictures(self, source: Source) -> int:
        return 1 if _variant(source) == "control" else super().control_pictures(source)

    def controlnet_config(self, denoiser: Mapping[str, Any], file: LooseFile) -> dict[str, Any] | None:
        shapes = file.shapes
        if "controlnet_blocks.0.weight" not in shapes or not any(
            re.search("vector_in|text_embedder", key) for key in shapes
        ):
            return None
        # XLabs' read the control picture's pixels, and pack them 2×2 themselves.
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

    def widened_by(self, denoiser: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """A control LoRA turns dev into the Canny or Depth model."""
        own = denoiser["in_channels"]
        downs = [shape for key, shape in shapes.items() if re.search(r"(img_in|x_embedder)\.lora_(A|down)\.", key)]
        return {"in_channels": 2 * own, "out_channels": own} if downs and downs[0][-1] == 2 * own else {}

    def base_of(self, shapes: Mapping[str, tuple[int, ...]], name: str) -> str | None:
        """Kontext has the shapes of dev."""
        is_flux = any("vector_in" in key for key in shapes)
        return "black-forest-labs/FLUX.1-Kontext-dev" if is_flux and re.search("kontext", name, re.IGNORECASE) else None

    def architecture(self, source: Source) -> str:
        return "flux-1-dev" if source.config_of(self.denoiser).get("guidance_embeds") else "flux-1-schnell"

    def kohya_header(self, source: Source) -> dict[str, str]:
        return {"ss_base_model_version": "flux1"}

    def recognises_adapter(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        signs = "single_transformer_blocks", "double_blocks", "single_blocks", "transformer_blocks_0_attn_"
        return any(sign in key for key in shapes for sign in signs)

    def complete(self, source: Source, sampling: Sampling) -> Sampling:
        runs_both = self.runs_both_branches(source, sampling)
        if sampling.negative and not runs_both:
            raise InputError("FLUX.1 uses a negative prompt only with --true-cfg above 1; add --true-cfg 4, say")
        names = source.index["_class_name"], source.choice.name, *dict(source.choice.parts).values()
        if sampling.task == "edit" and not re.search("kontext", " ".join(names), re.IGNORECASE):
            log.warning("%s does not seem to be Kontext, the only FLUX.1 that has learnt to edit", source.choice.name)
        return replace(super().complete(source, sampling), negative=(sampling.negative or "") if runs_both else None)

    def call_arguments(self, pipeline: Any, sampling: Sampling, pictures: int) -> dict[str, Any]:
        """Kontext would scale any size to a megapixel."""
        area = {"max_area": sampling.width * sampling.height} if sampling.task == "edit" else {}
        return super().call_arguments(pipeline, sampling, pictures) | area

    def reference_size(self, source: Source, size: tuple[int, int]) -> tuple[int, int]:
        from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS

        return min(PREFERRED_KONTEXT_RESOLUTIONS, key=lambda each: abs(each[0] / each[1] - size[0] / size[1]))

    def few_step_settings(self, source: Source) -> str | None:
        return None if source.config_of("transformer")["guidance_embeds"] else "--steps 4"

    def embeds_for_negative(self, index: Mapping[str, Any], negative: str | None) -> str | None:
        return None  # It has a call of its own.

    def runs_both_branches(self, source: Source, sampling: Sampling) -> bool:
        return (sampling.true_cfg or 1) > 1

    def encode_image(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return posterior(vae, pixels, vae.config.shift_factor or 0.0, vae.config.scaling_factor)

    def pipeline_embeds(self, condition: Condition) -> Condition:
        return {"prompt_embeds": condition["states"], "pooled_prompt_embeds": condition["pooled"]}

    def predict(self, denoiser: Any, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
        pictures = with_reference(noisy, condition)
        prediction = denoiser(
            hidden_states=as_tokens(pictures),
            timestep=time,
            # At 1, the distilled model predicts the plain flow, which is what the loss asks of it.
            guidance=torch.ones_like(time) if denoiser.config.guidance_embeds else None,
            pooled_projections=condition["pooled"],
            encoder_hidden_states=condition["states"],
            txt_ids=time.new_zeros(condition["states"].shape[1], 3),
            img_ids=torch.cat([positions(frame, each) for frame, each in enumerate(pictures)]),
        ).sample
        return from_tokens(prediction, noisy)

    def tune(self, denoiser: Any, sequence: Group, kernel: Kernel) -> None:
        denoiser.set_attn_processor(JointAttention(divide_tokens(denoiser, sequence, kernel, self.interface.control)))

    def tune_controlnet(self, controlnet: Any, kernel: Kernel) -> None:
        controlnet.set_attn_processor(JointAttention(kernel))
        wrap(controlnet, "forward", _with_mode_by_row)

    def blank_call(self, config: Any, rows: int, height: int, width: int) -> dict[str, Any]:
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

    def divide(self, denoiser: Any, sharder: TensorSharder) -> None:
        channels = scaled(sharder.group.share(self.most_heads(denoiser)), denoiser.config.attention_head_dim)
        for block in (*denoiser.transformer_blocks, *denoiser.single_transformer_blocks):
            divide_joint_attention(sharder, block.attn)
        for block in denoiser.transformer_blocks:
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
