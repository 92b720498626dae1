"""Cutting a video into the windows that are trained on, at a model's frame rate."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from PIL import Image

from diffloom.data import decoding
from diffloom.data.files import File
from diffloom.errors import InputError

RARER_SUFFIXES = (
    *(".flv", ".f4v", ".wmv", ".asf", ".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts"),
    *(".3gp", ".3g2", ".ogv", ".mxf", ".dv", ".qt", ".divx"),
)
"""These are passed over with `data.display=false`, so that a run that began without them keeps its data."""
SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", *RARER_SUFFIXES)
MOST_WINDOWS = 64
"""The default limit, which keeps one film from outweighing a whole dataset."""
# Times are rounded in many files, so a frame counts from a quarter of a tick before its own.
_EARLY = 0.25

Window = TypeVar("Window")


@dataclass(frozen=True)
class Playback:
    """How a video's frames are taken."""

    fps: float
    display: bool = True
    """Whether they are read as a player shows them, rather than as they are stored."""
    times: tuple[float, ...] = ()
    """The starts of the very frames to take, if another trainer's dataset file has chosen them."""


def usual_frames(native: int | None) -> tuple[int, int]:
    """Return the default lengths to train on. Longer ones need more memory than most GPUs have."""
    return 1, min(33, native or 33)


def is_video_file(file: object, *, display: bool = True) -> bool:
    """Return whether the file is a video or an animated image."""
    if not isinstance(file, File):
        return False
    name = file.name.lower()
    if name.endswith(SUFFIXES):
        return True
    if file.size is not None:
        return False
    if name.endswith(".gif") or (display and name.endswith(decoding.ANIMATIONS)):
        # The check of still images says what is wrong with a damaged file.
        with suppress(Exception), Image.open(file.path, formats=["GIF", "WEBP", "PNG", "AVIF"]) as image:
            return getattr(image, "is_animated", False)
    return False


def _at_rate(file: File, playback: Playback, tick: int = 0) -> Iterator[decoding.Frame]:
    """Yield the frame that is showing at each tick from this one, so that a variable rate keeps its speed."""
    fps = playback.fps
    frames = decoding.frames_of(file, tick / fps) if playback.display else decoding.stored_frames_of(file)
    for frame, following in itertools.pairwise(itertools.chain(frames, [None])):
        assert frame
        end = following.start if following else frame.end
        while (tick + _EARLY) / fps < end:
            yield frame
            tick += 1


def _at_times(file: File, times: Sequence[float]) -> Iterator[decoding.Frame]:
    waiting = deque(times)
    for frame in decoding.frames_of(file, times[0]):
        while waiting and waiting[0] <= frame.start + 1e-4:
            waiting.popleft()
            yield frame


def window(file: File, playback: Playback, start: int, count: int) -> Iterator[Image.Image]:
    """Yield `count` frames from the one numbered `start`."""
    frames = _at_times(file, playback.times) if playback.times else _at_rate(file, playback, start)
    for number in range(start, start + count):
        frame = next(frames, None)
        if frame is None:
            raise InputError(f"{file.name} is damaged at {number / playback.fps:.1f} s; cut that part out")
        yield frame.image()


def measure(file: File, playback: Playback, lengths: Sequence[int]) -> tuple[tuple[int, int], int]:
    """Return a video's size, and the longest of the lengths that it fills. Only stills count as one frame."""
    wanted = sorted(set(lengths) - {1}) or [1]
    sizes = [frame.size for frame in itertools.islice(_at_rate(file, playback), wanted[-1])]
    if len(sizes) < wanted[0]:
        raise InputError(
            f"{file.name} has {len(sizes)} frame(s) at {playback.fps} a second, "
            f"but data.frames asks for {wanted[0]} or more"
        )
    return sizes[0], max(length for length in wanted if length <= len(sizes))


def _seconds(file: File) -> float:
    last = deque(decoding.frames_of(file, after=math.inf), maxlen=1)
    if not last:
        raise InputError(f"{file.name} is damaged at its end; cut that part out")
    return last[0].end


def window_starts(file: File, fps: int, length: int, most: int | None) -> tuple[int, ...]:
    """Return the first frame of each window. They do not overlap, and a limited number is spread over the video."""
    if most == 1:
        return (0,)
    filled = math.ceil(_seconds(file) * fps - _EARLY) // length
    return tuple(spread(range(0, max(1, filled) * length, length), most or MOST_WINDOWS))


def spread(windows: Sequence[Window], most: int | None) -> Sequence[Window]:
    """Return at most `most` of the windows, evenly spaced from the first to the last."""
    if most is None or len(windows) <= most:
        return windows
    return [windows[index * (len(windows) - 1) // max(1, most - 1)] for index in range(most)]


def spaced_frames(file: File, count: int) -> list[Image.Image]:
    """Return up to `count` different frames from the start to the end."""
    seconds = _seconds(file)
    chosen = {}
    for index in range(count):
        time = seconds * index / max(1, count - 1)
        for frame in deque(_until(decoding.frames_of(file, time), time), maxlen=1):
            chosen[frame.start] = frame.image()
    return list(chosen.values())


def _until(frames: Iterator[decoding.Frame], time: float) -> Iterator[decoding.Frame]:
    return itertools.takewhile(lambda frame: frame.start <= time, frames)
