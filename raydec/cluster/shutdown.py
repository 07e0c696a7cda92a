"""Ends the requests of a deployment that `raydec serve` is stopping, before it takes Ray down.

Serve's own graceful shutdown won't do: it stops the replicas along with the routers, and ends no stream with an error.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from raydec.cluster.deployment import Deployment
from raydec.cluster.transport.messages import STOP_REQUEST_NAME, RouterStatus, StopRequest
from raydec.cluster.transport.status_store import StatusStore

_POLL_SECONDS = 0.05
_ANSWER_SECONDS = 3.0  # a router or a head node that takes longer is taken to be gone
_DELIVERY_SECONDS = 0.2  # for the last events to get from the routers to their clients


def end_requests(deployment: Deployment, may_drain: Callable[[], bool]) -> None:
    """Refuses new requests, and lets the others finish for `drain_seconds` or until `may_drain` is false.

    Any that are left then get an error.
    """
    deadline = time.monotonic() + deployment.settings.drain_seconds
    with suppress(Exception):  # the signal may have reached Ray's processes too
        if not (may_drain() and _ask(deployment, False, lambda: may_drain() and time.monotonic() < deadline)):
            deadline = time.monotonic() + _ANSWER_SECONDS
            _ask(deployment, True, lambda: time.monotonic() < deadline)
        time.sleep(_DELIVERY_SECONDS)


def _ask(deployment: Deployment, at_once: bool, keep_waiting: Callable[[], bool]) -> bool:
    """Returns whether the routers came to have no requests left."""
    request = StopRequest(at_once)
    StatusStore(deployment.id, StopRequest, _ANSWER_SECONDS).publish(STOP_REQUEST_NAME, request)
    router_store = StatusStore(deployment.id, RouterStatus, _ANSWER_SECONDS)
    asked_at = time.monotonic()
    while keep_waiting():
        routers = router_store.read().values()
        stopping = [router for router in routers if router.stop_request == request]
        have_answered = (
            len(stopping) >= min(len(routers), deployment.settings.routers)
            or time.monotonic() - asked_at > _ANSWER_SECONDS
        )
        if have_answered and not any(router.num_requests for router in stopping):
            return True
        time.sleep(_POLL_SECONDS)
    return False
