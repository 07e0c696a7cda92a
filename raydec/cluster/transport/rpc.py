"""A two-way connection for a round trip inside each step, signed as channels are.

A channel's messages pass through two more threads each way, which makes a round trip three times as long.
"""

import select
import socket
import time
from typing import Any, Generic, Self, TypeVar

import msgspec

from raydec.cluster.transport.channel import MAX_MESSAGE_BYTES, Address, sign, verify_signature

_LENGTH_BYTES = 4
_STALL_SECONDS = 2.0  # for a peer to take a connection or a message

T = TypeVar("T")


class RpcConnection(Generic[T]):
    """Every method raises OSError once the peer is gone, stalls, or turns out to lack the secret."""

    def __init__(self, connection: socket.socket, secret: bytes, kind: Any) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_STALL_SECONDS)
        self._socket, self._secret, self._decoder = connection, secret, msgspec.msgpack.Decoder(kind)
        self._poller, self._buffer = select.poll(), bytearray()
        self._poller.register(connection, select.POLLIN)

    @classmethod
    def connect(cls, address: Address, kind: Any) -> Self:
        host, _, port = address.endpoint.removeprefix("tcp://").rpartition(":")
        return cls(socket.create_connection((host, int(port)), _STALL_SECONDS), address.secret, kind)

    def send(self, message: Any) -> None:
        sealed = sign(self._secret, message)
        unsent = memoryview(len(sealed).to_bytes(_LENGTH_BYTES) + sealed)
        while unsent:
            unsent = unsent[self._socket.send(unsent) :]

    def receive(self, timeout: float) -> T | None:
        deadline = time.monotonic() + timeout
        while len(self._buffer) < (end := _LENGTH_BYTES + int.from_bytes(self._buffer[:_LENGTH_BYTES])):
            if not self._poller.poll(1000 * max(deadline - time.monotonic(), 0)):
                return None
            if not (piece := self._socket.recv(1 << 16)) or len(self._buffer) > MAX_MESSAGE_BYTES:
                raise ConnectionError("the peer hung up, or sent too much")
            self._buffer += piece
        payload = verify_signature(self._secret, bytes(self._buffer[_LENGTH_BYTES:end]))
        del self._buffer[:end]
        if payload is None:
            raise ConnectionError("the peer lacks the secret")
        message: T = self._decoder.decode(payload)
        return message

    def disable_timeout(self) -> None:
        """For the end that serves: its peer may leave a large answer unread for a whole step."""
        self._socket.settimeout(None)

    def close(self) -> None:
        self._socket.close()
