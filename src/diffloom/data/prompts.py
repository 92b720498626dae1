"""Reading a file of prompts: text with one a line, or a table that may also give each one's settings."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from diffloom.data import tables
from diffloom.errors import InputError, some_of
from diffloom.io.adapter_choice import AdapterChoice, split_scale
from diffloom.io.logs import log
from diffloom.io.text import read_text
from diffloom.media.encoding import FORMATS_BY_SUFFIX
from diffloom.options import InputFiles, Prompt

MAX_FILE_BYTES, MAX_LINES = 64 << 20, 1_000_000
_COLUMNS = {
    "prompt": ("prompt", "prompts", "text", "caption"),
    "negative": ("negative", "negative_prompt"),
    "guidance": ("guidance", "guidance_scale", "cfg", "cfg_scale"),
    "steps": ("steps", "num_inference_steps"),
    "lora": ("lora", "loras"),
    "output": ("output", "output_file", "filename"),
    "image": ("image", "init_image"),
    "mask": ("mask", "mask_image"),
    "reference": ("reference", "references"),
    "control": ("control", "controls", "control_image"),
    **{name: (name,) for name in ("seed", "size", "width", "height", "strength")},
}
# The options that may end a line of kohya's sample prompts.
_KOHYA = {"n": "negative", "w": "width", "h": "height", "d": "seed", "l": "guidance", "g": "guidance", "s": "steps"}
_UNREAD_SETTING = re.compile(
    r"--\w+|sampler(_name)?|scheduler|(flow_)?shift|clip_skip|true_cfg(_scale)?|(num_)?frames|fps|denoising_strength"
    r"|lora_(scale|weight|strength)|last_image"
)
"""Columns and options that would change the image. Any other column is taken for a note."""
_OPTION = re.compile(r"\s--([a-z]{1,4})\s+")


def read_prompts(path: Path, syntax: str = "plain", *, is_remote: bool = False) -> list[Prompt]:
    """Read a file of prompts. For a server, adapters are its names, and not files."""
    text = read_text(path, MAX_FILE_BYTES).replace("\xa0", " ")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} has more than {MAX_LINES:,} lines; split it into several files")
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)  # The fence around text that was copied from a chat.
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    if path.suffix.lower() in tables.SUFFIXES:
        rows = tables.read_table(text, str(path), _COLUMNS["prompt"])
    elif syntax == "a1111":
        rows = [(number, _with_options(line)) for number, line in lines if not line.lstrip().startswith("#")]
    else:
        rows = [(number, {"prompt": line}) for number, line in lines]
        if option := next((match[0].strip() for match in _OPTION.finditer(text) if match[1] in _KOHYA), None):
            raise InputError(
                f"{path} has kohya's option {option}; add --prompt-syntax a1111, "
                "or to keep it as text, put the prompts in a table"
            )
    if not rows:
        raise InputError(f"{path} holds no prompt; write one on each line")
    filled = {column for _, row in rows for column, value in row.items() if tables.as_text(value)}
    if unknown := sorted(filled - {name for names in _COLUMNS.values() for name in names}):
        known = ", ".join(_COLUMNS)
        if settings := [each for each in unknown if _UNREAD_SETTING.fullmatch(each)]:
            raise InputError(
                f"{path} sets {some_of(settings, 9)}, which cannot differ by prompt; "
                f"give that as an option, and keep only {known}"
            )
        log.warning("%s: ignoring %s; a prompt's own settings are %s", path, some_of(unknown, 9), known)
    prompts = []
    for line, row in rows:
        try:
            prompts.append(_prompt_of(row, path.parent, is_remote))
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    return prompts


def prompt_with_options(line: str) -> Prompt:
    """Read one line of kohya's sample prompts."""
    return _prompt_of(_with_options(line), Path(), is_remote=False)


def _with_options(line: str) -> dict[str, str]:
    prompt, *rest = _OPTION.split(line)
    options = dict(zip(rest[::2], rest[1::2], strict=True))
    # Beside --g, which is the guidance that FLUX embeds, --l is for a second branch, and 1 turns that off.
    if "g" in options and re.fullmatch(r"1(\.0*)?\s*", options.get("l", "")):
        del options["l"]
    columns = _KOHYA | ({"l": "--l"} if "g" in options else {})
    return {"prompt": prompt} | {columns.get(name, f"--{name}"): value for name, value in options.items()}


