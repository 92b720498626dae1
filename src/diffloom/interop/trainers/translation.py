"""The state of translating one config of another trainer: its options, our settings, and what became of each option."""

import textwrap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffloom.data.paths import located
from diffloom.errors import InputError, some_of
from diffloom.interop.trainers.datasets.options import PATH_OPTIONS, Record, parse_subset
from diffloom.interop.trainers.options import OPTIONS, validated

_INTERNAL_OPTIONS = (
    "dataset_number",
    "bucket_divisibility",
    "include_subdirectories",
    "frame_multiple",
    "only_listed_media",
)
"""The dataset options that diffloom adds itself, and so does not report as translated."""
_ON_BY_DEFAULT = ("buckets", "shrink_video_to_frames")


def is_off(value: object) -> bool:
    """Return whether an option's value means "off", also when it is written as text."""
    return not value or value in ("False", "false", "None", "no", "NO", "0", "0.0")


@dataclass
class Translation:
    """Another trainer's config as diffloom's settings, with a record of what became of each of its options.

    Reading an option records it as translated. `finish` classifies the options that were never read.
    """

    trainer: str
    path: Path
    theirs: dict[str, Any]
    """The other trainer's options, by their dotted keys."""
    ignored: Collection[str] = ()
    """The options that the user has named in `data.ignore`."""
    given_processes: int | None = None
    devices: int = 1
    ours: dict[str, Any] = field(default_factory=dict)
    """diffloom's settings by their dotted keys, and also `model`, `output`, `vae`, `base` and `part`."""
    translated: dict[str, None] = field(default_factory=dict)
    """The options that were translated, as an ordered set."""
    without_effect: dict[str, bool] = field(default_factory=dict)
    """The options that change nothing in diffloom, each with whether it is switched on."""
    unsupported: dict[str, str] = field(default_factory=dict)
    """The options that diffloom cannot follow, each with the reason."""
    blocking: list[str] = field(default_factory=list)
    """The unsupported options that would change what is learnt, and so stop the run."""
    notes: list[str] = field(default_factory=list)
    spellings: dict[str, str] = field(default_factory=dict)
    """The name that the config file has for an option, where that differs from its key in `theirs`."""
    retranslated: set[str] = field(default_factory=set)
    """The settings that the first release translated differently for this config. Its runs keep their stored values."""

    @property
    def processes(self) -> int:
        """The number of GPUs on which the other trainer would run, each with a batch of its own."""
        in_config = self.get("num_processes", int, 1)
        return self.given_processes or (in_config if in_config > 1 else self.devices)

    def _name(self, key: str) -> str:
        return self.spellings.get(key, key)

    def is_ignored(self, key: str) -> bool:
        """Return whether the user has named an option in `data.ignore`."""
        return self._name(key) in self.ignored or key.rpartition(".")[2] in self.ignored

    def rename(self, name: str, key: str) -> None:
        """Move the config's option `name` to the key by which it is translated. Reports keep the config's name."""
        self.theirs[key] = self.theirs.pop(name)
        self.spellings[key] = name

    def peek(self, key: str) -> Any:
        """Return an option's raw value, or None if it is empty or ignored, without recording it as translated."""
        return None if self.is_ignored(key) or self.theirs.get(key) == "" else self.theirs.get(key)

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """Return a config option's value, converted to the type `kind`, and record the option as translated.

        `kind` takes the same values as `Option.kind`.
        """
        if isinstance(kind, dict):
            name = self.get(key, str, default)
            if name.lower() not in kind:
                self.refuse(key, f"it is {name[:40]!r}, and diffloom has {', '.join(kind)}")
            return kind.get(name.lower(), kind.get(default))
        if (value := self.peek(key)) is None:
            return default
        if kind is Path:
            return located(self.get(key, str), self.path)
        self.translated[self._name(key)] = None
        return validated(value, kind, self._name(key), self.path)

    def read(self, key: str, default: object = None) -> Any:
        """Return a config option's value, using the type and default that the `OPTIONS` table declares for it.

        `default` overrides the table's, for an option whose default depends on other options.
        """
        option = OPTIONS[key]
        return self.get(key, option.kind, option.default if default is None else default)

    def copy(self, *keys: str) -> None:
        """Copy each named option's value, or its default, to the diffloom setting that `OPTIONS` maps it to."""
        self.ours |= {OPTIONS[key].setting: self.read(key) for key in keys}

    def copy_if_on(self, *keys: str) -> None:
        """Copy each named option to its diffloom setting, but only if the option is switched on."""
        self.copy(*(key for key in keys if not is_off(self.peek(key))))

    def record_no_effect(self, *keys: str) -> None:
        """Record that these options, if the config has them, change nothing in diffloom."""
        for key in filter(self.theirs.__contains__, keys):
            name = self._name(key)
            self.translated.pop(name, None)
            self.without_effect[name] = self.without_effect.get(name) or not is_off(self.theirs[key])

    def discard(self, *keys: str) -> None:
        """Hide options that the trainer itself would ignore in this config, and record that they have no effect."""
        present = [key for key in keys if self.theirs.get(key) is not None]
        self.record_no_effect(*present)
        self.theirs |= dict.fromkeys(present)

    def record_unsupported(self, key: str, reason: str) -> None:
        """Record an option as unsupported, for the summary. That alone does not stop the run.

        It is for options that do not change what is learnt. `refuse` is for those that do.
        """
        self.translated.pop(self._name(key), None)
        self.unsupported[self._name(key)] = reason

    def refuse(self, key: str, reason: str = "diffloom has no equivalent") -> None:
        """Record an unsupported option that would change what is learnt. It stops the run unless it is ignored."""
        self.record_unsupported(key, "ignored as asked" if self.is_ignored(key) else reason)
        if not self.is_ignored(key) and self._name(key) not in self.blocking:
            self.blocking.append(self._name(key))

    def set_output(self, folder: str | None, name: str) -> None:
        """Set the run's folder to `folder/name`, unless that is a Windows path on another system."""
        if folder and "\\" in folder and "\\" not in str(Path("a", "b")):
            self.notes.append("The config's output folder is a path on Windows, so give another one for the run.")
        elif folder and "\0" in folder + name:
            raise InputError(f"the output folder or name in {self.path} has a NUL character; remove it")
        elif folder:
            self.ours["output"] = str(Path(folder, name))

    def add_folder(self, trainer: str, record: Record, origin: Path) -> None:
        """Add a dataset folder to `data.folders`, with absolute paths and only the options that have an effect."""
        kept = {key: value for key, value in record.items() if not self.is_ignored(key)}
        subset = parse_subset(trainer, kept, origin, has_all_options=True)
        for key in (*subset.unsupported, *(record.keys() - kept.keys())):
            self.refuse(key)
        self.without_effect |= {self._name(key): True for key in subset.without_effect}
        used = {key: value for key, value in kept.items() if key not in (*subset.unsupported, *subset.without_effect)}
        self.translated |= {self._name(key): None for key in used if key not in _INTERNAL_OPTIONS}
        used |= {key: located(used[key], origin) for key in PATH_OPTIONS if isinstance(used.get(key), str)}
        stored = {key: value for key, value in used.items() if value or key in _ON_BY_DEFAULT}
        self.ours.setdefault("data.folders", []).append({"trainer": trainer} | stored)

    def finish(self, no_effect: Collection[str], harmless: Mapping[str, str], neutral: Mapping[str, object]) -> None:
        """Classify the options that were never read. An unknown one that is switched on stops the run.

        Args:
            no_effect: The options that change nothing in diffloom.
            harmless: The unsupported options that do not change what is learnt, each with advice for the user.
            neutral: For options that are not off at 0 or false, the value at which they change nothing.
        """
        for key, value in self.theirs.items():
            name = self._name(key)
            if name in self.translated or name in self.unsupported or name in self.without_effect:
                continue
            is_neutral = value == neutral[key] if key in neutral and value not in (None, "") else is_off(value)
            if key in no_effect or is_neutral:
                self.without_effect[name] = key in no_effect and not is_off(value)
            elif key in harmless:
                self.record_unsupported(key, harmless[key])
            else:
                self.refuse(key)
        for name in (*self.unsupported, *self.without_effect):
            self.translated.pop(name, None)
        self.without_effect = {name: on for name, on in self.without_effect.items() if name not in self.unsupported}
        self.ours = {key: value for key, value in self.ours.items() if value is not None}

    def summary(self) -> str:
        """Return the report for the user: which options were translated, have no effect, or are not supported."""
        switched_on = [name for name, is_on in self.without_effect.items() if is_on]
        no_effect = [some_of(switched_on, 60)] if switched_on else []
        if off_count := len(self.without_effect) - len(switched_on):
            no_effect.append(f"{off_count} that are off")
        lines = [f"{self.path} is a config of {self.trainer}."]
        lists = {"Translated": some_of(list(self.translated), 80), "Without effect here": ", ".join(no_effect)}
        for title, names in lists.items():
            lines += textwrap.wrap(f"{title}: {names or 'nothing'}.", 110, subsequent_indent="  ")
        lines.append("Not supported:" if self.unsupported else "Not supported: nothing.")
        lines += [f"  {name[:80]}: {reason}." for name, reason in list(self.unsupported.items())[:40]]
        return "\n".join(lines + self.notes)

    def require_support(self) -> None:
        """Raise an `InputError` if the config uses an unsupported option that would change what is learnt."""
        if self.blocking:
            raise InputError(
                f"{self.summary()}\nWithout {some_of(self.blocking, 20)}, the run would not train as it does in "
                f"{self.trainer}. To go on anyway, add data.ignore={','.join([*self.ignored, *self.blocking[:20]])}"
            )
