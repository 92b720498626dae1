"""The program that each rank started by the supervisor runs: do the job and report how it ended."""

import os
import pickle
import re
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from diffloom.device.plugins import explaining_broken_plugins
from diffloom.errors import DiffloomError, InputError, StoppedError, describe
from diffloom.io import logs
from diffloom.io.libraries import explaining_missing_libraries
from diffloom.io.storage import write_json
from diffloom.runtime.importing import claim_process, import_name


def _die_with(launcher: int) -> None:
    """A launcher that is killed outright cannot end its ranks, so they watch for that."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(launcher)  # It is not the parent in a Windows venv, whose python.exe is a relay.
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    os._exit(1)


def _failure(error: BaseException) -> dict[str, Any]:
    ours = isinstance(error, DiffloomError)
    return {
        "error": describe(error),
        "parts": error.message.parts if isinstance(error, InputError) else None,
        "exit_code": getattr(error, "exit_code", 1),
        "stopped": isinstance(error, StoppedError),
        "timed_out": not ours and bool(re.search(r"timed out|wait timeout", str(error), re.IGNORECASE)),
        "relayed": any(hasattr(each, "relayed") for each in (error, error.__cause__)),
        "time": time.time(),
        "traceback": "".join(traceback.format_exception(error)),
    }


def main(folder: Path) -> None:
    order = pickle.loads((folder / "job.pickle").read_bytes())  # Only this user can write in the folder.
    threading.Thread(target=_die_with, args=(order["launcher"],), daemon=True).start()
    sys.path[:] = order["path"]  # Settings may name classes that only the launcher's path reaches.
    logs.configure(order["log_level"])
    claim_process()
    try:
        with explaining_broken_plugins(), explaining_missing_libraries():
            report = {"result": import_name(order["job"])(**order["arguments"])}
    except BaseException as error:
        report = _failure(error)
    write_json(folder / f"{os.environ['RANK']}.json", report)
    if "error" in report:
        sys.stderr.flush()
        os._exit(report["exit_code"])  # An orderly exit would wait for peers that may never answer.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
