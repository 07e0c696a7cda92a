"""The `raydec plan` command."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from raydec.cli import planning
from raydec.cli.options import ConfigOption, with_setting_flags
from raydec.cli.outputs import check_outputs
from raydec.cli.progress import print_status
from raydec.core.errors import SetupError
from raydec.core.settings import ServeSettings

_MAX_STREAMS = 4096
_MAX_FLEET_STREAMS = 1_000_000


def _load_option(help_text: str, **limits: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Load", **limits)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise SetupError(f"can't write {path}: {error.strerror}") from error
    print_status(f"Wrote {path}")


@with_setting_flags(ServeSettings, only=planning.ENGINE_FLAGS)
def plan(
    model: planning.ModelArgument = None,
    gpu: planning.GpuOption = "b200",
    tp: planning.TpOption = None,
    drafter: planning.DrafterOption = None,
    streams: Annotated[
        int | None, _load_option("Requests that the whole fleet decodes at once.", min=1, max=_MAX_FLEET_STREAMS)
    ] = None,
    batch: Annotated[
        int,
        _load_option(
            "Requests that one replica decodes at once. Without --tp they may be split, as --streams are.",
            min=1,
            max=_MAX_STREAMS,
        ),
    ] = 1,
    context: Annotated[
        int | None, _load_option("Tokens per request, prompt and output together. Default: 4096.", min=1)
    ] = None,
    acceptance: Annotated[
        float, _load_option("The probability that a draft token is accepted, given that those before it were.")
    ] = 0.8,
    price: planning.PriceOption = None,
    assume: planning.AssumeOption = None,
    as_json: planning.JsonOption = False,
    html: Annotated[
        Path | None, typer.Option(help="Also write an interactive version of the plan to this HTML file.")
    ] = None,
    helm_values: Annotated[
        Path | None, typer.Option(help="Also write the planned settings to this file, as values for the Helm chart.")
    ] = None,
    config: ConfigOption = None,
    **flags: Any,
) -> None:
    """Predict from a model's config whether it fits on a GPU, and how fast it runs.

    Without --tp, it compares layouts, and recommends the cheapest fleet for the load.
    """
    from raydec.planner.configs import read_planned_model
    from raydec.planner.estimate import DEFAULT_LOAD, SteadyLoad
    from raydec.planner.helm import helm_values_text
    from raydec.planner.page import page_data, standalone_page
    from raydec.planner.planned_model import ASSUMED_DRAFTER
    from raydec.planner.report import plan_report
    from raydec.planner.tables import plan_tables

    planning.check_range("--acceptance", acceptance, 0, 1)
    planning.check_range("--price", price, 0, planning.MAX_FLAG_VALUE)
    check_outputs(html, helm_values)
    flags |= {"model": model, "tp": tp, "drafter": drafter}
    settings, explicit_keys = planning.read_settings(config, flags, default_drafter=ASSUMED_DRAFTER)
    planning.check_range("max_running", settings.max_running, 1, _MAX_STREAMS)
    if streams and batch > 1:
        raise SetupError("give --streams or --batch, not both")
    if batch > min(settings.max_running, settings.max_batch_tokens):
        raise SetupError(f"a batch of {batch} needs --max-running and --max-batch-tokens of at least {batch}")

    assumptions = planning.read_assumptions(gpu, assume, settings.threads)
    planned_model = read_planned_model(settings, assumptions.draft_layers)
    if context and context > planned_model.max_context:
        raise SetupError(f"a context of {context} is past the limit of {planned_model.max_context} tokens")
    load = SteadyLoad(streams or batch, context or min(DEFAULT_LOAD.context, planned_model.max_context), acceptance)
    is_fleet_load = bool(streams) or (batch > 1 and "tp" not in explicit_keys and assumptions.on_gpu)
    layout, candidates = planning.choose_layout(planned_model, assumptions, load, explicit_keys, is_fleet_load)

    report = plan_report(layout, candidates, load, price, is_fleet_load)
    load = load._replace(batch=report["batch"])
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        planning.print_tables(plan_tables(report))
    if html:
        _write(html, standalone_page(page_data(planned_model, assumptions, load, price, layout)))
    if helm_values:
        _write(helm_values, helm_values_text(layout, load, explicit_keys, report["replicas"]))
