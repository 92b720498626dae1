"""The memory that an allocator needs beyond the counted tensors, for its cached blocks and the kernels' workspaces."""

from dataclasses import dataclass

_MAX_FRAGMENTATION = 300 << 20


@dataclass(frozen=True)
class Allowances:
    """Safety factors that turn the counted sizes of activations and weights into the memory that they really take."""

    step: float
    decoding: float
    kept: float
    """The factor for the activations that are kept for the backward pass, between which freed ones leave holes."""
    backward: float = 2.0
    encoding: float = 2.0
    adapters: float = 0
    """The fraction of the denoiser's size that is reserved for switchable LoRAs, whose files are not yet known."""
    holes: float = 0
    """The fraction of the weights' size that is lost to fragmentation between them."""

    def beside(self, weights: float) -> float:
        """Return the bytes that fragmentation wastes among this many bytes of weights, up to a fixed limit."""
        return min(self.holes * weights, _MAX_FRAGMENTATION)


def allowances_of(kind: str, *, is_sliced: bool = False, is_video: bool = False) -> Allowances:
    """Return the safety factors for memory estimates on a kind of device.

    `is_sliced` says whether the weights are sharded for tensor parallelism. CUDA's were fitted to what torch's
    allocator reserves, and the others to a CPU process's resident memory.
    """
    if kind == "cuda":
        # Much of a video's decoding memory is the frames that each layer caches, which leave no holes.
        return Allowances(step=2.6, decoding=1.4 if is_video else 1.9, kept=1.07, holes=0.05, adapters=0.05)
    # Cutting slices for the tensor axis leaves holes in the CPU's heap.
    return Allowances(step=2.0, decoding=1.5, kept=1.25, holes=0.1 if is_sliced and kind == "cpu" else 0)
