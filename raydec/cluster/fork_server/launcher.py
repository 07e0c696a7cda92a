"""Runs a Python script in a child of the fork server, and lives as long as it does: `launcher.py SCRIPT [ARGUMENT]...`.

Ray runs this file by its path, once for each worker, so it imports only a little of the standard library. If the fork
server has died, the script runs in a new interpreter, which is only slower.
"""

import json
import os
import socket
import sys
from contextlib import suppress

SOCKET_VARIABLE = "_RAYDEC_FORK_SOCKET"
SECRET_VARIABLE = "_RAYDEC_FORK_SECRET"  # the server obeys only a launcher that has this in its environment
STANDARD_STREAMS = [0, 1, 2]
FORKED = b"\1"  # the child's only reply


def _run_forked(argv: list[str]) -> bool:
    """Returns True once the child has exited, or False at once if the server forked none."""
    request = {"argv": argv, "environment": dict(os.environ), "cwd": os.getcwd()}
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(os.environ[SOCKET_VARIABLE])
            socket.send_fds(connection, [b"\0"], STANDARD_STREAMS)
            connection.sendall(json.dumps(request).encode() + b"\n")
            if connection.recv(1) != FORKED:
                return False
        except OSError:
            return False
        with suppress(OSError):
            connection.recv(1)  # the child's end stays open until it exits
    return True


if __name__ == "__main__" and not _run_forked(sys.argv[1:]):
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
