"""Adapters that are loaded, chosen by prompt and unloaded on a running model, against stock diffusers."""

import functools

import pytest
import torch
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.options import Split
from diffloom.runtime import calls
from support import jobs
from support.commands import succeed
from support.marks import IMAGE_FAMILIES, matrix, sampled
from support.ranks import on_ranks
from support.stock import PROMPTS, SIZES, difference, draw, draw_all, load_stock

# By adapter, then by prompt. The last prompt has none.
SCALES = [[0.7, 0.0, 0.0], [-0.4, 1.0, 0.0]]


@pytest.fixture(scope="module")
def case(tiny, adapter):
    @functools.cache
    def of(name):
        files = {"plain": adapter(name), "dora": adapter(name, seed=1, dora=True)}
        expected = []
        for index, scales in enumerate(zip(*SCALES, strict=True)):
            chosen = [(path, scale) for path, scale in zip(files.values(), scales, strict=True) if scale]
            expected.append(draw(load_stock(tiny(name), chosen), PROMPTS[index], index, SIZES[name]))
        return functools.partial(jobs.switch_adapters, tiny(name), SIZES[name], files, SCALES), expected

    return of


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"quantize": "int8"}], ids=str)
@sampled("sd", "flux", "zimage")
def test_each_prompt_has_its_own_adapters_and_unloading_restores(family, options, case):
    switch, expected = case(family)
    images, is_restored = switch(**options)
    assert max(map(difference, images, expected)) <= (16 if "quantize" in options else 1)
    assert is_restored


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split", "options"),
    [
        *(("flux", "tensor=2,sequence=2", {}), ("sd", "stages=2,cfg=2", {}), ("sana", "tensor=3", {"offload": True})),
        *matrix(
            *(
                (name, f"{axis}=2", {})
                for name, family in IMAGE_FAMILIES.items()
                for axis in family.denoiser.parallelism.axes
            )
        ),
    ],
)
def test_on_a_split(name, split, options, case):
    switch, expected = case(name)
    for images, is_restored in on_ranks(Split.parse(split).ranks, functools.partial(switch, split=split, **options)):
        assert max(map(difference, images, expected)) <= 1
        assert is_restored


def everything_else(model, path):
    """kohya's spelling, for every layer of every network: depthwise, T5's and Gemma's, and DoRA by input."""
    pipeline, tensors = load_stock(model), {}
    prefixes = {"text_encoder": "lora_te1", "text_encoder_2": "lora_te2", "unet": "lora_unet"}
    torch.manual_seed(0)
    for component, prefix in (prefixes | {"transformer": "lora_transformer"}).items():
        for index, (name, layer) in enumerate(getattr(pipeline, component, torch.nn.Identity()).named_modules()):
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                key, (outputs, inputs, *kernel) = f"{prefix}_{name.replace('.', '_')}", layer.weight.shape
                tensors[f"{key}.lora_down.weight"] = torch.randn(3, inputs, *kernel) / layer.weight[0].numel() ** 0.5
                tensors[f"{key}.lora_up.weight"] = 0.1 * torch.randn(outputs, 3, *[1] * len(kernel))
                tensors[f"{key}.alpha"] = torch.tensor(2.0)
                if index % 3 == 0:
                    lengths = layer.weight.detach().transpose(0, 1).flatten(1).norm(dim=1)
                    tensors[f"{key}.dora_scale"] = 1.1 * lengths.view(1, -1, *[1] * len(kernel))
    save_file(tensors, path)
    return path


@sampled("sdxl", "klein", "krea")
def test_every_file_that_folds_also_switches(family, tiny, adapter, tmp_path):
    odd, kohya = everything_else(tiny(family), tmp_path / "odd.safetensors"), tmp_path / "kohya.safetensors"
    succeed("export", "lora", adapter(family), "--model", tiny(family), "--format=kohya", "-o", kohya)
    pipeline = diffloom.load(tiny(family), dtype="fp32")
    before = draw(pipeline)
    pipeline.load_lora_weights(tmp_path, weight_name=kohya.name, adapter_name="kohya")
    assert (
        difference(draw(pipeline), draw(diffloom.load(tiny(family), dtype="fp32", lora=kohya)))
        <= 1
        < difference(draw(pipeline), before)
    )
    pipeline.load_lora_weights(load_file(odd), adapter_name="odd")
    pipeline.set_adapters(["kohya", "odd"], [0.5, 0.8])
    folded = diffloom.load(tiny(family), dtype="fp32", lora=[(kohya, 0.5), (odd, 0.8)])
    assert difference(draw(pipeline), draw(folded)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "split"), [("sana", "tensor=2,sequence=2"), *matrix(("flux", "tensor=2,stages=2"))])
