"""The options of kohya's and musubi-tuner's scripts, from a saved command line. Nothing is run."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from diffloom.data.paths import locate
from diffloom.data.trainer_files import parse_file
from diffloom.errors import InputError

SUFFIXES = (".sh", ".bat", ".cmd", ".ps1", ".txt")
_SCRIPT = re.compile(r"(?:^|[/\\])\w*(?:train\w*|fine_tune)\.py$")
_QUOTED = r"""("[^"\n]*"|'[^'\n]*')"""
_ASSIGNMENT = re.compile(r"""(?im)^[ \t]*(?:export |@?set "?|\$)?(\w+) ?= ?["']?([^\n"'`|;&]*)["']?[ \t]*$""")
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)|%(\w+)%")
_LONGEST_VALUE = 4096
# The script's name tells what the options of a full fine-tune do not.
_IMPLIED: dict[str, dict[str, Any]] = {
    "flux_train.py": {"model_type": "flux"},
    "train_db.py": {"train_text_encoder": True},
}


def without_sections(content: Mapping[str, Any]) -> dict[str, Any]:
    """The scripts ignore the sections of a TOML file."""
    sections = (value if isinstance(value, dict) else {key: value} for key, value in content.items())
    return {key: value for section in sections for key, value in section.items()}


def words_of(text: str, origin: object) -> list[str]:
    lexer = shlex.shlex(re.sub(r"(?m)[\\^`][ \t]*$", " ", text), posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""  # Paths on Windows have backslashes.
    try:
        return list(lexer)
    except ValueError:
        raise InputError(f"a quotation mark in {origin} is never closed") from None


def options_of(words: Sequence[str], origin: object) -> dict[str, Any]:
    """Return True for a flag, and a list for an option with several values."""
    options: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options[name] = values = [value] * bool(equals)
        elif values is None or word == "...":
            raise InputError(f"{origin} has {word[:60]!r} where an option such as --network_dim=16 should be")
        else:
            values.append(word)
    return {name: each[0] if len(each) == 1 else each or True for name, each in options.items()}


def _variables_in(script: str) -> dict[str, str]:
    """Return the variables that get one plain value. Any other would need the shell."""
    assigned, values = _ASSIGNMENT.findall(script), dict[str, str]()
    counts = Counter(name for name, _ in assigned)
    for name, value in assigned:
        if counts[name] == 1 and len(value) <= _LONGEST_VALUE >= len(value := _filled(value.strip(), values)):
            values[name] = value
    return values


def _filled(word: str, values: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda match: values.get(match[match.lastindex or 0], match[0]), word, count=16)


def options_of_script(text: str, path: Path) -> dict[str, Any] | None:
    """Return the options of the one training command in a shell script, or None if it has none."""
    text = re.sub(r"(?im)^[ \t]*(#|::|@?rem\s).*\n?", "", text)
    text = re.sub(rf"{_QUOTED}|[ \t]#.*", r"\1", text)
    # Documentation leaves out the marks that join lines.
    text = re.sub(r"[\\^`][ \t]*\n|\n(?=[ \t]*--)", " ", text)
    lines = re.sub(rf"{_QUOTED}|\s\d>|[|>;&]", lambda match: match[1] or "\n", text).split("\n")
    commands = [words_of(line, path) for line in lines if re.search(r"(train\w*|fine_tune)\.py", line)]
    found = [(words, index) for words in commands for index, word in enumerate(words) if _SCRIPT.search(word)]
    if not found:
        return None
    if len(found) > 1:
        raise InputError(f"{path} starts {len(found)} training runs; keep one")
    values, (words, index) = _variables_in(text), found[0]
    words = [_filled(word, values) for word in words]
    if variable := next((word for word in words[index:] if re.search(r"\$[{(\w]|%\w+%", word)), None):
        raise InputError(f"{path} has a variable in {variable[:60]!r}; write its value there")
    options = options_of(words[index + 1 :], path)
    if isinstance(name := options.pop("config_file", None), str):
        options = without_sections(parse_file(locate(name.removesuffix(".toml") + ".toml", path))) | options
    launcher = re.findall(r"--(mixed_precision|num_processes)[ =](\w+)", " ".join(words[:index]))
    return dict(launcher) | _IMPLIED.get(re.split(r"[/\\]", words[index])[-1], {}) | options
