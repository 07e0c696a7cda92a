"""`raydec replica`: drains or profiles one replica of a running server."""

from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from raydec.cli.outputs import check_outputs
from raydec.cli.progress import print_status
from raydec.cli.server_client import (
    DEFAULT_URL,
    AdminKeyOption,
    UrlOption,
    call_server,
    request_bytes,
    require_admin_key,
)
from raydec.core.errors import SetupError

_TIMEOUT_SECONDS = 900  # the server gives up sooner than this

app = typer.Typer(help="Drain or profile one replica of a running server.", no_args_is_help=True)


def _path(replica: str, command: str) -> str:
    return f"/admin/replicas/{quote(replica, safe='')}/{command}"


def _busiest_replica(url: str, admin_key: str) -> str:
    replicas = call_server(url, "/admin/replicas", admin_key, "replicas", timeout=_TIMEOUT_SECONDS)["replicas"]
    ready = [replica for replica in replicas if replica["state"] == "ready"]
    if not ready:
        raise SetupError("no replica is ready")
    return str(max(ready, key=lambda replica: replica["running"])["id"])


@app.command()
def drain(
    replica: Annotated[str, typer.Argument(help="The replica's id, as `raydec status` shows it.")],
    url: UrlOption = DEFAULT_URL,
    admin_key: AdminKeyOption = None,
) -> None:
    """Replace a replica. It takes no new request, and its streams have drain_seconds to finish before they move."""
    key = require_admin_key(admin_key)
    answer = call_server(url, _path(replica, "drain"), key, "state", method="POST", timeout=_TIMEOUT_SECONDS)
    print(f"{answer['id']} is {answer['state']}")


@app.command()
def profile(
    replica: Annotated[str | None, typer.Argument(help="The replica's id. Default: the busiest.")] = None,
    steps: Annotated[int, typer.Option(help="How many engine steps to record, up to 100.")] = 8,
    wait: Annotated[float, typer.Option(help="How many seconds to wait for the first of them.")] = 30,
    output: Annotated[Path, typer.Option(help="The file to write.")] = Path("profile.json.gz"),
    url: UrlOption = DEFAULT_URL,
    admin_key: AdminKeyOption = None,
) -> None:
    """Record the next steps of a replica's rank 0, as a trace that Perfetto opens. Its streams slow down meanwhile."""
    key = require_admin_key(admin_key)
    check_outputs(output)
    replica = replica or _busiest_replica(url, key)
    body = {"steps": steps, "wait_seconds": wait}
    trace = request_bytes(url, _path(replica, "profile"), key, method="POST", body=body, timeout=_TIMEOUT_SECONDS)
    try:
        output.write_bytes(trace)
    except OSError as error:
        raise SetupError(f"can't write {output}: {error.strerror}") from error
    print_status(f"Wrote {output}")
