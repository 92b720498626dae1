"""The `compare` command, which measures how much the images in some folders differ."""

from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import reporting, require_new_sheet

_DINO = "facebook/dinov2-small"


@click.command()
@click.argument("folders", metavar="FOLDER...", nargs=-1, required=True)
@click.option("--worst", type=click.IntRange(1, 100), default=5, show_default=True, help="How many pairs to show.")
@click.option(
    "-o", "--sheet", metavar="FILE.png", help="Save the most different pairs side by side, labelled by what differs."
)
@click.option("--dino", is_flag=True, help="Also report DINOv2 similarity.")
@click.option(
    "--dino-model", metavar="MODEL", help=f"The DINOv2 model's Hub id or folder; implies --dino.  [default: {_DINO}]"
)
@reporting
def compare(folders: tuple[str, ...], worst: int, sheet: str | None, dino: bool, dino_model: str | None) -> Any:
    """Pair images by prompt and seed, and measure how far they are from those of the first FOLDER.

    A run's samples and the cells of a --vary grid count as several folders, one for each step or setting.
    """
    from diffloom.evaluation.comparison import Comparison, as_text

    if sheet:
        require_new_sheet(sheet)
    comparison = Comparison(list(map(Path, folders)))
    similarity = None
    if dino or dino_model:
        from diffloom.evaluation.dino import load_dino

        similarity = load_dino(dino_model or _DINO)
    report = comparison.report(similarity)
    if sheet:
        comparison.save_sheet(report, worst, Path(sheet))
    return report, as_text(report, worst)
