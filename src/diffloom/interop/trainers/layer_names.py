"""Choosing layers by the names that other trainers have for them, where those differ from diffusers' names."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

Value = TypeVar("Value")
Names = Mapping[str, str]
"""A trainer's name for each of diffusers' layers. In both, `{}` stands for the number of a block."""

_LAST_BLOCK = 99


def in_blocks(blocks: Mapping[str, str], layers: Mapping[str, str]) -> dict[str, str]:
    """Return the names of the `layers` in each list of `blocks`. Both map diffusers' names to the trainer's."""
    return {
        f"{our_blocks}.{{}}.{ours}": f"{their_blocks}.{{}}.{theirs}"
        for our_blocks, their_blocks in blocks.items()
        for ours, theirs in layers.items()
    }


def pattern_of(name: str) -> str:
    """Return the pattern that matches one of diffusers' `Names` in every block."""
    return name.format("*")


def by_pattern(names: Names, value_of: Callable[[str], Value], default: Value) -> dict[str, Value]:
    """Return the patterns that give each layer the value that `value_of` returns for the trainer's name of it.

    Layers with the `default` value are left out. The result suits a model with any number of blocks.
    """
    values = {}
    for ours, theirs in names.items():
        usual = value_of(theirs.format(_LAST_BLOCK))
        if usual != default:
            values[pattern_of(ours)] = usual
        values |= {ours.format(numbers): value for numbers, value in _exceptions(theirs, value_of, usual)}
    return values


def _exceptions(name: str, value_of: Callable[[str], Value], usual: Value) -> Iterator[tuple[str, Value]]:
    """Yield the numbers of the blocks in which a layer has another value than the `usual` one, as in `1[024]`."""
    digits: dict[tuple[int, Value], str] = defaultdict(str)
    for number in range(_LAST_BLOCK):
        if (value := value_of(name.format(number))) != usual:
            digits[number // 10, value] += str(number % 10)
    for (tens, value), ones in digits.items():
        yield f"{tens or ''}[{ones}]", value
