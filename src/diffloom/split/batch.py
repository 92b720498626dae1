"""Dividing the rows of a denoiser call: the cfg axis, and the data axis within one pipeline call."""

from dataclasses import dataclass

from torch import Tensor

from diffloom.core.interface import DenoiserInterface, Forward, Inputs
from diffloom.split.group import Group


@dataclass
class DivideRows:
    interface: DenoiserInterface
    group: Group

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        count = self.interface.rows(inputs)
        rows = self.group.share(count)
        # A rank without a row still needs the shape of the result.
        prediction = self.interface.predict_rows(forward, inputs, rows or range(1))[: len(rows)]
        return self.group.concatenate(prediction, 0, self.group.lengths(count))
