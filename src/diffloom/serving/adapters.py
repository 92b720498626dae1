"""The LoRAs in the server's `--loras` folder: finding them by name, and caching them on the device."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from diffloom.assembly.switching import AdapterLoader
from diffloom.data.lora_folder import AdapterFolder, UnknownAdapterError
from diffloom.errors import InputError, as_flag, describe
from diffloom.io.logs import log
from diffloom.io.storage import remembered_sha256
from diffloom.loras.choice import AdapterChoice
from diffloom.serving.queue.messages import AdapterFile
from diffloom.serving.worker import pauses
from diffloom.split.group import Group
from diffloom.weights.adapter_keys import check_header
from diffloom.weights.adapter_target import Adapter, AdapterTarget
from diffloom.weights.adapters import adapter_file, read_adapter

_READER = ThreadPoolExecutor(1)


class AdapterCatalogue:
    """The LoRAs in the `--loras` folder that fit one model, as far as their headers show."""

    def __init__(self, folder: str | None, target: AdapterTarget) -> None:
        self._folder = folder
        self._target = target
        self._cached_problem = functools.lru_cache(1 << 16)(self._problem_with)

    def names(self) -> list[str]:
        """Return the names of the usable LoRAs, including the steps that training runs have saved."""
        if not self._folder:
            return []
        folder = AdapterFolder(self._folder)
        names = []
        for name, path in (folder.listed() | folder.saved_steps()).items():
            with suppress(InputError):
                names.append(self._checked(name, path).name)
        return names

    def find(self, names: Sequence[str]) -> list[AdapterFile]:
        """Return the LoRA file for each name. Raise `InputError` if one does not exist or does not fit the model."""
        if not names:
            return []
        if not self._folder:
            raise UnknownAdapterError.about(
                "there is no LoRA {name!r}; the server was started without $loras, so restart it with that option",
                name=names[0][:100],
            )
        folder = AdapterFolder(self._folder)
        files = {name: self._checked(*folder.find(name)) for name in dict.fromkeys(names)}
        return [files[name] for name in names]

    def _checked(self, name: str, path: Path) -> AdapterFile:
        try:
            weights = adapter_file(str(path))
            status = weights.stat()
        except (InputError, OSError):
            reason = "its training run has not finished" if path.is_dir() else "its file is gone"
            raise UnknownAdapterError(
                f"there is no LoRA {name!r}: {reason}; /v1/models lists the usable ones"
            ) from None
        file = AdapterFile(name, str(weights), (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))
        if problem := self._cached_problem(file):
            raise InputError(problem)
        return file

    def _problem_with(self, file: AdapterFile) -> str | None:
        try:
            check_header(Path(file.path), self._target)
        except (InputError, OSError) as error:
            log.warning("a LoRA cannot be used, so it is not offered to clients: %s", describe(error, as_flag))
            return _without_path(error, file)
        return None


def _without_path(error: Exception, file: AdapterFile) -> str:
    """Return an error's message for a client, with the LoRA's name in place of its path on the server."""
    message = describe(error, as_flag).replace(file.path, repr(file.name)).replace(str(Path(file.path).parent), "")
    return message if file.name in message else f"the LoRA {file.name!r} cannot be used: {message}"


class LoadedAdapters:
    """A least-recently-used cache of the LoRAs on the device. It never evicts one that a running job uses."""

    def __init__(self, loader: AdapterLoader, replica: Group, capacity: int) -> None:
        self._loader = loader
        self._replica = replica
        self._capacity = capacity
        self._load_count = itertools.count()
        self._is_loading = False
        self._names: dict[AdapterFile, str] = {}
        """Each loaded file's adapter name in the layers, with the least recently used first."""
        self.digests: dict[str, str] = {}
        """The SHA-256 of each file, by its adapter name."""
        self.doras: set[str] = set()
        """The adapter names of the DoRAs, whose order in a stack affects the result."""

    def load(self, file: AdapterFile, in_use: Callable[[], Collection[AdapterFile]]) -> str:
        """Load a LoRA unless it is cached, and return its adapter name. Other jobs keep running while it is read."""
        while self._is_loading and file not in self._names:
            pauses.pause()
        self._names[file] = self._names.pop(file) if file in self._names else self._load_new(file, in_use)
        return self._names[file]

    def clear(self) -> None:
        while self._names:
            self._remove(self._names.popitem()[1])

    def _load_new(self, file: AdapterFile, in_use: Callable[[], Collection[AdapterFile]]) -> str:
        name = f"file_{next(self._load_count)}"  # Never reused, since a recorded CUDA graph finds the weights by name.
        reading = _READER.submit(self._read, file)
        self._is_loading = True
        try:
            pauses.wait_for(reading, self._replica)
            with self._replica.sync_input_errors():
                self._add(name, reading, in_use())
        except InputError as error:
            self._remove(name)
            raise InputError(_without_path(error, file)) from None
        finally:
            self._is_loading = False
        return name

    def _read(self, file: AdapterFile) -> tuple[Adapter, str]:
        if not Path(file.path).is_file():
            raise InputError("its file is gone, or is not on every machine; copy it to each machine's LoRA folder")
        adapter = read_adapter(AdapterChoice(file.path, portion=file.portion), self._loader.target)
        return adapter, remembered_sha256(Path(file.path))

    def _add(self, name: str, reading: Future[tuple[Adapter, str]], in_use: Collection[AdapterFile]) -> None:
        for file in list(self._names):
            if len(self._names) >= self._capacity and file not in in_use:
                self._remove(self._names.pop(file))
        try:
            adapter, self.digests[name] = reading.result()
            self._loader.add(name, adapter)
        except (OSError, RuntimeError, ValueError, MemoryError, SafetensorError) as error:
            raise InputError(str(error)) from None  # Only an InputError is shared with the other ranks.
        if any(update.needs_whole_weight for updates in adapter.values() for update in updates.values()):
            self.doras.add(name)

    def _remove(self, name: str) -> None:
        self.doras.discard(name)
        self.digests.pop(name, None)
        self._loader.remove(name)
