"""A server batches Qwen-Image 2.1's requests around its key-value cache, and returns their transparency."""

import functools
import json

import numpy as np
import pytest

from diffloom.loras.choice import AdapterChoice
from diffloom.options import Split
from diffloom.serving.requests.uploads import Uploads
from diffloom.serving.requests.validation import ClientRequest
from support.datasets import encoded
from support.marks import matrix
from support.qwen21 import cutout, draw21, load_qwen21, on_white, with_small_references, write_lora
from support.ranks import on_ranks
from support.servers import adapter_folder, decoded, draw_together, record_of, serving
from support.stock import difference

# Prompt, steps, guidance, the LoRA's scale and the seed of the reference. The last one joins a running batch.
CASES = [
    ("a red fox", 5, 3, 0.7, 0),
    ("a much longer prompt, about a small grey owl", 2, 1, 0, 1),
    ("snow", 3, 1, 0, None),
    ("a longer one without a reference", 4, 2, -0.5, None),
    ("late", 4, 2, 0, 2),
]


def wishes():
    for seed, (prompt, steps, guidance, scale, reference) in enumerate(CASES):
        settings = {"seed": seed, "steps": steps, "guidance": guidance, "size": "96x160"}
        uploads = Uploads(references=[] if reference is None else [encoded(cutout(reference))])
        yield ClientRequest(prompt, settings, [AdapterChoice("ink", scale)] if scale else [], uploads)


@pytest.mark.parametrize("split", [None, *matrix(("cfg=2",), ("sequence=2",), ("stages=2",))])
def test_requests_that_share_steps_match_stock(split, tiny, tmp_path):
    lora = write_lora(tiny("qwen21"), tmp_path)
    options = {"loras": str(adapter_folder(tmp_path / "loras", ink=lora)), "split": split}
    work = functools.partial(with_small_references, draw_together, tiny("qwen21"), options, list(wishes()))
    images, batches = on_ranks(Split.parse(split).ranks, work)[0] if split else work()
    stock = load_qwen21(tiny("qwen21"), [(lora, 1)])
    for seed, (prompt, steps, guidance, scale, reference) in enumerate(CASES):
        stock.set_adapters(["a0"], [scale])
        image = None if reference is None else cutout(reference)
        expected = draw21(stock, prompt, seed, steps=steps, true_cfg_scale=guidance, negative_prompt="", image=image)
        assert difference(images[seed], expected) <= 2
    assert min(batches) > 1


@pytest.mark.matrix
def test_the_step_cache_gives_one_image_in_any_batch(tiny, tmp_path):
    options = {"loras": str(adapter_folder(tmp_path / "loras", ink=write_lora(tiny("qwen21"), tmp_path)))}
    draw = functools.partial(with_small_references, draw_together, tiny("qwen21"), options | {"step_cache": 100})
    together, _ = draw(list(wishes()))
    other = ClientRequest("another size", {"seed": 0, "steps": 3, "size": "32"})
    for image, wish in zip(together, wishes(), strict=True):
        assert difference(image, draw([other, wish])[0][1]) <= 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_background_and_the_format_decide_the_transparency(tiny):
    stock = load_qwen21(tiny("qwen21"))
    expected = draw21(stock, "a fox")
    fields = {"size": "96x160", "seed": 1, "num_inference_steps": 3}
    with serving(tiny("qwen21")) as server:
        assert difference(server.image(**fields), expected) <= 2
        opaque = server.image(**fields, background="opaque")
        assert (difference(opaque, on_white(expected)) <= 2, record_of(opaque)["opaque"]) == (True, True)
        jpeg = server.image(**fields, output_format="jpeg")
        assert np.abs(np.asarray(jpeg, int) - np.asarray(opaque)).mean() < 3
        transparent = server.image(**fields, background="transparent")
        asked = record_of(transparent)["prompt"]
        assert asked.startswith("This is an RGBA image with transparency. a fox. The image has alpha")
        assert difference(transparent, draw21(stock, asked)) <= 2
        assert server.post(**fields, background="transparent", output_format="jpeg").status_code == 400
        for file_format, mode in (("png", "RGBA"), ("jpeg", "RGB")):
            with server.drawing(**fields, partial_images=1, output_format=file_format) as lines:
                events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
            assert [decoded(event["b64_json"]).mode for event in events] == [mode, mode]
