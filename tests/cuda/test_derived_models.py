"""Models without a family on the null card, where a tensor on the wrong device is an error."""

import shutil
from unittest import mock

import diffusers
import null_jobs
import null_values
import published
import pytest
import torch
from null_card import CONTEXT_BYTES, GPUS

from support import zoo
from support.marks import matrix

CASES = zoo.AUTO | zoo.OTHERS


def with_values(*args, **settings):
    """A command in which masks and indices keep their values during the steps, since stock denoisers read them."""
    with mock.patch.object(null_values, "suspend"), mock.patch.object(null_values, "resume"):
        return null_jobs.command(*args, **settings)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("pixart-sigma", ["--offload", "--quantize=int8"]),
        *matrix(
            ("kandinsky22", ["--offload"]),
            ("modular-ernie-image", []),
            ("lumina2", ["--engine=compile"]),
            ("minimax-h3", ["--offload"]),
        ),
    ],
)
def test_it_generates(name, words, on_card, tmp_path):
    zoo.save(CASES[name], tmp_path / "model")
    job = on_card("rtx4090", "generate", tmp_path / "model", *words, work=with_values)
    assert job.counts.refused == 0
    assert job.counts.launches > 0


@pytest.mark.matrix
def test_pixart_at_its_published_size_is_fitted_into_8_gb(on_card, tmp_path):
    """The sizes are the defaults of diffusers' PixArt transformer, with FLUX.1's T5 and SDXL's autoencoder."""
    folder = tmp_path / "model"
    zoo.save(CASES["pixart-sigma"], folder)
    for component, architecture, name in [("text_encoder", "flux-full", "text_encoder_2"), ("vae", "sdxl", "vae")]:
        published.save(architecture, tmp_path / architecture, hollow=True)
        shutil.rmtree(folder / component)
        shutil.move(tmp_path / architecture / name, folder / component)
    with torch.device("meta"):
        transformer = diffusers.PixArtTransformer2DModel(caption_channels=4096, use_additional_conditions=False)
    shutil.rmtree(folder / "transformer")
    transformer.save_config(folder / "transformer")
    published._write_holes(folder / "transformer", "diffusers", transformer)
    job = on_card("rtx3070", "generate", folder, "--size=1024", work=null_jobs.without_reading)
    assert job.counts.refused == 0
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * GPUS["rtx3070"][0] * 2**30
    assert job.planned == pytest.approx(job.counts.peak, rel=0.15)
