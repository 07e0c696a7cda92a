"""Ray's settings, which it reads from the environment when it is imported. This module doesn't import it."""

import os
import secrets

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",  # our logs are JSON lines
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
    "RAY_SCHEDULER_EVENTS": "0",
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve's controller, of Ray's own API
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a hung replica has nothing to drain
}
# Ray's processes share the ranks' cores, and each of their wake-ups stalls a step.
_FRUGAL = {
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
    "RAY_worker_niceness": "0",  # at Ray's 15, any other program would starve the ranks
}


def configure_ray(local: bool) -> None:
    """The user's own values win."""
    defaults = dict(_QUIET)
    if local:
        defaults |= _FRUGAL | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
        }  # loopback, and a token
        if "RAY_AUTH_TOKEN_PATH" not in os.environ:
            defaults["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def passed_to_actors() -> dict[str, str]:
    """What a cluster that is already running must be told."""
    wanted = ("OTEL_", "PYTHONWARNINGS", "RAY_SERVE_LOG_TO_STDERR")
    return {name: value for name, value in os.environ.items() if name.startswith(wanted)}
