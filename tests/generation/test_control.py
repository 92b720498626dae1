"""ControlNets and FLUX.1's control LoRAs, against the stock pipelines."""

import functools

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.utils._pytree import tree_map_only

import diffloom
from diffloom.families import FAMILIES
from diffloom.families.shared.unet_names import unet_blocks
from diffloom.options import InputFiles, Split
from support import files, fitting
from support.commands import refusal
from support.marks import matrix
from support.npu import on_npus
from support.ranks import on_ranks
from support.stock import difference, draw, load_stock
from support.tasks import (
    SIZE,
    as_task,
    assert_as_stock,
    box_mask,
    generate_on_this_rank,
    generated,
    write_controlnet,
    write_image,
)

PREFIXES = {"sd": "StableDiffusion", "sdxl": "StableDiffusionXL", "flux": "Flux", "zimage": "ZImage"}
PREFIXES |= {"qwen": "QwenImage", "sana": "Sana"}
UNION = {"num_control_type": 3, "num_trans_channel": 20, "num_trans_head": 2, "num_proj_channel": 20}


def one_or_all(values):
    return values[0] if len(values) == 1 else list(values)


@pytest.fixture
def case(tiny, tmp_path):
    """The command's words for some ControlNets, their stock pipeline, and its arguments."""

    def make(name, count=1, task="", adapters=(), size=SIZE, **config):
        folders, images = (
            [tmp_path / f"{kind}{n}{end}" for n in range(count)] for kind, end in (("net", ""), ("map", ".png"))
        )
        networks = [write_controlnet(name, tiny(name), folder, n, **config) for n, folder in enumerate(folders)]
        class_name = f"{PREFIXES[name]}ControlNet{'Union' * ('num_control_type' in config)}{task}Pipeline"
        stock = as_task(load_stock(tiny(name), adapters), class_name, controlnet=one_or_all(networks))
        maps = one_or_all([Image.open(write_image(path, size, 5 + n)) for n, path in enumerate(images)])
        words = [f"--{flag}={each}" for flag, paths in (("controlnet", folders), ("control", images)) for each in paths]
        return (
            words,
            stock,
            {"image" if class_name.endswith(("nControlNetPipeline", "LControlNetPipeline")) else "control_image": maps},
        )

    return make


@pytest.mark.parametrize(
    ("name", "count"), [("sd", 2), ("sdxl", 1), ("flux", 1), ("flux", 2), ("zimage", 1), ("qwen", 1), ("sana", 1)]
)
def test_controlnets(name, count, case, tiny, adapter, tmp_path):
    size = (32, 64) if name == "sana" else SIZE
    words, stock, inputs = case(name, count, adapters=[(adapter(name), 1)], size=size)
    scales = [0.7, 0.4][:count]
    images = generated(
        tiny(name), tmp_path / "out", *words, "--lora", adapter(name), *(f"--control-scale={each}" for each in scales)
    )
    assert_as_stock(images, stock, size, **inputs, controlnet_conditioning_scale=one_or_all(scales))
    uncontrolled = draw(
        stock, "a red fox", 0, size, 4, **inputs, controlnet_conditioning_scale=one_or_all([0.0] * count)
    )
    assert difference(images[0]["path"], uncontrolled) > 2


