"""LTX-2 at a tiny size, and the videos that stock diffusers generates with it."""

from dataclasses import replace
from unittest import mock

import av
import diffusers
import numpy as np
import torch
from diffusers.pipelines.ltx2.utils import STAGE_2_DISTILLED_SIGMA_VALUES
from safetensors.torch import save_file

import diffloom
from diffloom.families.ltx2 import SPEC, tiny
from diffloom.families.shared.seeded import save_tiny_pipeline
from support.stock import load_stock
from support.video import read_frames

CALL = {"width": 32, "height": 32, "num_frames": 17, "num_inference_steps": 3}
UNGUIDED = {"guidance_scale": 1.0, "audio_guidance_scale": 1.0, "stg_scale": 0.0, "audio_stg_scale": 0.0}
UNGUIDED |= {"modality_scale": 1.0, "audio_modality_scale": 1.0}
OPTIONS = {"size": "32x32", "frames": 17, "steps": 3, "seed": 1, "dtype": "fp32", "format": "png"}


def stock_ltx2(folder, *, animates=False):
    stock = load_stock(folder)
    return diffusers.LTX2ImageToVideoPipeline(**stock.components) if animates else stock


def video_of(pipeline, prompt="a fox", seed=1, **more):
    """The frames from 0 to 255, and the sound's samples."""
    pipeline.set_progress_bar_config(disable=True)
    arguments = CALL | {"generator": torch.Generator().manual_seed(seed), "output_type": "np"} | more
    output = pipeline(prompt=prompt, **arguments)
    return 255 * output.frames[0], output.audio[0].cpu().numpy()


def generated(model, output, prompt="a fox", **options):
    """The frames that `generate` writes, for each video."""
    pictures = diffloom.generate(model, prompt, output=output, **OPTIONS | options).pictures
    return [read_frames(picture.path) for picture in pictures]


def errors(video, expected):
    """The largest difference of the frames out of 255, and that of the samples as a share of their spread."""
    assert [each.shape for each in video] == [each.shape for each in expected]
    return np.abs(video[0] - expected[0]).max(), np.abs(video[1] - expected[1]).max() / expected[1].std(1).max()


def is_same(video, expected):
    frames, samples = errors(video, expected)
    return frames < 0.5 and samples < 1e-3


def videos_on_splits(jobs):
    """On each rank. A job is a model, its options and the call's arguments."""
    return [video_of(diffloom.load(model, dtype="fp32", **options), **call) for model, options, call in jobs]


def save_variant(folder, **networks):
    """Save the tiny pipeline with other networks, each given as a function that builds it."""

    def pipeline():
        built = {name: build() for name, build in networks.items()}
        return diffusers.LTX2Pipeline(**tiny.pipeline().components | built)

    save_tiny_pipeline(replace(SPEC, tiny_pipeline=pipeline), folder)
    return folder


def save_first_version(folder):
    """LTX-2.0 has no gates and no modulation of the text, and its connectors share their projection."""
    features = "gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"
    changes = dict.fromkeys(features, False) | {"use_prompt_embeddings": True, "rope_type": "interleaved"}
    return save_variant(
        folder,
        transformer=lambda: tiny.transformer(**changes),
        connectors=lambda: tiny.connectors(per_modality_projections=False, video_connector_attention_head_dim=12),
    )


def add_upsampler(folder):
    torch.manual_seed(0)
    upsampler = diffusers.LTX2LatentUpsamplerModel(in_channels=4, mid_channels=32, num_blocks_per_stage=1)
    upsampler.save_pretrained(folder / "latent_upsampler")
    return upsampler


def in_two_stages(stock, upsampler, first, between=lambda: None, **more):
    """The recipe in diffusers' manual. `first` has the first stage's own arguments."""
    generator = torch.Generator().manual_seed(1)
    latents = stock(prompt="a fox", generator=generator, output_type="latent", **CALL | first | more)
    enlarge = diffusers.LTX2LatentUpsamplePipeline(stock.vae, upsampler)
    enlarged = enlarge(latents=latents.frames, output_type="latent").frames
    between()
    stock.scheduler = unshifted(stock.scheduler)
    start = {"latents": enlarged, "audio_latents": latents.audio, "noise_scale": STAGE_2_DISTILLED_SIGMA_VALUES[0]}
    return video_of(stock, generator=generator, sigmas=STAGE_2_DISTILLED_SIGMA_VALUES, **start | UNGUIDED | more)


def unshifted(scheduler):
    return type(scheduler).from_config(scheduler.config, use_dynamic_shifting=False, shift_terminal=None)


def write_lora(path, stock, style="comfy"):
    """A LoRA with the names of Lightricks' distilled ones: the blocks, a time embedding and the text's projection."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    layers = {
        f"diffusion_model.{name}": layer
        for name, layer in stock.transformer.transformer_blocks.named_modules(prefix="transformer_blocks")
        if isinstance(layer, torch.nn.Linear)
    }
    layers["diffusion_model.adaln_single.linear"] = stock.transformer.time_embed.linear
    layers["diffusion_model.audio_patchify_proj"] = stock.transformer.audio_proj_in
    if hasattr(stock.connectors, "text_proj_in") and style == "comfy":
        layers["text_embedding_projection.aggregate_embed"] = stock.connectors.text_proj_in
    for name, layer in layers.items():
        down = 0.1 * torch.randn(2, layer.in_features, generator=generator)
        up = 0.1 * torch.randn(layer.out_features, 2, generator=generator)
        if style == "musubi":
            key = name.replace("diffusion_model", "lora_unet_model").replace(".", "_")
            tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": 2 * up}
            tensors[f"{key}.alpha"] = torch.tensor(1.0)
        else:
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    save_file(tensors, path)
    return path


def sound_in(file):
    """An MP4's sound as [channels, samples] from time zero, its rate, and the video's seconds."""
    with av.open(file) as container:
        stream, video = container.streams.audio[0], container.streams.video[0]
        frames = list(container.decode(stream))
        assert frames[0].time == video.start_time == 0
        samples = np.concatenate([frame.to_ndarray() for frame in frames], 1)
        return samples, stream.rate, float(video.duration * video.time_base)


def from_the_first_step(work, *words):
    """Image-to-video looks up its first timestep by value, which the null card does not compute."""
    with mock.patch.object(diffusers.FlowMatchEulerDiscreteScheduler, "index_for_timestep", return_value=0):
        return work(*words)
