"""Versioned file formats. Old content is migrated once, as it is read, so no other code handles old versions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from diffloom.errors import InputError

Stored = dict[str, Any]


@dataclass(frozen=True)
class StoredFormat:
    """A file format whose JSON or YAML content has a `version` key, with the migrations from its older versions."""

    migrations: Sequence[Callable[[Stored], Stored]] = ()
    """The functions that upgrade content: the first from version 1 to 2, the next from 2 to 3, and so on."""

    @property
    def version(self) -> int:
        """The version that this diffloom writes."""
        return len(self.migrations) + 1

    def migrate(self, content: Stored, name: object) -> Stored:
        """Upgrade stored content to the current version, or refuse an unknown version. `name` is for the error."""
        version = content.get("version")
        if type(version) is not int or version < 1:
            raise InputError(f"{name} has no valid format version; restore it from a copy")
        if version > self.version:
            raise InputError(
                f"{name} has format version {version}, and this diffloom reads up to {self.version}; upgrade diffloom"
            )
        for migration in self.migrations[version - 1 :]:
            content = migration(content)
        return content | {"version": self.version}
