"""raydec bench"""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raydec.cli.options import merge_settings
from raydec.cli.outputs import check_outputs
from raydec.cli.progress import say
from raydec.core.errors import SetupError
from raydec.core.request import MAX_DEPTH
from raydec.core.settings import EngineSettings

if TYPE_CHECKING:
    from raydec.bench.rounds import Contender


def _forced_option(about: str, **limits: Any) -> Any:
    return typer.Option(help=about, rich_help_panel="Forced acceptance: no server, and no real drafter", **limits)


def _servers(urls: list[str], caps: list[int], model: str | None, key: str | None, body: str) -> list["Contender"]:
    from raydec.bench.remote import RemoteServer

    try:
        extra = json.loads(body)
    except ValueError:
        extra = None
    if not isinstance(extra, dict):
        raise SetupError(f"--body must be a JSON object, not {body!r}")
    servers: list[Contender] = []
    for given in urls:
        name, url = named.groups() if (named := re.fullmatch(r"([^=/]+)=(.+)", given)) else (given, given)
        servers.append(RemoteServer(name, url, model, key, extra))
        for cap in dict.fromkeys(caps):
            servers.append(
                RemoteServer(f"{name} depth<={cap}", url, model, key, extra | {"speculation": {"max_depth": cap}})
            )
    if len({server.name for server in servers}) < len(servers):
        raise SetupError("two servers have the same name; give each as NAME=URL")
    return servers


def bench(
    url: Annotated[
        list[str] | None, typer.Option(help="A server, as URL or NAME=URL. Repeat to compare. Default: 127.0.0.1:8000.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="By default, the first that each server lists.")] = None,
    workload: Annotated[
        list[str] | None, typer.Option(help="editing, code, maths, chat, mixed, or one in --prompts. May be repeated.")
    ] = None,
    prompts: Annotated[Path | None, typer.Option(help="Your own: text with one a line, JSON Lines or JSON.")] = None,
    concurrency: Annotated[list[int] | None, typer.Option(min=1, help="Streams at once. May be repeated.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each server, workload and concurrency.")] = 2,
    requests_per_stream: Annotated[int, typer.Option(min=1, help="In each turn.")] = 1,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    max_depth: Annotated[
        list[int] | None, typer.Option(min=0, help="Also run raydec with this depth cap; 0 is off. May be repeated.")
    ] = None,
    body: Annotated[str, typer.Option(help='JSON to add to each request, such as {"temperature": 0.7}.')] = "{}",
    api_key: Annotated[str | None, typer.Option(envvar="RAYDEC_API_KEY", help="Sent to every server.")] = None,
    json_path: Annotated[Path | None, typer.Option("--json", help="Write the report here too.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw it here: .png, .svg or .pdf.")] = None,
    forced_acceptance: Annotated[
        list[float] | None, _forced_option("Run --model here as if a drafter had this acceptance length. Repeatable.")
    ] = None,
    forced_depth: Annotated[int, _forced_option("Drafts a step.", min=1, max=MAX_DEPTH)] = 7,
    draft_ms: Annotated[float, _forced_option("The drafter's time a step.", min=0, max=60_000)] = 0.0,
    config: Annotated[Path | None, _forced_option("The engine's settings, as for `raydec serve`.")] = None,
) -> None:
    """Measure any OpenAI-compatible server, or compare several in alternating rounds."""
    from rich.console import Console

    from raydec.bench import report, workloads
    from raydec.bench.rounds import run_rounds

    check_outputs(json_path, chart=chart)
    chosen = workloads.select(workloads.read_workloads(prompts or workloads.BUILT_IN), workload or [])
    if forced_acceptance:
        from raydec.bench.forced import forced_contenders

        settings = merge_settings(EngineSettings, config, {"model": model})
        if url or max_depth or body != "{}" or settings.ranks != 1:
            raise SetupError(
                "forced acceptance runs one greedy rank here: it takes no --url, --max-depth, --body or tp"
            )
        contenders = forced_contenders(settings, forced_acceptance, forced_depth, draft_ms)
        method = f"FORCED ACCEPTANCE, not a real drafter: depth {forced_depth}, {draft_ms:g} ms of drafting a step"
    else:
        contenders = _servers(url or ["127.0.0.1:8000"], max_depth or [], model, api_key, body)
        method = f"Measured through HTTP: rounds {rounds}, answers of up to {max_tokens} tokens"
    turns = []
    try:
        for turn in run_rounds(contenders, chosen, concurrency or [1], rounds, max_tokens, requests_per_stream):
            turns.append(turn)
            say(f"{turn.workload} x{turn.streams} on {turn.contender}")
    except (SetupError, KeyboardInterrupt):
        method += " (cut short)"
        raise
    finally:  # what was measured is kept
        if cells := report.summarize(turns):
            Console().print(report.table(cells, method))
            if json_path:
                report.write_json(cells, method, json_path)
            if chart:
                report.write_chart(cells, method, chart)
