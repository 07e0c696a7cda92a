"""The command line's entry point. A command imports torch and Ray only when it runs, so that `--help` is quick."""

import io
import os
import sys
from typing import Annotated

import typer

from raydec.cli.batch import batch
from raydec.cli.bench import bench
from raydec.cli.check import check
from raydec.cli.drafter import app as drafter_commands
from raydec.cli.fetch import fetch
from raydec.cli.generate import generate
from raydec.cli.plan import plan
from raydec.cli.replica import app as replica_commands
from raydec.cli.selftest import selftest
from raydec.cli.serve import serve
from raydec.cli.simulate import simulate
from raydec.cli.status import status
from raydec.cli.train_drafter import train_drafter
from raydec.cli.vllm_command import VllmCompatibleCommand
from raydec.core.errors import RequestError, SetupError

app = typer.Typer(
    help="Serve mixture-of-experts language models with speculative decoding, on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's tables cut long flags short at 80 columns
)
for command in (serve, generate, batch, plan, simulate, train_drafter, bench, status, fetch, check, selftest):
    app.command(cls=VllmCompatibleCommand if command in (serve, batch, fetch) else None)(command)
app.add_typer(drafter_commands, name="drafter")
app.add_typer(replica_commands, name="replica")


def _print_version(requested: bool) -> None:
    if not requested:
        return
    from raydec.core.version import installed_version

    version = installed_version()
    print(f"raydec {version}" if version else "raydec, from a checkout that is not installed")
    raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    """Runs a command. A mistake in its input ends the process with one `error:` line instead of a traceback."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may emit characters that the terminal can't encode
    try:
        app(prog_name="raydec")
    except (SetupError, RequestError) as error:
        sys.exit(f"error: {error}")
