"""Weights, long prompts, embeddings and clip skip, against stock diffusers, `compel` and plain arithmetic."""

import shutil

import pytest
import torch
from compel import Compel
from compel.embeddings_provider import SplitLongTextMode
from safetensors.torch import save_file

import diffloom
from diffloom.interop.a1111.prompt_syntax import weighted_parts
from diffloom.media.encoding import read_record
from support.commands import invoke, refusal, succeed
from support.marks import WITH_TWO_BRANCHES, sampled
from support.runs import losses, train
from support.stock import difference, draw, load_stock

QUICK = "--size=32", "--steps=3", "--seed=1", "--dtype=fp32"
LONG = "abcdefghij " * 7 + "klmno pqrstuvwxyz " * 2  # The tiny tokenizer has a token for each letter.


def a1111(model, **options):
    return diffloom.load(model, dtype="fp32", prompt_syntax="a1111", **options)


@pytest.mark.parametrize(
    ("prompt", "parts"),
    [
        ("a (red) [fox]", [("a ", 1), ("red", 1.1), (" ", 1), ("fox", 1 / 1.1)]),
        ("((a (b:2)) c", [("a ", 1.21), ("b", 2.42), (" c", 1.1)]),
        (r"\(a\) :) 3:4 Bob<lora:ink:1>", [("(a) :) 3:4 Bob", 1)]),
        ("(a, b: -.5 ) BREAK c", [("a, b", -0.5), None, ("c", 1)]),
    ],
)
def test_marks(prompt, parts):
    assert weighted_parts(prompt) == [part and (part[0], pytest.approx(part[1])) for part in parts]


@sampled("sdxl", "flux", "zimage", among=WITH_TWO_BRANCHES)
def test_a_prompt_without_marks_draws_as_stock(family, tiny):
    for options in ({}, {"negative_prompt": "blurry"} | ({"true_cfg_scale": 3} if family == "flux" else {})):
        assert (
            difference(
                draw(a1111(tiny(family)), r"a \(red\) fox", **options),
                draw(load_stock(tiny(family)), "a (red) fox", **options),
            )
            <= 1
        )


@torch.no_grad()
def test_weights_scale_the_states_and_keep_their_mean(tiny):
    stock = load_stock(tiny("sd"))
    plain = stock.encode_prompt("a red fox", "cpu", 1, False)[0]
    scaled = plain.clone()
    scaled[:, 2:5] *= 3
    expected = draw(stock, None, prompt_embeds=scaled * plain.mean() / scaled.mean())
    assert difference(draw(a1111(tiny("sd")), "a (red:3) fox"), expected) <= 1 < difference(expected, draw(stock))


