"""Finding LoRAs by name in the folder that the `loras` option gives. This module imports no torch."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from diffloom.errors import InputError, nearest, some_of
from diffloom.interop.a1111.prompt_syntax import lora_tags
from diffloom.loras.choice import AdapterChoice
from diffloom.loras.saved import KEPT_FOLDER, adapter_at, best_step, is_run, saved_adapters

_SUFFIX = ".safetensors"
_PICKLES = (".pt", ".ckpt", ".bin")


class UnknownAdapterError(InputError):
    """No LoRA in the folder has the name that was asked for."""


class AdapterFolder:
    """A snapshot of the LoRA files and training runs in a folder, at any depth and behind links."""

    def __init__(self, folder: str) -> None:
        self._paths: dict[str, Path] = {}
        """Each LoRA by its key, which is its path within the folder without the extension."""
        self._pickles: dict[str, str] = {}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for path in _walk(Path(folder)):
            key = _normalised(path.relative_to(folder).as_posix())
            if path.suffix.lower() in _PICKLES and not is_run(path):
                self._pickles[_normalised(path.stem)] = path.name
            elif self._paths.setdefault(key, path) is path:
                self._by_stem[key.rpartition("/")[2]].append(key)

    def listed(self) -> dict[str, Path]:
        """Return the LoRAs' paths, keyed by each one's shortest unique name, without the files inside training runs."""
        runs = {path for path in self._paths.values() if path.is_dir()}
        return {
            self._short_name(key): path for key, path in sorted(self._paths.items()) if runs.isdisjoint(path.parents)
        }

    def saved_steps(self) -> dict[str, Path]:
        """Return the LoRAs that the training runs have saved, by names such as `run@80` and `run@best`."""
        found: dict[str, Path] = {}
        runs = {name: path for name, path in self.listed().items() if path.is_dir()}
        for name, run in runs.items():
            saved = saved_adapters(run)
            best = best_step(run) if (run / KEPT_FOLDER / "best.safetensors").exists() else None
            if best in saved:
                found[f"{name}@best"] = saved[best]
            found |= {f"{name}@{step}": path for step, path in saved.items()}
        return found

    def _short_name(self, key: str) -> str:
        stem = key.rpartition("/")[2]
        return stem if len(self._by_stem[stem]) == 1 else key

    def find(self, name: str) -> tuple[str, Path]:
        """Return a LoRA's listed name and path, given its file name, path in the folder, `run@step` or A1111 alias."""
        wanted = _normalised(name.replace("\\", "/"))
        keys = [wanted] if wanted in self._paths else self._by_stem.get(wanted) or self._by_alias.get(wanted, [])
        if len(keys) > 1:
            raise InputError(f"several LoRAs are called {name!r}; give one of {some_of(sorted(keys), 9)}")
        if keys:
            return self._short_name(keys[0]), self._paths[keys[0]]
        run, _, step = wanted.rpartition("@")
        if run and "@" not in run:
            run_name, run_path = self.find(run)
            try:
                if run_path.is_dir():
                    return f"{run_name}@{step}", adapter_at(run_path, step)
            except InputError as error:  # A server's clients must not learn its paths.
                raise UnknownAdapterError(str(error).replace(str(run_path), f"the run {run_name!r}")[:300]) from None
        if wanted in self._pickles:
            raise InputError(
                f"the LoRA {self._pickles[wanted]} is a pickle, which can run code; convert it to safetensors"
            )
        known = self.listed()
        hint = f"try {nearest(name[:100], known)!r}" if known else "the folder of LoRAs is empty"
        raise UnknownAdapterError(f"there is no LoRA {name[:100]!r}; {hint}")

    @functools.cached_property
    def _by_alias(self) -> dict[str, list[str]]:
        """The LoRAs by their `ss_output_name`, which A1111 writes into prompts even if the file was renamed."""
        found = defaultdict(list)
        for key, path in self._paths.items():
            with suppress(OSError, SafetensorError, ValueError), safe_open(path, "np") as file:
                if alias := (file.metadata() or {}).get("ss_output_name"):
                    found[_normalised(alias)].append(key)
        return dict(found)


class TagFolder:
    """A cache that resolves a prompt's `<lora:name>` tags to files in the LoRA folder.

    It scans the folder again only if a file is new or gone.
    """

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._scanned: AdapterFolder | None = None
        self._found: dict[str, Path] = {}

    def adapters_in(self, prompt: str) -> tuple[AdapterChoice, ...]:
        """Return the LoRAs that a prompt's tags name, with their files' paths."""
        return tuple(replace(tag, path=str(self._find(tag.path))) for tag in lora_tags(prompt))

    def _find(self, name: str) -> Path:
        if self._folder is None:
            raise InputError.about("the prompt has <lora:{name}>; give the folder of LoRAs with $loras", name=name)
        if self._scanned and name not in self._found:
            with suppress(InputError):
                self._found[name] = self._scanned.find(name)[1]
        if name not in self._found or not self._found[name].exists():
            self._scanned = AdapterFolder(self._folder)
            self._found = {name: self._scanned.find(name)[1]}
        return self._found[name]


def _normalised(name: str) -> str:
    name = unicodedata.normalize("NFC", name).strip()
    return name[: -len(_SUFFIX)] if name.lower().endswith(_SUFFIX) else name


def _walk(root: Path) -> Iterator[Path]:
    """Yield the weight files and the training runs below a folder, following each link once."""
    seen = set()
    for parent, folders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link may lead back up.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_is_visible, folders))
        for name in sorted(filter(_is_visible, names)):
            if name.lower().endswith((_SUFFIX, *_PICKLES)):
                yield Path(parent, name)
        if "run.json" in names and Path(parent) != root:
            yield Path(parent)


def _is_visible(name: str) -> bool:
    """Return whether a file's name is not hidden, and is valid text that can be sent as JSON."""
    return not name.startswith(".") and not any(unicodedata.category(letter) in ("Cs", "Cc") for letter in name)
