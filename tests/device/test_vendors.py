"""What diffloom makes of each vendor's machine, from what that machine would report."""

import os
import types

import pytest
import torch

from diffloom.device import capabilities, vendors
from diffloom.training.strategies import zero
from support.commands import invoke, refusal
from support.stock import difference


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Puts cards on the PCI bus of a Linux machine whose torch is for the CPU alone."""
    monkeypatch.setattr(vendors, "_ROOT", root := tmp_path / "root")
    monkeypatch.setattr(vendors.shutil, "which", lambda *program, **options: None)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    for build in ("cuda", "hip", "xpu"):
        monkeypatch.setattr(torch.version, build, None)
    for name in vendors._HIDING:
        monkeypatch.delenv(name, raising=False)

    def add(address, vendor, kind="0x030000", **more):
        (card := root / "sys/bus/pci/devices" / address).mkdir(parents=True)
        for name, value in {"vendor": vendor, "class": kind, **more}.items():
            (card / name).write_text(f"{value}\n")

    vendors.warn_of_unusable_accelerator.cache_clear()
    return add


def test_a_gpu_that_torch_cannot_use_is_named(machine, tiny, tmp_path, monkeypatch):
    machine("0000:01:00.0", "0x10de")
    command = "generate", tiny("sana"), "a fox", "--steps=1", "-o", tmp_path / "out"
    assert "NVIDIA" not in invoke(*command, "--device=cpu").stderr
    assert "running on the CPU, since this machine has an NVIDIA GPU" in invoke(*command).stderr
    assert "was not built for it" in refusal(*command, "--device=cuda")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "update its driver" in vendors.unusable_accelerator()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert vendors.unusable_accelerator() is None


def test_other_cards_are_not(machine):
    machine("0000:00:02.0", "0x8086")
    machine("0000:05:00.0", "0x1002", mem_info_vram_total=512 << 20)
    machine("0000:06:00.0", "0x10de", kind="0x020000")
    assert vendors.unusable_accelerator() is None
    machine("0000:07:00.0", "0x1002", mem_info_vram_total=16 << 30)
    assert "an AMD GPU" in vendors.unusable_accelerator()


@pytest.mark.parametrize(("version", "dtype"), [((13, 6), torch.float16), ((14, 0), torch.bfloat16)])
def test_a_mac_gets_bf16_where_its_system_has_it(version, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *least: version >= least)
    monkeypatch.setattr(capabilities, "has_fast_matmul", capabilities.has_fast_matmul.__wrapped__)
    assert capabilities.choose_dtype("auto", torch.device("mps")) == dtype


def test_sdxl_offloads_on_a_mac(tiny, tmp_path, monkeypatch):
    """There, its pipeline casts the autoencoder to the latents' dtype."""
    command = "generate", tiny("sdxl"), "a fox", "--steps=2", "--seed=1", "--device=cpu", "--dtype=bf16"
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for options in (["--offload"], []):
        assert invoke(*command, *options, "-o", tmp_path).exit_code == 0
    assert difference(*tmp_path.glob("*.png")) <= 12  # An offloaded layer may take another bf16 kernel.


def test_deepspeed_is_told_the_devices_index(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(zero.Zero, "_start", lambda self, *given: setattr(self, "seen", os.environ["LOCAL_RANK"]))
    strategy = zero.Zero(None, (), None, types.SimpleNamespace(device=torch.device("cuda", 1)))
    assert (strategy.seen, os.environ["LOCAL_RANK"]) == ("1", "0")