@pytest.mark.parametrize(
    ("name", "task", "count", "config"),
    [
        *(
            ("sd", "Inpaint", 1, {}),
            ("sdxl", "Img2Img", 2, {}),
            ("zimage", "Inpaint", 1, {}),
            ("flux", "Inpaint", 1, {}),
        ),
        *(("flux", "Img2Img", 1, {"num_mode": 3}), ("flux", "", 2, {"num_mode": 3})),
        *(("sdxl", "", 1, UNION), ("sdxl", "", 2, UNION)),
    ],
)
@pytest.mark.exhaustive
def test_with_other_tasks_and_unions(name, task, count, config, case, tiny, tmp_path):
    words, stock, inputs = case(name, count, task, **config)
    photo, finish = Image.open(write_image(tmp_path / "photo.png")), lambda image: image
    if config:
        assert "--control-mode N" in refusal("generate", tiny(name), "a fox", "-o", tmp_path / "out", *words)
        words, inputs["control_mode"] = [*words, *["--control-mode=2"] * count], one_or_all([2] * count)
        inputs["controlnet_conditioning_scale"] = one_or_all([1.0] * count)
    if task:
        words, inputs["image"] = [*words, "--image", tmp_path / "photo.png"], photo
    if task == "Inpaint":
        box_mask().save(tmp_path / "mask.png")
        words, inputs["mask_image"] = [*words, "--mask", tmp_path / "mask.png"], box_mask()
        finish = lambda image: Image.composite(image, photo, box_mask())  # noqa: E731
    assert_as_stock(generated(tiny(name), tmp_path / "out", *words), stock, finish=finish, **inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split"),
    [
        *(("flux", "sequence=2,stages=2"), ("zimage", "cfg=2,sequence=2")),
        *matrix(("zimage", "tensor=2,stages=2"), ("qwen", "cfg=2,sequence=2"), ("sdxl", "cfg=2,stages=2")),
        *matrix(("sd", "tensor=2"), ("sana", "sequence=2,cfg=2")),
    ],
)
def test_on_a_split(name, split, case, tiny, tmp_path):
    size, negative = (32, 64) if name == "sana" else SIZE, "a long and blurry negative prompt, " * 2
    _, stock, inputs = case(name, size=size)
    request = {"inputs": InputFiles(controls=(str(tmp_path / "map0.png"),))} | (
        {} if name == "flux" else {"negative": negative}
    )
    work = functools.partial(
        generate_on_this_rank, tiny(name), tmp_path / "out", {"split": split}, request, [tmp_path / "net0"]
    )
    inputs |= {} if name == "flux" else {"negative_prompt": negative}
    assert_as_stock(on_ranks(Split.parse(split).ranks, work)[0], stock, size, **inputs)


@pytest.mark.parametrize("name", ["sdxl", "flux", "zimage", "qwen"])
@pytest.mark.exhaustive
def test_load_takes_a_single_file_or_a_ready_network(name, case, tiny, tmp_path):
    _, stock, inputs = case(name)
    expected, file = draw(stock, size=SIZE, **inputs), tmp_path / "net0" / "diffusion_pytorch_model.safetensors"
    ready = type(stock.controlnet).from_pretrained(tmp_path / "net0")
    for controlnet in (file, [ready]):
        pipeline = diffloom.load(tiny(name), controlnet=controlnet, dtype="fp32")
        assert type(pipeline) is type(stock)
        assert difference(draw(pipeline, size=SIZE, **inputs), expected) <= 1
    half = draw(diffloom.load(tiny(name), controlnet=file, dtype="bf16", offload=True), size=SIZE, **inputs)
    assert np.abs(np.asarray(half, int) - np.asarray(expected)).mean() < 8


def test_a_controlnet_under_its_original_names(case, tiny, tmp_path):
    _, stock, inputs = case("sd")
    names = {own: original for original, own in unet_blocks(load_stock(tiny("sd")).unet).items()}
    names |= {f"controlnet_down_blocks.{n}": f"zero_convs.{n}.0" for n in range(4)}
    ladder = {"conv_in": 0, "conv_out": 14} | {f"blocks.{n}": 2 * n + 2 for n in range(4)}
    names |= {f"controlnet_cond_embedding.{own}": f"input_hint_block.{n}" for own, n in ladder.items()}
    names["controlnet_mid_block"] = "middle_block_out.0"
    tensors = files.under_ldm_names(stock.controlnet, {original: own for own, original in names.items()})
    save_file({f"control_model.{key}": each for key, each in tensors.items()}, file := tmp_path / "canny.safetensors")
    ours = diffloom.load(tiny("sd"), controlnet=file, dtype="fp32")
    assert difference(draw(ours, size=SIZE, **inputs), draw(stock, size=SIZE, **inputs)) <= 1


