"""The bundled video model moves its subjects as the prompt says, and a LoRA teaches it a new motion."""

from pathlib import Path

import numpy as np
import pytest
from clips import clip_prompt
from judge_video import Tracker, asked_bounces, asked_directions

from diffloom.io.hub import BUNDLED
from diffloom.media.videos import frames_in
from support.commands import succeed
from support.stock import load_stock
from support.video import clip_of, distance, drawn

EXAMPLES = Path(__file__).parents[2] / "examples"
ASKED = list(asked_directions())[::5]


def draw(asked, folder, *options):
    words = "generate", "starter-video", *(clip_prompt(*each) for each in asked), "-o", folder, "--seed=0"
    result = succeed(*words, "--batch-size=7", "--steps=25", "--dtype=fp32", *options)
    return [list(frames_in(Path(each["path"]))) for each in result["images"]]


def share_right(clips, asked):
    tracker = Tracker()
    return np.mean([tracker(frames) == each[::2] for frames, each in zip(clips, asked, strict=True)])


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return draw(ASKED, tmp_path_factory.mktemp("out"))


def test_it_follows_its_prompts_and_the_judge_fails_damaged_clips(clips):
    assert share_right(clips, ASKED) >= 0.9
    assert share_right([frames[::-1] for frames in clips], ASKED) == 0
    assert share_right([frames[4:5] * 9 for frames in clips], ASKED) == 0
    assert share_right(clips[4:] + clips[:4], ASKED) == 0, "these have the directions of other subjects"


def test_it_is_a_small_stock_pipeline(tmp_path):
    folder, prompt = BUNDLED["starter-video"], "a fox moving left on a blue background"
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) <= 10**7
    ours = drawn("starter-video", tmp_path, prompt, size=None, frames=None)
    assert distance(ours, clip_of(load_stock(folder), prompt, size=(64, 64))) <= 1


@pytest.mark.matrix
def test_a_lora_gives_a_new_motion_to_other_subjects(tmp_path):
    succeed("train", "starter-video", EXAMPLES / "bounce", "-o", tmp_path / "run", "--config", EXAMPLES / "bounce.yaml")
    asked = asked_bounces()
    assert share_right(draw(asked, tmp_path / "before"), asked) == 0
    assert share_right(draw(asked, tmp_path / "after", "--lora", tmp_path / "run"), asked) >= 0.7
