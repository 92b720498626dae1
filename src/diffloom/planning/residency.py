"""Choosing which of a network's weights are offloaded, and timing a pass that has to fetch them."""

import bisect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from diffloom.optimize.offload import WINDOW
from diffloom.planning.hardware import Hardware

Part = tuple[str, ...]
"""The paths of layers that are offloaded together or not at all: one layer, or several that are fused or tied."""


def layers_in(parts: Iterable[Part]) -> set[str]:
    """Flatten groups of layers that are offloaded together into one set of layer paths."""
    return {layer for part in parts for layer in part}


@dataclass(frozen=True)
class Footprint:
    """The weights that one rank holds of one network, in bytes."""

    fixed: int
    """The norms, biases and scales, which are never offloaded."""
    parts: Mapping[Part, int]
    """The size of each part that can be offloaded."""
    blocks: Mapping[str, Sequence[Part]]
    """The parts that are prefetched together, by block in running order. Any other part is fetched when it runs."""
    unpacking: int = 0
    """The most memory that any layer needs to dequantize its weight while it runs."""
    is_sequential: bool = False
    """Whether the parts outside the blocks all run before or after the blocks, as in a text encoder."""

    @property
    def total(self) -> int:
        return self.fixed + self.size_of(self.parts)

    @property
    def in_blocks(self) -> set[Part]:
        """The offloadable groups of layers that lie inside one of the network's blocks."""
        return {part for parts in self.blocks.values() for part in parts}

    def size_of(self, parts: Iterable[Part]) -> int:
        return sum(map(self.parts.__getitem__, parts))

    def _by_block(self, streamed: Collection[Part]) -> dict[str, int]:
        sizes = {block: self.size_of(filter(streamed.__contains__, parts)) for block, parts in self.blocks.items()}
        return {block: size for block, size in sizes.items() if size}

    def window(self, streamed: Collection[Part], hardware: Hardware) -> int:
        """Return the peak device memory that these offloaded layers take while they are fetched and run."""
        sizes = list(self._by_block(streamed).values())
        alone = [self.parts[part] for part in {*streamed} - self.in_blocks]
        if not hardware.has_own_memory:  # A CPU holds a weight's mapped file beside the copy that it makes.
            return max(sizes + alone, default=0) + max(map(self.parts.__getitem__, streamed), default=0)
        ahead = max((sum(sizes[start : start + WINDOW]) for start in range(len(sizes))), default=0)
        return max([ahead, *alone]) if self.is_sequential else ahead + max(alone, default=0)

    def seconds(self, streamed: Collection[Part], computing: Mapping[str, float], hardware: Hardware) -> float:
        """Return the seconds of one forward pass with these layers offloaded, by simulating their prefetching.

        `computing` has the seconds that each block computes, and under "" those outside the blocks.
        """
        sizes = self._by_block(streamed) if hardware.has_own_memory else {}
        clock = computing[""] + (self.size_of(streamed) - sum(sizes.values())) / hardware.offload_rate
        waiting = list(sizes)
        arrival: dict[str, float] = {}
        for block in self.blocks:
            for coming in waiting[:WINDOW]:
                if coming not in arrival:
                    start = max(clock, next(reversed(arrival.values()), 0))  # One copy runs at a time.
                    arrival[coming] = start + sizes[coming] / hardware.offload_rate
            if block in arrival:
                clock = max(clock, arrival[waiting.pop(0)])
            clock += computing[block]
        return clock

    def to_stream(self, room: float, hardware: Hardware, *, blocks_only: bool = False) -> set[Part]:
        """Choose the layers to offload so that the network runs in `room` bytes. If nothing fits, choose them all.

        Every block offloads about as much as the others, so that copying never pauses and prefetching needs least room.
        """
        blocks = [sorted(parts, key=self.parts.__getitem__, reverse=True) for parts in self.blocks.values()]
        outside = () if blocks_only else self.parts.keys() - self.in_blocks
        alone = sorted(outside, key=lambda part: (self.parts[part], part))

        def up_to(most: int) -> set[Part]:
            """Choose up to `most` bytes of layers to offload from each block, the largest first."""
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
        count = bisect.bisect(range(len(alone)), False, key=lambda count: spare(streamed | {*alone[:count]}) >= 0)
        streamed |= {*alone[:count]}
        left = spare(streamed)
        for part in filter(streamed.__contains__, self.parts):  # Parts are coarse, so some may stay after all.
            if self.parts[part] <= left:
                streamed.remove(part)
                left -= self.parts[part]
        return streamed
