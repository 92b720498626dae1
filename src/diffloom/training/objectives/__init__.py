"""The training objectives, which are found by their file names.

`NAME.py` holds `objective=NAME`, as a subclass of `training.objective.Objective` that it assigns to `OBJECTIVE`.
Files named `NAME_*.py` are its helpers. If `NAME_settings.py` exists, it has the settings' class as `SETTINGS`, and
the settings can be checked and listed without importing torch.
"""

import importlib
import importlib.util
import pkgutil
from typing import Any

from diffloom.errors import require_choice

DEFAULT_OBJECTIVE = "denoising"


def objective_names() -> list[str]:
    """Return the names of all objectives, the default first. None of them is imported."""
    files = [module.name for module in pkgutil.iter_modules(__path__)]
    names = [file for file in files if not any(file.startswith(f"{other}_") for other in files)]
    return sorted(names, key=lambda name: name != DEFAULT_OBJECTIVE)


def import_objective(name: str) -> Any:
    """Return an objective's class."""
    return importlib.import_module(f"{__name__}.{name}").OBJECTIVE


def import_settings_class(name: str) -> Any:
    """Return the class of an objective's settings, or refuse an unknown objective."""
    require_choice("objective", name, objective_names())
    module = f"{__name__}.{name}_settings"
    if importlib.util.find_spec(module):
        return importlib.import_module(module).SETTINGS
    return import_objective(name).settings_class
