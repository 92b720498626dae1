"""A prompt is read to its end, and its tags are honoured, or else it is refused."""

import os

import diffusers
import pytest
import torch
from safetensors.torch import save_file

import diffloom
from diffloom.generation.prompts import settle_adapters
from diffloom.generation.request import GenerationRequest
from diffloom.options import LoadOptions, Prompt
from support.commands import refusal, succeed
from support.servers import adapter_folder, serving
from support.stock import difference, draw, load_stock

SMALL = "--seed=1", "--size=32", "--steps=3", "--dtype=fp32"
FIRST, SECOND = "(red:1.5) fox " + "snowy " * 12 + "art", "[an] owl at night"
"""The tiny tokenizer has a token for each character, so the first fills a window of 75."""
LONG = f"{FIRST} {SECOND}"


def by_windows(stock, *, is_negative=False):
    """Stock's states for each window, joined. The other side's are repeated, which leaves attention as it is."""
    assert len(stock.tokenizer.tokenize(FIRST)) == 75
    with torch.no_grad():
        first, second, short = (
            stock.encode_prompt(text, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=True)
            for text in (FIRST, SECOND, "a red fox")
        )
    joined, is_xl = torch.cat([first[0], second[0]], 1), len(first) == 4
    own, other = (short[0].repeat(1, 2, 1), joined) if is_negative else (joined, first[1].repeat(1, 2, 1))
    embeds = {"prompt_embeds": own, "negative_prompt_embeds": other}
    if is_xl:
        pooled = (short[2], first[2]) if is_negative else first[2:]
        embeds |= dict(zip(("pooled_prompt_embeds", "negative_pooled_prompt_embeds"), pooled, strict=True))
    return draw(stock, None, **embeds)


@pytest.mark.parametrize("name", ["sd", "sdxl"])
def test_words_after_token_77_are_read(name, tiny, tmp_path):
    stock, command = load_stock(tiny(name)), ("generate", tiny(name), *SMALL, "-o", tmp_path)
    expected, cut = by_windows(stock), draw(stock, LONG)
    assert difference(expected, cut) > 4
    long, short, _ = succeed(*command, LONG, "a red fox", LONG * 2, "--batch-size=3")["images"]
    assert difference(long["path"], expected) <= 2
    assert difference(short["path"], draw(stock, seed=2)) <= 2
    negative = succeed(*command, "a red fox", "--negative", LONG)["images"][0]
    assert difference(negative["path"], by_windows(stock, is_negative=True)) <= 2
    assert difference(succeed(*command, LONG, "--truncate")["images"][0]["path"], cut) <= 2

    pipeline = diffloom.load(tiny(name), dtype="fp32")
    assert difference(draw(pipeline, LONG), expected) <= 2
    if name == "sd":  # The call counts from 0, and the option from 1.
        skipping = draw(diffloom.load(tiny(name), dtype="fp32", clip_skip=2), LONG, guidance_scale=1)
        assert difference(draw(pipeline, LONG, clip_skip=1, guidance_scale=1), skipping) <= 2
    other = diffusers.AutoPipelineForText2Image.from_pipe(pipeline)
    assert difference(draw(other), draw(stock)) <= 2
    for prompt in (LONG, "a fox <lora:ink>"):
        with pytest.raises(diffloom.InputError, match="from_pipe"):
            draw(other, prompt)


@pytest.mark.parametrize("name", ["flux", "sana", "zimage", "flux2"])
def test_other_encoders_refuse_what_they_would_cut_off(name, tiny, tmp_path):
    long = "a red fox " * 70
    assert "longer than" in refusal("generate", tiny(name), long, *SMALL, "-o", tmp_path)
    pipeline = diffloom.load(tiny(name), dtype="fp32")
    with pytest.raises(diffloom.InputError, match="longer than"):
        draw(pipeline, long)
    draw(pipeline, LONG, steps=1)  # FLUX.1's CLIP takes only 77 tokens, but its T5 reads them all.


def test_tags_count_in_plain_prompts(tiny, adapter, tmp_path):
    loras = adapter_folder(tmp_path / "loras", ink=adapter("sd"))
    expected = draw(load_stock(tiny("sd"), [(adapter("sd"), 0.5)]))
    command, prompt = ("generate", tiny("sd"), *SMALL, "-o", tmp_path), "a red <LoRA:ink:0.5> fox"
    (image,) = succeed(*command, prompt, "--loras", loras)["images"]
    assert difference(image["path"], expected) <= 2
    assert difference(draw(diffloom.load(tiny("sd"), dtype="fp32", loras=loras), prompt), expected) <= 2
    (part,) = succeed(*command, "a fox <lora:ink:te=0:unet=1:dyn=2>", "--loras", loras)["images"]
    assert (
        difference(succeed("generate", "--like", part["path"], "-o", tmp_path)["images"][0]["path"], part["path"]) == 0
    )

    pipeline = diffloom.load(tiny("sd"), dtype="fp32")
    assert "--loras" in refusal(*command, prompt)
    assert "negative prompt" in refusal(*command, "a fox", "--negative=<lora:ink>", "--loras", loras)
    for tag in ("<lora:ink>", "<hypernet:ink:1>", "<embedding:ink>", "<lora:ink", "<lora:>"):
        assert tag in refusal(*command, f"a fox {tag}", "--prompt-syntax=a1111")
        for texts in ({"prompt": f"a fox {tag}"}, {"negative_prompt": tag}):
            with pytest.raises(diffloom.InputError, match=tag):
                draw(pipeline, **texts)


def test_what_cannot_be_honoured_is_refused(tiny, tmp_path):
    command = "generate", tiny("sd"), *SMALL, "-o", tmp_path
    assert "combines" in refusal(*command, "a fox AND an owl", "--prompt-syntax=a1111")
    (table := tmp_path / "prompts.csv").write_text("prompt,sampler\na fox,Euler a\n")
    assert "sets sampler" in refusal(*command, "--prompts", table)


def test_an_embedding_counts_in_any_letter_case(tiny, tmp_path):
    save_file(
        {"emb_params": torch.randn(2, 16, generator=torch.manual_seed(0))}, file := tmp_path / "EasyInk.safetensors"
    )
    pipeline = diffloom.load(tiny("sd"), dtype="fp32", embedding=file)
    exact = draw(pipeline, "a fox, EasyInk")
    assert difference(draw(pipeline, "a fox, easyink"), exact) == 0
    assert difference(draw(load_stock(tiny("sd")), "a fox, easyink"), exact) > 4


def test_many_tags_scan_the_folder_once(adapter, tmp_path, monkeypatch):
    loras, scans, walk = adapter_folder(tmp_path / "loras", a=adapter("sd"), b=adapter("sd")), [], os.walk
    monkeypatch.setattr(os, "walk", lambda *args, **kwargs: scans.append(args) or walk(*args, **kwargs))
    request = GenerationRequest([Prompt(f"{index} <lora:{'ab'[index % 2]}>") for index in range(50)])
    settled = settle_adapters(LoadOptions(loras=str(loras)), request)[1]
    assert (len(scans), settled.prompts[1].adapters[0].path) == (1, str(loras / "b.safetensors"))


@pytest.mark.slow
def test_the_server_reads_long_prompts_and_refuses_tags(tiny):
    with serving(tiny("sd"), "--steps=3", "--size=32") as server:
        assert difference(server.image(prompt=LONG, seed=1), by_windows(load_stock(tiny("sd")))) <= 2
        assert server.post(prompt="a fox <hypernet:x>").status_code == 400
        assert server.post(negative_prompt="<lora:x>").status_code == 400
