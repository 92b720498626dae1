"""Python mirrors of the argument structs that the C++ kernels take. The C++ source documents each field.

When the library is built, the compiler checks that both sides agree on every field's name, position and type.
"""

import functools
import struct
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from operator import attrgetter
from typing import Any, ClassVar

from torch import Tensor

_STRUCT_CODES: dict[Any, str] = {int: "q", bool: "q", float: "d"}
_POINTER = "Q"


class Arguments:
    """The base class of a dataclass that mirrors the C++ struct `cpp_name`. Tensors are passed as pointers."""

    cpp_name: ClassVar[str]

    def __init_subclass__(cls, cpp_name: str) -> None:
        cls.cpp_name = cpp_name

    def pack(self) -> bytes:
        """Return the bytes of the C++ struct."""
        layout, read = _packer(type(self))  # type: ignore[arg-type]
        return layout.pack(*[value.data_ptr() if isinstance(value, Tensor) else value or 0 for value in read(self)])


def _flat_fields(cls: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted name and `struct` code of each field, including those of nested dataclasses."""
    for field in fields(cls):
        if is_dataclass(field.type):
            yield from _flat_fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, _STRUCT_CODES.get(field.type, _POINTER)


@functools.cache
def _packer(cls: Any) -> tuple[struct.Struct, Any]:
    """Return a dataclass's binary layout, and a function that reads its fields in that order."""
    names, codes = zip(*_flat_fields(cls), strict=True)
    return struct.Struct("=" + "".join(codes)), attrgetter(*names)


def layout_checks() -> Iterator[str]:
    """Yield C++ assertions that each kernel's struct matches its Python mirror. Every field takes 8 bytes."""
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
    """A weight tensor for a C++ kernel, with a code for its dtype and its strides in elements."""

    data: Tensor
    stored: int = 0
    output_step: int = 0
    tap_step: int = 0
    channel_step: int = 0


@dataclass
class _ImageShape:
    batch: int
    height: int
    width: int
    channels: int


@dataclass
class _LayerOperands(_ImageShape):
    outputs: int
    input: Tensor
    bias: Tensor | None
    output: Tensor
    weights: Weights


@dataclass
class MatmulArguments(_LayerOperands, Arguments, cpp_name="matmul::Problem"):
    """The arguments of the C++ linear layer and direct convolution. A linear layer's input is one row of pixels."""

    side: int = 1
    stride: int = 1
    doubles: bool = False
    adds: bool = False
    scales: Tensor | None = None
    weight_sums: Tensor | None = None


@dataclass
class WinogradArguments(_LayerOperands, Arguments, cpp_name="winograd::Problem"):
    """The arguments of the C++ Winograd convolution. The height and width are those of the output."""

    doubles: bool


@dataclass
class DepthwiseArguments(_ImageShape, Arguments, cpp_name="depthwise::Problem"):
    """The arguments of the C++ gated depthwise convolution. `channels` counts the output's."""

    input: Tensor
    weight: Tensor
    bias: Tensor
    result: Tensor


@dataclass(frozen=True)
class Operand:
    """A [batch, tokens, heads, width] tensor for the C++ attention kernel, with its strides in elements."""

    data: Tensor | None = None
    batch_step: int = 0
    token_step: int = 0
    head_step: int = 0


@dataclass
class AttentionArguments(Arguments, cpp_name="attention::Problem"):
    """The arguments of the C++ softmax attention. Only its backward pass needs the gradients."""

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
class LinearAttentionArguments(Arguments, cpp_name="linear_attention::Problem"):
    """The arguments of the four C++ linear attention kernels, each of which uses some of the tensors."""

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
class ActivationArguments(Arguments, cpp_name="activations::Activation"):
    """The arguments of the C++ activation kernel, which computes x · sigmoid(a x + b x³ + c x⁵)."""

    rows: int
    width: int
    is_gated: bool
    a: float
    b: float
    c: float
    is_exact_gelu: bool
    input: Tensor
    gradient: Tensor | None
    result: Tensor


@dataclass
class RmsNormArguments(Arguments, cpp_name="norms::RmsNorm"):
    """The arguments of the C++ RMS norm, which can also apply a rotary embedding."""

    rows: int
    tokens: int
    heads: int
    width: int
    eps: float
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    rope: Tensor | None
    gradient: Tensor | None
    result: Tensor


@dataclass
class GroupNormArguments(Arguments, cpp_name="norms::GroupNorm"):
    """The arguments of the C++ group norm, which is followed by a SiLU."""

    batch: int
    pixels: int
    channels: int
    groups: int
    eps: float
    input: Tensor
    weight: Tensor
    bias: Tensor
    result: Tensor
