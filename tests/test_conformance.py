"""Every family through every feature of one process, against stock diffusers."""

import json

import pytest
import torch
from diffusers import FluxPipeline
from PIL import Image
from safetensors.torch import load_file
from torch.utils._pytree import tree_map_only

import diffloom
from diffloom.assembly.model import Model
from diffloom.families import FAMILIES
from diffloom.kernels import dispatch
from diffloom.options import ModelChoice
from support.commands import succeed
from support.marks import IMAGE_FAMILIES, exhaustive, sampled
from support.runs import ADAPTER, metrics, train, weights
from support.stock import SIZES, denoiser_of, difference, draw, load_stock

WITH_CLIP = "sd", "sdxl", "flux"


@sampled(*IMAGE_FAMILIES)
def test_generate_equals_stock(family, tiny, tmp_path):
    prompts, (width, height) = ["A red fox", "a much longer prompt, about a small grey owl"], SIZES[family]
    true_cfg = {"true_cfg_scale": 2.0} if family == "flux" else {}
    negative = {} if family == "flux2" else {"negative_prompt": "blurry"}
    result = succeed(
        *("generate", tiny(family), *prompts, "-o", tmp_path, "--count=2", "--batch-size=3", "--seed=7"),
        *(
            f"--size={width}x{height}",
            "--steps=3",
            "--guidance=4",
            *["--negative=blurry"] * len(negative),
            "--dtype=fp32",
        ),
        *(["--true-cfg=2"] if true_cfg else []),
    )
    stock = load_stock(tiny(family))
    assert len(result["images"]) == 4
    for index in range(4):
        prompt, path = prompts[index // 2], tmp_path / f"{index:05}.png"
        expected = draw(stock, prompt, 7 + index, SIZES[family], guidance_scale=4, **negative, **true_cfg)
        assert difference(path, expected) <= 1
        record = json.loads(Image.open(path).text["diffloom"])
        assert (record["prompt"], record["seed"], record["steps"], record["guidance"]) == (prompt, 7 + index, 3, 4)
    assert difference(draw(stock, prompts[0]), draw(stock, prompts[1])) > 2, "the model must hear its prompt"


def test_load_returns_the_stock_pipeline(family, tiny):
    pipeline, stock = diffloom.load(tiny(family), dtype="fp32"), load_stock(tiny(family))
    assert type(pipeline) is type(stock)
    assert difference(draw(pipeline), draw(stock)) <= 1


def test_sliced_attention_draws_the_same(family, tiny, monkeypatch):
    expected, attend, heads = draw(load_stock(tiny(family))), dispatch.attend, set()
    monkeypatch.setattr(dispatch, "attend", lambda query, *rest: heads.add(query.shape[2]) or attend(query, *rest))
    assert difference(draw(diffloom.load(tiny(family), dtype="fp32", attention_slice=2)), expected) <= 1
    assert heads == {2, 1}


@sampled("sd", "sana", "qwen")
def test_offloading_draws_the_same_and_keeps_no_weights(family, tiny, adapter):
    pipeline = diffloom.load(tiny(family), dtype="fp32", offload=True, lora=adapter(family))
    stock = load_stock(tiny(family), [(adapter(family), 1)])
    assert difference(draw(pipeline), draw(stock)) <= 1
    networks = [each for each in pipeline.components.values() if isinstance(each, torch.nn.Module)]
    kept = {name for each in networks for name, weight in each.named_parameters() if weight.ndim > 1 and weight.numel()}
    assert all(
        name.endswith(("scale_shift_table", "position_embedding.weight", "_token", "gamma", "pos_embed.weight"))
        for name in kept
    )
    with pytest.raises(diffloom.DiffloomError, match="ordinary tensors"):
        pipeline.fuse_lora()


@sampled("sdxl", "flux", "zimage")
def test_tiled_decoding_equals_stock_tiling(family, tiny):
    pipeline, stock = diffloom.load(tiny(family), dtype="fp32", vae_tiling=True), load_stock(tiny(family))
    size = {"sana": (576, 32), "qwen": (288, 32), "krea": (288, 32)}.get(family, (80, 32))
    whole = draw(stock, size=size, steps=2)
    stock.vae.enable_tiling()
    image = draw(pipeline, size=size, steps=2)
    assert difference(image, draw(stock, size=size, steps=2)) <= 1 < difference(image, whole)


@pytest.mark.parametrize("dora", [False, True])
@sampled("sd", "sana", "flux", "qwen", others=exhaustive)
def test_adapters_stack_with_their_scales(family, dora, tiny, adapter):
    chosen = [(adapter(family), 0.7), (adapter(family, seed=1, dora=dora), -0.4)]
    image = draw(diffloom.load(tiny(family), dtype="fp32", lora=[f"{path}:{scale}" for path, scale in chosen]))
    assert difference(image, draw(load_stock(tiny(family), chosen))) <= 1
    assert difference(image, draw(load_stock(tiny(family), chosen[:1]))) > 4


@sampled("sdxl", "klein", "krea")
def test_stock_methods_work_or_raise(family, tiny, adapter, tmp_path):
    pipeline = diffloom.load(tiny(family), dtype="fp32")
    pipeline.load_lora_weights(adapter(family), adapter_name="style")
    pipeline.set_adapters(["style"], [0.5])
    expected = draw(load_stock(tiny(family), [(adapter(family), 0.5)]))
    assert difference(draw(pipeline), expected) <= 1

    folded = diffloom.load(tiny(family), dtype="fp32", lora=(adapter(family), 0.5))
    folded.save_pretrained(tmp_path / "saved")
    assert difference(draw(load_stock(tmp_path / "saved")), expected) <= 1
    with pytest.raises(diffloom.DiffloomError, match="part of the weights"):
        folded.unload_lora_weights()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_types_draw_the_same_image(family, dtype, tiny):
    pipeline = diffloom.load(tiny(family), dtype=dtype)
    assert denoiser_of(pipeline).dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    assert pipeline.vae.dtype == (torch.float32 if dtype == "fp16" else torch.bfloat16)
    assert (
        difference(draw(pipeline), draw(load_stock(tiny(family))))
        <= {"bf16": 32 if family in ("klein", "flux2") else 12, "fp16": 2}[dtype]
    )


def calls_to(denoiser):
    calls = []
    denoiser.register_forward_hook(
        lambda module, args, kwargs, output: calls.append((args, kwargs, output[0])), with_kwargs=True
    )
    return calls


def test_bf16_error_is_near_stocks(family, tiny):
    exact = load_stock(tiny(family))
    calls = calls_to(denoiser_of(exact))
    draw(exact, size=(96, 96), steps=2)
    args, kwargs, truth = calls[0]

    def error(pipeline):
        halve = lambda value: value.bfloat16() if value.ndim > 1 and value.is_floating_point() else value  # noqa: E731
        halved, named = tree_map_only(torch.Tensor, halve, (args, kwargs))
        with torch.no_grad():
            output = denoiser_of(pipeline)(*halved, **named)
        return (torch.stack([*output[0]]).float() - torch.stack([*truth])).norm()

    assert error(diffloom.load(tiny(family), dtype="bf16")) <= 1.5 * error(
        load_stock(tiny(family), dtype=torch.bfloat16)
    )


@pytest.mark.parametrize("prompt", ["A Red Fox, asleep", ""])
@sampled(*IMAGE_FAMILIES)
def test_training_conditions_the_denoiser_as_the_pipeline_does(family, prompt, tiny):
    """An empty caption must match the unconditional branch, where there is one."""
    stock, (width, height) = load_stock(tiny(family)), SIZES[family]
    calls, in_calls = calls_to(denoiser_of(stock)), FAMILIES[family].denoiser.interface.branches == "calls"
    is_distilled = family in ("flux", "flux2")
    draw(
        stock,
        prompt if prompt or is_distilled else "x",
        size=(width, height),
        guidance_scale=1 if is_distilled else 3,
    )
    args, kwargs, expected = calls[1] if is_distilled or not in_calls else calls[2 if prompt else 3]
    row = slice(-1, None) if bool(prompt) != (family == "zimage") else slice(0, 1)
    if in_calls:  # All pack patches as FLUX.1 does.
        unpack = lambda packed: FluxPipeline._unpack_latents(packed, height, width, stock.vae_scale_factor)  # noqa: E731
        noisy, time, expected = unpack(kwargs["hidden_states"]), kwargs["timestep"], unpack(expected)
    elif family == "zimage":
        noisy, time, expected = torch.stack(args[0])[row, :, 0], 1 - args[1][row], -torch.stack(expected)[:, :, 0]
    else:
        noisy, time = args[0][row], kwargs["timestep"][row] / 1000 if family == "sana" else args[1][None]

    model = Model.open(ModelChoice(str(tiny(family))))
    condition = {"frame": torch.tensor([[height, width, 0, 0, height, width]], dtype=torch.float32)}
    for encoder in model.family.text_encoders:
        network, tokenizer = getattr(stock, encoder.name), getattr(stock, encoder.tokenizer)
        condition |= encoder.encode(network, tokenizer, [prompt], model.source.index)
    prediction = model.family.denoiser.predict(denoiser_of(stock), noisy, time, condition)
    torch.testing.assert_close(prediction, expected[row], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("method", ["lora", "dora", "full"])
@sampled("sd", "sana", "flux", "zimage", others=exhaustive)
def test_stock_diffusers_draws_what_training_drew(family, method, tiny, photos, tmp_path):
    """The run's last sample comes from the live networks, before anything is exported."""
    lora = {} if method == "full" else {"rank": 4, "alpha": 10, "text_encoder": family in WITH_CLIP}
    sample = {"prompts": ["a red fox"], "steps": 3}
    result = train(
        tiny(family), photos, tmp_path, method=method, lora=lora, sample=sample, seed=1, lr=2e-2 if lora else 1e-3
    )
    trained = load_stock(tiny(family), [(result, 1.0)]) if lora else load_stock(result)
    drawn = tmp_path / "samples" / "step-000004-0.png"
    assert difference(drawn, draw(trained)) <= 1
    assert difference(drawn, draw(load_stock(tiny(family)))) > 4
    if lora:
        assert difference(drawn, draw(diffloom.load(tiny(family), dtype="fp32", lora=tmp_path))) <= 1
        moved = {key.split(".")[0] for key, value in weights(tmp_path).items() if "lora_B" in key and value.any()}
        assert len(moved) == {"sd": 2, "sdxl": 3, "flux": 2}.get(family, 1)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@sampled("sd", "sana", "krea", others=exhaustive)
@pytest.mark.exhaustive
def test_half_types_train_fp32_weights(family, dtype, tiny, photos, tmp_path):
    settings = {"lora": {"text_encoder": family in WITH_CLIP}, "gradient_checkpointing": True, "steps": 3, "lr": 1e-3}
    train(tiny(family), photos, tmp_path / "exact", **settings)
    train(tiny(family), photos, tmp_path / "half", dtype=dtype, **settings)
    exact, half = metrics(tmp_path / "exact"), metrics(tmp_path / "half")
    assert [row["loss"] for row in half] == pytest.approx([row["loss"] for row in exact], rel=0.05)
    assert half[0]["loss"] != exact[0]["loss"]
    assert ("loss_scale" in half[0]) == (dtype == "fp16")
    assert half[-1]["grad_norm"] == pytest.approx(exact[-1]["grad_norm"], rel=0.25)
    stored = load_file(tmp_path / "half" / ADAPTER).values()
    assert all(tensor.dtype == torch.float32 for tensor in stored)
    assert any(not tensor.equal(tensor.bfloat16().float()) for tensor in stored)


@pytest.mark.exhaustive
def test_training_from_scratch_moves_fresh_weights(family, tiny, photos, tmp_path):
    trained = load_stock(train(tiny(family), photos, tmp_path, method="scratch", steps=2, lr=1e-3))
    assert all(row["grad_norm"] > 0 for row in metrics(tmp_path))
    assert difference(draw(trained), draw(load_stock(tiny(family)))) > 4
