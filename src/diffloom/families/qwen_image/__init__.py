"""Qwen-Image, and Qwen-Image-Edit in all its versions."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock
from torch import Tensor

from diffloom.device.capabilities import has_complex_numbers
from diffloom.errors import InputError
from diffloom.families.qwen_image import blocks
from diffloom.families.qwen_image.text import ENCODER, FIRST_EDIT, LATER_EDITS, processor_of
from diffloom.families.shared import seeded
from diffloom.families.shared.controlnets import config_like, count_blocks
from diffloom.families.shared.joint import (
    ATTENTION_LAYERS,
    FLOW,
    PATCH,
    TOKEN_INTERFACE,
    as_latents,
    as_tokens,
    divide_joint_attention,
    from_tokens,
    joint_blocks,
    joint_parallelism,
    read_together,
    with_reference,
    without_padding,
)
from diffloom.families.shared.joint_attention import JointAttention, as_real, bias_by_key, rope_of_complex
from diffloom.families.shared.qwen_autoencoder import QWEN_VAE, latent_space, tiny_autoencoder
from diffloom.kernels.attention import Kernel
from diffloom.optimize.constants import keep_constants
from diffloom.runtime import calls
from diffloom.runtime.interface import Forward, Inputs
from diffloom.runtime.interface import Wrapper as Wrapper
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
from diffloom.spec.pipelines import CALL_NAMES, Tasks
from diffloom.split.group import Group
from diffloom.split.sequence import DividedTokens
from diffloom.split.tensor import TensorSharder, divide_feed_forward
from diffloom.weights.loose import LooseFile
from diffloom.weights.source import Source

_MASK, _CONTROL, _TEXT_TOKENS = "encoder_hidden_states_mask", "controlnet_block_samples", 128
_BY_TEXT = {"encoder_hidden_states": 1, _MASK: 1, "image_rotary_emb": 0}
_STREAMS = "encoder_hidden_states", "hidden_states"


class _Attention(JointAttention):
    def __call__(  # type: ignore[override]
        self,
        attn: Network,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: None = None,
        encoder_hidden_states_mask: Tensor | None = None,
        image_rotary_emb: Sequence[Tensor] = (),
    ) -> Any:
        mask = bias_by_key(encoder_hidden_states_mask, hidden_states)
        mask = None if mask is None else F.pad(mask, (0, hidden_states.shape[1]))
        return self.attend(attn, hidden_states, encoder_hidden_states, mask, rope_of_complex(*image_rotary_emb[::-1]))


def _rope_of_call(forward: Callable[..., Any], /, shapes: Any, *, device: torch.device, **length: int) -> Any:
    """The call keeps the tables, since a recorded graph reads them, and the stock cache may drop them."""
    if torch.compiler.is_compiling():
        return forward(shapes, device=device, **length)
    kept, key = (calls.current() or calls.Call()).caches, (_rope_of_call, repr((shapes[0], length)))
    if key not in kept and has_complex_numbers(device):
        kept[key] = forward(shapes, device=device, **length)
    elif key not in kept:
        kept[key] = tuple(as_real(each).to(device) for each in forward(shapes, device=torch.device("cpu"), **length))
    return kept[key]


def _skip_padding(forward: Forward, inputs: Inputs) -> Tensor:
    return forward(without_padding(inputs, _MASK))


def _narrow_tasks(source: Source, tasks: Tasks) -> Tasks:
    """Only the Edit models have the processor that shows images to the text encoder."""
    if any((source.known_config_of(name) or {}).get("extra_condition_channels") for name in source.controlnets):
        raise InputError("Qwen-Image's inpainting ControlNet is not supported; --image and --mask work without it")
    tasks, own = dict(tasks), source.index["_class_name"]
    if tasks.pop("edit", None) and own in (FIRST_EDIT, LATER_EDITS):
        tasks["edit"] = own
    return tasks


def _controlnet_config(denoiser: Config, file: LooseFile) -> Config | None:
    if not {"controlnet_x_embedder.weight", "txt_norm.weight"} <= file.shapes.keys():
        return None
    further = file.shapes["controlnet_x_embedder.weight"][1] - denoiser["in_channels"]
    layers = count_blocks(file.shapes, "controlnet_blocks")
    return config_like("QwenImageControlNetModel", denoiser, num_layers=layers, extra_condition_channels=further)


def _load_processor(source: Source) -> Tokenizer:
    load = functools.partial(source.load_helper, "processor")
    return processor_of(load(transformers.Qwen2VLImageProcessor), load(transformers.Qwen2Tokenizer))


def _base_of(shapes: Shapes, name: str) -> str | None:
    """All versions have the same shapes. ComfyUI marks Edit-2511's files, whose references have their own time."""
    if not any(key.endswith("transformer_blocks.0.img_mod.1.weight") for key in shapes):
        return None
    if "2511" in name or any(key.endswith("__index_timestep_zero__") for key in shapes):
        return "Qwen/Qwen-Image-Edit-2511"
    return "Qwen/Qwen-Image" + ("-Edit-2509" if "2509" in name else "-Edit" * ("edit" in name.lower()))


