"""The training settings as `train --help` lists them."""

from diffloom.training.settings import Settings, as_typed, entries


def described_settings(objective: str = "denoising") -> dict[str, list[tuple[str, bool, str, str]]]:
    """List by section each key, whether it is fixed, its default in words, and its meaning."""
    sections: dict[str, list[tuple[str, bool, str, str]]] = {}
    for key, described, value in entries(Settings()):
        if key != "version" and Settings(objective=objective).applies(key):
            about = described.metadata
            row = (
                key,
                about["fixed"],
                about["unset"] if value is None else "none" if value in ([], {}) else as_typed(value),
                about["meaning"],
            )
            sections.setdefault(key.rpartition(".")[0], []).append(row)
    return sections
