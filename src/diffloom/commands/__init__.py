"""What the commands do, without their parsing and printing. The Python API calls the same functions."""

from collections.abc import Iterator
from contextlib import contextmanager

from diffloom.device.plugins import explaining_broken_plugins
from diffloom.io.libraries import explaining_missing_libraries
from diffloom.runtime.importing import keep_bitsandbytes_offline


@contextmanager
def explaining_imports() -> Iterator[None]:
    """Prepare for a command's heavy imports, and turn those that fail into errors that say what to install."""
    keep_bitsandbytes_offline()
    with explaining_broken_plugins(), explaining_missing_libraries():
        yield
