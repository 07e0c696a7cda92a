"""The entry point. Commands import torch and Ray only when they run, so that help is quick."""

import io
import os
import sys
from typing import Annotated

import typer

from raydec.cli.bench import bench
from raydec.cli.fetch import fetch
from raydec.cli.generate import generate
from raydec.cli.plan import plan
from raydec.cli.selftest import selftest
from raydec.cli.serve import serve
from raydec.cli.simulate import simulate
from raydec.cli.status import status
from raydec.cli.train_drafter import train_drafter
from raydec.core.errors import RequestError, SetupError

app = typer.Typer(
    help="Speculative decoding for mixture-of-experts models, on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, generate, plan, simulate, train_drafter, bench, status, fetch, selftest):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if not wanted:
        return
    from importlib import metadata

    try:
        print(f"raydec {metadata.version('raydec')}")
    except metadata.PackageNotFoundError:
        print("raydec, from a checkout that is not installed")
    raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    try:
        app(prog_name="raydec")
    except (SetupError, RequestError) as error:
        sys.exit(f"error: {error}")
