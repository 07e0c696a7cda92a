"""raydec serve"""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Annotated, Any

import typer

from raydec.cli.options import ConfigOption, merge_settings, with_flags
from raydec.cli.progress import say, start_up_display
from raydec.core.errors import SetupError
from raydec.core.settings import ServeSettings

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise SetupError(
            f"can't listen on {host}, port {port}: {cause.lower()}; choose another --port or --host"
        ) from error


def _stop_on_signals() -> None:
    def stop(number: int, frame: object) -> None:
        for each in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    for each in _STOP_SIGNALS:
        if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN:  # nohup is obeyed
            signal.signal(each, stop)


def run_server(settings: ServeSettings, build: Callable[[Any], Any] | None = None) -> None:
    """Serves until a signal. `build` makes the Serve application, where a load test wants its own."""
    from raydec.cluster.ray_environment import configure_ray
    from raydec.telemetry.tracing import export_protocol

    export_protocol()
    if not settings.address:
        _check_port(settings.host, settings.port)
        if (settings.ranks_per_host or settings.ranks) != settings.ranks:
            raise SetupError("ranks_per_host spreads a replica over several hosts, so it needs a cluster's --address")
        if settings.router_resource:
            raise SetupError("router_resource marks a cluster's nodes, so it needs a cluster's --address")
    os.environ.pop("RAYDEC_API_KEY", None)  # Ray's processes inherit the environment
    configure_ray(local=not settings.address)
    _stop_on_signals()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        say(f"Checking {settings.model}")
        from raydec.engine.startup.resolve import resolve_config

        resolved, _ = resolve_config(settings, 0 if settings.address else settings.replica_limit)
        say(f"Joining Ray at {settings.address}" if settings.address else "Starting Ray")
        from raydec.cluster.launch import build_application, make_deployment, serving

        with start_up_display() as show:
            stack.enter_context(serving(make_deployment(resolved, settings.api_key), show, build or build_application))
        _stop_on_signals()  # Ray has put in its own handler
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        say(f"Context of {resolved.limits.max_model_len} tokens, drafter {settings.drafter}, depth {settings.depth}")
        print(f"raydec is serving {settings.model} at http://{host}:{settings.port}/v1", flush=True)
        while True:
            time.sleep(3600)


@with_flags(ServeSettings)
def serve(
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder, and also the served name.")] = None,
    config: ConfigOption = None,
    **flags: Any,
) -> None:
    """Serve a model behind OpenAI's API, until Ctrl-C."""
    run_server(merge_settings(ServeSettings, config, flags | {"model": model}))
