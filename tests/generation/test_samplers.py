"""Samplers by the names on model cards, a flow's shift, and what few-step adapters need."""

import math
import shutil

import diffusers
import pytest
import torch
from scipy.stats import beta

import diffloom
from diffloom.interop.a1111.samplers import parse_scheduler
from diffloom.media.encoding import read_record
from support.commands import refusal, succeed
from support.stock import difference, draw, load_stock


@pytest.mark.parametrize(
    ("names", "meaning"),
    [
        (("DPM++ 2M SDE Karras", "dpmpp_2m_sde_gpu karras", "k_dpmpp_2m_sde_ka"), ("dpmpp-2m-sde", "karras")),
        (("Euler a", "euler_ancestral", "k_euler_a", "EulerAncestralDiscreteScheduler"), ("euler-a", None)),
        (("Euler SGM Uniform", "euler sgm_uniform", "Euler SGMUniform"), ("euler", "sgm-uniform")),
        (("dpm++", "dpm++2m", "dpmpp_2m"), ("dpmpp-2m", None)),
    ],
)
def test_spellings(names, meaning):
    assert {parse_scheduler(name) for name in names} == {meaning}


def test_samplers_are_the_stock_schedulers_of_those_names(tiny):
    stock, sde = load_stock(tiny("sd")), {"algorithm_type": "sde-dpmsolver++"}
    config = stock.scheduler.config
    for name, cls, options in (
        ("DPM++ 2M SDE Karras", diffusers.DPMSolverMultistepScheduler, sde | {"use_karras_sigmas": True}),
        (
            "dpmpp-3m-sde-exponential",
            diffusers.DPMSolverMultistepScheduler,
            sde | {"solver_order": 3, "use_exponential_sigmas": True},
        ),
        ("euler-sgm-uniform", diffusers.EulerDiscreteScheduler, {"timestep_spacing": "trailing"}),
    ):
        stock.scheduler = cls.from_config(config, **options)
        assert (
            difference(draw(diffloom.load(tiny("sd"), scheduler=name, dtype="fp32"), steps=5), draw(stock, steps=5))
            <= 1
        )


def test_euler_a_takes_the_noise_levels_of_karras(tiny):
    (scheduler := diffloom.load(tiny("sd"), scheduler="Euler a Karras").scheduler).set_timesteps(6)
    high, low = scheduler.sigmas[0] ** (1 / 7), scheduler.sigmas[-2] ** (1 / 7)
    assert isinstance(scheduler, diffusers.EulerAncestralDiscreteScheduler)
    assert scheduler.sigmas[:-1].allclose(torch.linspace(high, low, 6) ** 7, rtol=1e-3)


@pytest.mark.parametrize("sampler", ["euler", "unipc", "dpmpp-2m"])
def test_a_flows_beta_schedule_keeps_its_shift(sampler, tiny):
    draw(pipeline := diffloom.load(tiny("flux"), scheduler=f"{sampler}-beta", shift=3), steps=4)
    times = beta.ppf([1, 0.75, 0.5, 0.25], 0.6, 0.6)
    assert pipeline.scheduler.sigmas[:-1].tolist() == pytest.approx(3 * times / (1 + 2 * times), abs=1e-4)


@pytest.mark.parametrize("name", ["flux", "klein", "zimage", "qwen", "krea", "sana"])
@pytest.mark.exhaustive
def test_a_fixed_shift(name, tiny):
    for sampler in (None, "unipc", "dpmpp-2m"):
        sigmas = []
        for shift in (1, 3):
            draw(pipeline := diffloom.load(tiny(name), scheduler=sampler, shift=shift), steps=3)
            sigmas.append(pipeline.scheduler.sigmas.numpy())
        assert sigmas[1] == pytest.approx(3 * sigmas[0] / (1 + 2 * sigmas[0]), abs=5e-3)


def test_a_lightning_adapter_gets_its_schedule(tiny, adapter, tmp_path):
    file = shutil.copy(adapter("qwen"), tmp_path / "Qwen-Image-Lightning-4steps-V1.0.safetensors")
    stock, level = load_stock(tiny("qwen"), [(file, 1)]), math.log(3)
    plain = draw(stock, steps=4, guidance_scale=1)
    stock.scheduler = type(stock.scheduler).from_config(
        stock.scheduler.config, base_shift=level, max_shift=level, shift_terminal=None
    )
    expected = draw(stock, steps=4, guidance_scale=1)
    assert difference(expected, plain) > 1
    options = "--size=32", "--seed=1", "--dtype=fp32", "-o", tmp_path / "out"
    folded = succeed("generate", tiny("qwen"), "a red fox", "--lora", file, *options)["images"][0]["path"]
    (tmp_path / "p.csv").write_text(f"prompt,lora,steps\na red fox,{file.name},\nan owl,,2\n")
    switched, other = (
        each["path"] for each in succeed("generate", tiny("qwen"), "--prompts", tmp_path / "p.csv", *options)["images"]
    )
    assert max(difference(folded, expected), difference(switched, expected)) <= 1
    assert [read_record(each)["shift"] for each in (folded, switched, other)] == [3, 3, None]
    assert (
        difference(draw(diffloom.load(tiny("qwen"), lora=file, dtype="fp32"), steps=4, guidance_scale=1), expected) <= 1
    )
    again = succeed("generate", "--like", folded, "-o", tmp_path / "again")["images"][0]["path"]
    assert difference(again, folded) == 0


def test_refusals(tiny, tmp_path):
    for name, option, message in (
        ("sd", "--shift=3", "not a flow model"),
        ("flux", "--shift=0", "from 0.01"),
        ("sd", "--scheduler=ddim-karras", "cannot follow the karras schedule"),
        ("flux", "--scheduler=euler-karras", "does not suit"),
    ):
        assert message in refusal("generate", tiny(name), "a fox", option, "-o", tmp_path)
