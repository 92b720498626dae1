"""The C++ kernels against torch in fp64, at sizes that leave every kind of remainder."""

import contextlib
import copy
import functools
import logging
import platform
import subprocess
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention, SanaLinearAttnProcessor2_0
from diffusers.models.autoencoders.autoencoder_dc import DCDownBlock2d, DCUpBlock2d, EfficientViTBlock, ResBlock
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.sana_transformer import GLUMBConv
from diffusers.models.upsampling import Upsample2D

import diffloom
from diffloom.device.capabilities import instruction_sets
from diffloom.families import sana
from diffloom.families.sana.layers import LinearAttention
from diffloom.families.shared.joint_attention import normalise_and_rotate, rope_of_tables
from diffloom.kernels.cpu import arguments, attention, library
from diffloom.kernels.cpu import matmul as cpp
from diffloom.optimize import activations, tuning
from diffloom.split.group import Group
from support.layers import quantize, with_learned_adapter
from support.marks import sampled
from support.stock import draw

CPU = torch.device("cpu")
# The bounds below are for bf16. fp32 must be this much closer.
FINER = 400


@pytest.fixture(params=list(library.BUILDS))
def ran(request, monkeypatch):
    """The names of the kernels that have run. It also chooses their instruction set, and so the dtype."""
    if request.param not in instruction_sets():
        pytest.skip(f"this CPU lacks {request.param}")
    torch.manual_seed(0)
    names, run = [], library.run
    monkeypatch.setenv(library.SWITCH, request.param)
    monkeypatch.setattr(library, "_library", functools.cache(library._library.__wrapped__))
    monkeypatch.setattr(library, "replaces_mkl", library.replaces_mkl.__wrapped__)
    monkeypatch.setattr(library, "run", lambda kernel, *rest: names.append(kernel) or run(kernel, *rest))
    monkeypatch.setitem(globals(), "DTYPE", library.BUILDS[request.param][0])
    return names


DTYPE = None
only_bf16 = pytest.mark.parametrize("ran", ["avx512_bf16"], indirect=True)
only_fp32 = pytest.mark.parametrize("ran", ["avx2", "avx512"], indirect=True)


def values(*shape):
    return torch.randn(shape).to(DTYPE)


def assert_near(ours, truth, share=0.006):
    share /= FINER if torch.float32 == DTYPE else 1
    for own, true in zip(ours, truth, strict=True):
        assert own.shape == true.shape
        assert (own - true).norm() <= share * true.norm()
        assert (own - true).abs().max() <= 4 * share * true.abs().max()


def with_gradients(function, *inputs, dtype=None, also=()):
    inputs = [each.detach().to(dtype or DTYPE).requires_grad_() for each in inputs]
    output = function(*inputs)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output.dtype)
    return output, *torch.autograd.grad(output, [*inputs, *also], gradient)


def tuned_and_exact(module):
    module = module.eval().to(DTYPE).requires_grad_(False)
    exact = copy.deepcopy(module).double()
    tuning.tune_layers(module, CPU, sana.SPEC.tuned_layers)
    return module, exact


