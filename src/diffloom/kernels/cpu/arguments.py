"""The struct that each C++ kernel takes. The compiler checks these against its own, field by field."""

import functools
import struct
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from operator import attrgetter
from typing import Any, ClassVar

from torch import Tensor

_CODES: dict[Any, str] = {int: "q", bool: "q", float: "d"}
_POINTER = "Q"


class Arguments:
    cpp_name: ClassVar[str]

    def __init_subclass__(cls, cpp_name: str) -> None:
        cls.cpp_name = cpp_name

    def pack(self) -> bytes:
        layout, read = _packing(type(self))  # type: ignore[arg-type]
        return layout.pack(*[each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in read(self)])


def _flat_fields(cls: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Flatten the fields, each of which takes 8 bytes."""
    for each in fields(cls):
        if is_dataclass(each.type):
            yield from _flat_fields(each.type, f"{prefix}{each.name}.")
        else:
            yield prefix + each.name, _CODES.get(each.type, _POINTER)


@functools.cache
def _packing(cls: Any) -> tuple[struct.Struct, Any]:
    names, codes = zip(*_flat_fields(cls), strict=True)
    return struct.Struct("=" + "".join(codes)), attrgetter(*names)


def layout_checks() -> Iterator[str]:
    """Return the lines of C++ that check the layout."""
    for cls in Arguments.__subclasses__():
        flat = list(_flat_fields(cls))
        yield f"static_assert(sizeof({cls.cpp_name}) == {8 * len(flat)});"
        for index, (name, code) in enumerate(flat):
            kind = f"decltype({cls.cpp_name}().{name})"
            yield f"static_assert(offsetof({cls.cpp_name}, {name}) == {8 * index});"
            yield f"static_assert(std::is_pointer_v<{kind}> == {int(code == _POINTER)});"
            yield f"static_assert(std::is_floating_point_v<{kind}> == {int(code == 'd')});"


@dataclass(frozen=True)
class Weights:
    data: Tensor
    stored: int = 0
    output_step: int = 0
    tap_step: int = 0
    channel_step: int = 0


@dataclass
class Product(Arguments, cpp_name="products::Problem"):
    batch: int
    height: int
    width: int
    channels: int
    outputs: int
    input: Tensor
    bias: Tensor | None
    output: Tensor
    weights: Weights
    side: int = 1
    stride: int = 1
    doubles: bool = False
    adds: bool = False
    scales: Tensor | None = None
    weight_sums: Tensor | None = None


@dataclass
class Winograd(Arguments, cpp_name="winograd::Problem"):
    batch: int
    height: int
    width: int
    channels: int
    outputs: int
    input: Tensor
    bias: Tensor | None
    output: Tensor
    weights: Weights
    doubles: bool


@dataclass(frozen=True)
class Operand:
    data: Tensor | None = None
    batch_step: int = 0
    token_step: int = 0
    head_step: int = 0


@dataclass
class Attention(Arguments, cpp_name="attention::Problem"):
    batch: int
    heads: int
    queries: int
    keys: int
    width: int
    bias: Tensor | None
    log_sums: Tensor
    query: Operand
    key: Operand
    value: Operand
    output: Operand
    output_gradient: Operand = Operand()
    query_gradient: Operand = Operand()
    key_gradient: Operand = Operand()
    value_gradient: Operand = Operand()


@dataclass
class LinearAttention(Arguments, cpp_name="linear_attention::Problem"):
    batch: int
    tokens: int
    heads: int
    first: Tensor
    second: Tensor | None = None
    state: Tensor | None = None
    state_result: Tensor | None = None
    first_result: Tensor | None = None
    second_result: Tensor | None = None


@dataclass
class Activation(Arguments, cpp_name="activations::Activation"):
    rows: int
    width: int
    is_gated: bool
    a: float
    b: float
    c: float
    is_gaussian: bool
    input: Tensor
    gradient: Tensor | None
    result: Tensor


@dataclass
class RootMeanSquare(Arguments, cpp_name="norms::RootMeanSquare"):
    rows: int
    tokens: int
    heads: int
    width: int
    eps: float
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    turns: Tensor | None
    gradient: Tensor | None
    result: Tensor


@dataclass
class Groups(Arguments, cpp_name="norms::Groups"):
    batch: int
    pixels: int
    channels: int
    groups: int
    eps: float
    input: Tensor
    weight: Tensor
    bias: Tensor
    result: Tensor


@dataclass
class Depthwise(Arguments, cpp_name="depthwise::Problem"):
    batch: int
    height: int
    width: int
    channels: int
    input: Tensor
    weight: Tensor
    bias: Tensor
    result: Tensor
