"""The data sheets of common NVIDIA GPUs, for planning a job for a GPU that this machine does not have."""

import re
from dataclasses import dataclass

from diffloom.errors import InputError, nearest


@dataclass(frozen=True)
class GpuSpec:
    """One GPU's data sheet. Bandwidths are in GB/s."""

    gib: float
    """The memory that the driver offers. On data-centre GPUs, error correction takes part of it."""
    capability: tuple[int, int]
    half_tflops: float
    """The rate of dense 16-bit matmuls that accumulate in fp32, as torch's do."""
    fp32_tflops: float
    memory_gbs: float
    pcie_gbs: float
    """The bandwidth of PCIe in one direction."""
    nvlink_gbs: float = 0
    sustained: float = 1.05
    """The fraction of the rated TFLOP/s that a large matmul reaches. A GeForce runs above its rated clock, while
    data-centre GPUs are held below theirs by their power limit."""


_POWER_LIMITED = 0.64
"""The `sustained` fraction of data-centre GPUs."""
GPUS = {
    "rtx2060": GpuSpec(6, (7, 5), 25.8, 6.5, 336, 16),
    "rtx2080ti": GpuSpec(11, (7, 5), 53.8, 13.4, 616, 16),
    "rtx3060": GpuSpec(12, (8, 6), 25.5, 12.7, 360, 32),
    "rtx3060ti": GpuSpec(8, (8, 6), 32.4, 16.2, 448, 32),
    "rtx3070": GpuSpec(8, (8, 6), 40.6, 20.3, 448, 32),
    "rtx3080": GpuSpec(10, (8, 6), 59.5, 29.8, 760, 32),
    "rtx3090": GpuSpec(24, (8, 6), 71, 35.6, 936, 32),
    "rtx4060": GpuSpec(8, (8, 9), 30.2, 15.1, 272, 16),
    "rtx4060ti": GpuSpec(8, (8, 9), 44.1, 22.1, 288, 16),
    "rtx4060ti16gb": GpuSpec(16, (8, 9), 44.1, 22.1, 288, 16),
    "rtx4070": GpuSpec(12, (8, 9), 58.3, 29.1, 504, 32),
    "rtx4070ti": GpuSpec(12, (8, 9), 80.2, 40.1, 504, 32),
    "rtx4080": GpuSpec(16, (8, 9), 97.5, 48.7, 717, 32),
    "rtx4090": GpuSpec(24, (8, 9), 165.2, 82.6, 1008, 32),
    "rtx5060ti16gb": GpuSpec(16, (12, 0), 47.4, 23.7, 448, 32),
    "rtx5070": GpuSpec(12, (12, 0), 61.7, 30.9, 672, 64),
    "rtx5070ti": GpuSpec(16, (12, 0), 87.9, 43.9, 896, 64),
    "rtx5080": GpuSpec(16, (12, 0), 112.6, 56.3, 960, 64),
    "rtx5090": GpuSpec(32, (12, 0), 209.5, 104.8, 1792, 64),
    "t4": GpuSpec(15, (7, 5), 65, 8.1, 320, 16, sustained=_POWER_LIMITED),
    "a10": GpuSpec(22.5, (8, 6), 125, 31.2, 600, 32, sustained=_POWER_LIMITED),
    "l4": GpuSpec(22.5, (8, 9), 121, 30.3, 300, 32, sustained=_POWER_LIMITED),
    "l40s": GpuSpec(45, (8, 9), 362, 91.6, 864, 32, sustained=_POWER_LIMITED),
    "a100": GpuSpec(80, (8, 0), 312, 19.5, 2039, 32, 300, sustained=_POWER_LIMITED),
    "a10040gb": GpuSpec(40, (8, 0), 312, 19.5, 1555, 32, 300, sustained=_POWER_LIMITED),
    "h100": GpuSpec(80, (9, 0), 989, 67, 3350, 64, 450, sustained=_POWER_LIMITED),
    "h200": GpuSpec(140, (9, 0), 989, 67, 4800, 64, 450, sustained=_POWER_LIMITED),
}


def gpus_named(names: str) -> list[GpuSpec]:
    """Look up a comma-separated list of GPU names. Case, spaces, hyphens and the maker's name do not matter."""
    found = []
    for name in names.split(","):
        key = re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())
        if key not in GPUS:
            raise InputError.about(
                "the GPU {name!r} is not known; try {guess}, or list the known ones with $card help",
                name=name[:40],
                guess=nearest(key[:40], GPUS),
            )
        found.append(GPUS[key])
    return found


def weakest(gpus: list[GpuSpec]) -> GpuSpec:
    """Combine several GPUs' data sheets into one that has the lowest of each figure.

    The ranks of a job hold equal shares and wait for each other, so the weakest sets the pace.
    """
    return GpuSpec(**{name: min(getattr(gpu, name) for gpu in gpus) for name in vars(gpus[0])})