@torch.no_grad()
def test_long_prompts_and_break_equal_compel(tiny):
    stock, ours = load_stock(tiny("sd")), a1111(tiny("sd"))
    compel = Compel(
        stock.tokenizer, stock.text_encoder, truncate_long_prompts=False, split_long_text_mode=SplitLongTextMode.BRUTAL
    )
    for prompt, theirs in ((LONG, LONG), ("a fox BREAK an owl", '("a fox", "an owl").and()')):
        torch.testing.assert_close(ours.encode_prompt(prompt, "cpu", 1, False)[0], compel(theirs), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_full_window_ends_at_a_near_comma(tiny):
    ours, first, second = a1111(tiny("sd")), "abcdefghij " * 6 + ",", " klmnopqrst uvwxyzabcd"
    torch.testing.assert_close(
        *(ours.encode_prompt(first + mark + second, "cpu", 1, False)[0] for mark in ("", " BREAK"))
    )


@pytest.mark.parametrize("name", ["sd", "sdxl"])
def test_an_image_does_not_depend_on_its_neighbours_lengths(name, tiny, tmp_path):
    prompts, options = ("a fox", LONG, LONG * 2 + "end"), (*QUICK, "--prompt-syntax=a1111", f"--negative={LONG}")
    for size in (1, 3):
        result = invoke("generate", tiny(name), *prompts, *options, f"--batch-size={size}", "-o", tmp_path / str(size))
        assert (result.exit_code, "cut off" in result.stderr) == (0, False)
    assert succeed("compare", tmp_path / "1", tmp_path / "3")["largest_difference"] <= 1
    assert difference(tmp_path / "1" / "00000.png", draw(load_stock(tiny(name)), "a fox", negative_prompt=LONG)) > 1


def test_plain_syntax_warns_once_of_weights(tiny, tmp_path):
    stderr = invoke("generate", tiny("sd"), "(a:1.2)", "b BREAK c", *QUICK, "-o", tmp_path).stderr
    assert stderr.count("is read as plain text") == 1


def test_adapters_named_in_prompts(tiny, adapter, tmp_path):
    (loras := tmp_path / "loras" / "styles").mkdir(parents=True)
    shutil.copy(adapter("sdxl"), loras / "ink v2.safetensors")
    expected = [
        draw(load_stock(tiny("sdxl"), [(adapter("sdxl"), 0.6)]), "a fox"),
        draw(load_stock(tiny("sdxl")), "an owl", 2),
    ]
    prompts, words = ["a fox <lora:ink v2:0.6>", "an owl"], ("--prompt-syntax=a1111", "--loras", loras.parent, *QUICK)
    for count in (1, 2):
        images = succeed("generate", tiny("sdxl"), *prompts[:count], *words, "--batch-size=2", "-o", tmp_path / "out")[
            "images"
        ]
        assert max(difference(image["path"], wanted) for image, wanted in zip(images, expected, strict=False)) <= 1
        assert [len(read_record(image["path"])["adapters"]) for image in images] == [1, 0][:count]
    pipeline = a1111(tiny("sdxl"), loras=loras.parent)
    assert [difference(draw(pipeline, prompts[index], 1 + index), expected[index]) <= 1 for index in (0, 1)] == [
        True
    ] * 2
    for prompt, message in (
        ("<lora:ink:1>", "try 'ink v2'"),
        ("<lora:ink v2:a>", "should have numbers"),
        ("[a:b:0.5]", "between steps"),
    ):
        assert message in refusal("generate", tiny("sdxl"), prompt, *words, "-o", tmp_path / "out")


def test_a_named_adapter_lasts_for_its_whole_call_and_no_longer(tiny, adapter, tmp_path):
    shutil.copy(adapter("flux"), tmp_path / "ink.safetensors")
    pipeline, guided = a1111(tiny("flux"), loras=tmp_path), {"negative_prompt": "blurry", "true_cfg_scale": 3}
    expected = draw(load_stock(tiny("flux"), [(adapter("flux"), 1)]), "a fox", **guided)
    assert difference(draw(pipeline, "a fox<lora:ink:1>", **guided), expected) <= 1
    stock = load_stock(tiny("flux"))
    embeds = dict(zip(("prompt_embeds", "pooled_prompt_embeds"), stock.encode_prompt("an owl"), strict=False))
    assert difference(draw(pipeline, None, **embeds), draw(stock, "an owl")) <= 1


def test_a_calls_scale_and_length_apply(tiny, adapter):
    options = {"joint_attention_kwargs": {"scale": 0.3}, "max_sequence_length": 64}
    pipelines = a1111(tiny("flux")), load_stock(tiny("flux"))
    for each in pipelines:
        each.load_lora_weights(adapter("flux"))
    assert difference(*(draw(each, **options) for each in pipelines)) <= 1


def test_only_a_derived_pipeline_refuses_weights(tiny, tmp_path):
    draw(pipeline := a1111(tiny("sd")), "a (red:1.8) fox")
    with pytest.raises(diffloom.InputError, match="from_pipe"):
        draw(type(pipeline).from_pipe(pipeline), "a (red:1.8) fox")
    for name in ("sd", "flux"):
        result = invoke("generate", tiny(name), "a (red:1.8) fox", "--prompt-syntax=a1111", *QUICK, "-o", tmp_path)
        assert (result.exit_code, "plain text" in result.stderr) == (0, False)


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"prompt_syntax": "a1111"}], ids=str)
@pytest.mark.parametrize(("name", "widths"), [("sd", {"emb_params": 16}), ("sdxl", {"clip_l": 16, "clip_g": 24})])
def test_embeddings_equal_stock(name, widths, options, tiny, tmp_path):
    vectors = {key: torch.randn(3, width, generator=torch.manual_seed(width)) for key, width in widths.items()}
    save_file(vectors, path := tmp_path / "BadHands.safetensors")
    stock = load_stock(tiny(name))
    for suffix, each in zip(("", "_2"), vectors.values(), strict=False):
        parts = {part: getattr(stock, part + suffix) for part in ("tokenizer", "text_encoder")}
        stock.load_textual_inversion({"<a>": each}, **parts)
    expected = draw(stock, "a <a> fox", negative_prompt="<a>")
    pipeline = diffloom.load(tiny(name), dtype="fp32", embedding=[path, f"{path}:ink"], **options)
    assert difference(draw(pipeline, "a ink fox", negative_prompt="BadHands"), expected) <= 1
    other = tiny("sdxl" if name == "sd" else "sd")
    assert name == "sdxl" or "for another model" in refusal(
        "generate", other, "a", "--embedding", path, "-o", tmp_path / "o"
    )


@pytest.fixture
def shortened(tiny, tmp_path):
    """SD without its text encoder's last layer."""
    stock = load_stock(tiny("sd"))
    del stock.text_encoder.encoder.layers[-1]
    stock.text_encoder.config.num_hidden_layers -= 1
    stock.save_pretrained(tmp_path / "short")
    return tmp_path / "short"


def test_clip_skip_draws(shortened, tiny, tmp_path):
    expected = draw(load_stock(shortened))
    succeed("generate", tiny("sd"), "a red fox", "--clip-skip=2", *QUICK, "-o", tmp_path / "out")
    assert (
        difference(tmp_path / "out" / "00000.png", expected) <= 1 < difference(expected, draw(load_stock(tiny("sd"))))
    )
    stock = load_stock(tiny("sdxl"))
    assert difference(draw(diffloom.load(tiny("sdxl"), dtype="fp32", clip_skip=2)), draw(stock)) <= 1
    assert difference(draw(diffloom.load(tiny("sdxl"), dtype="fp32", clip_skip=1)), draw(stock, clip_skip=-1)) <= 1
    assert "leave out --clip-skip" in refusal(
        "generate", tiny("flux"), "a fox", "--clip-skip=2", "-o", tmp_path / "out"
    )
    assert "only 2 layers" in refusal("generate", tiny("sd"), "a fox", "--clip-skip=3", "-o", tmp_path / "out")


@pytest.mark.parametrize("trains_text", [False, True])
def test_clip_skip_trains(trains_text, shortened, tiny, photos, tmp_path):
    settings = {"steps": 2, "lora": {"text_encoder": trains_text}}
    for name, model, more in (
        ("plain", tiny("sd"), {}),
        ("ours", tiny("sd"), {"clip_skip": 2}),
        ("short", shortened, {}),
    ):
        train(model, photos, tmp_path / f"run-{name}", **settings, **more)
    assert losses(tmp_path / "run-ours") == pytest.approx(losses(tmp_path / "run-short"), rel=1e-5)
    assert losses(tmp_path / "run-ours") != pytest.approx(losses(tmp_path / "run-plain"), rel=1e-5)
