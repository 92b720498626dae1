"""Each kind of Wan at a tiny size, and the clips that stock diffusers draws with them."""

import re
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import save_file

import diffloom
from diffloom.families import wan
from diffloom.families.shared.seeded import save_tiny_pipeline
from diffloom.generation.planner import plan
from diffloom.generation.request import GenerationRequest
from diffloom.optimize import offload
from diffloom.options import LoadOptions, ModelChoice
from support.clips import write_clip
from support.datasets import blotches
from support.stock import load_stock
from support.tasks import as_task

SIZE, FRAMES, STEPS = (48, 48), 9, 4
SMALL = {
    "size": "48x48",
    "frames": FRAMES,
    "steps": STEPS,
    "guidance": 4.5,
    "seed": 1,
    "dtype": "fp32",
    "format": "png",
}


def _pipeline(kind):
    parts = {name: each for name, each in wan.SPEC.tiny_pipeline().components.items() if each is not None}
    if kind == "5b":
        changes = {
            "is_residual": True,
            "patch_size": 2,
            "in_channels": 12,
            "out_channels": 12,
            "scale_factor_spatial": 16,
        }
        parts["vae"] = wan.tiny_autoencoder(**changes, num_res_blocks=2)
        return diffusers.WanPipeline(**parts, expand_timesteps=True)
    if kind == "experts":
        return diffusers.WanPipeline(**parts, transformer_2=wan.tiny_transformer(), boundary_ratio=0.875)
    if kind == "animating experts":
        experts = {name: wan.tiny_transformer(in_channels=12) for name in ("transformer", "transformer_2")}
        return diffusers.WanImageToVideoPipeline(**parts | experts, boundary_ratio=0.9)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    images = {"image_dim": 8, "added_kv_proj_dim": 60, "pos_embed_seq_len": 34 if kind == "between" else None}
    return diffusers.WanImageToVideoPipeline(
        **parts | {"transformer": wan.tiny_transformer(in_channels=12, **images)},
        image_encoder=transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=32, patch_size=8, **sizes)),
        image_processor=transformers.CLIPImageProcessor(size=32, crop_size=32),
    )


def save_wan(kind, folder):
    """The kinds are text, experts, animating experts, clip, between and 5b."""
    save_tiny_pipeline(wan.SPEC if kind == "text" else replace(wan.SPEC, tiny_pipeline=lambda: _pipeline(kind)), folder)
    return folder


def stock_wan(folder, *, animates=False):
    """The experts get their authors' shift."""
    stock = load_stock(folder)
    if shift := {0.875: 12, 0.9: 5}.get(stock.config.boundary_ratio):
        stock.scheduler = type(stock.scheduler).from_config(stock.scheduler.config, flow_shift=shift)
    return as_task(stock, "WanImageToVideoPipeline") if animates else stock


def clip_of(pipeline, prompt="a fox", seed=1, size=SIZE, **more):
    pipeline.set_progress_bar_config(disable=True)
    usual = {
        "width": size[0],
        "height": size[1],
        "num_frames": FRAMES,
        "num_inference_steps": STEPS,
        "guidance_scale": 4.5,
    }
    return 255 * pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), **usual | more).frames[0]


def read_frames(folder):
    return np.stack([np.asarray(Image.open(path), float) for path in sorted(Path(folder).iterdir())])


def drawn(model, output, prompt="a fox", **options):
    return read_frames(diffloom.generate(model, prompt, output=output, **SMALL | options).pictures[0].path)


def distance(first, second):
    assert first.shape == second.shape
    return np.abs(first - second).max()


def first_frame(size=SIZE, seed=0):
    return blotches(size, seed)


def clips_on_splits(jobs):
    """On each rank. A job is a model, its options and the call's arguments."""
    return [clip_of(diffloom.load(model, dtype="fp32", **options), **call) for model, options, call in jobs]


