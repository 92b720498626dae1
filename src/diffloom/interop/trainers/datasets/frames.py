"""Choosing the frames of a video to train on, as musubi-tuner and ai-toolkit do."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from diffloom.data import decoding
from diffloom.data.files import File
from diffloom.data.videos import MAX_WINDOWS, Playback, spread

EXTRACTIONS = ("head", "chunk", "slide", "uniform", "full")
"""The choices of musubi-tuner's `frame_extraction`."""


@dataclass(frozen=True)
class FrameExtraction:
    """The rules by which one dataset of another trainer cuts its videos into training windows."""

    method: str
    """The way of cutting: one of `EXTRACTIONS`, or ai-toolkit's `shrink` and `anywhere`."""
    lengths: tuple[int, ...]
    stride: int = 1
    count: int = 1
    source_fps: float | None = None
    """The videos' frame rate, as given to musubi-tuner. Without it, that keeps every frame."""
    fps: float = 24
    """The rate at which ai-toolkit takes frames, if it does not shrink the video."""
    detects_fps: bool = False
    """Whether a missing `source_fps` is read from each video, as in the fork of musubi-tuner that has `target_fps`."""

    def windows(
        self, file: File, lengths: Sequence[int], fps: int, limit: int | None
    ) -> tuple[tuple[int, int], list[Playback]]:
        """Return a video's size and its windows. `lengths` and `fps` are the run's; `limit` is for each length."""
        lengths = [length for length in self.lengths if length in lengths] or lengths
        kept_share = self._kept_share(file, fps)
        needed = int(max(lengths) / kept_share) + 1 if self.method in ("head", "full") else None
        # Keep only these three, since a whole frame holds its pixels.
        frames = [(frame.start, frame.end, frame.size) for frame in itertools.islice(decoding.frames_of(file), needed)]
        times = [
            start
            for number, (start, _, _) in enumerate(frames)
            if not number or int(number * kept_share) > int((number - 1) * kept_share)
        ]
        if not times:
            return (0, 0), []
        if self.method == "full":
            lengths = [length for length in lengths if length <= len(times)][-1:]
        rate = len(frames) / frames[-1][1]
        windows = [window for length in lengths for window in spread(self._indices(len(times), length, rate), limit)]
        return frames[0][2], [Playback(fps, times=tuple(times[number] for number in window)) for window in windows]

    def _kept_share(self, file: File, fps: int) -> float:
        """Return the share of a video's frames that is kept to get to the run's rate. No frame is repeated."""
        rate = self.source_fps
        if self.detects_fps:
            rate = rate or _frame_rate(file)
            if math.ceil(rate) <= fps + 1:  # The fork takes such a video as it is.
                return 1.0
        return min(1.0, fps / rate) if rate else 1.0

    def _indices(self, total: int, length: int, rate: float) -> Sequence[Sequence[int]]:
        """Return the frame indices of each window of `length` frames, in a video of `total` frames."""
        if self.method in ("shrink", "anywhere"):
            step = max(1, round(rate / self.fps))
            if self.method == "shrink" or total // step < length:
                return [[round(index * ((total - 1) / max(1, length - 1))) for index in range(length)]]
            # ai-toolkit picks a random start each time. diffloom encodes ahead, so it takes fixed windows.
            starts = range(0, total - (length - 1) * step, length * step)
            return spread([range(start, start + length * step, step) for start in starts], MAX_WINDOWS)
        last = total - length
        if last < 0:
            return []
        firsts = {
            "chunk": range(0, last + 1, length),
            "slide": range(0, last + 1, self.stride),
            "uniform": sorted({index * last // max(1, self.count - 1) for index in range(self.count)}),
        }
        return [range(first, first + length) for first in firsts.get(self.method, [0])]


def _frame_rate(file: File) -> float:
    """Return the rate of a video's first frames, or 0 if it has none. It is rounded, as timestamps often are."""
    ends = [frame.end for frame in itertools.islice(decoding.frames_of(file), 60)]
    return round(len(ends) / ends[-1], 1) if ends and ends[-1] else 0.0
