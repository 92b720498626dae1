"""Generating, editing, serving and training with FLUX.3 Klein, against its stock modular pipeline."""

import functools
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.modular_pipelines.flux3.image_processor import Flux3ImageProcessor
from PIL import Image

import diffloom
from diffloom import InputError
from diffloom.assembly.model import Model
from diffloom.assembly.schedulers import scheduler_names
from diffloom.families import FAMILIES
from diffloom.loras.choice import AdapterChoice
from diffloom.options import InputFiles, ModelChoice, Split
from diffloom.serving.requests.uploads import Uploads
from diffloom.serving.requests.validation import ClientRequest
from support import jobs, replaying
from support.compiling import counting_graphs
from support.datasets import blotches, encoded
from support.flux3 import (
    PROMPTS,
    SIZE,
    draw,
    draw_batch,
    draw_each,
    load_stock,
    save_distilled,
    save_with_upsampler,
    write_lora,
)
from support.fusing import FUSED, fusing
from support.marks import exhaustive, matrix
from support.npu import on_npus
from support.ranks import on_ranks
from support.servers import adapter_folder, draw_together
from support.stock import difference

SPEC = FAMILIES["flux3"]
SETTINGS = {"size": "{}x{}".format(*SIZE), "steps": 3, "seed": 0}
REFERENCES = [blotches((70, 90), 1), blotches((100, 64), 2)]


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    return {"base": tiny("flux3"), "distilled": save_distilled(tmp_path_factory.mktemp("distilled"))}


@pytest.fixture(scope="module")
def lora(models, tmp_path_factory):
    return write_lora(models["base"], tmp_path_factory.mktemp("lora"))


@pytest.fixture(scope="module")
def expected(models):
    """Stock's image for each prompt, edited with this many references."""

    @functools.cache
    def images(kind="base", references=0):
        return draw_each(load_stock(models[kind]), **({"image": REFERENCES[:references]} if references else {}))

    return images


def save_references(folder, count):
    paths = tuple(str(folder / f"reference{index}.png") for index in range(count))
    for image, path in zip(REFERENCES, paths, strict=False):
        image.save(path)
    return paths


def generate(model, output, prompts=PROMPTS, **options):
    generated = diffloom.generate(model, prompts, output=output / "images", dtype="fp32", **SETTINGS | options)
    return [picture.path for picture in generated.pictures]


def assert_same(images, expected):
    assert max(difference(*pair) for pair in zip(images, expected, strict=True)) <= 1


@pytest.mark.parametrize(("kind", "count"), [("base", 0), ("distilled", 2), *matrix(("base", 1), ("distilled", 0))])
def test_prompts_of_different_lengths_share_a_batch(kind, count, models, expected, tmp_path):
    images = generate(models[kind], tmp_path, reference=list(save_references(tmp_path, count)), batch_size=3)
    assert_same(images, expected(kind, count))


def test_guidance_and_a_long_negative_prompt_reach_the_guider(models, tmp_path):
    images = generate(models["base"], tmp_path, PROMPTS[0], guidance=6, negative=PROMPTS[1])
    assert_same(images, [draw(load_stock(models["base"], guidance=6), negative_prompt=PROMPTS[1])])


def test_the_distilled_model_has_its_own_defaults_and_refuses_a_negative_prompt(models, tmp_path):
    images = generate(models["distilled"], tmp_path, PROMPTS[0], steps=None)
    assert_same(images, [draw(load_stock(models["distilled"]), steps=16)])
    with pytest.raises(InputError, match="cannot use a negative prompt"):
        generate(models["distilled"], tmp_path, negative="blurry")


@pytest.mark.parametrize("size", [(70, 90), (1500, 1100), (4500, 1000)])
def test_the_sizes_of_references_are_the_pipelines(size):
    sizes_of = {"fill": SPEC.pipelines.reference_size, "crop": SPEC.pipelines.shared_reference_size}
    for mode, size_of in sizes_of.items():
        pixels, _ = Flux3ImageProcessor().preprocess(Image.new("RGB", size), mode)
        assert size_of(None, size) == (pixels.shape[3], pixels.shape[2])


def test_a_variation_seed_at_full_strength_gives_that_seeds_image(models, expected, tmp_path):
    images = generate(models["base"], tmp_path, PROMPTS[0], seed=7, variation="0:1")
    assert_same(images, expected()[:1])


