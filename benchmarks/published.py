"""Published architectures with seeded weights, as stock diffusers folders.

    python benchmarks/published.py sana-full     # prints the folder

The architectures are those of `diffloom.families.published`. Here their weights are files, which stock diffusers reads.
"""

import json
import sys
from pathlib import Path

import diffusers
import torch

from diffloom.device.capabilities import choose_device
from diffloom.families.published.folders import save_configs, stored_tensors
from diffloom.io.storage import atomically, cache_folder
from diffloom.weights.files import WEIGHT_STEMS, write_weights
from diffloom.weights.seeded import seeded_tensor

TITLES = {"sd": "SD 1.5", "sdxl": "SDXL", "sana": "Sana 600M", "flux": "FLUX, 2 + 4 blocks"}
TITLES |= {"zimage": "Z-Image, 2 + 3 blocks", "klein": "klein 4B, 1 + 4 blocks", "qwen": "Qwen-Image, 3 blocks"}
TITLES |= {"krea": "Krea 2, 2 blocks", "wan": "Wan 1.3B, 2 blocks and 29 frames"}
TARGETED = "sd", "sana", "flux"
PROMPT = "a red fox asleep on a mossy rock in a misty forest at dawn, soft light"


def _seeded_tensors(network):
    device = choose_device("auto")  # A CPU takes minutes for FLUX.1-dev.
    for name, empty in stored_tensors(network).items():
        if empty.is_floating_point():
            yield name, seeded_tensor(name, empty.shape, device).cpu()
        else:
            yield name, torch.zeros(empty.shape, dtype=empty.dtype)


def _write_holes(folder, library, network):
    """A sparse file, which takes no disk and reads as zeros."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, empty in stored_tensors(network).items():
        kind, width = ("BF16", 2) if empty.is_floating_point() else ("I64", 8)
        start, end = end, end + empty.numel() * width
        header[name] = {"dtype": kind, "shape": list(empty.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / f"{WEIGHT_STEMS[library]}.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def save(name: str, folder: Path, *, weights: bool = True, hollow: bool = False, networks: dict | None = None) -> None:
    """Write an architecture with weights in bf16, or with `hollow` ones."""
    for component, network in save_configs(name, folder, networks).items():
        library = "diffusers" if isinstance(network, diffusers.ModelMixin) else "transformers"
        if hollow:
            _write_holes(folder / component, library, network)
        elif weights:
            write_weights(folder / component, library, _seeded_tensors(network))


def folder_of(name: str, *, hollow: bool = False) -> Path:
    folder = cache_folder() / "benchmark-models-v1" / (f"{name}-hollow" if hollow else name)
    if not folder.exists():
        with atomically(folder) as partial:
            save(name, partial, hollow=hollow)
    return folder


def first_denoiser_call(pipeline, denoiser, size: int, images: int = 1, *, guided: bool = True):
    """The arguments with which a pipeline calls its denoiser in the first step."""

    class CapturedError(Exception):
        pass

    def capture(module, args, kwargs):
        raise CapturedError(args, kwargs)

    pipeline.set_progress_bar_config(disable=True)
    extra = {"use_resolution_binning": False} if isinstance(pipeline, diffusers.SanaPipeline) else {}
    extra |= {"num_frames": 29} if isinstance(pipeline, diffusers.WanPipeline) else {}  # 8,192 tokens at 512 px.
    extra |= {} if guided else {"guidance_scale": 0}
    with denoiser.register_forward_pre_hook(capture, with_kwargs=True, prepend=True):
        try:
            pipeline(prompt=[PROMPT] * images, width=size, height=size, generator=torch.manual_seed(0), **extra)
        except CapturedError as captured:
            return captured.args
    raise AssertionError("the pipeline never called its denoiser")


def denoiser_of(pipeline):
    return getattr(pipeline, "unet", None) or pipeline.transformer


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(folder_of(argument))
