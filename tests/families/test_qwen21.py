"""Qwen-Image 2.1 gives stock diffusers' images, with their transparency."""

import collections
import functools
import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import diffloom
from diffloom.families import FAMILIES, qwen_image21
from diffloom.families.qwen_image21.schedules import TURBO_SIGMAS
from diffloom.options import InputFiles, Split
from support import jobs, replaying
from support.commands import refusal, succeed
from support.compiling import counting_graphs
from support.fusing import FUSED, fusing
from support.marks import exhaustive, matrix
from support.npu import on_npus
from support.qwen21 import (
    REFERENCE_SIDE,
    SIZE,
    cutout,
    draw21,
    load_qwen21,
    on_white,
    with_small_references,
    write_lora,
)
from support.ranks import on_ranks
from support.runs import losses, train
from support.stock import PROMPTS, difference

SPEC = FAMILIES["qwen21"]
OPTIONS = "--size", "96x160", "--dtype", "fp32", "--seed", 5


@pytest.fixture(autouse=True)
def _small_references(monkeypatch):
    monkeypatch.setattr(qwen_image21, "REFERENCE_SIDE", REFERENCE_SIDE)


@pytest.fixture(scope="module")
def stock(tiny):
    return load_qwen21(tiny("qwen21"))


@pytest.fixture(scope="module")
def loaded(tiny):
    return diffloom.load(str(tiny("qwen21")), dtype="fp32")


def generated(model, folder, *words, prompts=PROMPTS[:2]):
    folder.mkdir(exist_ok=True)
    (folder / "prompts.txt").write_text("\n".join(prompts))
    succeed("generate", model, "--prompts", folder / "prompts.txt", "-o", folder / "out", *OPTIONS, *words)
    return [Image.open(path) for path in sorted((folder / "out").iterdir()) if path.suffix in (".png", ".jpg", ".webp")]


def test_prompts_of_different_lengths_in_one_guided_batch_match_stock(tiny, stock, tmp_path):
    images = generated(tiny("qwen21"), tmp_path, "--steps", 3, "--guidance", 3, "--batch-size", 2)
    for index, image in enumerate(images):
        expected = draw21(stock, PROMPTS[index], 5 + index, true_cfg_scale=3, negative_prompt="")
        assert image.mode == "RGBA"
        assert np.asarray(expected)[..., 3].std() > 5
        assert difference(image, expected) <= 2
    assert difference(images[0], draw21(stock, PROMPTS[1], 5, true_cfg_scale=3, negative_prompt="")) > 4


