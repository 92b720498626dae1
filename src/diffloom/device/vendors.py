"""Detecting an accelerator that torch cannot use, to tell the user why a job runs on the CPU."""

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
# For each PCI vendor ID: a description, its attribute in `torch.version`, and a program that its driver installs.
_VENDORS = {
    "0x10de": ("an NVIDIA GPU", "cuda", "nvidia-smi"),
    "0x1002": ("an AMD GPU", "hip", "amd-smi"),
    "0x8086": ("an Intel GPU", "xpu", "xpu-smi"),
}


def _gpu_vendors() -> set[str]:
    """Return the vendor IDs of the GPUs on Linux's PCI bus. Integrated GPUs are seldom worth using, and are skipped."""
    vendors = set()
    for slot in (_ROOT / "sys/bus/pci/devices").glob("*"):
        if (slot / "class").read_text().startswith("0x03"):
            vram = slot / "mem_info_vram_total"
            is_small = vram.exists() and int(vram.read_text()) < 4 << 30
            if not is_small and not slot.name.startswith("0000:00:02."):
                vendors.add((slot / "vendor").read_text().strip())
    return vendors


def unusable_accelerator() -> str | None:
    """Explain why torch cannot use this machine's accelerator and how to fix that, or return None if there is none."""
    if any(os.environ.get(name) in ("", "-1") for name in _HIDING):
        return None
    if sys.platform == "darwin" and "ARM64" in platform.version():
        return "torch cannot use this Mac's GPU; it needs macOS 14 or later, and a Python for arm64"
    if any((_ROOT / "dev").glob("davinci[0-9]*")):
        return f"torch cannot use this machine's Ascend NPU; install torch_npu. {ASCEND_REMEDY}"
    present = _gpu_vendors()
    for vendor, (name, build, program) in _VENDORS.items():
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


@functools.cache  # Warn only once in a process.
def warn_of_unusable_accelerator() -> None:
    """Log a warning if a job falls back to the CPU on a machine with an accelerator that torch cannot use."""
    if reason := unusable_accelerator():
        log.warning("running on the CPU, since %s; set the device to cpu to silence this warning", reason)
