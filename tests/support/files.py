"""Models in the layouts of ComfyUI and llama.cpp, written with nothing of diffloom."""

import diffusers
import gguf
import torch
import transformers
from safetensors.torch import save_file

from support.stock import load_stock

ENDS = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "proj_out": "final_layer.linear",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
}
for own, name in (("timestep", "time"), ("text", "vector"), ("guidance", "guidance")):
    ENDS |= {
        f"time_text_embed.{own}_embedder.linear_{n}": f"{name}_in.{side}_layer" for n, side in ((1, "in"), (2, "out"))
    }
T5 = {"encoder": "enc", "block": "blk", "shared": "token_embd", "final_layer_norm": "output_norm"}
T5 |= {"layer.0.SelfAttention.relative_attention_bias": "attn_rel_b", "layer.0.SelfAttention.": "attn_"}
T5 |= {"layer.0.layer_norm": "attn_norm", "layer.1.layer_norm": "ffn_norm", "layer.1.DenseReluDense.": "ffn_"}
T5 |= {"wi_0": "gate", "wi_1": "up", "ffn_wo": "ffn_down"}
RESIDUAL = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
RESIDUAL |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}


def under_ldm_names(network, blocks):
    tensors = {}
    for original, own in blocks.items():
        for key, value in network.state_dict().items():
            if key.startswith(f"{own}."):
                first, dot, rest = key.removeprefix(f"{own}.").partition(".")
                tensors[f"{original}.{RESIDUAL.get(first, first)}{dot}{rest}"] = value
    return tensors


def wide_flux(tiny, folder, seed):
    """Its widths are multiples of a block of 32, which three ranks' shares are not."""
    pipeline = load_stock(tiny)
    torch.manual_seed(seed)
    sizes = {"num_attention_heads": 8, "joint_attention_dim": 32}
    pipeline.transformer = diffusers.FluxTransformer2DModel.from_config(pipeline.transformer.config, **sizes)
    config = pipeline.text_encoder_2.config.to_dict() | {"d_model": 32, "d_ff": 64, "num_heads": 8}
    pipeline.text_encoder_2 = transformers.T5EncoderModel(transformers.T5Config.from_dict(config))
    for parameter in pipeline.transformer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    pipeline.save_pretrained(folder)
    return folder


def original_layers(transformer):
    """For each layer of the original model, diffusers' layers that it stacks."""
    layers = {name: [own] for own, name in ENDS.items()}
    for index in range(len(transformer.transformer_blocks)):
        own, name = f"transformer_blocks.{index}.", f"double_blocks.{index}."
        for stream, qkv, out, added, context in (
            ("img", "to_{}", "to_out.0", "", ""),
            ("txt", "add_{}_proj", "to_add_out", "added_", "_context"),
        ):
            layers |= {
                f"{name}{stream}_attn.qkv": [f"{own}attn.{qkv.format(each)}" for each in "qkv"],
                f"{name}{stream}_attn.proj": [f"{own}attn.{out}"],
                f"{name}{stream}_attn.norm.query_norm": [f"{own}attn.norm_{added}q"],
                f"{name}{stream}_attn.norm.key_norm": [f"{own}attn.norm_{added}k"],
                f"{name}{stream}_mod.lin": [f"{own}norm1{context}.linear"],
                f"{name}{stream}_mlp.0": [f"{own}ff{context}.net.0.proj"],
                f"{name}{stream}_mlp.2": [f"{own}ff{context}.net.2"],
            }
    for index in range(len(transformer.single_transformer_blocks)):
        own, name = f"single_transformer_blocks.{index}.", f"single_blocks.{index}."
        layers[f"{name}linear1"] = [own + each for each in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")]
        pairs = (
            ("linear2", "proj_out"),
            ("modulation.lin", "norm.linear"),
            ("norm.query_norm", "attn.norm_q"),
            ("norm.key_norm", "attn.norm_k"),
        )
        layers |= {name + theirs: [own + ours] for theirs, ours in pairs}
    return layers


def stored_denoiser(transformer, store):
    """`store` returns what a file holds for a tensor and the values that this means, which the model then takes."""
    state, tensors = transformer.state_dict(), {}
    for name, layers in original_layers(transformer).items():
        for leaf in ("weight", "bias")[: 2 - name.endswith("_norm")]:
            parts = [state[f"{layer}.{leaf}"] for layer in layers]
            shift = len(parts[0]) // 2 * ("adaLN" in name)
            held, meant = store(
                f"{name}.{'scale' if name.endswith('_norm') else leaf}", torch.cat(parts).roll(shift, 0)
            )
            tensors |= held
            for part, values in zip(parts, meant.roll(shift, 0).split([len(each) for each in parts]), strict=True):
                part.copy_(values)
    return tensors


def stored_t5(network, store, names=None):
    tensors = {}
    for key, tensor in network.state_dict().items():
        if "embed_tokens" not in key:
            for old, new in (names or {}).items():
                key = key.replace(old, new)
            held, meant = store(key, tensor.clone())
            tensors |= held
            tensor.copy_(meant)
    return tensors


def in_fp8(key, tensor, dtype=torch.float8_e4m3fn, is_scaled=True):
    scale = tensor.abs().max() / 400 if is_scaled and tensor.ndim == 2 else None
    codes = (tensor if scale is None else tensor / scale).to(dtype)
    if scale is None:
        return {key: codes}, codes.float()
    stem = key.removesuffix("weight")
    return {key: codes, f"{stem}scale_weight": scale, f"{stem}scale_input": torch.tensor(1.0)}, codes.float() * scale


def in_blocks(key, tensor):
    if tensor.ndim < 2 or tensor.shape[1] % 32:
        return {key: (tensor.numpy(), gguf.GGMLQuantizationType.F32)}, tensor
    kind = gguf.GGMLQuantizationType["BF16" if "txt_in" in key else ("Q8_0", "Q4_0", "Q5_1")[len(key) % 3]]
    data = gguf.quantize(tensor.numpy(), kind)
    return {key: (data, kind)}, torch.from_numpy(gguf.dequantize(data, kind))


def write_gguf(path, architecture, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, (data, kind) in tensors.items():
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


def write_safetensors(path, **by_prefix):
    save_file(
        {prefix + key: each.clone() for prefix, tensors in by_prefix.items() for key, each in tensors.items()}, path
    )
    return path
