"""Writes a plan as a values file for the Helm chart in helm/raydec."""

import math
from pathlib import Path

import yaml

from raydec.core.errors import SetupError
from raydec.models.sharding import Shard
from raydec.models.sizes import weight_bytes
from raydec.planner.assumptions import GPUS, Assumptions
from raydec.planner.estimate import LayoutEstimate, SteadyLoad
from raydec.planner.planned_model import ASSUMED_DRAFTER

_SETTINGS_THE_CHART_CONTROLS = {"host", "address", "router_resource", "api_key"}
# The cache volume is this many times the weights, for a checkpoint's other tensors and for compiled kernels.
_CACHE_VOLUME_FACTOR = 1.15


def _yaml_scalar(value: object) -> str:
    """Formats one value. Strings are always quoted: Helm reads more bare words as booleans or numbers than PyYAML."""
    if isinstance(value, str):
        return yaml.safe_dump(value, default_style='"', width=math.inf).strip()
    return str(value).lower()


def _gpu_lines(assumptions: Assumptions) -> list[str]:
    if assumptions.name in GPUS:
        gpu_type = assumptions.name
    elif assumptions.on_gpu:
        gpu_type = "other"
    else:
        gpu_type = "none"
    lines = ["gpu:", f"  type: {gpu_type}"]
    if assumptions.on_gpu:
        lines.append(f"  perNode: {assumptions.host_gpus}")
    return lines


def _cache_volume_gib(layout: LayoutEstimate) -> int:
    """Sizes the volume that holds the downloaded checkpoints of the target and the drafter."""
    drafter_bytes = max(device.drafter_weight_bytes for device in layout.memory.devices)
    checkpoint_bytes = weight_bytes(layout.model.checkpoint_spec, Shard()) + drafter_bytes
    return math.ceil(_CACHE_VOLUME_FACTOR * checkpoint_bytes / 2**30) + 1


def helm_values_text(layout: LayoutEstimate, load: SteadyLoad, explicit_keys: set[str], num_replicas: int = 1) -> str:
    """Returns YAML with the settings that the user gave (`explicit_keys`), and those that follow from the plan."""
    if not layout.fits(load):
        raise SetupError("no Helm values were written, since the load doesn't fit")
    settings = layout.settings
    copied_keys = explicit_keys - _SETTINGS_THE_CHART_CONTROLS
    values = {key: value for key, value in vars(settings).items() if key in copied_keys}
    values |= {
        "tp": settings.tp,
        "pp": settings.pp,
        "max_running": layout.max_running(load.context),
        "max_model_len": layout.max_context(load.context),
        "drafter": settings.drafter,
    }
    if num_replicas > 1:
        values |= {"min_replicas": num_replicas, "max_replicas": max(num_replicas, values.get("max_replicas") or 0)}
    comments = {}
    if settings.drafter == ASSUMED_DRAFTER:
        values["drafter"] = "ngram"
        comments["drafter"] = "the plan assumed a block drafter: name yours here"
    if Path(settings.model).expanduser().exists():
        comments["model"] = "a local path: name the hub id, or a folder that the pods mount"

    lines = [f"# Written by raydec plan. Predicted to hold {values['max_running']} streams of {load.context} tokens."]
    for key, value in values.items():
        comment = f"  # {comments[key]}" if key in comments else ""
        lines.append(f"{key}: {_yaml_scalar(value)}{comment}")
    lines += _gpu_lines(layout.assumptions)
    lines += ["cache:", f"  size: {_cache_volume_gib(layout)}Gi"]
    return "\n".join(lines) + "\n"
