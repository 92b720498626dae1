"""The device mesh: ranks laid out on a grid, with one dimension for each axis of a split."""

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
    """The process groups that one rank belongs to, one for each kind of parallelism, such as tensor or sequence."""

    tensor: Group
    sequence: Group
    stages: Group
    batch: Group
    """The ranks that divide a denoiser call's batch, when that batch holds both guidance branches."""
    data: Group
    """The ranks that divide a denoiser call's batch, when each guidance branch is a separate call."""
    cfg: Group
    replica: Group
    """The ranks that make one pipeline call together. The first of them is the lead."""
    replicas: Group
    """This rank's counterparts in the other replicas."""

    @classmethod
    def of(cls, world: World, split: Split, *, separate_replicas: bool = False) -> "Mesh":
        """Create this rank's process groups for a split. Every rank must call this.

        With `separate_replicas`, the data axis gives independent replicas. Otherwise it divides each call's batch.
        """
        return cls._lay_out(split, world.ranks.index, separate_replicas, world)

    @classmethod
    def unconnected(cls, split: Split, rank: int, *, separate_replicas: bool = False) -> "Mesh":
        """Return the `Mesh` of any rank without creating process groups, to plan which weights it would hold."""
        return cls._lay_out(split, rank, separate_replicas, None)

    @classmethod
    def _lay_out(cls, split: Split, rank: int, separate: bool, world: World | None) -> "Mesh":
        axes = list(split.degrees)
        grid = np.arange(split.ranks).reshape(list(split.degrees.values()))

        def along(*names: str) -> Group:
            moved = np.moveaxis(grid, [axes.index(name) for name in names], range(-len(names), 0))
            rows = moved.reshape(-1, int(np.prod([split.degrees[name] for name in names])))
            teams = tuple(tuple(row) for row in rows.tolist())
            mine = next(team for team in teams if rank in team)
            if world is None or len(mine) == 1:
                return Group(mine, mine.index(rank))
            handle = world.ranks.handle if len(teams) == 1 else _subgroup(teams, world.timeout, world.ranks.handle)
            return Group(mine, mine.index(rank), handle)

        data = [] if separate else ["data"]
        return cls(
            tensor=along("tensor"),
            sequence=along("sequence"),
            stages=along("stages"),
            batch=along(*data, "cfg"),
            data=along(*data),
            cfg=along("cfg"),
            replica=along(*data, *axes[1:]),
            replicas=along("data") if separate else along(),
        )

    @property
    def leads(self) -> bool:
        """Whether this is the first rank of its replica."""
        return self.replica.index == 0

    @property
    def shares_leads_tensors(self) -> bool:
        """Whether this rank is in the same tensor-parallel group as the first rank of its replica."""
        return self.replica.members[0] in self.tensor.members

    @property
    def shares_leads_sequence(self) -> bool:
        """Whether this rank is in the same sequence-parallel group as the first rank of its replica."""
        return self.replica.members[0] in self.sequence.members

    @property
    def sent_bytes(self) -> int:
        """The bytes that this rank has sent in all its groups."""
        return sum(group.sent_bytes for group in vars(self).values())


@cache  # Loading many models in one job must not use up its sockets.
def _subgroup(teams: tuple[tuple[int, ...], ...], timeout: timedelta, parent: Any) -> Any:
    """Create a process group for each tuple of ranks in `teams`, and return the one that this rank is in.

    `parent` is unused, except as a part of the key under which the result is cached.
    """
    return dist.new_subgroups_by_enumeration([list(team) for team in teams], timeout=timeout)[0]
