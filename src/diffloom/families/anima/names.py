"""The names of Anima's layers in Cosmos' original code, which ComfyUI and kohya use, and recognising its files."""

from collections.abc import Collection

from diffloom.errors import InputError
from diffloom.families.shared.files import NameTable, count_blocks, has_key, last_dim
from diffloom.spec import Network, Place, Shapes

_BASE = "circlestone-labs/Anima-Base-v1.0-Diffusers"
_TEXT_WIDTH = 1024
_FILE_PREFIXES = "net.", "model.diffusion_model.", "diffusion_model.", ""
CONDITIONER_PREFIXES = tuple(f"{prefix}llm_adapter." for prefix in _FILE_PREFIXES)
"""The prefixes of the text conditioner's keys in a checkpoint, where it is a part of the transformer."""

_ATTENTION = {
    **{f"{name}_proj": f"to_{name}" for name in "qkv"},
    **{f"{name}_norm": f"norm_{name}" for name in "qk"},
    "output_proj": "to_out.0",
}
_BLOCK = {
    **{f"self_attn.{original}": f"attn1.{own}" for original, own in _ATTENTION.items()},
    **{f"cross_attn.{original}": f"attn2.{own}" for original, own in _ATTENTION.items()},
    **{
        f"adaln_modulation_{part}.{layer}": f"norm{number}.linear_{layer}"
        for number, part in enumerate(("self_attn", "cross_attn", "mlp"), 1)
        for layer in (1, 2)
    },
    "mlp.layer1": "ff.net.0.proj",
    "mlp.layer2": "ff.net.2",
}
NAMES = NameTable(
    layers={
        "x_embedder.proj.1": "patch_embed.proj",
        "t_embedder.1.linear_1": "time_embed.t_embedder.linear_1",
        "t_embedder.1.linear_2": "time_embed.t_embedder.linear_2",
        "t_embedding_norm": "time_embed.norm",
        "final_layer.adaln_modulation.1": "norm_out.linear_1",
        "final_layer.adaln_modulation.2": "norm_out.linear_2",
        "final_layer.linear": "proj_out",
    },
    blocks={"blocks": ("transformer_blocks", _BLOCK)},
)


def transformer_places(denoiser: Network, keys: Collection[str]) -> dict[str, Place]:
    """Map each of the transformer's parameters to its key in a checkpoint. One with further blocks is refused."""
    prefix = next(prefix for prefix in _FILE_PREFIXES if not prefix or has_key(f"^{prefix}blocks", keys))
    stored = {key.removeprefix(prefix): key for key in keys}
    if (count := count_blocks(stored, "blocks")) > len(denoiser.transformer_blocks):
        raise InputError.about(
            "the checkpoint has {count} blocks, but its base model has {usual}; give $base a folder whose "
            "transformer/config.json has that num_layers",
            count=count,
            usual=len(denoiser.transformer_blocks),
        )
    return {name: (stored[key], part) for name, (key, part) in NAMES.places(denoiser, stored).items()}


def base_of(shapes: Shapes, name: str) -> str | None:
    """Detect Anima by its text conditioner, which Cosmos' own checkpoints lack."""
    return _BASE if has_key(r"llm_adapter\.blocks\.", shapes) and has_key("adaln_modulation_mlp", shapes) else None


def recognises(shapes: Shapes) -> bool:
    """Return whether a LoRA is for Anima. In diffusers' names, only the text's width tells it from Sana's."""
    in_blocks = r"blocks_\d+_((self|cross)_attn_([qkv]|output)_proj|mlp_layer[12]|adaln_modulation_mlp)"
    text_width = last_dim(r"^(transformer_)+blocks_\d+_attn2_to_k_lora_(A|down)", shapes)
    return has_key(f"{in_blocks}|llm_adapter_|text_conditioner_", shapes) or text_width == _TEXT_WIDTH
