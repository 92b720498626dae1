"""The JSON record of a training run that diffloom stores in the safetensors header of each adapter that it trains."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from diffloom.errors import InputError
from diffloom.io.versions import Stored, StoredFormat

TRAINING_RECORD_KEY = "diffloom"


def _add_alpha_scale(record: Stored) -> Stored:
    """Derive alpha / rank from the settings of a version 1 record, whose file may state its alphas nowhere else."""
    with suppress(TypeError, KeyError, ZeroDivisionError):
        settings = record["settings"]
        return record | {"alpha_scale": settings["lora.alpha"] / settings["lora.rank"]}
    return record


_FORMAT = StoredFormat([_add_alpha_scale])


@contextmanager
def refusing_damaged_header(adapter: object) -> Iterator[None]:
    """Turn a failure to parse an adapter's header into an `InputError` that names the adapter."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"the header of the LoRA {adapter} is damaged; export or download it again") from None


def read_training_record(header: Mapping[str, str], adapter: object) -> Stored:
    """Return the training record in an adapter's header, migrated to the current version.

    A header without a record gives one that holds only a version.
    """
    with refusing_damaged_header(adapter):
        record = {"version": 1} | json.loads(header.get(TRAINING_RECORD_KEY, "{}"))
    return _FORMAT.migrate(record, f"the header of the LoRA {adapter}")


def training_record_entry(record: Stored) -> dict[str, str]:
    """Return the header entry that stores a training record in the current version."""
    return {TRAINING_RECORD_KEY: json.dumps({"version": _FORMAT.version} | record)}
