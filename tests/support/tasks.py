"""Models and images for the tasks that take images, made with stock diffusers."""

import inspect
import json
import shutil
from unittest import mock

import diffusers
import torch
import transformers
from diffusers.pipelines.flux import pipeline_flux_kontext
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from PIL import Image, ImageDraw

from diffloom.weights.processors import build_processor
from support import jobs
from support.commands import succeed
from support.datasets import blotches
from support.stock import denoiser_of, difference, draw, load_stock

SIZE = 40, 56


def write_image(path, size=SIZE, seed=0):
    blotches(size, seed).save(path)
    return path


def box_mask(size=SIZE):
    ImageDraw.Draw(mask := Image.new("L", size)).rectangle((5, 9, size[0] - 12, size[1] - 14), 255)
    return mask


def small_references():
    """Stock pipelines scale each reference to a megapixel, which would take a tiny model minutes."""
    qwen = {"VAE_IMAGE_SIZE": 64 * 96, "CONDITION_IMAGE_SIZE": 56 * 56}
    return [
        mock.patch.object(pipeline_flux_kontext, "PREFERRED_KONTEXT_RESOLUTIONS", [(64, 96), (80, 80), (96, 64)]),
        mock.patch.multiple(pipeline_qwenimage_edit_plus, **qwen),
    ]


def generate_on_this_rank(model, output, options, request, controlnets=()):
    for patch in small_references():
        patch.start()
    request |= {"prompts": [{"text": "a red fox"}, {"text": "snow"}], "seed": 0, "steps": 4, "batch_size": 2}
    return jobs.generate(model, output, options | {"dtype": "fp32"}, request, tuple(map(str, controlnets)))["images"]


def as_task(stock, class_name, **more):
    cls = getattr(diffusers, class_name)
    modules, settings = cls._get_signature_keys(cls)
    own = {name: each for name, each in stock.components.items() if name in (*modules, *settings)}
    pipeline = cls(
        **own | {name: stock.config[name] for name in settings if name in stock.config and name not in own} | more
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _relabel(folder, class_name, **more):
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"_class_name": class_name} | more))


def write_variant(model, folder, class_name, **changes):
    """A copy that was published for another pipeline, perhaps with another denoiser."""
    shutil.copytree(model, folder)
    if changes:
        denoiser = denoiser_of(load_stock(model))
        torch.manual_seed(0)
        name = "unet" if (folder / "unet").exists() else "transformer"
        type(denoiser).from_config(denoiser.config, **changes).save_pretrained(folder / name)
    _relabel(folder, class_name)
    return folder


def write_editor(name, model, folder):
    """The folder, and a function that loads its stock pipeline with adapters."""
    class_name = {"flux": "FluxKontextPipeline", "klein": "Flux2KleinPipeline", "qwen": "QwenImageEditPlusPipeline"}[
        name
    ]
    if name != "qwen":
        write_variant(model, folder, class_name)
        return folder, lambda adapters=(): load_stock(folder, adapters)
    write_variant(model, folder, class_name, zero_cond_t=True)
    parts = transformers.Qwen2VLImageProcessor(), transformers.AutoTokenizer.from_pretrained(model / "tokenizer")
    for part in parts:
        part.save_pretrained(folder / "processor")
    _relabel(folder, class_name, processor=["transformers", "Qwen2VLProcessor"])
    # Without torchvision, transformers cannot make the processor by itself.
    return folder, lambda adapters=(): load_stock(
        folder, adapters, processor=build_processor(transformers.Qwen2VLProcessor, *parts)
    )


def write_controlnet(name, model, folder, seed=0, **more):
    """Its layers that start at zero get values, or it would do nothing."""
    denoiser = denoiser_of(load_stock(model))
    ladder = {"conditioning_embedding_out_channels": (4, 8, 8)}
    class_name, own = {
        "sd": ("ControlNetModel", ladder),
        "sdxl": ("ControlNetUnionModel" if "num_control_type" in more else "ControlNetModel", ladder),
        "sana": ("SanaControlNetModel", {"num_layers": 2}),
        "flux": ("FluxControlNetModel", {"num_layers": 1, "num_single_layers": 1}),
        "qwen": ("QwenImageControlNetModel", {"num_layers": 2}),
        "zimage": (
            "ZImageControlNetModel",
            {"control_layers_places": [0, 2], "control_refiner_layers_places": [0], "control_in_dim": 9}
            | {"add_control_noise_refiner": "control_noise_refiner"},
        ),
    }[name]
    torch.manual_seed(seed)
    config = {key: each for key, each in denoiser.config.items() if not key.startswith("_")}
    network = getattr(diffusers, class_name).from_config(config | own | more)
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (not parameter.any())
    network.save_pretrained(folder)
    return network.eval()


def generated(model, output, *words, prompts=("a red fox", "snow")):
    """One batch, whose image `index` has that seed."""
    usual = "--seed=0", "--steps=4", "--dtype=fp32", f"--batch-size={len(prompts)}"
    return succeed("generate", model, *prompts, "-o", output, *usual, *words)["images"]


def assert_as_stock(images, stock, size=SIZE, finish=lambda image: image, **inputs):
    """Each image of the batch must be the one that the stock pipeline draws by itself."""
    assert len(images) == 2
    takes_size = "width" in inspect.signature(stock.__call__).parameters
    for seed, (image, prompt) in enumerate(zip(images, ("a red fox", "snow"), strict=True)):
        gap = difference(image["path"], finish(draw(stock, prompt, seed, takes_size and size, 4, **inputs)))
        assert gap <= 1, f"image {seed} differs by {gap}/255"
