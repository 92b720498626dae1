"""The same image on any split. The tiny models have 5 or 7 heads, and the sizes give odd token counts."""

import functools
import itertools
import shutil

import diffusers
import pytest
import torch

from diffloom.options import Split
from support import jobs
from support.marks import IMAGE_FAMILIES, VARIANTS, exhaustive, matrix, sampled
from support.ranks import on_ranks
from support.stock import PROMPTS, SIZES, difference, draw, load_stock

pytestmark = pytest.mark.slow
NOISY_SAMPLERS = {
    name: ("euler-a", "FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": True})
    if family.flow
    else ("euler-a", "EulerAncestralDiscreteScheduler", {})
    for name, family in IMAGE_FAMILIES.items()
} | {"sana": ("dpmpp-2m-sde", "DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"})}
DEGREES = {"tensor": (2, 3), "stages": (2, 3, 4), "sequence": (2, 3), "cfg": (2,), "data": (2, 3)}
# One family of each architecture has every pair of axes in CI. The others share their splitting code with one.
_ARCHITECTURES = "sd", "sana", "flux", "zimage"


def splits():
    for name, family in IMAGE_FAMILIES.items():
        axes = [axis for axis in family.denoiser.parallelism.axes if (name, axis) != ("flux2", "cfg")]
        singles = [(name, f"{axis}={degree}") for axis in axes for degree in DEGREES[axis]]
        uneven = [
            (name, "tensor=3"),
            *([(name, "sequence=3")] if "sequence" in family.denoiser.parallelism.axes else []),
        ]
        *pairs, last = [(name, f"{first}=2,{second}=2") for first, second in itertools.combinations(axes, 2)]
        yield from matrix(*(each for each in singles if each not in uneven))
        if name in _ARCHITECTURES:
            yield from (*uneven, *exhaustive(*pairs, last))
        elif name in VARIANTS:
            yield from (*exhaustive(last), *matrix(*uneven, *pairs))
        else:
            yield from (*exhaustive(*uneven, last), *matrix(*pairs))


@pytest.fixture(scope="module")
def expected(tiny, adapter):
    @functools.cache
    def images(name):
        stock = load_stock(tiny(name), [(adapter(name), 0.8)])
        _, class_name, changes = NOISY_SAMPLERS[name]
        stock.scheduler = getattr(diffusers, class_name).from_config(stock.scheduler.config, **changes)
        guided = {"true_cfg_scale": 2, "negative_prompt": ""} if name == "flux" else {}
        return [draw(stock, prompt, 5 + index, SIZES[name], **guided) for index, prompt in enumerate(PROMPTS)]

    return images


def generate(name, model, output, split, **options):
    options |= {"split": split, "dtype": "fp32", "scheduler": NOISY_SAMPLERS[name][0], "timeout": 120}
    request = {
        "prompts": [{"text": prompt} for prompt in PROMPTS],
        "size": "{}x{}".format(*SIZES[name]),
        "steps": 3,
        "seed": 5,
        "batch_size": 2,
        "true_cfg": 2 if name == "flux" else None,
    }
    on_ranks(Split.parse(split).ranks, functools.partial(jobs.generate, model, output, options, request))
    return sorted(output.iterdir())


def assert_all_match(paths, images):
    assert [path.name for path in paths] == ["00000.png", "00001.png", "00002.png"]
    assert max(map(difference, paths, images)) <= 1


@pytest.mark.parametrize(("name", "split"), list(splits()))
def test_split_equals_stock(name, split, expected, tiny, adapter, tmp_path):
    paths = generate(name, tiny(name), tmp_path / "out", split, lora=f"{adapter(name)}:0.8")
    assert_all_match(paths, expected(name))


@pytest.mark.parametrize(("name", "split"), [("flux", "sequence=2"), ("sd", "tensor=2")])
def test_sliced_attention_and_offloading_on_a_split(name, split, expected, tiny, adapter, tmp_path):
    options = {"lora": f"{adapter(name)}:0.8", "attention_slice": 2, "offload": True}
    paths = generate(name, tiny(name), tmp_path / "out", split, **options)
    assert_all_match(paths, expected(name))