def _recognises_adapter(shapes: Shapes) -> bool:
    """Qwen-Image's attention has FLUX.1's names, but in more blocks."""
    return any(re.search(r"transformer_blocks_(\d+_(img|txt)_(mlp|mod)|[3-5]\d_attn_add)", key) for key in shapes)


def _adjust(source: Source, sampling: Sampling) -> Sampling:
    """Without a negative prompt, the pipeline would turn guidance off."""
    if len(sampling.references) > 1 and source.index["_class_name"] == FIRST_EDIT:
        raise InputError("the first Qwen-Image-Edit takes one reference; for several, use Edit-2509 or Edit-2511")
    return replace(sampling, negative=sampling.negative or ("" if sampling.guidance > 1 else None))


def _reference_size(source: Source, size: tuple[int, int]) -> tuple[int, int]:
    from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as stock

    return stock.calculate_dimensions(stock.VAE_IMAGE_SIZE, size[0] / size[1])


def _embeds(condition: Condition) -> Condition:
    return {"prompt_embeds": condition["states"], "prompt_embeds_mask": condition["mask"]}


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    images = with_reference(noisy, condition)
    prediction = denoiser(
        hidden_states=as_tokens(images),
        timestep=time,
        encoder_hidden_states=condition["states"],
        encoder_hidden_states_mask=condition["mask"] if len(noisy) > 1 else None,
        img_shapes=[[(1, each.shape[2] // PATCH, each.shape[3] // PATCH) for each in images]] * len(noisy),
    ).sample
    return from_tokens(prediction, noisy)


def _set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    if sequence.size > 1:
        kernel = divided = DividedTokens(sequence, kernel)
        divided.divide_inputs(denoiser, {_CONTROL: 1})
        dims = {"hidden_states": 1, "modulate_index": 1, **_BY_TEXT}
        divided.divide_at(denoiser.transformer_blocks, dims, _STREAMS)
        divided.gather_after(denoiser.proj_out)
    _set_control_attention(denoiser, kernel)
    keep_constants(denoiser, until=denoiser.pos_embed)


def _set_control_attention(controlnet: Network, kernel: Kernel) -> None:
    wrap(controlnet.pos_embed, "forward", _rope_of_call)
    for block in controlnet.transformer_blocks:
        block.attn.set_processor(_Attention(kernel))


def _modules_without_rows(denoiser: Network) -> list[Network]:
    """Edit-2511 stacks the references' time under the rows' own."""
    timed = [denoiser.time_text_embed, *(block.img_mod for block in denoiser.transformer_blocks)]
    return timed if denoiser.zero_cond_t else []


def _blank_call(config: Any, rows: int, height: int, width: int) -> Inputs:
    return {
        "hidden_states": torch.zeros(rows, height * width // PATCH**2, config.in_channels),
        "encoder_hidden_states": torch.zeros(rows, _TEXT_TOKENS, config.joint_attention_dim),
        "timestep": torch.zeros(rows),
        "img_shapes": [[(1, height // PATCH, width // PATCH)]] * rows,
    }


def _divide(denoiser: Network, sharder: TensorSharder) -> None:
    for block in denoiser.transformer_blocks:
        divide_joint_attention(sharder, block.attn)
        for feed_forward, modulation in ((block.img_mlp, block.img_mod), (block.txt_mlp, block.txt_mod)):
            divide_feed_forward(sharder, [feed_forward.net[0].proj], feed_forward.net[2])
            sharder.gathered(modulation[1])


def _overflowing_layers(denoiser: Network) -> list[Network]:
    names = "attn.to_out.0", "attn.to_add_out", "img_mlp.net.2", "txt_mlp.net.2"
    return [block.get_submodule(name) for block in denoiser.transformer_blocks for name in names]


def _tiny_pipeline() -> Pipeline:
    tokenizer, rope = seeded.qwen_tokenizer(), {"rope_type": "default", "mrope_section": [1, 1, 1]}
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "fullatt_block_indexes": [0]}
    qwen = transformers.Qwen2_5_VLConfig(
        text_config=seeded.qwen_sizes(2, rope_parameters=rope, bos_token_id=None, eos_token_id=None),
        vision_config=vision | {"out_hidden_size": 24},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for name, mark in marks.items()},
    )
    return diffusers.QwenImagePipeline(
        transformer=diffusers.QwenImageTransformer2DModel(
            in_channels=16,
            out_channels=4,
            num_layers=4,
            num_attention_heads=5,
            attention_head_dim=8,
            axes_dims_rope=(2, 2, 4),
            joint_attention_dim=24,
        ),
        vae=tiny_autoencoder(),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(qwen),
        tokenizer=tokenizer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02
        ),
    )


SPEC = ModelSpec(
    title="Qwen-Image",
    components=(
        DenoiserSpec(
            name="transformer",
            interface=TOKEN_INTERFACE(
                exact=(_MASK, "guidance", "additional_t_cond"),
                control=(_CONTROL,),
                listed=("img_shapes",),
                text_mask=_MASK,
            ),
            predict=_predict,
            blank_call=_blank_call,
            blocks=joint_blocks,
            modules_without_rows=_modules_without_rows,
            lora_targets=ATTENTION_LAYERS,
            divide=_divide,
            parallelism=joint_parallelism(_TEXT_TOKENS, overflowing_layers=_overflowing_layers),
            tuning=Tuning(
                set_attention=_set_attention,
                wrappers=(_skip_padding,),
                read_together=read_together,
                fused_blocks={QwenImageTransformerBlock: blocks.double},
                dynamic_dims=_BY_TEXT,
            ),
        ),
        ENCODER,
        QWEN_VAE,
        ControlNetSpec(config_of_file=_controlnet_config, set_attention=_set_control_attention),
    ),
    pipelines=PipelineSpec(
        classes={
            "": {
                "text": "QwenImagePipeline",
                "redraw": "QwenImageImg2ImgPipeline",
                "inpaint": "QwenImageInpaintPipeline",
                "edit": LATER_EDITS,
            },
            "QwenImageControlNetModel": {"text": "QwenImageControlNetPipeline"},
            "first edit": {"edit": FIRST_EDIT},
        },
        narrow_tasks=_narrow_tasks,
        call_names=CALL_NAMES | {"guidance": "true_cfg_scale"},
        embeds=_embeds,
        as_latents=as_latents,
        adjust=_adjust,
        most_references=None,
        reference_size=_reference_size,
        unbatched_tasks=("edit",),
    ),
    adapters=AdapterSpec(
        recognises=_recognises_adapter, kohya_header=lambda source: {"ss_network_module": "networks.lora_qwen_image"}
    ),
    latent_space=latent_space,
    flow=FLOW,
    base_of=_base_of,
    helpers={"processor": _load_processor},
    why_no_onnx="its text varies in length, and its denoiser rotates with complex numbers",
    tiny_pipeline=_tiny_pipeline,
)
