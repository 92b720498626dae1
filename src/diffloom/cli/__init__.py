"""The `diffloom` command. Nothing here imports torch until a command has valid arguments."""

import click

from diffloom import __version__
from diffloom.cli.benchmark import benchmark
from diffloom.cli.caption import caption
from diffloom.cli.compare import compare
from diffloom.cli.convert import convert
from diffloom.cli.data import data
from diffloom.cli.demo import demo
from diffloom.cli.doctor import doctor
from diffloom.cli.export import export
from diffloom.cli.generate import generate
from diffloom.cli.plan import plan
from diffloom.cli.serve import serve
from diffloom.cli.train import distill, train
from diffloom.cli.weights import merge, shard
from diffloom.runtime.importing import claim_process


@click.group(
    commands=[
        generate,
        serve,
        train,
        distill,
        data,
        caption,
        convert,
        plan,
        shard,
        merge,
        export,
        compare,
        doctor,
        benchmark,
        demo,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="diffloom")
def main() -> None:
    """Fine-tune, run and serve diffusion models, on one device or many."""


def program() -> None:
    """Run the `diffloom` command as the entry point, where it may tune the allocator and garbage collector."""
    claim_process()
    main()
