"""Every family generates, trains and serves through torch's CUDA backend. No value is computed, so none is checked."""

import functools

import null_jobs
import pytest
from null_card import GPUS

from support import files
from support.four_bits import in_nf4
from support.marks import IMAGE_FAMILIES, VARIANTS, matrix, sampled
from support.ranks import on_ranks
from support.servers import adapter_folder
from support.stock import load_stock
from support.tasks import box_mask, write_controlnet, write_image, write_variant

# The short cut takes the cards in turn.
_IN_TURN = [each for each in zip(IMAGE_FAMILIES, [*GPUS] * 2, strict=False) if each[0] != "flux2"]
everywhere = pytest.mark.parametrize(
    ("family", "card"),
    [
        *_IN_TURN,
        *matrix(*((name, card) for name in IMAGE_FAMILIES for card in GPUS if (name, card) not in _IN_TURN)),
    ],
)


def best_8_bits(card):
    return "fp8" if GPUS[card][1] >= 89 else "int8"


def assert_sound(job, *, waits):
    assert (job.counts.refused, job.retries) == (0, 0)
    assert "could not" not in job.said
    assert max(step.counts.waits for step in job.steps[len(job.steps) // 2 :]) == waits


@everywhere
def test_generating(family, card, on_card, adapter):
    plain = on_card(card, "generate", family, "--lora", adapter(family))
    assert plain.result["settings"]["dtype"] == ("fp16" if card == "t4" else "bf16")
    assert plain.usual("replays") > 0
    small = on_card(card, "generate", family, "--offload", "--quantize", best_8_bits(card), "--lora", adapter(family))
    assert small.usual("replays") > 0
    assert small.steps[0].counts.uploaded > 1000 > plain.steps[0].counts.uploaded  # While the graphs are recorded.
    for job in (plain, small):
        assert_sound(job, waits=0)
        assert not any(step.counts.waits for step in job.steps)


@everywhere
def test_training(family, card, on_card):
    plain = on_card(card, "train", family, "batch_size=2")
    small = on_card(card, "train", family, "offload=true", "quantize=int8", "sample.prompts=[a fox]", "sample.steps=2")
    assert small.counts.pinned > plain.counts.pinned
    for job in (plain, small):
        assert_sound(job, waits=1)
        assert job.result["steps"] == 4


def test_borrowed_schedules_add_no_wait(on_card):
    assert_sound(on_card("rtx3060", "generate", "qwen", "--scheduler=dpmpp-2m-beta", "--shift=3"), waits=0)
    assert_sound(on_card("rtx3060", "generate", "sd", "--scheduler=euler-a-karras"), waits=0)


def test_a_gguf_file(on_card, tiny, tmp_path):
    base = files.wide_flux(tiny("flux"), tmp_path / "base", 0)
    tensors = files.stored_denoiser(load_stock(base).transformer, files.in_blocks)
    path = files.write_gguf(tmp_path / "flux.gguf", "flux", tensors)
    assert_sound(on_card("rtx3060", "train", path, "--base", base, "offload=true"), waits=1)
    assert_sound(on_card("rtx3060", "generate", path, "--base", base, "--engine=eager"), waits=0)


def test_four_bits(on_card, tiny, tmp_path):
    base = files.wide_flux(tiny("flux"), tmp_path / "base", 0)
    tensors = files.stored_denoiser(load_stock(base).transformer, in_nf4)
    path = files.write_safetensors(tmp_path / "flux.safetensors", **{"": tensors})
    assert_sound(on_card("rtx3060", "train", path, "--base", base, "offload=true"), waits=1)
    generated = on_card("rtx3060", "generate", "sdxl", "--quantize=nf4")
    assert_sound(generated, waits=0)
    assert generated.usual("replays") > 0


@sampled("sdxl")
def test_distilling(family, tiny, photos, tmp_path):
    words = tiny(family), photos, "-o", tmp_path / "run", "steps=4", "resolution=64", "quantize=nf4", "offload=true"
    (job,) = on_ranks(1, functools.partial(null_jobs.command, "rtx3060", "distill", *words))
    assert_sound(job, waits=2)  # One for each update.


def served(card, model, folder, *words):
    """Batches change as their images end, and the last round brings other scales than the first."""

    def requests(scale):
        ink, oil = ({"name": name, "scale": scale} for name in ("ink", "oil"))
        chosen = [[ink], [], [oil, ink]]
        return [
            {"prompt": "a fox", "num_inference_steps": 24 + 4 * index, "lora": each}
            for index, each in enumerate(chosen)
        ]

    words = model, "--size=64", "--loras", folder, *words
    return on_ranks(1, functools.partial(null_jobs.serve, card, words, [requests(0.5), requests(0.7)]))[0]


@pytest.fixture
def loras(adapter, tmp_path):
    return lambda family: adapter_folder(tmp_path / "loras", ink=adapter(family), oil=adapter(family, seed=1))


@sampled(*(name for name in IMAGE_FAMILIES if name not in VARIANTS))
def test_serving_on_a_card_that_cannot_compile(family, tiny, loras):
    job = served("t4", tiny(family), loras(family))
    assert job.usual("replays") > 0
    assert (job.usual("waits"), job.counts.refused) == (0, 0)
    assert "could not" not in job.said


@sampled("flux")
def test_serving_offloaded_and_quantized(family, tiny, loras):
    job = served("rtx4090", tiny(family), loras(family), "--offload", "--quantize=fp8", "--engine=eager")
    assert (job.usual("waits"), job.counts.replays) == (0, 0)
    assert job.usual("uploaded") > 1000


@sampled("sana")
def test_a_server_compiles_and_replays(family, tiny, loras):
    job = served("rtx4090", tiny(family), loras(family), *["--quantize=fp8"] * (family == "flux"))
    assert "--engine compile" in job.said
    assert "could not" not in job.said
    assert job.usual("replays") > 0 == job.usual("waits")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "card"), [("flux", "rtx3060"), ("zimage", "rtx5080"), ("sdxl", "h100")])
