"""FLUX.3 Klein's published layouts: its repository, its single files and the LoRAs of other tools."""

import json
import re
import shutil

import diffusers
import pytest
import torch
from accelerate import init_empty_weights
from diffusers.loaders.single_file_utils import convert_flux3_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.families import FAMILIES
from diffloom.families.file_kinds import base_of, describe_file
from diffloom.families.published.architectures import ARCHITECTURES
from support.datasets import blotches
from support.flux3 import draw, load_stock, save_distilled, write_lora
from support.stock import difference

REFERENCE = blotches((64, 80), 0)
ORIGINAL_NAMES = {
    r"^mode_blocks": "content_mode_blocks",
    r"^single_transformer_blocks": "single_blocks",
    r"^x_embedders": "emb_in",
    r"^context_embedder": "txt_in",
    r"^timestep_embedder": "time_in",
    r"^target_timestep_embedder": "ref_time_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"(modulations\.\w+)\.linear": r"\1.lin",
    r"^proj_out": "final_layer.image.linear",
    r"^norm_out\.linear": "final_layer.image.adaLN_modulation.1",
    r"attn\.to_([qkv])": r"\1_proj",
    r"attn\.to_out\.0": "attn_out",
    r"attn\.norm_q\.weight": "norm.query_norm.scale",
    r"attn\.norm_k\.weight": "norm.key_norm.scale",
    r"ff\.linear_(in|out)": r"mlp_\1",
}


def original_name(key):
    for pattern, replacement in ORIGINAL_NAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def original_checkpoint(model):
    """The transformer's weights in Black Forest Labs' layout. diffusers' own converter vouches for the names."""
    state = diffusers.Flux3Transformer2DModel.from_pretrained(model / "transformer").state_dict()
    tensors = {original_name(key): value.clone() for key, value in state.items()}
    swapped = original_name("norm_out.linear.weight")
    tensors[swapped] = torch.cat(tensors[swapped].chunk(2)[::-1])
    torch.testing.assert_close(convert_flux3_transformer_checkpoint_to_diffusers(dict(tensors)), dict(state))
    return tensors


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    return save_distilled(tmp_path_factory.mktemp("distilled"))


@pytest.fixture(scope="module")
def expected(distilled):
    return draw(load_stock(distilled), image=REFERENCE)


@pytest.fixture
def repository(distilled, tmp_path):
    """As published: the processor is in the text encoder's folder, and the upsampler in a repository of its own."""
    folder = shutil.copytree(distilled, tmp_path / "repository")
    for path in (folder / "tokenizer").iterdir():
        path.rename(folder / "text_encoder" / path.name)
    (folder / "tokenizer").rmdir()
    index = json.loads((folder / "modular_model_index.json").read_text())
    for name in ("transformer", "vae", "text_encoder", "tokenizer"):
        index[name][2]["pretrained_model_name_or_path"] = "black-forest-labs/flux-3-image-klein"
    index["tokenizer"][2]["subfolder"] = "text_encoder"
    for name in ("prompt_upsampler", "prompt_upsampler_processor"):
        index[name][:2] = index[name][2]["type_hint"]
        index[name][2]["pretrained_model_name_or_path"] = "black-forest-labs/flux-3-image-klein-pup"
    (folder / "modular_model_index.json").write_text(json.dumps(index))
    return folder


def test_the_published_repository_needs_its_upsampler_unless_prompts_are_raw(repository, expected):
    with pytest.raises(diffloom.InputError, match="prompt_upsampler"):
        diffloom.load(repository)  # It is not in the Hub's cache.
    pipeline = diffloom.load(repository, dtype="fp32", raw_prompts=True)
    assert difference(draw(pipeline, image=REFERENCE), expected) <= 1


@pytest.mark.parametrize("fuses", [False, True])
def test_a_single_file_runs_with_comfyuis_text_encoder_and_vae(fuses, distilled, repository, expected, tmp_path):
    tensors = original_checkpoint(distilled)
    for block in [key.removesuffix("q_proj.weight") for key in tensors if fuses and "q_proj" in key]:
        tensors[f"{block}qkv.weight"] = torch.cat([tensors.pop(f"{block}{name}_proj.weight") for name in "qkv"])
    save_file(tensors, tmp_path / "model.safetensors")
    text = load_file(next((distilled / "text_encoder").glob("*.safetensors")))
    save_file({key.replace("language_model.", ""): value for key, value in text.items()}, tmp_path / "qwen.safetensors")
    shutil.copy(next((distilled / "vae").glob("*.safetensors")), tmp_path / "vae.safetensors")
    for path in repository.glob("*/*.safetensors"):
        path.unlink()
    parts = {"part": [f"text_encoder={tmp_path / 'qwen.safetensors'}"], "vae": tmp_path / "vae.safetensors"}
    pipeline = diffloom.load(tmp_path / "model.safetensors", base=repository, dtype="fp32", raw_prompts=True, **parts)
    assert difference(draw(pipeline, image=REFERENCE), expected) <= 1


def test_a_single_file_names_its_base_model(tiny, distilled, tmp_path):
    for model, name in ((tiny("flux3"), "flux-3-image-klein-base"), (distilled, "flux-3-image-klein")):
        save_file(original_checkpoint(model), path := tmp_path / "model.safetensors")
        assert base_of(path, None) == f"black-forest-labs/{name}"


def test_loras_of_ai_toolkit_and_kohyas_format_go_in_and_out(tiny, tmp_path):
    model = tiny("flux3")
    tensors = load_file(write_lora(model, tmp_path))
    in_blocks = {original_name(key.removeprefix("transformer.")): tensors[key] for key in tensors if "blocks" in key}
    save_file(
        {f"diffusion_model.{key}": value for key, value in in_blocks.items()}, theirs := tmp_path / "a.safetensors"
    )
    expected = draw(load_stock(model, [(theirs, 1)]), image=REFERENCE)
    assert difference(expected, draw(load_stock(model), image=REFERENCE)) > 4

    diffloom.export(theirs, kohya := tmp_path / "b.safetensors", format="kohya", model=model)
    layers = {key.partition(".lora_")[0].replace(".", "_") for key in in_blocks}
    assert {key.partition(".")[0] for key in load_file(kohya)} == {f"lora_unet_{layer}" for layer in layers}
    for path in (theirs, kohya):
        assert difference(draw(diffloom.load(model, dtype="fp32", lora=path), image=REFERENCE), expected) <= 1
        assert "FLUX.3 Klein" in str(describe_file({key: value.shape for key, value in load_file(path).items()}))


@pytest.mark.matrix
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "flux3"])
def test_no_other_familys_files_are_claimed(name):
    spec = FAMILIES[name].denoiser
    network = getattr(FAMILIES[name].tiny_pipeline(), spec.name)
    layers = [*spec.original_names(network), *dict(network.named_modules())]
    assert not FAMILIES["flux3"].base_of({f"{layer}.weight": (4, 4) for layer in layers}, "model")
    assert not FAMILIES["flux3"].adapters.recognises({f"{layer.replace('.', '_')}_lora_A": (4, 4) for layer in layers})


def test_the_published_architecture_has_the_stated_size():
    with init_empty_weights():
        networks = ARCHITECTURES["flux3-full"]()
    assert networks["transformer"].num_parameters() == pytest.approx(5.6e9, rel=0.02)
