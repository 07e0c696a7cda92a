"""Asks the deployment that a new one replaces how many replicas it has, so that the new one can carry its load."""

import urllib.error
import urllib.request

from raydec.api.app import REPLICAS_HEADER
from raydec.core.settings import ServeSettings
from raydec.telemetry.logs import log

_TIMEOUT_SECONDS = 5


def _count_replicas(url: str) -> int:
    """It asks `/health`, since the two deployments' API keys may differ."""
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = without_proxy.open(url.rstrip("/").removesuffix("/v1") + "/health", timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as refusal:  # a full queue gives a 503, which has the header too
        response = refusal
    with response:
        return int(response.headers.get(REPLICAS_HEADER, "0"))


def initial_replicas(settings: ServeSettings) -> int:
    """At least one replica starts, so that a model that can't load fails at start-up."""
    num_previous = 0
    if settings.previous_deployment:
        try:
            num_previous = _count_replicas(settings.previous_deployment)
            log("previous_deployment", replicas=num_previous)
        except (OSError, ValueError) as error:  # as on a first install
            log("previous_deployment", cause=str(error))
    return min(max(num_previous, settings.min_replicas, 1), settings.replica_limit)
