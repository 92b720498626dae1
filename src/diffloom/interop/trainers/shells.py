"""Splitting a script into commands and words, as sh, cmd.exe or PowerShell would. Nothing is run."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from diffloom.errors import InputError

UNKNOWN = "\0"
"""Starts a variable or a substitution whose value only the running shell could tell."""
_LONGEST_VALUE = 1 << 14


@dataclass(frozen=True)
class Shell:
    """The patterns of one shell's syntax. A variable's pattern has its name in the last group that matches."""

    continuation: str
    comment: str
    quoted: str
    escape: str
    escape_in_quotes: str
    variable: str
    assignment: str
    """Matches the words of a command that sets a variable, joined by spaces."""
    separators: str = ";|&"
    splits_variables: bool = True
    ignores_case: bool = True


_SH = Shell(
    continuation=r"\\(?:\n|\Z)",
    comment=r"#.*",
    quoted=r"""'[^']*'|"(?:\\[\s\S]|[^"\\])*\"""",
    escape=r"\\(.)",
    escape_in_quotes=r"""\\([$`"\\])|\\\n""",
    variable=r"\$\{(\w+)(?:\[[@*]\])?\}|\$(\w+)|\$\{[^}]*\}|\$\(+[^)]*\)+|`[^`]*`",
    assignment=r"(?:(?:export|readonly|local|declare(?: -\w+)?) )?(\w+)=(.*)",
    ignores_case=False,
)
_CMD = Shell(
    continuation=r"\^(?:\n|\Z)",
    comment=r"(?im:^[ \t]*(?:::|@?rem\b).*)",
    quoted=r'"[^"\n]*"',
    escape=r'\^(.)|\\(")',
    escape_in_quotes=r"(?!)",
    variable=r"%(\w+)%|!(\w+)!|%~?\w+",
    assignment=r"(?i:@?set )?(\w+)=(.*)",
    separators="|&",
)
_POWERSHELL = Shell(
    continuation=r"`(?:\n|\Z)",
    comment=r"<#[\s\S]*?#>|#.*",
    quoted=r"""'(?:''|[^'])*'|"(?:`[\s\S]|""|[^"`])*\"""",
    escape=r"`(.)",
    escape_in_quotes=r'`(.)|"(")',
    variable=r"\$\{(?:(?i:env):)?(\w+)\}|\$(?:(?i:env):)?(\w+)|(?<!\S)@(\w+)|\$\([^)]*\)",
    assignment=r"\$?(?:(?i:env):)?(\w+) ?= ?(.*)",
    splits_variables=False,
)
_BY_SUFFIX = {".sh": _SH, ".bat": _CMD, ".cmd": _CMD, ".ps1": _POWERSHELL}
SUFFIXES = (*_BY_SUFFIX, ".txt")


def shell_of(text: str, suffix: str) -> Shell:
    """Tell a script's shell by syntax that no other has, and else by its suffix."""
    if re.search(r"(?im)\s\^$|^@echo |^set \"?\w+=", text):
        return _CMD
    if re.search(r"(?m)\s`$|^\$[\w:]+ *=", text):
        return _POWERSHELL
    return _BY_SUFFIX.get(suffix, _CMD if re.search(r"\b[A-Za-z]:\\|\w\\\w", text) else _SH)


@dataclass
class _Command:
    words: list[list[str]] = field(default_factory=list)
    """Each word as the pieces in which it was written."""
    has_list: bool = False
    """Whether it has words in parentheses, as an array does."""


def commands_of(text: str, shell: Shell, origin: object) -> Iterator[list[str]]:
    """Yield the words of each command. A variable has a value if it is assigned once, so no branch can matter."""
    if not re.search(shell.continuation, text):  # Documentation leaves out the marks that join lines.
        text = re.sub(r"(?:[ \t]#.*)?\n(?=[ \t]*--)", " ", text)
    commands = list(_written_commands(text, shell, origin))
    names = [_assigned_name(each, shell) for each in commands]
    counts = Counter(names)
    values: dict[str, list[str]] = {}
    for command, name in zip(commands, names, strict=True):
        if name is None:
            yield [each for pieces in command.words for each in _expanded(pieces, shell, values)]
        elif counts[name] == 1 and (value := _assigned_value(command, shell, values)) is not None:
            values[name] = value