def test_compiled_training(family, card, on_card):
    # A new bucket may compile again, and tuning its kernels waits for the card. So later epochs are judged.
    job = on_card(card, "train", family, "engine=compile", "offload=true", "steps=15")
    assert_sound(job, waits=1)
    assert job.steps[-1].counts.replays == 3


def test_eight_bit_adam_and_dropout_do_not_wait_for_the_card(on_card):
    settings = "optimizer.name=adamw8bit", "lora.rank=128", "lora.dropout=0.1", "lora.max_norm=1", "loss.name=huber"
    assert_sound(on_card("rtx3060", "train", "sdxl", *settings), waits=1)


@sampled("sdxl", "flux")
def test_eager_steps_launch_no_more_than_stock(family, on_card, tiny):
    ours = on_card("rtx4090", "generate", family, "--engine=eager")
    more = {"sana": {"use_resolution_binning": False}, "qwen": {"negative_prompt": ""}}.get(family, {})
    arguments = {"prompt": "a fox", "width": 64, "height": 64, "num_inference_steps": 6, **more}
    (stock,) = on_ranks(1, functools.partial(null_jobs.stock_generation, "rtx4090", tiny(family), **arguments))
    assert ours.counts.replays == 0
    assert ours.usual("launches") <= stock.usual("launches")


def test_an_eager_training_step_launches_less_than_peft(on_card, tiny):
    ours = on_card("rtx4090", "train", "sdxl", "engine=eager")
    work = null_jobs.peft_training, "rtx4090", tiny("sdxl"), IMAGE_FAMILIES["sdxl"], 8, 1, 4
    assert ours.usual("launches") < on_ranks(1, functools.partial(*work, checkpoints=False))[0].usual("launches")


def test_qwen_image_with_a_time_for_references_is_replayed(on_card, tiny, tmp_path):
    model = write_variant(tiny("qwen"), tmp_path / "model", "QwenImagePipeline", zero_cond_t=True)
    job = on_card("h100", "generate", model, "a much longer prompt about an owl", "--batch-size=2")
    assert_sound(job, waits=0)
    assert job.usual("replays") == 2


@pytest.mark.parametrize("scheduler", ["PNDMScheduler", "dpmpp-2m"])
def test_a_scheduler_does_not_wait(scheduler, on_card):
    assert on_card("rtx3060", "generate", "sd", "--scheduler", scheduler, "--steps=8").usual("waits") == 0


# Z-Image's ControlNet pipeline finds its first step by comparing timesteps, which this card has not computed.
@sampled("sdxl", "flux", among=("sd", "sdxl", "sana", "flux", "qwen"))
def test_images_as_input(family, on_card, tiny, tmp_path):
    image = write_image(tmp_path / "image.png", (64, 64))
    box_mask((64, 64)).save(mask := tmp_path / "mask.png")
    write_controlnet(family, tiny(family), controlnet := tmp_path / "controlnet")
    for words in (["--image", image, "--mask", mask], ["--controlnet", controlnet, "--control", image]):
        assert len(on_card("rtx3060", "generate", family, *words).result["images"]) == 1


@pytest.mark.parametrize(
    ("verb", "words"), [("generate", ["--split=tensor=2"]), ("train", ["batch_size=2"])], ids=["generate", "train"]
)
def test_two_cards_of_two_generations_agree_on_a_dtype(verb, words, on_card):
    job = on_card("rtx3060,t4", verb, "sdxl", *words, ranks=2)
    assert " in fp16 on " in job.said


def test_a_shared_lora_is_replayed(on_card):
    job = on_card("rtx3060", "train", "flux", "lora.fused=true", "lora.max_norm=1", "gradient_checkpointing=true")
    assert_sound(job, waits=1)
    assert job.usual("replays") > 0
