import contextlib
import dataclasses
import functools
import gc
import logging
import os

# Set before any library reads them. Tests never use the network, and workers share the cores.
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
os.environ.update(TRANSFORMERS_VERBOSITY="error", DIFFUSERS_VERBOSITY="error")

import pytest

from diffloom.device import capabilities
from diffloom.families import FAMILIES
from diffloom.families.shared.seeded import save_tiny_pipeline
from support.datasets import write_photos
from support.marks import IMAGE_FAMILIES, VARIANTS, matrix
from support.stock import write_stock_adapter
from support.tasks import small_references, write_editor
from support.video import save_wan

collect_ignore = ["cuda", "interpreted"]  # `make cuda` names these folders, in an environment of its own.


def pytest_collection_finish():
    gc.freeze()  # Training collects garbage, and would walk all that has been imported each time.


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("DIFFLOOM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()  # Only the compiled kernels are shared, since every new process would build them.
    (tmp_path / "cache" / "native-v1").symlink_to(pytestconfig.cache.mkdir("native"))
    yield
    log = logging.getLogger("diffloom")
    log.handlers, log.propagate = [], True


@pytest.fixture(autouse=True)
def _same_host_for_the_planner(monkeypatch):
    """It would otherwise plan with this machine's memory, cores and instruction set."""

    def figures(kind, dtype):
        usual = capabilities.nominal_figures(kind, dtype)
        return dataclasses.replace(usual, speed=120e9) if kind == "cpu" else usual

    monkeypatch.setattr("diffloom.planning.hardware.free_memory", lambda device, sharing: 16 << 30)
    monkeypatch.setattr("diffloom.planning.hardware.nominal_figures", figures)


@pytest.fixture(params=[*(name for name in IMAGE_FAMILIES if name not in VARIANTS), *matrix(*zip(VARIANTS))])
def family(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From a family's name, the folder of its tiny pipeline. Copy it before changing it."""

    @functools.cache
    def folder(family, seed=0):
        path = tmp_path_factory.mktemp(family)
        save_tiny_pipeline(FAMILIES[family], path, seed)
        return path

    return folder


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    """From a kind of Wan, the folder of its tiny pipeline."""
    return functools.cache(lambda kind="text": save_wan(kind, tmp_path_factory.mktemp("wan") / "model"))


@pytest.fixture(scope="session")
def adapter(tiny, tmp_path_factory):
    """From a family's name, an adapter that peft and diffusers wrote."""

    @functools.cache
    def file(family, **options):
        return write_stock_adapter(tiny(family), tmp_path_factory.mktemp("adapter"), **options)

    return file


@pytest.fixture
def editor(tiny, tmp_path):
    """From a family's name, its model that edits, and a function that loads that with stock diffusers."""
    with contextlib.ExitStack() as patches:
        for patch in small_references():
            patches.enter_context(patch)
        yield lambda name: write_editor(name, tiny(name), tmp_path / "editor")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))
