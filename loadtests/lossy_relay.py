"""A TCP relay on loopback that can cut its connections, as a load balancer or a network might."""

import asyncio
import random
from contextlib import suppress

_CHUNK_BYTES = 1 << 16


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
    writer.close()


class LossyRelay:
    def __init__(self, upstream_port: int) -> None:
        self._upstream_port = upstream_port
        self._clients: list[asyncio.StreamWriter] = []

    async def start(self) -> str:
        """Returns the relay's URL."""
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        return f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def cut(self, rng: random.Random, fraction: float) -> None:
        for client in rng.sample(self._clients, round(fraction * len(self._clients))):
            client.transport.abort()

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients.append(writer)
        with suppress(OSError, asyncio.CancelledError):
            upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", self._upstream_port)
            await asyncio.gather(_copy(reader, upstream_writer), _copy(upstream_reader, writer))
        self._clients.remove(writer)
        writer.close()
