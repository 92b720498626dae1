"""What an allocator takes beyond the tensors that are counted: it keeps freed blocks, and kernels need room too."""

from dataclasses import dataclass

_MOST_HOLES = 300 << 20


@dataclass(frozen=True)
class Allowances:
    """Factors on the counted activations."""

    step: float
    decoding: float
    kept: float
    """On what the backward pass reads, which leaves holes between the activations that are freed."""
    backward: float
    encoding: float = 2.0
    adapters: float = 0
    """The share of the denoiser's weights that is kept free for switchable adapters, whose files are not yet known."""
    holes: float = 0
    """The share of the weights that is lost between them."""

    def beside(self, weights: float) -> float:
        """Return the bytes of those holes. Large weights get blocks of their own, so that they do not grow for ever."""
        return min(self.holes * weights, _MOST_HOLES)


def allowances_of(kind: str, *, is_sliced: bool = False, is_video: bool = False) -> Allowances:
    """CUDA's were fitted to what torch's allocator reserves, and the others to a CPU's resident memory."""
    if kind == "cuda":
        decoding = (
            1.4 if is_video else 1.9
        )  # Much of a clip's is the frames that each layer keeps, which leave no holes.
        return Allowances(step=2.6, decoding=decoding, kept=1.07, backward=2.0, holes=0.05, adapters=0.05)
    # Cutting slices for the tensor axis leaves holes in the host's heap.
    return Allowances(step=2.0, decoding=1.5, kept=1.25, backward=2.0, holes=0.1 * (is_sliced and kind == "cpu"))
