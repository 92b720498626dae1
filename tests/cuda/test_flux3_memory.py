"""FLUX.3 Klein at its published size on small GPUs, with no flags."""

import functools
from unittest import mock

import null_jobs
import published
import pytest
import transformers
from accelerate import init_empty_weights
from diffusers.modular_pipelines.flux3 import prompt_upsampler
from null_card import CONTEXT_BYTES, GPUS

from support.datasets import blotches
from support.flux3 import list_upsampler, save_distilled
from support.ranks import on_ranks


@pytest.mark.matrix
def test_the_distilled_models_edit_is_replayed_without_waiting(on_card, tmp_path):
    blotches((64, 64), 0).save(reference := tmp_path / "reference.png")
    job = on_card("rtx3060", "generate", save_distilled(tmp_path / "model"), f"--reference={reference}")
    assert job.usual("launches") <= 100
    assert job.usual("waits") == 0


def _with_a_short_caption(*args):
    """Run a job whose upsampler writes four tokens. A GPU that computes nothing gives no real words."""
    upsample = functools.partial(prompt_upsampler.upsample_prompt, max_new_tokens=4)
    with (
        mock.patch.object(
            prompt_upsampler, "upsample_prompt", lambda *given, max_new_tokens, **more: upsample(*given, **more)
        ),
        mock.patch.object(transformers.Qwen3VLProcessor, "decode", return_value="a red fox"),
    ):
        return null_jobs.without_reading(*args)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("work", "name", "card"),
    [
        ("generate", "flux3-full", "rtx3070"),
        ("upsample", "flux3-full", "rtx3070"),
        ("edit", "flux3-distilled-full", "rtx3070"),
        ("train", "flux3-full", "rtx3060"),
        ("generate", "flux3-full", "rtx4090"),
    ],
)
def test_a_job_fits_and_meets_its_plan(work, name, card, photos, tmp_path):
    published.save(name, model := tmp_path / "model", hollow=True)
    blotches((1024, 1024), 0).save(reference := tmp_path / "reference.png")
    run = null_jobs.without_reading
    if work == "upsample":
        run = _with_a_short_caption
        with init_empty_weights():
            config = transformers.Qwen3_5Config(vision_config={"out_hidden_size": 4096})  # The 9B model's sizes.
            upsampler = transformers.Qwen3_5ForConditionalGeneration(config)
        config.save_pretrained(model / "prompt_upsampler")
        published._write_holes(model / "prompt_upsampler", "transformers", upsampler)
        list_upsampler(model)
    words = {
        "generate": ["generate", model, "a fox", "--steps=4"],
        "upsample": ["generate", model, "a fox", "--steps=4"],
        "edit": ["generate", model, "a fox", "--steps=4", f"--reference={reference}"],
        "train": ["train", model, photos, "steps=2"],
    }[work]
    (job,) = on_ranks(1, functools.partial(run, card, *words, "-o", tmp_path / "output"))
    print(f"{work} on {card}: {job.counts.peak / 2**30:.2f} GiB of {job.planned / 2**30:.2f}\n{job.said}")
    assert (job.counts.refused, "could not" in job.said) == (0, False)
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * GPUS[card][0] * 2**30
    assert job.planned == pytest.approx(job.counts.peak, rel=0.15)
