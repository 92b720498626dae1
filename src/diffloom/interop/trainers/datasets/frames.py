"""The frames that musubi-tuner and ai-toolkit take from a video."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from diffloom.data import decoding
from diffloom.data.files import File
from diffloom.data.videos import MOST_WINDOWS, Playback, spread

EXTRACTIONS = ("head", "chunk", "slide", "uniform", "full")
"""musubi-tuner's ways to cut a video."""


@dataclass(frozen=True)
class Cutting:
    """What one dataset of another trainer says about its videos."""

    extraction: str
    """One of `EXTRACTIONS`, or ai-toolkit's `shrink` and `anywhere`."""
    lengths: tuple[int, ...]
    stride: int = 1
    count: int = 1
    source_fps: float | None = None
    """musubi-tuner keeps every frame unless it is told the videos' rate."""
    fps: float = 24
    """The rate at which ai-toolkit takes frames, if it does not shrink the video."""

    def cuts(
        self, file: File, lengths: Sequence[int], fps: int, most: int | None
    ) -> tuple[tuple[int, int], list[Playback]]:
        """Return a video's size and its windows. `lengths` and `fps` are the run's, and `most` limits the windows."""
        own = [each for each in self.lengths if each in lengths] or lengths
        kept_share = min(1.0, fps / self.source_fps) if self.source_fps else 1.0
        needed = int(max(own) / kept_share) + 1 if self.extraction in ("head", "full") else None
        frames = [(each.start, each.end, each.size) for each in itertools.islice(decoding.frames_of(file), needed)]
        times = [
            start
            for number, (start, _, _) in enumerate(frames)
            if not number or int(number * kept_share) > int((number - 1) * kept_share)
        ]
        if not times:
            return (0, 0), []
        if self.extraction == "full":
            own = [each for each in own if each <= len(times)][-1:]
        rate = len(frames) / frames[-1][1]
        windows = [each for length in own for each in spread(self._windows(len(times), length, rate), most)]
        return frames[0][2], [Playback(fps, times=tuple(times[number] for number in each)) for each in windows]

    def _windows(self, total: int, length: int, rate: float) -> Sequence[Sequence[int]]:
        """Return the numbers of each window's frames."""
        if self.extraction in ("shrink", "anywhere"):
            step = max(1, round(rate / self.fps))
            if self.extraction == "shrink" or total // step < length:
                return [[round(index * ((total - 1) / max(1, length - 1))) for index in range(length)]]
            # It draws a start at each use, whereas each window here is encoded ahead.
            starts = range(0, total - (length - 1) * step, length * step)
            return spread([range(start, start + length * step, step) for start in starts], MOST_WINDOWS)
        last = total - length
        if last < 0:
            return []
        firsts = {
            "chunk": range(0, last + 1, length),
            "slide": range(0, last + 1, self.stride),
            "uniform": sorted({index * last // max(1, self.count - 1) for index in range(self.count)}),
        }
        return [range(first, first + length) for first in firsts.get(self.extraction, [0])]