def _prompt_of(row: Mapping[str, object], folder: Path, is_remote: bool) -> Prompt:
    def cell(name: str) -> str | None:
        value = next((row[column] for column in _COLUMNS[name] if column in row), None)
        if name in ("lora", "reference", "control") and isinstance(value, list):
            value = ";".join(map(str, value))
        if isinstance(value, list | dict):
            raise InputError(f"its {name} should be a single value")
        return tables.as_text(value) or None

    if (text := cell("prompt")) is None:
        raise InputError("it has no prompt; fill in the column `prompt`, or remove the line")
    seed, steps, width, height = (_whole_number(name, cell(name)) for name in ("seed", "steps", "width", "height"))
    if (width is None) != (height is None):
        raise InputError("it needs both a width and a height, or neither")
    size = cell("size") or (f"{width}x{height}" if width else None)
    adapters = tuple(
        AdapterChoice(*split_scale(name)) if is_remote else _adapter(name, folder) for name in _names(cell("lora"))
    )
    image, mask = (name and _image(name, folder) for name in (cell("image"), cell("mask")))
    references, controls = (
        tuple(_image(name, folder) for name in _names(cell(column))) for column in ("reference", "control")
    )
    guidance, strength = (_decimal(name, cell(name)) for name in ("guidance", "strength"))
    inputs = InputFiles(image, mask, references, controls)
    name, suffix = _file_name(cell("output"))
    return Prompt(
        text, cell("negative"), seed, size, steps, guidance, adapters, inputs, strength, name=name, suffix=suffix
    )


def _file_name(text: str | None) -> tuple[str | None, str | None]:
    """Return the name and any suffix of a format. It must stay inside the output folder, and suit every system."""
    if text is None:
        return None, None
    stem, dot, ending = text.rpartition(".")
    name, suffix = (stem, f".{ending.lower()}") if dot + ending.lower() in FORMATS_BY_SUFFIX else (text, None)
    if re.search(r"(?i)\.(gif|bmp|tiff?|avif)$", text):
        raise InputError(f"its output is {text[:60]!r}, a format that is not written; end it in .png, .jpg or .webp")
    if (
        not re.fullmatch(r'[^.\x00-\x1f<>:"/\\|?*][^\x00-\x1f<>:"/\\|?*]*', name)
        or len(name.encode(errors="replace")) > 200
    ):
        raise InputError(f"its output is {text[:60]!r}; give a file's name of up to 200 bytes, without a folder")
    return name, suffix


def _names(cell: str | None) -> list[str]:
    return [name.strip() for name in (cell or "").split(";") if name.strip()]


def _image(name: str, folder: Path) -> str:
    """Find an image beside the table, or else from the working folder. A table from Windows has backslashes."""
    places = (start / each for each in (name, name.replace("\\", "/")) for start in (folder, Path()))
    if (path := next(filter(os.path.isfile, places), None)) is None:
        raise InputError(f"its image {name} does not exist; give a path relative to the table's folder")
    return str(path)


def _adapter(name: str, folder: Path) -> AdapterChoice:
    """Find an adapter beside the table, or else as `--lora` would."""
    is_beside = any((folder / each).exists() for each in (name, name.rpartition(":")[0] or name))
    return AdapterChoice.parse(folder / name if is_beside else name)


def _decimal(name: str, text: str | None) -> float | None:
    """Parse a number. No such setting is in the thousands, so a comma is a decimal one."""
    try:
        return None if text is None else float(text.replace(",", "."))
    except ValueError:
        raise InputError(f"its {name} is {text!r}; write a number, such as 0.5") from None


def _whole_number(name: str, text: str | None) -> int | None:
    """Spreadsheets write 42 as 42.0 or 4.2E+01. Their 1.2E+11 has lost digits, and 1.000 is ambiguous."""
    if text is None:
        return None
    if (match := re.fullmatch(r"([1-9])[.,](\d+)[eE]\+?(\d\d?)", text)) and len(match[2].rstrip("0")) == int(match[3]):
        return int(match[1] + match[2].rstrip("0"))
    if not (match := re.fullmatch(r"\+?(\d{1,20})(?:[.,]00?)?", text)):
        raise InputError(f"its {name} is {text!r}; write a whole number in plain digits")
    return int(match[1])
