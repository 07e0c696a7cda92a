"""A two-way TCP connection for the call from rank 0 to the drafter, which an engine step waits for.

A ZeroMQ channel passes each message through two extra threads, which makes a round trip three times as long. So this
uses a plain socket. Each frame is a length followed by a message that is encoded and signed as in `channel.py`.
"""

import select
import socket
import time
from typing import Any, Generic, Self, TypeVar

import msgspec

from raydec.cluster.transport.channel import MAX_MESSAGE_BYTES, Address, sign, verify_signature

_LENGTH_BYTES = 4  # the size of a frame's length prefix
_READ_BYTES = 1 << 16  # the most that one read takes from the socket
_SOCKET_TIMEOUT_SECONDS = 2.0  # how long a peer may take to accept the connection, or to make room for a message

T = TypeVar("T")


class RpcConnection(Generic[T]):
    """One end of a connection, which receives messages of type T.

    Its methods raise OSError once the peer has disconnected, has stopped reading, or sends a wrong signature.
    """

    def __init__(self, connection: socket.socket, secret: bytes, message_type: Any) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_SOCKET_TIMEOUT_SECONDS)
        self._socket = connection
        self._secret = secret
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()  # received, but not yet a whole frame or not yet returned
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    @classmethod
    def connect(cls, address: Address, message_type: Any) -> Self:
        host, _, port = address.endpoint.removeprefix("tcp://").rpartition(":")
        connection = socket.create_connection((host, int(port)), _SOCKET_TIMEOUT_SECONDS)
        return cls(connection, address.secret, message_type)

    def send(self, message: Any) -> None:
        signed = sign(self._secret, message)
        unsent = memoryview(len(signed).to_bytes(_LENGTH_BYTES) + signed)
        while unsent:  # unlike sendall, this starts the timeout afresh whenever the peer reads something
            num_sent = self._socket.send(unsent)
            unsent = unsent[num_sent:]

    def receive(self, timeout: float) -> T | None:
        """Returns the next message, or None if all of it hasn't arrived within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        # While the length prefix is itself incomplete, frame_end is wrong, but it is still past the buffer's end.
        while len(self._buffer) < (frame_end := _LENGTH_BYTES + int.from_bytes(self._buffer[:_LENGTH_BYTES])):
            if not self._poller.poll(1000 * max(deadline - time.monotonic(), 0)):
                return None
            received = self._socket.recv(_READ_BYTES)
            if not received or len(self._buffer) > MAX_MESSAGE_BYTES:
                raise ConnectionError("the peer closed the connection, or sent an oversized message")
            self._buffer += received
        payload = verify_signature(self._secret, bytes(self._buffer[_LENGTH_BYTES:frame_end]))
        del self._buffer[:frame_end]
        if payload is None:
            raise ConnectionError("the peer's message has a wrong signature")
        message: T = self._decoder.decode(payload)
        return message

    def disable_timeout(self) -> None:
        """Lets `send` block indefinitely. The drafter needs this, as rank 0 may leave a large reply unread all step."""
        self._socket.settimeout(None)

    def close(self) -> None:
        self._socket.close()
