import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import diffloom
from diffloom.device.capabilities import int8_weight_limit
from diffloom.families import FAMILIES
from diffloom.layers.formats import int8 as kernels
from support.commands import refusal
from support.layers import quantize
from support.marks import sampled
from support.runs import losses, train
from support.stock import denoiser_of, difference, draw, load_stock

CPU = torch.device("cpu")
LAYERS = {
    "linear": (lambda: nn.Linear(70, 37), (2, 5, 70)),
    "pointwise": (lambda: nn.Conv2d(20, 12, 1, bias=False), (2, 20, 3, 5)),
    "convolution": (lambda: nn.Conv2d(20, 12, 3, 2, 1), (2, 20, 7, 5)),
}


def error(ours, truth):
    return ((ours - truth).norm() / truth.norm()).item()


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_integer_products_are_near_exact_ones(name):
    """One row and one channel are a thousand times the others, which a shared scale would round to nothing."""
    torch.manual_seed(0)
    layer, states = LAYERS[name][0](), torch.randn(LAYERS[name][1])
    states[0] *= 1000
    layer.weight[0] *= 1000
    truth = layer(states)
    quantize(layer)
    small = (1, slice(None), slice(1, None)) if name == "linear" else (1, slice(1, None))
    assert 1e-4 < error(layer(states)[small], truth[small]) < 0.02


@pytest.mark.parametrize(
    ("dtype", "is_compiled"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
@torch.no_grad()
def test_outlying_channels_do_not_drown_the_others(dtype, is_compiled):
    """As in trained models, two channels are far larger than the rest, and the weights make little of them."""
    torch.manual_seed(0)
    layer, states = nn.Linear(256, 48), torch.randn(40, 256)
    states[:, [3, 200]] *= 50
    layer.weight[:, [3, 200]] /= 50
    truth, steps = layer(states), states.abs().amax(1, keepdim=True) / 127
    unturned = error(layer((states / steps).round() * steps), truth)
    quantize(layer.to(dtype), is_compiled=is_compiled)
    assert error(layer(states.to(dtype)), truth) < 0.7 * unturned


@torch.no_grad()
def test_the_largest_products_do_not_overflow():
    layer = nn.Linear(64, 8, bias=False)
    layer.weight.fill_(1)
    quantize(layer)
    torch.testing.assert_close(layer(torch.ones(3, 64)), torch.full((3, 8), 64.0))


@pytest.mark.exhaustive
def test_they_do_not_overflow_when_onednn_is_kept_from_vnni():
    program = (
        "import torch; from support.layers import quantize; layer = torch.nn.Linear(64, 8, bias=False);"
        "torch.set_grad_enabled(False); layer.weight.fill_(1); print(quantize(layer)(torch.ones(3, 64)).mean().item())"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=Path(__file__).parents[1])
    assert float(printed) == pytest.approx(64)


def test_an_accelerators_product_equals_the_cpus():
    codes, scales = kernels._encode(torch.randn(37, 70, generator=torch.manual_seed(0)), 63, torch.int8)
    layer, rows = nn.Linear(70, 37).requires_grad_(False), torch.randn(3, 70).clamp(-4, 4)
    plain, packed = (
        way(None, codes, scales).multiply(layer, rows) for way in (kernels.PerTokenKernel, kernels.OneDnnLinear)
    )
    assert error(plain, packed) < 1e-3


@pytest.mark.parametrize(("method", "dtype"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
@torch.no_grad()
def test_an_accelerators_products_are_those_of_rounded_numbers(method, dtype):
    def rounded(matrix, largest):
        scales = matrix.abs().amax(-1, keepdim=True) / largest
        return (matrix / scales if method == "fp8" else (matrix / scales).round()).to(dtype).float() * scales

    torch.manual_seed(0)
    layer, states = nn.Linear(70, 37), torch.randn(2, 5, 70)
    inputs, weights = (448, 448) if method == "fp8" else (127, int8_weight_limit(CPU))
    truth, exact = rounded(states, inputs) @ rounded(layer.weight, weights).T + layer.bias, layer(states)
    quantize(layer, method, is_compiled=True)
    assert error(layer(states), truth) < error(exact, truth) / 10


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_pass_through_quantized_storage(name):
    torch.manual_seed(0)
    layer, states = LAYERS[name][0]().requires_grad_(False), torch.randn(LAYERS[name][1], requires_grad=True)
    (truth,) = torch.autograd.grad(layer(states).square().sum(), states)
    quantize(layer, multiplies=False)
    assert 1e-4 < error(torch.autograd.grad(layer(states).square().sum(), states)[0], truth) < 0.01


@sampled("sd", "sana", "qwen")
def test_a_quantized_pipeline_draws_nearly_the_same(family, tiny, adapter, tmp_path):
    pipeline = diffloom.load(tiny(family), dtype="fp32", quantize="int8", lora=adapter(family))
    stock = load_stock(tiny(family), [(adapter(family), 1)])
    assert 0 < difference(draw(pipeline), draw(stock)) <= 16
    plain, whole = (
        sum(
            each.numel()
            for block in FAMILIES[family].denoiser.compiled_blocks(denoiser_of(one))
            for each in block.parameters()
        )
        for one in (pipeline, stock)
    )
    assert plain < whole / 3
    with pytest.raises(diffloom.DiffloomError, match="ordinary tensors"):
        pipeline.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("name", ["sd", "sana"])
def test_a_lora_trains_over_a_quantized_base(name, tiny, photos, tmp_path):
    train(tiny(name), photos, tmp_path / "exact", steps=3, lr=1e-3)
    for steps in (1, 3):
        train(tiny(name), photos, tmp_path / "int8", steps=steps, lr=1e-3, quantize="int8")
    assert losses(tmp_path / "int8") == pytest.approx(losses(tmp_path / "exact"), rel=0.02)
    assert losses(tmp_path / "int8")[0] != losses(tmp_path / "exact")[0]


@pytest.mark.parametrize(("setting", "remedy"), [("method=dora", "method=lora"), ("parallel=fsdp", "parallel=ddp")])
def test_what_cannot_train_over_it_is_refused(setting, remedy, tiny, photos, tmp_path):
    assert remedy in refusal("train", tiny("sd"), photos, "-o", tmp_path / "run", "quantize=int8", setting)
