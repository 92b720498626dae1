"""`diffloom distill`: its gradient against a closed form, and its result against stock diffusers."""

import functools
import json
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import diffusers
import few_steps
import pytest
import torch
from images import SUBJECTS, prompt_of
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.families import FAMILIES
from diffloom.training.diffusion import CLEAN, Diffusion
from diffloom.training.objectives import distillation
from support.commands import refusal, succeed
from support.marks import sampled
from support.ranks import on_ranks
from support.runs import assert_identical, metrics, train
from support.servers import adapter_folder, serving
from support.stock import difference, draw, load_stock

SMALL = {"resolution": 32, "dtype": "fp32", "lr": 1e-2, "steps": 2, "student": {"steps": 2}, "lora": {"rank": 2}}
SMALL |= {"batch_size": 1, "schedule": {"name": "constant"}}


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("a red fox\nan owl in the snow\na cat\n")
    return path


def process(target):
    source = SimpleNamespace(config_of=lambda name: {"beta_schedule": "linear", "prediction_type": target})
    model = SimpleNamespace(source=source, family=SimpleNamespace(flow=target == "flow"))
    return Diffusion(model, SimpleNamespace(scheduler_changes={}))


def exact_prediction(diffusion, mean, deviation, noisy, level):
    """What an ideal denoiser predicts for Gaussian data."""
    surprise = (noisy - level.signal * mean) / ((level.signal * deviation) ** 2 + level.noise**2)
    return diffusion.target_at(level, mean + level.signal * deviation**2 * surprise, level.noise * surprise)


def one_step(diffusion, mean, deviation, noisy, level):
    clean = mean + deviation * noisy
    return diffusion.target_at(level, clean, (noisy - level.signal * clean) / level.noise)


