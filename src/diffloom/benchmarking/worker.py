"""Running each piece of a benchmark in a new process, so that none inherits another's memory, caches or crash.

Run as a program, this module is such a process: it does its imports, and then reads one call from stdin.
"""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, Self

from diffloom.commands import explaining_imports
from diffloom.errors import DiffloomError, InputError, as_flag, describe
from diffloom.io import logs
from diffloom.launch.exits import describe_exit
from diffloom.runtime.importing import claim_process, import_name


class Workers:
    """Runs functions one at a time, each in a process of its own."""

    def __init__(self) -> None:
        self.imports_ahead = False
        """Whether the next process does its imports while the current one runs. That needs idle cores."""
        self._spare: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._spare:
            with self._spare:
                self._spare.kill()

    def run(self, function: str, *arguments: object) -> Any:
        """Call the function `module:name` in a new process, and return its result.

        Raise `InputError` if it cannot run on this machine, and `DiffloomError` for any other failure.
        """
        process = self._spare or _start()
        self._spare = _start() if self.imports_ahead else None
        with tempfile.TemporaryDirectory(prefix="diffloom-") as folder, process:
            answer = Path(folder, "answer.pickle")  # Only this user can write in the folder.
            try:
                assert process.stdin
                with suppress(BrokenPipeError):  # It has crashed already, which its status tells.
                    process.stdin.write(pickle.dumps((function, arguments, answer)))
                code = process.wait()
            finally:
                process.kill()
            if code:
                raise DiffloomError(f"the benchmark's worker process {describe_exit(code)}")
            result = pickle.loads(answer.read_bytes())
        if isinstance(result, DiffloomError):
            raise result
        return result


def _start() -> "subprocess.Popen[bytes]":
    # A side's own progress would be that of a far longer job, and its warnings come back with its result.
    level = logging.DEBUG if logs.console_level() == logging.DEBUG else logging.ERROR
    command = [sys.executable, "-P", "-m", __name__, str(level)]
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, sys.path)))
    environment.setdefault("KINETO_LOG_LEVEL", "6")  # torch's profiler would announce its start and its end.
    return subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, env=environment)


def as_plain_error(error: Exception) -> DiffloomError:
    """Convert an exception to one that can be pickled for the parent process.

    Running out of memory becomes an `InputError`, which the benchmark reports as skipped rather than failed.
    """
    if isinstance(error, InputError):
        return InputError(error.message)
    first_line = describe(error, as_flag).splitlines()[0][:500]
    if "diffloom.device.memory" in sys.modules:  # It cannot be imported if torch could not.
        from diffloom.device.memory import is_out_of_memory

        if is_out_of_memory(error.__cause__ or error):
            return InputError(f"the model does not fit in memory ({first_line[:200]}); try a smaller model or size")
    return DiffloomError(first_line)


def _exit_with_parent() -> NoReturn:
    """Exit when the parent process dies, which closes the standard input."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main(level: int) -> NoReturn:
    claim_process()
    logs.configure(level)
    with suppress(Exception):  # The function's own import fails in the same way, and that is reported.
        import_name("diffloom.benchmarking.sides:measure")  # This does the slow imports ahead of the call.
    function, arguments, answer = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        with explaining_imports():
            work = import_name(function)
            logs.quiet_libraries()
            result = work(*arguments)
    except Exception as error:
        if level == logging.DEBUG:
            traceback.print_exception(error)
        result = as_plain_error(error)
    answer.write_bytes(pickle.dumps(result))
    sys.stderr.flush()
    os._exit(0)  # A server may still be running, and freeing a model piece by piece takes seconds.


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, EOFError):  # The parent has been stopped, and says so itself.
        _main(int(sys.argv[1]))
    os._exit(1)
