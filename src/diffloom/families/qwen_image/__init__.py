"""The Qwen-Image family: the base model, and every version of Qwen-Image-Edit."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock
from torch import Tensor

from diffloom import spec
from diffloom.device.capabilities import has_complex_numbers
from diffloom.errors import InputError
from diffloom.families.qwen_image.text import ENCODER, FIRST_EDIT, LATER_EDITS
from diffloom.families.shared import joint, seeded
from diffloom.families.shared.files import config_like, count_blocks, has_key
from diffloom.families.shared.fused_blocks import BlockHalf, double_block, split_modulations, within_fp16
from diffloom.families.shared.joint import PATCH
from diffloom.families.shared.joint_attention import additive_mask, as_real, attend_jointly, rope_of_complex
from diffloom.families.shared.qwen_autoencoder import QWEN_VAE, latent_space, tiny_autoencoder
from diffloom.optimize.constants import keep_constants
from diffloom.runtime import calls
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Config, Group, Inputs, Kernel, Network, Pipeline, Sampling, Shapes, Source, Tasks
from diffloom.spec.parts.attention import KernelProcessor

_MASK = "encoder_hidden_states_mask"
_BY_TEXT = {"encoder_hidden_states": 1, _MASK: 1, "image_rotary_emb": 0}


class _Attention(KernelProcessor):
    """Qwen-Image's attention processor, which gets a mask of the text alone and two complex rotary tables."""

    def __call__(
        self,
        attn: Network,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: None = None,
        encoder_hidden_states_mask: Tensor | None = None,
        image_rotary_emb: Sequence[Tensor] = (),
    ) -> Any:
        mask = additive_mask(encoder_hidden_states_mask, hidden_states)
        mask = None if mask is None else F.pad(mask, (0, hidden_states.shape[1]))
        rope = rope_of_complex(*image_rotary_emb[::-1])
        return attend_jointly(self.kernel, attn, hidden_states, encoder_hidden_states, mask, rope)


