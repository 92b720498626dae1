"""The GPU's kernels on each null card: they compile, they are measured, and a step needs few of them."""

import functools
import json
import shutil

import diffusers
import null_card
import null_jobs
import published
import pytest
import torch
from null_card import GPUS
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend
from torch.profiler import ProfilerActivity, profile

import diffloom
from diffloom.device.capabilities import quantized_matmuls
from diffloom.kernels import choices, dispatch, low_precision, trials
from diffloom.kernels.attention import attend_preferring
from diffloom.kernels.backends import choose_attention
from diffloom.layers.formats.native import Native
from support.marks import exhaustive, matrix
from support.native import write_flux
from support.ranks import on_ranks
from support.runs import metrics


def run_every_triton_kernel(card, dtype):
    null_card.insert(card)
    device = torch.device("cuda", 0)
    make, launches = trials.Operands(device, dtype), {}
    for operation in trials.operations_for(quantized_matmuls(device), trains=True):
        for name, kernel in trials.kernels_of(operation).items():
            for case in trials.TRIALS[operation].cases(make) if name.startswith("triton") else ():
                before = null_card.counts()
                kernel(*case)
                spent = null_card.counts() - before
                launches[operation, name] = spent.launches, spent.waits
    return launches


_COMPILING = [name for name in GPUS if name not in ("t4", "rtx3070")]  # The second has the chip of another.


@pytest.mark.parametrize(
    ("card", "dtype"),
    [
        ("rtx5080", torch.bfloat16),
        *exhaustive(*((name, torch.bfloat16) for name in _COMPILING if name != "rtx5080")),
        *matrix(*((name, dtype) for name in _COMPILING for dtype in (torch.float16, torch.float32))),
    ],
    ids=str,
)
def test_each_triton_kernel_compiles_and_is_one_launch(card, dtype):
    (launches,) = on_ranks(1, functools.partial(run_every_triton_kernel, card, dtype))
    assert set(launches.values()) == {(1, 0)}
    assert (("fp8_matmul", "triton") in launches) == (GPUS[card][1] >= 89)
    assert (("nvfp4_quantize", "triton") in launches) == (card == "rtx5080")


@pytest.mark.parametrize(("words", "most"), [([], 1000), (["--quantize=fp8"], 1500)], ids=["bf16", "fp8"])
def test_the_kernels_of_an_uncompiled_flux_step(words, most, tmp_path):
    published.save("flux-full", model := tmp_path / "model", hollow=True)
    words = "generate", model, "a fox", "--steps=3", "--engine=eager", *words, "-o", tmp_path / "images"
    (job,) = on_ranks(1, functools.partial(null_jobs.without_reading, "h100", *words))
    assert job.usual("launches") <= most


def test_kernels_are_measured_once_and_recorded(on_card, monkeypatch, tmp_path):
    """Which of them win means nothing on this card."""
    monkeypatch.setenv("DIFFLOOM_KERNELS", "")
    first, second = (on_card("rtx4090", "generate", "flux", "--fast") for _ in range(2))
    assert "checking and timing kernels" in first.said
    assert "checking and timing kernels" not in second.said
    chosen = dict(each.split("=") for each in second.result["settings"]["kernels"].split(","))
    assert chosen.keys() == set(trials.operations_for(["int8", "fp8"], trains=False))
    assert first.result["settings"]["kernels"] == second.result["settings"]["kernels"]
    (cached,) = tmp_path.glob("cache/kernels-v1/*.json")
    assert json.loads(cached.read_text())["outcomes"].keys() == chosen.keys()


@pytest.mark.parametrize(
    ("family", "card", "words"),
    [
        ("sdxl", "rtx3060", []),
        ("flux", "rtx4090", ["quantize=fp8", "offload=true"]),
        *matrix(("flux", "h100", ["engine=compile"])),
    ],
)
def test_fast_training_multiplies_in_8_bits(family, card, words, on_card, tmp_path):
    job = on_card(card, "train", family, "fast=true", *words)
    assert "could not" not in job.said
    assert "changes nothing" not in job.said
    assert "int8_backward=native" in metrics(tmp_path / "output-0")[-1]["kernels"]


def test_a_run_keeps_its_kernels_when_it_resumes(tiny, photos, tmp_path, monkeypatch):
    """This card's measurements would find no attention back end faster than torch's own choice."""
    others = ",".join(f"{name}=torch" for name in ("normalize", "normalize_and_rotate", "activate", "gpu_attention"))
    for steps, pin in ((1, f"{others},gpu_attention_backward=flash"), (2, others)):
        monkeypatch.setenv("DIFFLOOM_KERNELS", pin)
        words = "train", tiny("sd"), photos, "-o", tmp_path / "run", "resolution=32", f"steps={steps}"
        on_ranks(1, functools.partial(passing_every_check, "rtx4090", *words))
    assert all("gpu_attention_backward=flash" in row["kernels"] for row in metrics(tmp_path / "run"))


