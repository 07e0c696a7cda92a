"""raydec simulate"""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raydec.cli import planning
from raydec.cli.options import ConfigOption, with_flags
from raydec.cli.outputs import check_outputs
from raydec.cli.progress import TimedLines, say
from raydec.core.errors import SetupError
from raydec.core.request import MAX_DEPTH
from raydec.core.settings import ServeSettings
from raydec.core.speculation.proposal import COPIED, MODELLED
from raydec.planner.figures import figures_of, parse_figures
from raydec.planner.simulator.arrivals import MOST_SECONDS, Arrival, Bursts, generate, scaled

if TYPE_CHECKING:
    from raydec.planner.simulator.replica import Policy

_FLEET_FLAGS = ("min_replicas", "max_replicas", "scale_down_seconds", "max_queue", "max_wait_seconds")
_MINUTES, _ACCEPTANCE, _FIXED_DEPTH, _SEARCHED_REPLICAS, _MOST_REPLICAS = 10, "0.6-0.9", 4, 64, 1024
_BURSTS = "; ".join(f"{name}={each.default:g}, {each.metadata['help']}" for name, each in figures_of(Bursts).items())


def _option(about: str, **more: Any) -> Any:
    return typer.Option(help=about, rich_help_panel="Scenario", **more)


def _arrivals(trace: Path | None, bursts: list[str], minutes: float | None, scale: float) -> list[Arrival]:
    from raydec.planner.simulator.trace import read_trace

    if trace and bursts:
        raise SetupError("give --trace or --bursts, not both")
    if trace:
        arrivals = [each for each in read_trace(trace) if minutes is None or each.seconds < 60 * minutes]
    else:
        arrivals = generate(Bursts(**parse_figures(Bursts, bursts)), 60 * (minutes or _MINUTES))
    if not (arrivals := scaled(arrivals, scale)):
        raise SetupError("no request arrives; raise --minutes, --scale or the rates")
    return arrivals


def _policies(names: list[str], settings: ServeSettings) -> list["Policy"]:
    from raydec.planner.simulator.replica import AUTO, OFF, ORACLE

    fixed = settings.depth if isinstance(settings.depth, int) else _FIXED_DEPTH
    known: dict[str, Policy] = {str(each): each for each in (OFF, AUTO, ORACLE, *range(MAX_DEPTH + 1))}
    if unknown := [name for name in names if name.lower() not in known]:
        raise SetupError(f"--policy must be off, auto, oracle or a depth up to {MAX_DEPTH}, not {unknown[0]!r:.40}")
    defaults: list[Policy] = [OFF] if settings.drafter == "none" else [OFF, fixed, AUTO, ORACLE]
    return list(dict.fromkeys(known[name.lower()] for name in names)) or defaults


@with_flags(ServeSettings, only=planning.ENGINE_FLAGS + _FLEET_FLAGS)
def simulate(
    model: planning.ModelArgument = None,
    gpu: planning.GpuOption = "b200",
    tp: planning.TpOption = None,
    drafter: planning.DrafterOption = None,
    trace: Annotated[Path | None, _option("Arrivals, as CSV: TIMESTAMP, ContextTokens, GeneratedTokens.")] = None,
    bursts: Annotated[list[str] | None, _option(f"Or else generated: {_BURSTS}.", metavar="NAME=VALUE")] = None,
    minutes: Annotated[float | None, _option(f"Of traffic. Default: the whole trace, or {_MINUTES}.")] = None,
    scale: Annotated[float, _option("Multiplies the traffic.")] = 1.0,
    cold_start: Annotated[float, _option("Seconds from asking for a replica until it is ready.")] = 120.0,
    acceptance: Annotated[
        str | None, _option(f"A draft's chance, or its range by request. Default: {_ACCEPTANCE}.")
    ] = None,
    rounds: Annotated[Path | None, _option("Or else what `serve --record-rounds` wrote: a folder or a file.")] = None,
    policy: Annotated[
        list[str] | None, _option("off, a depth, auto or oracle. Repeatable. Default: all four.", metavar="NAME")
    ] = None,
    goal: Annotated[float | None, _option("Find the replicas that give 99% of first tokens in these seconds.")] = None,
    price: planning.PriceOption = None,
    assume: planning.AssumeOption = None,
    as_json: planning.JsonOption = False,
    chart: Annotated[Path | None, typer.Option(help="Draw it here: .png, .svg or .pdf.")] = None,
    config: ConfigOption = None,
    **flags: Any,
) -> None:
    """Play traffic through the real scheduler, gate and autoscaler, on a simulated clock."""
    from raydec.planner.configs import read_subject
    from raydec.planner.planned_model import ASSUMED_DRAFTER
    from raydec.planner.simulator import report, study
    from raydec.planner.simulator.acceptance import Uniform, read_recording
    from raydec.planner.simulator.fleet import Scenario
    from raydec.planner.simulator.replica import AUTO

    planning.check_range("--minutes", minutes, 0.001, MOST_SECONDS / 60)
    for flag, value in (("--scale", scale), ("--goal", goal), ("--price", price)):
        planning.check_range(flag, value, 0, 1e9)
    planning.check_range("--cold-start", cold_start, 0, MOST_SECONDS)
    check_outputs(chart=chart)
    if rounds and acceptance:
        raise SetupError("give --acceptance or --rounds, not both")
    recording = read_recording(rounds) if rounds else None
    default_drafter = "ngram" if recording and not recording.modelled else ASSUMED_DRAFTER
    given = planning.read_settings(config, flags | {"model": model, "tp": tp, "drafter": drafter}, default_drafter)
    settings, copies = given.settings, given.settings.drafter in ("ngram", "none")
    planning.check_range("max_replicas", settings.replica_limit, 1, _MOST_REPLICAS)
    if recording and recording.modelled and copies:
        raise SetupError(f"the drafts in {rounds} came from a model: name it with --drafter")
    chances = recording or Uniform.parse(acceptance or _ACCEPTANCE, COPIED if copies else MODELLED)
    policies, arrivals = _policies(policy or [], settings), _arrivals(trace, bursts or [], minutes, scale)

    assumed = planning.read_assumptions(gpu, assume, settings.threads)
    subject = read_subject(settings, assumed.draft_layers)
    load = study.typical_load(arrivals, subject.longest)
    design, fitting = study.design_for(planning.choose_layout(subject, assumed, load, given)[0], load, arrivals)
    scenario, verdict = Scenario(design, settings, fitting, chances, cold_start), None
    if goal is not None:
        judged, limit = AUTO if AUTO in policies else policies[0], settings.max_replicas or _SEARCHED_REPLICAS
        found = study.find_range(study.with_replicas(scenario, limit, limit), judged, goal, say)
        scenario = study.with_replicas(scenario, *found or (limit, limit))
        verdict = {"seconds": goal, "policy": judged, "met": found is not None}

    progress = {each: partial(TimedLines(), doing=f"Simulating {report.policy_name(each)}") for each in policies}
    runs = study.play_each(scenario, progress)
    values = report.simulation_report(scenario, runs, len(arrivals) - len(fitting), price, verdict)
    if as_json:
        print(json.dumps(values, indent=1))
    else:
        planning.show(report.simulation_tables(values))
    if chart:
        from raydec.planner.simulator.chart import draw

        draw(runs, report.title(values), chart)
        say(f"Wrote {chart}")
