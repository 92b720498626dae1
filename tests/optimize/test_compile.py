"""The engine that accelerators compile with. Every graph is made with `fullgraph=True`."""

import functools

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch._inductor.compile_fx import compile_fx

import diffloom
from diffloom.options import Split
from support.commands import succeed
from support.compiling import counting_graphs, draw_prompts, draw_with_adapters, train_counting
from support.marks import matrix
from support.ranks import on_ranks
from support.runs import SMALL, losses, train
from support.stock import SIZES, denoiser_of, difference, draw, load_stock

pytestmark = pytest.mark.slow
# A UNet has a kind of block for each width.
KINDS = {"sd": 2, "sdxl": 1, "sana": 1, "flux": 2, "zimage": 2, "klein": 2, "qwen": 1, "krea": 1}


def another_adapter(path, folder):
    """Of another rank, and on fewer layers."""
    tensors = {key: each for key, each in load_file(path).items() if ".to_v." in key or ".to_out." in key}
    tensors = {key: (each.repeat(3, 1) if "lora_A" in key else each.repeat(1, 3) / 4) for key, each in tensors.items()}
    save_file(tensors, folder / "another.safetensors")
    return folder / "another.safetensors"


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *(("sd", None), ("qwen", None), ("flux", "sequence=2")),
        *matrix(("flux", "tensor=2"), ("sana", "sequence=2"), ("sd", "tensor=2"), ("sdxl", "tensor=2")),
        *matrix(("sana", "tensor=2"), *((name, None) for name in ("sdxl", "sana", "flux", "klein", "krea"))),
        *matrix(("klein", "tensor=2"), ("qwen", "sequence=2"), ("krea", "sequence=2")),
    ],
)
@pytest.mark.exhaustive
def test_each_kind_of_block_compiles_once_and_once_for_all_adapters(name, split, tiny, adapter, tmp_path):
    adapters = [(adapter(name), 0.7), (another_adapter(adapter(name, seed=1), tmp_path), -1.5)]
    work = functools.partial(draw_with_adapters, tiny(name), SIZES[name], adapters, split=split)
    images, graphs = zip(*(on_ranks(Split.parse(split).ranks, work)[0] if split else work()), strict=True)
    usual = KINDS[name], 2 * KINDS[name]
    plain, adapted = {"qwen": (3, 5), "krea": (2, 3)}.get(name, usual) if split == "sequence=2" else usual
    assert graphs == (plain, plain, adapted, adapted)
    expected = [
        draw(load_stock(tiny(name), adapters[:count]), size=SIZES[name], steps=2) for count in range(len(adapters) + 1)
    ]
    assert max(map(difference, (images[0], *images[2:]), expected)) <= 1 < difference(*expected[1:])


@pytest.mark.parametrize("split", [None, *matrix(("tensor=2",), ("sequence=2",))])
def test_z_image_compiles_once_with_a_mask_and_once_without(split, tiny):
    """It needs a mask when the branches' prompts differ by 32 tokens or more."""
    prompts = "a fox", "a small grey owl " * 3, "snow", "a small grey owl " * 9
    work = functools.partial(draw_prompts, tiny("zimage"), prompts, split=split)
    images, graphs = zip(*(on_ranks(2, work)[0] if split else work()), strict=True)
    assert graphs[1] == graphs[2] == graphs[3] <= 5
    stock = load_stock(tiny("zimage"))
    assert max(difference(image, draw(stock, text, steps=2)) for image, text in zip(images, prompts, strict=True)) <= 1


def test_q_k_and_v_are_one_product_and_the_weights_stay_whole(tiny, tmp_path):
    with counting_graphs() as graphs:
        pipeline = diffloom.load(tiny("flux"), dtype="fp32", engine="compile")
        expected = draw(pipeline)
    products = [sum(node.target is torch.ops.diffloom.linear for node in each.graph.nodes) for each in graphs]
    assert products == [14 - 4, 6 - 2]
    pipeline.save_pretrained(tmp_path / "saved")
    assert difference(draw(load_stock(tmp_path / "saved")), expected) <= 1


