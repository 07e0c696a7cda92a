"""`raydec serve`: checks the settings, deploys on Ray Serve, and runs until a signal stops it."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from raydec.cli.options import MODEL_HELP, ConfigOption, merge_settings, with_setting_flags
from raydec.cli.progress import print_status, start_up_display
from raydec.cli.stop_signals import StopSignals
from raydec.core.errors import SetupError
from raydec.core.settings import SECRET_VARIABLES, ServeSettings
from raydec.training.live.folder import LearningFolder

_IDLE_SLEEP_SECONDS = 3600  # any length will do, since a signal interrupts the sleep


def _check_port_is_free(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        # A failed name lookup has a negative errno, which `strerror` doesn't know.
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise SetupError(
            f"can't listen on {host}, port {port}: {cause.lower()}; choose another --port or --host"
        ) from error


def _check_single_machine(settings: ServeSettings) -> None:
    """Refuses settings that can't work with a private Ray on this machine."""
    _check_port_is_free(settings.host, settings.port)
    if (settings.ranks_per_host or settings.num_ranks) != settings.num_ranks:
        raise SetupError("ranks_per_host spreads a replica over several hosts, so it needs a cluster's --address")
    for name in ("router_resource", "learn_resource"):
        if getattr(settings, name):
            raise SetupError(f"{name} marks a cluster's nodes, so it needs a cluster's --address")


def _with_learning_folder(settings: ServeSettings) -> ServeSettings:
    """Checks what can be checked of `learn` before anything starts, and makes its path absolute for the actors."""
    assert settings.learn
    folder = LearningFolder(settings.learn)
    if settings.learn_workers and not find_spec("pyarrow"):
        raise SetupError("learn_workers needs Ray Train; install raydec's `train` extra")
    if not settings.address:
        try:
            folder.create()
        except OSError as error:
            raise SetupError(f"learn: can't write to {folder.path}: {error.strerror}") from error
    return replace(settings, learn=str(folder.path.absolute()))


def _with_keys_file(settings: ServeSettings) -> ServeSettings:
    """Checks the file if the routers will run here, and makes its path absolute for them."""
    from raydec.api.keys import key_digest, read_keys_file

    assert settings.api_keys_file
    path = Path(settings.api_keys_file).expanduser().absolute()
    if not settings.address:
        read_keys_file(path, {key_digest(key) for key in (settings.api_key, settings.admin_key) if key})
    return replace(settings, api_keys_file=str(path))


def run_server(
    settings: ServeSettings,
    build: Callable[[Any], Any] | None = None,
    while_serving: Callable[[str], None] | None = None,
) -> None:
    """Serves until SIGINT, SIGTERM or SIGHUP, or until `while_serving` returns, which is given the server's URL.

    A load test may pass `build` to make its own Serve application.
    """
    from raydec.cluster.fork_server.resolving import resolving
    from raydec.cluster.fork_server.session import running_fork_server
    from raydec.cluster.process_tuning import importing_quickly
    from raydec.cluster.ray_environment import configure_ray
    from raydec.telemetry.tracing import export_protocol

    export_protocol()  # refuses bad OTEL_* variables before anything starts
    if not settings.address:
        _check_single_machine(settings)
    for variable in SECRET_VARIABLES.values():
        os.environ.pop(variable, None)  # Ray's processes inherit the environment, and must not get the keys
    if settings.learn:
        settings = _with_learning_folder(settings)
    if settings.api_keys_file:
        settings = _with_keys_file(settings)
    configure_ray(local=not settings.address)  # Ray reads its environment variables on import, so this comes first
    signals = StopSignals()
    signals.install()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        worker_launcher = [] if settings.address else stack.enter_context(running_fork_server())
        with importing_quickly():
            print_status(f"Checking {settings.model}")
            wait_until_resolved = stack.enter_context(resolving(settings, worker_launcher))
            print_status(f"Joining Ray at {settings.address}" if settings.address else "Starting Ray")
            from raydec.cluster.application import build_application
            from raydec.cluster.launch import make_deployment, running_serve, serving

        signals.raise_if_received()
        stack.enter_context(running_serve(settings, worker_launcher))
        signals.install()  # again, because Ray has installed its own
        resolved = wait_until_resolved()
        signals.raise_if_received()
        with start_up_display() as show_progress:
            deployment = make_deployment(resolved, settings.api_key, settings.admin_key)
            stack.enter_context(serving(deployment, show_progress, signals.may_drain, build or build_application))
        signals.raise_if_received()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        print_status(
            f"Context of {resolved.limits.max_model_len} tokens, drafter {settings.drafter}, depth {settings.depth}"
        )
        if while_serving:
            while_serving(f"http://{host}:{settings.port}")
            return
        print(f"raydec is serving {settings.model} at http://{host}:{settings.port}/v1", flush=True)
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(_IDLE_SLEEP_SECONDS)
        if signals.may_drain():
            print_status(f"Draining for up to {settings.drain_seconds} s; a second signal stops at once")


@with_setting_flags(ServeSettings)
def serve(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Clients request it by the same name.")] = None,
    config: ConfigOption = None,
    **flags: Any,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs, until Ctrl-C. It takes vLLM's usual flags too."""
    run_server(merge_settings(ServeSettings, config, flags | {"model": model}))