def test_the_prompt_upsampler_rewrites_each_prompt_as_in_stock(models, expected, tmp_path):
    stock = save_with_upsampler(models["base"], folder := tmp_path / "model")
    rewritten = [draw(stock, prompt, seed) for seed, prompt in enumerate(PROMPTS[:2])]
    assert difference(rewritten[0], expected()[0]) > 2
    assert_same(generate(folder, tmp_path / "out", PROMPTS[:2], batch_size=2, offload=True), rewritten)
    assert_same(generate(folder, tmp_path / "raw", PROMPTS[0], raw_prompts=True), expected()[:1])


def test_the_blocks_that_stock_pipelines_share_stay_as_they_are(models):
    diffloom.load(models["base"])
    stock = diffusers.Flux3ModularPipeline()
    assert "check_inputs" not in vars(stock.blocks.sub_blocks["text_encoder"])
    assert type(stock.blocks.sub_blocks["prompt_upsampler"]).__module__.startswith("diffusers.")
    assert not any(name.startswith("_diffloom") for name in dir(stock.blocks.sub_blocks["prompt_upsampler"]))


def test_fused_and_offloaded_blocks_match_stock(models, expected):
    with fusing("reference") as runs:
        pipeline = diffloom.load(models["distilled"], dtype="fp32", device="cpu", offload=True)
        assert_same(draw_batch(pipeline, image=REFERENCES), expected("distilled", 2))
    assert runs.keys() >= set(FUSED)


@pytest.mark.matrix
def test_compiled_blocks_match_stock(models, expected):
    with counting_graphs() as graphs:
        pipeline = diffloom.load(models["base"], dtype="fp32", engine="compile")
        assert_same(draw_each(pipeline), expected())
        assert len(graphs) <= 3
        assert_same(draw_batch(pipeline, image=REFERENCES[:1]), expected("base", 1))


@pytest.mark.matrix
@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"quantize": "nf4"}, {"dtype": "bf16"}], ids=str)
def test_fewer_bits_stay_close(options, models, expected):
    images = draw_batch(diffloom.load(models["base"], **{"dtype": "fp32"} | options))
    for image, own, other in zip(images, expected(), [*expected()[1:], expected()[0]], strict=True):
        assert 0 < difference(image, own) < difference(image, other) / 2


@pytest.mark.matrix
def test_every_scheduler_runs_and_first_order_ones_agree(models, expected, tmp_path):
    for name in scheduler_names(Model.open(ModelChoice(str(models["base"])))):
        images = generate(models["base"], tmp_path / name, PROMPTS[0], scheduler=name)
        assert difference(*images, expected()[0]) <= (2 if name in ("euler", "ddim") else 255), name


def test_the_step_cache_skips_all_blocks_but_the_texts(models):
    pipeline = diffloom.load(models["distilled"], dtype="fp32", step_cache=100)
    transformer = pipeline.transformer
    lists = transformer.txt_mode_blocks, *transformer.mode_blocks.values(), transformer.single_transformer_blocks
    hooks = [mock.Mock(return_value=None) for _ in lists]
    for blocks, hook in zip(lists, hooks, strict=True):
        blocks[-1].ff.register_forward_hook(hook)
    options = {"steps": 7, "image": REFERENCES[0]}
    image = draw(pipeline, **options)
    assert [hook.call_count for hook in hooks] == [7, 3, 3, 3]
    stock = load_stock(models["distilled"])
    assert difference(image, draw(stock, **options)) < difference(image, draw(stock, seed=1, **options)) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "count"),
    [
        *exhaustive(("sequence=2,tensor=2", 2), ("stages=2,cfg=2", 1)),
        *matrix(("tensor=3", 0), ("sequence=3", 0), ("sequence=3", 1), ("stages=4", 0), ("stages=6", 2)),
        *matrix(("data=2", 1), ("stages=2,sequence=2", 1), ("cfg=2,sequence=2", 0), ("data=2,tensor=2", 0)),
    ],
)
def test_any_split_gives_stocks_images(split, count, models, lora, tmp_path):
    inputs = InputFiles(references=save_references(tmp_path, count))
    request = SETTINGS | {"prompts": [{"text": text, "inputs": inputs} for text in PROMPTS], "batch_size": 2}
    options = {"split": split, "dtype": "fp32", "timeout": 300, "lora": [f"{lora}:0.8"]}
    work = functools.partial(jobs.generate, models["base"], tmp_path / "images", options, request)
    on_ranks(Split.parse(split).ranks, work)
    stock = draw_each(load_stock(models["base"], [(lora, 0.8)]), **({"image": REFERENCES[:count]} if count else {}))
    assert_same(sorted((tmp_path / "images").glob("*.png")), stock)


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["base", "distilled"])
def test_offloaded_steps_are_replayed_as_graphs(kind, models, tmp_path):
    inputs = InputFiles(references=save_references(tmp_path, 1))
    request = SETTINGS | {"prompts": [{"text": text, "inputs": inputs} for text in PROMPTS], "batch_size": 3}
    work = replaying.generate_each, models[kind], tmp_path, [{"offload": True}], request | {"steps": 6}
    ((job,),) = on_npus(1, *work)
    assert job["replays"] >= 4
    stock = draw_each(load_stock(models[kind]), steps=6, image=REFERENCES[0])
    assert_same([image["path"] for image in job["result"]["images"]], stock)


