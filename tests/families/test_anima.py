"""Anima against stock diffusers. It is also the model with which every command is tested on a modular pipeline."""

import copy
import functools
import json
import shutil

import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_cosmos import CosmosRotaryPosEmbed
from PIL import Image

import diffloom
from diffloom.assembly.arguments import with_defaults
from diffloom.assembly.model import Model
from diffloom.families import FAMILIES
from diffloom.generation.pipeline_call import call_pipeline
from diffloom.generation.variation import slerp
from diffloom.kernels.backends import choose_attention
from diffloom.loras.choice import AdapterChoice
from diffloom.options import ModelChoice, Split
from diffloom.serving.requests.uploads import Uploads
from diffloom.serving.requests.validation import ClientRequest
from diffloom.spec import Sampling
from diffloom.split.group import Group
from support import jobs
from support.anima import OPTIONS, SIZE, call, load_stock, stock_image, write_lora
from support.commands import refusal, succeed
from support.datasets import blotches, encoded
from support.fusing import fusing
from support.marks import exhaustive, matrix
from support.ranks import on_ranks
from support.runs import losses, train
from support.servers import decoded, draw_together, serving
from support.stock import PROMPTS, difference

SPEC = FAMILIES["anima"]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("anima")


@pytest.fixture(scope="module")
def stock(model):
    return functools.partial(stock_image, load_stock(model))


@pytest.fixture(scope="module")
def ink(model, tmp_path_factory):
    return write_lora(load_stock(model), tmp_path_factory.mktemp("loras") / "ink.safetensors")


@pytest.fixture(scope="module")
def inked(model, ink):
    return functools.partial(stock_image, load_stock(model, [(ink, 0.8)]))


@pytest.fixture
def generate(model, tmp_path_factory):
    def images(prompts="a red fox", folder=model, **options):
        result = diffloom.generate(folder, prompts, output=tmp_path_factory.mktemp("images"), **OPTIONS | options)
        return [image.path for image in result.pictures]

    return images


def load(model, **options):
    return diffloom.load(model, dtype="fp32", device="cpu", **options)


def test_a_batch_matches_stock(generate, stock):
    prompts = [*PROMPTS, "a prompt with more tokens than the conditioner pads its result to"]
    images = [*generate(prompts[:3], batch_size=3, guidance=3, negative="blur"), *generate(prompts[3], seed=4)]
    expected = [stock(text, seed, guidance=3, negative_prompt="blur") for seed, text in enumerate(PROMPTS, 1)]
    assert max(map(difference, images, [*expected, stock(prompts[3], 4)])) <= 1
    assert difference(images[0], stock(PROMPTS[1], guidance=3, negative_prompt="blur")) > 4


def test_img2img_matches_stock(generate, stock, tmp_path):
    image = blotches(SIZE, 0)
    image.save(tmp_path / "in.png")
    images = generate(image=tmp_path / "in.png", strength=0.5, steps=4, count=2, batch_size=2)
    assert max(map(difference, images, [stock(seed=seed, steps=4, image=image, strength=0.5) for seed in (1, 2)])) <= 1


def test_img2img_reports_all_of_its_progress_and_text_has_no_strength(model):
    opened = Model.open(ModelChoice(str(model)))
    assert with_defaults(opened, Sampling(*SIZE)).strength is None
    shares = []
    sampling = Sampling(*SIZE, steps=4, guidance=4, task="redraw", strength=0.5)
    call_pipeline(load(model), opened, sampling, [1], shares.append, prompt=["fox"], image=blotches(SIZE, 0))
    assert shares == [0.5, 0.5]


def test_hires_and_like(generate, stock, tmp_path):
    (image,) = generate(hires="2:0.5", steps=4)
    enlarged = stock(steps=4).resize((80, 112), Image.LANCZOS)
    assert difference(image, stock(steps=4, size=(80, 112), image=enlarged, strength=0.5)) <= 2
    (again,) = diffloom.generate(like=image, output=tmp_path / "again", device="cpu").pictures
    assert difference(again.path, image) == 0


@pytest.mark.parametrize("task", ["text", "redraw"])
def test_a_variation_blends_two_seeds_noise(task, generate, stock, tmp_path):
    first, second = (torch.randn(1, 4, 1, 14, 10, generator=torch.Generator().manual_seed(seed)) for seed in (1, 7))
    blotches(SIZE, 0).save(path := tmp_path / "in.png")
    (image,) = generate(variation="7:0.4", **{"image": path} if task == "redraw" else {})
    given = {"image": Image.open(path)} if task == "redraw" else {}
    assert difference(image, stock(latents=slerp(first, second, 0.4), **given)) <= 1


