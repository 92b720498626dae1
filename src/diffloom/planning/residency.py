"""Which of a network's weights stay on the device, and how long a pass then takes."""

import bisect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from diffloom.optimize.offload import WINDOW
from diffloom.planning.hardware import Hardware

Part = tuple[str, ...]
"""A layer, or several that may be fused, and so stay or leave together."""


def layers_in(parts: Iterable[Part]) -> set[str]:
    return {layer for part in parts for layer in part}


@dataclass(frozen=True)
class Footprint:
    """What one rank holds of one network, in bytes."""

    fixed: int
    """Norms, biases and scales, which never leave."""
    parts: Mapping[Part, int]
    blocks: Mapping[str, Sequence[Part]]
    """Those that come together, in the order in which they run. Any other part comes when it is needed."""
    unpacking: int = 0
    """The most that a layer needs beside its stored weight while it runs."""
    is_sequential: bool = False
    """Whether the parts outside the blocks all run before or after those, as in a text encoder."""

    @property
    def total(self) -> int:
        return self.fixed + self.size_of(self.parts)

    @property
    def in_blocks(self) -> set[Part]:
        return {part for parts in self.blocks.values() for part in parts}

    def size_of(self, parts: Iterable[Part]) -> int:
        return sum(map(self.parts.__getitem__, parts))

    def _by_block(self, streamed: Collection[Part]) -> dict[str, int]:
        sizes = {block: self.size_of(filter(streamed.__contains__, parts)) for block, parts in self.blocks.items()}
        return {block: size for block, size in sizes.items() if size}

    def window(self, streamed: Collection[Part], hardware: Hardware) -> int:
        """The most that the streamed parts take at once."""
        sizes, alone = [*self._by_block(streamed).values()], [self.parts[part] for part in {*streamed} - self.in_blocks]
        if not hardware.has_own_memory:  # It holds a weight's mapped file beside the copy that it makes.
            return max(sizes + alone, default=0) + max(map(self.parts.__getitem__, streamed), default=0)
        ahead = max((sum(sizes[start : start + WINDOW]) for start in range(len(sizes))), default=0)
        return max([ahead, *alone]) if self.is_sequential else ahead + max(alone, default=0)

    def seconds(self, streamed: Collection[Part], computing: Mapping[str, float], hardware: Hardware) -> float:
        """Time one pass by the streamer's rule. `computing` has each block's seconds, and under "" all others."""
        sizes = self._by_block(streamed) if hardware.has_own_memory else {}
        clock = computing[""] + (self.size_of(streamed) - sum(sizes.values())) / hardware.offload_rate
        waiting, link, arrival = list(sizes), 0.0, dict[str, float]()
        for block in self.blocks:
            for coming in waiting[:WINDOW]:
                if coming not in arrival:
                    arrival[coming] = link = max(link, clock) + sizes[coming] / hardware.offload_rate
            if block in arrival:
                clock, waiting = max(clock, arrival[block]), waiting[1:]
            clock += computing[block]
        return clock

    def to_stream(self, room: float, hardware: Hardware, *, blocks_only: bool = False) -> set[Part]:
        """Choose parts so that the rest and the window fit in `room`, or all of them if nothing fits.

        Each block gives about as much as the others. Copying then never pauses, and the window is smallest.
        """
        blocks = [sorted(parts, key=self.parts.__getitem__, reverse=True) for parts in self.blocks.values()]
        alone = (
            [] if blocks_only else sorted(self.parts.keys() - self.in_blocks, key=lambda part: (self.parts[part], part))
        )

        def up_to(most: int) -> set[Part]:
            chosen = set()
            for parts in blocks:
                left = most
                for part in parts:
                    if self.parts[part] <= left:
                        chosen.add(part)
                        left -= self.parts[part]
            return chosen

        def spare(streamed: set[Part]) -> float:
            return room - (self.size_of(self.parts) - self.size_of(streamed)) - self.window(streamed, hardware)

        limits = range(max(map(self.size_of, blocks), default=0) + 1)
        streamed = up_to(bisect.bisect(limits, False, key=lambda most: spare(up_to(most)) >= 0))
        streamed |= {
            *alone[: bisect.bisect(range(len(alone)), False, key=lambda n: spare(streamed | {*alone[:n]}) >= 0)]
        }
        left = spare(streamed)
        for part in filter(streamed.__contains__, self.parts):  # Parts are coarse, so some may stay after all.
            if self.parts[part] <= left:
                streamed.remove(part)
                left -= self.parts[part]
        return streamed
