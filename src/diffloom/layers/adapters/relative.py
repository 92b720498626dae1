"""Adapters whose change depends on the weight itself: GLoRA, OFT, BOFT and ComfyUI's weight replacement."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from diffloom.layers.adapters.base import Parts, Update, require_matrix_shape
from diffloom.layers.adapters.difference import Difference


@dataclass(eq=False)
class Relative(Update):
    """An adapter update that is computed from the weight it changes, such as OFT's.

    `measured` turns it into a plain `Difference`.
    """

    needs_whole_weight = True
    selects_cheaply = False

    strength: float

    @abstractmethod
    def change_of(self, weight: Tensor) -> Tensor:
        """Return the change that this update makes to a full fp32 weight, at a strength of 1."""

    def measured(self, weight: Tensor) -> Update:
        change = self.change_of(weight.to(self.device, torch.float32)) * self.strength
        return Difference((change,), tuple(weight.shape), rounds_to_nearest=self.rounds_to_nearest)

    def delta(self) -> Tensor:
        raise TypeError("this update depends on the weight; call `measured` with the weight first")


@dataclass(eq=False)
class Replacement(Relative):
    """An update that replaces the weight. A strength other than 1 interpolates between the old and the new one."""

    endings: ClassVar = {"set_weight": r"\.set_weight"}

    weight: Tensor

    @classmethod
    def read(cls, parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> Self:
        weight = parts["set_weight"]
        require_matrix_shape((len(weight), weight[0].numel()), shape)
        return cls(strength, weight.reshape(shape))

    def change_of(self, weight: Tensor) -> Tensor:
        return self.weight - weight

    def select(self, dim: int, indices: Tensor) -> Self:
        return replace(self, weight=self.weight.index_select(dim, indices))


@dataclass(eq=False)
class Generalized(Relative):
    """A GLoRA update (Chavan et al. 2023), which adds W·A + B to the weight W. Both A and B have a low rank."""

    endings: ClassVar = {f"glora_{name}": rf"\.{name}\.weight" for name in ("a1", "a2", "b1", "b2")}

    a_left: Tensor
    a_right: Tensor
    b_left: Tensor
    b_right: Tensor

    @classmethod
    def read(cls, parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> Self:
        a1, a2, b1, b2 = (parts[role].flatten(1) for role in cls.endings)
        fits = a1.shape == a2.T.shape and len(a1) == shape[1] and b1.shape == (shape[0], len(a2)) and len(b2) == len(a2)
        if not fits:  # Older LyCORIS files number the factors the other way round.
            a2, a1, b2, b1 = (parts[role].flatten(1) for role in cls.endings)
        if a1.shape != a2.T.shape or len(a1) != shape[1] or b1.shape[1] != len(b2):
            raise ValueError
        require_matrix_shape((len(b1), b2.shape[1]), shape)
        scale = float(parts["alpha"].mean()) / len(a2) if "alpha" in parts else 1.0
        return cls(strength * scale, a1, a2, b1, b2)

    def change_of(self, weight: Tensor) -> Tensor:
        mixed = (weight.movedim(1, -1) @ self.a_left @ self.a_right).movedim(-1, 1)
        return mixed + (self.b_left @ self.b_right).view(weight.shape)

    def select(self, dim: int, indices: Tensor) -> Self:
        if dim:
            raise ValueError
        return replace(self, b_left=self.b_left[indices])


@dataclass(eq=False)
class Orthogonal(Relative):
    """An OFT update (Qiu et al. 2023), which rotates blocks of output channels.

    It also covers BOFT (Liu et al. 2024), which rotates in several stages with a butterfly pattern.
    """

    endings: ClassVar = {"oft_blocks": r"\.oft_blocks", "rescale": r"\.rescale"}

    rotations: Tensor
    """The rotation matrices, of shape [stages, blocks, side, side]."""
    rows: Tensor
    """The output channels that each block rotates, of shape [stages, blocks, side]."""
    factors: Tensor
    """The factor by which each output channel is multiplied after the rotations."""

    @classmethod
    def read(cls, parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> Self:
        blocks = parts["oft_blocks"]
        side = blocks.shape[-1]
        if blocks.ndim not in (3, 4) or blocks.shape[-3] * side != shape[0]:
            raise ValueError
        skew = blocks - blocks.mT
        limit = float(parts["alpha"].mean()) if "alpha" in parts else 0.0  # In OFT, alpha limits the norm.
        if 0 < limit < skew.norm():
            skew = skew * (limit / skew.norm())
        rotations = (torch.eye(side) + skew) @ torch.linalg.inv(torch.eye(side) - skew)  # The Cayley transform.
        outputs = torch.arange(shape[0])
        if blocks.ndim == 3:
            rotations = rotations.mT[None]
            rows = outputs[None]
        else:  # Each stage interleaves two runs of channels, twice as long as those of the stage before.
            runs = (side // 2 * 2**stage for stage in range(len(blocks)))
            rows = torch.stack([outputs.view(-1, 2, run).mT.flatten() for run in runs])
        factors = parts["rescale"].reshape(shape[0]) if "rescale" in parts else torch.ones(shape[0])
        return cls(strength, rotations, rows.view(rotations.shape[:3]), factors)

    def change_of(self, weight: Tensor) -> Tensor:
        rotated = weight.reshape(len(weight), -1).clone()
        for rotations, rows in zip(self.rotations, self.rows, strict=True):
            rotated[rows] = rotations @ rotated[rows]
        return (rotated * self.factors[:, None]).view(weight.shape) - weight

    def select(self, dim: int, indices: Tensor) -> Self:
        """Return the update for some output channels. Raises ValueError if a block mixes them with other channels."""
        is_inside = torch.isin(self.rows, indices)
        is_kept = is_inside.all(2)
        if dim or not is_kept.equal(is_inside.any(2)):
            raise ValueError
        new_indices = torch.zeros(len(self.factors), dtype=torch.long)
        new_indices[indices] = torch.arange(len(indices))
        rotations = self.rotations[is_kept].unflatten(0, (len(self.rows), -1))
        rows = new_indices[self.rows[is_kept]].view(rotations.shape[:3])
        return replace(self, rotations=rotations, rows=rows, factors=self.factors[indices])
