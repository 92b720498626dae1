"""Qwen-Image, and Qwen-Image-Edit in all its versions."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from diffloom.device.capabilities import has_complex_numbers
from diffloom.errors import InputError
from diffloom.families import seeded
from diffloom.families.base import Condition, Sampling, config_like, count_blocks
from diffloom.families.joint import (
    ATTENTION_LAYERS,
    PATCH,
    TOKEN_INTERFACE,
    as_tokens,
    divide_joint_attention,
    from_tokens,
    with_reference,
    without_padding,
)
from diffloom.families.joint_attention import JointAttention, as_real, bias_by_key, rope_of_complex
from diffloom.families.qwen_image.autoencoder import WithQwenAutoencoder, tiny_autoencoder
from diffloom.families.qwen_image.text import ENCODER, FIRST_EDIT, LATER_EDITS, processor_of
from diffloom.kernels.attention import Kernel
from diffloom.optimize.constants import keep_constants
from diffloom.runtime import calls
from diffloom.runtime.interface import Forward, Inputs, Wrapper
from diffloom.runtime.wrapping import wrap
from diffloom.split.group import Group
from diffloom.split.sequence import DividedTokens
from diffloom.split.tensor import TensorSharder, divide_feed_forward
from diffloom.weights.loose import LooseFile
from diffloom.weights.source import Source

_MASK = "encoder_hidden_states_mask"
_STREAMS = "encoder_hidden_states", "hidden_states"


class _Attention(JointAttention):
    def __call__(  # type: ignore[override]
        self,
        attn: Any,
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


class QwenImage(WithQwenAutoencoder):
    title = "Qwen-Image"
    pipelines: ClassVar = {
        "": {
            "text": "QwenImagePipeline",
            "redraw": "QwenImageImg2ImgPipeline",
            "inpaint": "QwenImageInpaintPipeline",
            "edit": LATER_EDITS,
        },
        "QwenImageControlNetModel": {"text": "QwenImageControlNetPipeline"},
    }
    most_references = None
    interface = TOKEN_INTERFACE(
        exact=(_MASK, "guidance", "additional_t_cond"),
        control=("controlnet_block_samples",),
        listed=("img_shapes",),
        text_mask=_MASK,
    )
    text_encoders = (ENCODER,)
    text_tokens = 128
    lora_targets = ATTENTION_LAYERS
    call_names: ClassVar = {"steps": "num_inference_steps", "guidance": "true_cfg_scale"}
    dynamic_dims: ClassVar = {"encoder_hidden_states": 1, _MASK: 1, "image_rotary_emb": 0}
    why_no_onnx = "its text has any length, and its denoiser rotates with complex numbers"

    def owns(self, pipeline: object) -> bool:
        return pipeline == FIRST_EDIT or super().owns(pipeline)

    def tasks(self, source: Source) -> Mapping[str, str]:
        """Only the Edit models have the processor that shows pictures to the text encoder."""
        if any((source.known_config_of(name) or {}).get("extra_condition_channels") for name in source.controlnets):
            raise InputError("Qwen-Image's inpainting ControlNet is not supported; --image and --mask work without it")
        tasks, own = dict(super().tasks(source)), source.index["_class_name"]
        if tasks.pop("edit", None) and own in (FIRST_EDIT, LATER_EDITS):
            tasks["edit"] = own
        return tasks

    def controlnet_config(self, denoiser: Mapping[str, Any], file: LooseFile) -> dict[str, Any] | None:
        if not {"controlnet_x_embedder.weight", "txt_norm.weight"} <= file.shapes.keys():
            return None
        further = file.shapes["controlnet_x_embedder.weight"][1] - denoiser["in_channels"]
        layers = count_blocks(file.shapes, "controlnet_blocks")
        return config_like("QwenImageControlNetModel", denoiser, num_layers=layers, extra_condition_channels=further)

    def load_helper(self, source: Source, name: str) -> Any:
        if name != "processor":
            return source.load_helper(name)
        load = functools.partial(source.load_helper, name)
        return processor_of(load(transformers.Qwen2VLImageProcessor), load(transformers.Qwen2Tokenizer))

    def base_of(self, shapes: Mapping[str, tuple[int, ...]], name: str) -> str | None:
        """All versions have the same shapes. ComfyUI marks Edit-2511's files, whose references have their own time."""
        if not any(key.endswith("transformer_blocks.0.img_mod.1.weight") for key in shapes):
            return None
        if "2511" in name or any(key.endswith("__index_timestep_zero__") for key in shapes):
            return "Qwen/Qwen-Image-Edit-2511"
        return "Qwen/Qwen-Image" + ("-Edit-2509" if "2509" in name else "-Edit" * ("edit" in name.lower()))

    def recognises_adapter(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Its attention has FLUX.1's names, but in more blocks."""
        return any(re.search(r"transformer_blocks_(\d+_(img|txt)_(mlp|mod)|[3-5]\d_attn_add)", key) for key in shapes)

    def complete(self, source: Source, sampling: Sampling) -> Sampling:
        """Without a negative prompt, the pipeline would turn guidance off."""
        if len(sampling.references) > 1 and source.index["_class_name"] == FIRST_EDIT:
            raise InputError("the first Qwen-Image-Edit takes one reference; for several, use Edit-2509 or Edit-2511")
        sampling = super().complete(source, sampling)
        return replace(sampling, negative=sampling.negative or ("" if sampling.guidance > 1 else None))

    def adapter_settings(self, name: str) -> dict[str, Any]:
        """The Lightning adapters of ModelTC were distilled with a fixed shift of 3, and without guidance."""
        steps = re.search(r"(\d{1,2})[-_ ]?steps?", name, re.IGNORECASE)
        if not re.search("lightning" if steps else r"qwen.?image.*lightning(.?v\d.*)?$", name, re.IGNORECASE):
            return {}
        return {"shift": 3.0, "guidance": 1.0} | ({"steps": max(1, int(steps[1]))} if steps else {})

    def reference_size(self, source: Source, size: tuple[int, int]) -> tuple[int, int]:
        from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as stock

        return stock.calculate_dimensions(stock.VAE_IMAGE_SIZE, size[0] / size[1])

    def takes_batches(self, task: str) -> bool:
        return task != "edit"

    def pipeline_embeds(self, condition: Condition) -> Condition:
        return {"prompt_embeds": condition["states"], "prompt_embeds_mask": condition["mask"]}

    def predict(self, denoiser: Any, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
        pictures = with_reference(noisy, condition)
        prediction = denoiser(
            hidden_states=as_tokens(pictures),
            timestep=time,
            encoder_hidden_states=condition["states"],
            encoder_hidden_states_mask=condition["mask"] if len(noisy) > 1 else None,
            img_shapes=[[(1, each.shape[2] // PATCH, each.shape[3] // PATCH) for each in pictures]] * len(noisy),
        ).sample
        return from_tokens(prediction, noisy)

    def tune(self, denoiser: Any, sequence: Group, kernel: Kernel) -> None:
        if sequence.size > 1:
            kernel = divided = DividedTokens(sequence, kernel)
            divided.divide_inputs(denoiser, dict.fromkeys(self.interface.control, 1))
            dims = {"hidden_states": 1, "modulate_index": 1, **self.dynamic_dims}
            divided.divide_at(denoiser.transformer_blocks, dims, _STREAMS)
            divided.gather_after(denoiser.proj_out)
        self.tune_controlnet(denoiser, kernel)
        keep_constants(denoiser, until=denoiser.pos_embed)

    def tune_controlnet(self, controlnet: Any, kernel: Kernel) -> None:
        wrap(controlnet.pos_embed, "forward", _rope_of_call)
        for block in controlnet.transformer_blocks:
            block.attn.set_processor(_Attention(kernel))

    def denoiser_optimizations(self, denoiser: Any) -> list[Wrapper]:
        return [_skip_padding]

    def modules_without_rows(self, denoiser: Any) -> list[Any]:
        """Edit-2511 stacks the references' time under the rows' own."""
        timed = [denoiser.time_text_embed, *(block.img_mod for block in denoiser.transformer_blocks)]
        return timed if denoiser.zero_cond_t else []

    def blank_call(self, config: Any, rows: int, height: int, width: int) -> dict[str, Any]:
        return {
            "hidden_states": torch.zeros(rows, height * width // PATCH**2, config.in_channels),
            "encoder_hidden_states": torch.zeros(rows, self.text_tokens, config.joint_attention_dim),
            "timestep": torch.zeros(rows),
            "img_shapes": [[(1, height // PATCH, width // PATCH)]] * rows,
        }

    def divide(self, denoiser: Any, sharder: TensorSharder) -> None:
        for block in denoiser.transformer_blocks:
            divide_joint_attention(sharder, block.attn)
            for feed_forward, modulation in ((block.img_mlp, block.img_mod), (block.txt_mlp, block.txt_mod)):
                divide_feed_forward(sharder, [feed_forward.net[0].proj], feed_forward.net[2])
                sharder.gathered(modulation[1])

    def overflowing_layers(self, denoiser: Any) -> list[Any]:
        names = "attn.to_out.0", "attn.to_add_out", "img_mlp.net.2", "txt_mlp.net.2"
        return [block.get_submodule(name) for block in denoiser.transformer_blocks for name in names]

    def tiny_pipeline(self) -> Any:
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
