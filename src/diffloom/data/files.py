"""Listing and reading a dataset's files, whether they are in a folder, on the Hub, in a zip or inside tars."""

import gzip
import os
import posixpath
import re
import shutil
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from diffloom.errors import InputError
from diffloom.io import hub
from diffloom.io.cache import cached
from diffloom.io.storage import cache_folder, remembered_sha256

MAX_FILE_BYTES = 1 << 30
MAX_MEMBERS = 5_000_000
MAX_EXPANSION = 100
# Small archives of flat test images can exceed any ratio, and do no harm.
_ALWAYS_ALLOWED_BYTES = 256 << 20
_TAR = "archive.tar"
_SYSTEM_FOLDERS = ("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir")
_ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError)


@dataclass(frozen=True, slots=True)
class File:
    """A file of a dataset: either a file on disk, or the `size` bytes at `offset` in a tar."""

    name: str
    """The file's path within the dataset, with `/` between folders. A tar counts as a folder."""
    path: str
    offset: int = 0
    size: int | None = None

    @property
    def suffix(self) -> str:
        """The file's extension, in lower case."""
        return posixpath.splitext(self.name)[1].lower()

    def read(self, limit: int = MAX_FILE_BYTES) -> bytes:
        """Return the file's content, or raise an `InputError` if it is unreadable or has more than `limit` bytes."""
        try:
            size = Path(self.path).stat().st_size if self.size is None else self.size
            if size > limit:
                raise InputError(f"{self.name} is larger than the limit of {limit:,} bytes; shorten or remove it")
            if not Path(self.path).is_file():  # Opening a pipe would block for ever.
                raise InputError(f"{self.name} is not an ordinary file; remove it from the dataset")
            with Path(self.path).open("rb") as stream:
                stream.seek(self.offset)
                return stream.read(size)
        except OSError as error:
            raise InputError(f"{self.name} cannot be read ({error.strerror}); check its path and permissions") from None

    def first_bytes(self) -> bytes:
        """Return the first 16 bytes, which tell a file's format, or none if the file cannot be read."""
        with suppress(InputError):
            return replace(self, size=16 if self.size is None else min(16, self.size)).read()
        return b""


def find_dataset(name: str) -> Path:
    """Return a dataset's local path, after downloading it from the Hub or unpacking its zip if necessary."""
    path = hub.local_path(name) or hub.fetch_dataset(name)
    if path.is_file() and path.suffix.lower() == ".zip":
        return _unpacked(path, _unzip)
    return path


def list_files(root: Path, problems: list[str]) -> list[File]:
    """List a dataset's files and its tars' members, without hidden and system files, in the same order everywhere."""
    files = []
    for file in _walk(root) if root.is_dir() else [File(root.name, str(root))]:
        if file.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
            files += _tar_members(file, problems)
        else:
            files.append(file)
    return sorted(files, key=lambda file: unicodedata.normalize("NFC", file.name).split("/"))


def _is_hidden_or_system(part: str) -> bool:
    return part.startswith((".", "~$")) or part in _SYSTEM_FOLDERS


def _walk(root: Path) -> Iterator[File]:
    """Yield the files below a folder, following each link once, and skipping the output folders of training runs."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read ({error.strerror}); check its permissions")

    seen = set()
    for parent, folders, names in os.walk(root, followlinks=True, onerror=refuse):
        is_run = {"run.json", "config.yaml"} <= set(names)  # A run's samples are no training data.
        if (real := os.path.realpath(parent)) in seen or is_run:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_hidden_or_system(name))
        for path in (Path(parent, name) for name in names if not _is_hidden_or_system(name)):
            yield File(path.relative_to(root).as_posix(), str(path))


def _member_parts(name: str, archive: object) -> list[str]:
    """Split an archive member's path into its parts, and refuse one that leads outside the archive."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts or re.match(r"[/\\]|[A-Za-z]:", name):
        raise InputError(f"{archive} has the member {name!r}, which points outside it; pack the dataset again")
    return parts


def _tar_members(archive: File, problems: list[str]) -> list[File]:
    """List a tar's members from its headers. They are not extracted, but read later by their offsets."""
    path = Path(archive.path)
    members = {}
    if not archive.name.lower().endswith(".tar"):
        path = _unpacked(path, _gunzip) / _TAR
    try:
        with tarfile.open(path, "r:") as tar:
            for count, member in enumerate(tar):
                parts = _member_parts(member.name, archive.name)
                name = "/".join([archive.name, *parts])
                if count >= MAX_MEMBERS:
                    raise InputError(f"{archive.name} has more than {MAX_MEMBERS:,} members; split it")
                if member.isdir() or any(map(_is_hidden_or_system, parts)):
                    continue
                if member.isreg() and not member.issparse():
                    members[name] = File(name, str(path), member.offset_data, member.size)
                else:
                    problems.append(f"{name} is a link or special file, which is never followed; pack the file itself")
            # tarfile does not notice a file that is cut off between two members.
            if tar.offset + tarfile.BLOCKSIZE > path.stat().st_size:
                problems.append(f"{archive.name} is cut off; download it again")
    except tarfile.TarError as error:
        problems.append(f"{archive.name} is cut off or damaged ({error}); download it again")
        return []
    return list(members.values())


def _unpacked(archive: Path, unpack: Callable[[Path, Path, int], None]) -> Path:
    """Unpack a compressed archive into the cache, once, and return its folder there.

    Unlike those of a plain tar, its members cannot be read in place by their offsets.
    """
    limit = max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.stat().st_size)
    try:
        return cached(
            cache_folder() / "archives-v2" / remembered_sha256(archive), lambda folder: unpack(archive, folder, limit)
        )
    except (*_ARCHIVE_ERRORS, NotADirectoryError, FileExistsError, IsADirectoryError) as error:
        raise InputError(f"{archive} cannot be unpacked ({error}); download or pack it again") from None


def _too_large(archive: Path) -> InputError:
    return InputError(
        f"{archive} expands over {MAX_EXPANSION} times, or to over {MAX_MEMBERS:,} files; "
        "if it really is a dataset, unpack it yourself"
    )


def _unzip(archive: Path, folder: Path, limit: int) -> None:
    with zipfile.ZipFile(archive) as zipped:
        members = [member for member in zipped.infolist() if not member.filename.endswith(("/", "\\"))]
        # zipfile never returns more than a member's stated size, so the directory can be trusted.
        if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > limit:
            raise _too_large(archive)
        for member in members:
            path = folder.joinpath(*_member_parts(_member_name(member), archive))
            path.parent.mkdir(parents=True, exist_ok=True)
            with zipped.open(member) as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)


def _member_name(member: zipfile.ZipInfo) -> str:
    """Return a zip member's name, also if macOS has written it in UTF-8 without setting the flag for that."""
    if not member.flag_bits & 0x800:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode("utf-8")
    return member.filename


def _gunzip(archive: Path, folder: Path, limit: int) -> None:
    with gzip.open(archive) as source, (folder / _TAR).open("wb") as target:
        while piece := source.read(1 << 20):
            if target.tell() + len(piece) > limit:
                raise _too_large(archive)
            target.write(piece)
