"""Reading a file of prompts: either text with one prompt a line, or a table that may also give each one's settings."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from diffloom.data import tables
from diffloom.errors import InputError, some_of
from diffloom.io.logs import log
from diffloom.io.text import read_text
from diffloom.loras.choice import AdapterChoice, split_scale
from diffloom.media.encoding import FORMATS_BY_SUFFIX
from diffloom.options import InputFiles, Prompt

MAX_FILE_BYTES = 64 << 20
MAX_LINES = 1_000_000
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
"""The settings that a row may give, each with the column names that are accepted for it."""
# The options that may end a line of kohya's sample prompts.
_KOHYA_OPTIONS = {
    "n": "negative",
    "w": "width",
    "h": "height",
    "d": "seed",
    "l": "guidance",
    "g": "guidance",
    "s": "steps",
}
_UNSUPPORTED_SETTING = re.compile(
    r"--\w+|sampler(_name)?|scheduler|(flow_)?shift|clip_skip|true_cfg(_scale)?|(num_)?frames|fps|denoising_strength"
    r"|lora_(scale|weight|strength)|last_image"
)
"""The columns and options that are refused, since they would change the image. Other unknown ones are ignored."""
_OPTION = re.compile(r"\s--([a-z]{1,4})\s+")


def read_prompts(path: Path, syntax: str = "plain", *, is_remote: bool = False) -> list[Prompt]:
    """Read a file of prompts. With `is_remote`, LoRAs are names on a server, and not local files."""
    text = read_text(path, MAX_FILE_BYTES).replace("\xa0", " ")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} has more than {MAX_LINES:,} lines; split it into several files")
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)  # The fence around text that was copied from a chat.
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    if path.suffix.lower() in tables.SUFFIXES:
        rows = tables.read_table(text, str(path), _COLUMNS["prompt"])
    elif syntax == "a1111":
        rows = [(number, _row_of_line(line)) for number, line in lines if not line.lstrip().startswith("#")]
    else:
        rows = [(number, {"prompt": line}) for number, line in lines]
        if letters := [letter for letter in _OPTION.findall(text) if letter in _KOHYA_OPTIONS]:
            raise InputError.about(
                "{path} has kohya's option --{letter}; add $prompt_syntax a1111, "
                "or to keep it as text, put the prompts in a table",
                path=path,
                letter=letters[0],
            )
    if not rows:
        raise InputError(f"{path} holds no prompt; write one on each line")
    filled = {column for _, row in rows for column, value in row.items() if tables.as_text(value)}
    if unknown := sorted(filled - {name for names in _COLUMNS.values() for name in names}):
        known = ", ".join(_COLUMNS)
        if settings := [column for column in unknown if _UNSUPPORTED_SETTING.fullmatch(column)]:
            raise InputError(
                f"{path} sets {some_of(settings, 9)}, which cannot differ by prompt; "
                f"give that as an option, and keep only {known}"
            )
        log.warning("%s: ignoring %s; the only columns that are read are %s", path, some_of(unknown, 9), known)
    prompts = []
    for line, row in rows:
        try:
            prompts.append(_prompt_of(row, path.parent, is_remote))
        except InputError as error:
            raise InputError.about("{path}, line {line}: {error}", path=path, line=line, error=error) from None
    return prompts


def prompt_with_options(line: str) -> Prompt:
    """Parse one line of kohya's sample prompts, such as `a fox --w 512 --d 1`."""
    return _prompt_of(_row_of_line(line), Path(), is_remote=False)


def _row_of_line(line: str) -> dict[str, str]:
    """Split a line of kohya's sample prompts into a table row."""
    prompt, *rest = _OPTION.split(line)
    options = dict(zip(rest[::2], rest[1::2], strict=True))
    # With --g, which is FLUX's embedded guidance, --l is true classifier-free guidance, and 1 turns that off.
    if "g" in options and re.fullmatch(r"1(\.0*)?\s*", options.get("l", "")):
        del options["l"]
    columns = _KOHYA_OPTIONS | ({"l": "--l"} if "g" in options else {})
    return {"prompt": prompt} | {columns.get(name, f"--{name}"): value for name, value in options.items()}


