"""Deploys the application for `raydec serve`, waits until it is ready, and takes it down again."""

import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ray import serve

from raydec.api.keys import key_digest
from raydec.cluster.application import SERVE_LOGGING_CONFIG, build_application
from raydec.cluster.deployment import APP_NAME, SHARED_RANK_CPUS, Deployment
from raydec.cluster.ray_session import join_cluster, shutting_down_ray, start_local_ray
from raydec.cluster.shutdown import end_requests
from raydec.cluster.transport.messages import DrafterChange, ReplicaStatus, RouterStatus, StopRequest
from raydec.cluster.transport.response_store import clear_response_store
from raydec.cluster.transport.status_store import StatusStore
from raydec.core.errors import SetupError
from raydec.core.settings import ServeSettings
from raydec.engine.startup.resolved_config import ResolvedConfig

_POLL_SECONDS = 0.2  # between checks on the start-up's progress
_SPARE_REPLICAS = 2  # a private cluster has CPUs for this many extra replicas, so one can start while another stops

# Takes the start-up phase of the slowest replica, and the fraction of its weights that it has loaded.
ShowProgress = Callable[[str, float], None]


def make_deployment(resolved: ResolvedConfig, api_key: str | None, admin_key: str | None = None) -> Deployment:
    """Returns a deployment with a random id. It holds only hashes of the keys, since every actor gets a copy."""
    settings_without_key = replace(resolved.settings, api_key=None, admin_key=None)  # type: ignore[call-arg]
    return Deployment(
        id=secrets.token_hex(6),
        resolved=replace(resolved, settings=settings_without_key),
        key_digest=key_digest(api_key) if api_key else None,
        admin_key_digest=key_digest(admin_key) if admin_key else None,
    )


@contextmanager
def running_serve(settings: ServeSettings, worker_launcher: Sequence[str] = ()) -> Iterator[None]:
    """Joins the cluster at `--address` or starts a private one, and starts Serve there. It needs no model yet."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with shutting_down_ray():
        if settings.address:
            join_cluster(settings.address)
        else:
            # Whether "auto" means GPUs isn't known yet, so Ray is left to count them.
            num_gpus = None if settings.kernels in ("auto", "gpu") else 0
            start_local_ray(_private_cluster_cpus(settings), num_gpus, worker_launcher)
        proxy_location = "EveryNode" if settings.router_resource else "HeadOnly"
        serve.start(proxy_location, {"host": settings.host, "port": settings.port}, logging_config=SERVE_LOGGING_CONFIG)
        yield


def _private_cluster_cpus(settings: ServeSettings) -> int:
    """Returns enough logical CPUs for the most replicas allowed, and for any trainers."""
    return (
        int(SHARED_RANK_CPUS * settings.num_ranks * (settings.replica_limit + _SPARE_REPLICAS))
        + 1
        + settings.learn_workers
    )


@contextmanager
def serving(
    deployment: Deployment,
    show_progress: ShowProgress,
    may_drain: Callable[[], bool],
    build: Callable[[Deployment], serve.Application] = build_application,
) -> Iterator[None]:
    """Serves the deployment, inside `running_serve`. The block is entered once requests can be answered.

    When it ends, the requests that are running may finish for as long as `may_drain` says so.
    """
    if APP_NAME in serve.status().applications:
        raise SetupError("raydec is already deployed on that cluster; stop it first")
    try:
        serve.run_many(
            [serve.RunTarget(build(deployment), name=APP_NAME, route_prefix="/")],
            wait_for_ingress_deployment_creation=True,
            wait_for_applications_running=False,
        )
        _wait_until_ready(deployment, show_progress)
        yield
    finally:
        end_requests(deployment, may_drain)  # a router may have taken some a moment before it was seen to be ready
        if deployment.settings.address:
            _remove_from_cluster(deployment)


def _wait_until_ready(deployment: Deployment, show_progress: ShowProgress) -> None:
    """Returns once a router has seen a ready replica. Raises SetupError if anything fails to start."""
    replica_store = StatusStore(deployment.id, ReplicaStatus)
    router_store = StatusStore(deployment.id, RouterStatus)
    while True:
        replicas = list(replica_store.read().values())
        for replica in replicas:
            if replica.error:
                raise SetupError(f"a replica failed to start: {replica.error}")
        application = serve.status().applications[APP_NAME]
        if application.status == "DEPLOY_FAILED":
            messages = [each.message for each in application.deployments.values() if each.message]
            message = messages[0] if messages else application.message
            raise SetupError(f"the deployment failed: {message.strip().splitlines()[-1]}")
        # A router publishes a service rate only after it has seen a ready replica.
        if application.status == "RUNNING" and any(router.service_rate for router in router_store.read().values()):
            return
        not_yet_placed = ReplicaStatus(phase="place")
        slowest = min(replicas, key=lambda replica: (replica.ready, replica.progress), default=not_yet_placed)
        show_progress(slowest.phase, slowest.progress)
        time.sleep(_POLL_SECONDS)


def _remove_from_cluster(deployment: Deployment) -> None:
    """Cleans up a cluster that outlives this process. Serve is left running if it has other applications."""
    if list(serve.status().applications) == [APP_NAME]:
        serve.shutdown()
    else:
        serve.delete(APP_NAME)
    StatusStore(deployment.id, ReplicaStatus).clear()
    StatusStore(deployment.id, RouterStatus).clear()
    StatusStore(deployment.id, DrafterChange).clear()
    StatusStore(deployment.id, StopRequest).clear()
    clear_response_store(deployment)
