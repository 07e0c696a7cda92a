"""What `raydec plan` and `raydec simulate` share: their flags, and the model on its devices."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from raydec.cli.config_file import read_config_file
from raydec.cli.progress import say
from raydec.core.errors import SetupError
from raydec.core.settings import ServeSettings
from raydec.planner.assumptions import GPUS, Assumptions, own_device
from raydec.planner.figures import parse_figures

if TYPE_CHECKING:
    from raydec.planner.estimate import LayoutEstimate, Load
    from raydec.planner.planned_model import PlannedModel

# The settings that change a prediction.
ENGINE_FLAGS = (
    *("revision", "pp", "expert_parallel", "quantize", "draft_context", "depth", "max_depth", "max_model_len"),
    *("kv_cache_tokens", "kv_cache_dtype", "resident_tokens", "max_batch_tokens", "max_running", "threads"),
)
_DEVICES = f"{', '.join(GPUS)}, cpu (this machine, measured), or custom (your own figures, from --assume)"

ModelArgument = Annotated[str | None, typer.Argument(help="A hub id, a folder, or a config.json under any name.")]
GpuOption = Annotated[str, typer.Option(help=f"{_DEVICES}.")]
TpOption = Annotated[
    str | None, typer.Option(metavar="N", help="Tensor-parallel ranks a stage. By default, the recommended number.")
]
DrafterOption = Annotated[
    str | None,
    typer.Option(help="As for serve, or block: an assumed block drafter, which is the default without --config."),
]
PriceOption = Annotated[float | None, typer.Option(help="Of one device for an hour, in any currency.")]
AssumeOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="Change a printed assumption. May be repeated.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]


class Given(NamedTuple):
    settings: ServeSettings
    stated: set[str]  # the settings that a flag or the file named


def check_range(flag: str, value: float | None, low: float, high: float) -> None:
    """typer's own ranges let NaN through."""
    if value is not None and not low <= value <= high:
        raise SetupError(f"{flag} must be from {low:g} to {high:g}, not {value:g}")


def read_settings(config: Path | None, flags: dict[str, Any], drafter: str) -> Given:
    """`drafter` is the default, unless a config describes a real deployment."""
    values = read_config_file(config) if config else {}
    values |= {name: value for name, value in flags.items() if value is not None}
    return Given(ServeSettings.from_mapping(values if config else {"drafter": drafter} | values), set(values))


def read_assumptions(gpu: str, assume: list[str] | None, threads: int | None) -> Assumptions:
    name, changes = re.sub(r"[\s_-]", "", gpu.lower()), parse_figures(Assumptions, assume or [])
    if name == "custom":
        return own_device(name, changes)
    if name == "cpu":
        from raydec.planner.probe import measure_cpu

        say("Measuring this machine")
        return replace(measure_cpu(threads), **changes)
    if name not in GPUS:
        raise SetupError(f"--gpu must be {_DEVICES}, not {gpu!r:.80}")
    return replace(GPUS[name], **changes)


def choose_layout(
    subject: "PlannedModel", assumed: Assumptions, load: "Load", given: Given
) -> tuple["LayoutEstimate", list["LayoutEstimate"]]:
    """The layout, and those that it was chosen from. Where none holds the load, it is the largest."""
    from raydec.planner.estimate import LayoutEstimate, compare_layouts, recommend

    if not assumed.on_gpu and subject.settings.ranks > 1:
        raise SetupError("--gpu cpu measures this machine for one rank, so it takes no tp or pp above 1")
    if "tp" in given.stated:
        return LayoutEstimate(subject, assumed), []
    compared = compare_layouts(subject, assumed, load, more_stages="pp" not in given.stated)
    return recommend(compared, load) or compared[-1], compared


def show(parts: Iterable[Any]) -> None:
    from rich.console import Console

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    for part in parts:
        console.print(part)
