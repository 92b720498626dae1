"""Loading the families that other packages add, as entry points of the group `diffloom.families`."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import metadata
from typing import Any

from diffloom.errors import describe
from diffloom.io.logs import log
from diffloom.spec import AutoencoderSpec, DenoiserSpec, ModelSpec, TextEncoderSpec


def add_plugins(families: dict[str, ModelSpec]) -> dict[str, str]:
    """Add the installed plug-ins to `families`. Return the reason why each broken one was left out, by its name."""
    broken = {}
    for entry in sorted(metadata.entry_points(group="diffloom.families"), key=lambda entry: entry.name):
        subject = f"the plug-in {entry.name} of the package {entry.dist.name if entry.dist else entry.module}"
        try:
            family = _checked(entry.name, entry.load(), families)
        except (Exception, SystemExit) as error:
            broken[entry.name] = describe(error)
            log.warning("%s is left out (%s); update or uninstall that package", subject, broken[entry.name])
            continue
        # These two functions run on every family's files, so a bug in them must not break the other families.
        adapters = replace(
            family.adapters, recognises=functools.partial(_call_safely, subject, family.adapters.recognises)
        )
        families[entry.name] = replace(
            family, adapters=adapters, base_of=functools.partial(_call_safely, subject, family.base_of)
        )
    return broken


def _checked(name: str, family: object, others: Mapping[str, ModelSpec]) -> ModelSpec:
    """Return a plug-in's family, or raise if it is incomplete or clashes with another family."""
    if not isinstance(family, ModelSpec):
        raise TypeError(f"its entry point is a {type(family).__name__}, not a diffloom.spec.ModelSpec")
    for role in (DenoiserSpec, TextEncoderSpec, AutoencoderSpec):
        if not family.with_role(role):
            raise ValueError(f"its components lack a {role.__name__}")
    if not family.pipelines.classes.get(""):
        raise ValueError('its PipelineSpec.classes has no pipelines under the key ""')
    for other_name, other in others.items():
        if name == other_name or family.title == other.title or family.pipelines.names & other.pipelines.names:
            raise ValueError(f"{other.title} already has its name, its title or one of its pipelines")
    return family


def _call_safely(subject: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Call a plug-in's function. If it raises, log a warning and return None."""
    try:
        return function(*arguments)
    except Exception as error:
        log.warning(
            "%s failed while identifying a file (%s), and is ignored for that file; update or uninstall that package",
            subject,
            describe(error),
        )
        return None
