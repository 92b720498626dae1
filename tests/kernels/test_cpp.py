"""The C++ kernels against torch in fp64, at sizes that leave every kind of remainder."""

import copy
import logging
import os

import peft
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention, SanaLinearAttnProcessor2_0
from diffusers.models.autoencoders.autoencoder_dc import DCUpBlock2d, EfficientViTBlock, ResBlock
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D

import diffloom
from diffloom.core.device import suits_cpp_kernels
from diffloom.families.joint_attention import normalise_and_rotate, rope_of_tables
from diffloom.families.sana import Sana
from diffloom.families.sana.layers import LinearAttention
from diffloom.kernels.cpu import attention, library
from diffloom.optimize import activations, layers
from diffloom.optimize import fused_lora as lora
from diffloom.optimize import quantize as int8
from diffloom.split.group import Group
from support.stock import draw

pytestmark = pytest.mark.skipif(
    not suits_cpp_kernels() or os.environ.get("DIFFLOOM_NATIVE") == "0", reason="the C++ kernels do not run here"
)
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """The names of the kernels that have run."""
    torch.manual_seed(0)
    names, run = [], library.run
    monkeypatch.setattr(library, "run", lambda kernel, *fields: names.append(kernel) or run(kernel, *fields))
    return names


def halves(*shape):
    return torch.randn(shape).bfloat16()


def assert_near(ours, truth, share=0.006):
    for own, true in zip(ours, truth, strict=True):
        assert own.shape == true.shape
        assert (own - true).norm() <= share * true.norm()
        assert (own - true).abs().max() <= 4 * share * true.abs().max()


def with_gradients(function, *inputs, dtype=torch.bfloat16, also=()):
    inputs = [each.detach().to(dtype).requires_grad_() for each in inputs]
    output = function(*inputs)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output.dtype)
    return output, *torch.autograd.grad(output, [*inputs, *also], gradient)


def tuned_and_exact(module):
    module = module.eval().bfloat16().requires_grad_(False)
    exact = copy.deepcopy(module).double()
    layers.tune_layers(module, CPU, Sana.tuned_layers)
    return module, exact


