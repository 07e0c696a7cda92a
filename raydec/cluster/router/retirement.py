"""Notices that Serve is stopping this router, which it does without a word, and sends its clients elsewhere."""

import asyncio
import time
from contextlib import suppress

from raydec.cluster.deployment import APP_NAME, ROUTER_NAME
from raydec.cluster.ray_internals import ControllerClient
from raydec.cluster.router.request_tracker import RequestTracker
from raydec.telemetry.logs import log

_POLL_SECONDS = 1.0
_KILL_MARGIN_SECONDS = 3.0  # requests end this long before Serve would kill the process, to allow for the polling
_MAX_QUEUE_SECONDS = 30.0  # how long a retiring router still hopes to find a replica for a queued request


async def _wait_until_stopping(name: str, tracker: RequestTracker) -> None:
    controller = ControllerClient()
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if not tracker.open_requests:  # Serve stops an idle router at once, and nothing is lost
            continue
        with suppress(Exception):  # the controller may be restarting
            routers = await controller.list_replicas(APP_NAME, ROUTER_NAME)
            if any(each.replica_id == name and each.state.value == "STOPPING" for each in routers):
                return


async def retire_when_stopped(name: str, tracker: RequestTracker, drain_seconds: float) -> None:
    """Each request that the router can't finish gets a 503, or a last event, that tells its client to try again."""
    await _wait_until_stopping(name, tracker)
    log("router_retiring", router=name, requests=len(tracker.open_requests))
    since = time.monotonic()
    while (elapsed := time.monotonic() - since) < drain_seconds - _KILL_MARGIN_SECONDS:
        if elapsed > _MAX_QUEUE_SECONDS:
            tracker.turn_away_queued()
        await asyncio.sleep(_POLL_SECONDS / 4)
    tracker.stop(at_once=True)
