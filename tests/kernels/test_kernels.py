import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D

import diffloom
from diffloom.families import sana
from diffloom.kernels import attention, dispatch, matmul
from diffloom.kernels.cpu import library
from diffloom.optimize import tuning
from diffloom.optimize.blocks import TransposingResnetBlock2D
from support.stock import difference, draw, load_stock


@pytest.mark.parametrize("has_fast_matmul", [False, True])
@torch.no_grad()
def test_tuned_layers_equal_stock_ones(has_fast_matmul, monkeypatch):
    monkeypatch.setattr(matmul, "has_fast_matmul", lambda dtype, device: has_fast_matmul)
    monkeypatch.setattr(matmul, "_PIECE_ELEMENTS", 1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(5, 7, 3, 2, 1), torch.nn.Conv2d(7, 6, 1), torch.nn.Linear(5, 600))
    model, pixels = model.bfloat16().requires_grad_(False), torch.randn(2, 5, 9, 9).bfloat16()
    expected = model(pixels)
    tuning.tune_layers(model, torch.device("cpu"), sana.SPEC.tuned_layers)
    torch.testing.assert_close(model(pixels), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_frozen_convolution_has_torchs_gradient_without_the_cpp_kernels(stride, monkeypatch):
    monkeypatch.setattr(library, "_library", lambda dtype: None)
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(7, 6, 3, stride, padding=1).requires_grad_(False)
    image = torch.randn(3, 7, 13, 10, requires_grad=True)

    def output_and_gradient():
        output = layer(image)
        return output, *torch.autograd.grad(output.square().sum(), image)

    expected = output_and_gradient()
    tuning.tune_layers(layer, torch.device("cpu"), sana.SPEC.tuned_layers)
    torch.testing.assert_close(output_and_gradient(), expected, atol=1e-4, rtol=1e-4)


def test_a_large_image_takes_the_feed_forward_in_pieces_and_shares_the_first_attention(tiny, monkeypatch):
    monkeypatch.setattr(tuning, "_TOKENS_AT_ONCE", 50)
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


@pytest.mark.parametrize(("outputs", "time_channels"), [(8, 6), (12, None)])
@torch.no_grad()
def test_the_residual_block_for_cuda_computes_as_stock(outputs, time_channels):
    block = ResnetBlock2D(in_channels=8, out_channels=outputs, temb_channels=time_channels, groups=4).eval()
    image, time = torch.randn(2, 8, 5, 7), time_channels and torch.randn(2, time_channels)
    expected = block(image, time)
    block.__class__ = TransposingResnetBlock2D
    torch.testing.assert_close(block(image, time), expected)