def in_tight_memory(folder):
    """The clip, and at each step which experts had weights on the device, in a little more than the least memory."""
    options, present = {"dtype": "fp32", "device": "npu"}, set()
    planned = plan(ModelChoice(str(folder)), LoadOptions(**options, offload=True), GenerationRequest(), 1)
    pipeline = diffloom.load(folder, max_memory=planned["peak_bytes"][0] + 300_000, **options)

    def note(pipeline, step, time, tensors):
        experts = pipeline.transformer, pipeline.transformer_2
        present.add(tuple(each.blocks[0].attn1.to_q.weight.numel() > 0 for each in experts))
        return tensors

    return clip_of(pipeline, callback_on_step_end=note), present


def in_tight_memory_with_any_host(folder):
    """The second time the host has no room, so the idle expert stays on disk."""
    first, offload.spare_host_memory = in_tight_memory(folder), lambda: 0
    return first, in_tight_memory(folder)


_ORIGINAL = {
    r"attn1\.": "self_attn.",
    r"attn2\.": "cross_attn.",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"add_([kv])_proj": r"\1_img",
    r"norm_added_k": "norm_k_img",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    r"(blocks\.\d+)\.norm2": r"\1.norm3",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"^proj_out": "head.head",
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"condition_embedder\.image_embedder\.": "img_emb.",
    r"img_emb\.norm1": "img_emb.proj.0",
    r"img_emb\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"img_emb\.ff\.net\.2": "img_emb.proj.3",
    r"img_emb\.norm2": "img_emb.proj.4",
}


def original_name(name):
    for pattern, replacement in _ORIGINAL.items():
        name = re.sub(pattern, replacement, name)
    return name


def write_lora(path, denoiser, seed=0, style="comfy"):
    """A LoRA of the blocks' linear layers. It returns a function that adds it to a stock denoiser."""
    generator, tensors, changes = torch.Generator().manual_seed(seed), {}, {}
    for name, layer in denoiser.blocks.named_modules(prefix="blocks"):
        if isinstance(layer, torch.nn.Linear):
            down, up = (
                0.2 * torch.randn(shape, generator=generator)
                for shape in ((2, layer.in_features), (layer.out_features, 2))
            )
            if style == "musubi":
                key = "lora_unet_" + original_name(name).replace(".", "_")
                tensors |= {
                    f"{key}.lora_down.weight": down,
                    f"{key}.lora_up.weight": 2 * up,
                    f"{key}.alpha": torch.tensor(1.0),
                }
            else:
                key = f"diffusion_model.{original_name(name)}"
                tensors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
            changes[f"{name}.weight"] = up @ down
    for name, parameter in denoiser.named_parameters() if style == "lightx2v" else ():
        layer, _, leaf = name.rpartition(".")
        if leaf == "bias" or (leaf == "weight" and name not in changes):
            changes[name] = 0.05 * torch.randn(parameter.shape, generator=generator)
            tensors[f"diffusion_model.{original_name(layer)}.diff{'_b' * (leaf == 'bias')}"] = changes[name]
        elif leaf == "scale_shift_table":  # ComfyUI and lightx2v each have a name for it.
            changes[name] = 0.05 * torch.randn(parameter.shape, generator=generator)
            key = f"{layer}.diff_m" if layer == "blocks.0" else f"{original_name(name)}.diff"
            tensors[f"diffusion_model.{key}"] = changes[name]
    save_file(tensors, path)

    def add_to(network, scale=1.0):
        for name, parameter in network.named_parameters():
            if name in changes and changes[name].shape == parameter.shape:
                parameter.data += scale * changes[name]

    return add_to


def moving_square(count, size=(64, 48), step=3):
    """A red square goes to the right on blue, `step` pixels a frame."""
    frames = [Image.new("RGB", size, (30, 60, 200)) for _ in range(count)]
    for index, frame in enumerate(frames):
        ImageDraw.Draw(frame).rectangle((step * index, 8, step * index + 15, 23), (220, 40, 40))
    return frames


def write_clips(folder, *, with_still=True):
    folder.mkdir()
    for index, count in enumerate((12, 6, 10)):
        write_clip(folder / f"{index}.mp4", [blotches((48, 48), 10 * index + each // 2) for each in range(count)], 16)
        (folder / f"{index}.txt").write_text(f"clip {index}")
    if with_still:
        blotches((48, 48), 99).save(folder / "still.png")
        (folder / "still.txt").write_text("a still")
    return folder
