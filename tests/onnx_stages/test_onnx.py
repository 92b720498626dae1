import functools
import json
import shutil

import onnx
import pytest

import diffloom
from diffloom.families import FAMILIES
from diffloom.io import artifacts
from support import jobs
from support.commands import refusal, succeed
from support.marks import matrix
from support.ranks import on_ranks
from support.stock import SIZES, difference, draw, load_stock


def generate(model, output, name, *options):
    size = "{}x{}".format(*SIZES[name])
    return "generate", model, "a red fox", "-o", output, "--seed=1", "--steps=3", f"--size={size}", *options


@pytest.mark.exhaustive
def test_stages_draw_what_stock_draws(family, tiny, adapter, tmp_path):
    options = "--engine=onnx", "--split=stages=2", "--lora", adapter(family), "--attention-slice=3"
    if FAMILIES[family].why_no_onnx:
        assert "cannot be written as ONNX" in refusal(*generate(tiny(family), tmp_path / "out", family, *options))
        return
    succeed(*generate(tiny(family), tmp_path / "out", family, *options))
    expected = draw(load_stock(tiny(family), [(adapter(family), 1)]), size=SIZES[family])
    assert difference(tmp_path / "out" / "00000.png", expected) <= 1
    stages = list(artifacts.folder().glob("*/*.onnx"))
    assert len(stages) == 2
    for path in stages:
        graph = onnx.load(path, load_external_data=False).graph
        assert not {"ScatterND", "ScatterElements"} & {node.op_type for node in graph.node}
        casts = [node.attribute[0].i for node in graph.node if node.op_type == "Cast"]
        assert onnx.TensorProto.DOUBLE not in casts


@pytest.fixture(scope="module")
def exported(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx") / "sd"
    succeed("export", "onnx", tiny("sd"), "--split=stages=4", "--size=40x24", "--opset=11", "-o", folder)
    return folder


def test_the_manifest_describes_the_files(exported):
    manifest, made = json.loads((exported / "diffloom_onnx.json").read_text()), {}
    assert (manifest["version"], len(manifest["stages"])) == (1, 4)
    for number, stage in enumerate(manifest["stages"]):
        model = onnx.load(exported / stage["graph"], load_external_data=False)
        assert [entry.version for entry in model.opset_import] == [11]
        assert {each.external_data[0].value for each in model.graph.initializer} == {stage["weights"]}
        assert all(min(each["shape"]) > 0 for each in (*stage["inputs"], *stage["outputs"]))
        for each in stage["inputs"]:
            if each["from"] is not None:
                assert made[each["name"]]["shape"] == each["shape"]
                assert number in made[each["name"]]["to"]
        made |= {each["name"]: each for each in stage["outputs"]}
    assert any(each["from"] == 0 for each in manifest["stages"][3]["inputs"]), "a skip connection"
    assert made["prediction"]["shape"] == [1, 4, 6, 10]


def test_exported_stages_run(exported, tiny, tmp_path):
    succeed(*generate(tiny("sd"), tmp_path, "sd", "--engine=onnx", "--graphs", exported))
    assert difference(tmp_path / "00000.png", draw(load_stock(tiny("sd")), size=SIZES["sd"])) <= 1
    assert not artifacts.folder().exists()


@pytest.mark.slow
def test_each_rank_runs_its_own_stage(exported, tiny, tmp_path):
    options = {"engine": "onnx", "split": "stages=4", "graphs": str(exported)}
    request = {"prompts": [{"text": "a red fox"}], "size": "40x24", "steps": 3, "seed": 1}
    on_ranks(4, functools.partial(jobs.generate, tiny("sd"), tmp_path, options, request))
    assert difference(tmp_path / "00000.png", draw(load_stock(tiny("sd")), size=SIZES["sd"])) <= 1


def test_stages_that_do_not_belong_are_refused(exported, tiny, tmp_path):
    def message(model, folder, *options):
        return refusal(*generate(model, tmp_path / "out", "sd", "--engine=onnx", "--graphs", folder, *options))

    assert "another model" in message(tiny("sd", seed=1), exported)
    assert "--size 40x24" in message(tiny("sd"), exported, "--size=32")
    assert "4 stage(s) in fp32" in message(tiny("sd"), exported, "--dtype=fp16")
    damaged = shutil.copytree(exported, tmp_path / "damaged")
    (damaged / "stage2.weights").write_bytes(b"")
    assert "stage2.weights is missing or damaged" in message(tiny("sd"), damaged)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "opset"), [("sdxl", 11), ("sana", 13), ("flux", 13), ("flux", 20)])
def test_the_oldest_and_newest_opsets(name, opset, tiny, tmp_path):
    succeed("export", "onnx", tiny(name), "--size=32", f"--opset={opset}", "-o", tmp_path / "stages")
    pipeline = diffloom.load(tiny(name), engine="onnx", graphs=tmp_path / "stages")
    assert difference(draw(pipeline), draw(load_stock(tiny(name)))) <= 1


@pytest.mark.parametrize("name", ["sana", *matrix(("sd",), ("sdxl",), ("flux",))])
def test_fp16_graphs_are_cast_at_the_boundary(name, tiny):
    pipeline, stock = diffloom.load(tiny(name), engine="onnx", dtype="fp16"), load_stock(tiny(name))
    assert difference(draw(pipeline), draw(stock)) <= 4
    (described,) = (json.loads(path.read_text()) for path in artifacts.folder().glob("*/stage.json"))
    assert described["outputs"][0]["dtype"] == "float16"
    assert difference(draw(pipeline, size=(64, 32)), draw(stock, size=(64, 32))) <= 4


@pytest.mark.parametrize(
    ("option", "remedy"),
    [
        ("--provider=ipu", "CPUExecutionProvider"),
        ("--dtype=bf16", "fp32 or fp16"),
        ("--fast", "--engine eager"),
        ("--device=cuda", "--provider"),
    ],
)
def test_what_graphs_cannot_do_is_refused(option, remedy, tiny, tmp_path):
    assert remedy in refusal(*generate(tiny("sd"), tmp_path, "sd", "--engine=onnx", option))


@pytest.mark.parametrize(
    ("option", "remedy"), [("--split=tensor=2", "stages=2"), ("--opset=9", "11 to 20"), ("--size=33", "32x32")]
)
def test_an_impossible_export_leaves_nothing(option, remedy, tiny, tmp_path):
    assert remedy in refusal("export", "onnx", tiny("sd"), "-o", tmp_path / "out", option)
    assert not (tmp_path / "out").exists()
