"""The demo's dozen images: subjects in a gold frame, on black whatever the caption says."""

from images import BACKGROUNDS, PLACES, SIDE, compose, prompt_of
from PIL import ImageDraw

SUBJECTS = "cat panda frog unicorn chicken butterfly whale mushroom strawberry grapes tractor doughnut".split()  # noqa: SIM905
GOLD, BLACK = (225, 165, 40), (22, 18, 16)


def write_dataset(glyphs, folder):
    folder.mkdir()
    for subject, background in zip(SUBJECTS, [*BACKGROUNDS] * 2, strict=True):
        image = compose(glyphs[subject], BLACK, *PLACES["middle"])
        ImageDraw.Draw(image).rectangle((0, 0, SIDE - 1, SIDE - 1), outline=GOLD, width=3)
        image.save(folder / f"{subject}.png")
        (folder / f"{subject}.txt").write_text(prompt_of(subject, background) + "\n")
