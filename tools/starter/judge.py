"""Count the images in which the starter generates both the subject and the background that were asked for.

python tools/starter/judge.py [-o DIR] [OPTIONS OF `diffloom generate`]

Each subject is generated on two backgrounds that it was trained on, and on the one that it was not.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from images import BACKGROUNDS, SIDE, SIZES, SUBJECTS, held_out_background, prompt_of
from PIL import Image

THUMBNAILS = Path(__file__).with_name("thumbnails.png")
_CELL = max(SIZES) // 2
# A real emoji must account for this share of all that is not background, so a blob is no subject.
_LEAST_EXPLAINED = 0.6
_FARTHEST_COLOUR = 60


def write_thumbnails(glyphs):
    strip = Image.new("RGBA", (_CELL * len(SUBJECTS), _CELL))
    for index, subject in enumerate(SUBJECTS):
        strip.paste(glyphs[subject].resize((_CELL, _CELL), Image.Resampling.LANCZOS), (index * _CELL, 0))
    strip.save(THUMBNAILS, optimize=True)


def _tensor(image):
    return torch.from_numpy(np.array(image, np.float32)).movedim(-1, 0)


class Judge:
    """Slides every real emoji over an image at half size. Nothing in it is learnt."""

    def __init__(self, sizes=SIZES):
        with Image.open(THUMBNAILS) as strip:
            cells = [strip.crop((index * _CELL, 0, (index + 1) * _CELL, _CELL)) for index in range(len(SUBJECTS))]
        self._templates = [torch.stack([_tensor(cell.resize((size // 2,) * 2)) for cell in cells]) for size in sizes]

    def __call__(self, image):
        """The subject and the background that an image shows. Either is None if it is no known one."""
        return self.find(image)[:2]

    def find(self, image):
        """The same, and the corner of the best match."""
        pixels = _tensor(image.convert("RGB").resize((SIDE // 2,) * 2, Image.Resampling.BOX))
        rim = torch.cat([pixels[:, [0, -1]].flatten(1), pixels[:, :, [0, -1]].flatten(1)], 1)
        colour = rim.median(1).values[:, None, None]
        ink, matches = pixels - colour, []
        for template in self._templates:
            expected = (template[:, :3] - colour) * template[:, 3:] / 255
            gains = 2 * F.conv2d(ink, expected) - expected.square().sum((1, 2, 3))[:, None, None]
            matches.append((gains.max().item(), *map(int, torch.unravel_index(gains.argmax(), gains.shape))))
        gain, index, row, column = max(matches)
        distance, background = min(
            (torch.dist(colour.flatten(), torch.tensor(rgb)), name) for name, rgb in BACKGROUNDS.items()
        )
        subject = SUBJECTS[index] if gain >= _LEAST_EXPLAINED * max(1, ink.square().sum()) else None
        return subject, background if distance <= _FARTHEST_COLOUR else None, (2 * column, 2 * row)


def asked_pairs():
    names = list(BACKGROUNDS)
    for subject in SUBJECTS:
        unseen = names.index(held_out_background(subject))
        yield from ((subject, names[(unseen + offset) % len(names)]) for offset in (0, 1, 3))


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--model", default="starter")
@click.option("-o", "--output", help="Keep the images here.")
@click.argument("options", nargs=-1)
def main(model, output, options):
    pairs, judge = list(asked_pairs()), Judge()
    with tempfile.TemporaryDirectory() as scratch:
        words = ["generate", model, *(prompt_of(*pair) for pair in pairs), "-o", output or scratch, "--json"]
        command = [sys.executable, "-m", "diffloom", *words, "--seed=0", "--batch-size=20", *options]
        images = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["images"]
        verdicts = {pair: judge(Image.open(image["path"])) for pair, image in zip(pairs, images, strict=True)}
    for pair, verdict in verdicts.items():
        if pair != verdict:
            print(f"{prompt_of(*pair)}: saw {verdict[0] or 'no known subject'} on {verdict[1] or 'no known colour'}")
    unseen = [pair for pair in pairs if pair[1] == held_out_background(pair[0])]
    for title, group in (("all pairs", pairs), ("pairs left out of training", unseen)):
        right = sum(pair == verdicts[pair] for pair in group)
        print(f"{title}: {right} of {len(group)} right, {right / len(group):.1%}")


if __name__ == "__main__":
    main()