@pytest.mark.parametrize("kind", ["distilled", *matrix(("base",))])
def test_a_server_batches_requests_at_different_steps(kind, models, lora, tmp_path):
    """Each is a prompt, its steps, its LoRA's scale and its reference."""
    cases = [(PROMPTS[0], 4, 0.7, None), (PROMPTS[1], 3, 0, None), *[(PROMPTS[0], 2, 0, REFERENCES[0])] * 2]
    cases.append((PROMPTS[2], 3, 0, None))
    wishes = [
        ClientRequest(
            prompt,
            SETTINGS | {"seed": seed, "steps": steps},
            [AdapterChoice("ink", scale)] if scale else [],
            Uploads(references=[encoded(reference)] if reference else []),
        )
        for seed, (prompt, steps, scale, reference) in enumerate(cases)
    ]
    options = {"loras": str(adapter_folder(tmp_path / "loras", ink=lora))}
    images, batches = draw_together(models[kind], options, wishes)
    stock = load_stock(models[kind], [(lora, 1)])
    for seed, (prompt, steps, scale, reference) in enumerate(cases):
        stock.set_adapters(["a0"], [scale])
        assert difference(images[seed], draw(stock, prompt, seed, steps=steps, image=reference)) <= 1
    assert batches[2] == 2
    assert batches[4] > 1


@pytest.mark.parametrize("kind", ["base", "distilled"])
@torch.no_grad()
def test_training_encodes_and_predicts_as_the_pipeline_does(kind, models):
    stock = load_stock(models[kind])
    reference = blotches((64, 80), 3)
    calls = []
    stock.transformer.register_forward_hook(lambda *call: calls.append(call[2:]), with_kwargs=True)
    seen = []
    for seed, prompt in enumerate(PROMPTS[:2]):
        calls.clear()
        draw(stock, prompt, seed, steps=2, image=reference)
        seen.append(calls[0 if kind == "distilled" else 2])

    def of_both(name):
        return torch.cat([inputs[name] for inputs, _ in seen])

    def as_latents(tokens):
        return SPEC.pipelines.as_latents(tokens, SIZE[1] // 4, SIZE[0] // 4)

    ours = diffloom.load(models[kind], dtype="fp32", device="cpu")
    condition = SPEC.text_encoders[0].encode(ours.text_encoder, ours.tokenizer, PROMPTS[:2], {})
    assert condition["mask"].sum(1).tolist() == [80, 160]
    pixels, _ = stock.image_processor.preprocess(reference)
    condition["reference"] = SPEC.autoencoder.encode(ours.vae, pixels.repeat(2, 1, 1, 1))[0]
    if kind == "distilled":
        condition["next_time"] = of_both("target_timestep")
    prediction = SPEC.denoiser.predict(
        ours.transformer, as_latents(of_both("hidden_states")), of_both("timestep"), condition
    )
    torch.testing.assert_close(prediction, as_latents(torch.cat([output[0] for _, output in seen])), atol=1e-4, rtol=0)