def test_a_prompt_of_more_windows_does_not_compile_again(tiny):
    with counting_graphs() as graphs:
        ours, eager = (
            diffloom.load(tiny("sdxl"), dtype="fp32", prompt_syntax="a1111", engine=each)
            for each in ("compile", "eager")
        )
        assert max(difference(draw(ours, text), draw(eager, text)) for text in ("a fox", "a fox BREAK in snow")) <= 1
    assert len(graphs) == 1


@pytest.mark.parametrize("options", [{"quantize": "int8", "offload": True}, {"quantize": "fp8"}], ids=str)
def test_quantized_blocks_compile(options, tiny, monkeypatch):
    for module in ("assembly.pipeline", "generation.loading"):
        monkeypatch.setattr(f"diffloom.{module}.quantized_matmuls", lambda device: ("int8", "fp8"))
    with counting_graphs() as graphs:
        image = draw(diffloom.load(tiny("flux"), dtype="fp32", engine="compile", **options))
    product = "_int_mm" if options["quantize"] == "int8" else "_scaled_mm"
    assert [product in each.code for each in graphs] == [True, True]
    assert 0 < difference(image, draw(load_stock(tiny("flux")))) <= 4


def test_what_a_graph_cannot_hold_is_said(tiny, adapter, caplog):
    with counting_graphs():
        pipeline = diffloom.load(tiny("sana"), dtype="fp32", engine="compile")
        pipeline.load_lora_weights(dora := adapter("sana", seed=1, dora=True))
        assert difference(draw(pipeline), draw(load_stock(tiny("sana"), [(dora, 1)]))) <= 1
        assert "blocks run uncompiled" in caplog.text
        denoiser_of(pipeline).transformer_blocks[0].ff.register_forward_hook(lambda *call: None)
        with pytest.raises(diffloom.DiffloomError, match="hooks"):
            draw(pipeline)


def test_a_compiler_that_fails_ends_only_a_job_that_asked_for_it(tiny, tmp_path, monkeypatch, caplog):
    def broken(graph, inputs):
        raise RuntimeError("no Triton")

    monkeypatch.setattr("diffloom.planning.hardware.has_compiler", lambda device: True)
    monkeypatch.setattr("diffloom.planning.generation_costs.COMPILING_SECONDS", -1)
    with counting_graphs(broken) as graphs:
        with pytest.raises(diffloom.DiffloomError, match="could not compile"):
            draw(diffloom.load(tiny("sana"), engine="compile"))
        words = "a red fox", "--size=32", "--steps=3", "--seed=1", "--dtype=fp32", "--max-memory=8GiB"
        assert succeed("generate", tiny("sana"), *words, "-o", tmp_path)["settings"]["engine"] == "eager"
    assert len(graphs) == 2
    assert difference(tmp_path / "00000.png", draw(load_stock(tiny("sana")))) <= 1


@pytest.mark.parametrize(
    ("name", "ranks", "more"),
    [
        ("flux", 1, {"offload": True}),
        *matrix(("sd", 1, {"quantize": "int8", "gradient_checkpointing": True}), ("sdxl", 2, {})),
        *matrix(("sana", 2, {"parallel": "fsdp", "method": "full", "lr": 1e-4, "gradient_checkpointing": True})),
        *matrix(*((name, 1, {"offload": True}) for name in ("zimage", "klein", "qwen", "krea"))),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_a_compiled_run_has_the_same_losses(name, ranks, more, tiny, photos, tmp_path):
    settings = SMALL | {"steps": 3, "lr": 1e-3} | more
    graphs = on_ranks(ranks, functools.partial(train_counting, tiny(name), photos, tmp_path / "compiled", **settings))[
        0
    ]
    train(tiny(name), photos, tmp_path / "eager", **settings | {"parallel": "ddp"})
    assert losses(tmp_path / "compiled") == pytest.approx(losses(tmp_path / "eager"), rel=1e-4)
    assert graphs >= KINDS[name]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["flux", "zimage"])
def test_inductor_draws_the_same(name, tiny, adapter):
    with counting_graphs(compile_fx):
        pipeline = diffloom.load(tiny(name), dtype="fp32", engine="compile", offload=True)
        pipeline.load_lora_weights(adapter(name))
        assert difference(draw(pipeline), draw(load_stock(tiny(name), [(adapter(name), 1)]))) <= 1
