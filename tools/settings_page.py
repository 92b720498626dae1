"""Write the tables of docs/settings.md from the settings' pydantic models: python tools/settings_page.py"""

import re
from pathlib import Path

from diffloom.cli.settings_help import described_settings
from diffloom.training.objectives import objective_names

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
MARKER = "<!-- tools/settings_page.py writes everything below this line. -->\n"
TITLES = {
    "General": ("general",),
    "The LoRA": ("lora",),
    "Data": ("data", "prior"),
    "Optimizer": ("optimizer", "schedule", "ema"),
    "Saving and watching": ("checkpoint", "validation", "sample", "tracking", "publish"),
    "Noise and the loss": ("timesteps", "noise", "loss"),
    "Distilling": ("student", "teacher", "critic"),
}
"""The sections under each heading. Any other section gets a heading of its own."""


def escaped(text):
    return re.sub(r"[*<>|]", r"\\\g<0>", text)


def with_tables(page):
    """Return the page with current tables after its marker."""
    title_of = {section: title for title, sections in TITLES.items() for section in sections}
    tables = {title: {} for title in TITLES}
    for objective in objective_names():
        for section, rows in described_settings(objective).items():
            table = tables.setdefault(title_of.get(section, section.capitalize()), {})
            for row in rows:
                table.setdefault(
                    row.key, f"| `{row.key}`{row.mark} | {escaped(row.default)} | {escaped(row.meaning)} |"
                )
    lines = []
    for title, table in tables.items():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *table.values()]
    return page.partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
