"""An image's record is migrated as it is read."""

import json

from diffloom.media.records import parse_record

RECORD = {"version": 1, "prompt": "a fox <lora:ink>", "seed": 1, "prompt_syntax": "a1111", "split": "tensor=1"}
LORAS = [{"path": "oil.safetensors", "scale": 1.0}, {"path": "ink.safetensors", "scale": 1.0}]


def read(**changes):
    return parse_record(json.dumps(RECORD | changes), "fox.png")


def test_the_first_records_state_what_were_the_defaults_then():
    record = read(adapters=LORAS, task="redraw")
    assert (record["version"], record["split"]) == (2, "none")
    assert (record["preset"], record["truncate"], record["opaque"]) == ("none", True, True)
    assert record["adapters"] == [LORAS[0] | {"version": 1}, LORAS[1] | {"version": 1, "in_prompt": True}]
    assert read(training_step=2)["adapters"][0]["version"] == 1


def test_later_records_keep_their_settings():
    expected = RECORD | {"version": 2, "split": "none", "adapters": LORAS}
    assert read(adapters=LORAS, minor_version=1) == expected
    assert read(adapters=LORAS, version=2, split="none") == expected
