"""Images that share their steps must be those that are drawn alone."""

import functools

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.loras.choice import AdapterChoice
from diffloom.options import Split
from diffloom.serving.requests.uploads import Uploads
from diffloom.serving.requests.validation import ClientRequest
from support import jobs
from support.datasets import blotches, encoded
from support.marks import matrix, sampled
from support.ranks import on_ranks
from support.servers import adapter_folder, draw_together
from support.stock import SIZES, difference, draw, load_stock
from support.tasks import SIZE, as_task, box_mask, write_controlnet

LONG = "a much longer prompt, about a small grey owl that sits in a tree"
# Prompt, steps, guidance and adapters.
MIXED = [
    ("a red fox", 5, 4, [("ink", 0.7)]),
    (LONG, 3, 2.5, []),
    ("snow", 4, 3, [("oil", 1), ("ink", -0.4)]),
    ("a fox again", 4, 2, [("oil", 0.5)]),
]


def wish(name, seed, prompt="a red fox", steps=3, guidance=3, adapters=(), size=None, uploads=None, **more):
    settings = {"seed": seed, "steps": steps, "guidance": guidance, "size": "{}x{}".format(*size or SIZES[name])}
    return ClientRequest(prompt, settings | more, [AdapterChoice(*each) for each in adapters], uploads or Uploads())


@pytest.fixture
def loras(adapter, tmp_path):
    return lambda name: str(adapter_folder(tmp_path / "loras", ink=adapter(name), oil=adapter(name, seed=1)))


def as_stock(model, folder, name, seed, prompt, steps, guidance, adapters, size=None):
    stock = load_stock(model, [(folder / f"{each}.safetensors", scale) for each, scale in adapters])
    return draw(stock, prompt, seed, size or SIZES[name], steps, guidance_scale=guidance)


@sampled("sd", "sana", "zimage", "qwen")
def test_whatever_shares_a_step_draws_as_stock(family, tiny, loras, tmp_path):
    cases = [
        *MIXED[:3],
        ("unguided", 2, 0 if family in ("zimage", "krea") else 1, []),
        ("other size", 2, 3, [], (32, 32)),
        MIXED[3],
    ]
    wishes = [wish(family, seed, *case) for seed, case in enumerate(cases)]
    images, batches = draw_together(tiny(family), {"loras": loras(family)}, wishes)
    for seed, (image, case) in enumerate(zip(images, cases, strict=True)):
        assert difference(image, as_stock(tiny(family), tmp_path / "loras", family, seed, *case)) <= 1
    assert (batches[3], batches[4]) == (4, 1)
    assert batches[5] > 1


def alone(model, output, options, name, cases):
    """By `generate`, in one process."""
    size, folder = "{}x{}".format(*SIZES[name]), options["loras"]
    prompts = [
        {
            "text": prompt + "".join(f"<lora:{each}:{scale}>" for each, scale in adapters),
            "steps": steps,
            "guidance": guidance,
        }
        for prompt, steps, guidance, adapters in cases
    ]
    options = {"step_cache": options.get("step_cache"), "loras": folder, "prompt_syntax": "a1111", "dtype": "fp32"}
    return [
        each["path"]
        for each in jobs.generate(model, output, options, {"prompts": prompts, "size": size, "seed": 0})["images"]
    ]


@sampled("sd", "flux", "zimage", "krea")
@pytest.mark.exhaustive
def test_the_step_cache_does_not_depend_on_the_neighbours(family, tiny, loras, tmp_path):
    cases = [(prompt, steps + 4, *rest) for prompt, steps, *rest in MIXED]
    options = {"loras": loras(family), "step_cache": 100}
    images, batches = draw_together(
        tiny(family), options, [wish(family, seed, *case) for seed, case in enumerate(cases)]
    )
    assert max(map(difference, images, alone(tiny(family), tmp_path / "out", options, family, cases))) <= 1
    assert difference(images[1], draw(load_stock(tiny(family)), LONG, 1, SIZES[family], 7, guidance_scale=2.5)) > 0
    assert min(batches) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("sana", "cfg=2,sequence=2"),
        ("qwen", "cfg=2,stages=2"),
        *matrix(("sdxl", "tensor=2,stages=2"), ("sd", "cfg=2"), ("flux", "sequence=2,tensor=2")),
        *matrix(("zimage", "cfg=2,sequence=2"), ("zimage", "stages=2"), ("krea", "tensor=2"), ("klein", "cfg=2")),
    ],
)
def test_on_a_split_with_the_step_cache(name, split, tiny, loras, tmp_path):
    cases, options = (
        [(prompt, steps + 2, *rest) for prompt, steps, *rest in MIXED],
        {"loras": loras(name), "step_cache": 100},
    )
    wishes = [wish(name, seed, *case) for seed, case in enumerate(cases)]
    work = functools.partial(draw_together, tiny(name), options | {"split": split}, wishes)
    images, _ = on_ranks(Split.parse(split).ranks, work)[0]
    assert len(images) == len(cases)
    assert max(map(difference, images, alone(tiny(name), tmp_path / "out", options, name, cases))) <= 1


