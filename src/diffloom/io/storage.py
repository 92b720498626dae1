"""File helpers: atomic writes that survive a crash, checks of output paths, JSON, and content hashes."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from diffloom.errors import DiffloomError, InputError

_PARTIAL = ".partial"
_SAMPLES = 256
_SAMPLE_BYTES = 16 << 10


def cache_folder() -> Path:
    """Return diffloom's cache folder: `DIFFLOOM_CACHE`, or else the system's usual place."""
    return Path(os.environ.get("DIFFLOOM_CACHE") or platformdirs.user_cache_dir("diffloom")).expanduser()


def require_cache(folder: Path) -> None:
    """Create a folder in the cache, and raise `InputError` if it cannot be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"the cache {folder} cannot be written ({error.strerror}); set DIFFLOOM_CACHE to another folder"
        ) from None


def require_writable_folder(folder: Path) -> None:
    """Raise `InputError` if an output folder could not be created or written. The folder is not created."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file; give a folder for the output")
    if not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not writable; give another folder for the output")


def require_new_folder(folder: Path) -> None:
    """Raise `InputError` unless an output folder is writable, and either absent or empty."""
    require_writable_folder(folder)
    # A mount point has lost+found, and a killed job leaves a hidden folder.
    if any(path.name != "lost+found" for path in folder.glob("[!.]*")):
        raise InputError(f"{folder} is not empty; give a new folder")


def require_new_file(path: Path) -> None:
    """Raise `InputError` if an output file exists already, or could not be written."""
    require_writable_folder(path.parent)
    if path.exists():
        raise InputError(f"{path} exists already; remove it, or give another name")


def partial_name(path: Path) -> Path:
    """Return a unique hidden path beside `path`, to write to before renaming."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_PARTIAL}")


def final_name(path: Path) -> str | None:
    """Return the name that a path from `partial_name` will be renamed to, or None for any other path."""
    if not (path.name.startswith(".") and path.name.endswith(_PARTIAL)):
        return None
    return path.name[1:].removesuffix(_PARTIAL).rpartition(".")[0]


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Delete the half-written files that killed jobs left in a folder. The caller must hold the folder's lock."""
    for path in folder.glob(f".*{_PARTIAL}"):
        remove(path)


def _sync(path: Path) -> None:
    """Flush a file or a folder's listing to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Re-raise an error about a full or read-only disk with `path` as its file name.

    The original error names a temporary file, or no file at all.
    """
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def _sync_all(root: Path) -> None:
    for written in (*root.rglob("*"), root):
        _sync(written)


@contextmanager
def filling(folder: Path, last: str = "") -> Iterator[Path]:
    """Yield a temporary subfolder to write into, and on success move its entries into `folder`.

    The entry named `last` moves last. `folder` itself is never replaced, since it may be a mount point or a link, or
    hold what someone else saves meanwhile.
    """
    is_new = not folder.exists()
    partial = partial_name(folder / "new")
    try:
        with naming(folder):
            partial.mkdir(parents=True)
            yield partial
            _sync_all(partial)
    except BaseException:
        remove(partial)
        with suppress(OSError):
            if is_new:
                folder.rmdir()
        raise
    names = sorted((path.name for path in partial.iterdir()), key=lambda name: name == last)
    if taken := [name for name in names if (folder / name).exists()]:
        kept = partial.rename(folder / partial.name.strip(".").removesuffix(_PARTIAL))
        raise DiffloomError(
            f"{folder / taken[0]} was created by something else meanwhile, so the result is in {kept}; "
            "use it there, or move it"
        )
    for name in names:
        (partial / name).rename(folder / name)
    partial.rmdir()
    _sync(folder)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write a file or folder to, and on success flush it and rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(path)
    displaced = partial_name(path)
    try:
        with naming(path):
            yield partial
            _sync_all(partial)
        if path.is_dir():  # A rename cannot replace a folder that has content.
            path.rename(displaced)
        partial.replace(path)
        _sync(path.parent)
    finally:
        remove(partial)
        remove(displaced)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically."""
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def copy_file(source: Path, path: Path) -> None:
    """Copy a file atomically."""
    with atomically(path) as partial:
        shutil.copyfile(source, partial)


def write_json(path: Path, value: object) -> None:
    """Write a JSON file atomically."""
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object, and raise `InputError` if it is missing or holds anything else."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path} is missing; restore it or download it again") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not readable JSON ({error}); restore it or download it again") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold a JSON object; restore it or download it again")
    return value


def checksums_in(folder: Path, digest: Callable[[Path], str] | None = None) -> dict[str, str]:
    """Return the SHA-256 of every file under a folder, by relative path. `digest` replaces the hash function."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): (digest or sha256_of)(path) for path in files}


def key_of(*parts: object) -> str:
    """Return a stable SHA-256 of values that JSON can hold, for use as a cache key or an identity."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sampled_sha256(path: Path) -> str:
    """Return a quick hash of a file's size and of small samples from all over it, without reading it whole."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def remembered_sha256(path: Path) -> str:
    """Return a file's SHA-256. A large file's is cached on disk, and computed again only if the file has changed."""
    stat = path.stat()
    if stat.st_size < 64 << 20:
        return sha256_of(path)
    identity = key_of(str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    cached = cache_folder() / "digests-v1" / identity
    with suppress(OSError):
        digest = cached.read_text()
        if len(digest) == 64:
            return digest
    digest = sha256_of(path)
    with suppress(OSError):  # A read-only cache costs only time.
        write_text(cached, digest)
    return digest