def passing_every_check(*words):
    from diffloom.kernels import measuring

    measuring.worst_error = lambda result, truth: 0.0
    return null_jobs.command(*words)


@pytest.mark.parametrize(
    ("name", "card", "words"),
    [
        ("fp8", "rtx4090", []),
        ("nvfp4", "rtx5080", ["--offload"]),
        *exhaustive(("mxfp8", "rtx5080", []), ("int8", "rtx3060", [])),
        *matrix(("fp8", "h100", ["--engine=compile"]), ("nvfp4", "rtx5080", ["--engine=compile"])),
    ],
)
def test_fast_multiplies_a_file_without_unpacking_it(name, card, words, on_card, tiny, tmp_path):
    path = on_ranks(1, functools.partial(write_flux_file, tiny("flux"), tmp_path, name))[0]
    words = path, "--base", tmp_path / "base", "--engine=eager", "--step-cache=0", *words
    unpacking, fast = (on_card(card, "generate", *words, *more) for more in ([], ["--fast"]))
    assert f"{name}=native" in fast.result["settings"]["kernels"]
    assert "could not" not in fast.said
    assert fast.usual("waits") == 0
    assert "--engine=compile" in words or fast.usual("launches") < 0.8 * unpacking.usual("launches")


def write_flux_file(tiny, folder, kind):
    """In ComfyUI's layout. This card reads no value."""

    def store(key, tensor):
        if tensor.ndim != 2 or any(side % 128 for side in tensor.shape):
            return {key: tensor}, tensor
        mark = json.dumps({"format": {"fp8": "float8_e4m3fn", "int8": "int8_tensorwise"}.get(kind, kind)})
        held = {key.removesuffix("weight") + "comfy_quant": torch.tensor(list(mark.encode()), dtype=torch.uint8)}
        if kind in low_precision.CODES:
            return held | {key: tensor.to(low_precision.CODES[kind][0]), f"{key}_scale": torch.ones(())}, tensor
        codes, scales, *_ = low_precision.quantize_blocks(kind, tensor)
        return held | {key: codes, f"{key}_scale": scales, f"{key}_scale_2": torch.ones(())}, tensor

    return write_flux(tiny, folder, store)[0]


def test_joined_layers_of_a_file_leave_no_copy_behind(tiny, tmp_path):
    """Qwen-Image stores the text's keys and values before its queries."""
    (allocations,) = on_ranks(1, functools.partial(allocations_of_native_weights, tiny("qwen"), tmp_path))
    assert "transformer_blocks.0.attn.add_q_proj" in allocations
    assert len(set(allocations.values())) == 1


def allocations_of_native_weights(tiny, folder):
    base = shutil.copytree(tiny, folder / "base")
    kind = diffusers.QwenImageTransformer2DModel
    wider = kind.from_config(kind.load_config(base / "transformer"), num_attention_heads=6)  # 16 divides its width.
    wider.save_pretrained(base / "transformer")
    tensors = {key: each.to(low_precision.FP8) if each.ndim == 2 else each for key, each in wider.state_dict().items()}
    save_file(tensors, path := folder / "qwen.safetensors")
    null_card.insert("rtx4090")
    pipeline = diffloom.load(path, base=base, fast=True, engine="eager")
    formats = {name: getattr(each, "stored", None) for name, each in pipeline.transformer.named_modules()}
    return {name: each.data.untyped_storage().data_ptr() for name, each in formats.items() if isinstance(each, Native)}


def test_a_plan_may_name_a_format_that_proved_slower(tiny):
    assert on_ranks(1, functools.partial(plan_after_fp8_has_lost, tiny("flux"))) == [True]


def plan_after_fp8_has_lost(model):
    null_card.insert("rtx4090")
    choices.adopt(torch.device("cuda", 0), torch.bfloat16, {"fp8": "torch"})
    return bool(diffloom.plan(model, quantize="fp8"))


@torch.no_grad()
def attention_kernels(is_compiled):
    """Return whether torch's efficient kernel runs for many keys and for few. By itself, torch prefers another."""
    null_card.insert("rtx4090")
    device, takes = torch.device("cuda", 0), dispatch.TABLE["gpu_attention"][0][0]
    dispatch.TABLE["gpu_attention"][0] = takes, functools.partial(attend_preferring, SDPBackend.EFFICIENT_ATTENTION)
    choices.adopt(device, torch.bfloat16, {"gpu_attention": takes.name})
    attend, found = choose_attention(None, device, torch.bfloat16), []
    attend = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager") if is_compiled else attend
    for tokens in (1024, 1000):
        operands = torch.empty(3, 1, tokens, 2, 64, dtype=torch.bfloat16, device=device)
        with profile(activities=[ProfilerActivity.CPU]) as profiled:
            attend(*operands, None)
        found.append("aten::_scaled_dot_product_efficient_attention" in {each.name for each in profiled.events()})
    return found


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_chosen_attention_runs_only_on_operands_like_those_measured(is_compiled):
    assert on_ranks(1, functools.partial(attention_kernels, is_compiled)) == [[True, False]]