def test_tasks_schedulers_and_long_prompts_share_steps(tiny):
    photo, weighted = blotches(SIZE, 0), "a (red:1.4) fox, " * 12
    wishes = [
        wish("sd", 0, size=SIZE, scheduler="euler-a"),
        wish("sd", 1, weighted, size=SIZE, prompt_syntax="a1111"),
        wish("sd", 2, size=SIZE, uploads=Uploads(encoded(photo), encoded(box_mask()))),
        wish("sd", 3, size=SIZE, uploads=Uploads(encoded(photo)), scheduler="heun"),
    ]
    images, batches = draw_together(tiny("sd"), {}, wishes)

    def alone(seed, prompt="a red fox", inputs=(), **options):
        pipeline = diffloom.load(tiny("sd"), dtype="fp32", **options)
        return draw(pipeline, prompt, seed, not inputs and SIZE, guidance_scale=3, **dict(inputs))

    inpainted = alone(2, task="inpaint", inputs={"image": photo, "mask_image": box_mask(), "width": 40, "height": 56})
    expected = [
        alone(0, scheduler="euler-a"),
        alone(1, weighted, prompt_syntax="a1111"),
        Image.composite(inpainted, photo, box_mask()),
        alone(3, task="redraw", scheduler="heun", inputs={"image": photo}),
    ]
    assert max(map(difference, images, expected)) <= 1
    assert min(batches) > 1


@pytest.mark.parametrize(
    ("name", "class_name"), [("flux", "FluxControlNetPipeline"), ("zimage", "ZImageControlNetPipeline")]
)
def test_controlled_images_share_steps(name, class_name, tiny, tmp_path):
    stock = as_task(load_stock(tiny(name)), class_name, controlnet=write_controlnet(name, tiny(name), tmp_path / "net"))
    wishes = [
        wish(name, seed, size=SIZE, uploads=Uploads(controls=[encoded(blotches(SIZE, seed))])) for seed in range(3)
    ]
    images, batches = draw_together(tiny(name), {}, wishes, (str(tmp_path / "net"),))
    for seed, image in enumerate(images):
        assert (
            difference(image, draw(stock, seed=seed, size=SIZE, guidance_scale=3, control_image=blotches(SIZE, seed)))
            <= 1
        )
    assert min(batches) > 1


def test_bad_adapters_fail_only_their_own_images(tiny, adapter, loras, tmp_path):
    folder = tmp_path / "loras"
    loras("sana")
    save_file({key: each * torch.nan for key, each in load_file(adapter("sana")).items()}, folder / "nan.safetensors")
    huge = {
        key: torch.full_like(each, 3e38) if "lora_A" in key else each
        for key, each in load_file(adapter("sana")).items()
    }
    save_file(huge, folder / "huge.safetensors")
    names = "ink", "nan", "huge", "oil"
    wishes = [wish("sana", 1, adapters=[(name, 1)]) for name in names]
    results = dict(zip(names, draw_together(tiny("sana"), {"loras": str(folder)}, wishes, max_loras=3)[0], strict=True))
    for name in ("ink", "oil"):
        assert difference(results[name], as_stock(tiny("sana"), folder, "sana", 1, "a red fox", 3, 3, [(name, 1)])) <= 1
    assert [results[name].status for name in ("nan", "huge")] == [400, 422]
    assert "its training diverged" in str(results["nan"].message)
    assert str(folder) not in str(results["nan"].message)


def test_a_batch_that_runs_out_of_memory_goes_on_one_by_one(tiny, monkeypatch):
    from diffloom.optimize.precision import Cast

    cast = Cast.__call__

    def scarce(self, forward, inputs):
        if inputs["sample"].numel() > 2 * 4 * 8 * 8:
            raise torch.OutOfMemoryError("out of memory")
        return cast(self, forward, inputs)

    monkeypatch.setattr(Cast, "__call__", scarce)
    sizes = (32, 32), (64, 64), (32, 32), (32, 32)
    results, _ = draw_together(tiny("sd"), {}, [wish("sd", seed, size=size) for seed, size in enumerate(sizes)])
    assert results[1].status == 507
    for seed in (0, 2, 3):
        assert difference(results[seed], draw(load_stock(tiny("sd")), seed=seed, guidance_scale=3)) <= 1
