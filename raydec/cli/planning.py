"""The flags and setup that `raydec plan` and `raydec simulate` share.

Most of the planner is imported inside functions, here and in those commands, so that `--help` stays fast.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from raydec.cli.config_file import read_config_file
from raydec.cli.progress import print_status
from raydec.core.errors import SetupError
from raydec.core.settings import ServeSettings
from raydec.planner.assumptions import GPUS, Assumptions, custom_device
from raydec.planner.overrides import parse_overrides

if TYPE_CHECKING:
    from raydec.planner.estimate import LayoutEstimate, SteadyLoad
    from raydec.planner.planned_model import PlannedModel

# The engine settings that affect a prediction. Both commands have a flag for each.
ENGINE_FLAGS = (
    "revision",
    "pp",
    "expert_parallel",
    "decode_context_parallel",
    "drafter_tp",
    "quantize",
    "draft_context",
    "depth",
    "max_depth",
    "max_model_len",
    "kv_cache_tokens",
    "kv_cache_dtype",
    "resident_tokens",
    "max_batch_tokens",
    "max_running",
    "threads",
)
MAX_FLAG_VALUE = 1e9  # for numeric flags with no natural limit
_DEVICE_CHOICES = f"{', '.join(GPUS)}, cpu (measures this machine), or custom (described with --assume)"
_MIN_PIPED_COLUMNS = 120  # so that tables don't wrap when the output is not a terminal

ModelArgument = Annotated[
    str | None,
    typer.Argument(help="A Hugging Face model id, a folder, or a copy of a config.json. No weights are read."),
]
GpuOption = Annotated[str, typer.Option(help=f"The device to predict for: {_DEVICE_CHOICES}.")]
TpOption = Annotated[
    str | None,
    typer.Option(
        metavar="N",
        help="Tensor-parallel size. Default: the cheapest for the load, or with none the best at full load.",
    ),
]
DrafterOption = Annotated[
    str | None,
    typer.Option(
        help="Any drafter that `raydec serve` takes, or `block` to assume a DFlash-style drafter that isn't trained "
        "yet. Default: block, unless --config is given."
    ),
]
PriceOption = Annotated[
    float | None, typer.Option(help="The price of one device for an hour, in any currency. Adds costs to the report.")
]
AssumeOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE", help="Override one of the assumptions listed at the end of the report. May be repeated."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]


class UserSettings(NamedTuple):
    """The settings to plan for, and which of them the user gave."""

    settings: ServeSettings
    explicit_keys: set[str]  # those set by a flag or the config file, rather than by default


def check_range(flag: str, value: float | None, low: float, high: float) -> None:
    """Raises SetupError if a given value is out of range. Unlike typer's own range check, it also rejects NaN."""
    if value is not None and not low <= value <= high:
        raise SetupError(f"{flag} must be from {low:g} to {high:g}, not {value:g}")


def read_settings(config: Path | None, flags: dict[str, Any], default_drafter: str) -> UserSettings:
    """Merges the flags over the config file.

    `default_drafter` applies only without a config file. A file describes a real deployment, so it keeps the
    server's own default.
    """
    values = read_config_file(config) if config else {}
    values |= {name: value for name, value in flags.items() if value is not None}
    defaults = {} if config else {"drafter": default_drafter}
    return UserSettings(ServeSettings.from_mapping(defaults | values), explicit_keys=set(values))


def read_assumptions(gpu: str, assume: list[str] | None, threads: int | None) -> Assumptions:
    """Returns the assumptions for the device that `--gpu` names, with the `--assume` overrides applied."""
    name = re.sub(r"[\s_-]", "", gpu.lower())
    overrides = parse_overrides(Assumptions, assume or [])
    if name == "custom":
        return custom_device(name, overrides)
    if name == "cpu":
        from raydec.planner.probe import measure_cpu

        print_status("Measuring this machine")
        return replace(measure_cpu(threads), **overrides)
    if name not in GPUS:
        raise SetupError(f"--gpu must be {_DEVICE_CHOICES}, not {gpu!r:.80}")
    return replace(GPUS[name], **overrides)


def choose_layout(
    model: "PlannedModel",
    assumptions: Assumptions,
    load: "SteadyLoad",
    explicit_keys: set[str],
    is_fleet_load: bool = False,
) -> tuple["LayoutEstimate", list["LayoutEstimate"]]:
    """Returns the layout to report on, and the candidates that it was chosen from: none, if the user set `tp`."""
    from raydec.planner.estimate import LayoutEstimate, candidate_layouts, cheapest_layout, recommend_layout

    if not assumptions.on_gpu and model.settings.num_ranks > 1:
        raise SetupError("--gpu cpu measures this machine for one rank, so it takes no tp or pp above 1")
    if "tp" in explicit_keys:
        return LayoutEstimate(model, assumptions), []
    most_per_replica = load._replace(batch=min(load.batch, model.settings.max_running))
    candidates = candidate_layouts(model, assumptions, most_per_replica, add_stages="pp" not in explicit_keys)
    return (cheapest_layout if is_fleet_load else recommend_layout)(candidates, load), candidates


def print_tables(renderables: Iterable[Any]) -> None:
    from rich.console import Console

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, _MIN_PIPED_COLUMNS)
    for renderable in renderables:
        console.print(renderable)
