"""The adapters that requests can name, and those of them that are on the device."""

import itertools
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from diffloom.assembly.switching import AdapterLoader
from diffloom.core.errors import InputError
from diffloom.core.options import AdapterChoice
from diffloom.core.storage import remembered_sha256
from diffloom.data.prompt_syntax import adapters_in
from diffloom.serving.messages import AdapterFile
from diffloom.split.group import Group
from diffloom.weights.adapters import adapter_file, read_adapter


def list_adapters(folder: str | None) -> dict[str, AdapterFile]:
    """What the folder holds now: files, and runs that have finished, without their checkpoints."""
    found, known = {}, adapters_in(folder) if folder else {}
    runs = {path for path in known.values() if path.is_dir()}
    for name, path in sorted(known.items()):
        parts = path.relative_to(folder or "").parts
        # A name with bytes that are no text could not be sent as JSON.
        if runs.isdisjoint(path.parents) and name.isprintable() and not any(each.startswith(".") for each in parts):
            with suppress(InputError, OSError):
                status = (file := adapter_file(str(path))).stat()
                found[name] = AdapterFile(name, str(file), (status.st_size, status.st_mtime_ns))
    return found


class ResidentAdapters:
    """When there are too many, the one leaves that was used longest ago."""

    def __init__(self, loader: AdapterLoader, replica: Group, most: int) -> None:
        self._loader, self._replica, self._most = loader, replica, most
        self._loads = itertools.count()
        self._names: dict[AdapterFile, str] = {}
        self.digests: dict[str, str] = {}
        """By what the layers call each."""
        self.rescaling: set[str] = set()
        """The DoRAs, whose order in a stack matters."""

    def name_of(self, file: AdapterFile, in_use: Collection[AdapterFile]) -> str:
        """Load it if need be, and return what the layers call it."""
        self._names[file] = self._names.pop(file) if file in self._names else self._load(file, in_use)
        return self._names[file]

    def _load(self, file: AdapterFile, in_use: Collection[AdapterFile]) -> str:
        name = f"file_{next(self._loads)}"  # A recorded graph knows an adapter's weights by this name.
        try:
            with self._replica.refusing_together():
                self._add(name, file, in_use)
        except InputError as error:
            self._delete(name)
            message = str(error).replace(file.path, repr(file.name)).replace(str(Path(file.path).parent), "")
            raise InputError(
                message if file.name in message else f"the adapter {file.name!r} cannot be used: {message}"
            ) from None
        return name

    def _add(self, name: str, file: AdapterFile, in_use: Collection[AdapterFile]) -> None:
        for unused in [each for each in self._names if each not in in_use][: max(0, len(self._names) + 1 - self._most)]:
            self._delete(self._names.pop(unused))
        if not Path(file.path).is_file():
            raise InputError("its file is gone, or is not on every machine")
        try:
            adapter = read_adapter(AdapterChoice(file.path), self._loader.target)
            self.digests[name] = remembered_sha256(Path(file.path))
            self._loader.add(name, adapter)
        except (OSError, RuntimeError, ValueError, MemoryError, SafetensorError) as error:
            raise InputError(str(error)) from None  # So that the other ranks learn of it.
        if any(update.magnitude is not None for updates in adapter.values() for update in updates.values()):
            self.rescaling.add(name)

    def _delete(self, name: str) -> None:
        self.rescaling.discard(name)
        self.digests.pop(name, None)
        self._loader.remove(name)