def test_a_controlnet_that_reads_pixels(tiny, tmp_path):
    """As XLabs' do. It shrinks them eightfold, and the tiny autoencoder does not, so it is called by itself."""
    config = load_stock(tiny("flux")).transformer.config
    kind = {"conditioning_embedding_channels": config.in_channels // 4, "patch_size": 2}
    stock = write_controlnet("flux", tiny("flux"), tmp_path, **kind)
    ours = diffloom.load(tiny("flux"), controlnet=tmp_path / "diffusion_pytorch_model.safetensors", dtype="fp32")
    call = tree_map_only(torch.Tensor, torch.rand_like, FAMILIES["flux"].denoiser.blank_call(config, 1, 4, 4))
    call |= {"controlnet_cond": torch.rand(1, 3, 32, 32), "return_dict": False}
    with torch.no_grad():
        torch.testing.assert_close(ours.controlnet(**call), stock(**call), atol=1e-4, rtol=1e-4)


def test_a_control_lora_widens_the_model(tiny, adapter, tmp_path):
    """As Black Forest Labs publish theirs, with biases and whole norms. An ordinary adapter comes on top."""
    stock, tensors = load_stock(tiny("flux")), {}
    torch.manual_seed(0)
    for name, layers in files.original_layers(stock.transformer).items():
        weights = [stock.transformer.get_submodule(layer).weight for layer in layers]
        if name.endswith("_norm"):
            tensors[f"{name}.scale"] = weights[0].data = torch.rand(8) + 0.5
        elif name in ("img_in", "double_blocks.0.img_attn.proj"):
            down, up = torch.randn(4, weights[0].shape[1] * (1 + (name == "img_in"))) / 4, torch.randn(40, 4) / 4
            tensors |= {
                f"{name}.lora_A.weight": down,
                f"{name}.lora_B.weight": up,
                f"{name}.lora_B.bias": torch.randn(40) / 9,
            }
    save_file(tensors, file := tmp_path / "depth-lora.safetensors")
    stock.load_lora_weights(adapter("flux"))
    stock.fuse_lora(components=["transformer", "text_encoder"])
    stock.unload_lora_weights()
    for name, own in (
        ("img_in", "x_embedder"),
        ("double_blocks.0.img_attn.proj", "transformer_blocks.0.attn.to_out.0"),
    ):
        layer, change = (
            stock.transformer.get_submodule(own),
            tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"],
        )
        layer.weight.data = (
            torch.nn.functional.pad(layer.weight.data, (0, change.shape[1] - layer.in_features)) + change
        )
        layer.bias.data += tensors[f"{name}.lora_B.bias"]
    stock.transformer.register_to_config(in_channels=32)
    image = write_image(tmp_path / "depth.png")
    images = generated(tiny("flux"), tmp_path / "out", "--lora", file, "--lora", adapter("flux"), "--control", image)
    assert_as_stock(images, as_task(stock, "FluxControlPipeline"), control_image=Image.open(image))
    assert "needs 1 control image" in refusal("generate", tiny("flux"), "a fox", "-o", tmp_path, "--lora", file)


def test_refusals(case, tiny, adapter, tmp_path):
    net, image = case("sd")[0]
    for name, words, message in (
        ("sdxl", [net, image], "is for another model: its cross_attention_dim is 16"),
        ("flux", [net, image], "which no FLUX.1 pipeline takes"),
        ("sd", [net], "needs 1 control image(s), but got 0"),
        ("sd", [net, image, "--control-scale=1", "--control-scale=1"], "for each of the 1 ControlNet(s)"),
        ("sd", [net, image, "--control-mode=1"], "is for a union ControlNet"),
        ("sd", [net, image, "--engine=onnx"], "no inputs for a control image"),
        ("sd", ["--controlnet", adapter("sd"), image], "is not a ControlNet for Stable Diffusion, but a LoRA"),
    ):
        assert message in refusal("generate", tiny(name), "a fox", "-o", tmp_path / "out", *words)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux", *matrix(("sd",), ("zimage",))])
@pytest.mark.exhaustive
def test_a_controlled_job_stays_within_the_memory_that_it_finds(name, tmp_path):
    fitting.save_wide_pipeline(name, model := tmp_path / "model")
    write_controlnet(name, model, tmp_path / "net")
    inputs = InputFiles(controls=(str(write_image(tmp_path / "map.png", (32, 32))),))
    request = {"prompts": [{"text": "a fox"}], "steps": 2, "seed": 1, "inputs": inputs}
    work = fitting.generate_within, model, tmp_path, {"dtype": "fp32"}, request, (0.4, 1), (str(tmp_path / "net"),)
    tight, ample = on_npus(1, *work)[0]
    assert all(job["peak"] <= job["plan"]["peak_bytes"][0] <= job["budget"] for job in (tight, ample))
    again = 0.35 * (name == "zimage")  # Its ControlNet runs the denoiser's refiners, which the planner counts once.
    assert (1 + again) * tight["plan"]["moved_bytes"] >= tight["streamed"] >= tight["plan"]["moved_bytes"] > 0
    assert ample["streamed"] == 0
    assert difference(*(job["result"]["images"][0]["path"] for job in (tight, ample))) == 0
