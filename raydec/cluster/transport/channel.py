"""One-way message channels that keep Ray off the step's path.

Messages are MessagePack of declared types, so nothing is unpickled. Each is signed with the inbox's
secret, and one that isn't is dropped unread.
"""

import asyncio
import hashlib
import hmac
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec
import zmq

_TAG_BYTES = 16
_TURN_SECONDS = 0.02  # of a busy inbox, before the event loop's other work gets its own
MAX_MESSAGE_BYTES = 1 << 30

T = TypeVar("T")


@dataclass(frozen=True)
class Address:
    endpoint: str
    secret: bytes = field(repr=False)


def new_secret() -> bytes:
    return secrets.token_bytes(32)


def _tag(secret: bytes, payload: bytes) -> bytes:
    return hashlib.blake2b(payload, key=secret, digest_size=_TAG_BYTES).digest()


def sign(secret: bytes, message: Any) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return _tag(secret, payload) + payload


def verify_signature(secret: bytes, sealed: bytes) -> bytes | None:
    """The payload, if this secret signed it."""
    payload = sealed[_TAG_BYTES:]
    return payload if hmac.compare_digest(sealed[:_TAG_BYTES], _tag(secret, payload)) else None


def _socket(kind: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.linger, socket.ipv6 = 0, False
    return socket


class Sender:
    """Sending never blocks, even to a peer that is gone."""

    def __init__(self, address: Address) -> None:
        self._secret, self._socket = address.secret, _socket(zmq.PUSH)
        self._socket.sndhwm = 0
        self._socket.connect(address.endpoint)

    def send(self, message: Any) -> None:
        self._socket.send(sign(self._secret, message))

    def close(self) -> None:
        self._socket.close()


class Receiver(Generic[T]):
    def __init__(self, host: str, secret: bytes, kind: Any) -> None:
        """`kind` is the type, or the union of tagged types, that may arrive."""
        self._decoder, self._socket = msgspec.msgpack.Decoder(kind), _socket(zmq.PULL)
        self._socket.maxmsgsize = MAX_MESSAGE_BYTES
        self.address = Address(f"tcp://{host}:{self._socket.bind_to_random_port(f'tcp://{host}')}", secret)

    def receive(self, timeout: float) -> T | None:
        while self._socket.poll(round(1000 * timeout)) if timeout > 0 else self.has_message():
            if (payload := verify_signature(self.address.secret, self._socket.recv())) is not None:
                message: T = self._decoder.decode(payload)
                return message
            timeout = 0
        return None

    def has_message(self) -> bool:
        return bool(int(self._socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN)

    def listen(self, handle: Callable[[T], None]) -> None:
        """Calls `handle` on the running event loop for each message."""
        loop, queued = asyncio.get_running_loop(), False

        def drain() -> None:
            nonlocal queued
            queued, until = False, loop.time() + _TURN_SECONDS
            try:
                while loop.time() < until and (message := self.receive(0)) is not None:
                    handle(message)
            finally:  # the descriptor signals only changes, so nothing may be left behind
                wake()

        def wake() -> None:
            nonlocal queued
            if self.has_message() and not queued:
                queued = True
                loop.call_soon(drain)

        loop.add_reader(self._socket.fileno(), wake)
        wake()
