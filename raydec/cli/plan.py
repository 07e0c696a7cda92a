"""raydec plan"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from raydec.cli import planning
from raydec.cli.options import ConfigOption
from raydec.cli.progress import say
from raydec.core.errors import SetupError

_DEFAULT_CONTEXT = 4096


def _load_option(about: str, **limits: Any) -> Any:
    return typer.Option(help=about, rich_help_panel="Load", **limits)


@planning.with_planning_flags
def plan(
    model: planning.ModelArgument = None,
    gpu: planning.GpuOption = "b200",
    batch: Annotated[int, _load_option("Streams that decode at once in a replica.", min=1, max=4096)] = 1,
    context: Annotated[int | None, _load_option("Tokens that each holds. Default: 4096.", min=1)] = None,
    acceptance: Annotated[float, _load_option("Each draft's chance, once those before it are accepted.")] = 0.8,
    price: planning.PriceOption = None,
    assume: planning.AssumeOption = None,
    as_json: planning.JsonOption = False,
    html: Annotated[Path | None, typer.Option(help="Write the interactive roofline here, as one file.")] = None,
    helm_values: Annotated[Path | None, typer.Option(help="Write values for the Helm chart here.")] = None,
    config: ConfigOption = None,
    **flags: Any,
) -> None:
    """Predict whether a model fits, and how fast it runs, from its config. Without --tp, compare layouts."""
    planning.check_chance(acceptance)
    planning.check_price(price)
    settings, has_tp = planning.read_settings(config, flags | {"model": model})
    if batch > min(settings.max_running, settings.max_batch_tokens):
        raise SetupError(f"a batch of {batch} needs --max-running and --max-batch-tokens of at least that")
    assumed = planning.read_assumptions(gpu, assume, settings)
    from raydec.planner.configs import read_subject
    from raydec.planner.prediction import Load
    from raydec.planner.report import plan_report

    subject = read_subject(settings, assumed.draft_layers)
    longest = settings.max_model_len or subject.spec.max_positions
    if context and context > longest:
        raise SetupError(f"a context of {context} is past the limit of {longest} tokens")
    load = Load(batch, context or min(_DEFAULT_CONTEXT, longest), acceptance)
    layout, compared = planning.choose_layout(subject, assumed, load, has_tp)
    report = plan_report(layout, compared, load, price)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        from raydec.planner.tables import plan_tables

        planning.show(plan_tables(report))
    if html:
        from raydec.planner.page import page_data, standalone_page

        _write(html, standalone_page(page_data(layout, load, planning.all_gpus(assumed, assume), price)))
    if helm_values:
        from raydec.planner.helm import helm_values_text

        _write(helm_values, helm_values_text(layout, load))


def _write(path: Path, text: str) -> None:
    try:
        path.expanduser().write_text(text, "utf-8")
    except OSError as error:
        raise SetupError(f"can't write {path}: {error.strerror}") from error
    say(f"Wrote {path}")
