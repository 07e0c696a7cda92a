"""`raydec batch`: answers a file of requests, on a server of its own or on one that is running."""

import asyncio
import os
import secrets
import socket
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from raydec.cli.options import MODEL_HELP, ConfigOption, merge_settings, with_setting_flags
from raydec.cli.outputs import check_outputs
from raydec.cli.progress import ProgressPrinter, print_status
from raydec.cli.serve import run_server
from raydec.cli.server_client import call_server, server_root
from raydec.core.errors import SetupError
from raydec.core.settings import SECRET_VARIABLES, ServeSettings

_INTERRUPTED_EXIT_STATUS = 130
_CHECK_TIMEOUT_SECONDS = 10


def _private_server(settings: ServeSettings) -> ServeSettings:
    """Nobody else is meant to call it, so it gets a key, and on one machine any free port."""
    settings = replace(settings, api_key=settings.api_key or secrets.token_hex(), response_store_mb=0)
    if settings.address:
        return settings
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return replace(settings, host="127.0.0.1", port=probe.getsockname()[1])


@with_setting_flags(ServeSettings)
def batch(
    input_file: Annotated[Path, typer.Option("--input-file", "-i", help="The requests, in OpenAI's batch format.")],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="Where the answers go. Any that it already has are kept.")
    ],
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None,
    url: Annotated[str | None, typer.Option(help="A running server to use, instead of starting one.")] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, help="Requests at a time. By default, twice what the replicas run, or 64 with --url."),
    ] = None,
    config: ConfigOption = None,
    **flags: Any,
) -> None:
    """Answer a JSONL file of requests. After an interruption, the same command goes on."""
    from raydec.batch.files import open_output, read_batch
    from raydec.batch.runner import answer_rows

    if url and (model or config or any(value is not None for name, value in flags.items() if name != "api_key")):
        raise SetupError("a running server has its own model and settings; leave them out, or leave out --url")
    settings = None if url else _private_server(merge_settings(ServeSettings, config, flags | {"model": model}))
    rows = read_batch(input_file)
    check_outputs(output_file)
    with open_output(output_file, rows) as output:
        pending = [row for row in rows if row.id not in output.answered]
        printer = ProgressPrinter()

        def counts() -> str:
            return f"{len(output.answered)} of {len(rows)} rows answered, {output.num_failed} failed"

        def answer(root: str, key: str | None, default_concurrency: int) -> None:
            def on_row() -> None:
                printer((len(output.answered) + output.num_failed) / len(rows), f"Batch: {counts()}")

            asyncio.run(answer_rows(pending, output, root, key, concurrency or default_concurrency, on_row))

        if all(row.problem for row in pending):  # which needs no server
            answer("", None, 1)
        elif settings:
            num_slots = settings.max_running * settings.replica_limit
            in_flight = num_slots + min(num_slots, settings.max_queue)
            run_server(settings, while_serving=lambda root: answer(root, settings.api_key, in_flight))
        elif url:
            key = flags["api_key"] or os.environ.get(SECRET_VARIABLES["api_key"])
            call_server(url, "/v1/models", key, "data", timeout=_CHECK_TIMEOUT_SECONDS)
            answer(server_root(url), key, ServeSettings.max_running)
        if len(output.answered) + output.num_failed < len(rows):
            print_status(f"Stopped with {counts()}; the same command goes on")
            raise typer.Exit(_INTERRUPTED_EXIT_STATUS)
        print(f"{counts()}, in {output_file}")