@pytest.mark.parametrize(("queries", "keys", "width"), [(70, 77, 40), (130, 301, 72), (5, 9, 4), (64, 128, 160)])
@pytest.mark.parametrize("masked", [False, True])
def test_attention(queries, keys, width, masked, ran):
    operands = values(2, queries, 3, width) * 3, *values(2, keys, 2, 3, width).unbind(2)
    mask = torch.zeros(2, 1, 1, keys)
    mask[0, ..., : keys // 2], mask[1, ..., -2:] = -torch.inf, -10000

    def exact(*tensors):
        tensors = (each.transpose(1, 2) for each in tensors)
        return F.scaled_dot_product_attention(*tensors, mask.double() if masked else None).transpose(1, 2)

    ours = with_gradients(lambda *tensors: attention.attend(*tensors, mask if masked else None), *operands)
    truth = with_gradients(exact, *operands, dtype=torch.float64)
    assert_near(ours[:1], truth[:1], 0.0025)
    assert_near(ours, truth, 0.01)


@contextlib.contextmanager
def by_torch():
    with mock.patch.object(library, "_library", lambda dtype: None):
        yield


def test_linear_attention(ran):
    stock = Attention(96, heads=3, dim_head=32, processor=SanaLinearAttnProcessor2_0())
    ours, exact = tuned_and_exact(stock)
    ours.set_processor(LinearAttention(Group().sum))
    for each in (ours, exact):  # Rounding would flip some of the ReLUs.
        each.to_q, each.to_k = torch.nn.Identity(), torch.nn.CircularPad1d((1, -1))
    states = values(2, 75, 96)
    assert_near(with_gradients(ours, states), with_gradients(exact.float(), states, dtype=torch.float32), 0.01)
    assert {"summarise_backward_state", "read_backward_state"} <= set(ran)


@torch.no_grad()
def test_ranks_with_and_without_the_kernels_sum_the_same_state(ran):
    states, tokens = [], values(2, 75, 96)
    layer = tuned_and_exact(Attention(96, heads=3, dim_head=32))[0]
    layer.set_processor(LinearAttention(lambda state: states.append(state) or state))
    layer(tokens)
    with by_torch():
        layer(tokens)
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
    (ours, exact), states = tuned_and_exact(LAYERS[name][0]()), values(*LAYERS[name][1])
    assert_near(with_gradients(ours, states), with_gradients(exact, states, dtype=torch.float64), 0.0025)
    assert ran == ["multiply"] * (1 if name == "strided" else 2)


@only_fp32
@pytest.mark.parametrize(
    ("stored", "is_turned"), [(torch.float32, False), (torch.float16, False), (torch.float32, True)]
)
def test_strassen(stored, is_turned, ran):
    states, weight, bias = values(3, 262, 1184), values(2304 + 128 + 70, 1184).to(stored), values(2304 + 128 + 70)
    weight = weight.T.contiguous().T if is_turned else weight
    truth = F.linear(states.double(), weight.double(), bias.double())
    states[0] = torch.nan
    ours = cpp.linear(states, weight, bias)
    assert_near([ours[1:]], [truth[1:]], 0.001)
    assert torch.equal(ours[1:2], cpp.linear(states[1:2], weight, bias))
    assert ran == ["multiply_by_strassen"] * 2


@only_fp32
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("channels", "outputs", "height", "width"), [(69, 70, 9, 13), (300, 65, 8, 8), (64, 64, 50, 61)]
)
def test_winograd_in_fp32_and_weights_in_half_types(stored, channels, outputs, height, width, ran):
    weight = values(outputs, channels, 3, 3).to(stored, memory_format=torch.channels_last)
    images, bias, exact = values(2, channels, height, width), values(outputs), weight.double()
    gradient, doubled = values(2, outputs, height, width), F.interpolate(images, scale_factor=2)
    ours = [cpp.convolve(images, weight, bias, doubles=each) for each in (False, True)]
    truth = [F.conv2d(each.double(), exact, bias.double(), padding=1) for each in (images, doubled)]
    ours.append(cpp.convolve_backward(gradient, weight))
    truth.append(F.conv_transpose2d(gradient.double(), exact, padding=1))
    assert_near(ours, truth)
    assert ran == ["convolve_by_winograd"] * 3
    rows, matrix = values(height, channels), weight[:, :, 0, 0]
    for each in (matrix.contiguous(), matrix.T.contiguous().T):
        assert_near([cpp.linear(rows, each, bias)], [F.linear(rows.double(), matrix.double(), bias.double())], 0.0005)


@only_bf16
@torch.no_grad()
def test_winograd(ran):
    (ours, exact), images = tuned_and_exact(torch.nn.Conv2d(96, 128, 3, padding=1)), values(2, 96, 31, 35)
    assert_near([ours(images)], [exact(images.double())], 0.005)
    assert ran == ["convolve_by_winograd"]


@only_bf16
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_int8_products(name, ran):
    (ours, exact), states = tuned_and_exact(LAYERS[name][0]()), F.silu(values(*LAYERS[name][1]))
    states[0] *= 100  # Others must not suffer from its range.
    quantize(ours)
    assert_near([ours(states)[1:]], [exact(states.double())[1:]], 0.02)
    assert ran == ["multiply"]
    assert len(ours(states[:0])) == 0
    states[(0,) * states.ndim] = torch.nan
    assert ours(states)[0].isnan().any() and not ours(states)[1:].isnan().any()


@torch.no_grad()
def test_a_result_depends_on_neither_threads_nor_batch(ran):
    both = torch.nn.Sequential(torch.nn.Conv2d(64, 192, 3, padding=1), torch.nn.Conv2d(192, 130, 3, padding=1))
    layer, images = tuned_and_exact(both)[0], values(3, 64, 32, 33)
    operands = values(3, 2, 200, 3, 8)
    alone, attended = layer(images[1:2]), attention.attend(*operands[:, 1:], None)
    try:
        torch.set_num_threads(16)
        assert torch.equal(layer(images)[1:2], alone)
        assert torch.equal(attention.attend(*operands, None)[1:], attended)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh"])
def test_activations(kind, ran):
    states = values(5, 7, 42) * 2
    states[0, 0, -2:] = torch.tensor([-300, 300])
    for function in (
        lambda each: activations.gated(each, kind),
        lambda each: activations._activate(each, kind, is_disposable=True),
    ):
        assert_near(with_gradients(function, states), with_gradients(function, states, dtype=torch.float64), 0.004)
    assert ran == ["activate"] * 4


