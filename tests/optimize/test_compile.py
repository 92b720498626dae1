import copy
import json

import pytest
import torch

import diffloom
from diffloom.io import artifacts
from diffloom.io.pictures import read_record
from diffloom.io.storage import sha256_of, write_json
from diffloom.optimize import compile as compiled
from support import jobs
from support.commands import succeed
from support.marks import exhaustive
from support.stock import denoiser_of, difference, draw, load_stock


def set_timing(eager, compiled):
    for folder in artifacts.folder().glob("block-*"):
        write_json(folder / "timing.json", {"eager": eager, "compiled": compiled})
        checksums = json.loads((folder / ".checksums.json").read_text())
        write_json(folder / ".checksums.json", checksums | {"timing.json": sha256_of(folder / "timing.json")})


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive(("sana",), ("sd",), ("flux",)))
def test_one_compilation_serves_other_weights_prompts_and_loads(name, tiny, adapter, monkeypatch, tmp_path):
    pipeline = diffloom.load(tiny(name), dtype="fp32", engine="compile")
    assert difference(draw(pipeline), draw(load_stock(tiny(name)))) <= 1

    monkeypatch.delattr(torch.export, "export")
    answers, answer = [], compiled._Block.answer
    monkeypatch.setattr(compiled._Block, "answer", lambda *call: answers.append(1) or answer(*call))
    model, prompt = tiny(name, seed=1), "a much longer prompt, about a small grey owl"
    expected = draw(load_stock(model, [(adapter(name), 1)]), prompt)
    for timing, is_used in (((2, 1), True), ((1, 2), False)):
        set_timing(*timing)
        answers.clear()
        automatic = diffloom.load(model, dtype="fp32")
        automatic.load_lora_weights(adapter(name))
        assert difference(draw(automatic, prompt), expected) <= 1
        assert bool(answers) == is_used
        output = tmp_path / str(is_used)
        succeed("generate", model, "a fox", "--size=32", "--steps=1", "--dtype=fp32", "-o", output)
        assert read_record(output / "00000.png")["engine"] == ("compile" if is_used else "eager")

    files = {"first": adapter(name), "second": adapter(name, seed=1, dora=True)}
    ours, eager = (
        jobs.switch_adapters(model, (32, 32), files, [[0.5], [1.0]], engine=engine) for engine in ("compile", "eager")
    )
    assert (difference(ours[0][0], eager[0][0]) <= 1, ours[1]) == (True, True)
    assert difference(draw(copy.deepcopy(pipeline)), draw(pipeline)) == 0

    for options in ({"quantize": "int8"}, {"offload": True, "step_cache": 100, "attention_slice": 2}):
        eager, ours = (diffloom.load(model, dtype="fp32", engine=each, **options) for each in ("eager", "compile"))
        assert difference(draw(ours), draw(eager)) <= (8 if "quantize" in options else 1)

    block = next(each for each in denoiser_of(pipeline).modules() if hasattr(each, "ff"))
    block.ff.register_forward_hook(lambda *call: None)
    with pytest.raises(diffloom.DiffloomError, match="hooks"):
        draw(pipeline)


def test_the_default_engine_never_compiles(tiny):
    draw(diffloom.load(tiny("sana")), steps=1)
    assert not artifacts.folder().exists()
