"""Manifests: JSON files that describe a folder, with a format version and a checksum of their own content."""

from pathlib import Path

from diffloom.errors import InputError
from diffloom.io.storage import key_of, read_json, write_json
from diffloom.io.versions import Stored, StoredFormat


class DamagedManifestError(InputError):
    """A manifest is missing, unreadable, or does not match its checksum."""


def write_manifest(path: Path, stored_format: StoredFormat, content: Stored) -> Stored:
    """Write a JSON manifest with its format version and a checksum. Return `content` with the version added."""
    manifest = {"version": stored_format.version, **content}
    write_json(path, manifest | {"checksum": key_of(manifest)})
    return manifest


def read_manifest(path: Path, stored_format: StoredFormat, remedy: str = "restore it from a copy") -> Stored:
    """Read a manifest, verify its checksum, and then migrate it to the current version.

    `remedy` tells the user what to do if the checksum is wrong.
    """
    try:
        manifest = read_json(path)
    except InputError as error:
        raise DamagedManifestError(error.message) from None
    checksum = manifest.pop("checksum", None)
    if checksum != key_of(manifest):
        raise DamagedManifestError(f"{path} was changed or damaged, and does not match its checksum; {remedy}")
    return stored_format.migrate(manifest, path)
