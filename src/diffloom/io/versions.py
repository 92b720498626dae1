"""The versions of stored formats. A file is migrated once, as it is read, and nothing after that knows its age."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from diffloom.errors import InputError

Stored = dict[str, Any]


@dataclass(frozen=True)
class StoredFormat:
    """A format of JSON or YAML content that has a `version` key."""

    migrations: Sequence[Callable[[Stored], Stored]] = ()
    """The first turns version 1 into version 2, the next turns 2 into 3, and so on."""

    @property
    def version(self) -> int:
        """The version that this diffloom writes."""
        return len(self.migrations) + 1

    def migrate(self, content: Stored, name: object) -> Stored:
        """Return stored content in today's form, or refuse a version that this diffloom does not know."""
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
