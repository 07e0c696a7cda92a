"""`raydec status`: shows a running server's `/status` route as a table or as JSON."""

import json
import time
from contextlib import suppress
from typing import Annotated, Any

import typer

from raydec.cli.server_client import DEFAULT_URL, call_server
from raydec.core.errors import SetupError

_TIMEOUT_SECONDS = 10  # for the server's response
_REFRESH_SECONDS = 1  # under --watch


def _fetch_status(url: str, api_key: str | None) -> dict[str, Any]:
    return call_server(url, "/status", api_key, "replicas", timeout=_TIMEOUT_SECONDS)


def _format_processes(processes: list[dict[str, Any]]) -> str:
    return "\n".join(f"{process['pid']} on {process['node']}" for process in processes)


def _figures(replica: dict[str, Any]) -> tuple[str, str]:
    if "kv_cache_usage" not in replica:
        return "", ""
    return f"{replica['kv_cache_usage']:.0%}", f"{replica['acceptance_length']:.2f}"


def _replica_table(status: dict[str, Any]) -> Any:
    """Returns a rich table with one row per replica. Cells are `Text`, so that rich reads no markup in them."""
    from rich.table import Table
    from rich.text import Text

    has_figures = any("kv_cache_usage" in replica for replica in status["replicas"])
    figure_headings = ["KV\ncache", "Tokens\na step"] if has_figures else []
    table = Table("Replica", "State", "Running", "Waiting", *figure_headings, "Ranks", "Drafters")
    table.title = Text(status["model"] + (f", raydec {status['version']}" if status.get("version") else ""))
    table.caption = f"{status['queued']} queued at the routers"
    if learning := status.get("learning"):
        current = next((each for each in learning["versions"] if each["state"] == "current"), None)
        table.caption += f"; learning from {learning['num_requests']} requests"
        if current:
            table.caption += f", at version {current['number']}, expected to gain {current['expected_gain']:.2f}"
    for replica in status["replicas"]:
        state = replica["state"]
        if "phase" in replica:
            state += f" ({replica['phase']})"
        if "problem" in replica:
            state += f": {replica['problem']}"
        cells = [
            replica["id"],
            state,
            str(replica["running"]),
            str(replica["waiting"]),
            *(_figures(replica) if has_figures else ()),
            _format_processes(replica["ranks"]),
            _format_processes(replica["drafters"]),
        ]
        table.add_row(*map(Text, cells))
    return table


def status(
    url: Annotated[str, typer.Option(help="The server's URL.")] = DEFAULT_URL,
    api_key: Annotated[
        str | None, typer.Option(envvar="RAYDEC_API_KEY", help="The server's API key, if it has one.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON instead of a table, one line per refresh.")
    ] = False,
) -> None:
    """Show a running server's replicas, their processes and its queue."""
    from rich.live import Live
    from rich.text import Text

    current = _fetch_status(url, api_key)
    with suppress(KeyboardInterrupt), Live(auto_refresh=False, redirect_stdout=False, transient=as_json) as live:
        while True:
            if as_json:
                print(json.dumps(current), flush=True)
            else:
                view = Text(current["error"]) if "error" in current else _replica_table(current)
                live.update(view, refresh=True)
                if watch and not live.console.is_terminal:  # a file or a pipe can't be redrawn, so append to it
                    live.console.print(view)
            if not watch:
                return
            time.sleep(_REFRESH_SECONDS)
            try:
                current = _fetch_status(url, api_key)
            except SetupError as error:  # keep watching, since the server may come back
                current = {"error": str(error)}
