"""Write the tables of docs/models.md from the families' specs: python tools/models_page.py"""

import re
from pathlib import Path

from diffloom.families import FAMILIES
from diffloom.spec import ControlNetSpec

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
TASKS = {"redraw": "image-to-image", "inpaint": "inpainting", "edit": "editing", "animate": "image-to-video"}
ALL_SPLITS = "data", "cfg", "stages", "sequence", "tensor"
WITHOUT_A_FAMILY = (
    "[Any other](#a-model-without-a-family)",
    "Image, or video with any sound",
    "",
    "",
    "data, stages",
    "No",
    "MiniMax H3 Community: not for use in the EU, the UK, the US or South Korea. See each model's card",
)


def table_row(cells):
    return f"| {' | '.join(cells)} |"


def family_row(family):
    """Return the row that says what a family can do."""
    output = " with ".join(stream.replace("audio", "sound") for stream in family.streams).capitalize()
    tasks = {task for by_task in family.pipelines.classes.values() for task in by_task}
    controlnets = "Several" if family.controlnet.stackable else "One"
    splits = family.denoiser.parallelism.axes
    return table_row(
        [
            family.title,
            output + (" with transparency" if family.autoencoder.has_alpha else ""),
            ", ".join(words for task, words in TASKS.items() if task in tasks).capitalize(),
            controlnets if family.with_role(ControlNetSpec) else "",
            "All" if splits == ALL_SPLITS else ", ".join(splits),
            "Yes" if family.denoiser.lora_targets else "No",
            family.licence or "",
        ]
    )


def spelled(value):
    if isinstance(value, tuple):
        return " ".join(map(spelled, value))
    return value if isinstance(value, str) else f"{value:g}"


def preset_row(titles, preset):
    """Return the row that says how a preset is recognised, and what it sets."""
    checkpoints = [f"`{phrase}`" for phrase in preset.checkpoints] + (["configs"] if preset.shows_in_configs else [])
    settings = preset.settings.given | ({"LoRA scale": preset.lora_scale} if preset.lora_scale else {})
    return table_row(
        [
            ", ".join(titles),
            f"`{preset.name}`",
            ", ".join(checkpoints),
            ", ".join(f"`{phrase}`" for phrase in preset.loras),
            ", ".join(f"{name} {spelled(value)}" for name, value in settings.items()),
        ]
    )


def with_rows(page, heading, rows):
    """Return the page with new rows in the table whose first line starts with `heading`."""
    table = re.search(rf"{re.escape(heading)}.*\n.*\n((?:\|.*\n)*)", page)
    return page[: table.start(1)] + "".join(f"{row}\n" for row in rows) + page[table.end(1) :]


def with_tables(page):
    """Return the page with current tables."""
    page = with_rows(page, "| Family | Generates", [*map(family_row, FAMILIES.values()), table_row(WITHOUT_A_FAMILY)])
    titles_by_presets = {}
    for family in FAMILIES.values():
        titles_by_presets.setdefault(family.presets, []).append(family.title)
    rows = [preset_row(titles, preset) for presets, titles in titles_by_presets.items() for preset in presets]
    return with_rows(page, "| Family | `--preset`", rows)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
