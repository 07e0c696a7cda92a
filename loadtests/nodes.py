"""Two Ray nodes in network namespaces, with one TP group across them. One node is killed mid-stream.

It needs root and iproute2. The namespaces have a route to each other and to nothing else.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import typer

from loadtests.clients import listen_to_all, seeded_request
from loadtests.models import SMALL_MODEL
from loadtests.report import Report
from loadtests.server import Server, wait_for
from raydec.models.weights.source import locate

_HEAD, _WORKER = "10.213.0.1", "10.213.0.2"


def _ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def _kill_everything_in(namespace: str) -> None:
    for pid in _ip("netns", "pids", namespace).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), 9)


def _start_node(namespace: str, address: str, *flags: str) -> None:
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", "--num-cpus=1"]
    command = ["ip", "netns", "exec", namespace, *ray, f"--node-ip-address={address}", *flags]
    subprocess.run([*command, f"--object-store-memory={128 << 20}"], check=True, stdout=subprocess.DEVNULL)


def _scenario(folder: str, head: str, worker: str, scratch: str) -> None:
    report = Report("nodes", f"measured on {SMALL_MODEL} at TP 3: two ranks on one node, and one on the other")
    only_head = "--head", "--include-dashboard=false", f"--temp-dir={scratch}", '--resources={"routers": 1}'
    _start_node(head, _HEAD, *only_head)
    _start_node(worker, _WORKER, f"--address={_HEAD}:6379")
    bodies = [seeded_request(index, 96) for index in range(10)]
    server = Server(folder, address=f"{_HEAD}:6379", tp=3, ranks_per_host=2, router_resource="routers")
    with server, ThreadPoolExecutor(1) as thread:
        (before,) = server.replicas()
        nodes = [rank["node"] for rank in before["ranks"]]
        report.check("the ranks' nodes", nodes, set(nodes) == {_HEAD, _WORKER})
        reference = listen_to_all(server, bodies, len(bodies))
        made = server.metric("generation_tokens_total")
        running = thread.submit(listen_to_all, server, bodies, len(bodies))
        wait_for(lambda: server.metric("generation_tokens_total") > made + 100, "the streams to be under way")
        _ip("-n", worker, "link", "set", "wire", "down")  # as in a power cut, no connection is closed
        _kill_everything_in(worker)
        killed = time.monotonic()
        wait_for(lambda: not server.replicas("ready"), "the loss to be noticed")
        report.note("seconds until the loss was noticed", time.monotonic() - killed)
        _ip("-n", worker, "link", "set", "wire", "up")
        _start_node(worker, _WORKER, f"--address={_HEAD}:6379")
        heard = running.result()
        report.at_least("streams resumed", server.metric("failovers_total"), 1)
    report.note("the longest pause, with the new node's start, seconds", max(one.longest_pause for one in heard))
    endings = Counter(one.ending for one in heard)
    report.check("none lost", endings, endings == {"complete": len(bodies)})
    changed = sum(ours.content != theirs.content for ours, theirs in zip(heard, reference, strict=True))
    report.at_most("streams whose text or logprobs changed", changed, 0)
    report.finish()


def main(inside: list[str] = typer.Option([], hidden=True)) -> None:  # noqa: B008
    if inside:
        _scenario(*inside)
    if os.geteuid() != 0 or not shutil.which("ip"):
        sys.exit("error: network namespaces need root and iproute2")
    folder = locate(SMALL_MODEL).weight_files()[0].parent
    head, worker = (f"raydec-{role}-{os.getpid()}" for role in ("head", "worker"))
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ray"))
        for namespace in (head, worker):
            _ip("netns", "add", namespace)
            cleanup.callback(_ip, "netns", "delete", namespace)
            cleanup.callback(_kill_everything_in, namespace)
        _ip("-n", head, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", worker)
        for namespace, address in ((head, _HEAD), (worker, _WORKER)):
            _ip("-n", namespace, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                _ip("-n", namespace, "link", "set", link, "up")
        arguments = [f"--inside={value}" for value in (folder, head, worker, scratch)]
        command = ["ip", "netns", "exec", head, sys.executable, "-m", "loadtests.nodes", *arguments]
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_ENABLED": "0"}
        sys.exit(subprocess.run(command, env=os.environ | token, cwd=Path(__file__).parents[1]).returncode)


if __name__ == "__main__":
    typer.run(main)