@pytest.mark.parametrize(("name", "split"), [("sd", "tensor=2,stages=2"), *exhaustive(("flux", "tensor=2,sequence=2"))])
def test_int8_on_a_split(name, split, expected, tiny, adapter, tmp_path):
    paths = generate(name, tiny(name), tmp_path / "out", split, lora=f"{adapter(name)}:0.8", quantize="int8")
    assert 0 < max(map(difference, paths, expected(name))) <= 16


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("qwen", "cfg=2,data=2"),
        *exhaustive(("zimage", "cfg=2"), ("klein", "cfg=2,stages=2"), ("krea", "cfg=2,sequence=2")),
    ],
)
def test_the_step_cache_decides_alike_on_a_split(name, split, tiny):
    work = functools.partial(jobs.draw_batch, tiny(name), step_cache=100)
    for images in on_ranks(Split.parse(split).ranks, functools.partial(work, split=split)):
        assert max(map(difference, images, work())) <= 1


def test_skip_connections_cross_named_cuts(expected, tiny, adapter, tmp_path):
    cuts = "down_blocks.0.attentions.0,down_blocks.1.resnets.0,up_blocks.0.upsamplers.0"
    paths = generate("sd", tiny("sd"), tmp_path / "out", "stages=4", cuts=cuts, lora=f"{adapter('sd')}:0.8")
    assert_all_match(paths, expected("sd"))


@sampled("sd", "sana", "krea")
def test_shards_draw_the_same(family, expected, tiny, adapter, tmp_path):
    """Half of the adapter is folded into the shards, and half into each rank's slices."""
    from support.commands import succeed

    half = f"{adapter(family)}:0.4"
    succeed("shard", tiny(family), "--split=tensor=2,stages=2", "--lora", half, "-o", tmp_path / "shards")
    assert_all_match(
        generate(family, tmp_path / "shards", tmp_path / "out", "tensor=2,stages=2", lora=half), expected(family)
    )


@pytest.mark.parametrize("split", ["tensor=2", "stages=2", "data=2"])
def test_load_gives_every_rank_the_image_and_only_its_share(split, tiny, adapter):
    dora = adapter("flux", seed=1, dora=True)
    results = on_ranks(2, functools.partial(jobs.load_and_draw, tiny("flux"), SIZES["flux"], split=split, lora=dora))
    expected = draw(load_stock(tiny("flux"), [(dora, 1)]), size=SIZES["flux"])
    whole = sum(parameter.numel() for parameter in load_stock(tiny("flux")).transformer.parameters())
    for image, held, refused in results:
        assert difference(image, expected) <= 1
        assert held["transformer"] < 0.8 * whole or split == "data=2"
        assert refused == ["save_pretrained", "load_ip_adapter"]
    second = results[1][1]
    assert (second["vae"], second["text_encoder"], bool(second["text_encoder_2"])) == (0, 0, split == "tensor=2")


@pytest.mark.parametrize("split", ["tensor=3", "sequence=3", "tensor=6"])
def test_sana_with_norms_across_heads_and_positions(split, tiny, tmp_path):
    """As in Sana 1.5 and the 2K models. At six ranks, the five heads of cross-attention stay whole."""
    model = shutil.copytree(tiny("sana"), tmp_path / "model")
    config = diffusers.SanaTransformer2DModel.load_config(model / "transformer")
    torch.manual_seed(0)
    changes = {
        "qk_norm": "rms_norm_across_heads",
        "interpolation_scale": 1,
        "attention_head_dim": 12,  # Position embeddings need a width that 4 divides.
        "cross_attention_dim": 84,
        "out_channels": 8,
        "attention_bias": True,
    }
    transformer = diffusers.SanaTransformer2DModel.from_config(config, **changes)
    for name, parameter in transformer.named_parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * ("norm_" in name)
    transformer.save_pretrained(model / "transformer")
    results = on_ranks(
        Split.parse(split).ranks, functools.partial(jobs.load_and_draw, model, SIZES["sana"], split=split)
    )
    assert difference(results[-1][0], draw(load_stock(model), size=SIZES["sana"])) <= 1
