"""The middleware for Serve's proxy, on the same HTTP server that the proxy uses."""

import asyncio
import http.client
import socket
import threading
import time
from contextlib import closing

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from raydec.cluster import proxy_pacing

MIB = 1 << 20


@pytest.fixture
def served(monkeypatch):
    """Gives the server's address, and an event that is set once /endless has been stopped."""
    monkeypatch.setattr(proxy_pacing, "_SEND_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(proxy_pacing, "_DISCARD_SECONDS", 2)
    stopped = threading.Event()

    async def app(scope, receive, send):
        if scope["path"] == "/endless":
            await send({"type": "http.response.start", "status": 200})
            try:
                while True:
                    await send({"type": "http.response.body", "body": bytes(MIB), "more_body": True})
            finally:
                stopped.set()
        text = "no" if scope["path"] == "/refuse" else str(len(await Request(scope, receive).body()))
        await PlainTextResponse(text)(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(proxy_pacing.Pacing(app), log_level="critical", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])))
        thread.start()
        yield listener.getsockname(), stopped
        server.should_exit = True
        thread.join()


def test_large_bodies_arrive_whole_no_faster_than_the_limit_and_keep_their_connection(served):
    with closing(http.client.HTTPConnection(*served[0], timeout=30)) as connection:
        started_at = time.monotonic()
        for size in (8 * MIB, 10):
            connection.request("POST", "/", bytes(size))
            response = connection.getresponse()
            assert (response.read(), response.will_close) == (str(size).encode(), False)
        assert time.monotonic() - started_at > 0.2


def test_a_client_that_sends_everything_first_still_reads_an_early_refusal(served):
    with closing(http.client.HTTPConnection(*served[0], timeout=30)) as connection:
        connection.request("POST", "/refuse", bytes(12 * MIB))
        assert connection.getresponse().read() == b"no"


def test_a_refused_upload_that_never_ends_is_disconnected(served):
    with socket.create_connection(served[0], 30) as client:
        client.sendall(b"POST /refuse HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n")
        assert client.makefile("rb").read().endswith(b"\r\n\r\nno")


def test_a_client_that_never_reads_is_given_up(served):
    address, stopped = served
    with socket.create_connection(address, 30) as client:
        client.sendall(b"GET /endless HTTP/1.1\r\nHost: a\r\n\r\n")
        assert stopped.wait(30)