def _fused_block(
    block: Network,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Run a Qwen-Image block with fused kernels.

    The stock block runs instead if the reference images have a timestep of their own, as in Edit-2511.
    """
    text_modulation = split_modulations(block.txt_mod(temb), 6)
    image_modulation = split_modulations(block.img_mod(temb), 6)
    text, image = double_block(
        block.attn,
        BlockHalf(encoder_hidden_states, text_modulation, block.txt_norm1, block.txt_norm2, block.txt_mlp),
        BlockHalf(hidden_states, image_modulation, block.img_norm1, block.img_norm2, block.img_mlp),
        encoder_hidden_states_mask=encoder_hidden_states_mask,
        image_rotary_emb=image_rotary_emb,
    )
    return text, within_fp16(image)


def _rope_of_call(forward: Callable[..., Any], /, shapes: Any, *, device: torch.device, **length: int) -> Any:
    """Keep the rotary tables for the whole pipeline call. A CUDA graph reads them, and the stock cache may not last."""
    if torch.compiler.is_compiling():
        return forward(shapes, device=device, **length)
    kept = (calls.current() or calls.Call()).caches
    key = _rope_of_call, repr((shapes[0], length))
    if key not in kept and has_complex_numbers(device):
        kept[key] = forward(shapes, device=device, **length)
    elif key not in kept:
        kept[key] = tuple(as_real(table).to(device) for table in forward(shapes, device=torch.device("cpu"), **length))
    return kept[key]


def _narrow_tasks(source: Source, tasks: Tasks) -> Tasks:
    """Offer editing only for the Edit models, since only they have the processor that passes images to the encoder."""
    if any((source.known_config_of(name) or {}).get("extra_condition_channels") for name in source.controlnets):
        raise InputError.about("Qwen-Image's inpainting ControlNet is not supported; use $image and $mask without it")
    tasks = dict(tasks)
    if tasks.pop("edit", None) and source.index["_class_name"] in (FIRST_EDIT, LATER_EDITS):
        tasks["edit"] = source.index["_class_name"]
    return tasks


def _controlnet_config(denoiser: Config, file: spec.LooseFile) -> Config | None:
    """Return the config of a single-file Qwen-Image ControlNet, from its shapes, or None for any other file."""
    if not {"controlnet_x_embedder.weight", "txt_norm.weight"} <= file.shapes.keys():
        return None
    extra_channels = file.shapes["controlnet_x_embedder.weight"][1] - denoiser["in_channels"]
    layers = count_blocks(file.shapes, "controlnet_blocks")
    return config_like("QwenImageControlNetModel", denoiser, num_layers=layers, extra_condition_channels=extra_channels)


def _base_of(shapes: Shapes, name: str) -> str | None:
    """Detect Qwen-Image, and its version by the file's name or ComfyUI's key for Edit-2511. The shapes are alike."""
    if not has_key(r"transformer_blocks\.0\.img_mod\.1\.weight$", shapes):
        return None
    if "2511" in name or has_key("__index_timestep_zero__$", shapes):
        return "Qwen/Qwen-Image-Edit-2511"
    if "2509" in name:
        return "Qwen/Qwen-Image-Edit-2509"
    return "Qwen/Qwen-Image-Edit" if "edit" in name.lower() else "Qwen/Qwen-Image"


def _adjust(source: Source, sampling: Sampling) -> Sampling:
    """Check the number of reference images, and default to an empty negative prompt, without which CFG would be off."""
    if len(sampling.references) > 1 and source.index["_class_name"] == FIRST_EDIT:
        raise InputError("the first Qwen-Image-Edit takes one reference; for several, use Edit-2509 or Edit-2511")
    return replace(sampling, negative=sampling.negative or ("" if sampling.guidance > 1 else None))


def _reference_size(source: Source, size: tuple[int, int]) -> tuple[int, int]:
    from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as stock

    return stock.calculate_dimensions(stock.VAE_IMAGE_SIZE, size[0] / size[1])


def _image_shapes(images: Sequence[Tensor], text_tokens: int) -> Inputs:
    return {
        "img_shapes": [[(1, image.shape[2] // PATCH, image.shape[3] // PATCH) for image in images]] * len(images[0])
    }


def _set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    spec.install_attention(denoiser, sequence, kernel, _Attention, {"modulate_index": 1, **_BY_TEXT})
    wrap(denoiser.pos_embed, "forward", _rope_of_call)
    keep_constants(denoiser, until=denoiser.pos_embed)


def _set_control_attention(controlnet: Network, kernel: Kernel) -> None:
    spec.set_processors(controlnet, kernel, _Attention)
    wrap(controlnet.pos_embed, "forward", _rope_of_call)


def _timestep_modules(denoiser: Network) -> list[Network]:
    """List the timestep modules whose input has twice the batch size, which only Edit-2511 has.

    It stacks the reference images' timestep under that of the generated images.
    """
    timed = [denoiser.time_text_embed, *(block.img_mod for block in denoiser.transformer_blocks)]
    return timed if denoiser.zero_cond_t else []


_overflowing_layers = joint.layers_named(
    "transformer_blocks.*.attn.to_out.0",
    "transformer_blocks.*.attn.to_add_out",
    "transformer_blocks.*.img_mlp.net.2",
    "transformer_blocks.*.txt_mlp.net.2",
)


def _tiny_pipeline() -> Pipeline:
    tokenizer = seeded.qwen_tokenizer()
    rope = {"rope_type": "default", "mrope_section": [1, 1, 1]}
    special = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "fullatt_block_indexes": [0]}
    qwen = transformers.Qwen2_5_VLConfig(
        text_config=seeded.qwen_sizes(2, rope_parameters=rope, bos_token_id=None, eos_token_id=None),
        vision_config=vision | {"out_hidden_size": 24},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for name, token in special.items()},
    )
    return diffusers.QwenImagePipeline(
        transformer=seeded.transformer(
            diffusers.QwenImageTransformer2DModel, out_channels=4, num_layers=4, joint_attention_dim=24
        ),
        vae=tiny_autoencoder(),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(qwen),
        tokenizer=tokenizer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02
        ),
    )


SPEC = spec.ModelSpec(
    title="Qwen-Image",
    components=(
        joint.packed_denoiser(
            diffusers.QwenImageTransformer2DModel,
            positions_of=_image_shapes,
            text_mask=_MASK,
            modules_without_rows=_timestep_modules,
            overflowing_layers=_overflowing_layers,
            set_attention=_set_attention,
            fused_blocks={QwenImageTransformerBlock: _fused_block},
            dynamic_dims=_BY_TEXT,
        ),
        ENCODER,
        QWEN_VAE,
        spec.ControlNetSpec(config_of_file=_controlnet_config, set_attention=_set_control_attention),
    ),
    pipelines=spec.PipelineSpec(
        classes={
            "": spec.usual_tasks("QwenImage") | {"edit": LATER_EDITS},
            "QwenImageControlNetModel": {"text": "QwenImageControlNetPipeline"},
            "first edit": {"edit": FIRST_EDIT},
        },
        narrow_tasks=_narrow_tasks,
        call_names=spec.CALL_NAMES | {"guidance": "true_cfg_scale"},
        embeds=spec.embeds_named(prompt_embeds="states", prompt_embeds_mask="mask"),
        as_latents=joint.unpack_latents,
        adjust=_adjust,
        most_references=None,
        reference_size=_reference_size,
        unbatched_tasks=("edit",),
    ),
    adapters=spec.AdapterSpec(
        # Qwen-Image's attention layers have FLUX.1's names, but it has more blocks.
        recognises=functools.partial(has_key, r"transformer_blocks_(\d+_(img|txt)_(mlp|mod)|[3-5]\d_attn_add)"),
        kohya_header=lambda source: {"ss_network_module": "networks.lora_qwen_image"},
    ),
    latent_space=latent_space,
    flow=joint.FLOW,
    base_of=_base_of,
    why_no_onnx="its text varies in length, and its denoiser rotates with complex numbers",
    tiny_pipeline=_tiny_pipeline,
)
