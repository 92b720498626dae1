"""Noticing an accelerator that torch cannot use, which would leave a job on the CPU unexplained."""

import functools
import os
import platform
import shutil
import sys
from pathlib import Path

import torch

from diffloom.device.plugins import ASCEND_REMEDY
from diffloom.io.logs import log

_ROOT = Path("/")
_HIDING = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
# By PCI vendor: the name, torch's name for its build, and what its driver puts on the path of any system.
_MAKERS = {
    "0x10de": ("an NVIDIA GPU", "cuda", "nvidia-smi"),
    "0x1002": ("an AMD GPU", "hip", "amd-smi"),
    "0x8086": ("an Intel GPU", "xpu", "xpu-smi"),
}


def _gpu_makers() -> set[str]:
    """List the makers of the GPUs on Linux's PCI bus, without those inside a CPU, which are seldom worth using."""
    makers = set()
    for card in (_ROOT / "sys/bus/pci/devices").glob("*"):
        if (card / "class").read_text().startswith("0x03"):
            vram = card / "mem_info_vram_total"
            is_small = vram.exists() and int(vram.read_text()) < 4 << 30
            if not is_small and not card.name.startswith("0000:00:02."):
                makers.add((card / "vendor").read_text().strip())
    return makers


def unusable_accelerator() -> str | None:
    """Return the cause and the remedy, if the machine has an accelerator that torch has not found."""
    if any(os.environ.get(name) in ("", "-1") for name in _HIDING):
        return None
    if sys.platform == "darwin" and "ARM64" in platform.version():
        return "torch cannot use this Mac's GPU; it needs macOS 14 or later, and a Python for arm64"
    if any((_ROOT / "dev").glob("davinci[0-9]*")):
        return f"torch cannot use this machine's Ascend NPU; install torch_npu. {ASCEND_REMEDY}"
    present = _gpu_makers()
    for vendor, (name, build, program) in _MAKERS.items():
        if vendor in present or shutil.which(program):
            if version := getattr(torch.version, build, None):
                return (
                    f"this machine has {name}, but torch, built for {build} {version}, cannot reach it; "
                    "install or update its driver, and in a container pass the GPU in"
                )
            return (
                f"this machine has {name}, but torch {torch.__version__} was not built for it; "
                "install the build that https://pytorch.org/get-started names"
            )
    return None


@functools.cache  # Once for a process.
def warn_of_unusable_accelerator() -> None:
    if reason := unusable_accelerator():
        log.warning("running on the CPU, since %s; --device cpu silences this warning", reason)
