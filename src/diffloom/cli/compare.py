from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import reporting, require_new_sheet

_DINO = "facebook/dinov2-small"


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option("--worst", type=click.IntRange(1, 100), default=5, show_default=True, help="How many pairs to show.")
@click.option("-o", "--sheet", metavar="FILE.png", help="Draw the worst pairs side by side.")
@click.option("--dino", is_flag=True, help="Also report DINOv2 similarity.")
@click.option("--dino-model", metavar="MODEL", help=f"A Hub id or folder; implies --dino.  [default: {_DINO}]")
@reporting
def compare(first: str, second: str, worst: int, sheet: str | None, dino: bool, dino_model: str | None) -> Any:
    """Pair the pictures of two folders by prompt and seed, and measure how far B's are from A's."""
    from diffloom.evaluation.comparison import Comparison, as_text, draw_pairs

    if sheet:
        require_new_sheet(sheet)
    comparison, similarity = Comparison(Path(first), Path(second)), None
    if dino or dino_model:
        from diffloom.evaluation.dino import load_dino

        similarity = load_dino(dino_model or _DINO)
    report = comparison.report(similarity)
    if sheet:
        draw_pairs(report["pairs"][:worst], Path(sheet))
    return report, as_text(report, worst)
