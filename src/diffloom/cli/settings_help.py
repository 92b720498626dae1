"""The rows that describe the training settings, in `train --help` and in docs/settings.md."""

from dataclasses import dataclass

from diffloom.training.objectives import objective_names
from diffloom.training.settings import as_typed, settings_class


@dataclass(frozen=True)
class SettingRow:
    """One setting as the help shows it."""

    key: str
    mark: str
    """The bullet that follows the key of a setting that cannot change when a run resumes."""
    default: str
    meaning: str


def described_settings(objective: str) -> dict[str, list[SettingRow]]:
    """Return a help row for each setting of a training objective, grouped by the name of its config section."""
    schema = settings_class(objective)
    sections: dict[str, list[SettingRow]] = {}
    for key, default in (schema.defaults() | {"objective": objective}).items():
        setting = schema.described(key)
        choices = objective_names() if key == "objective" else setting.choices
        meaning = f"{setting.help}. One of {', '.join(choices)}" if choices else setting.help
        shown = "none" if default in ([], {}, "") else as_typed(default)
        if default is None:
            shown = setting.unset or "off"
        row = SettingRow(key, " •" if setting.fixed else "", shown, meaning)
        sections.setdefault(key.rpartition(".")[0] or "general", []).append(row)
    return sections
