"""FLUX.3's single files and LoRAs, which name its layers as Black Forest Labs' code does."""

from dataclasses import replace

from diffloom.families.flux3.transformer import MODULATIONS
from diffloom.families.shared.files import NameTable, has_key
from diffloom.spec import Shapes

_BLOCK = {
    **{f"{name}_proj": f"attn.to_{name}" for name in "qkv"},
    "attn_out": "attn.to_out.0",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
}
_LISTS = {
    "content_mode_blocks.image": "mode_blocks.image",
    "content_mode_blocks.image_cond": "mode_blocks.image_cond",
    "txt_mode_blocks": "txt_mode_blocks",
    "single_blocks": "single_transformer_blocks",
}
NAMES = NameTable(
    layers={
        "emb_in.image": "x_embedders.image",
        "emb_in.image_cond": "x_embedders.image_cond",
        "txt_in": "context_embedder",
        "time_in.in_layer": "timestep_embedder.linear_1",
        "time_in.out_layer": "timestep_embedder.linear_2",
        "ref_time_in.in_layer": "target_timestep_embedder.linear_1",
        "ref_time_in.out_layer": "target_timestep_embedder.linear_2",
        "final_layer.image.linear": "proj_out",
        **{f"{name}.lin": f"{name}.linear" for name in MODULATIONS},
    },
    blocks={original: (own, _BLOCK) for original, own in _LISTS.items()},
    swapped={"final_layer.image.adaLN_modulation.1": "norm_out.linear"},
)
_FUSED_BLOCK = _BLOCK | {"qkv": "attn.to_q attn.to_k attn.to_v"}
CHECKPOINT_NAMES = replace(NAMES, blocks={original: (own, _FUSED_BLOCK) for original, own in _LISTS.items()})
"""The names in checkpoints, where ComfyUI's int8 files fuse the queries, keys and values."""


def base_of(shapes: Shapes, name: str) -> str | None:
    """Detect FLUX.3 Klein by its modulations, and the distilled model by its embedding of the target time."""
    if not has_key(r"early_stream_modulations\.image\.lin", shapes):
        return None
    is_distilled = has_key(r"ref_time_in\.|target_timestep_embedder\.", shapes)
    return "black-forest-labs/flux-3-image-klein" + ("" if is_distilled else "-base")


def recognises_lora(shapes: Shapes) -> bool:
    """Return whether a LoRA changes any layer that only FLUX.3 has under that name."""
    single_block = r"single_(transformer_)?blocks_\d+_(q_proj|attn_out|mlp_in|ff_linear_in|attn_to_out_0)_"
    return has_key(rf"mode_blocks_|_stream_modulations_|{single_block}", shapes)
