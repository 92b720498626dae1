"""Checking for libraries that only some features need. If one is missing, the error says how to install it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from diffloom.errors import InputError

_SERVER = "serving", "fastapi uvicorn greenlet prometheus-client python-multipart"
# For each module: the feature that needs it, and the packages to install.
_FEATURES = {
    "av": ("reading or writing a video file", "av"),
    "bitsandbytes": ("an 8-bit optimizer, or NF4 on a GPU,", "bitsandbytes"),
    "ftfy": ("this model's pipeline", "ftfy"),
    "gguf": ("reading a GGUF file", "gguf"),
    "httpx": ("talking to a server", "httpx"),
    "imagehash": ("looking for near-duplicates", "imagehash"),
    "matplotlib": ("plotting the losses", "matplotlib"),
    "pillow_heif": ("reading a HEIF image", "pillow-heif"),
    "pyarrow": ("reading a Parquet file", "pyarrow"),
    "scipy": ("this noise schedule, or comparing images,", "scipy"),
    "skimage": ("comparing images", "scikit-image"),
    **dict.fromkeys(("fastapi", "greenlet", "prometheus_client", "python_multipart", "starlette", "uvicorn"), _SERVER),
}


class MissingLibraryError(InputError):
    """A feature needs a library that is not installed. The message has the install command."""

    @classmethod
    def of(cls, module: str) -> "MissingLibraryError":
        feature, packages = _FEATURES[module]
        return cls(f"{feature} needs {module}, which is not installed; run: pip install {packages}")


def require_library(module: str) -> None:
    """Raise `MissingLibraryError` now if a library is missing, so that a job does not fail after its slow work."""
    if find_spec(module) is None:
        raise MissingLibraryError.of(module)


@contextmanager
def explaining_missing_libraries() -> Iterator[None]:
    """Turn the failed import of an optional library into an error with its install command."""
    try:
        yield
    except (ModuleNotFoundError, NameError) as error:  # Some stock pipelines use a library that they did not find.
        module = (error.name or "").partition(".")[0]
        if module not in _FEATURES:
            raise
        raise MissingLibraryError.of(module) from error
