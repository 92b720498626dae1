"""What an allocator takes beyond the tensors that are counted: it keeps freed blocks, and kernels need room too."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Allowances:
    """Factors on the counted activations."""

    step: float
    decoding: float
    kept: float
    """On what the backward pass reads, which leaves holes between the activations that are freed."""
    backward: float
    weights: float = 0
    """The share of the weights that is lost between them."""


def allowances_of(kind: str) -> Allowances:
    """CUDA's were fitted to what torch's allocator reserves, and the others to a CPU's resident memory."""
    if kind == "cuda":
        return Allowances(step=2.0, decoding=1.5, kept=1.25, backward=2.0, weights=0.02)
    return Allowances(step=2.0, decoding=1.5, kept=1.25, backward=2.0)
