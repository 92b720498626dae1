"""The keys that ComfyUI's loader accepts. Each file's effect is compared with a change made to stock weights."""

import pytest
import torch
from safetensors.torch import save_file

import diffloom
from diffloom.assembly.model import Model
from diffloom.layers.adapters.base import add_updates
from diffloom.loras.choice import AdapterChoice
from diffloom.options import ModelChoice
from diffloom.weights.networks import empty_network
from support.stock import difference, draw, load_stock

FLUX_QKV = "single_transformer_blocks.0.attn.to_"
T5_QUERY = "encoder.block.0.layer.0.SelfAttention.q"
CLIP_QUERY = "encoder.layers.0.self_attn.q_proj"


def changes_of(model, tensors, path):
    """Return what a file adds to weights of zeros, by component and parameter."""
    save_file(tensors, path)
    found = {}
    for component, updates in model.read_adapters([AdapterChoice(str(path))]).items():
        network = empty_network(model.source, component)
        found |= {
            (component, key): add_updates(torch.zeros(network.get_parameter(key).shape), updates[key])
            for key in updates
        }
    return found


def keys_ending(network, endings):
    return [next(key for key in network.state_dict() if f".{key}".endswith(f".{each}")) for each in endings]


@pytest.mark.parametrize(
    ("name", "spelt", "component", "layers"),
    [
        ("wan", "lora_unet__blocks_0_cross_attn_k", "transformer", ["blocks.0.attn2.to_k"]),
        ("wan", f"text_encoders.transformer.{T5_QUERY}", "text_encoder", [T5_QUERY]),
        ("flux", "diffusion_model.single_blocks.0.linear1_qkv", "transformer", [FLUX_QKV + each for each in "qkv"]),
        ("flux", f"text_encoders.transformer.{T5_QUERY}", "text_encoder_2", [T5_QUERY]),
        (
            "krea",
            "lycoris_transformer_blocks_0_attn_to_qkv",
            "transformer",
            [f"transformer_blocks.0.attn.to_{each}" for each in "qkv"],
        ),
        ("sd", f"text_encoders.clip_h.transformer.text_model.{CLIP_QUERY}", "text_encoder", [CLIP_QUERY]),
        ("sd", "unet.base_model.model.conv_in", "unet", ["conv_in"]),
        *(
            (name, f"{prefix}layers.0.mlp.up_proj", "text_encoder", ["layers.0.mlp.up_proj"])
            for name, prefix in (
                ("zimage", "text_encoders.qwen3_4b.transformer.model."),
                ("klein", "lora_te_"),
                ("qwen", "text_encoders.qwen25_7b.transformer.model."),
                ("sana", "text_encoders.gemma2_2b.transformer.model."),
            )
        ),
    ],
)
def test_names_of_layers(name, spelt, component, layers, tiny, tmp_path):
    """The matrices have no `.weight` after them, and a convolution's is flat."""
    model = Model.open(ModelChoice(str(tiny(name))))
    network = empty_network(model.source, component)
    keys = keys_ending(network, [f"{layer}.weight" for layer in layers])
    weights = [network.get_parameter(key) for key in keys]
    down = torch.randn(2, weights[0][0].numel())
    up = torch.randn(sum(map(len, weights)), 2)
    tensors = {f"{spelt}.lora_A": down, f"{spelt}.lora_B": up, "lora.config": torch.zeros(1)}
    found = changes_of(model, tensors, tmp_path / "lora.safetensors")
    assert [*found] == [(component, key) for key in keys]
    torch.testing.assert_close(torch.cat([*found.values()]).flatten(1), up @ down)


@pytest.mark.parametrize(
    ("name", "spelt", "key"),
    [
        ("wan", "diffusion_model.head.modulation.diff", "scale_shift_table"),
        ("wan", "diffusion_model.blocks.1.self_attn.q.bias.diff", "blocks.1.attn1.to_q.bias"),
        (
            "flux",
            "diffusion_model.single_blocks.0.norm.key_norm.scale.diff",
            "single_transformer_blocks.0.attn.norm_k.weight",
        ),
        ("zimage", "diffusion_model.cap_pad_token.diff", "cap_pad_token"),
    ],
)
def test_differences_of_other_parameters(name, spelt, key, tiny, tmp_path):
    model = Model.open(ModelChoice(str(tiny(name))))
    change = torch.randn(empty_network(model.source, "transformer").get_parameter(key).shape)
    found = changes_of(model, {spelt: change}, tmp_path / "lora.safetensors")
    assert [*found] == [("transformer", key)]
    assert found["transformer", key].equal(change)


def test_beside_a_fused_layer_the_separate_ones_do_not_count(tiny, tmp_path):
    model = Model.open(ModelChoice(str(tiny("flux"))))
    width = empty_network(model.source, "transformer").inner_dim
    tensors = {
        f"transformer.{FLUX_QKV}qkv.diff": torch.ones(3 * width, width),
        f"transformer.{FLUX_QKV}q.diff": torch.zeros(width, width),
    }
    found = changes_of(model, tensors, tmp_path / "lora.safetensors")
    assert [each.mean() for each in found.values()] == [1, 1, 1]


def with_lycoris(algorithm, unet):
    """Merge a random adapter of LyCORIS's into the attention layers, and return its tensors."""
    from lycoris.modules import ButterflyOFTModule, DiagOFTModule, GLoRAModule

    kinds = {"oft": DiagOFTModule, "boft": ButterflyOFTModule, "glora": GLoRAModule}
    tensors = {}
    for path, layer in list(unet.named_modules()):
        if path.endswith(("to_v", "to_out.0")):
            name = f"lora_unet_{path.replace('.', '_')}"
            options = {"alpha": 2} if algorithm == "glora" else {"rescaled": True, "constraint": 0.1}
            module = kinds[algorithm](name, layer, lora_dim=10 if algorithm == "boft" else 4, **options)
            for parameter in module.parameters():
                parameter.data += 0.2 * torch.randn_like(parameter)
            tensors |= {f"{name}.{key}": each.contiguous() for key, each in module.state_dict().items()}
            if algorithm != "glora":  # kohya's files store the limit itself, which is how ComfyUI reads it.
                tensors[f"{name}.alpha"] = torch.tensor(float(module.constraint))
            module.merge_to()
    return tensors


def with_new_weights(unet):
    tensors = {}
    for path in ("conv_in", "conv_norm_out"):
        weight = unet.get_submodule(path).weight
        weight.data = weight.data + 0.3 * torch.randn_like(weight)
        tensors[f"unet.{path}.set_weight"] = weight.data.clone()
    return tensors


@pytest.mark.parametrize("kind", ["oft", "boft", "glora", "set_weight"])
def test_kinds_that_depend_on_the_weight(kind, tiny, tmp_path):
    stock = load_stock(tiny("sd"))
    plain = draw(stock)
    tensors = with_new_weights(stock.unet) if kind == "set_weight" else with_lycoris(kind, stock.unet)
    save_file(tensors, path := tmp_path / "adapter.safetensors")
    expected = draw(stock)
    switched = diffloom.load(tiny("sd"), dtype="fp32", offload=True)
    switched.load_lora_weights(path)
    assert difference(draw(diffloom.load(tiny("sd"), dtype="fp32", lora=path)), expected) <= 1
    assert difference(draw(switched), expected) <= 1 < difference(plain, expected)
