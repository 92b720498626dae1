"""Splitting a script into commands and words, as sh, cmd.exe or PowerShell would. Nothing is run."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from diffloom.errors import InputError

UNKNOWN = "\0"
"""The character put before a variable or substitution whose value only a running shell would know."""
_MAX_VALUE_LENGTH = 1 << 14


@dataclass(frozen=True)
class Shell:
    """The regular expressions for one shell's syntax. `variable` captures the name in its last matching group."""

    continuation: str
    comment: str
    quoted: str
    escape: str
    escape_in_quotes: str
    variable: str
    assignment: str
    """The pattern of a command that sets a variable, with its words joined by spaces."""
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
    """Detect the shell that a script is written for, by syntax that no other has, or else by its extension."""
    if re.search(r"(?im)\s\^$|^@echo |^set \"?\w+=", text):
        return _CMD
    if re.search(r"(?m)\s`$|^\$[\w:]+ *=", text):
        return _POWERSHELL
    return _BY_SUFFIX.get(suffix, _CMD if re.search(r"\b[A-Za-z]:\\|\w\\\w", text) else _SH)


@dataclass
class _Command:
    """One command of a script as it was written, before its variables and quotes are resolved."""

    words: list[list[str]] = field(default_factory=list)
    """The command's words, each split into quoted strings, variables, escapes and single characters."""
    has_list: bool = False
    """Whether the command has words in parentheses, as an array does."""


def commands_of(text: str, shell: Shell, origin: object) -> Iterator[list[str]]:
    """Yield the words of each command in a script, with quotes and variables resolved.

    Only a variable that is assigned exactly once is resolved, so that no branch of the script can matter.
    """
    if not re.search(shell.continuation, text):  # Commands copied from documentation lack line continuations.
        text = re.sub(r"(?:[ \t]#.*)?\n(?=[ \t]*--)", " ", text)
    commands = list(_tokenize(text, shell, origin))
    names = [_assigned_name(command, shell) for command in commands]
    counts = Counter(names)
    values: dict[str, list[str]] = {}
    for command, name in zip(commands, names, strict=True):
        if name is None:
            yield [word for pieces in command.words for word in _expand(pieces, shell, values)]
        elif counts[name] == 1 and (value := _assigned_value(command, shell, values)) is not None:
            values[name] = value


def _tokenize(text: str, shell: Shell, origin: object) -> Iterator[_Command]:
    """Split a script into commands and words, leaving out comments and redirections."""
    piece = re.compile("|".join((shell.continuation, shell.quoted, shell.escape, shell.variable, r"@\(|[\s\S]")))
    comment = re.compile(shell.comment)
    redirection = re.compile(rf"[\d&*]?(?:>>?|<)(?:&\d|[ \t]*(?:{shell.quoted}|[^\s;|&])*)")
    command = _Command()
    word: list[str] = []
    position = 0
    is_in_list = False
    text += "\n\n"  # The last line may end in a continuation, which swallows the first of these.
    while position < len(text):
        is_boundary = not word or text[position] in "<>"
        if is_boundary and (skipped := comment.match(text, position) or redirection.match(text, position)):
            position = skipped.end()
            continue
        written = (piece.match(text, position) or [""])[0]
        position += len(written)
        if re.fullmatch(shell.continuation, written):
            if shell is not _POWERSHELL:  # In PowerShell, a continuation also ends the word.
                continue
            written = " "
        if written in ("'", '"') and re.fullmatch(shell.quoted, 2 * written):
            if shell is not _CMD:  # In cmd.exe, the end of the line closes a quotation.
                raise InputError(f"a quotation mark in {origin} is never closed; close or remove it")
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
    """Return the name of the variable that a command sets, or None if it is no assignment."""
    words = ["".join(pieces) for pieces in command.words]
    match = re.fullmatch(shell.assignment, " ".join(words).replace('"', "").replace("+=", "="), re.DOTALL)
    # In sh, an assignment before a command is only that command's environment.
    if not match or (shell is _SH and "=" in words[0] and len(words) > 1 and not command.has_list):
        return None
    return match[1].lower() if shell.ignores_case else match[1]


def _assigned_value(command: _Command, shell: Shell, values: dict[str, list[str]]) -> list[str] | None:
    """Return the text or the array items that a command assigns, or None for an expression or an overlong value."""
    start = next(index for index, pieces in enumerate(command.words) if "=" in "".join(pieces))
    first, *others = command.words[start:]
    if shell is _CMD:  # The value is the rest of the line, with its quotation marks unless they enclose the name.
        line = " ".join("".join(pieces) for pieces in (first, *others))
        line = line[1 : line.rindex('"')] if line.startswith('"') else line
        items = [_resolve_quoted(line.partition("=")[2], shell, values)]
    else:
        rest = first[first.index("=") + 1 :] if "=" in first else first
        words = [pieces for pieces in (rest, *others) if pieces]
        if shell is _POWERSHELL and len(words) > 1 and not command.has_list:
            return None
        items = [word for pieces in words for word in _expand(pieces, shell, values, splits=command.has_list)]
    return items if sum(map(len, items)) + len(items) <= _MAX_VALUE_LENGTH else None


def _value_of(variable: re.Match[str], shell: Shell, values: dict[str, list[str]]) -> list[str]:
    name = variable[variable.lastindex or 0]
    return values.get(name.lower() if shell.ignores_case else name, [UNKNOWN + variable[0]])


def _resolve_quoted(text: str, shell: Shell, values: dict[str, list[str]]) -> str:
    """Resolve the escapes and variables in text that stood in double quotes."""

    def resolved(match: re.Match[str]) -> str:
        if variable := re.fullmatch(shell.variable, match[0]):
            return " ".join(_value_of(variable, shell, values))
        return match[match.lastindex] if match.lastindex else ""

    return re.sub(f"{shell.escape_in_quotes}|{shell.variable}", resolved, text, count=256)


def _expand(pieces: list[str], shell: Shell, values: dict[str, list[str]], *, splits: bool = True) -> list[str]:
    """Resolve the variables, quotes and escapes of one written word, which may become several words or none."""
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
            words[-1] += _resolve_quoted(inner, shell, values) if piece[0] == '"' else inner.replace("''", "'")
        elif escaped := re.fullmatch(shell.escape, piece):
            words[-1] += escaped[escaped.lastindex or 0]
        else:
            words[-1] += piece
    return words if is_quoted else [word for word in words if word]


def split_words(text: str) -> list[str]:
    """Split text at the spaces outside double quotes. Backslashes are kept, since Windows paths have them."""
    lexer = shlex.shlex(f'{text}"' if text.count('"') % 2 else text, posix=True)
    lexer.whitespace_split = True
    lexer.escape = ""
    lexer.commenters = ""
    lexer.quotes = '"'
    return list(lexer)