@pytest.mark.parametrize(
    ("options", "lowest", "highest"),
    [
        ({"offload": True}, 0, 1),
        ({"step_cache": 0.9, "steps": 8}, 1, 48),
        ({"quantize": "int8", "quantize_text": True}, 1, 16),
        *matrix(({"dtype": "bf16"}, 1, 24), ({"dtype": "fp16"}, 0, 8), ({"engine": "compile"}, 0, 1)),
        *matrix(({"scheduler": "dpmpp-2m"}, 1, 128), ({"scheduler": "euler-a"}, 1, 255), ({"engine": "onnx"}, 0, 1)),
    ],
    ids=str,
)
def test_options_stay_near_stock(options, lowest, highest, generate, inked, ink):
    (image,) = generate(lora=f"{ink}:0.8", **options)
    assert lowest <= difference(image, inked(steps=options.get("steps", 3))) <= highest


def test_fused_blocks_match_stock(model, stock):
    with fusing("reference") as runs:
        image = call(load(model))
    assert runs["normalize"] and runs["normalize_and_rotate"]
    assert difference(image, stock()) <= 1


def test_positions_reach_past_2048_pixels(model):
    latents = torch.zeros(1, 4, 1, 2, 300)
    larger = CosmosRotaryPosEmbed(12, max_size=(1, 300, 300), rope_scale=(1.0, 4.0, 4.0))
    torch.testing.assert_close(load(model).transformer.rope(latents), larger(latents))


def test_load_returns_the_stock_pipeline(model, stock, tmp_path):
    pipeline = load(model)
    assert isinstance(pipeline, diffusers.AnimaModularPipeline)
    assert difference(call(pipeline, guidance_scale=2), stock(guidance=2)) <= 1
    assert difference(call(pipeline), stock()) <= 1
    assert difference(call(copy.deepcopy(pipeline)), stock()) <= 1
    image = blotches(SIZE, 0)
    assert difference(call(pipeline, image=image, strength=0.7), stock(image=image, strength=0.7)) <= 1
    pipeline.save_pretrained(str(tmp_path / "saved"))
    assert difference(stock_image(load_stock(tmp_path / "saved")), stock()) == 0


@pytest.mark.parametrize(
    "guider",
    [
        lambda: diffusers.AdaptiveProjectedGuidance(6.0),
        lambda: diffusers.ClassifierFreeGuidance(5.0, start=0.3, stop=0.7),
    ],
    ids=["projected", "interval"],
)
def test_a_users_guider_is_followed(guider, model, stock):
    pipeline = load(model, preset="turbo")
    pipeline.update_components(guider=guider())
    assert difference(call(pipeline, steps=None), stock(steps=8, guider=guider())) <= 1


def test_loras_switch_in_both_networks(model, stock, inked, ink):
    pipeline = load(model, loras=ink.parent)
    assert difference(call(pipeline, "a red fox<lora:ink:0.8>"), inked()) <= 1 < difference(inked(), stock())
    generators = [torch.Generator().manual_seed(1) for _ in range(2)]
    sizes = {"width": SIZE[0], "height": SIZE[1], "num_inference_steps": 3}
    pair = pipeline(prompt=["a red fox", "a red fox<lora:ink:0.8>"], generator=generators, **sizes).images
    assert max(map(difference, pair, [stock(), inked()])) <= 1
    pipeline.load_lora_weights(ink, adapter_name="own")
    pipeline.set_adapters("own", 0.8)
    assert difference(call(pipeline), inked()) <= 1
    pipeline.unload_lora_weights()
    assert difference(call(pipeline), stock()) <= 1


def test_the_turbo_lora_brings_its_settings(model, ink, generate, tmp_path):
    turbo = shutil.copy(ink, tmp_path / "anima-turbo-lora-v0.2.safetensors")
    expected = stock_image(load_stock(model, [(ink, 1)]), steps=8, guidance=1)
    assert difference(generate(lora=turbo, steps=None)[0], expected) <= 1
    pipeline = load(model)
    pipeline.load_lora_weights(turbo)
    assert difference(call(pipeline, steps=None), expected) <= 1


def test_stock_opens_a_merged_folder_after_it_has_moved(model, ink, inked, tmp_path):
    succeed("shard", model, "--split=tensor=2,stages=2", f"--lora={ink}:0.8", "-o", tmp_path / "shards")
    succeed("merge", tmp_path / "shards", "-o", tmp_path / "merged")
    shutil.rmtree(tmp_path / "shards")
    moved = (tmp_path / "merged").rename(tmp_path / "moved")
    assert difference(stock_image(load_stock(moved)), inked()) <= 1
    assert difference(call(load(moved)), inked()) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [
        *exhaustive(("tensor=2,sequence=2",), ("cfg=2,stages=2",)),
        *matrix(("tensor=3",), ("sequence=3",), ("stages=3",), ("cfg=2,data=2",), ("shards",)),
    ],
)
def test_a_split_matches_stock(split, model, ink, inked, tmp_path):
    options = {"dtype": "fp32", "timeout": 120, "lora": f"{ink}:0.8"}
    if split == "shards":
        split = "tensor=2"
        succeed("shard", model, "--split", split, "--lora", options.pop("lora"), "-o", model := tmp_path / "shards")
    request = {"prompts": [{"text": text} for text in PROMPTS], "size": "40x56", "steps": 3, "seed": 1, "batch_size": 2}
    work = functools.partial(jobs.generate, model, tmp_path / "out", options | {"split": split}, request)
    on_ranks(Split.parse(split).ranks, work)
    images = sorted((tmp_path / "out").iterdir())
    assert len(images) == 3
    assert max(map(difference, images, [inked(text, seed) for seed, text in enumerate(PROMPTS, 1)])) <= 1


