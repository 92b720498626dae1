"""The optimizers of bitsandbytes (Dettmers et al. 2021), which can keep their state in 8 bits."""

from typing import TYPE_CHECKING

import torch

from diffloom.runtime.importing import allow_bitsandbytes

allow_bitsandbytes()

from bitsandbytes import optim  # noqa: E402

if TYPE_CHECKING:
    _Optimizer = optim.optimizer.Optimizer8bit
else:
    _Optimizer = object


class _WithoutWaiting(_Optimizer):
    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the weights without the library's wait for the GPU after each tensor, which only paging needs."""
        for group_index, group in enumerate(self.param_groups):
            for index, weight in enumerate(group["params"]):
                if not self.state[weight]:
                    self.init_state(group, weight, group_index, index)
                self.update_step(group, weight, group_index, index)


class AdamW8bit(_WithoutWaiting, optim.AdamW8bit):
    """AdamW with its state in 8 bits."""


class Adam8bit(_WithoutWaiting, optim.Adam8bit):
    """Adam with its state in 8 bits."""


class Lion8bit(_WithoutWaiting, optim.Lion8bit):
    """Lion with its state in 8 bits."""


class Lion(_WithoutWaiting, optim.Lion):
    """Lion with its state in 32 bits."""