def _written_commands(text: str, shell: Shell, origin: object) -> Iterator[_Command]:
    piece = re.compile("|".join((shell.continuation, shell.quoted, shell.escape, shell.variable, r"@\(|[\s\S]")))
    comment = re.compile(shell.comment)
    redirection = re.compile(rf"[\d&*]?(?:>>?|<)(?:&\d|[ \t]*(?:{shell.quoted}|[^\s;|&])*)")
    command = _Command()
    word: list[str] = []
    position = 0
    is_in_list = False
    text += "\n\n"  # The first may be joined to the last line.
    while position < len(text):
        is_boundary = not word or text[position] in "<>"
        if is_boundary and (skipped := comment.match(text, position) or redirection.match(text, position)):
            position = skipped.end()
            continue
        written = (piece.match(text, position) or [""])[0]
        position += len(written)
        if re.fullmatch(shell.continuation, written):
            if shell is not _POWERSHELL:  # There, it also ends the word.
                continue
            written = " "
        if written in ("'", '"') and re.fullmatch(shell.quoted, 2 * written):
            if shell is not _CMD:  # There, the end of the line closes it.
                raise InputError(f"a quotation mark in {origin} is never closed")
            continue
        opens = written == "@(" or (written == "(" and shell is _SH and word[-1:] == ["="])
        closes = is_in_list and written == ")"
        is_comma = is_in_list and written == "," and shell is _POWERSHELL
        if not (written.isspace() or written in shell.separators or opens or closes or is_comma):
            word.append(written)
            continue
        if word:
            command.words.append(word)
            word = []
        is_in_list = opens or (is_in_list and not closes)
        command.has_list |= opens
        if not is_in_list and (written == "\n" or written in shell.separators):
            yield command
            command = _Command()


def _assigned_name(command: _Command, shell: Shell) -> str | None:
    words = ["".join(pieces) for pieces in command.words]
    match = re.fullmatch(shell.assignment, " ".join(words).replace('"', "").replace("+=", "="), re.DOTALL)
    # In sh, an assignment before a command is only that command's environment.
    if not match or (shell is _SH and "=" in words[0] and len(words) > 1 and not command.has_list):
        return None
    return match[1].lower() if shell.ignores_case else match[1]


def _assigned_value(command: _Command, shell: Shell, values: dict[str, list[str]]) -> list[str] | None:
    """Return a variable's text, or the items of an array. None stands for a value that is too long."""
    start = next(index for index, pieces in enumerate(command.words) if "=" in "".join(pieces))
    first, *others = command.words[start:]
    if shell is _CMD:  # The value is the rest of the line, with its quotation marks unless they enclose the name.
        line = " ".join("".join(pieces) for pieces in (first, *others))
        line = line[1 : line.rindex('"')] if line.startswith('"') else line
        items = [_with_values(line.partition("=")[2], shell, values)]
    else:
        rest = first[first.index("=") + 1 :] if "=" in first else first
        words = [pieces for pieces in (rest, *others) if pieces]
        if shell is _POWERSHELL and len(words) > 1 and not command.has_list:
            return None  # An expression.
        items = [each for pieces in words for each in _expanded(pieces, shell, values, splits=command.has_list)]
    return items if sum(map(len, items)) + len(items) <= _LONGEST_VALUE else None


def _value_of(variable: re.Match[str], shell: Shell, values: dict[str, list[str]]) -> list[str]:
    name = variable[variable.lastindex or 0]
    return values.get(name.lower() if shell.ignores_case else name, [UNKNOWN + variable[0]])


def _with_values(text: str, shell: Shell, values: dict[str, list[str]]) -> str:
    """Resolve the escapes and variables in double quotes."""

    def resolved(match: re.Match[str]) -> str:
        if variable := re.fullmatch(shell.variable, match[0]):
            return " ".join(_value_of(variable, shell, values))
        return match[match.lastindex] if match.lastindex else ""

    return re.sub(f"{shell.escape_in_quotes}|{shell.variable}", resolved, text, count=256)


def _expanded(pieces: list[str], shell: Shell, values: dict[str, list[str]], *, splits: bool = True) -> list[str]:
    """Return the words that one written word becomes."""
    words = [""]
    is_quoted = False
    for piece in pieces:
        is_array = shell is _SH and re.fullmatch(r'"\$\{\w+\[@\]\}"', piece)
        if variable := re.fullmatch(shell.variable, piece[1:-1] if is_array else piece):
            items = _value_of(variable, shell, values)
            if splits and shell.splits_variables and not is_array:
                items = split_words(" ".join(items)) if shell is _CMD else " ".join(items).split()
            words[-1] += "".join(items[:1])
            words += items[1:]
        elif re.fullmatch(shell.quoted, piece):
            is_quoted = True
            inner = piece[1:-1]
            words[-1] += _with_values(inner, shell, values) if piece[0] == '"' else inner.replace("''", "'")
        elif escaped := re.fullmatch(shell.escape, piece):
            words[-1] += escaped[escaped.lastindex or 0]
        else:
            words[-1] += piece
    return words if is_quoted else [each for each in words if each]


def split_words(text: str) -> list[str]:
    """Split at the spaces outside double quotes. Backslashes stay, since paths on Windows have them."""
    lexer = shlex.shlex(f'{text}"' if text.count('"') % 2 else text, posix=True)
    lexer.whitespace_split = True
    lexer.escape = ""
    lexer.commenters = ""
    lexer.quotes = '"'
    return list(lexer)
