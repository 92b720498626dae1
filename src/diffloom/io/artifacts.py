"""The disk cache of compiled results, such as ONNX stages. The least recently used entries are evicted."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import diffusers
import torch

from diffloom.io.cache import lock_of, rebuild_unless_intact
from diffloom.io.eviction import Lease, limit_from
from diffloom.io.storage import cache_folder, key_of, sha256_of


def folder() -> Path:
    """Return the folder of the cache that holds compiled results."""
    return cache_folder() / "compiled-v2"


@functools.cache
def code_identity() -> str:
    """Return a hash of diffloom's source and of torch's and diffusers' versions, on which compiled results depend."""
    own = [sha256_of(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return key_of(torch.__version__, diffusers.__version__, own)


@contextmanager
def entry(key: str, build: Callable[[Path], None]) -> Iterator[Path]:
    """Yield the folder of a compiled result in the cache, calling `build` if it is missing or damaged.

    No job can evict the folder until the context exits.
    """
    limit = limit_from("DIFFLOOM_COMPILED_LIMIT", "64GiB")
    path = folder() / key
    lease = Lease(folder())
    lease.claim([path])
    with lock_of(path):
        if rebuild_unless_intact(path, build):
            lease.tidy(limit)
        yield path
