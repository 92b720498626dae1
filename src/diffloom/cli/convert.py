"""The `diffloom convert` command."""

from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import reporting, take_names
from diffloom.errors import InputError
from diffloom.io.storage import require_new_file, write_text
from diffloom.options import ModelChoice


@click.command()
@click.argument("config", metavar="THEIR_CONFIG")
@click.argument("words", metavar="[MODEL [DATA]] [KEY=VALUE]...", nargs=-1)
@click.option("-o", "--output", required=True, metavar="FILE.yaml", help="A new file, for `train --config`.")
@reporting
def convert(config: str, words: tuple[str, ...], output: str) -> Any:
    """Convert a training config of kohya, musubi-tuner or ai-toolkit into diffloom's.

    THEIR_CONFIG is a TOML file, the GUI's JSON, ai-toolkit's YAML, or a script with the training command.
    """
    from diffloom.training.config import parse_overrides
    from diffloom.training.request import read_train_request

    require_new_file(Path(output))
    (model, dataset), overrides = take_names(words, 2, has_config=True)
    request = read_train_request(Path(config), ModelChoice(model or ""), dataset, None, parse_overrides(overrides))
    if not (translation := request.translation):
        raise InputError(f"{config} is already a diffloom config; give it to `diffloom train --config`")
    write_text(Path(output), request.as_yaml())
    result = {
        "file": output,
        "trainer": translation.trainer,
        "translated": list(translation.translated),
        "without_effect": list(translation.without_effect),
        "unsupported": translation.unsupported,
        "notes": translation.notes,
    }
    return result, f"{translation.summary()}\n{output}"
