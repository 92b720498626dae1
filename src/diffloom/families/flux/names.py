"""The names of FLUX.1's layers in its original code, which kohya's and ComfyUI's LoRAs use."""

from diffloom.families.shared.files import NameTable

_OUTSIDE_BLOCKS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in.in_layer": "time_text_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_text_embed.timestep_embedder.linear_2",
    "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
    "guidance_in.in_layer": "time_text_embed.guidance_embedder.linear_1",
    "guidance_in.out_layer": "time_text_embed.guidance_embedder.linear_2",
    "final_layer.linear": "proj_out",
}
DOUBLE_BLOCK = {
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    # XLabs' LoRAs use these.
    "processor.qkv_lora1": "attn.to_q attn.to_k attn.to_v",
    "processor.qkv_lora2": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "processor.proj_lora1": "attn.to_out.0",
    "processor.proj_lora2": "attn.to_add_out",
}
_SINGLE_BLOCK = {
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear1_qkv": "attn.to_q attn.to_k attn.to_v",  # ComfyUI's name for the first rows of linear1
    "linear2": "proj_out",
    "modulation.lin": "norm.linear",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
    # XLabs' LoRAs use these.
    "processor.qkv": "attn.to_q attn.to_k attn.to_v",
    "processor.proj": "proj_out",
}
_XLABS_CONTROLNET = {
    "pos_embed_input": "controlnet_x_embedder",
    "input_hint_block.0": "input_hint_block.conv_in",
    **{f"input_hint_block.{2 * index + 2}": f"input_hint_block.blocks.{index}" for index in range(6)},
    "input_hint_block.14": "input_hint_block.conv_out",
}


NAMES = NameTable(
    layers=_OUTSIDE_BLOCKS | _XLABS_CONTROLNET,
    blocks={
        "double_blocks": ("transformer_blocks", DOUBLE_BLOCK),
        "single_blocks": ("single_transformer_blocks", _SINGLE_BLOCK),
    },
    swapped={"final_layer.adaLN_modulation.1": "norm_out.linear"},
)
"""The original layer names of FLUX.1's transformer and of its ControlNets."""