def _prompt_of(row: Mapping[str, object], folder: Path, is_remote: bool) -> Prompt:
    """Convert a table row to a prompt with its settings. Paths in it are relative to `folder`."""

    def cell(name: str) -> str | None:
        value = next((row[column] for column in _COLUMNS[name] if column in row), None)
        if name in ("lora", "reference", "control") and isinstance(value, list):
            value = ";".join(map(str, value))
        if isinstance(value, list | dict):
            raise InputError(f"its {name} should be a single value, not a list or an object")
        return tables.as_text(value) or None

    if (text := cell("prompt")) is None:
        raise InputError("it has no prompt; fill in the column `prompt`, or remove the line")
    seed, steps, width, height = (_whole_number(name, cell(name)) for name in ("seed", "steps", "width", "height"))
    if (width is None) != (height is None):
        raise InputError("it needs both a width and a height, or neither")
    adapters = tuple(
        AdapterChoice(*split_scale(name)) if is_remote else _adapter(name, folder) for name in _names(cell("lora"))
    )
    image, mask = (name and _image(name, folder) for name in (cell("image"), cell("mask")))
    references = tuple(_image(name, folder) for name in _names(cell("reference")))
    controls = tuple(_image(name, folder) for name in _names(cell("control")))
    name, suffix = _file_name(cell("output"))
    return Prompt(
        text,
        negative=cell("negative"),
        seed=seed,
        size=cell("size") or (f"{width}x{height}" if width else None),
        steps=steps,
        guidance=_decimal("guidance", cell("guidance")),
        adapters=adapters,
        inputs=InputFiles(image, mask, references, controls),
        strength=_decimal("strength", cell("strength")),
        name=name,
        suffix=suffix,
    )


def _file_name(text: str | None) -> tuple[str | None, str | None]:
    """Split a row's output file name into its stem and its image extension, if it has one.

    The name must stay inside the output folder, and be valid on every system.
    """
    if text is None:
        return None, None
    stem, dot, ending = text.rpartition(".")
    suffix = dot + ending.lower() if dot + ending.lower() in FORMATS_BY_SUFFIX else None
    name = stem if suffix else text
    if re.search(r"(?i)\.(gif|bmp|tiff?|avif)$", text):
        raise InputError(
            f"its output is {text[:60]!r}, a format that diffloom does not write; end it in .png, .jpg or .webp"
        )
    if (
        not re.fullmatch(r'[^.\x00-\x1f<>:"/\\|?*][^\x00-\x1f<>:"/\\|?*]*', name)
        or len(name.encode(errors="replace")) > 200
    ):
        raise InputError(f"its output is {text[:60]!r}; give a file's name of up to 200 bytes, without a folder")
    return name, suffix


def _names(cell: str | None) -> list[str]:
    return [name.strip() for name in (cell or "").split(";") if name.strip()]


def _image(name: str, folder: Path) -> str:
    """Find an image relative to the table's folder or the working folder, also if its path has backslashes."""
    candidates = (start / spelling for spelling in (name, name.replace("\\", "/")) for start in (folder, Path()))
    if (path := next(filter(os.path.isfile, candidates), None)) is None:
        raise InputError(f"its image {name} does not exist; give a path relative to the table's folder")
    return str(path)


def _adapter(name: str, folder: Path) -> AdapterChoice:
    """Parse a LoRA named in a prompt table, looking first in the table's folder and then as the `lora` option does."""
    is_beside = any((folder / path).exists() for path in (name, name.rpartition(":")[0] or name))
    return AdapterChoice.parse(folder / name if is_beside else name)


def _decimal(name: str, text: str | None) -> float | None:
    """Parse a decimal number, also with a decimal comma. These settings never reach the thousands."""
    try:
        return None if text is None else float(text.replace(",", "."))
    except ValueError:
        raise InputError(f"its {name} is {text!r}; write a number, such as 0.5") from None


def _whole_number(name: str, text: str | None) -> int | None:
    """Parse a whole number, also as spreadsheets write it: 42.0 or 4.2E+01.

    1.2E+11 is refused since it has lost digits, and 1.000 since it is ambiguous.
    """
    if text is None:
        return None
    if (match := re.fullmatch(r"([1-9])[.,](\d+)[eE]\+?(\d\d?)", text)) and len(match[2].rstrip("0")) == int(match[3]):
        return int(match[1] + match[2].rstrip("0"))
    if not (match := re.fullmatch(r"\+?(\d{1,20})(?:[.,]00?)?", text)):
        raise InputError(f"its {name} is {text!r}; write a whole number in plain digits")
    return int(match[1])
