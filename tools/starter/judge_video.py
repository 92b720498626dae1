"""Count the videos in which the video starter shows the subject that was asked for, moving as it was asked.

python tools/starter/judge_video.py directions [-o DIR] [OPTIONS OF `diffloom generate`]
python tools/starter/judge_video.py bounce --lora RUN [-o DIR] [OPTIONS OF `diffloom generate`]
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click
import numpy as np
from clips import BOUNCING, DIRECTIONS, PATHS, SIZE, SUBJECTS, clip_prompt
from images import BACKGROUNDS, held_out_background
from judge import Judge

from diffloom.media.videos import frames_in

# In pixels, as the mean over a video's frames. Any two of the paths differ by more than twice this.
_FARTHEST = 3


class Tracker:
    """Finds the best of the 100 real emoji in every frame, and compares its places with each known path."""

    def __init__(self):
        self._judge = Judge(sizes=(SIZE,))

    def __call__(self, frames):
        """The subject that most frames show, and its motion. Either is None if it is no known one."""
        subjects, _, corners = zip(*map(self._judge.find, frames), strict=True)
        subject, count = Counter(subjects).most_common(1)[0]
        distances = {name: np.linalg.norm(np.subtract(corners, path), axis=1).mean() for name, path in PATHS.items()}
        motion = min(distances, key=distances.get)
        return subject if count > len(subjects) / 2 else None, motion if distances[motion] <= _FARTHEST else None


def asked_directions():
    """Each subject in each direction. Half of these are on the background that it never had in training."""
    names = list(BACKGROUNDS)
    for subject in SUBJECTS:
        unseen = names.index(held_out_background(subject, SUBJECTS))
        for offset, direction in zip((0, 1, 0, 3), DIRECTIONS, strict=True):
            yield subject, names[(unseen + offset) % len(names)], direction


def asked_bounces():
    """The subjects that are not in the LoRA's videos. Without it, such a prompt leaves them still."""
    names = list(BACKGROUNDS)
    return [(each, names[index % len(names)], "bounce") for index, each in enumerate(SUBJECTS) if each not in BOUNCING]


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("trial", type=click.Choice(["directions", "bounce"]))
@click.option("--model", default="starter-video")
@click.option("-o", "--output", help="Keep the videos here.")
@click.argument("options", nargs=-1)
def main(trial, model, output, options):
    asked, tracker = list(asked_directions() if trial == "directions" else asked_bounces()), Tracker()
    with tempfile.TemporaryDirectory() as scratch:
        words = ["generate", model, *(clip_prompt(*each) for each in asked), "-o", output or scratch, "--json"]
        command = [sys.executable, "-m", "diffloom", *words, "--seed=0", "--batch-size=8", *options]
        generated = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["images"]
        verdicts = [tracker(frames_in(Path(each["path"]))) for each in generated]
    wrong = [(each, seen) for each, seen in zip(asked, verdicts, strict=True) if each[::2] != seen]
    for each, (subject, motion) in wrong:
        print(f"{clip_prompt(*each)}: saw {subject or 'no known subject'}, {motion or 'on no known path'}")
    print(f"{len(asked) - len(wrong)} of {len(asked)} right, {1 - len(wrong) / len(asked):.1%}")


if __name__ == "__main__":
    main()
