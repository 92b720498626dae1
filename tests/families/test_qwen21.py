"""Qwen-Image 2.1 gives stock diffusers' images, with their transparency."""

import numpy as np
import pytest
import torch
from PIL import Image

import diffloom
from diffloom.families import FAMILIES, qwen_image21
from support.commands import succeed
from support.qwen21 import REFERENCE_SIDE, SIZE, cutout, draw21, load_qwen21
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
