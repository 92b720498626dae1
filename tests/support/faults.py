"""Kept apart from `jobs`, so that a rank starts without importing diffusers."""

from diffloom import InputError
from diffloom.split.world import join


def raise_on_the_second_rank(error):
    world = join("cpu", 60)
    if world.ranks.index == 1:
        raise {"memory": MemoryError("out of memory"), "input": InputError("bad file")}[error]
    world.ranks.all_gather_object(None)
