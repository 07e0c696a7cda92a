"""Starts or joins Ray, deploys the application, and takes it all down again."""

import logging
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray import serve

from raydec.api.access import key_digest
from raydec.cluster.application import LOGGING, build_application, bundles
from raydec.cluster.deployment import APP_NAME, Deployment
from raydec.cluster.process_tuning import set_preempting
from raydec.cluster.ray_environment import passed_to_actors
from raydec.cluster.transport.messages import ReplicaStatus, RouterStatus
from raydec.cluster.transport.status_store import StatusStore
from raydec.core.errors import SetupError
from raydec.engine.startup.resolved_config import ResolvedConfig

_OBJECT_STORE_BYTES = 128 << 20  # tokens and weights never pass through it
_KNOCK_SECONDS = 10


def make_deployment(resolved: ResolvedConfig, api_key: str | None) -> Deployment:
    keyless = replace(resolved, settings=replace(resolved.settings, api_key=None))  # type: ignore[call-arg]
    return Deployment(secrets.token_hex(6), keyless, key_digest(api_key) if api_key else None)


def start_local_ray(cpus: int, gpus: int = 0, **options: Any) -> None:
    set_preempting(False)  # Ray's processes inherit it
    # Ray's API server asks cloud metadata addresses where it is, even with the dashboard and usage reports
    # off. Nothing here needs it, and Ray has no switch for it.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR, **options,
        )  # fmt: skip


def _knock(address: str) -> None:
    """Where nothing listens, Ray would blame the token, or go on trying in silence."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if host and port.isdecimal():  # Ray also takes words, such as `auto`
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS).close()


def _join(address: str) -> None:
    variables = passed_to_actors()
    try:
        _knock(address)
        ray.init(address, logging_level=logging.ERROR, runtime_env={"env_vars": variables} if variables else None)
    except Exception as error:  # a refused connection, a wrong token and another version all differ in kind
        raise SetupError(f"can't join the Ray cluster at {address}: {str(error).strip().splitlines()[0]}") from error


@contextmanager
def _ray_session(deployment: Deployment) -> Iterator[None]:
    settings, ours = deployment.settings, set(psutil.Process().children(recursive=True))
    try:
        if settings.address:
            _join(settings.address)
        else:
            needed = sum(bundle["CPU"] for bundle in bundles(deployment)) * (settings.replica_limit + 2)
            start_local_ray(int(needed) + 1, settings.ranks * settings.replica_limit * deployment.resolved.on_gpu)
        yield
    finally:
        started = set(psutil.Process().children(recursive=True)) - ours
        ray.shutdown()
        for process in started:  # a frozen or busy actor may not have obeyed
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(list(started), timeout=3)


def _wait_until_ready(deployment: Deployment, show: Callable[[str, float], None]) -> None:
    replicas, routers = StatusStore(deployment.id, ReplicaStatus), StatusStore(deployment.id, RouterStatus)
    while True:
        notes = list(replicas.read().values())
        if errors := [note.error for note in notes if note.error]:
            raise SetupError(f"a replica failed to start: {errors[0]}")
        status = serve.status().applications[APP_NAME]
        if status.status == "DEPLOY_FAILED":
            causes = [part.message for part in status.deployments.values() if part.message] or [status.message]
            raise SetupError(f"the deployment failed: {causes[0].strip().splitlines()[-1]}")
        if status.status == "RUNNING" and any(note.service for note in routers.read().values()):
            return
        slowest = min(notes, key=lambda note: (note.ready, note.progress), default=ReplicaStatus(phase="place"))
        show(slowest.phase, slowest.progress)
        time.sleep(0.2)


@contextmanager
def serving(
    deployment: Deployment, show: Callable[[str, float], None], build: Callable[[Deployment], Any] = build_application
) -> Iterator[None]:
    """Serves for the length of the block. `show` is told the start-up phase, and the share of weights loaded."""
    settings = deployment.settings
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with _ray_session(deployment):
        proxies = "EveryNode" if settings.router_resource else "HeadOnly"
        serve.start(proxies, {"host": settings.host, "port": settings.port}, logging_config=LOGGING)
        if APP_NAME in serve.status().applications:
            raise SetupError("raydec is already deployed on that cluster; stop it first")
        try:
            target = serve.RunTarget(build(deployment), APP_NAME, "/")
            serve.run_many([target], wait_for_ingress_deployment_creation=True, wait_for_applications_running=False)
            _wait_until_ready(deployment, show)
            yield
        finally:
            if settings.address:  # the cluster outlives us, and may have other applications
                serve.shutdown() if list(serve.status().applications) == [APP_NAME] else serve.delete(APP_NAME)
                StatusStore(deployment.id, ReplicaStatus).delete()
                StatusStore(deployment.id, RouterStatus).delete()
