"""Runs one tensor-parallel group across two Ray nodes, and kills one node mid-stream. No stream may be lost.

Each node is a network namespace, with a route to the other and to nothing else. That needs root and iproute2.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import typer

from loadtests.clients import seeded_request, stream_completions
from loadtests.models import SMALL_MODEL
from loadtests.report import LoadTestReport
from loadtests.server import Server, wait_for
from raydec.models.weights.source import locate_model

_HEAD_ADDRESS = "10.213.0.1"
_WORKER_ADDRESS = "10.213.0.2"
_OBJECT_STORE_BYTES = 128 << 20
_TOKENS_BEFORE_KILL = 100  # generated over all streams, so that the node dies in the middle of them


def _ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def _kill_everything_in(namespace: str) -> None:
    for pid in _ip("netns", "pids", namespace).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def _start_node(namespace: str, address: str, *flags: str) -> None:
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", "--num-cpus=1"]
    command = ["ip", "netns", "exec", namespace, *ray, f"--node-ip-address={address}", *flags]
    subprocess.run([*command, f"--object-store-memory={_OBJECT_STORE_BYTES}"], check=True, stdout=subprocess.DEVNULL)


def _run_test(folder: str, head: str, worker: str, scratch: str) -> None:
    """Runs inside the head's namespace. `folder` holds the model, and `head` and `worker` name the namespaces."""
    report = LoadTestReport("nodes", f"measured on {SMALL_MODEL} at TP 3: two ranks on one node, and one on the other")
    head_flags = "--head", "--include-dashboard=false", f"--temp-dir={scratch}", '--resources={"routers": 1}'
    _start_node(head, _HEAD_ADDRESS, *head_flags)
    _start_node(worker, _WORKER_ADDRESS, f"--address={_HEAD_ADDRESS}:6379")
    bodies = [seeded_request(index, 96) for index in range(10)]
    server = Server(folder, address=f"{_HEAD_ADDRESS}:6379", tp=3, ranks_per_host=2, router_resource="routers")
    with server, ThreadPoolExecutor(1) as thread:
        (replica,) = server.replicas()
        nodes = [rank["node"] for rank in replica["ranks"]]
        report.check("the ranks' nodes", nodes, set(nodes) == {_HEAD_ADDRESS, _WORKER_ADDRESS})
        reference = stream_completions(server, bodies, len(bodies))
        tokens_before = server.metric("generation_tokens_total")
        running = thread.submit(stream_completions, server, bodies, len(bodies))
        wait_for(
            lambda: server.metric("generation_tokens_total") > tokens_before + _TOKENS_BEFORE_KILL,
            "the streams to be under way",
        )
        _ip("-n", worker, "link", "set", "wire", "down")  # as in a power cut, no connection is closed
        _kill_everything_in(worker)
        killed_at = time.monotonic()
        wait_for(lambda: not server.replicas("ready"), "the loss to be noticed")
        report.note("seconds until the loss was noticed", time.monotonic() - killed_at)
        _ip("-n", worker, "link", "set", "wire", "up")
        _start_node(worker, _WORKER_ADDRESS, f"--address={_HEAD_ADDRESS}:6379")
        results = running.result()
        report.at_least("streams resumed", server.metric("failovers_total"), 1)
    report.note(
        "the longest pause, with the new node's start, seconds", max(result.max_pause_seconds for result in results)
    )
    endings = Counter(result.outcome for result in results)
    report.check("none lost", endings, endings == {"complete": len(bodies)})
    changed = sum(result.content != expected.content for result, expected in zip(results, reference, strict=True))
    report.at_most("streams whose text or logprobs changed", changed, 0)
    report.finish()


def main(inside: list[str] = typer.Option([], hidden=True)) -> None:  # noqa: B008
    if inside:  # this script has started itself again, inside the head's namespace
        _run_test(*inside)  # exits the process
    if os.geteuid() != 0 or not shutil.which("ip"):
        sys.exit("error: network namespaces need root and iproute2")
    folder = locate_model(SMALL_MODEL).weight_files()[0].parent
    head = f"raydec-head-{os.getpid()}"
    worker = f"raydec-worker-{os.getpid()}"
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ray"))
        for namespace in (head, worker):
            _ip("netns", "add", namespace)
            cleanup.callback(_ip, "netns", "delete", namespace)
            cleanup.callback(_kill_everything_in, namespace)
        _ip("-n", head, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", worker)
        for namespace, address in ((head, _HEAD_ADDRESS), (worker, _WORKER_ADDRESS)):
            _ip("-n", namespace, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                _ip("-n", namespace, "link", "set", link, "up")
        arguments = [f"--inside={value}" for value in (folder, head, worker, scratch)]
        command = ["ip", "netns", "exec", head, sys.executable, "-m", "loadtests.nodes", *arguments]
        ray_environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        sys.exit(subprocess.run(command, env=os.environ | ray_environment, cwd=Path(__file__).parents[1]).returncode)


if __name__ == "__main__":
    typer.run(main)
