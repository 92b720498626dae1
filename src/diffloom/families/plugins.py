"""Families that other packages add, as entry points of the group `diffloom.families`."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import metadata
from typing import Any

from diffloom.errors import describe
from diffloom.io.logs import log
from diffloom.spec import AutoencoderSpec, DenoiserSpec, ModelSpec, TextEncoderSpec

GROUP = "diffloom.families"


def add_plugins(families: dict[str, ModelSpec]) -> dict[str, str]:
    """Add the installed plug-ins to `families`. Return why each of the others was left out, by its name."""
    broken = {}
    for entry in sorted(metadata.entry_points(group=GROUP), key=lambda entry: entry.name):
        subject = f"the plug-in {entry.name} of the package {entry.dist.name if entry.dist else entry.module}"
        try:
            family = _checked(entry.name, entry.load(), families)
        except (Exception, SystemExit) as error:
            broken[entry.name] = describe(error)
            log.warning("%s is left out (%s); update or uninstall that package", subject, broken[entry.name])
            continue
        # These two are asked about every file, including those of the other families.
        adapters = replace(family.adapters, recognises=functools.partial(_ask, subject, family.adapters.recognises))
        families[entry.name] = replace(
            family, adapters=adapters, base_of=functools.partial(_ask, subject, family.base_of)
        )
    return broken


def _checked(name: str, family: object, others: Mapping[str, ModelSpec]) -> ModelSpec:
    if not isinstance(family, ModelSpec):
        raise TypeError(f"its entry point is a {type(family).__name__}, not a diffloom.spec.ModelSpec")
    for role in (DenoiserSpec, TextEncoderSpec, AutoencoderSpec):
        if not family.with_role(role):
            raise ValueError(f"its components lack a {role.__name__}")
    if not family.pipelines.classes.get(""):
        raise ValueError('its pipelines have no classes under ""')
    for other_name, other in others.items():
        if name == other_name or family.title == other.title or family.pipelines.names & other.pipelines.names:
            raise ValueError(f"{other.title} already has its name, its title or one of its pipelines")
    return family


def _ask(subject: str, question: Callable[..., Any], *arguments: object) -> Any:
    try:
        return question(*arguments)
    except Exception as error:
        log.warning("%s failed to look at a file (%s)", subject, describe(error))
        return None
