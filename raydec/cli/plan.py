"""raydec plan"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from raydec.cli import planning
from raydec.cli.options import ConfigOption, with_flags
from raydec.cli.outputs import check_outputs
from raydec.cli.progress import say
from raydec.core.errors import SetupError
from raydec.core.settings import ServeSettings

_MOST_STREAMS = 4096


def _load_option(about: str, **limits: Any) -> Any:
    return typer.Option(help=about, rich_help_panel="Load", **limits)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise SetupError(f"can't write {path}: {error.strerror}") from error
    say(f"Wrote {path}")


@with_flags(ServeSettings, only=planning.ENGINE_FLAGS)
def plan(
    model: planning.ModelArgument = None,
    gpu: planning.GpuOption = "b200",
    tp: planning.TpOption = None,
    drafter: planning.DrafterOption = None,
    batch: Annotated[int, _load_option("Streams that decode at once in a replica.", min=1, max=_MOST_STREAMS)] = 1,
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
    from raydec.planner.configs import read_subject
    from raydec.planner.estimate import DEFAULT_LOAD, Load
    from raydec.planner.helm import helm_values_text
    from raydec.planner.page import page_data, standalone_page
    from raydec.planner.planned_model import ASSUMED_DRAFTER
    from raydec.planner.report import plan_report
    from raydec.planner.tables import plan_tables

    planning.check_range("--acceptance", acceptance, 0, 1)
    planning.check_range("--price", price, 0, 1e9)
    check_outputs(html, helm_values)
    given = planning.read_settings(config, flags | {"model": model, "tp": tp, "drafter": drafter}, ASSUMED_DRAFTER)
    planning.check_range("max_running", given.settings.max_running, 1, _MOST_STREAMS)
    if batch > min(given.settings.max_running, given.settings.max_batch_tokens):
        raise SetupError(f"a batch of {batch} needs --max-running and --max-batch-tokens of at least that")
    assumed = planning.read_assumptions(gpu, assume, given.settings.threads)
    subject = read_subject(given.settings, assumed.draft_layers)
    if context and context > subject.longest:
        raise SetupError(f"a context of {context} is past the limit of {subject.longest} tokens")
    load = Load(batch, context or min(DEFAULT_LOAD.context, subject.longest), acceptance)
    layout, compared = planning.choose_layout(subject, assumed, load, given)
    report = plan_report(layout, compared, load, price)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        planning.show(plan_tables(report))
    if html:
        _write(html, standalone_page(page_data(subject, assumed, load, price, layout)))
    if helm_values:
        _write(helm_values, helm_values_text(layout, load, given.stated))
