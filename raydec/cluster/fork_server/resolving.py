"""Resolves a server's settings in a child of the fork server, which has torch and transformers imported already.

The command then needs neither, and can start Ray meanwhile. The two exchange pickles over the child's own pipes.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING

from raydec.core.errors import SetupError
from raydec.core.settings import ServeSettings
from raydec.engine.startup.machine import child_environment

if TYPE_CHECKING:
    from raydec.engine.startup.resolved_config import ResolvedConfig


def _resolve(settings: ServeSettings) -> "ResolvedConfig":
    from raydec.engine.startup.resolve import resolve_config

    num_local_replicas = 0 if settings.address else settings.replica_limit
    resolved, _ = resolve_config(settings, num_local_replicas)
    return resolved


@contextmanager
def resolving(settings: ServeSettings, worker_launcher: Sequence[str]) -> Iterator[Callable[[], "ResolvedConfig"]]:
    """Yields a function that waits for the resolved config, or raises SetupError. Call it once.

    `worker_launcher` is what `running_fork_server` yields. Without a fork server, this process resolves at once.
    """
    if not worker_launcher:
        resolved = _resolve(settings)
        yield lambda: resolved
        return

    command = [sys.executable, *worker_launcher, __file__]
    pipe = subprocess.PIPE
    # Its own process group keeps it from printing a traceback on Ctrl-C.
    with subprocess.Popen(command, env=child_environment(), stdin=pipe, stdout=pipe, process_group=0) as child:

        def result() -> "ResolvedConfig":
            assert child.stdout
            reply = child.stdout.read()
            child.wait()
            if not reply:
                raise SetupError(f"the process that was checking {settings.model} died")
            outcome = pickle.loads(reply)
            if isinstance(outcome, SetupError):
                raise outcome
            return outcome

        try:
            assert child.stdin
            with child.stdin:
                pickle.dump(settings, child.stdin)
            yield result
        finally:
            child.kill()


def _main() -> None:
    outcome: ResolvedConfig | SetupError
    try:
        settings = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the command was stopped before it had sent them
        os._exit(0)
    try:
        with redirect_stdout(sys.stderr):
            outcome = _resolve(settings)
    except SetupError as error:
        outcome = error
    with suppress(BrokenPipeError):  # the command has been killed
        pickle.dump(outcome, sys.stdout.buffer)
        sys.stdout.flush()
    os._exit(0)  # tearing down torch and transformers would take half a second


if __name__ == "__main__":
    _main()