def test_normalising_and_rotating(ran):
    norms = [torch.nn.RMSNorm(24, 1e-6).to(DTYPE).requires_grad_(False) for _ in range(2)]
    for norm in norms:
        norm.weight.normal_()
    angles, parts = torch.randn(12, 12).repeat_interleave(2, 1), (values(2, 5, 3, 24), values(2, 7, 3, 24))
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
        (lambda: EfficientViTBlock(24, attention_head_dim=8, norm_type="rms_norm"), {"rms_norm", "mix_and_gate"}),
        (lambda: GLUMBConv(24, 24, 6.5, residual_connection=False), {"mix_and_gate"}),
    ],
)
@torch.no_grad()
def test_blocks(block, kernels, ran, monkeypatch):
    block = block()
    for parameter in block.parameters():
        parameter += (parameter.ndim == 1) * torch.randn_like(parameter) / 4
    ours, exact = tuned_and_exact(block)
    inputs = [values(2, 24, 19, 15) + 3, *[values(2, 8)] * isinstance(block, ResnetBlock2D)]
    with by_torch():
        truth = exact.float()(*(each.float() for each in inputs))
    monkeypatch.delattr(F, "interpolate")
    assert_near([ours(*inputs)], [truth], 0.01)
    assert kernels | {"multiply"} <= set(ran)


@pytest.mark.parametrize("outputs", [12, 24, 48])
def test_a_down_blocks_shortcut(outputs, ran):
    (ours, exact), images = tuned_and_exact(DCDownBlock2d(24, outputs)), values(2, 24, 10, 14)
    assert_near(with_gradients(ours, images), with_gradients(exact, images, dtype=torch.float64))


@pytest.mark.parametrize("tokens", [40, 7])
def test_a_fused_adapter_has_pefts_gradients(tokens, ran):
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False)
    stock = peft.inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(38, 70))).to(DTYPE)
    ours, exact = with_learned_adapter(stock[0], "lora"), stock.double()
    states = values(tokens, 38)
    results = [
        with_gradients(each, states, dtype=dtype, also=[p for p in each.parameters() if p.requires_grad])
        for each, dtype in ((ours, DTYPE), (exact, torch.float64))
    ]
    assert_near(*results)
    assert ran


@sampled("sd", "sana", "flux")
@pytest.mark.exhaustive
def test_torchs_kernels_draw_as_well(family, tiny, ran):
    def latents(dtype):
        return draw(diffloom.load(tiny(family), dtype=dtype), output_type="latent")

    native = latents(DTYPE)
    assert "multiply" in ran
    ran.clear()
    with by_torch():
        truth, theirs = latents("fp32"), latents(DTYPE)
    assert (native - truth).norm() <= max(1.5 * (theirs - truth).norm(), 1e-4 * truth.norm())
    assert not ran


def test_the_switch_caps_the_instruction_set(monkeypatch):
    monkeypatch.setattr(library, "instruction_sets", lambda: list(library.BUILDS))
    monkeypatch.setattr(library, "prefers_torchs_kernels", lambda: False)
    for cap, expected in {
        "": ["avx512", "avx512_bf16"],
        "avx512": ["avx512", None],
        "avx2": ["avx2", None],
        "0": [None, None],
    }.items():
        monkeypatch.setenv(library.SWITCH, cap)
        assert [library.instruction_set(each) for each in (torch.float32, torch.bfloat16)] == expected
    monkeypatch.setenv(library.SWITCH, "sse")
    with pytest.raises(diffloom.InputError, match="avx2, avx512"):
        library.instruction_set(torch.float32)


def test_without_a_compiler_it_says_so(ran, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("DIFFLOOM_CACHE", str(tmp_path))
    with caplog.at_level(logging.WARNING):
        assert library.in_use(DTYPE, CPU) == "torch"
    assert "torch's slower CPU kernels run in place of diffloom's, since g++ 10 or later is missing" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the compiler is for another architecture")
@pytest.mark.parametrize("name", library.BUILDS)
@pytest.mark.exhaustive
def test_every_set_compiles_even_where_it_cannot_run(name, tmp_path):
    library.build(name, tmp_path / "kernels.so")
    assert b"convolve_by_winograd" in (tmp_path / "kernels.so").read_bytes()


@pytest.mark.exhaustive
@pytest.mark.parametrize("ran", ["avx2"], indirect=True)
def test_a_damaged_library_is_built_again_and_a_wrong_struct_is_not(ran, tmp_path, monkeypatch):
    library.load("avx2", tmp_path)
    (built,) = tmp_path.glob("*/*.so")
    whole = built.read_bytes()
    built.write_bytes(whole[:1000])
    assert library.load("avx2", tmp_path).attend
    assert built.read_bytes() == whole
    monkeypatch.setattr(
        arguments.GroupNormArguments,
        "__dataclass_fields__",
        dict(reversed(arguments.GroupNormArguments.__dataclass_fields__.items())),
    )
    with pytest.raises(subprocess.CalledProcessError):
        library.load("avx2", tmp_path)
