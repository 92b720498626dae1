"""Another trainer's options, and the account of what became of each."""

import textwrap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from diffloom.data.paths import located
from diffloom.errors import InputError, some_of
from diffloom.interop.trainers.datasets.files import PATH_KEYS, Record, subset_of

Value = TypeVar("Value")
_WANTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_ADDED = ("dataset_number", "bucket_divisibility", "include_subdirectories")
"""The keys of a dataset that no user has written."""
_ON_UNLESS_GIVEN = ("buckets", "shrink_video_to_frames")
_LACKING = "diffloom has nothing like it"


def is_off(value: object) -> bool:
    return not value or value in ("False", "false", "None", "no", "NO", "0", "0.0")


@dataclass
class Translation:
    """Reading an option counts it as translated. `finish` sorts those that nobody has read."""

    trainer: str
    path: Path
    theirs: dict[str, Any]
    ignored: Collection[str] = ()
    given_processes: int | None = None
    devices: int = 1
    ours: dict[str, Any] = field(default_factory=dict)
    """Settings by their full keys, with `model`, `output`, `vae`, `base` and `part`."""
    translated: dict[str, None] = field(default_factory=dict)
    without_effect: dict[str, bool] = field(default_factory=dict)
    """For each of these, whether it is switched on."""
    unsupported: dict[str, str] = field(default_factory=dict)
    """For each of these, the reason."""
    blocking: list[str] = field(default_factory=list)
    """The unsupported options that would change what is learnt."""
    notes: list[str] = field(default_factory=list)
    spellings: dict[str, str] = field(default_factory=dict)
    """The file's own name for an option, where that is another."""
    retranslated: set[str] = field(default_factory=set)
    """Settings that the first release translated otherwise for this config, and that its runs therefore keep."""

    @property
    def processes(self) -> int:
        """The number of GPUs on which the trainer would run, each with a batch of its own."""
        named = self.get("num_processes", int, 1)
        return self.given_processes or (named if named > 1 else self.devices)

    def _name(self, key: str) -> str:
        return self.spellings.get(key, key)

    def is_ignored(self, key: str) -> bool:
        return bool({self._name(key), key.rpartition(".")[2]} & set(self.ignored))

    def peek(self, key: str) -> Any:
        return None if self.is_ignored(key) or self.theirs.get(key) == "" else self.theirs.get(key)

    def get(self, key: str, kind: Any, default: object = None) -> Any:
        """Return an option as `kind`. The trainers take numbers in quotes too."""
        if (value := self.peek(key)) is None:
            return default
        self.translated[self._name(key)] = None
        try:
            return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True)).validate_python(value)
        except ValidationError:
            wanted = _WANTED.get(kind, "a list or a table, as that trainer does")
            raise InputError(f"{self._name(key)} in {self.path} is {repr(value)[:100]}; give {wanted}") from None

    def copy(self, kind: Any, names: Mapping[str, str]) -> None:
        """Take over the options that mean the same as ours and are on."""
        self.ours |= {ours: self.get(key, kind) for key, ours in names.items() if not is_off(self.peek(key))}

    def choose(self, key: str, choices: Mapping[str, Value], default: str) -> Value | None:
        name = self.get(key, str, default)
        if (choice := name.lower()) not in choices:
            self.refuse(key, f"it is {name[:40]!r}, and diffloom has {', '.join(choices)}")
        return choices.get(choice, choices.get(default))

    def place(self, key: str) -> str | None:
        return (written := self.get(key, str)) and located(written, self.path)

    def pass_over(self, keys: Iterable[str]) -> None:
        for key in (each for each in keys if each in self.theirs):
            self.translated.pop(self._name(key), None)
            was_on = self.without_effect.get(self._name(key), False)
            self.without_effect[self._name(key)] = was_on or not is_off(self.theirs[key])

    def remove(self, keys: Iterable[str]) -> None:
        """Pass over options that the trainer would ignore here, and hide them from the rest of the translation."""
        present = [key for key in keys if self.theirs.get(key) is not None]
        self.pass_over(present)
        self.theirs |= dict.fromkeys(present)

    def drop(self, key: str, reason: str) -> None:
        """Record an unsupported option that leaves what is learnt as it is."""
        self.translated.pop(self._name(key), None)
        self.unsupported[self._name(key)] = reason

    def refuse(self, key: str, reason: str = _LACKING) -> None:
        self.drop(key, "ignored as asked" if self.is_ignored(key) else reason)
        if not self.is_ignored(key) and self._name(key) not in self.blocking:
            self.blocking.append(self._name(key))

    def set_output(self, folder: str | None, name: str) -> None:
        if folder and "\\" in folder and "\\" not in str(Path("a", "b")):
            self.notes.append("The output folder is a path on Windows, so give one with -o.")
        elif folder and "\0" in folder + name:
            raise InputError(f"the output folder or name in {self.path} has a NUL character; remove it")
        elif folder:
            self.ours["output"] = str(Path(folder, name))

    def add_folder(self, trainer: str, record: Record, origin: Path) -> None:
        """Add one of the datasets, with its paths in full and only the options that have an effect."""
        kept = {key: value for key, value in record.items() if not self.is_ignored(key)}
        subset = subset_of(trainer, kept, origin, is_whole=True)
        for key in (*subset.unsupported, *(record.keys() - kept.keys())):
            self.refuse(key)
        self.without_effect |= {self._name(key): True for key in subset.without_effect}
        used = {key: value for key, value in kept.items() if key not in (*subset.unsupported, *subset.without_effect)}
        self.translated |= {self._name(key): None for key in used if key not in _ADDED}
        paths = {key: located(used[key], origin) for key in PATH_KEYS if isinstance(used.get(key), str)}
        on = {key: value for key, value in (used | paths).items() if value or key in _ON_UNLESS_GIVEN}
        self.ours.setdefault("data.folders", []).append({"trainer": trainer} | on)

    def finish(self, idle: Collection[str], harmless: Mapping[str, str], usual: Mapping[str, object]) -> None:
        """Sort what is left: `idle` options, `harmless` ones with their reason, and those at their `usual` value.

        Any other that is on stops the run, since nobody knows what it would change.
        """
        for key, value in self.theirs.items():
            name = self._name(key)
            if name in self.translated or name in self.unsupported or name in self.without_effect:
                continue
            if key in idle or (value == usual[key] if key in usual and value not in (None, "") else is_off(value)):
                self.without_effect[name] = key in idle and not is_off(value)
            elif key in harmless:
                self.drop(key, harmless[key])
            else:
                self.refuse(key)
        for name in (*self.unsupported, *self.without_effect):
            self.translated.pop(name, None)
        self.without_effect = {name: on for name, on in self.without_effect.items() if name not in self.unsupported}
        self.ours = {key: value for key, value in self.ours.items() if value is not None}

    def summary(self) -> str:
        idle = [name for name, is_on in self.without_effect.items() if is_on]
        off = len(self.without_effect) - len(idle)
        lists = {
            "Translated": some_of(list(self.translated), 80),
            "Without effect here": ", ".join(filter(None, [some_of(idle, 60), off and f"{off} that are off"])),  # type: ignore[list-item]
        }
        lines = [f"{self.path} is a config of {self.trainer}."]
        for title, names in lists.items():
            lines += textwrap.wrap(f"{title}: {names or 'nothing'}.", 110, subsequent_indent="  ")
        lines.append("Not supported:" + " nothing." * (not self.unsupported))
        lines += [f"  {name[:80]}: {reason}." for name, reason in list(self.unsupported.items())[:40]]
        return "\n".join(lines + self.notes)

    def require_support(self) -> None:
        if self.blocking:
            raise InputError(
                f"{self.summary()}\nWithout {some_of(self.blocking, 20)}, the run would learn something else than in "
                f"{self.trainer}. To go on anyway, add data.ignore={','.join([*self.ignored, *self.blocking[:20]])}"
            )
