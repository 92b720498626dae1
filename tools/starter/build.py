"""Rebuild the starter model, the demo's images and the judge's thumbnails, in about an hour on two cores.

python tools/starter/build.py [--font NotoColorEmoji.ttf] [--work build/starter]

The same command again goes on from where it was stopped.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import click
import diffusers
import images
import judge
import style
from autoencoder import train_autoencoder
from safetensors.torch import load_file
from text import Vocabulary

from diffloom.io.hub import STARTER
from diffloom.io.storage import atomically
from diffloom.weights.files import save_tensors

HERE = Path(__file__).resolve().parent
DEBIAN_FONT = "/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf"


def untrained_pipeline(glyphs):
    words = Vocabulary([["middle", "top", "bottom", "left", "right"], images.BACKGROUNDS, images.SUBJECTS], 116)
    return diffusers.SanaPipeline(
        tokenizer=words.tokenizer(),
        text_encoder=words.gemma().half(),
        vae=train_autoencoder(glyphs).half(),
        transformer=diffusers.SanaTransformer2DModel(
            in_channels=16,
            out_channels=16,
            sample_size=images.SIDE // 8,
            num_layers=5,
            num_attention_heads=4,
            attention_head_dim=32,
            num_cross_attention_heads=4,
            cross_attention_head_dim=32,
            cross_attention_dim=128,
            caption_channels=words.width,
            mlp_ratio=3.0,
            interpolation_scale=0.35,  # Position embeddings, fine enough to tell neighbours apart.
        ),
        scheduler=diffusers.DPMSolverMultistepScheduler(
            flow_shift=3.0, use_flow_sigmas=True, prediction_type="flow_prediction"
        ),
    )


def install(trained):
    with atomically(STARTER / "model") as partial:
        shutil.copytree(trained, partial)
        for path in partial.rglob("*.safetensors"):
            save_tensors({key: tensor.half() for key, tensor in load_file(path).items()}, path)


@click.command(help=__doc__)
@click.option("--font", default=DEBIAN_FONT, type=click.Path(exists=True), help="From fonts-noto-color-emoji.")
@click.option("--work", default="build/starter", type=click.Path(path_type=Path))
def main(font, work):
    glyphs, untrained, dataset = images.read_glyphs(font), work / "untrained", work / "dataset"
    if not dataset.exists():
        with atomically(dataset) as partial:
            images.write_dataset(glyphs, partial)
    if not untrained.exists():
        with atomically(untrained) as partial:
            untrained_pipeline(glyphs).save_pretrained(partial)
    command = ["diffloom", "train", untrained, dataset, "-o", work / "run", "--config", HERE / "denoiser.yaml"]
    environment = os.environ | {"PYTHONPATH": str(HERE), "DIFFLOOM_CACHE": str(work / "cache")}
    subprocess.run([sys.executable, "-m", *command], env=environment, check=True)
    install(work / "run" / "model")
    with atomically(STARTER / "style") as partial:
        style.write_dataset(glyphs, partial)
    judge.write_thumbnails(glyphs)


if __name__ == "__main__":
    main()
