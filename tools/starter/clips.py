"""The video starter's subjects and motions, and the videos that it is trained on."""

import itertools

import av
from images import BACKGROUNDS, SIDE, compose, held_out_background, prompt_of
from images import SUBJECTS as OF_PICTURES

SUBJECTS = OF_PICTURES[::6]
SIZE, FRAMES, FPS = 32, 9, 8
# A frame's step is one patch of the autoencoder, so a subject is learnt once a motion, not once a pixel.
STEP = 4
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
_MIDDLE, _HALF = (SIDE - SIZE) // 2, FRAMES // 2


def _path(start, *legs):
    """The subject's corner in each frame. A leg is the direction of four frames."""
    steps = (leg for leg in legs for _ in range(_HALF))
    return list(itertools.accumulate(steps, lambda at, by: (at[0] + STEP * by[0], at[1] + STEP * by[1]), initial=start))


def _through_middle(way):
    return _path(tuple(_MIDDLE - _HALF * STEP * each for each in way), way, way)


TAUGHT = {"still": _through_middle((0, 0))} | {name: _through_middle(way) for name, way in DIRECTIONS.items()}
PATHS = TAUGHT | {"bounce": _path((_MIDDLE, 0), DIRECTIONS["down"], DIRECTIONS["up"])}
"""The denoiser never sees a subject turn round. A LoRA teaches it that, from videos of the subjects below."""
BOUNCING = SUBJECTS[::3]


def clip_prompt(subject, background, motion="still"):
    prompt = prompt_of(subject, background)
    return prompt.replace(" on a ", f" moving {motion} on a ") if motion in DIRECTIONS else prompt


def frames_of(glyph, colour, path):
    return [compose(glyph, colour, SIZE, corner) for corner in path]


def write_clip(frames, caption, path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", FPS)  # It loses nothing.
        stream.width, stream.height, stream.pix_fmt = SIDE, SIDE, "bgr0"
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    path.with_suffix(".txt").write_text(caption + "\n")


def training_clips(glyphs):
    """Yield the frames and the caption of each."""
    for subject, background, motion in itertools.product(SUBJECTS, BACKGROUNDS, TAUGHT):
        if background != held_out_background(subject, SUBJECTS):
            frames = frames_of(glyphs[subject], BACKGROUNDS[background], TAUGHT[motion])
            yield frames, clip_prompt(subject, background, motion)


def write_bounces(glyphs, folder):
    folder.mkdir()
    for subject, background in zip(BOUNCING, itertools.cycle(BACKGROUNDS)):
        frames = frames_of(glyphs[subject], BACKGROUNDS[background], PATHS["bounce"])
        write_clip(frames, clip_prompt(subject, background), folder / f"{subject}.mkv")


def draw_for_autoencoder(glyphs, chance):
    """Mostly what the denoiser will generate. The rest moves in other ways, so that new motions can be learnt."""
    glyph, colour = glyphs[chance.choice(SUBJECTS)], chance.choice(list(BACKGROUNDS.values()))
    if chance.random() < 0.55:
        return frames_of(glyph, colour, chance.choice(list(TAUGHT.values())))
    while True:
        start = tuple(chance.randrange(0, SIDE - SIZE + 1, _HALF * STEP) for _ in "xy")
        path = _path(start, *chance.choices([*DIRECTIONS.values(), (0, 0)], k=2))
        if all(0 <= each <= SIDE - SIZE for corner in path for each in corner):
            return frames_of(glyph, colour, path)