def test_every_layer_switches_on_a_split(name, split, tiny, tmp_path):
    odd = everything_else(tiny(name), tmp_path / "odd.safetensors")
    expected = draw(diffloom.load(tiny(name), dtype="fp32", lora=(odd, 0.8)), PROMPTS[0], 0, SIZES[name])
    switch = functools.partial(jobs.switch_adapters, tiny(name), SIZES[name], {"odd": odd}, [[0.8]], split=split)
    assert [difference(images[0], expected) <= 1 for images, _ in on_ranks(4, switch)] == [True] * 4


@pytest.mark.parametrize("dora", [False, True])
def test_diffusers_own_controls(dora, tiny, adapter):
    ours, stock = diffloom.load(tiny("sdxl"), dtype="fp32"), load_stock(tiny("sdxl"))
    by_block = {"unet": {"down": 0.9, "up": {"block_0": [0.1, 0.5]}}, "text_encoder": 0.3}
    for step in (
        lambda each: each.load_lora_weights(adapter("sdxl", dora=dora)),
        lambda each: each.load_lora_weights(adapter("sdxl", seed=1), adapter_name="second"),
        lambda each: each.set_adapters(["default_0", "second"], [0.6, 0.2]),
        lambda each: each.disable_lora(),
        lambda each: each.enable_lora(),
        lambda each: each.delete_adapters("second"),
        lambda each: each.fuse_lora(lora_scale=0.5),
        lambda each: each.unfuse_lora(),
        lambda each: each.fuse_lora(),
        lambda each: each.load_lora_weights(adapter("sdxl", seed=1), adapter_name="after_fusing"),
        lambda each: each.unload_lora_weights(),
        lambda each: each.load_lora_weights(attention_only(adapter("sdxl")), adapter_name="third"),
        lambda each: each.set_adapters("third", by_block),
    ):
        step(ours), step(stock)
        assert difference(*(draw(each, steps=2) for each in (ours, stock))) <= 1
        assert (ours.get_active_adapters(), ours.get_list_adapters()) == (
            stock.get_active_adapters(),
            stock.get_list_adapters(),
        )
    assert difference(*(draw(each, cross_attention_kwargs={"scale": 0.3}) for each in (ours, stock))) <= 1


def test_a_loaded_adapter_can_be_saved(tiny, adapter, tmp_path):
    pipeline = diffloom.load(tiny("sd"), dtype="fp32")
    pipeline.load_lora_weights(adapter("sd"), adapter_name="ink")
    pipeline.unet.save_lora_adapter(tmp_path, "ink")
    saved = {f"unet.{key}": value for key, value in load_file(tmp_path / "pytorch_lora_weights.safetensors").items()}
    assert saved.keys() == {key for key in load_file(adapter("sd")) if key.startswith("unet.")}


def attention_only(path):
    return {key: value for key, value in load_file(path).items() if "attn" in key}


def test_a_call_chooses_its_own_adapters(tiny, adapter):
    pipeline = diffloom.load(tiny("sd"), dtype="fp32")
    pipeline.load_lora_weights(adapter("sd"), adapter_name="ink")
    with calls.running(calls.Call(adapters={"ink": [0.0, 0.5]})):
        plain, half = draw_all(pipeline, 2)
    assert difference(plain, draw(load_stock(tiny("sd")), PROMPTS[0], 0)) <= 1
    assert difference(half, draw(load_stock(tiny("sd"), [(adapter("sd"), 0.5)]), PROMPTS[1], 1)) <= 1
    assert difference(draw(pipeline), draw(load_stock(tiny("sd"), [(adapter("sd"), 1)]))) <= 1


def test_a_switchable_adapter_on_top_of_a_folded_one(tiny, adapter):
    pipeline = diffloom.load(tiny("flux"), dtype="fp32", offload=True, lora=adapter("flux"))
    before = draw(pipeline)
    pipeline.load_lora_weights(adapter("flux", seed=1))
    assert (
        difference(draw(pipeline), draw(load_stock(tiny("flux"), [(adapter("flux"), 1), (adapter("flux", seed=1), 1)])))
        <= 1
    )
    pipeline.unload_lora_weights()
    assert difference(draw(pipeline), before) == 0


@pytest.mark.parametrize("options", [{}, {"offload": True}], ids=str)
def test_bad_input_changes_nothing(options, tiny, adapter):
    pipeline = diffloom.load(tiny("sana"), dtype="fp32", **options)
    pipeline.load_lora_weights(adapter("sana"), adapter_name="ink")
    before = draw(pipeline)
    with pytest.raises(diffloom.InputError, match="does not fit this Sana model"):
        pipeline.load_lora_weights(adapter("sd"))
    with pytest.raises(ValueError, match="in use"):
        pipeline.load_lora_weights(adapter("sana", seed=1), adapter_name="ink")
    assert difference(draw(pipeline), before) == 0
    pipeline.set_adapters("ink", [[1, 0]])
    with pytest.raises(diffloom.InputError, match="one for each prompt"):
        draw_all(pipeline, 3)