@pytest.mark.parametrize("edits", [False, True])
@torch.no_grad()
def test_training_predicts_as_the_pipeline_does(loaded, stock, edits):
    reference = cutout(size=(96, 96))
    seen = []
    hook = stock.transformer.register_forward_hook(lambda *call: seen.append(call[2:]), with_kwargs=True)
    for prompt in PROMPTS[:2]:
        draw21(stock, prompt, steps=2, image=reference if edits else None)
    hook.remove()
    seen = seen[1::2]  # The second step is the first with a time below 1.

    encoder = SPEC.text_encoders[0]
    parts = loaded.text_encoder, loaded.processor
    if edits:
        encoded = [encoder.encode_with_picture(*parts, prompt, reference, {}) for prompt in PROMPTS[:2]]
        pad = torch.nn.utils.rnn.pad_sequence
        condition = {name: pad([each[name][0] for each in encoded], batch_first=True) for name in encoded[0]}
        pixels = torch.from_numpy(np.array(reference)).movedim(-1, 0)[None] / 127.5 - 1
        condition["reference"] = SPEC.autoencoder.encode(loaded.vae, pixels)[0].repeat(2, 1, 1, 1)
    else:
        condition = encoder.encode(*parts, PROMPTS[:2], {})

    def as_latents(tokens):
        return stock._unpack_latents(tokens[:, -60:], SIZE[1], SIZE[0], 16)[:, :, 0]

    noisy = torch.cat([as_latents(inputs["hidden_states"]) for inputs, _ in seen])
    time = torch.cat([inputs["timestep"] for inputs, _ in seen])
    denoiser = type(stock.transformer).from_config(stock.transformer.config)
    denoiser.load_state_dict(stock.transformer.state_dict())
    SPEC.denoiser.tune(denoiser, {})
    expected = torch.cat([as_latents(output[0]) for _, output in seen])
    torch.testing.assert_close(SPEC.denoiser.predict(denoiser, noisy, time, condition), expected, atol=1e-4, rtol=0)
    # The baselines give it a stock transformer, which is right only for the prompt that has no padding.
    by_stock = SPEC.denoiser.predict(stock.transformer, noisy, time, condition)
    torch.testing.assert_close(by_stock[1], expected[1], atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """A transparent image, and an opaque one of another shape."""
    folder = tmp_path_factory.mktemp("references")
    cutout().save(folder / "cutout.png")
    cutout(1, (64, 64)).convert("RGB").save(folder / "photo.png")
    return folder / "cutout.png", folder / "photo.png"


def test_an_edit_sees_the_transparency_of_its_references(tiny, stock, references, tmp_path):
    words = [word for path in references for word in ("--reference", path)]
    images = generated(tiny("qwen21"), tmp_path, "--steps", 3, "--batch-size", 2, *words)
    seen = [Image.open(path) for path in references]
    for index, image in enumerate(images):
        assert difference(image, draw21(stock, PROMPTS[index], 5 + index, image=seen)) <= 2
    assert difference(images[0], draw21(stock, PROMPTS[0], 5, image=[on_white(seen[0]), seen[1]])) > 2
    assert "at most 10 reference" in refusal("generate", tiny("qwen21"), "a fox", *words * 6, "-o", tmp_path / "many")


def test_each_format_keeps_the_transparency_or_shows_white(tiny, stock, tmp_path):
    def image(name, *words):
        return generated(tiny("qwen21"), tmp_path / name, "--steps", 3, *words, prompts=PROMPTS[:1])[0]

    expected = draw21(stock, seed=5)
    opaque = image("opaque", "--opaque")
    assert (opaque.mode, difference(opaque, on_white(expected)) <= 2) == ("RGB", True)
    assert difference(image("webp", "--format", "webp").getchannel("A"), expected.getchannel("A")) <= 2
    assert np.abs(np.asarray(image("jpeg", "--format", "jpeg"), int) - np.asarray(opaque)).mean() < 3


@pytest.mark.parametrize(("options", "passes"), [({}, 1), ({"use_kv_cache": False}, 3)])
def test_a_programs_call_computes_the_prefix_once(loaded, stock, options, passes):
    runs = collections.Counter()
    hook = loaded.transformer.modulation.register_forward_hook(lambda *call: runs.update(["modulation"]))
    options = options | {"image": cutout(), "true_cfg_scale": 2, "negative_prompt": "blur", "num_images_per_prompt": 2}
    image = draw21(loaded, **options)
    hook.remove()
    assert runs["modulation"] == 2 * (3 + passes)
    assert difference(image, draw21(stock, **options)) <= 2


def test_fused_blocks_match_stock(tiny, stock):
    with fusing("reference") as runs:
        image = draw21(diffloom.load(tiny("qwen21"), dtype="fp32", device="cpu"), image=cutout())
    assert runs.keys() >= {*FUSED}
    assert difference(image, draw21(stock, image=cutout())) <= 2


def test_turbo_takes_its_own_noise_levels_unless_told_the_steps(tiny, tmp_path):
    turbo = shutil.copytree(tiny("qwen21"), tmp_path / "model")
    index = json.loads((turbo / "model_index.json").read_text())
    (turbo / "model_index.json").write_text(json.dumps(index | {"sample_sigmas": TURBO_SIGMAS}))
    diffusers.FlowMatchEulerDiscreteScheduler().save_pretrained(turbo / "scheduler")
    stock = load_qwen21(turbo)
    expected = draw21(stock, seed=5, steps=40)
    assert difference(generated(turbo, tmp_path / "own", prompts=PROMPTS[:1])[0], expected) <= 2
    halved = generated(turbo, tmp_path / "four", "--steps", 4, prompts=PROMPTS[:1])[0]
    assert difference(halved, draw21(stock, seed=5, sigmas=TURBO_SIGMAS[::2])) <= 2 < difference(halved, expected)
    as_preset = generated(tiny("qwen21"), tmp_path / "preset", "--preset", "turbo", prompts=PROMPTS[:1])[0]
    assert difference(as_preset, expected) <= 2


def request_for(references, **changes):
    return {
        "prompts": [{"text": prompt} for prompt in PROMPTS],
        "inputs": InputFiles(references=tuple(map(str, references))),
        "size": "96x160",
        "steps": 3,
        "guidance": 3,
        "seed": 5,
        "batch_size": 3,
    } | changes


def generate_on_ranks(model, output, options, request):
    work = functools.partial(with_small_references, jobs.generate, model, output, {"dtype": "fp32"} | options, request)
    on_ranks(Split.parse(options["split"]).ranks, work)
    return sorted(output.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [
        *exhaustive(("sequence=3",), ("tensor=2,stages=2",)),
        *matrix(("data=2,cfg=2",)),
        *matrix(
            ("tensor=3",), ("stages=3",), ("sequence=2,tensor=2",), ("sequence=2,stages=2",), ("sequence=2,cfg=2",)
        ),
    ],
)
def test_an_edit_on_any_split_matches_stock(split, tiny, references, tmp_path):
    lora = write_lora(tiny("qwen21"), tmp_path)
    options = {"split": split, "lora": f"{lora}:0.8"}
    paths = generate_on_ranks(tiny("qwen21"), tmp_path / "out", options, request_for(references))
    stock = load_qwen21(tiny("qwen21"), [(lora, 0.8)])
    seen = [Image.open(path) for path in references]
    for index, path in enumerate(paths):
        expected = draw21(stock, PROMPTS[index], 5 + index, image=seen, true_cfg_scale=3, negative_prompt="")
        assert difference(path, expected) <= 2
    assert len(paths) == 3


@pytest.mark.slow
@pytest.mark.parametrize("split", matrix(("sequence=2",), ("stages=2",)))
def test_the_step_cache_gives_one_image_on_any_split(split, tiny, references, tmp_path):
    request = request_for(references, steps=6)
    paths = generate_on_ranks(tiny("qwen21"), tmp_path / "split", {"split": split, "step_cache": 100}, request)
    for name, options, are_equal in (("cached", {"step_cache": 100}, True), ("plain", {}, False)):
        jobs.generate(tiny("qwen21"), tmp_path / name, {"dtype": "fp32"} | options, request)
        assert (max(map(difference, paths, sorted((tmp_path / name).iterdir()))) <= 2) == are_equal


@pytest.mark.slow
@pytest.mark.exhaustive
def test_offloaded_steps_are_replayed_from_the_cached_prefix(tiny, stock, tmp_path):
    request = request_for((), prompts=[{"text": PROMPTS[0]}], steps=6)
    (job,) = on_npus(1, replaying.generate_each, tiny("qwen21"), tmp_path, [{"offload": True}], request)[0]
    assert job["replays"] == 2 * 4
    expected = draw21(stock, seed=5, steps=6, true_cfg_scale=3, negative_prompt="")
    assert difference(job["result"]["images"][0]["path"], expected) <= 2


@pytest.mark.matrix
def test_compiled_blocks_serve_prompts_of_any_length(tiny, stock):
    counts = []
    with counting_graphs() as graphs:
        pipeline = diffloom.load(tiny("qwen21"), dtype="fp32", engine="compile")
        for prompt in PROMPTS:
            assert difference(draw21(pipeline, prompt), draw21(stock, prompt)) <= 2
            counts.append(len(graphs))
    assert 0 < counts[1] == counts[2] <= 4


@pytest.mark.parametrize(
    "options", matrix(({"quantize": "int8"},), ({"dtype": "bf16"},), ({"offload": True},)), ids=str
)
def test_lossy_and_offloaded_weights_stay_near_stock(options, tiny, stock):
    image = draw21(diffloom.load(tiny("qwen21"), **{"dtype": "fp32"} | options), image=cutout())
    assert np.abs(np.asarray(image, int) - np.asarray(draw21(stock, image=cutout()))).mean() < 2


def test_training_in_bf16_has_the_loss_of_fp32(tiny, photos, tmp_path):
    for dtype in ("fp32", "bf16"):
        train(tiny("qwen21"), photos, tmp_path / dtype, steps=1, resolution=64, dtype=dtype)
    assert losses(tmp_path / "bf16") == pytest.approx(losses(tmp_path / "fp32"), rel=0.05)


@pytest.mark.exhaustive
def test_transparency_goes_from_the_dataset_to_the_png(tiny, tmp_path):
    """Two datasets that differ only in their opacity train different LoRAs, which stock diffusers loads."""
    loras = []
    for name, opacity in (("transparent", None), ("opaque", 255)):
        (tmp_path / name).mkdir()
        image = Image.new("RGBA", (64, 64), "white")  # On white, the two would be the same image.
        image.putalpha(opacity or cutout(size=(64, 64)).getchannel("A"))
        image.save(tmp_path / name / "a.png")
        (tmp_path / name / "a.txt").write_text("a sticker")
        run = tmp_path / f"{name}-run"
        train(tiny("qwen21"), tmp_path / name, run, steps=2, lr=0.02, resolution=64, **{"sample.prompts": ["a fox"]})
        loras.append(next(run.glob("pytorch_lora_weights.safetensors")))
        assert {Image.open(path).mode for path in run.glob("samples/**/*.png")} == {"RGBA"}
    first, second = (draw21(load_qwen21(tiny("qwen21"), [(lora, 1)]), seed=5) for lora in loras)
    (image,) = generated(tiny("qwen21"), tmp_path / "images", "--steps", 3, "--lora", loras[0], prompts=PROMPTS[:1])
    assert difference(image, first) <= 2 < difference(image, second)


@pytest.mark.matrix
def test_a_guided_sample_is_stocks_image(tiny, photos, tmp_path):
    sample = {"prompts": ["a red fox"], "steps": 3, "seed": 1, "guidance": 3, "negative": "a blurry and grey photo"}
    train(tiny("qwen21"), photos, tmp_path / "run", steps=1, resolution=64, lr=0.05, sample=sample)
    stock = load_qwen21(tiny("qwen21"), [(tmp_path / "run" / "pytorch_lora_weights.safetensors", 1)])
    expected = draw21(stock, size=(64, 64), true_cfg_scale=3, negative_prompt=sample["negative"])
    assert difference(max(tmp_path.glob("run/samples/*.png")), expected) <= 2
