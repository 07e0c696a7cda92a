"""Ends the processes that a command has left, including orphans, which no walk of its children would find."""

import os
from contextlib import suppress

import psutil

from raydec.cluster.fork_server.launcher import SECRET_VARIABLE


def _inherited_the_secret(process: psutil.Process) -> bool:
    try:
        return process.pid != os.getpid() and process.environ().get(SECRET_VARIABLE) == os.environ[SECRET_VARIABLE]
    except psutil.Error:
        return False


def kill_leftovers() -> None:
    """Kills every other process that inherited this command's secret. Some of Ray's would linger for a minute."""
    killed: set[psutil.Process] = set()
    # A process may start another just before it is killed, so this looks again until it finds no new one.
    while found := set(filter(_inherited_the_secret, psutil.process_iter())) - killed:
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        killed |= found
