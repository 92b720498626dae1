"""Cutting a video into training windows, which are runs of frames at the model's frame rate."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, TypeVar

from PIL import Image

from diffloom.data import decoding
from diffloom.data.files import File
from diffloom.errors import InputError

RARER_SUFFIXES = (
    ".flv", ".f4v", ".wmv", ".asf", ".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts",
    ".3gp", ".3g2", ".ogv", ".mxf", ".dv", ".qt", ".divx",
)  # fmt: skip
"""The video formats that `data.display=false` skips, so that a run that began without them keeps its dataset."""
SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", *RARER_SUFFIXES)
MAX_WINDOWS = 64
"""The default limit on one video's windows, which keeps a long film from outweighing the rest of a dataset."""
# Many files round their timestamps, so each output frame is sampled a quarter of a frame late.
_SAMPLING_OFFSET = 0.25

Window = TypeVar("Window")


@dataclass(frozen=True)
class Playback:
    """The options for reading a video: the frame rate, whether to show frames as a player does, and which frames."""

    fps: float
    display: bool = True
    """Whether frames are read as a player shows them, rather than as they are stored."""
    times: tuple[float, ...] = ()
    """The start times of the exact frames to read, if another trainer's dataset file has chosen them."""


class WindowRule(Protocol):
    """Another trainer's way to cut a video into training windows, which replaces `window_starts`."""

    def windows(
        self, file: File, lengths: Sequence[int], fps: int, limit: int | None
    ) -> tuple[tuple[int, int], list[Playback]]:
        """Return a video's size and its windows, given the run's frame counts, frame rate and limit on windows."""


def usual_frames(native: int | None) -> tuple[int, int]:
    """Return the default frame counts to train on. Longer windows need more memory than most GPUs have."""
    return 1, min(33, native or 33)


def has_video_suffix(name: str) -> bool:
    """Return whether a file's name has the extension of a video format."""
    return name.lower().endswith(SUFFIXES)


def is_video_file(file: File, *, display: bool = True) -> bool:
    """Return whether the file is a video or an animated image."""
    may_be_animated = file.suffix == ".gif" or (display and file.suffix in decoding.ANIMATIONS)
    if may_be_animated and file.size is None:
        # A damaged file counts as a still image, whose check then says what is wrong with it.
        with suppress(Exception), Image.open(file.path, formats=["GIF", "WEBP", "PNG", "AVIF"]) as image:
            return getattr(image, "is_animated", False)
    return has_video_suffix(file.name)


def _at_rate(file: File, playback: Playback, tick: int = 0) -> Iterator[decoding.Frame]:
    """Yield a video's frames at the frame rate `playback.fps`, repeating or skipping frames as needed.

    `tick` is the index, at that rate, of the first frame to yield.
    """
    fps = playback.fps
    frames = decoding.frames_of(file, tick / fps) if playback.display else decoding.stored_frames_of(file)
    for frame, following in itertools.pairwise(itertools.chain(frames, [None])):
        assert frame
        end = following.start if following else frame.end
        while (tick + _SAMPLING_OFFSET) / fps < end:
            yield frame
            tick += 1


def _at_times(file: File, times: Sequence[float]) -> Iterator[decoding.Frame]:
    """Yield the frames that start at these ascending times."""
    waiting = deque(times)
    for frame in decoding.frames_of(file, times[0]):
        while waiting and waiting[0] <= frame.start + 1e-4:
            waiting.popleft()
            yield frame


def read_window(file: File, playback: Playback, start: int, count: int) -> Iterator[Image.Image]:
    """Yield `count` frames of a video as images, beginning with the frame at index `start`."""
    frames = _at_times(file, playback.times) if playback.times else _at_rate(file, playback, start)
    for number in range(start, start + count):
        frame = next(frames, None)
        if frame is None:
            raise InputError(f"{file.name} is damaged at {number / playback.fps:.1f} s; cut that part out")
        yield frame.image()


def measure(file: File, playback: Playback, lengths: Sequence[int]) -> tuple[tuple[int, int], int]:
    """Return a video's frame size, and the largest frame count in `lengths` that it is long enough for.

    A count of 1 is meant for still images, so it is used only if `lengths` has no other.
    """
    wanted = sorted(set(lengths) - {1}) or [1]
    sizes = [frame.size for frame in itertools.islice(_at_rate(file, playback), wanted[-1])]
    if len(sizes) < wanted[0]:
        raise InputError(
            f"{file.name} has {len(sizes)} frame(s) at {playback.fps} fps, "
            f"but data.frames asks for {wanted[0]} or more; lower that, or remove the video"
        )
    return sizes[0], max(length for length in wanted if length <= len(sizes))


def _duration(file: File) -> float:
    last = deque(decoding.frames_of(file, after=math.inf), maxlen=1)
    if not last:
        raise InputError(f"{file.name} is damaged at its end; cut that part out")
    return last[0].end


def window_starts(file: File, fps: int, length: int, limit: int | None) -> tuple[int, ...]:
    """Return the first frame index of each window. Windows do not overlap, and at most `limit` are evenly spread."""
    if limit == 1:
        return (0,)
    filled = math.ceil(_duration(file) * fps - _SAMPLING_OFFSET) // length
    return tuple(spread(range(0, max(1, filled) * length, length), limit or MAX_WINDOWS))


def spread(windows: Sequence[Window], limit: int | None) -> Sequence[Window]:
    """Return at most `limit` of the windows, evenly spaced from the first to the last."""
    if limit is None or len(windows) <= limit:
        return windows
    return [windows[index * (len(windows) - 1) // max(1, limit - 1)] for index in range(limit)]


def spaced_frames(file: File, count: int) -> list[Image.Image]:
    """Return up to `count` different frames, evenly spaced from a video's start to its end."""
    seconds = _duration(file)
    chosen = {}
    for index in range(count):
        time = seconds * index / max(1, count - 1)
        for frame in deque(_until(decoding.frames_of(file, time), time), maxlen=1):
            chosen[frame.start] = frame.image()
    return list(chosen.values())


def _until(frames: Iterator[decoding.Frame], time: float) -> Iterator[decoding.Frame]:
    return itertools.takewhile(lambda frame: frame.start <= time, frames)
