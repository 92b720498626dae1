"""A Python environment like a plain PyTorch container's, made of links into the present one."""

import os
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import diffloom

PLAIN_STACK = "torch", "transformers", "peft", "accelerate", "diffusers", "pydantic", "platformdirs"


def _with_requirements(names):
    """Return these distributions and all that they require."""
    found = {}
    waiting = [(name, "") for name in names]
    while waiting:
        name, extra = waiting.pop()
        if (canonicalize_name(name), extra) in found:
            continue
        distribution = found[canonicalize_name(name), extra] = metadata.distribution(name)
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                waiting += [(requirement.name, each) for each in ("", *requirement.extras)]
    return found.values()


def make_container(folder):
    """Return the interpreter of a new environment that has only the plain stack, and diffloom's source."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for distribution in _with_requirements(PLAIN_STACK):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    (packages / "diffloom").symlink_to(Path(diffloom.__file__).parent)
    return folder / "bin" / "python"


def run_program(python, program, *arguments, **variables):
    """Run Python source without this process's import path, and return the finished process.

    A variable that is given as None is unset.
    """
    environment = os.environ | {"PYTHONPATH": None} | variables
    environment = {name: str(value) for name, value in environment.items() if value is not None}
    done = subprocess.run(
        [python, "-c", program, *map(str, arguments)], env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return done
