"""The `demo` command, which runs the main commands on the bundled model."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import reporting
from diffloom.errors import DiffloomError
from diffloom.io.logs import log
from diffloom.io.storage import atomically, require_writable_folder

# None of these is among the style's images.
_PROMPTS = (
    "a fox on a purple background",
    "a tiger on a blue background",
    "an owl on a yellow background",
    "a cactus on a white background",
    "a snowman on a green background",
    "a bus on a red background",
)
_TRAINING = ("steps=150", "batch_size=4", "lr=6e-3", "schedule.name=linear", "lora.rank=4", "data.caption_dropout=0.25")
_IMG2IMG = "a panda on a purple background", "a fox on a blue background", "a penguin on a yellow background"
_INPAINTING = "a tiger on a green background", "a panda on a blue background"
_GENERATING = ("--seed=1", "--guidance=2.5", "--batch-size=6", "--dtype=fp32")


@click.command()
@click.option("-o", "--output", default="demo-output", show_default=True, metavar="DIR")
@reporting
def demo(output: str) -> Any:
    """Generate with the bundled model, teach it a style, split it, and change images. Works offline."""
    from diffloom.evaluation.comparison import measure
    from diffloom.evaluation.sheet import render_sheet
    from diffloom.io.hub import STARTER

    folder = Path(output)
    require_writable_folder(folder)
    model = STARTER / "model" if Path("starter").exists() else "starter"
    style = folder / "style"
    run = folder / "run"
    sheet = folder / "before-and-after.png"
    if not style.exists():
        with atomically(style) as partial:
            shutil.copytree(STARTER / "style", partial, copy_function=shutil.copyfile)

    def generate(title: str, name: str, *options: object) -> list[Path]:
        words = "generate", model, *_PROMPTS, "-o", folder / name, *_GENERATING
        return [Path(image["path"]) for image in _run(title, *words, *options)["images"]]

    before = generate("1. Generate with starter, a teaching model that knows 100 emoji.", "before")
    _run(
        "2. Train a LoRA on a dozen images in another style.",
        "train",
        model,
        style,
        "-o",
        run,
        *_TRAINING,
        "dtype=fp32",
    )
    after = generate("3. Generate subjects that were not among them.", "after", "--lora", run)
    split = generate(
        "4. Generate them again, split over two processes.", "split", "--lora", run, "--split=tensor=2", "--device=cpu"
    )
    table, mask = _write_changes(folder, before)
    title = "5. Run img2img on three of the first images, and inpaint half of two."
    changed = _run(title, "generate", model, "--prompts", table, "-o", folder / "changed", *_GENERATING)["images"]
    cells = [(Path(image["path"]), image["prompt"]) for image in changed]
    difference = max(measure(*pair)["largest_difference"] for pair in zip(after, split, strict=True))
    examples = sorted(style.glob("*.png"))[::2]
    rows = {
        "Before: starter": zip(before, _PROMPTS, strict=True),
        "Six of the twelve training images": ((path, "") for path in examples),
        "After: the same prompts and seeds, with the LoRA": ((path, "") for path in after),
        "The first row after img2img, and inpainted where the mask is white": [
            *cells[:3],
            (mask, "the mask"),
            *cells[3:],
        ],
    }
    render_sheet([(title, list(cells)) for title, cells in rows.items()], sheet)
    summary = f"\nThe largest difference between the images of one process and of two is {difference}/255.\nSee {sheet}"
    return {"run": str(run), "sheet": str(sheet), "largest_difference": difference}, summary


def _write_changes(folder: Path, images: list[Path]) -> tuple[Path, Any]:
    """Write the CSV file of prompts and the mask for the demo's img2img and inpainting step.

    Return the CSV file's path, and the mask with a black border for display.
    """
    from PIL import Image, ImageOps

    table = folder / "changes.csv"
    mask = Image.new("L", (64, 64))
    mask.paste(255, (32, 0, 64, 64))
    mask.save(folder / "mask.png")
    names = [path.relative_to(folder).as_posix() for path in images]
    rows = [f"{prompt},{name},0.7," for prompt, name in zip(_IMG2IMG, names, strict=False)]
    rows += [f"{prompt},{name},,mask.png" for prompt, name in zip(_INPAINTING, names, strict=False)]
    table.write_text("\n".join(["prompt,image,strength,mask", *rows, ""]))
    return table, ImageOps.expand(mask, 1, "black")


def _run(title: str, *arguments: object) -> dict[str, Any]:
    """Show a command as a user would type it, run it, and return its result."""
    words = ["diffloom", *map(str, arguments)]
    log.info("\n%s\n$ %s", title, shlex.join(words))
    done = subprocess.run([sys.executable, "-P", "-m", *words, "--json"], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise DiffloomError(f"`diffloom {words[1]}` failed with status {done.returncode}; its message is above")
    return json.loads(done.stdout)
