"""Asking a running job to save, to generate samples or to stop, from any thread or process.

A request is an empty file in the run's `requests` folder, which the main rank checks at the end of each step.
"""

import signal
import typing
from pathlib import Path
from typing import Literal

from diffloom.errors import StoppedError

Action = Literal["save", "sample", "stop"]
_FOLDER = "requests"


class StopRequestedError(StoppedError):
    """A caller asked a run to stop. The exit code is that of SIGTERM."""

    def __init__(self, detail: str) -> None:
        super().__init__(signal.SIGTERM)
        self.args = (f"stopped on request; {detail}",)


def request_action(run: Path, action: Action) -> None:
    """Ask the job that is training in `run` to do something after its current step. It saves before it stops."""
    (run / _FOLDER).mkdir(exist_ok=True)
    (run / _FOLDER / action).touch()


def take_requests(run: Path) -> list[Action]:
    """Return the actions that have been requested, and remove the requests."""
    actions = [action for action in typing.get_args(Action) if (run / _FOLDER / action).exists()]
    for action in actions:
        (run / _FOLDER / action).unlink()
    return actions
