"""The `raydec simulate` command."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raydec.cli import planning
from raydec.cli.options import ConfigOption, with_setting_flags
from raydec.cli.outputs import check_outputs
from raydec.cli.progress import ProgressPrinter, print_status
from raydec.core.errors import SetupError
from raydec.core.request import MAX_DEPTH
from raydec.core.settings import ServeSettings
from raydec.core.speculation.proposal import COPIED, MODELLED
from raydec.planner.overrides import overridable_fields, parse_overrides
from raydec.planner.simulator.arrivals import (
    MAX_SIMULATED_SECONDS,
    Arrival,
    BurstPattern,
    generate_arrivals,
    scale_arrivals,
)

if TYPE_CHECKING:
    from raydec.planner.simulator.fleet import Scenario
    from raydec.planner.simulator.replica import Policy

_FLEET_FLAGS = (
    "min_replicas",
    "max_replicas",
    "scale_down_seconds",
    "first_token_goal_ms",
    "max_queue",
    "max_wait_seconds",
)
_DEFAULT_MINUTES = 10  # of generated traffic
_DEFAULT_ACCEPTANCE = "0.6-0.9"
_DEFAULT_FIXED_DEPTH = 4  # of the fixed-depth policy that is compared by default
_DEFAULT_SEARCH_REPLICAS = 64  # the largest fleet that --goal tries, unless --max-replicas is given
_MAX_REPLICAS = 1024
_BURSTS_HELP = "; ".join(
    f"{name}={field.default:g} ({field.metadata['help']})" for name, field in overridable_fields(BurstPattern).items()
)


def _scenario_option(help_text: str, **options: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Scenario", **options)


def _read_arrivals(trace: Path | None, bursts: list[str], minutes: float | None, scale: float) -> list[Arrival]:
    from raydec.planner.simulator.trace import read_trace

    if trace and bursts:
        raise SetupError("give --trace or --bursts, not both")
    if trace:
        arrivals = [arrival for arrival in read_trace(trace) if minutes is None or arrival.seconds < 60 * minutes]
    else:
        pattern = BurstPattern(**parse_overrides(BurstPattern, bursts))
        arrivals = generate_arrivals(pattern, 60 * (minutes or _DEFAULT_MINUTES))
    arrivals = scale_arrivals(arrivals, scale)
    if not arrivals:
        raise SetupError("no request arrives; raise --minutes, --scale or the rates in --bursts")
    return arrivals


def _parse_policies(names: list[str], settings: ServeSettings) -> list["Policy"]:
    """Returns the named policies without repeats, or the default ones if none is named."""
    from raydec.planner.simulator.replica import AUTO, OFF, ORACLE

    if not names:
        fixed_depth = settings.depth if isinstance(settings.depth, int) else _DEFAULT_FIXED_DEPTH
        return [OFF] if settings.drafter == "none" else [OFF, fixed_depth, AUTO, ORACLE]
    known: dict[str, Policy] = {str(policy): policy for policy in (OFF, AUTO, ORACLE, *range(MAX_DEPTH + 1))}
    if unknown := [name for name in names if name.lower() not in known]:
        raise SetupError(f"--policy must be off, auto, oracle or a depth up to {MAX_DEPTH}, not {unknown[0]!r:.40}")
    return list(dict.fromkeys(known[name.lower()] for name in names))


def _size_fleet_for_goal(
    scenario: "Scenario", policies: list["Policy"], goal_seconds: float
) -> tuple["Scenario", dict[str, Any]]:
    """Returns the scenario with the fewest replicas that meet the goal, and the report's `goal` entry.

    If no fleet meets it, the scenario gets the largest that was tried.
    """
    from raydec.planner.simulator.experiment import find_replica_range, with_replica_range
    from raydec.planner.simulator.replica import AUTO

    policy = AUTO if AUTO in policies else policies[0]
    limit = scenario.settings.max_replicas or _DEFAULT_SEARCH_REPLICAS
    scenario = with_replica_range(scenario, limit, limit)
    replica_range = find_replica_range(scenario, policy, goal_seconds, print_status)
    if replica_range:
        scenario = with_replica_range(scenario, *replica_range)
    return scenario, {"seconds": goal_seconds, "policy": policy, "met": replica_range is not None}


@with_setting_flags(ServeSettings, only=planning.ENGINE_FLAGS + _FLEET_FLAGS)
def simulate(
    model: planning.ModelArgument = None,
    gpu: planning.GpuOption = "b200",
    tp: planning.TpOption = None,
    drafter: planning.DrafterOption = None,
    trace: Annotated[
        Path | None,
        _scenario_option(
            "Replay the requests in a CSV file with columns TIMESTAMP, ContextTokens and GeneratedTokens."
        ),
    ] = None,
    bursts: Annotated[
        list[str] | None,
        _scenario_option(
            f"Shape the traffic that is generated without --trace. May be repeated. Defaults: {_BURSTS_HELP}.",
            metavar="NAME=VALUE",
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        _scenario_option(f"Minutes of traffic. Default: the whole trace, or {_DEFAULT_MINUTES} if it is generated."),
    ] = None,
    scale: Annotated[
        float, _scenario_option("Multiply the request rate by this, by repeating or dropping some.")
    ] = 1.0,
    cold_start: Annotated[float, _scenario_option("Seconds that a new replica takes to become ready.")] = 120.0,
    acceptance: Annotated[
        str | None,
        _scenario_option(
            "The probability that a draft token is accepted, or a range from which each request draws its own. "
            f"Default: {_DEFAULT_ACCEPTANCE}."
        ),
    ] = None,
    rounds: Annotated[
        Path | None,
        _scenario_option(
            "Instead of --acceptance, replay the real drafts that `raydec serve --record-rounds` saved in this folder "
            "or file."
        ),
    ] = None,
    policy: Annotated[
        list[str] | None,
        _scenario_option(
            "A speculation policy to simulate: off, a fixed draft depth, auto (the server's adaptive depth), or oracle "
            "(drafts only what will be accepted). May be repeated. Default: all four.",
            metavar="NAME",
        ),
    ] = None,
    goal: Annotated[
        float | None,
        _scenario_option("Find the fewest replicas that give 99% of requests a first token within this many seconds."),
    ] = None,
    price: planning.PriceOption = None,
    assume: planning.AssumeOption = None,
    as_json: planning.JsonOption = False,
    chart: Annotated[Path | None, typer.Option(help="Also draw a chart in this .png, .svg or .pdf file.")] = None,
    config: ConfigOption = None,
    **flags: Any,
) -> None:
    """Simulate an autoscaled fleet under traffic, to predict latency and GPU-hours.

    It runs the server's own scheduler, speculation policy and autoscaler on a simulated clock, so it needs no GPU.
    """
    from raydec.planner.configs import read_planned_model
    from raydec.planner.planned_model import ASSUMED_DRAFTER
    from raydec.planner.simulator.acceptance import UniformAcceptance, read_recording
    from raydec.planner.simulator.experiment import mean_load, simulate_policies, size_replica
    from raydec.planner.simulator.fleet import Scenario
    from raydec.planner.simulator.report import policy_name, simulation_report
    from raydec.planner.simulator.tables import simulation_tables, simulation_title

    planning.check_range("--minutes", minutes, 0.001, MAX_SIMULATED_SECONDS / 60)
    for flag, value in (("--scale", scale), ("--goal", goal), ("--price", price)):
        planning.check_range(flag, value, 0, planning.MAX_FLAG_VALUE)
    planning.check_range("--cold-start", cold_start, 0, MAX_SIMULATED_SECONDS)
    check_outputs(chart=chart)
    if rounds and acceptance:
        raise SetupError("give --acceptance or --rounds, not both")

    recording = read_recording(rounds) if rounds else None
    default_drafter = "ngram" if recording and not recording.has_model_drafts else ASSUMED_DRAFTER
    flags |= {"model": model, "tp": tp, "drafter": drafter}
    settings, explicit_keys = planning.read_settings(config, flags, default_drafter)
    planning.check_range("max_replicas", settings.replica_limit, 1, _MAX_REPLICAS)
    has_draft_model = settings.drafter not in ("ngram", "none")
    if recording and recording.has_model_drafts and not has_draft_model:
        raise SetupError(f"the drafts in {rounds} came from a model: name it with --drafter")
    draft_source = MODELLED if has_draft_model else COPIED
    acceptance_model = recording or UniformAcceptance.parse(acceptance or _DEFAULT_ACCEPTANCE, draft_source)
    policies = _parse_policies(policy or [], settings)
    arrivals = _read_arrivals(trace, bursts or [], minutes, scale)

    assumptions = planning.read_assumptions(gpu, assume, settings.threads)
    planned_model = read_planned_model(settings, assumptions.draft_layers)
    load = mean_load(arrivals, planned_model.max_context)
    layout, _ = planning.choose_layout(planned_model, assumptions, load, explicit_keys)
    replica_config, fitting_arrivals = size_replica(layout, load, arrivals)
    scenario = Scenario(replica_config, settings, fitting_arrivals, acceptance_model, cold_start)
    goal_outcome = None
    if goal is not None:
        scenario, goal_outcome = _size_fleet_for_goal(scenario, policies, goal)

    progress = {each: partial(ProgressPrinter(), activity=f"Simulating {policy_name(each)}") for each in policies}
    results = simulate_policies(scenario, progress)
    report = simulation_report(scenario, results, len(arrivals) - len(fitting_arrivals), price, goal_outcome)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        planning.print_tables(simulation_tables(report))
    if chart:
        from raydec.planner.simulator.chart import draw_chart

        draw_chart(results, simulation_title(report), chart)
        print_status(f"Wrote {chart}")
