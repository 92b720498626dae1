"""The main program of each rank that the supervisor starts. It runs the job, and writes its result or error."""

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
from diffloom.errors import DiffloomError, InputError, Message, StoppedError, describe
from diffloom.io import logs
from diffloom.io.libraries import explaining_missing_libraries
from diffloom.io.storage import write_json
from diffloom.runtime.importing import claim_process, import_name

_TIMED_OUT = re.compile(r"timed out|wait timeout", re.IGNORECASE)


def _die_with(launcher: int) -> None:
    """Exit as soon as the launcher process is gone, since one that is killed outright cannot end its ranks."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(launcher)  # It is not the parent in a Windows venv, whose python.exe is a relay.
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    os._exit(1)


def _failure(error: BaseException) -> dict[str, Any]:
    """Describe an exception as JSON, from which the supervisor picks the cause and raises it again."""
    message = error.message if isinstance(error, DiffloomError) else Message("{text}", text=describe(error))
    return {
        "error": message.parts,
        "bad_input": isinstance(error, InputError),
        "exit_code": getattr(error, "exit_code", 1),
        "stopped": isinstance(error, StoppedError),
        "timed_out": not isinstance(error, DiffloomError) and bool(_TIMED_OUT.search(str(error))),
        "relayed": any(hasattr(raised, "relayed") for raised in (error, error.__cause__)),
        "time": time.time(),
        "traceback": "".join(traceback.format_exception(error)),
    }


def main(folder: Path) -> None:
    """Run the job that the supervisor has written to `folder`, and write this rank's report there."""
    job = pickle.loads((folder / "job.pickle").read_bytes())  # Only this user can write in the folder.
    threading.Thread(target=_die_with, args=(job["launcher"],), daemon=True).start()
    sys.path[:] = job["path"]  # Settings may name classes that only the launcher's path reaches.
    logs.configure(job["log_level"])
    claim_process()
    try:
        with explaining_broken_plugins(), explaining_missing_libraries():
            report = {"result": import_name(job["function"])(**job["arguments"])}
    except BaseException as error:
        report = _failure(error)
    write_json(folder / f"{os.environ['RANK']}.json", report)
    if "error" in report:
        sys.stderr.flush()
        os._exit(report["exit_code"])  # An orderly exit would wait for peers that may never answer.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
