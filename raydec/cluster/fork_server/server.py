"""The fork server's process: `python -m raydec.cluster.fork_server.server LISTENER_DESCRIPTOR [MODULE]...`.

It imports the modules, and then forks once for each connection from a launcher, until its standard input closes.
"""

import hmac
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import sys
from contextlib import suppress

from raydec.cluster.fork_server.launcher import FORKED, SECRET_VARIABLE, STANDARD_STREAMS
from raydec.cluster.fork_server.leftovers import kill_leftovers
from raydec.cluster.process_tuning import importing_quickly, set_wakeup_preemption


def preload(modules: list[str]) -> None:
    with importing_quickly():
        for module in modules:
            with suppress(Exception):  # a worker that needs the module imports it again, and reports the error
                importlib.import_module(module)


def _clean_up_after_command(listener: socket.socket) -> None:
    """Runs only if the command was killed, and so could not do this itself."""
    kill_leftovers()
    shutil.rmtree(os.path.dirname(listener.getsockname()), ignore_errors=True)


def _fork_for_each_connection(listener: socket.socket) -> socket.socket:
    """Returns only in a child, with the connection that it was forked for."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # has the kernel reap the children
    while True:
        readable, _, _ = select.select([sys.stdin, listener], [], [])
        if sys.stdin in readable:
            _clean_up_after_command(listener)
            os._exit(0)
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()


def _take_launchers_place(connection: socket.socket) -> None:
    """Adopts the launcher's standard streams, environment, working directory and arguments."""
    _, streams, _, _ = socket.recv_fds(connection, 1, len(STANDARD_STREAMS))
    with connection.makefile("rb") as reader:
        request = json.loads(reader.readline())
    if not hmac.compare_digest(request["environment"].get(SECRET_VARIABLE, ""), os.environ[SECRET_VARIABLE]):
        os._exit(1)
    os.setpgid(0, 0)  # when a worker ends, Ray kills its whole process group
    for received, standard in zip(streams, STANDARD_STREAMS, strict=True):
        os.dup2(received, standard)
        os.close(received)
    os.environ.update(request["environment"])
    os.chdir(request["cwd"])
    sys.argv = request["argv"]
    connection.sendall(FORKED)
    connection.detach()  # it closes when this process exits, which is what the launcher waits for


def main() -> None:
    descriptor, *modules = sys.argv[1:]
    set_wakeup_preemption(False)  # as for every process that Ray starts
    preload(modules)
    _take_launchers_place(_fork_for_each_connection(socket.socket(fileno=int(descriptor))))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