@pytest.mark.parametrize(
    ("target", "first", "judged"), [("flow", 1, 0.6), ("epsilon", 999, 300), ("v_prediction", 999, 300)]
)
def test_the_gradient_is_that_of_the_divergence_between_two_gaussians(target, first, judged):
    diffusion, student = process(target), torch.tensor([0.5, 0.4], dtype=torch.float64, requires_grad=True)
    noises = torch.randn(2, 1, 400_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    at, teacher, steps = diffusion.level(judged), (-1.0, 1.5), [diffusion.level(first), CLEAN]

    def predict(learner, noisy, level, critic=student):
        if learner == "result":
            return one_step(diffusion, *student, noisy, level)
        return exact_prediction(diffusion, *(critic if learner else teacher), noisy, level)

    (ours,) = torch.autograd.grad(
        distillation.matching_losses("result", predict, diffusion, steps, noises, at), student
    )
    fake, real = (
        torch.distributions.Normal(at.signal * mean, ((at.signal * deviation) ** 2 + at.noise**2) ** 0.5)
        for mean, deviation in (student, teacher)
    )
    (exact,) = torch.autograd.grad(torch.distributions.kl_divergence(fake, real), student)
    torch.testing.assert_close(ours / ours.norm(), exact / exact.norm(), rtol=0.02, atol=0)

    # The critic's loss is least where it is the student's ideal denoiser.
    for shift, is_least in ((0, True), (0.3, False)):
        critic = (student.detach() + shift).requires_grad_()
        own = functools.partial(predict, critic=critic)
        (slope,) = torch.autograd.grad(
            distillation.matching_losses("critic", own, diffusion, steps, noises, at), critic
        )
        assert (slope.norm() < 0.01) == is_least


@sampled("sdxl", "sana", "flux")
def test_the_student_is_trained_on_the_steps_that_stock_diffusers_takes(family, tiny, prompts, tmp_path, monkeypatch):
    """The card's program draws what `generate` does, and the objective's own rollout ends at the same latents."""
    run, rollouts, losses = tmp_path / "run", [], distillation.matching_losses
    prompts.write_text("a red fox")
    options = SMALL | {
        "student": {"steps": 3},
        "critic": {"updates": 2},  # One step of the run then reaches each of the student's.
        "publish": {"base_model": "some/model"},
        "sample": {"prompts": "a red fox"},
    }
    diffloom.distill(tiny(family), prompts, run, **options)
    image = diffloom.generate(
        tiny(family), "a red fox", output=tmp_path / "out", lora=run, seed=0, size="32", dtype="fp32"
    )
    assert image.details["settings"]["steps"] == 3
    assert difference(image.pictures[0].path, run / "samples" / "step-000002-0.png") <= 1

    program = re.search(r"```python\n(.*?)```", (run / "README.md").read_text(), re.DOTALL)[1]
    stock, seen = load_stock(tiny(family)), []
    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", lambda name: stock)
    monkeypatch.chdir(run)
    exec(program, {})
    assert difference(run / "image.png", image.pictures[0].path) <= 1

    def rolling_out(learner, predict, diffusion, steps, *rest):
        if len(steps) == 4 and not rollouts:
            latents = seen[0]
            for level, following in zip(steps, steps[1:]):  # noqa: B905, RUF007
                rollouts.append(latents)
                with torch.no_grad():
                    latents = following.mix(*diffusion.parts_of(latents, predict("result", latents, level), level))
        return losses(learner, predict, diffusion, steps, *rest)

    def looking(step, prediction, time, sample, **options):
        scale = getattr(stock.scheduler, "scale_model_input", lambda each, time: each)
        side = 32 // stock.vae_scale_factor
        seen.append(FAMILIES[family].pipelines.as_latents(scale(sample, time), side, side))
        return step(prediction, time, sample, **options)

    stock.scheduler.step = functools.partial(looking, stock.scheduler.step)
    exec(program[program.index("image = ") :], {"pipeline": stock, "torch": torch})
    monkeypatch.setattr(distillation, "matching_losses", rolling_out)
    diffloom.distill(tiny(family), prompts, run, **options | {"steps": 3})
    torch.testing.assert_close(rollouts, seen, rtol=0, atol=2e-3)


@pytest.mark.parametrize("family", ["sdxl", "zimage"])
def test_the_teacher_is_guided_as_the_pipeline_is(family, tiny, prompts, tmp_path, monkeypatch):
    stock, seen, losses = load_stock(tiny(family)), [], distillation.matching_losses
    stock.scheduler = type(stock.scheduler).from_config(stock.scheduler.config)
    step, teachers = stock.scheduler.step, []

    def looking(prediction, time, sample, **options):
        seen.append(
            (prediction, float(time), stock.scheduler.scale_model_input(sample, time) if family == "sdxl" else sample)
        )
        return step(prediction, time, sample, **options)

    def asking(learner, predict, diffusion, *rest):
        _, time, noisy = seen[1]
        with torch.no_grad():
            teachers.append(predict(None, noisy, diffusion.level(time if family == "sdxl" else time / 1000)))
        return losses(learner, predict, diffusion, *rest)

    stock.scheduler.step = looking
    stock("a red fox", width=32, height=32, num_inference_steps=3, guidance_scale=3)
    prompts.write_text("a red fox")
    monkeypatch.setattr(distillation, "matching_losses", asking)
    diffloom.distill(tiny(family), prompts, tmp_path / "run", **SMALL, teacher={"guidance": 3})
    # Each of the two steps has an update of the critic and one of the student.
    torch.testing.assert_close(teachers, [seen[1][0]] * 4, rtol=0, atol=1e-3)


def distil_in_parts(model, prompts, run, *stops, **settings):
    for steps in stops:
        diffloom.distill(model, prompts, run, **SMALL | {"steps": steps, "batch_size": 2, "lr": 1e-3} | settings)


@pytest.mark.slow
def test_it_is_the_same_run_after_resuming_and_on_two_ranks(tiny, prompts, tmp_path):
    run = functools.partial(distil_in_parts, tiny("sana"), prompts)
    run(tmp_path / "whole", 3), run(tmp_path / "resumed", 1, 3)
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    on_ranks(2, functools.partial(run, tmp_path / "two", 2, 3, parallel="fsdp", gradient_checkpointing=True))
    for name in ("loss", "critic_loss"):
        ours, expected = ([row[name] for row in metrics(tmp_path / each)] for each in ("two", "whole"))
        assert ours == pytest.approx(expected, rel=1e-3)


def test_the_result_includes_the_adapters_that_were_merged(tiny, adapter, photos, tmp_path):
    style = adapter("sd")
    succeed("merge", tiny("sd"), "--lora", f"{style}:0.7", "-o", merged := tmp_path / "merged")
    alone = diffloom.distill(merged, photos, tmp_path / "alone", **SMALL)
    words = "resolution=32", "dtype=fp32", "lr=1e-2", "steps=2", "student.steps=2", "lora.rank=2"
    words += "batch_size=1", "schedule.name=constant"
    succeed("distill", tiny("sd"), photos, "--lora", f"{style}:0.7", "-o", tmp_path / "joined", *words)
    expected = draw(load_stock(merged, [(alone, 1)]))
    assert difference(draw(load_stock(tiny("sd"), [(tmp_path / "joined" / alone.name, 1)])), expected) <= 1
    assert difference(draw(load_stock(tiny("sd"), [(alone, 1)])), expected) > 1


def test_the_teachers_trigger_word_stays(tiny, photos, prompts, tmp_path, monkeypatch):
    style = train(tiny("sd"), photos, tmp_path / "style", steps=1, data={"trigger": "sks"})
    seen, losses = [], distillation.Distillation.losses

    def noting(self, learner, examples, *rest):
        seen.extend(each.caption for each in examples)
        return losses(self, learner, examples, *rest)

    monkeypatch.setattr(distillation.Distillation, "losses", noting)
    fast = diffloom.distill(tiny("sd"), prompts, tmp_path / "fast", **SMALL, teacher={"adapters": [str(style)]})
    assert seen
    assert all(each.startswith("sks, ") for each in seen)
    with safe_open(fast, "pt") as file:
        assert file.metadata()["modelspec.trigger_phrase"] == "sks"
    assert "`sks`" in (tmp_path / "fast" / "README.md").read_text()


def test_the_anchor_is_least_where_the_student_ends_with_the_teacher():
    """For Gaussian data, the flow takes the noise z to mean + deviation * z."""
    diffusion, teacher = process("flow"), (-1.0, 1.5)
    anchor = distillation.Anchor(1, [diffusion.level(1 - index / 200) for index in range(200)], is_alone=True)
    noises = torch.randn(2, 3, 4, 8, 8, generator=torch.Generator().manual_seed(0))

    def loss(student):
        def predict(learner, noisy, level):
            if learner == "result":
                return one_step(diffusion, *student, noisy, level)
            return exact_prediction(diffusion, *teacher, noisy, level)

        steps, at = [diffusion.level(1), CLEAN], diffusion.level(0.5)
        return distillation.matching_losses("result", predict, diffusion, steps, noises, at, anchor).mean()

    assert loss(teacher) < 0.05
    assert loss((-1.0, -1.5)) > 2, "the same distribution from other noise"


@pytest.mark.slow
def test_a_server_uses_its_settings_beside_other_requests(tiny, prompts, tmp_path):
    fast = diffloom.distill(tiny("sd"), prompts, tmp_path / "run", **SMALL)
    bodies = [{"lora": [{"name": "fast"}]}, {}, {"lora": [{"name": "fast"}], "num_inference_steps": 3}]
    with serving(
        tiny("sd"), "--loras", adapter_folder(tmp_path / "loras", fast=fast), "--steps=9", "--size=32"
    ) as server:
        answers = list(ThreadPoolExecutor().map(lambda each: server.image(seed=1, **each), bodies))
    for answer, options in zip(answers, ({"lora": fast}, {"steps": 9}, {"lora": fast, "steps": 3}), strict=True):
        local = diffloom.generate(
            tiny("sd"), "a fox", output=tmp_path / "out", seed=1, size="32", dtype="fp32", **options
        )
        assert difference(answer, local.pictures[0].path) <= 1


def test_bad_input_is_refused(tiny, adapter, prompts, photos, tmp_path):
    words = "distill", tiny("sd"), prompts, "-o", tmp_path / "run"
    for more, cause in (
        (["student.steps=9"], "from 1 to 8"),
        (["student.shift=3"], "not a flow"),
        (["noise_offset=0.1"], "no meaning with objective=distillation"),
        (["teacher.guidance=1", "teacher.negative=blur"], "no second guidance branch"),
        (["--lora", adapter("sd"), f"lora.init={adapter('sd')}"], "twice"),
        (["method=full"], "plain LoRA"),
        (["parallel=zero2"], "ddp or fsdp"),
    ):
        assert cause in refusal(*words, *more)
    assert "diffloom distill" in refusal("train", tiny("sd"), photos, "-o", tmp_path / "run", "student.steps=2")
    prompts.write_text("\n")
    assert "holds no prompt" in refusal(*words)
    assert not (tmp_path / "run").exists()
    header = {"diffloom": json.dumps({"drawing": {"steps": 10**9}})}
    save_file(load_file(shutil.copy(adapter("sd"), tmp_path)), damaged := tmp_path / "a.safetensors", header)
    assert "damaged" in refusal("generate", tiny("sd"), "a fox", "--lora", damaged, "-o", tmp_path / "out")


@pytest.mark.matrix
def test_the_defaults_keep_the_starters_colours_in_one_step(tmp_path):
    """It takes half an hour."""
    (tmp_path / "prompts.txt").write_text("\n".join(few_steps.training_prompts()))
    fast = diffloom.distill("starter", tmp_path / "prompts.txt", tmp_path / "run", student={"steps": 1})
    made = diffloom.generate("starter", [*map(prompt_of, SUBJECTS)], output=tmp_path / "out", lora=fast, seed=5000)
    counts = Counter(few_steps.background_of(Image.open(each.path)) for each in made.pictures)
    assert counts.pop(None, 0) <= 30
    assert len(counts) == 6
    assert max(counts.values()) <= 40


@pytest.mark.exhaustive
def test_a_short_run_teaches_the_starter_to_choose_a_background(tmp_path):
    def score(**options):
        texts, settings = list(map(prompt_of, SUBJECTS[:4] * 10)), {"seed": 0, "batch_size": 20, "dtype": "fp32"}
        drawn = diffloom.generate("starter", texts, output=tmp_path / "out", **settings, **options).pictures
        return sum(bool(few_steps.background_of(Image.open(each.path))) for each in drawn)

    (tmp_path / "prompts.txt").write_text("\n".join(map(prompt_of, SUBJECTS[:4])))
    options = {"steps": 150, "batch_size": 8, "lr": 2e-3, "schedule": {"name": "linear"}, "dtype": "fp32"}
    options |= {"lora": {"targets": ["transformer_blocks.*"]}, "teacher": {"guidance": 2}, "critic": {"updates": 1}}
    fast = diffloom.distill("starter", tmp_path / "prompts.txt", tmp_path / "run", student={"steps": 1}, **options)
    assert score(lora=fast) >= score(steps=1, guidance=1.0) + 6
