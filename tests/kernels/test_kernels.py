import pytest
import torch
import torch.nn.functional as F

import diffloom
from diffloom.families.sana import Sana
from diffloom.kernels import attention, dispatch, products, winograd
from diffloom.optimize import layers
from support.stock import difference, draw, load_stock


@pytest.mark.parametrize("deviation", [1, 3])
def test_attention_in_blocks_is_as_exact_as_torchs_kernel(deviation):
    query, key, value = torch.randn(3, 2, 700, 3, 40, generator=torch.manual_seed(0))
    operands = [query * deviation, key, value]

    def fused(tensors):
        return F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in tensors)).transpose(1, 2)

    # Against the rounded inputs, so that only the kernels' own error is compared.
    halves = [each.bfloat16() for each in operands]
    truth = fused([each.double() for each in halves])
    assert (attention.attend_in_blocks(*halves, 256) - truth).norm() <= 1.5 * (fused(halves) - truth).norm()
    torch.testing.assert_close(attention.attend_in_blocks(*operands, 256), fused(operands), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_pipelines_with_attention_in_blocks(name, tiny, monkeypatch):
    """This machine's own verdict may be the fused kernel, so blocks are forced."""
    asked = []
    monkeypatch.setattr(attention, "_fastest_block", lambda *shape: asked.append(shape) or 128)
    ours, stock = diffloom.load(tiny(name), dtype="fp32"), load_stock(tiny(name))
    assert difference(draw(ours, size=(96, 96)), draw(stock, size=(96, 96))) <= 1
    assert asked


def test_the_faster_kernel_is_chosen_once(monkeypatch):
    monkeypatch.setattr(attention, "_seconds", lambda trial: 0.5 if trial.args[3:] == (256,) else 1.0)
    assert attention._fastest_block.__wrapped__(512, 8, torch.float32) == 256
    monkeypatch.setattr(attention, "_seconds", lambda trial: 1.0)
    assert attention._fastest_block.__wrapped__(512, 8, torch.float32) == 256
    assert attention._fastest_block.__wrapped__(512, 16, torch.float32) == 0


@pytest.mark.parametrize("has_fast_products", [False, True])
@torch.no_grad()
def test_tuned_layers_equal_stock_ones(has_fast_products, monkeypatch):
    monkeypatch.setattr(products, "has_fast_products", lambda dtype, device: has_fast_products)
    monkeypatch.setattr(products, "_PIECE_ELEMENTS", 1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(5, 7, 3, 2, 1), torch.nn.Conv2d(7, 6, 1), torch.nn.Linear(5, 600))
    model, pixels = model.bfloat16().requires_grad_(False), torch.randn(2, 5, 9, 9).bfloat16()
    expected = model(pixels)
    layers.tune_layers(model, torch.device("cpu"), Sana.tuned_layers)
    torch.testing.assert_close(model(pixels), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("size", [(40, 48), (37, 22)])
def test_winograd_equals_the_direct_convolution(size, monkeypatch):
    monkeypatch.setattr(winograd, "_TILES_AT_ONCE", 40)
    monkeypatch.setattr(winograd, "_WEIGHT_PAIRS_AT_ONCE", 2000)
    torch.manual_seed(0)
    layer, picture = torch.nn.Conv2d(70, 66, 3, padding=1).requires_grad_(False), torch.randn(3, 70, *size)
    assert winograd.pays(picture, layer.weight)

    def output_and_gradient():
        output = layer(picture.requires_grad_())
        return output, *torch.autograd.grad(output.square().sum(), picture)

    expected = output_and_gradient()
    layers.tune_layers(layer, torch.device("cpu"), Sana.tuned_layers)
    torch.testing.assert_close(output_and_gradient(), expected, atol=1e-4, rtol=1e-4)


def test_a_large_picture_takes_the_feed_forward_in_pieces_and_shares_the_first_attention(tiny, monkeypatch):
    monkeypatch.setattr(layers, "_TOKENS_AT_ONCE", 50)
    rows, fused = [], attention.attend_fused
    counting = [(None, lambda query, *rest: rows.append(len(query)) or fused(query, *rest))]
    monkeypatch.setitem(dispatch.TABLE, "attention", counting)
    assert difference(draw(diffloom.load(tiny("sd"), dtype="fp32")), draw(load_stock(tiny("sd")))) <= 1
    assert rows[:3] == [1, 2, 2]


def test_masked_text_is_never_computed(tiny):
    pipeline, lengths = diffloom.load(tiny("sana"), dtype="fp32"), []
    for module in (pipeline.text_encoder.layers[0].mlp, pipeline.transformer.caption_projection):
        module.register_forward_pre_hook(lambda module, args: lengths.append(args[0].shape[1]))
    draw(pipeline, "a fox", steps=1)
    _, negative, denoised = lengths
    assert negative == 1
    assert denoised < 10
