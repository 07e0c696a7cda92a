"""Sends a replica's tokens straight from rank 0 to the routers, several steps' worth to a message."""

import time
from collections.abc import Container
from dataclasses import dataclass, field

from raydec.cluster.transport.channel import Address, Sender
from raydec.core.request import RequestUpdate

_IDLE_CONNECTION_SECONDS = 60  # after which the connection to a router that has no request here is closed


@dataclass
class _RouterConnection:
    sender: Sender
    last_sent_at: float
    buffered: list[RequestUpdate] = field(default_factory=list)
    num_requests: int = 0


class TokenSender:
    """Buffers updates for each router. A request's first and last updates are sent at once."""

    def __init__(self) -> None:
        self._connections: dict[Address, _RouterConnection] = {}
        self._connection_by_request: dict[str, _RouterConnection] = {}
        self._awaiting_first_token: set[str] = set()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._connection_by_request

    def add_request(self, request_id: str, router: Address) -> None:
        if router not in self._connections:
            self._connections[router] = _RouterConnection(Sender(router), time.monotonic())
        connection = self._connections[router]
        connection.num_requests += 1
        self._connection_by_request[request_id] = connection
        self._awaiting_first_token.add(request_id)

    def remove_request(self, request_id: str) -> None:
        self._connection_by_request.pop(request_id).num_requests -= 1
        self._awaiting_first_token.discard(request_id)

    def is_urgent(self, update: RequestUpdate) -> bool:
        """Returns whether the update is its request's first or last."""
        return update.finish_reason is not None or update.request_id in self._awaiting_first_token

    def send(self, updates: list[RequestUpdate], interval_seconds: float) -> None:
        """Buffers one step's updates, and empties the buffer of each router that has waited `interval_seconds`."""
        urgent = set()
        for update in updates:
            self._connection_by_request[update.request_id].buffered.append(update)
            if self.is_urgent(update):
                urgent.add(update.request_id)
        self._awaiting_first_token -= urgent
        now = time.monotonic()
        for connection in self._connections.values():
            if connection.buffered and now - connection.last_sent_at >= interval_seconds:
                connection.sender.send(connection.buffered)
                connection.buffered = []
                connection.last_sent_at = now
            elif urgent:
                self._send_only(connection, urgent)

    def flush(self) -> None:
        """Sends everything that is buffered."""
        self.send([], interval_seconds=0.0)

    def close_idle_connections(self) -> None:
        now = time.monotonic()
        for address, connection in list(self._connections.items()):
            if not connection.num_requests and now - connection.last_sent_at > _IDLE_CONNECTION_SECONDS:
                self._connections.pop(address).sender.close()

    @staticmethod
    def _send_only(connection: _RouterConnection, request_ids: Container[str]) -> None:
        selected = [update for update in connection.buffered if update.request_id in request_ids]
        if selected:
            connection.sender.send(selected)
            connection.buffered = [update for update in connection.buffered if update.request_id not in request_ids]
