"""raydec status"""

import json
import time
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Annotated, Any

import typer

from raydec.core.errors import SetupError


def _fetch(url: str, api_key: str | None) -> dict[str, Any]:
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        request = urllib.request.Request(
            f"{root}/status", headers={"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        with urllib.request.urlopen(request, timeout=10) as response:
            status: dict[str, Any] = json.load(response)
    except urllib.error.HTTPError as error:
        hint = "; give its key with --api-key or RAYDEC_API_KEY" if error.code == 401 else ""
        raise SetupError(f"{root} answered {error.code}{hint}") from error
    except (OSError, ValueError) as error:
        raise SetupError(
            f"no raydec server answers at {root}: {getattr(error, 'reason', type(error).__name__)}"
        ) from error
    if not isinstance(status, dict) or "replicas" not in status:
        raise SetupError(f"{root} is not a raydec server")
    return status


def _table(status: dict[str, Any]) -> Any:
    from rich.table import Table
    from rich.text import Text

    table = Table("Replica", "State", "Running", "Waiting", "Ranks", "Drafters")
    table.title, table.caption = Text(status["model"]), f"{status['queued']} queued at the routers"
    for replica in status["replicas"]:
        state = replica["state"] + (f" ({replica['phase']})" if "phase" in replica else "")
        processes = ["\n".join(f"{p['pid']} on {p['node']}" for p in replica[kind]) for kind in ("ranks", "drafters")]
        table.add_row(*map(Text, [replica["id"], state, str(replica["running"]), str(replica["waiting"]), *processes]))
    return table


def status(
    url: Annotated[str, typer.Option(help="The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, typer.Option(envvar="RAYDEC_API_KEY", help="The server's key.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, a line for each refresh.")] = False,
) -> None:
    """Show a running deployment."""
    from rich.live import Live
    from rich.text import Text

    current = _fetch(url, api_key)
    with suppress(KeyboardInterrupt), Live(auto_refresh=False, redirect_stdout=False, transient=as_json) as live:
        while True:
            if as_json:
                print(json.dumps(current), flush=True)
            else:
                view = Text(current["error"]) if "error" in current else _table(current)
                live.update(view, refresh=True)
                if watch and not live.console.is_terminal:  # a file or a pipe can't be redrawn
                    live.console.print(view)
            if not watch:
                return
            time.sleep(1)
            try:
                current = _fetch(url, api_key)
            except SetupError as error:
                current = {"error": str(error)}
