"""Binds the router and the replicas into one Serve application."""

from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, RequestRouterConfig

from raydec.cluster.autoscaling import QueuedWorkPolicy
from raydec.cluster.deployment import REPLICA_NAME, ROUTER_NAME, Deployment
from raydec.cluster.replica.rank import Rank
from raydec.cluster.replica.replica import Replica
from raydec.cluster.router.replica_choice import NamedReplicaRouter
from raydec.cluster.router.router import Router

_UNBOUNDED = 1_000_000  # admission is ours, so Serve must neither queue nor refuse
_HEAD_NODE = "node:__internal_head__"
LOGGING = {"log_level": "WARNING", "enable_access_log": False}


def bundles(deployment: Deployment) -> list[dict[str, float]]:
    """One a host, so that a host's ranks stay together. The replica and the drafter use the first."""
    ranks, most = deployment.settings.ranks, deployment.ranks_per_host
    each = {"CPU": deployment.rank_cpus} | ({"GPU": 1.0} if deployment.resolved.on_gpu else {})
    hosts = [min(most, ranks - first) for first in range(0, ranks, most)]
    return [{name: round(amount * count, 4) for name, amount in each.items()} for count in hosts]


def autoscaling(deployment: Deployment) -> AutoscalingConfig:
    settings = deployment.settings
    arguments = {
        "deployment_id": deployment.id,
        "max_running": settings.max_running,
        "hold_seconds": settings.scale_down_seconds,
    }
    return AutoscalingConfig(
        min_replicas=settings.min_replicas,
        initial_replicas=max(settings.min_replicas, 1),  # so that a model that can't load is found out at once
        max_replicas=settings.replica_limit,
        upscale_delay_s=0,  # the policy has its own damping
        downscale_delay_s=0,
        policy=AutoscalingPolicy(policy_function=QueuedWorkPolicy, policy_kwargs=arguments),
    )


def build_application(
    deployment: Deployment, scaling: AutoscalingConfig | None = None, rank_class: type[Rank] = Rank
) -> serve.Application:
    """Load tests pass another policy, or a rank that only simulates."""
    settings = deployment.settings
    replica = serve.deployment(
        Replica,
        name=REPLICA_NAME,
        ray_actor_options={"num_cpus": 0},
        placement_group_bundles=bundles(deployment),
        placement_group_strategy="STRICT_SPREAD",
        autoscaling_config=scaling or autoscaling(deployment),
        request_router_config=RequestRouterConfig(request_router_class=NamedReplicaRouter),  # type: ignore[arg-type]
        max_ongoing_requests=_UNBOUNDED,
        health_check_period_s=2,
        health_check_timeout_s=5,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config=LOGGING,
    )
    router = serve.deployment(
        serve.ingress()(Router),
        name=ROUTER_NAME,
        num_replicas=settings.routers,
        # A stream lives as long as its router, so routers stay with the proxy, off the nodes that come and go.
        ray_actor_options={"num_cpus": 0, "resources": {settings.router_resource or _HEAD_NODE: 0.001}},
        max_ongoing_requests=_UNBOUNDED,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config=LOGGING,
    )
    return router.bind(deployment, replica.bind(deployment, rank_class))
