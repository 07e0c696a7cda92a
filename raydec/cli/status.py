"""`raydec status`: shows a running server's `/status` route as a table or as JSON."""

import json
import time
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Annotated, Any

import typer

from raydec.core.errors import SetupError

_TIMEOUT_SECONDS = 10  # for the server's response
_REFRESH_SECONDS = 1  # under --watch


def _fetch_status(url: str, api_key: str | None) -> dict[str, Any]:
    """Returns the server's status. `url` may lack its scheme, or end in `/v1` as an OpenAI client's does."""
    if "://" not in url:
        url = f"http://{url}"
    root = url.rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        request = urllib.request.Request(f"{root}/status", headers=headers)
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            status: dict[str, Any] = json.load(response)
    except urllib.error.HTTPError as error:
        hint = "; give its key with --api-key or RAYDEC_API_KEY" if error.code == 401 else ""
        raise SetupError(f"{root} answered {error.code}{hint}") from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "reason", type(error).__name__)
        raise SetupError(f"no raydec server answers at {root}: {cause}") from error
    if not isinstance(status, dict) or "replicas" not in status:
        raise SetupError(f"{root} is not a raydec server")
    return status


def _format_processes(processes: list[dict[str, Any]]) -> str:
    return "\n".join(f"{process['pid']} on {process['node']}" for process in processes)


def _replica_table(status: dict[str, Any]) -> Any:
    """Returns a rich table with one row per replica. Cells are `Text`, so that rich reads no markup in them."""
    from rich.table import Table
    from rich.text import Text

    table = Table("Replica", "State", "Running", "Waiting", "Ranks", "Drafters")
    table.title = Text(status["model"])
    table.caption = f"{status['queued']} queued at the routers"
    for replica in status["replicas"]:
        state = replica["state"]
        if "phase" in replica:
            state += f" ({replica['phase']})"
        cells = [
            replica["id"],
            state,
            str(replica["running"]),
            str(replica["waiting"]),
            _format_processes(replica["ranks"]),
            _format_processes(replica["drafters"]),
        ]
        table.add_row(*map(Text, cells))
    return table


def status(
    url: Annotated[str, typer.Option(help="The server's URL.")] = "http://127.0.0.1:8000",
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
