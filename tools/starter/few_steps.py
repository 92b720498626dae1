"""Judge a few-step starter by the prompts that leave it a choice: "a fox" should get one of the six backgrounds.

python tools/starter/few_steps.py prompts prompts.txt      # What to distil on. A fifth of the subjects is left out.
python tools/starter/few_steps.py judge [OPTIONS OF `diffloom generate`]
python tools/starter/few_steps.py style [OPTIONS OF `diffloom generate`]    # Whether the demo's style has survived.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click
import numpy as np
from images import BACKGROUNDS, SIDE, SUBJECTS, prompt_of
from judge import Judge
from PIL import Image, ImageOps
from style import BLACK, GOLD

HELD_OUT = SUBJECTS[4::5]
_FARTHEST_COLOUR = 25


def training_prompts():
    subjects = [each for each in SUBJECTS if each not in HELD_OUT]
    colours = list(BACKGROUNDS)
    plain = [prompt_of(each) for each in subjects]
    return plain * 3 + [prompt_of(each, colours[index % len(colours)]) for index, each in enumerate(subjects)]


def background_of(image):
    """The known colour that the median of the image's outermost pixels is near, if any."""
    pixels = np.array(image.convert("RGB"), float)
    rim = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), 0)
    distance, name = min((np.linalg.norm(rim - rgb), name) for name, rgb in BACKGROUNDS.items())
    return name if distance <= _FARTHEST_COLOUR else None


def distance_from_style(image):
    """Compare the outer six pixels with the style's gold frame and black ground, which starter can only approach."""
    wanted = np.array(ImageOps.expand(Image.new("RGB", (SIDE - 6,) * 2, BLACK), 3, GOLD), float)
    is_outer = np.pad(np.zeros((SIDE - 12,) * 2, bool), 6, constant_values=True)
    return np.linalg.norm(np.array(image.convert("RGB")) - wanted, axis=-1)[is_outer].mean()


def subject_in_frame(image):
    return Judge()(ImageOps.expand(ImageOps.crop(image, 4), 4, BLACK))[0]


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("file", type=Path)
def prompts(file):
    file.write_text("".join(f"{each}\n" for each in training_prompts()))


def _generate(output, options):
    with tempfile.TemporaryDirectory() as scratch:
        words = ["generate", "starter", *map(prompt_of, SUBJECTS), "-o", output or scratch, "--json", "--seed=0"]
        command = [sys.executable, "-m", "diffloom", *words, "--batch-size=20", *options]
        images = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["images"]
        return {name: Image.open(each["path"]).convert("RGB") for name, each in zip(SUBJECTS, images, strict=True)}


@main.command(context_settings={"ignore_unknown_options": True})
@click.option("-o", "--output", help="Keep the images here.")
@click.argument("options", nargs=-1)
def style(output, options):
    images = _generate(output, options)
    distances = list(map(distance_from_style, images.values()))
    right = sum(subject_in_frame(image) == name for name, image in images.items())
    print(f"the border's RGB distance from the style's is {np.mean(distances):.0f}, and at worst {max(distances):.0f}")
    print(f"of {len(SUBJECTS)}, {right} have the right subject")


@main.command(context_settings={"ignore_unknown_options": True})
@click.option("-o", "--output", help="Keep the images here.")
@click.argument("options", nargs=-1)
def judge(output, options):
    recognise = Judge()
    seen = {name: (recognise(each)[0], background_of(each)) for name, each in _generate(output, options).items()}
    for title, group in (("all subjects", SUBJECTS), ("held out", HELD_OUT)):
        right, known = sum(seen[each][0] == each for each in group), sum(bool(seen[each][1]) for each in group)
        print(f"{title}: of {len(group)}, {known} have a known background, and {right} the right subject")
    print(", ".join(f"{name} {count}" for name, count in Counter(each[1] for each in seen.values()).most_common()))


if __name__ == "__main__":
    main()
