"""Binds the router and the replicas into one Ray Serve application."""

from dataclasses import replace

from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, RequestRouterConfig

from raydec.cluster.autoscaling import QueuedWorkPolicy
from raydec.cluster.deployment import LEARNING_NAME, REPLICA_NAME, ROUTER_NAME, Deployment
from raydec.cluster.learning import Learning
from raydec.cluster.previous_deployment import initial_replicas
from raydec.cluster.ray_internals import HEAD_NODE_RESOURCE
from raydec.cluster.replica.rank import Rank
from raydec.cluster.replica.replica import Replica
from raydec.cluster.router.replica_choice import NamedReplicaRouter
from raydec.cluster.router.router import Router

SERVE_LOGGING_CONFIG = {"log_level": "WARNING", "enable_access_log": False}

# Routers do their own admission control, so Serve's limit is set high enough that it never queues or refuses a request.
_MAX_ONGOING_REQUESTS = 1_000_000
# How often Serve checks that a replica's process responds, and how long it waits for the answer.
_HEALTH_CHECK_PERIOD_SECONDS = 2
_HEALTH_CHECK_TIMEOUT_SECONDS = 5
_ROUTER_HEALTH_CHECK_PERIOD_SECONDS = 1  # a dead router is replaced only once a check has failed
# How often Serve checks whether a draining process has finished its requests.
_REPLICA_DRAIN_POLL_SECONDS = 0.5
_ROUTER_DRAIN_POLL_SECONDS = 0.2
# A router reserves this much of a node's marker resource: enough to be placed there, without crowding out another.
_ROUTER_RESOURCE_AMOUNT = 0.001


def replica_bundles(deployment: Deployment) -> list[dict[str, float]]:
    """Returns the bundles of one replica's placement group.

    There is one bundle per host, which keeps that host's ranks together. The replica actor runs in the first bundle,
    with rank 0, and each drafter actor beside the rank of the same number.
    """
    per_rank = {"CPU": deployment.rank_cpus}
    if deployment.resolved.on_gpu:
        per_rank["GPU"] = 1.0
    num_ranks = deployment.settings.num_ranks
    bundles = []
    for first_rank in range(0, num_ranks, deployment.ranks_per_host):
        ranks_on_host = min(deployment.ranks_per_host, num_ranks - first_rank)
        # Ray keeps resource amounts to four decimal places.
        bundles.append({name: round(amount * ranks_on_host, 4) for name, amount in per_rank.items()})
    return bundles


def queued_work_autoscaling(
    deployment: Deployment, policy_class: type[QueuedWorkPolicy] = QueuedWorkPolicy
) -> AutoscalingConfig:
    settings = deployment.settings
    policy_kwargs = {
        "deployment_id": deployment.id,
        "max_running": settings.max_running,
        "hold_seconds": settings.scale_down_seconds,
        "goal_seconds": settings.first_token_goal_ms / 1000,
    }
    return AutoscalingConfig(
        min_replicas=settings.min_replicas,
        initial_replicas=deployment.initial_replicas,
        max_replicas=settings.replica_limit,
        # The policy delays scaling down itself.
        upscale_delay_s=0,
        downscale_delay_s=0,
        policy=AutoscalingPolicy(policy_function=policy_class, policy_kwargs=policy_kwargs),
    )


def build_application(
    deployment: Deployment, autoscaling_config: AutoscalingConfig | None = None, rank_class: type[Rank] = Rank
) -> serve.Application:
    """Returns the Serve application. Load tests substitute another autoscaling policy, or a rank with no model."""
    settings = deployment.settings
    deployment = replace(deployment, initial_replicas=initial_replicas(settings))
    replica = serve.deployment(
        Replica,
        name=REPLICA_NAME,
        ray_actor_options={"num_cpus": 0},
        placement_group_bundles=replica_bundles(deployment),
        placement_group_strategy="STRICT_SPREAD",
        autoscaling_config=autoscaling_config or queued_work_autoscaling(deployment),
        request_router_config=RequestRouterConfig(request_router_class=NamedReplicaRouter),  # type: ignore[arg-type]
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        health_check_period_s=_HEALTH_CHECK_PERIOD_SECONDS,
        health_check_timeout_s=_HEALTH_CHECK_TIMEOUT_SECONDS,
        graceful_shutdown_wait_loop_s=_REPLICA_DRAIN_POLL_SECONDS,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config=SERVE_LOGGING_CONFIG,
    )
    # A connection ends with its router, so routers run beside Serve's proxy and not on nodes that come and go.
    router_resource = settings.router_resource or HEAD_NODE_RESOURCE
    router = serve.deployment(
        serve.ingress()(Router),
        name=ROUTER_NAME,
        num_replicas=settings.routers,
        ray_actor_options={"num_cpus": 0, "resources": {router_resource: _ROUTER_RESOURCE_AMOUNT}},
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        health_check_period_s=_ROUTER_HEALTH_CHECK_PERIOD_SECONDS,
        graceful_shutdown_wait_loop_s=_ROUTER_DRAIN_POLL_SECONDS,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config=SERVE_LOGGING_CONFIG,
    )
    if not settings.learn:
        return router.bind(deployment, replica.bind(deployment, rank_class))
    learning = serve.deployment(
        Learning,
        name=LEARNING_NAME,
        ray_actor_options={"num_cpus": 0, "resources": {router_resource: _ROUTER_RESOURCE_AMOUNT}},
        graceful_shutdown_wait_loop_s=_ROUTER_DRAIN_POLL_SECONDS,
        logging_config=SERVE_LOGGING_CONFIG,
    )
    return router.bind(deployment, replica.bind(deployment, rank_class), learning.bind(deployment))
