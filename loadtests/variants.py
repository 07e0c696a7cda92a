"""Runs `raydec serve` with one part replaced, for load tests: `python -m loadtests.variants VARIANT MODEL [flags]`."""

import sys
from functools import partial
from typing import Any
from unittest.mock import patch

import typer

from raydec.cli.options import merge_settings, with_setting_flags
from raydec.cli.serve import run_server
from raydec.core.settings import ServeSettings


def launcher(variant: str) -> tuple[str, ...]:
    """Returns the command that starts this variant, in place of `raydec serve`."""
    return sys.executable, "-m", "loadtests.variants", variant


def _build(variant: str, deployment: Any) -> Any:
    """Builds the variant's Serve application. Ray is imported only here, after the server has set its environment."""
    from ray.serve.config import AutoscalingConfig

    from loadtests.gate_contenders import SwitchingRank
    from loadtests.scripted_agent import ScriptedAgentRank
    from loadtests.simulated_rank import SimulatedRank
    from loadtests.slow_start_parts import QueuePolicy, SlowRank
    from raydec.cluster.application import build_application, queued_work_autoscaling

    if variant == "simulated":
        return build_application(deployment, rank_class=SimulatedRank)
    if variant == "slow":
        return build_application(deployment, rank_class=SlowRank)
    if variant == "slow-queue-policy":
        return build_application(deployment, queued_work_autoscaling(deployment, QueuePolicy), SlowRank)
    if variant == "agent":
        return build_application(deployment, rank_class=ScriptedAgentRank)
    if variant == "gates":
        return build_application(deployment, rank_class=SwitchingRank)
    settings = deployment.settings
    scaling = AutoscalingConfig(min_replicas=settings.min_replicas, max_replicas=settings.replica_limit)
    return build_application(deployment, scaling)


@with_setting_flags(ServeSettings)
def main(variant: str, model: str, **flags: Any) -> None:
    """Serve MODEL with another rank or another autoscaling policy, as VARIANT says."""
    if variant not in ("simulated", "slow", "slow-queue-policy", "agent", "gates", "serve-policy"):
        raise typer.BadParameter(f"there is no variant {variant!r}")
    if variant == "simulated":  # its ranks hold neither weights nor a cache, so the check for enough memory must pass
        patch("raydec.engine.startup.memory_budget.available_memory", return_value=1 << 50).start()
    run_server(merge_settings(ServeSettings, None, flags | {"model": model}), partial(_build, variant))


if __name__ == "__main__":
    typer.run(main)
