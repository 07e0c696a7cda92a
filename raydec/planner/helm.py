"""A plan as values for the chart in helm/raydec."""

import math
from pathlib import Path

import yaml

from raydec.core.errors import SetupError
from raydec.models.sharding import Shard
from raydec.models.sizes import weight_bytes
from raydec.planner.assumptions import GPUS
from raydec.planner.estimate import LayoutEstimate, Load
from raydec.planner.planned_model import ASSUMED_DRAFTER

_THE_CHARTS_OWN = {"host", "address", "router_resource", "api_key"}
_CACHE_HEADROOM = 1.15  # for what a checkpoint holds besides the language model, and for compiled kernels


def _scalar(value: object) -> str:
    """Text is always quoted: Helm's parser takes more bare words for truths and numbers than PyYAML's does."""
    if isinstance(value, str):
        return yaml.safe_dump(value, default_style='"', width=math.inf).strip()
    return str(value).lower()


def helm_values_text(layout: LayoutEstimate, load: Load, stated: set[str]) -> str:
    """The settings that were `stated`, and those that follow from the plan."""
    settings, assumed, subject = layout.settings, layout.assumed, layout.subject
    if not layout.holds(load):
        raise SetupError("no Helm values were written, since the load doesn't fit")
    values = {name: value for name, value in vars(settings).items() if name in stated - _THE_CHARTS_OWN}
    values |= {"tp": settings.tp, "pp": settings.pp, "max_running": layout.running(load.context)}
    values |= {"max_model_len": layout.longest_context(load.context), "drafter": settings.drafter}
    notes = {}
    if settings.drafter == ASSUMED_DRAFTER:
        values["drafter"], notes["drafter"] = "ngram", "the plan assumed a block drafter: name yours here"
    if Path(settings.model).expanduser().exists():
        notes["model"] = "a local path: name the hub id, or a folder that the pods mount"
    stored = weight_bytes(subject.stored, Shard()) + max(room.drafter for room in layout.memory.rooms)
    kind = assumed.name if assumed.name in GPUS else "other" if assumed.on_gpu else "none"
    lines = [
        f"# Written by raydec plan. Predicted to hold {values['max_running']} streams of {load.context} tokens.",
        *(f"{key}: {_scalar(value)}" + (f"  # {notes[key]}" if key in notes else "") for key, value in values.items()),
        *("gpu:", f"  type: {kind}"),
        *([f"  perNode: {assumed.host_gpus}"] if assumed.on_gpu else []),
        *("cache:", f"  size: {math.ceil(_CACHE_HEADROOM * stored / 2**30) + 1}Gi"),
    ]
    return "\n".join(lines) + "\n"
