"""The names of Wan's layers in its original code, which ComfyUI and the trainers use, and its published models."""

import re
from collections.abc import Collection

from diffloom.families.shared.files import NameTable, has_key
from diffloom.spec import Network, Place, Shapes
from diffloom.spec.parts.encoders import T5_IN_GGUF
from diffloom.weights.original_layout import prefixed_places

_OUTSIDE_BLOCKS = {
    "text_embedding.0": "condition_embedder.text_embedder.linear_1",
    "text_embedding.2": "condition_embedder.text_embedder.linear_2",
    "time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "time_embedding.2": "condition_embedder.time_embedder.linear_2",
    "time_projection.1": "condition_embedder.time_proj",
    "img_emb.proj.0": "condition_embedder.image_embedder.norm1",
    "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
    "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
    "img_emb.proj.4": "condition_embedder.image_embedder.norm2",
    "head.head": "proj_out",
}
_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_BLOCK = {
    **{f"self_attn.{name}": f"attn1.{own}" for name, own in _ATTENTION.items()},
    **{f"cross_attn.{name}": f"attn2.{own}" for name, own in _ATTENTION.items()},
    "cross_attn.k_img": "attn2.add_k_proj",
    "cross_attn.v_img": "attn2.add_v_proj",
    "cross_attn.norm_k_img": "attn2.norm_added_k",
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
}
_TEXT_BLOCK = {
    "attn": "layer.0.SelfAttention",
    "norm1": "layer.0.layer_norm",
    "pos_embedding.embedding": "layer.0.SelfAttention.relative_attention_bias",
    "ffn.gate.0": "layer.1.DenseReluDense.wi_0",
    "ffn.fc1": "layer.1.DenseReluDense.wi_1",
    "ffn.fc2": "layer.1.DenseReluDense.wo",
    "norm2": "layer.1.layer_norm",
}
_TEXT_OUTSIDE_BLOCKS = {"token_embedding.weight": "shared.weight", "norm.weight": "encoder.final_layer_norm.weight"}
TEXT_PREFIXES = "lora_te_", "text_encoders.umt5xxl.transformer."
TEXT_KEYS = r"(text_encoders\.umt5xxl\.transformer\.)?(encoder\.block|enc\.blk)\.|blocks\.0\.pos_embedding\."


def _tables(network: Network) -> dict[str, str]:
    """Map the original names of the parameters that belong to no layer to diffusers' names."""
    tables = {f"blocks.{index}.modulation": f"blocks.{index}.scale_shift_table" for index in range(len(network.blocks))}
    tables["head.modulation"] = "scale_shift_table"
    if network.config.pos_embed_seq_len:
        tables["img_emb.emb_pos"] = "condition_embedder.image_embedder.pos_embed"
    return tables


TRANSFORMER = NameTable(layers=_OUTSIDE_BLOCKS, blocks={"blocks": ("blocks", _BLOCK)}, parameters=_tables)


def text_places(network: Network, keys: Collection[str]) -> dict[str, Place]:
    """Map each UMT5 parameter to its key in a file with the names of transformers, GGUF or Wan's original code."""

    def renamed(match: re.Match[str]) -> str:
        return f"encoder.block.{match[1]}.{_TEXT_BLOCK[match[2]]}."

    in_block = rf"^blocks\.(\d+)\.({'|'.join(map(re.escape, _TEXT_BLOCK))})\."
    places = prefixed_places(TEXT_PREFIXES, T5_IN_GGUF, network, keys)
    return {_TEXT_OUTSIDE_BLOCKS.get(key) or re.sub(in_block, renamed, key): place for key, place in places.items()}


def base_of(shapes: Shapes, name: str) -> str | None:
    """Detect a Wan model by its shapes. Only the file's name tells 2.1's 14B from 2.2's experts, and 480p from 720p."""
    patches = (shape for key, shape in shapes.items() if key.endswith("patch_embedding.weight") and len(shape) == 5)
    if (shape := next(patches, None)) is None:
        return None
    has_image_encoder = has_key("img_emb|image_embedder", shapes)
    if shape[1] == 48:
        model = "2.2-TI2V-5B"
    elif has_image_encoder and has_key("emb_pos|pos_embed", shapes):
        return "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers"
    elif has_image_encoder:
        model = f"2.1-I2V-14B-{720 if '720' in name else 480}P"
    elif shape[1] == 36:
        model = "2.2-I2V-A14B"
    elif shape[0] == 1536:
        model = "2.1-T2V-1.3B"
    else:
        model = "2.2-T2V-A14B" if re.search(r"2[._]?2|a14b|(high|low)[-_ ]?noise", name.lower()) else "2.1-T2V-14B"
    return f"Wan-AI/Wan{model}-Diffusers"
