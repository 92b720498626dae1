"""What every command shares: flags derived from a schema, logging, JSON output and exit codes."""

import functools
import itertools
import json
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

import click

from diffloom.commands import explaining_imports
from diffloom.errors import DiffloomError, InputError, StoppedError, as_flag, describe
from diffloom.io import logs
from diffloom.io.storage import require_new_file
from diffloom.options import ModelKeywords
from diffloom.runtime.signals import catching_signals
from diffloom.schema import Schema

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*decorators: Decorator) -> Decorator:
    """Combine decorators into one, as if they were stacked in this order."""
    return lambda function: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), function)


def flags_of(schema: type[Schema], *names: str) -> Decorator:
    """Return a decorator that adds a flag for these fields of a schema, or for all. An absent flag arrives as None."""
    return together(*(_flag_of(schema, name) for name in names or schema.options()))


def _flag_of(schema: type[Schema], name: str) -> Decorator:
    option = schema.options()[name]
    types = _types_in(schema.model_fields[name].annotation)
    is_repeatable = list in types
    text = option.described(as_flag) + (" Repeatable." if is_repeatable else "")
    if default := schema.shown_default(name):
        text += f"  [default: {default}]"
    if bool in types:
        kind: dict[str, Any] = {"is_flag": True}
    else:
        kind = {"type": next((number for number in (str, float, int) if number in types), str)}
    return click.option(
        option.flag or as_flag(name),
        name,
        multiple=is_repeatable,
        metavar=option.metavar or "|".join(option.choices) or None,
        help=text,
        callback=_none_if_absent,
        **kind,
    )


def _types_in(annotation: Any) -> list[Any]:
    """List the types that an annotation is made of, such as `list` and `int` for `list[int] | None`."""
    inner = [kind for argument in get_args(annotation) for kind in _types_in(argument)]
    return [get_origin(annotation) or annotation, *inner]


def _none_if_absent(context: click.Context, parameter: click.Parameter, value: object) -> object:
    return None if value is False or value == () else value


model_options = flags_of(ModelKeywords)


def take_names(words: Sequence[str], count: int, *, has_config: bool) -> tuple[list[str | None], Sequence[str]]:
    """Divide a command's words into `count` leading names, such as MODEL and DATA, and the KEY=VALUE settings.

    With a config file, the names are optional.
    """

    def is_name(word: str) -> bool:  # A path may have an equals sign too.
        return not (has_config and re.match(r"[a-z_.]+=", word)) or os.path.exists(word)  # noqa: PTH110

    names = list(itertools.takewhile(is_name, words[:count]))
    missing = [None] * (count - len(names))
    return [*names, *missing], words[len(names) :]


def require_new_sheet(sheet: str) -> None:
    """Refuse a path for a contact sheet that exists already, or that is not an image's."""
    if Path(sheet).suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise InputError(f"the sheet {sheet} should end in .png, .jpg or .webp")
    require_new_file(Path(sheet))


def reporting(command: Callable[..., tuple[dict[str, Any], str]]) -> Callable[..., None]:
    """Add `--json`, `--log-level` and `--debug` to a command, print its result, and turn its errors into exit codes.

    The command returns its result twice: as data for `--json`, and as text. If the data's `ok` is False, it exits 1.
    """

    @click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
    @click.option("--log-level", type=click.Choice(logs.LEVELS, case_sensitive=False), default="info")
    @click.option("--debug", is_flag=True, help="Show the traceback of a failure.")
    @functools.wraps(command)
    def run(as_json: bool, log_level: str, debug: bool, **arguments: Any) -> None:
        logs.configure(getattr(logging, log_level.upper()))
        try:
            with _stdout_to_stderr(), _stopping_on_signals(), explaining_imports():
                result, text = command(**arguments)
        except Exception as error:
            _fail(error, debug)
        if os.environ.get("RANK", "0") == "0":
            click.echo(json.dumps(result) if as_json else logs.printable(text))
        if result.get("ok") is False:
            sys.exit(1)

    return run


def _as_typed(field: str) -> str:
    """Return an option's flag in the running command, such as `--prompts` for the field `prompt_file`."""
    for parameter in click.get_current_context().command.params:
        if parameter.name == field and isinstance(parameter, click.Option):
            return parameter.opts[-1]
    return "MODEL" if field == "model" else as_flag(field)


def _fail(error: Exception, debug: bool) -> NoReturn:
    """Print an error on stderr, and exit with its status."""
    message = describe(error, _as_typed)
    if debug:
        traceback.print_exception(error)
    elif not isinstance(error, DiffloomError):
        message += " (--debug shows the traceback)"
    if os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ:
        message = f"rank {os.environ['RANK']}: {message}"
    code = error.exit_code if isinstance(error, DiffloomError) else 1
    was_stopped = code > 128  # By a signal, as the user asked.
    click.echo(logs.printable(message if was_stopped else f"error: {message}"), err=True)
    sys.exit(code)


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """Turn a signal into an exception, so that temporary files are removed. Libraries let KeyboardInterrupt through."""

    def interrupt(caught: list[int]) -> NoReturn:
        raise KeyboardInterrupt

    with catching_signals(interrupt) as (caught, _):
        try:
            yield
        except KeyboardInterrupt:
            raise StoppedError(caught[0] if caught else signal.SIGINT) from None


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send to stderr whatever libraries, their compilers and other ranks print, so that stdout has only the result."""
    sys.stdout.flush()
    descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(descriptor, 1)
        os.close(descriptor)
