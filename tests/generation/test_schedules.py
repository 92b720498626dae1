"""Models that stock defaults would draw wrongly: overflowing, distilled, and with a zero terminal SNR."""

import functools
import json
import shutil

import diffusers
import pytest

import diffloom
from support import jobs
from support.commands import invoke, refusal, succeed
from support.ranks import on_ranks
from support.runs import losses, train
from support.stock import difference, draw, load_stock


def changed(model, folder, component, **changes):
    path = next((shutil.copytree(model, folder) / component).glob("*config.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def overflowing(model, folder):
    """Each channel of one block's output is some 10^6, from products that fp16 can hold."""
    stock = load_stock(model)
    block = stock.transformer.transformer_blocks[0]
    first, second = (
        (block.attn1.to_v, block.attn1.to_out[0])
        if hasattr(block, "attn1")
        else (block.ff_context.net[0].proj, block.ff_context.net[2])
    )
    first.weight.data *= 3e3
    second.weight.data *= 3e3
    stock.save_pretrained(folder)
    return folder


def test_sana_is_clamped_in_every_dtype(tiny, photos, tmp_path):
    model = overflowing(tiny("sana"), tmp_path / "model")
    expected = draw(load_stock(model))
    clamped = load_stock(model)
    for block in clamped.transformer.transformer_blocks:
        block.attn1.register_forward_hook(lambda module, args, output: output.clamp(-65504, 65504))
    assert (
        difference(draw(diffloom.load(model, dtype="fp32")), draw(clamped))
        <= 1
        < difference(draw(clamped), expected) - 10
    )

    # The 2K model learnt in bf16, with no clamp.
    large = changed(model, tmp_path / "large", "transformer", sample_size=64)
    assert difference(draw(diffloom.load(large, dtype="fp32")), draw(load_stock(large))) <= 1
    for name, each in (("small", model), ("2K", large)):
        train(each, photos, tmp_path / name, steps=1)
    assert losses(tmp_path / "small") != pytest.approx(losses(tmp_path / "2K"), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sana", "flux"])
def test_overflow_on_a_tensor_split_gives_one_ranks_output(name, tiny, tmp_path):
    model = overflowing(tiny(name), tmp_path / "model")
    alone = jobs.first_blocks_output(model)
    assert (alone.abs() >= 6e4).float().mean() > 0.2
    for output in on_ranks(2, functools.partial(jobs.first_blocks_output, model, split="tensor=2")):
        # A few values are within rounding of the limit, and overflow on one side only.
        assert output.isfinite().all()
        assert output.isclose(alone, atol=8000, rtol=0.05).float().mean() > 0.999


@pytest.mark.parametrize(("steps", "timesteps"), [(1, [999]), (4, [999, 749, 499, 249])])
def test_trailing_spacing(steps, timesteps, tiny, tmp_path):
    pipeline = diffloom.load(tiny("sdxl"), dtype="fp32", spacing="trailing")
    draw(pipeline, steps=steps)
    assert pipeline.scheduler.timesteps.tolist() == timesteps
    words = "generate", tiny("sdxl"), "a fox", "--size=32", f"--steps={steps}", "-o", tmp_path
    assert ["--spacing trailing" in invoke(*words, *more).stderr for more in ((), ("--spacing=trailing",))] == [
        True,
        False,
    ]


def test_schnell_is_known_by_its_config(tiny, tmp_path):
    schnell = changed(tiny("flux"), tmp_path / "b", "transformer", guidance_embeds=False)
    assert [diffloom.plan(model).details["job"]["steps"] for model in (schnell, tiny("flux"))] == [4, 28]


def test_a_zero_terminal_snr_is_kept_or_refused(tiny, tmp_path):
    marks = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    model = changed(tiny("sd"), tmp_path / "model", "scheduler", **marks)
    index = json.loads((model / "model_index.json").read_text()) | {"scheduler": ["diffusers", "PNDMScheduler"]}
    (model / "model_index.json").write_text(json.dumps(index))
    stock = load_stock(tiny("sd"))
    stock.scheduler = diffusers.EulerDiscreteScheduler.from_config(
        stock.scheduler.config, **marks, timestep_spacing="trailing"
    )
    words = "generate", model, "a red fox", "--size=32", "--steps=3", "--seed=1", "--dtype=fp32", "-o", tmp_path / "out"
    succeed(*words, "--guidance-rescale=0.7")
    assert difference(tmp_path / "out" / "00000.png", draw(stock, guidance_rescale=0.7)) <= 1
    assert difference(tmp_path / "out" / "00000.png", draw(stock)) > 1
    for name in ("heun", "lms", "pndm"):
        assert "cannot keep this model's zero terminal SNR" in refusal(*words, f"--scheduler={name}")
    for name in ("ddim", "dpmpp-2m", "euler-a", "unipc"):
        (scheduler := diffloom.load(model, scheduler=name).scheduler).set_timesteps(28)
        assert (scheduler.timesteps[0], float(scheduler.alphas_cumprod[-1]) < 1e-6) == (999, True)
    for option, remedy in {"--spacing=trailing": "leave out", "--guidance-rescale=0.7": "leave it out"}.items():
        assert remedy in refusal("generate", tiny("flux"), "a fox", option, "-o", tmp_path / "out")
