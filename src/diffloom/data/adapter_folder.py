"""The adapters in a `--loras` folder, and the names that find them. This imports no torch."""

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
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.saved_adapters import KEPT_FOLDER, adapter_at, best_step, is_run, saved_adapters

_SUFFIX, _PICKLES = ".safetensors", (".pt", ".ckpt", ".bin")


class UnknownAdapterError(InputError):
    pass


class AdapterFolder:
    """What a folder holds at this moment: adapters' files and runs, at any depth and behind links."""

    def __init__(self, folder: str) -> None:
        self._paths: dict[str, Path] = {}
        """By the path within the folder, without its extension."""
        self._pickles: dict[str, str] = {}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for path in _walk(Path(folder)):
            place = _normalised(path.relative_to(folder).as_posix())
            if path.suffix.lower() in _PICKLES and not is_run(path):
                self._pickles[_normalised(path.stem)] = path.name
            elif self._paths.setdefault(place, path) is path:
                self._by_stem[place.rpartition("/")[2]].append(place)

    def listed(self) -> dict[str, Path]:
        """Return each adapter by its shortest name that no other has. The files within runs are left out."""
        runs = {path for path in self._paths.values() if path.is_dir()}
        return {
            self._short_name(place): path
            for place, path in sorted(self._paths.items())
            if runs.isdisjoint(path.parents)
        }

    def saved_steps(self) -> dict[str, Path]:
        """Return the adapters that the runs have saved, by names such as `run@80` and `run@best`."""
        found: dict[str, Path] = {}
        for name, run in ((name, path) for name, path in self.listed().items() if path.is_dir()):
            saved = saved_adapters(run)
            best = best_step(run) if (run / KEPT_FOLDER / "best.safetensors").exists() else None
            found |= {f"{name}@best": saved[best]} if best in saved else {}
            found |= {f"{name}@{step}": path for step, path in saved.items()}
        return found

    def _short_name(self, place: str) -> str:
        stem = place.rpartition("/")[2]
        return stem if len(self._by_stem[stem]) == 1 else place

    def find(self, name: str) -> tuple[str, Path]:
        """Return the listed name and the path for a file's name, its path within the folder, or A1111's alias."""
        wanted = _normalised(name.replace("\\", "/"))
        places = [wanted] if wanted in self._paths else self._by_stem.get(wanted) or self._by_alias.get(wanted, [])
        if len(places) > 1:
            raise InputError(f"several adapters are called {name!r}; give one of {some_of(sorted(places), 9)}")
        if places:
            return self._short_name(places[0]), self._paths[places[0]]
        run, _, step = wanted.rpartition("@")
        if run and "@" not in run and (owner := self.find(run))[1].is_dir():
            try:
                return f"{owner[0]}@{step}", adapter_at(owner[1], step)
            except InputError as error:
                raise UnknownAdapterError(str(error).replace(str(owner[1]), f"the run {owner[0]!r}")[:300]) from None
        if wanted in self._pickles:
            raise InputError(
                f"the adapter {self._pickles[wanted]} is a pickle, which can run code; convert it to safetensors"
            )
        hint = (
            f"try {nearest(name[:100], known)!r}"
            if (known := self.listed())
            else "the --loras folder holds no adapters"
        )
        raise UnknownAdapterError(f"there is no adapter {name[:100]!r}; {hint}")

    @functools.cached_property
    def _by_alias(self) -> dict[str, list[str]]:
        """A1111 writes the name that the trainer gave into prompts, even if the file was renamed since."""
        found = defaultdict(list)
        for place, path in self._paths.items():
            with suppress(OSError, SafetensorError, ValueError), safe_open(path, "np") as file:
                if alias := (file.metadata() or {}).get("ss_output_name"):
                    found[_normalised(alias)].append(place)
        return dict(found)


class TagFolder:
    """Finds the files that `<lora:name>` tags choose. It scans its folder again only if a file is new or gone."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._scanned: AdapterFolder | None = None
        self._found: dict[str, Path] = {}

    def adapters_in(self, prompt: str) -> tuple[AdapterChoice, ...]:
        return tuple(replace(tag, path=str(self._find(tag.path))) for tag in lora_tags(prompt))

    def _find(self, name: str) -> Path:
        if self._folder is None:
            raise InputError(f"the prompt has <lora:{name}>; give the folder of adapters with --loras")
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
    """A name with bytes that are no text could not be sent as JSON."""
    return not name.startswith(".") and not any(unicodedata.category(each) in ("Cs", "Cc") for each in name)
