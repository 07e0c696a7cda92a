"""The environment variables that configure Ray.

Ray reads them when it is imported, so this module must not import Ray, and `configure_ray` must be called first.
"""

import os
import secrets

# For any cluster. Most of these keep Ray's own messages out of raydec's output.
_COMMON_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",  # a prefix would break raydec's JSON log lines
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
    "RAY_SCHEDULER_EVENTS": "0",
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve's controller calls deprecated Ray APIs
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a hung replica has nothing to drain
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "1",  # a dead proxy is replaced after three checks
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "raydec.cluster.proxy_pacing.middleware",
}
# These make Ray's processes wake less often. They share cores with the ranks, so each wake-up stalls an engine step.
_LOW_OVERHEAD_VARIABLES = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_get_check_signal_interval_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_kill_idle_workers_interval_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "2000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any other program would starve the ranks
}
_PRIVATE_CLUSTER_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes Ray listen on loopback only
    "RAY_AUTH_MODE": "token",
}
_ACTOR_VARIABLE_PREFIXES = ("OTEL_", "PYTHONWARNINGS", "RAY_SERVE_LOG_TO_STDERR")


def configure_ray(local: bool) -> None:
    """Sets each variable that the user hasn't. `local` is for a private cluster that this process will start."""
    defaults = dict(_COMMON_VARIABLES)
    if local:
        defaults |= _LOW_OVERHEAD_VARIABLES | _PRIVATE_CLUSTER_VARIABLES
        if "RAY_AUTH_TOKEN_PATH" not in os.environ:
            defaults["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def actor_environment() -> dict[str, str]:
    """Returns the variables to pass to actors on an existing cluster, which don't inherit this process's."""
    return {name: value for name, value in os.environ.items() if name.startswith(_ACTOR_VARIABLE_PREFIXES)}