def test_requests_that_share_steps_match_stock(model, stock, inked, ink):
    def request(prompt, loras=(), uploads=None, **settings):
        settings = {"seed": 1, "steps": 3, "size": "40x56"} | settings
        return ClientRequest(prompt, settings, [AdapterChoice(name, 0.8) for name in loras], uploads or Uploads())

    image = blotches(SIZE, 0)
    requests = [
        request(PROMPTS[0], ["ink"]),
        request(PROMPTS[1], guidance=2, steps=5),
        request(PROMPTS[2], uploads=Uploads(image=encoded(image)), strength=0.7),
        request(PROMPTS[2], guidance=1),
    ]
    expected = [
        inked(),
        stock(PROMPTS[1], guidance=2, steps=5),
        stock(PROMPTS[2], image=image, strength=0.7),
        stock(PROMPTS[2], guidance=1),
    ]
    images, batch_sizes = draw_together(model, {"loras": str(ink.parent)}, requests)
    assert max(map(difference, images, expected)) <= 1
    assert min(batch_sizes) > 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_server_streams_previews_and_the_image(model, stock):
    with serving(model) as server:
        response = server.post(
            prompt="a red fox", seed=1, num_inference_steps=3, size="40x56", stream=True, partial_images=1
        )
    events = [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data: {")]
    assert len(events) == 2, response.text
    assert difference(decoded(events[-1]["b64_json"]), stock()) <= 1


def test_bad_input_is_refused(model, tmp_path):
    blotches(SIZE, 0).save(image := tmp_path / "in.png")
    words = "generate", model, "-o", tmp_path / "out"
    # The first is too long only for T5's tokenizer, and the second only for Qwen3's.
    for prompt in (" background" * 60, "狐" * 200):
        assert "longer than Anima reads" in refusal(*words, prompt)
    assert "no pipeline for inpainting" in refusal(*words, "fox", "--image", image, "--mask", image)


def test_training_calls_the_transformer_as_the_pipeline_does(model):
    pipeline = load_stock(model)
    seen = []
    hook = pipeline.transformer.register_forward_hook(lambda *call: seen.append(call[2:]), with_kwargs=True)
    stock_image(pipeline, PROMPTS[1])
    hook.remove()
    companions = {name: getattr(pipeline, name) for name in SPEC.text_encoders[0].companions}
    with torch.no_grad():
        condition = SPEC.text_encoders[0].encode(
            pipeline.text_encoder, pipeline.tokenizer, [PROMPTS[1], ""], {}, **companions
        )
        noisy = torch.cat([inputs["hidden_states"].squeeze(2) for inputs, _ in seen[2:4]])
        time = torch.cat([inputs["timestep"] for inputs, _ in seen[2:4]])
        expected = torch.cat([output[0].squeeze(2) for _, output in seen[2:4]])
        for denoiser in (pipeline.transformer, load(model).transformer):
            predicted = SPEC.denoiser.predict(denoiser, noisy, time, condition)
            torch.testing.assert_close(predicted, expected, atol=1e-4, rtol=0)


@pytest.mark.matrix
def test_fp16_training_survives_tokens_that_overflow_fp16(model, photos, tmp_path):
    pipeline = load_stock(model)
    block = pipeline.transformer.transformer_blocks[0]
    block.norm3.linear_2.weight.data[120:] *= 3000  # The gate's rows.
    block.ff.net[2].weight.data *= 3000
    sizes = []
    block.register_forward_hook(lambda module, args, output: sizes.append(output.abs().max()))
    stock_image(pipeline, steps=1)
    assert max(sizes) > torch.finfo(torch.float16).max
    pipeline.save_pretrained(str(tmp_path / "large"))
    for dtype in ("fp32", "fp16"):
        train(tmp_path / "large", photos, tmp_path / dtype, steps=1, dtype=dtype)
    assert losses(tmp_path / "fp16") == pytest.approx(losses(tmp_path / "fp32"), rel=0.02)


def test_merging_the_padding_keeps_the_gradients(model):
    generator = torch.Generator().manual_seed(0)
    noisy = torch.randn(2, 4, 6, 10, generator=generator)
    states = torch.randn(2, 48, 16, generator=generator) * (torch.arange(48) < torch.tensor([[3], [9]]))[..., None]
    stock, own = (load_stock(model).transformer for _ in range(2))
    SPEC.denoiser.tuning.set_attention(own, Group(), choose_attention(None, noisy.device, noisy.dtype, trains=True))
    lengths = []
    own.transformer_blocks[0].attn2.to_k.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    for denoiser in (stock, own):
        SPEC.denoiser.predict(denoiser, noisy, torch.tensor([0.3, 0.9]), {"states": states}).square().mean().backward()
    assert lengths == [10]
    gradients = ([weight.grad for weight in denoiser.parameters()] for denoiser in (own, stock))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
