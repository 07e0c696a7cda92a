"""The `raydec bench` command."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raydec.cli.options import merge_settings
from raydec.cli.outputs import check_outputs
from raydec.cli.progress import print_status
from raydec.core.errors import SetupError
from raydec.core.request import MAX_DEPTH
from raydec.core.settings import EngineSettings

if TYPE_CHECKING:
    from raydec.bench.remote import RemoteServer

_DEFAULT_URL = "127.0.0.1:8000"
_MAX_DRAFT_MS = 60_000
_MAX_OPEN_LOOP_REQUESTS = 100_000  # in one measurement


def _forced_option(help_text: str, **limits: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Forced acceptance: no server, and no real drafter", **limits)


def _latency_option(help_text: str, **limits: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Open-loop arrivals and latency goals", **limits)


def _check_rates(rates: list[float], seconds: int, has_closed_loop_options: bool) -> None:
    if rates and has_closed_loop_options:
        raise SetupError("--rate takes no --concurrency, --requests-per-stream or --forced-acceptance")
    if not all(0 < rate * seconds <= _MAX_OPEN_LOOP_REQUESTS for rate in rates):
        raise SetupError(f"--rate must be above 0, and give at most {_MAX_OPEN_LOOP_REQUESTS} requests in --seconds")


def _parse_body(text: str) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise SetupError(f"--body must be a JSON object, not {text!r}")
    return body


def _split_name_and_url(text: str) -> tuple[str, str]:
    """Parses NAME=URL. A bare URL is its own name."""
    if match := re.fullmatch(r"([^=/]+)=(.+)", text):
        return match[1], match[2]
    return text, text


def _remote_contenders(
    urls: list[str], depth_caps: list[int], model: str | None, api_key: str | None, extra_body: dict[str, Any]
) -> list["RemoteServer"]:
    """Returns a contender for each server as it is, and one more for each depth cap."""
    from raydec.bench.remote import RemoteServer

    contenders = []
    for name, url in map(_split_name_and_url, urls):
        contenders.append(RemoteServer(name, url, model, api_key, extra_body))
        for cap in dict.fromkeys(depth_caps):
            capped_body = extra_body | {"speculation": {"max_depth": cap}}
            contenders.append(RemoteServer(f"{name} depth<={cap}", url, model, api_key, capped_body))
    if len({contender.name for contender in contenders}) < len(contenders):
        raise SetupError("two servers have the same name; give each as NAME=URL")
    return contenders


def bench(
    url: Annotated[
        list[str] | None,
        typer.Option(help=f"A server to measure, as URL or NAME=URL. Repeat to compare. Default: {_DEFAULT_URL}."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The model to request. Default: the first that each server lists.")
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help="A set of prompts to run: editing, code, maths, chat, a workload named in --prompts, or mixed (all of "
            "them interleaved). May be repeated. Default: each set separately."
        ),
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(help="Use the prompts in this file: text with one prompt per line, CSV, JSON Lines or JSON."),
    ] = None,
    concurrency: Annotated[
        list[int] | None, typer.Option(min=1, help="Requests in flight at once. May be repeated. Default: 1.")
    ] = None,
    rounds: Annotated[
        int, typer.Option(min=1, help="How many times to measure each server, workload and concurrency.")
    ] = 2,
    requests_per_stream: Annotated[
        int, typer.Option(min=1, help="Each measurement sends this many requests times the concurrency.")
    ] = 1,
    max_tokens: Annotated[int, typer.Option(min=1, help="The limit on output tokens per request.")] = 128,
    max_depth: Annotated[
        list[int] | None,
        typer.Option(
            min=0,
            help="Also measure each raydec server with at most this many draft tokens per step; 0 turns speculation "
            "off. May be repeated.",
        ),
    ] = None,
    body: Annotated[str, typer.Option(help='JSON to add to each request, such as {"temperature": 0.7}.')] = "{}",
    api_key: Annotated[
        str | None, typer.Option(envvar="RAYDEC_API_KEY", help="The API key, which is sent to every server.")
    ] = None,
    json_path: Annotated[Path | None, typer.Option("--json", help="Also write the report to this JSON file.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Also draw a chart in this .png, .svg or .pdf file.")] = None,
    rate: Annotated[
        list[float] | None,
        _latency_option(
            "Send this many requests per second, at random times, however slow the answers. May be repeated."
        ),
    ] = None,
    seconds: Annotated[int, _latency_option("How long the arrivals of one measurement last.", min=1)] = 30,
    goal_ttft_ms: Annotated[int | None, _latency_option("A goal for the time to the first token.", min=1)] = None,
    goal_tpot_ms: Annotated[int | None, _latency_option("A goal for a request's mean time per token.", min=1)] = None,
    goal_gap_ms: Annotated[int | None, _latency_option("A goal for a stream's longest gap.", min=1)] = None,
    forced_acceptance: Annotated[
        list[float] | None,
        _forced_option(
            "Run --model in this process, with a fake drafter that has this acceptance length (mean tokens per step). "
            "May be repeated."
        ),
    ] = None,
    forced_depth: Annotated[int, _forced_option("The fake drafter's draft tokens per step.", min=1, max=MAX_DEPTH)] = 7,
    draft_ms: Annotated[
        float, _forced_option("Milliseconds that the fake drafter takes per step.", min=0, max=_MAX_DRAFT_MS)
    ] = 0.0,
    config: Annotated[Path | None, _forced_option("A YAML file of engine settings, as `raydec serve` takes.")] = None,
) -> None:
    """Measure any OpenAI-compatible server, or compare several in alternating rounds."""
    from rich.console import Console

    from raydec.bench import report
    from raydec.bench.rounds import Contender, run_open_loop_rounds, run_rounds
    from raydec.bench.workloads import BUILT_IN_PROMPTS, read_workloads, select_workloads

    check_outputs(json_path, chart=chart)
    _check_rates(rate or [], seconds, bool(concurrency or forced_acceptance or requests_per_stream > 1))
    goals_ms = {"first_token_seconds": goal_ttft_ms, "seconds_per_token": goal_tpot_ms, "gap_seconds": goal_gap_ms}
    limits = {name: milliseconds / 1000 for name, milliseconds in goals_ms.items() if milliseconds}
    goal = report.LatencyGoal(**limits) if limits else None
    contenders: Sequence[Contender]
    servers = []
    workloads = select_workloads(read_workloads(prompts or BUILT_IN_PROMPTS), workload or [])
    if forced_acceptance:
        from raydec.bench.forced import forced_contenders

        settings = merge_settings(EngineSettings, config, {"model": model})
        if url or max_depth or body != "{}" or settings.num_ranks != 1:
            raise SetupError(
                "--forced-acceptance decodes greedily on one rank in this process, so it takes no --url, --max-depth "
                "or --body, and no tp or pp above 1"
            )
        contenders = forced_contenders(settings, forced_acceptance, forced_depth, draft_ms)
        method = f"FORCED ACCEPTANCE, not a real drafter: depth {forced_depth}, {draft_ms:g} ms of drafting per step"
    else:
        servers = _remote_contenders(url or [_DEFAULT_URL], max_depth or [], model, api_key, _parse_body(body))
        contenders = servers
        method = f"Measured through HTTP: rounds {rounds}, answers of up to {max_tokens} tokens"

    if rate:
        measuring = run_open_loop_rounds(servers, workloads, rate, rounds, max_tokens, seconds)
    else:
        measuring = run_rounds(contenders, workloads, concurrency or [1], rounds, max_tokens, requests_per_stream)
    measurements = []
    try:
        for measurement in measuring:
            measurements.append(measurement)
            load = f"at {measurement.rate:g}/s" if measurement.rate else f"x{measurement.streams}"
            print_status(f"{measurement.workload} {load} on {measurement.contender}")
    except (SetupError, KeyboardInterrupt):
        method += " (cut short)"
        raise
    finally:  # whatever was measured is reported, even after a failure or Ctrl-C
        if cells := report.summarize(measurements, goal):
            Console().print(report.build_table(cells, method))
            if servers or goal:
                Console().print(report.build_latency_table(cells))
            if json_path:
                report.write_json(cells, method, json_path)
            if chart:
                report.write_chart(cells, method, chart)
