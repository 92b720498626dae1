"""The adapters that requests can name, and those of them that are on the device."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from diffloom.assembly.switching import AdapterLoader
from diffloom.data.adapter_folder import AdapterFolder, UnknownAdapterError
from diffloom.errors import InputError
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.logs import log
from diffloom.io.storage import remembered_sha256
from diffloom.serving.queue.messages import AdapterFile
from diffloom.serving.worker import pauses
from diffloom.split.group import Group
from diffloom.weights.adapters import Adapter, AdapterTarget, adapter_file, check_header, read_adapter

InUse = Callable[[], Collection[AdapterFile]]
_READER = ThreadPoolExecutor(1)


class AdapterCatalogue:
    """The adapters in `--loras` that this model can use, judged by their headers."""

    def __init__(self, folder: str | None, target: AdapterTarget) -> None:
        self._folder, self._target = folder, target
        self._objection = functools.lru_cache(1 << 16)(self._find_objection)

    def names(self) -> list[str]:
        found, folder = [], self._folder and AdapterFolder(self._folder)
        for name, path in (folder.listed() | folder.saved_steps()).items() if folder else ():
            with suppress(InputError):
                found.append(self._usable(name, path).name)
        return found

    def find(self, names: Sequence[str]) -> list[AdapterFile]:
        if not names:
            return []
        if not self._folder:
            raise UnknownAdapterError(f"there is no adapter {names[0][:100]!r}; the server was started without --loras")
        folder = AdapterFolder(self._folder)
        found = {name: self._usable(*folder.find(name)) for name in dict.fromkeys(names)}
        return [found[name] for name in names]

    def _usable(self, name: str, path: Path) -> AdapterFile:
        try:
            status = (file := adapter_file(str(path))).stat()
        except (InputError, OSError):
            reason = "its run has not finished" if path.is_dir() else "its file is gone"
            raise UnknownAdapterError(f"there is no adapter {name!r}: {reason}") from None
        found = AdapterFile(name, str(file), (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))
        if objection := self._objection(found):
            raise InputError(objection)
        return found

    def _find_objection(self, file: AdapterFile) -> str | None:
        try:
            check_header(Path(file.path), self._target)
        except (InputError, OSError) as error:
            log.warning("an adapter in --loras is not offered to clients: %s", error)
            return _for_client(error, file)
        return None


def _for_client(error: Exception, file: AdapterFile) -> str:
    message = str(error).replace(file.path, repr(file.name)).replace(str(Path(file.path).parent), "")
    return message if file.name in message else f"the adapter {file.name!r} cannot be used: {message}"


class ResidentAdapters:
    """The adapters on the device. When there are too many, the one that was used longest ago leaves."""

    def __init__(self, loader: AdapterLoader, replica: Group, most: int) -> None:
        self._loader, self._replica, self._most = loader, replica, most
        self._loads, self._is_loading = itertools.count(), False
        self._names: dict[AdapterFile, str] = {}
        self.digests: dict[str, str] = {}
        """By what the layers call each."""
        self.rescaling: set[str] = set()
        """The DoRAs, whose order in a stack matters."""

    def name_of(self, file: AdapterFile, in_use: InUse) -> str:
        """Load it if need be, and return what the layers call it. Other images keep stepping while it is read."""
        while self._is_loading and file not in self._names:
            pauses.pause()
        self._names[file] = self._names.pop(file) if file in self._names else self._load(file, in_use)
        return self._names[file]

    def clear(self) -> None:
        while self._names:
            self._delete(self._names.popitem()[1])

    def _load(self, file: AdapterFile, in_use: InUse) -> str:
        name = f"file_{next(self._loads)}"  # A recorded graph knows an adapter's weights by this name.
        reading, self._is_loading = _READER.submit(self._read, file), True
        try:
            pauses.wait_for(reading, self._replica)
            with self._replica.sync_input_errors():
                self._add(name, reading, in_use())
        except InputError as error:
            self._delete(name)
            raise InputError(_for_client(error, file)) from None
        finally:
            self._is_loading = False
        return name

    def _read(self, file: AdapterFile) -> tuple[Adapter, str]:
        if not Path(file.path).is_file():
            raise InputError("its file is gone, or is not on every machine")
        adapter = read_adapter(AdapterChoice(file.path, portion=file.portion), self._loader.target)
        return adapter, remembered_sha256(Path(file.path))

    def _add(self, name: str, reading: Future[tuple[Adapter, str]], in_use: Collection[AdapterFile]) -> None:
        for unused in [each for each in self._names if each not in in_use][: max(0, len(self._names) + 1 - self._most)]:
            self._delete(self._names.pop(unused))
        try:
            adapter, self.digests[name] = reading.result()
            self._loader.add(name, adapter)
        except (OSError, RuntimeError, ValueError, MemoryError, SafetensorError) as error:
            raise InputError(str(error)) from None  # So that the other ranks learn of it.
        if any(update.needs_whole_weight for updates in adapter.values() for update in updates.values()):
            self.rescaling.add(name)

    def _delete(self, name: str) -> None:
        self.rescaling.discard(name)
        self.digests.pop(name, None)
        self._loader.remove(name)
