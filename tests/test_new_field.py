"""A new request field needs two files: the schema, and the family that uses it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import diffloom
from support.stock import difference, draw, load_stock

EDITS = {
    "generation/request.py": (
        "    guidance: Guidance = None\n",
        '    eta: Annotated[float | None, PipelineOption("The noise that DDIM adds.", ge=0, le=1)] = None\n',
    ),
    "families/shared/unet.py": ("call_names=spec.CALL_NAMES | {", '"eta": "eta", '),
}


@pytest.mark.slow
def test_a_field_added_in_two_files_works_everywhere(tiny, tmp_path):
    package = shutil.copytree(Path(diffloom.__file__).parent, tmp_path / "src" / "diffloom")
    for name, (anchor, addition) in EDITS.items():
        source = (package / name).read_text()
        assert source.count(anchor) == 1
        (package / name).write_text(source.replace(anchor, anchor + addition))
    tests = Path(__file__).parent
    done = subprocess.run(
        [sys.executable, "-m", "support.new_field", tiny("sd"), tiny("flux"), tmp_path / "out"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(package.parent), str(tests)])},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])

    stock = load_stock(tiny("sd"))
    expected = draw(stock, eta=0.7)
    assert difference(draw(stock), expected) > 2
    assert found["images"].keys() == {"flag", "keyword", "like", "http", "remote"}
    for way, path in found["images"].items():
        assert difference(path, expected) <= 1, way
        assert found["records"][way] == 0.7, way
    assert "--eta is 2.0; give a number from 0 to 1" in found["out of range"]
    assert "FLUX.1 does not take --eta" in found["other family"]