@pytest.mark.parametrize(("queries", "keys", "width"), [(70, 77, 40), (130, 301, 72), (5, 9, 4), (64, 128, 160)])
@pytest.mark.parametrize("masked", [False, True])
def test_attention(queries, keys, width, masked):
    operands = halves(2, queries, 3, width) * 3, *halves(2, keys, 2, 3, width).unbind(2)
    mask = torch.zeros(2, 1, 1, keys)
    mask[0, ..., : keys // 2], mask[1, ..., -2:] = -torch.inf, -10000

    def exact(*tensors):
        tensors = (each.transpose(1, 2) for each in tensors)
        return F.scaled_dot_product_attention(*tensors, mask.double() if masked else None).transpose(1, 2)

    ours = with_gradients(lambda *tensors: attention.attend(*tensors, mask if masked else None), *operands)
    truth = with_gradients(exact, *operands, dtype=torch.float64)
    assert_near(ours[:1], truth[:1], 0.0025)
    assert_near(ours, truth, 0.01)


def test_linear_attention(ran):
    stock = Attention(96, heads=3, dim_head=32, processor=SanaLinearAttnProcessor2_0())
    ours, exact = tuned_and_exact(stock)
    ours.set_processor(LinearAttention(Group().sum))
    for each in (ours, exact):  # Rounding would flip some of the ReLUs.
        each.to_q, each.to_k = torch.nn.Identity(), torch.nn.CircularPad1d((1, -1))
    states = halves(2, 75, 96)
    assert_near(with_gradients(ours, states), with_gradients(exact.float(), states, dtype=torch.float32), 0.01)
    assert {"summarise_backward_state", "read_backward_state"} <= set(ran)


@torch.no_grad()
def test_ranks_with_and_without_the_kernels_sum_the_same_state():
    states, tokens = [], halves(2, 75, 96)
    for layer in tuned_and_exact(Attention(96, heads=3, dim_head=32)):
        layer.set_processor(LinearAttention(lambda state: states.append(state) or state))
        layer(tokens) if layer.to_q.weight.dtype == tokens.dtype else layer.float()(tokens.float())
    assert_near(states[:1], states[1:])


LAYERS = {
    "narrow": (lambda: torch.nn.Linear(6, 34), (37, 6)),
    "deep": (lambda: torch.nn.Linear(4202, 150, bias=False), (2, 25, 4202)),
    "long": (lambda: torch.nn.Linear(34, 66), (3101, 34)),
    "1x1": (lambda: torch.nn.Conv2d(10, 18, 1), (2, 10, 5, 7)),
    "3x3": (lambda: torch.nn.Conv2d(6, 70, 3, padding=1), (3, 6, 5, 17)),
    "deep 3x3": (lambda: torch.nn.Conv2d(470, 4, 3, padding=1), (2, 470, 3, 14)),
    "strided": (lambda: torch.nn.Conv2d(6, 38, 3, 2, 1), (2, 6, 8, 31)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_products(name, ran):
    (ours, exact), states = tuned_and_exact(LAYERS[name][0]()), halves(*LAYERS[name][1])
    assert_near(with_gradients(ours, states), with_gradients(exact, states, dtype=torch.float64), 0.0025)
    assert ran == ["multiply"] * (1 if name == "strided" else 2)


@torch.no_grad()
def test_winograd(ran):
    (ours, exact), pictures = tuned_and_exact(torch.nn.Conv2d(96, 128, 3, padding=1)), halves(2, 96, 31, 35)
    assert_near([ours(pictures)], [exact(pictures.double())], 0.005)
    assert ran == ["convolve_by_winograd"]


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_int8_products(name, ran):
    (ours, exact), states = tuned_and_exact(LAYERS[name][0]()), F.silu(halves(*LAYERS[name][1]))
    states[0] *= 100  # Others must not suffer from its range.
    int8.quantize(ours, ours.weight, CPU)
    assert_near([ours(states)[1:]], [exact(states.double())[1:]], 0.02)
    assert ran == ["multiply"]
    assert len(ours(states[:0])) == 0
    states[(0,) * states.ndim] = torch.nan
    assert ours(states)[0].isnan().any() and not ours(states)[1:].isnan().any()


@torch.no_grad()
def test_a_result_depends_on_neither_threads_nor_batch():
    both = torch.nn.Sequential(torch.nn.Conv2d(64, 192, 3, padding=1), torch.nn.Conv2d(192, 130, 3, padding=1))
    layer, pictures = tuned_and_exact(both)[0], halves(3, 64, 32, 33)
    operands = halves(3, 2, 200, 3, 8)
    alone, attended = layer(pictures[1:2]), attention.attend(*operands[:, 1:], None)
    try:
        torch.set_num_threads(16)
        assert torch.equal(layer(pictures)[1:2], alone)
        assert torch.equal(attention.attend(*operands, None)[1:], attended)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh"])
def test_activations(kind, ran):
    states = halves(5, 7, 42) * 2
    states[0, 0, -2:] = torch.tensor([-300, 300])
    for function in (
        lambda each: activations.gated(each, kind),
        lambda each: activations._activate(each, kind, is_disposable=True),
    ):
        assert_near(with_gradients(function, states), with_gradients(function, states, dtype=torch.float64), 0.004)
    assert ran == ["activate"] * 4


def test_normalising_and_rotating(ran):
    norms = [torch.nn.RMSNorm(24, 1e-6).bfloat16().requires_grad_(False) for _ in range(2)]
    for norm in norms:
        norm.weight.normal_()
    angles, parts = torch.randn(12, 12).repeat_interleave(2, 1), (halves(2, 5, 3, 24), halves(2, 7, 3, 24))
    rope = angles.cos(), angles.sin()

    def exact(*tensors):
        normed = [F.rms_norm(each, [24], norm.weight.double(), 1e-6) for each, norm in zip(tensors, norms, strict=True)]
        return apply_rotary_emb(torch.cat(normed, 1), rope, sequence_dim=1)

    def ours(*tensors):
        return normalise_and_rotate(list(zip(tensors, norms, strict=True)), rope_of_tables(rope))

    assert_near(with_gradients(ours, *parts), with_gradients(exact, *parts, dtype=torch.float64), 0.0025)
    assert ran == ["rms_norm"] * 4


@pytest.mark.parametrize(
    ("block", "kernels"),
    [
        (lambda: ResnetBlock2D(in_channels=24, out_channels=36, groups=4, temb_channels=8), {"group_norm_and_silu"}),
        (lambda: Upsample2D(24, use_conv=True), set()),
        (lambda: DCUpBlock2d(24, 12, interpolate=True), set()),
        (lambda: DCUpBlock2d(24, 24, interpolate=True), set()),
        (lambda: DCUpBlock2d(24, 18, interpolate=True), set()),
        (lambda: ResBlock(24, 24, "rms_norm", "silu"), {"rms_norm", "activate"}),
        (lambda: EfficientViTBlock(24, attention_head_dim=8, norm_type="rms_norm"), {"rms_norm", "activate"}),
    ],
)
@torch.no_grad()
def test_blocks(block, kernels, ran, monkeypatch):
    block = block()
    for parameter in block.parameters():
        parameter += (parameter.ndim == 1) * torch.randn_like(parameter) / 4
    ours, exact = tuned_and_exact(block)
    inputs = [halves(2, 24, 19, 15) + 3, *[halves(2, 8)] * isinstance(block, ResnetBlock2D)]
    truth = exact.float()(*(each.float() for each in inputs))
    monkeypatch.delattr(F, "interpolate")
    assert_near([ours(*inputs)], [truth], 0.01)
    assert kernels | {"multiply"} <= set(ran)


@pytest.mark.parametrize("tokens", [40, 7])
def test_a_fused_adapter_has_pefts_gradients(tokens, ran):
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False)
    ours = peft.inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(38, 70))).bfloat16()
    exact = copy.deepcopy(ours).double()
    ours[0].lora_A.float(), ours[0].lora_B.float(), lora.fuse_adapters(ours)
    states = halves(tokens, 38)
    results = [
        with_gradients(each, states, dtype=dtype, also=[p for p in each.parameters() if p.requires_grad])
        for each, dtype in ((ours, torch.bfloat16), (exact, torch.float64))
    ]
    assert_near(*results)
    assert ran


def test_torchs_kernels_draw_as_well(family, tiny, ran, monkeypatch):
    def latents(dtype):
        return draw(diffloom.load(tiny(family), dtype=dtype), output_type="latent")

    truth, native = latents("fp32"), latents("bf16")
    assert "multiply" in ran
    ran.clear()
    monkeypatch.setattr(library, "_library", lambda: "switched off")
    assert (native - truth).norm() <= 1.5 * (latents("bf16") - truth).norm()
    assert not ran


def test_without_a_compiler_it_says_so(monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    with caplog.at_level(logging.WARNING):
        assert library._library.__wrapped__() == "g++ 10 or later is missing"
    assert "torch's slower CPU kernels run" in caplog.text


@pytest.mark.slow
def test_a_damaged_library_is_built_again(tmp_path):
    library._load(tmp_path)
    (built,) = tmp_path.glob("*/*.so")
    whole = built.read_bytes()
    built.write_bytes(whole[:1000])
    assert library._load(tmp_path).attend
    assert built.read_bytes() == whole
