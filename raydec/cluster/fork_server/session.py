"""Starts the fork server and stops it. This module imports nothing slow, so that the server gets an early start."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from raydec.cluster.fork_server import launcher
from raydec.cluster.fork_server.leftovers import kill_leftovers
from raydec.cluster.process_tuning import BRIEF_OPENMP_SPIN
from raydec.engine.startup.machine import child_environment

# What the workers of a deployment import. None of these may initialise CUDA, which a forked child could then not use.
WORKER_MODULES = (
    "raydec.cluster.application",  # Ray Serve, and the router, the replica, the rank and the drafter
    "transformers.models.auto.tokenization_auto",
    "transformers.tokenization_utils_tokenizers",
    "raydec.engine.startup.resolve",  # torch, the model and its loader
    "raydec_kernels.cpu",
    # Ray, numba and the grammar compiler import these on first use.
    "pydantic.v1",
    "numba.np.arraymath",
    "numba.cpython.charseq",
    "llguidance",
)


def _spawn(socket_path: str, modules: Sequence[str]) -> subprocess.Popen[bytes]:
    """The socket listens before the server exists, so a launcher that comes early waits for the imports to finish."""
    # OpenMP and BLAS read these when they are imported. Ray sets the first for an actor with less than two CPUs.
    environment = {"OMP_NUM_THREADS": "1"} | BRIEF_OPENMP_SPIN | child_environment()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(socket_path)
        listener.listen()
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "raydec.cluster.fork_server.server", str(listener.fileno()), *modules],
            env=environment,
            stdin=subprocess.PIPE,  # it closes even if this process is killed
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            process_group=0,  # out of reach of Ctrl-C, since the workers are stopped first
        )


@contextmanager
def running_fork_server(modules: Sequence[str] = WORKER_MODULES) -> Iterator[list[str]]:
    """Yields the arguments that go between `python` and a script's path to have the script run in a fork.

    They work in the processes that this one starts inside the block. There is no server, and so no arguments, if its
    socket can't be made, or on another system than Linux, where it isn't safe to fork after these imports.
    """
    with ExitStack() as stack:
        arguments = []
        if sys.platform == "linux":
            with suppress(OSError):  # such as a temporary folder whose path is too long for a socket
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="raydec-"))  # private to this user
                os.environ[launcher.SOCKET_VARIABLE] = os.path.join(folder, "fork")
                os.environ[launcher.SECRET_VARIABLE] = secrets.token_hex(32)
                # This command's processes are found by that secret, which a new process title would overwrite.
                os.environ["SPT_NOENV"] = "1"
                server = stack.enter_context(_spawn(os.environ[launcher.SOCKET_VARIABLE], modules))
                stack.callback(kill_leftovers)
                stack.callback(server.kill)  # first, so that it forks no more
                arguments = [launcher.__file__]
        yield arguments
