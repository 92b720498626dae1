"""What ai-toolkit does differently for each `arch` that diffloom supports."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from diffloom.interop.trainers.kohya_networks import BLOCKS
from diffloom.interop.trainers.layer_names import Names, in_blocks
from diffloom.interop.trainers.options import same_names


@dataclass(frozen=True)
class Architecture:
    """One of ai-toolkit's architectures."""

    targets: list[str]
    """The layers that it adapts."""
    shift: Mapping[str, Any] | None = field(default_factory=lambda: {"timesteps.shift": "drawing"})
    """The settings for `timestep_type: shift`, or None if diffloom has no such schedule."""
    bucket_step: int | None = None
    """The step between bucket sizes, where it is not 16."""
    is_fused: bool = False
    """Whether it is trained in its original form, in which layers such as the query, key and value are one."""
    layer_names: Names | None = field(default_factory=dict)
    """ai-toolkit's names for the adapted layers. It is empty if they are diffusers', and None if they are not known."""
    embeds_guidance: bool = False
    has_alpha: bool = False
    has_sound: bool = False
    files: Mapping[str, str] = field(default_factory=lambda: {"model.vae_path": "vae"})
    """The options that name a component's file, each with that component. Of two for one component, the last counts."""
    unread: tuple[str, ...] = ()
    """The options that can be ignored: ai-toolkit does not read them for this model, or they concern only speed."""
    neutral: Mapping[str, object] = field(default_factory=dict)
    """The values at which its unsupported options change nothing."""


def _shift(rule: str | float, **others: float) -> dict[str, Any]:
    return {"timesteps.shift": rule} | {f"timesteps.{name}": value for name, value in others.items()}


UNET = Architecture(["*"])
_FLUX = Architecture(BLOCKS, _shift("flux"), embeds_guidance=True)
_FLUX2 = Architecture(BLOCKS, _shift("flux"), is_fused=True, layer_names=None, embeds_guidance=True)
_QWEN = Architecture(BLOCKS[:1], _shift("qwen", min=0.02), bucket_step=32)
_QWEN21_NAMES = in_blocks(
    {"transformer_blocks": "transformer.transformer_blocks"},
    same_names("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "img_mlp.out")
    | dict.fromkeys(("img_mlp.gate_layer", "img_mlp.proj"), "img_mlp.gate_up"),
)
_FLUX3_NAMES = in_blocks(
    {
        "mode_blocks.image": "transformer.content_mode_blocks.image",
        "mode_blocks.image_cond": "transformer.content_mode_blocks.image_cond",
        "txt_mode_blocks": "transformer.txt_mode_blocks",
        "single_transformer_blocks": "transformer.single_blocks",
    },
    {f"attn.to_{letter}": f"{letter}_proj" for letter in "qkv"}
    | {"attn.to_out.0": "attn_out", "ff.linear_in": "mlp_in", "ff.linear_out": "mlp_out"},
)
_REFERENCES_AT_TARGET_SIZE = {"model.model_kwargs.match_target_res": True}
_LTX2 = Architecture(
    BLOCKS[:1],
    shift=None,  # ai-toolkit's shift takes a video's frames for its height, and its height for its width.
    bucket_step=32,
    has_sound=True,
    files={"model.te_name_or_path": "text_encoder"},
    unread=("model.vae_path",),
)
# A patch of 1 is right for Qwen-Image 2.1. For the others, ai-toolkit finds no patch size in the model's config, and so
# counts four times their tokens.
ARCHITECTURES = {
    **dict.fromkeys(("sd1", "sd15", "sd2", "sdxl", "ssd", "vega"), UNET),
    "flux": replace(_FLUX, bucket_step=32),
    "flux_kontext": replace(_FLUX, shift=_shift("flux", patch=1)),
    "chroma": replace(_FLUX, shift=_shift("flux", patch=1), bucket_step=32, is_fused=True),
    **dict.fromkeys(("flux2", "flux2_klein_4b", "flux2_klein_9b"), _FLUX2),
    "flux3": Architecture(
        ["mode_blocks.*", "txt_mode_blocks.*", "single_transformer_blocks.*"],
        _shift(6.93),
        layer_names=_FLUX3_NAMES,
        files={
            "model.model_kwargs.model_path": "transformer",
            "model.model_kwargs.ae_path": "vae",
            "model.model_kwargs.text_encoder_path": "text_encoder",
            "model.te_name_or_path": "text_encoder",
        },
        unread=("model.vae_path", "model.extras_name_or_path", "model.model_kwargs.attention_backend"),
        neutral=_REFERENCES_AT_TARGET_SIZE | {"model.model_kwargs.text_pad_multiple": 80},
    ),
    **dict.fromkeys(("qwen_image", "qwen_image_edit", "qwen_image_edit_plus"), _QWEN),
    "qwen_image_2": replace(
        _QWEN,
        shift=_shift("qwen", min=0.02, patch=1),
        is_fused=True,
        layer_names=_QWEN21_NAMES,
        has_alpha=True,
        files={},
        # The limit on pixels applies only without `match_target_res`.
        unread=("model.vae_path", "model.model_kwargs.control_image_max_pixels"),
        neutral=_REFERENCES_AT_TARGET_SIZE,
    ),
    "zimage": Architecture(["layers.*"], _shift(3.0)),
    "krea2": Architecture(["*blocks.*"], _shift("krea", patch=1), layer_names=None),
    "anima": Architecture(
        BLOCKS[:1],
        _shift(3.0),
        bucket_step=32,
        files={},
        unread=("model.vae_path", "model.extras_name_or_path"),
        neutral={"model.model_kwargs.max_sequence_length": 512},
    ),
    **dict.fromkeys(("ltx2", "ltx2.3"), _LTX2),
    "ltx2.5": replace(
        _LTX2,
        files={
            "model.model_kwargs.dit_path": "transformer",
            "model.model_kwargs.video_vae_path": "vae",
            "model.model_kwargs.audio_vae_path": "audio_vae",
            "model.model_kwargs.text_encoder_path": "text_encoder",
            "model.te_name_or_path": "text_encoder",
        },
        unread=("model.vae_path", "model.extras_name_or_path"),
    ),
}
IN_DIFFUSERS_FORMAT = {
    "Comfy-Org/Qwen-Image-2.1": "Qwen/Qwen-Image-2.1",
    "Comfy-Org/Qwen-Image-2.1/diffusion_models/qwen_image_2.1_turbo_int8_convrot.safetensors": (
        "Qwen/Qwen-Image-2.1-Turbo"
    ),
    "black-forest-labs/flux-3-image-klein-comfy": "black-forest-labs/flux-3-image-klein-base",
    "Lightricks/LTX-2.3/ltx-2.3-22b-dev.safetensors": "diffusers/LTX-2.3-Diffusers",
    "Lightricks/LTX-2.5": "Lightricks/LTX-2.5-Diffusers",
}
"""The repositories of single files that ai-toolkit's form names, each with the one that diffusers can load."""
