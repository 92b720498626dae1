"""Ranks laid out on a grid with one dimension per axis of a split."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch.distributed as dist

from diffloom.options import Split
from diffloom.split.group import Group
from diffloom.split.world import World


@dataclass(frozen=True)
class Mesh:
    """One rank's groups."""

    tensor: Group
    sequence: Group
    stages: Group
    batch: Group
    """The ranks that divide the rows of one denoiser call, if those hold both guidance branches."""
    data: Group
    """The ranks that divide its rows, if each branch has a call of its own."""
    cfg: Group
    replica: Group
    """The ranks that make one pipeline call together. The first of them leads."""
    replicas: Group
    """This rank's counterparts in the other replicas."""

    @classmethod
    def of(cls, world: World, split: Split, *, separate_replicas: bool = False) -> "Mesh":
        """Join the groups. Unless replicas are separate, `data` divides batches as `cfg` does."""

        def connect(teams: tuple[tuple[int, ...], ...]) -> Any:
            if len(teams[0]) == 1:
                return None
            if len(teams) == 1:
                return world.ranks.handle
            return _subgroup(teams, world.timeout, world.ranks.handle)

        return cls._lay_out(split, world.ranks.index, separate_replicas, connect)

    @classmethod
    def unconnected(cls, split: Split, rank: int, *, separate_replicas: bool = False) -> "Mesh":
        """The place of any rank, for working out what it holds without starting it."""
        return cls._lay_out(split, rank, separate_replicas, lambda teams: None)

    @classmethod
    def _lay_out(cls, split: Split, rank: int, separate: bool, connect: Callable[..., object]) -> "Mesh":
        axes = list(split.degrees)
        grid = np.arange(split.ranks).reshape(list(split.degrees.values()))

        def along(*names: str) -> Group:
            moved = np.moveaxis(grid, [axes.index(name) for name in names], range(-len(names), 0))
            rows = moved.reshape(-1, int(np.prod([split.degrees[name] for name in names])))
            teams = tuple(tuple(row) for row in rows.tolist())
            mine = next(team for team in teams if rank in team)
            return Group(mine, mine.index(rank), connect(teams))

        outer, inner = (axes[:1], axes[1:]) if separate else ([], axes)
        return cls(
            tensor=along("tensor"),
            sequence=along("sequence"),
            stages=along("stages"),
            batch=along(*(axis for axis in ("data", "cfg") if axis in inner)),
            data=along(*["data"] * ("data" in inner)),
            cfg=along("cfg"),
            replica=along(*inner),
            replicas=along(*outer),
        )

    @property
    def leads(self) -> bool:
        return self.replica.index == 0

    @property
    def shares_leads_tensors(self) -> bool:
        return self.replica.members[0] in self.tensor.members

    @property
    def shares_leads_sequence(self) -> bool:
        return self.replica.members[0] in self.sequence.members

    @property
    def sent_bytes(self) -> int:
        return sum(group.sent_bytes for group in vars(self).values())


@cache  # Loading many models in one job must not use up its sockets.
def _subgroup(teams: tuple[tuple[int, ...], ...], timeout: timedelta, parent: Any) -> Any:
    return dist.new_subgroups_by_enumeration([list(team) for team in teams], timeout=timeout)[0]
