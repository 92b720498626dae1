"""What a spec derives from a stock network's structure, against what diffusers declares and what the network runs."""

import fnmatch

import diffusers
import pytest
import torch
import transformers

from diffloom import spec
from diffloom.errors import InputError
from diffloom.families.shared import seeded
from diffloom.spec import structure
from diffloom.spec.parts.sharding import divide_transformer

SECOND_OF_TWO = spec.Group((0, 1), 1)


@pytest.mark.parametrize("name", ["FluxTransformer2DModel", "Flux2Transformer2DModel", "QwenImageTransformer2DModel"])
def test_layers_are_divided_along_the_axes_of_diffusers_own_plan(name):
    with torch.device("meta"):
        network = seeded.transformer(getattr(diffusers, name))
    if not getattr(network, "_tp_plan", None):
        pytest.skip("this diffusers declares no plan")
    sharder = spec.TensorSharder(network, SECOND_OF_TWO)
    divide_transformer(network, sharder)
    for pattern, style in network._tp_plan.items():
        dim = int("rowwise" in str(style).lower())
        keys = fnmatch.filter(network.state_dict(), f"{pattern}.weight")
        assert {sharder.slices[key].dim for key in keys} == {dim}, pattern


def test_a_module_of_an_unknown_kind_is_refused_by_name():
    with torch.device("meta"):
        network = diffusers.AuraFlowTransformer2DModel(num_mmdit_layers=1, num_single_dit_layers=1)
    with pytest.raises(InputError, match=r"AuraFlowFeedForward, with its layers linear_1.*by stages"):
        divide_transformer(network, spec.TensorSharder(network, SECOND_OF_TWO))


def test_an_attention_with_a_layer_norm_across_its_heads_is_refused():
    with torch.device("meta"):
        network = seeded.transformer(diffusers.SanaTransformer2DModel, qk_norm="layer_norm_across_heads")
    with pytest.raises(InputError, match="divide Attention"):
        divide_transformer(network, spec.TensorSharder(network, SECOND_OF_TWO))


@pytest.mark.parametrize(
    "build",
    [
        seeded.t5,
        lambda: seeded.clip(transformers.CLIPTextModel, 16),
        lambda: transformers.Qwen3Model(transformers.Qwen3Config(**seeded.qwen_sizes(2, head_dim=8))),
    ],
)
def test_an_encoders_blocks_are_its_layers_as_they_run(build):
    network = build()
    paths, ran = structure.repeated_blocks(network), []
    for path in paths:
        network.get_submodule(path).register_forward_hook(lambda *_, path=path: ran.append(path))
    network(torch.tensor([[5, 6, 7]]))
    assert ran == paths
    assert len(paths) == network.config.num_hidden_layers


def test_a_denoiser_with_other_names_for_its_arguments_must_give_them():
    with pytest.raises(ValueError, match=r"ZImageTransformer2DModel.forward takes no timestep.* time="):
        structure.interface_of(diffusers.ZImageTransformer2DModel)
    assert structure.interface_of(diffusers.ZImageTransformer2DModel, time="t", text="cap_feats").latents == "x"


def test_a_misspelt_field_is_refused():
    needed = dict.fromkeys(("predict", "blank_call", "set_attention"), print)
    with pytest.raises(TypeError, match="fused_block"):
        spec.transformer_denoiser(diffusers.PixArtTransformer2DModel, fused_block={}, **needed)
