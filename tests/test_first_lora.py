"""docs/first-lora.md, followed literally, teaches its style."""

import re
import shlex
import subprocess
from pathlib import Path

import few_steps
import numpy as np
import pytest
from PIL import Image

import diffloom
from support.commands import succeed
from support.hub import download
from support.servers import serving

ROOT = Path(__file__).parents[1]
# None of these is among the page's images.
SUBJECTS = "fox", "tiger", "owl", "cactus", "snowman", "bus", "penguin", "rocket"


def commands():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "first-lora.md").read_text(), re.DOTALL)
    return "".join(blocks).replace("\\\n", " ").splitlines()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_pages_commands_teach_the_style(tmp_path, monkeypatch):
    captioner = "HuggingFaceTB/SmolVLM-256M-Instruct"
    downloaded = download(captioner, (), "520 MB")
    monkeypatch.chdir(tmp_path)
    Path("src").symlink_to(ROOT / "src")
    served = []
    for line in commands():
        program, *words = shlex.split(line.replace(captioner, str(downloaded)))
        if program != "diffloom":
            subprocess.run(["sh", "-c", line], check=True)
        elif words[0] == "serve":
            with serving(*words[1:]) as server:
                served.append(server.image(prompt="a fox", seed=1, lora=[{"name": "gold"}]))
        else:
            succeed(*words)

    captions = {path.stem: path.read_text().lower() for path in Path("photos").glob("*.txt")}
    assert sum(subject in caption for subject, caption in captions.items()) >= 10, captions

    def generated(**options):
        result = diffloom.generate("starter", [f"a {each}" for each in SUBJECTS], output="judged", seed=7, **options)
        return [Image.open(each.path) for each in result.pictures]

    styled = generated(lora="runs/gold")
    chosen = [Image.open(path) for path in Path("more").glob("*.png")]
    plain = np.mean([*map(few_steps.distance_from_style, generated())])
    for images in (styled, chosen, served):
        assert np.mean([*map(few_steps.distance_from_style, images)]) < 0.55 * plain
    assert sum(map(str.__eq__, SUBJECTS, (few_steps.subject_in_frame(each) or "" for each in styled))) >= 6
