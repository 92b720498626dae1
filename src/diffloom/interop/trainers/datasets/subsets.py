"""The run settings that another trainer's dataset file asks for, such as its resolution and caption dropout."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffloom.errors import some_of
from diffloom.interop.trainers.datasets.entries import lists_references
from diffloom.interop.trainers.datasets.files import ALL, is_dataset_file, read_subsets
from diffloom.interop.trainers.datasets.options import Record, Requested

OWN_FOR_PRIORS = ("flip", "crop", "shuffle_tags", "tag_dropout", "keep_tags", "caption_dropout")
"""The `data` settings in which regularisation images may differ from the training images."""
_MULTI_VALUED = ("resolution", "data.frames")
"""The settings for which a run takes all the values that its folders ask for."""


@dataclass
class ImpliedSettings:
    """The diffloom settings that another trainer's dataset file implies, with its conflicts and unsupported options."""

    values: dict[str, Any] = field(default_factory=dict)
    conflicts: dict[str, str] = field(default_factory=dict)
    """An error message for each setting on which the file's folders disagree."""
    notes: list[str] = field(default_factory=list)
    unsupported: str | None = None
    """An error message, if the file uses options that diffloom lacks and that would change what is learnt."""


def implied_settings(name: str, ignored: Collection[str] = (), folders: Sequence[Record] = ()) -> ImpliedSettings:
    """Return the diffloom settings, such as the resolution, that another trainer's dataset file implies.

    `folders` is the value of `data.folders`. If given, it is used instead of the file `name`.
    """
    implied = ImpliedSettings()
    subsets = read_subsets(name, ignored, folders)
    for_training: dict[str, list[Requested]] = defaultdict(list)
    for_priors: dict[str, list[Requested]] = defaultdict(list)
    for subset in subsets:
        for key, requested in subset.settings.items():
            group = for_priors if subset.is_reg and key not in _MULTI_VALUED else for_training
            group[key].append(requested)
        if subset.references or lists_references(subset, Path(name).expanduser()):
            implied.values["data.references"] = subset.references or "control_path"
    for key, requests in (for_priors | for_training).items():
        option = next((requested.option for requested in requests if requested.option), None)
        values = _distinct_values(requests)
        if len(values) > 1 and key in _MULTI_VALUED:
            implied.values[key] = sorted(values)
        elif len(values) > 1:
            implied.conflicts[key] = (
                f"{name} has several values for {option} ({some_of(values, 5)}), but a run has one; "
                f"choose it, as in {key}={str(values[-1]).lower() if isinstance(values[-1], bool) else values[-1]}"
            )
        elif option:
            implied.values[key] = values if key == "data.frames" else values[0]
        prior_values = _distinct_values(for_priors.get(key, []))
        if len(values) == 1 and prior_values not in ([], values):
            if len(prior_values) == 1 and key.removeprefix("data.") in OWN_FOR_PRIORS:
                implied.values.setdefault("prior.own", {})[key.removeprefix("data.")] = prior_values[0]
            else:
                implied.notes.append(f"the regularisation images get the other images' {key}, since a run has one")
    if "data.references" in implied.values and not all(subset.references or subset.listing for subset in subsets):
        implied.unsupported = (
            f"only some datasets in {name} have source images, but an edit needs one for every image; "
            "add them, or remove the other datasets"
        )
    if unsupported := list(dict.fromkeys(key for subset in subsets for key in subset.unsupported)):
        implied.unsupported = (
            f"{name} uses {some_of(unsupported, 20)}, which would change what is learnt, and which diffloom cannot do; "
            "to train without such options, remove them from the file or set "
            f"data.ignore={','.join([*ignored, *unsupported[:20]])}"
        )
    return implied


def _distinct_values(requests: Sequence[Requested]) -> list[Any]:
    return list(dict.fromkeys(value for requested in requests for value in requested.values))


def has_regularisation(name: str, folders: Sequence[Record] = ()) -> bool:
    """Return whether a dataset file, or `data.folders`, has a folder of regularisation images."""
    if not (folders or is_dataset_file(name)):
        return False
    return any(subset.is_reg for subset in read_subsets(name, [ALL], folders))
