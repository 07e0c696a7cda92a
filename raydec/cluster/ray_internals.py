"""Every private or undocumented Ray name that raydec uses, each with the reason that no public API will do.

Ray may change these in any release, which is why pyproject.toml pins it to one minor version. Start here when
upgrading Ray: tests/cluster/test_ray_internals.py checks that each name still exists, and that no other module uses
one. Ray's environment variables are in `ray_environment.py`, since they must be set before Ray is imported.
"""

import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from fastapi import FastAPI
from ray._private import services
from ray._raylet import (  # type: ignore[attr-defined]
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    METRICS_AGENT_PORT_NAME,
    METRICS_EXPORT_PORT_NAME,
    persist_port,
)
from ray.experimental import internal_kv
from ray.serve.context import _get_global_client
from ray.serve.request_router import PendingRequest
from ray.serve.schema import ReplicaDetails

# A resource that only the head node has. The public way to choose a node takes its id, which isn't known when the
# application is built and changes when the head restarts.
HEAD_NODE_RESOURCE = "node:__internal_head__"
_UNUSED_PORT = -1  # how Ray records that one of a node's services is not running
_IDLE_AGENT = "import os, time\nraylet = os.getppid()\nwhile os.getppid() == raylet: time.sleep(1)"


def without_api_server() -> AbstractContextManager[Any]:
    """Keeps a `ray.init` inside the block from starting Ray's API server process.

    That process queries cloud metadata addresses to learn where it runs, even with the dashboard and usage reports
    turned off. A private cluster has no use for it, and Ray has no option that leaves it out.
    """
    return patch("ray._private.node.Node.start_api_server")


def without_autoscaler() -> AbstractContextManager[Any]:
    """Keeps a `ray.init` inside the block from starting the process that adds nodes. It has no option for that."""
    return patch("ray._private.node.Node.start_monitor")


def without_dashboard_agent() -> AbstractContextManager[Any]:
    """Keeps a `ray.init` inside the block from starting the agent that reports a node's metrics to the dashboard.

    It runs even with the dashboard and metrics turned off, and the node is not ready until the agent has imported
    every module of the dashboard. The raylet insists on some agent and ends if that does, so it is given an idle one,
    whose ports are recorded as unused.
    """
    start_process = services.start_ray_process
    idle_agent = "--dashboard_agent_command=" + subprocess.list2cmdline([sys.executable, "-IS", "-c", _IDLE_AGENT])

    def start_without_agent(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == "raylet":
            flags = dict(word.split("=", 1) for word in command if "=" in word)
            for name in (METRICS_AGENT_PORT_NAME, METRICS_EXPORT_PORT_NAME, DASHBOARD_AGENT_LISTEN_PORT_NAME):
                persist_port(flags["--session_dir"], flags["--node_id"], name, _UNUSED_PORT)
            command = [idle_agent if word.startswith("--dashboard_agent_command=") else word for word in command]
        return start_process(command, process_type, **options)

    return patch.object(services, "start_ray_process", start_without_agent)


def with_worker_launcher(arguments: Sequence[str]) -> AbstractContextManager[Any]:
    """Makes a cluster started inside the block run each worker as `python ARGUMENTS... WORKER_SCRIPT...`.

    The public way is a runtime environment's `py_executable`, but each such worker first runs a set-up script that
    imports Ray.
    """
    return patch("ray._private.services._site_flags", return_value=[*services._site_flags(), *arguments])


class ClusterKeyValueStore:
    """One namespace of the key-value store on Ray's head node. Every method blocks for one round trip.

    The public way to share state is a named actor, which would be one more process to place, watch and restart. It
    would also be awkward to call from the autoscaling policy, which runs synchronously inside Serve's controller.
    """

    def __init__(self, namespace: bytes, timeout_seconds: float | None = None) -> None:
        self._options = {"namespace": namespace, "timeout": timeout_seconds}

    @property
    def _client(self) -> Any:
        return internal_kv.internal_kv_get_gcs_client()

    def put(self, key: str, value: bytes) -> None:
        self._client.internal_kv_put(key.encode(), value, overwrite=True, **self._options)

    def list_keys(self, prefix: str) -> list[bytes]:
        return self._client.internal_kv_keys(prefix.encode(), **self._options)

    def get_many(self, keys: list[bytes]) -> dict[bytes, bytes]:
        """Returns the values of those keys that exist."""
        return self._client.internal_kv_multi_get(keys, **self._options) if keys else {}

    def delete(self, key: str, by_prefix: bool) -> None:
        self._client.internal_kv_del(key.encode(), del_by_prefix=by_prefix, **self._options)


def draining_nodes(timeout_seconds: float) -> set[str]:
    """Returns the ids of the nodes that have been told to stop. It blocks for one round trip to the head node.

    Serve drains a replica only when the node of its own actor is among them, and `ray.nodes()` doesn't list them.
    """
    return set(internal_kv.internal_kv_get_gcs_client().get_draining_nodes(timeout=timeout_seconds))


class ControllerClient:
    """Asks Serve's controller actor about individual replicas.

    The public `serve.status()` only counts the replicas in each state. A router needs each replica's id, state and
    start time, even before the replica has a process that could report them.
    """

    def __init__(self) -> None:
        self._controller: Any = _get_global_client()._controller  # type: ignore[union-attr]

    async def list_replicas(self, app_name: str, deployment_name: str) -> list[ReplicaDetails]:
        details = await self._controller.get_deployment_details.remote(app_name, deployment_name)
        return details.replicas


class LateBoundIngress(ABC):
    """A base class for a Serve ingress whose ASGI app is built after its constructor has run.

    The usual `serve.ingress(app)` takes an app that exists before the deployment does, but the router's app needs the
    router's own tokenizer and request tracker. The hook below is mentioned only in the docstring of `serve.ingress`.
    """

    @abstractmethod
    def build_app(self) -> FastAPI: ...

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self.build_app()


def back_off_between_attempts(request: PendingRequest) -> None:
    """Makes Serve sleep before it tries to route this request again. Otherwise it retries in a busy loop.

    Only Serve's own routing mixins set this flag, and they would also take over the choice of replica.
    """
    request.routing_context.should_backoff = True
