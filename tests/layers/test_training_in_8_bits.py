"""`fast=true`: 8-bit matmuls in the forward and the backward pass."""

import peft
import pytest
import torch
from torch import nn

from diffloom.device.capabilities import quantized_matmuls
from diffloom.optimize import compile as compiling
from support.commands import refusal
from support.layers import quantize, with_learned_adapter
from support.runs import losses, metrics, train

LAYERS = {
    "linear": (lambda: nn.Linear(70, 37), (2, 5, 70)),
    "rotated": (lambda: nn.Linear(128, 64), (2, 20, 128)),
    "pointwise": (lambda: nn.Conv2d(20, 12, 1, bias=False), (2, 20, 3, 5)),
    "convolution": (lambda: nn.Conv2d(20, 12, 3, 1, 1), (2, 20, 7, 5)),
    "strided": (lambda: nn.Conv2d(20, 12, 3, 2, 1), (2, 20, 7, 5)),
}
WAYS = {
    "a CPU's": ({}, 0.03),
    "a GPU's int8": ({"is_compiled": True}, 0.03),
    "a GPU's fp8": ({"name": "fp8", "is_compiled": True}, 0.06),
}


def error(ours, truth):
    return ((ours - truth).norm() / truth.norm()).item()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_output_and_gradient_are_near_the_exact_ones(name, way):
    """One entry's gradient is tiny, and the outputs' scales differ, so that a shared or misplaced scale shows."""
    torch.manual_seed(0)
    layer, states = LAYERS[name][0]().requires_grad_(False), torch.randn(LAYERS[name][1], requires_grad=True)
    layer.weight[::2] *= 3
    exact = layer(states)
    gradient = torch.randn_like(exact)
    gradient[0] *= 1e-6
    (truth,) = torch.autograd.grad(exact, states, gradient)
    options, bound = WAYS[way]
    output = quantize(layer, trains=True, **options)(states)
    (found,) = torch.autograd.grad(output, states, gradient)
    assert error(output, exact) < bound
    assert all(1e-4 < error(found[entry], truth[entry]) < bound for entry in range(2))


@pytest.mark.parametrize("way", WAYS)
def test_the_backward_pass_is_in_8_bits_too(way):
    """Exact arithmetic would be linear in the gradient, and rounding it is not."""
    torch.manual_seed(0)
    layer = quantize(nn.Linear(64, 64).requires_grad_(False), trains=True, **WAYS[way][0])
    states, (first, second) = torch.randn(8, 64, requires_grad=True), torch.randn(2, 8, 64)
    of_first, of_second, of_sum = (
        torch.autograd.grad(layer(states), states, each)[0] for each in (first, second, first + second)
    )
    assert error(of_first + of_second, of_sum) > 1e-3


def test_a_block_of_such_layers_compiles_for_any_number_of_tokens(monkeypatch):
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    torch.manual_seed(0)
    layers = (quantize(nn.Linear(64, 64).requires_grad_(False), trains=True, is_compiled=True) for _ in range(2))
    block, states, gradient = nn.Sequential(*layers), torch.randn(8, 64, requires_grad=True), torch.randn(8, 64)
    (expected,) = torch.autograd.grad(block(states), states, gradient)
    compiled = compiling.CompiledBlocks([block], {}, is_required=True, dynamic=True)
    (found,) = torch.autograd.grad(block(states), states, gradient)
    assert compiled.runs == 1
    assert error(found, expected) < 1e-3


@pytest.mark.parametrize(("name", "more"), [("sd", {}), ("flux", {"offload": True})])
def test_a_fast_run_follows_the_plain_one_and_resumes_exactly(name, more, tiny, photos, tmp_path):
    settings = {"lr": 1e-3, "fast": True, **more}
    train(tiny(name), photos, tmp_path / "plain", steps=3, lr=1e-3)
    train(tiny(name), photos, tmp_path / "fast", steps=3, **settings)
    for steps in (1, 3):
        train(tiny(name), photos, tmp_path / "resumed", steps=steps, **settings)
    assert losses(tmp_path / "resumed") == losses(tmp_path / "fast")
    assert (losses(tmp_path / "fast") != losses(tmp_path / "plain")) == bool(quantized_matmuls(torch.device("cpu")))
    for key, bound in (("loss", 0.02), ("grad_norm", 0.1)):
        fast, plain = ([row[key] for row in metrics(tmp_path / run)] for run in ("fast", "plain"))
        assert fast == pytest.approx(plain, rel=bound)


@pytest.mark.parametrize(
    ("setting", "cause"), [("method=full", "method=lora"), ("parallel=fsdp", "parallel=ddp"), ("quantize=nf4", "in 4")]
)
def test_what_cannot_be_fast_is_refused(setting, cause, tiny, photos, tmp_path):
    assert cause in refusal("train", tiny("sd"), photos, "-o", tmp_path / "run", "fast=true", setting)


def test_a_loras_gradients_over_such_a_layer_are_near_pefts():
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=["0"], init_lora_weights=False)
    wrapped = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(128, 64)))[0]
    layer = quantize(with_learned_adapter(wrapped, "lora"), trains=True)
    states, gradient = torch.randn(2, 20, 128, requires_grad=True), torch.randn(2, 20, 64)
    found, expected = (
        torch.autograd.grad(each(states), [states, *(own for own in each.parameters() if own.requires_grad)], gradient)
        for each in (layer, wrapped)
    )
    assert all(error(ours, truth) < 0.03 for ours, truth in zip(found, expected, strict=True))
