"""Sends a server large, slow and malformed requests beside a small stream, and watches its gaps and the memory."""

import asyncio
import json
import socket
import time
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil
import typer

from loadtests.clients import open_session
from loadtests.models import GRANITE
from loadtests.report import LoadTestReport
from loadtests.server import Server
from loadtests.watched_stream import WatchedStream

_MB = 10**6
_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"
_PIECE_BYTES = 64 << 10
_CASE_SECONDS = 10  # a client that has no answer by then leaves
_SETTLE_SECONDS = 12
_MAX_GAP_RATIO = 5
_MAX_GROWTH_MB = 300


class _Case(NamedTuple):
    path: str
    body: bytes
    num_clients: int = 1
    finishes: bool = True  # whether a client sends its body's last byte
    repeats: bool = False  # whether it sends the request again after each answer
    reads: bool = True


def _cases() -> dict[str, _Case]:
    def encode(**fields: Any) -> bytes:
        return json.dumps(fields, separators=(",", ":")).encode()

    hello = [{"role": "user", "content": "Hello"}]
    wide_schema = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(4900)}}
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    functions = [{"name": f"tool_{index}", "parameters": parameters, "strict": True} for index in range(512)]
    tools = [{"type": "function", "function": function} for function in functions]
    return {
        "uploads of 15 MB that never finish": _Case(_CHAT, b" " * (15 * _MB), num_clients=60, finishes=False),
        "200,000 messages": _Case(_CHAT, encode(messages=[{"role": "user", "content": ""}] * 200_000)),
        "15 MiB of empty arrays": _Case(_CHAT, encode(messages=hello, ignored=[[]] * (5 << 20))),
        "a flood of /tokenize": _Case("/tokenize", encode(prompt="some more words " * 30_000), 4, repeats=True),
        "4,900 optional properties": _Case(_CHAT, encode(messages=hello, guided_json=wide_schema)),
        "a $ref to itself": _Case(_CHAT, encode(messages=hello, guided_json={"$ref": "#"})),
        # These two reach the engine, where they rightly take time from the stream.
        "512 strict tools": _Case(_CHAT, encode(messages=hello, tools=tools, tool_choice="required", max_tokens=1)),
        "clients that never read": _Case(
            _COMPLETIONS, encode(prompt="a", max_tokens=3000, ignore_eos=True, logprobs=20, stream=True), reads=False
        ),
    }


async def _send(url: str, case: _Case) -> str:
    """Sends one request on a connection of its own, and returns the status of the answer."""
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    # Otherwise each client would spend the server's cores on copying megabytes into its own kernel buffer.
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _PIECE_BYTES)

    async def write() -> None:
        body = memoryview(case.body)[: None if case.finishes else -1]
        writer.write(f"POST {case.path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(case.body)}\r\n\r\n".encode())
        with suppress(ConnectionError):
            for start in range(0, len(body), _PIECE_BYTES):
                writer.write(body[start : start + _PIECE_BYTES])
                await writer.drain()

    writing = asyncio.create_task(write())
    try:
        if not case.reads:
            writer.transport.pause_reading()  # type: ignore[attr-defined]
        status_line = await reader.readline()
        await writing
        return status_line[9:12].decode() or "closed"
    except ConnectionError:
        return "closed"
    finally:
        writing.cancel()
        writer.transport.abort()


async def _run_case(url: str, case: _Case, multiple: int) -> tuple[float, Counter[str], float]:
    """Returns the stream's longest gap over its calm one, the clients' outcomes, and the seconds that they took."""
    outcomes = Counter[str]()

    async def client() -> None:
        try:
            async with asyncio.timeout(_CASE_SECONDS):
                outcomes.update([await _send(url, case)])
                while case.repeats:
                    outcomes.update([await _send(url, case)])
        except TimeoutError:
            outcomes["left"] += 1

    async def clients() -> None:
        await asyncio.gather(*(client() for _ in range(case.num_clients * multiple)))

    async with open_session() as session, WatchedStream(session, url) as stream:
        started_at = time.monotonic()
        await asyncio.to_thread(asyncio.run, clients())  # on this loop, they would delay the reading of the stream
        seconds = time.monotonic() - started_at
        return await stream.longest_gap_ratio(), outcomes, seconds


def _memory_mb(server: Server) -> dict[str, float]:
    """Input processes share most of their pages with the fork server, so only their own are counted."""
    roles = server.roles()
    memory = {role: roles[role].memory_info().rss / _MB for role in ("router 0", "proxy")}
    memory["input processes"] = 0.0
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            if process.nice() > roles["router 0"].nice():
                memory["input processes"] += process.memory_full_info().uss / _MB
    return memory


def main(model: str = GRANITE, only: str = "") -> None:
    """Run each case once and then ten times at once. --only chooses the cases whose name contains it."""
    report = LoadTestReport("intake", f"measured through HTTP on {model}, with the clients on the server's cores")
    with Server(model) as server:
        asyncio.run(_run_case(server.url, _cases()["a $ref to itself"], 1))  # waits for the first input process
        initial = _memory_mb(server)
        report.note("MB at first", initial)
        for name, case in _cases().items():
            for multiple in (1, 10) if only in name else ():
                ratio, outcomes, seconds = asyncio.run(_run_case(server.url, case, multiple))
                label = f"{name}, {case.num_clients * multiple} at once"
                report.note(f"{label}: outcomes, seconds and MB", [outcomes, seconds, _memory_mb(server)])
                if case.reads and "tools" not in name:
                    report.at_most(f"{label}: longest gap against the calm one", ratio, _MAX_GAP_RATIO)
                else:
                    report.note(f"{label}: longest gap against the calm one", ratio)
        time.sleep(_SETTLE_SECONDS)
        growth = {role: megabytes - initial[role] for role, megabytes in _memory_mb(server).items()}
        report.note("MB of growth", growth)
        report.at_most("MB that they have grown in all", sum(growth.values()), _MAX_GROWTH_MB)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
