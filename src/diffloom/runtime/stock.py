"""Type aliases for the objects that come from diffusers and transformers.

Their attributes follow from a config file, so no type checker can know them. These names say which object is meant.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import nn

if TYPE_CHECKING:

    class Network(nn.Module):
        """A model from diffusers or transformers, or any module within one."""

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...
        def get_submodule(self, target: str) -> "Network": ...
        def children(self) -> Iterator["Network"]: ...
        def modules(self, remove_duplicate: bool = True) -> Iterator["Network"]: ...

else:
    Network = nn.Module

Pipeline: TypeAlias = Any
Scheduler: TypeAlias = Any
Tokenizer: TypeAlias = Any
Config: TypeAlias = Mapping[str, Any]
"""The content of a `config.json` or a `model_index.json`. The code calls the second one the index."""
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
"""The shape of each tensor in a file or a network, by its key."""
