"""Builds the data of the interactive roofline page, and bundles the page into one HTML file that needs no server.

The data is served at /console/roofline.json. Its keys are spelled out here, since raydec/console/roofline.js and
roofline-view.js read them by name.
"""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path

from raydec.core.request import DEFAULT_DRAFTER
from raydec.core.settings import EngineSettings
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.planner.assumptions import ASSUMPTION_FIELDS, GPUS, Assumptions
from raydec.planner.catalog import CATALOG
from raydec.planner.estimate import DEFAULT_LOAD, LayoutEstimate, SteadyLoad, candidate_layouts, recommend_layout
from raydec.planner.memory import ReplicaMemory
from raydec.planner.planned_model import ASSUMED_DRAFTER, DrafterShape, PlannedModel, assumed_drafter, describe_drafter
from raydec.planner.report import NEAR_IDEAL_FRACTION, JsonObject
from raydec.planner.roofline import ForwardPassCost

_CONSOLE_FOLDER = Path(__file__).parents[1] / "console"
_SCRIPTS = ("dom.js", "roofline.js", "charts.js", "roofline-view.js")  # each comes after those that it imports
# These assumptions describe the model, not the device, so the user's values apply to every GPU on the page.
_MODEL_ASSUMPTIONS = ("depth_exponent", "width_exponent", "draft_layers")


def _pass_data(cost: ForwardPassCost) -> JsonObject:
    work = cost.work
    return {
        "work": {
            "dense_bytes": work.dense_bytes,
            "dense_flops": work.dense_flops,
            "head_bytes": work.head_bytes,
            "head_flops": work.head_flops,
            "experts": work.experts,
            "top_k": work.top_k,
            "expert_bytes": work.expert_bytes,
            "expert_flops": work.expert_flops,
            "caches": [{"window": cache.window, "bytes": cache.bytes, "flops": cache.flops} for cache in work.caches],
            "recurrent_bytes": work.recurrent_bytes,
            "recurrent_flops": work.recurrent_flops,
        },
        "kernels": cost.num_kernels,
        "layers": cost.num_layers,
        "row_bytes": cost.residual_bytes_per_token,
        "logit_bytes": cost.logit_bytes_per_row,
        "tp": cost.tp,
        "pp": cost.pp,
    }


def _memory_data(memory: ReplicaMemory) -> JsonObject:
    devices = [
        {
            "weights": device.target_weight_bytes,
            "drafter": device.drafter_weight_bytes,
            "free": device.free_bytes,
            "stream": device.bytes_per_stream,
            "token": device.bytes_per_token,
        }
        for device in memory.devices
    ]
    return {"rooms": devices, "kv_bytes": memory.target_kv_bytes_per_token, "least_cache": memory.min_cache_tokens}


def _layout_data(layout: LayoutEstimate, chosen: bool) -> JsonObject:
    roofline = layout.roofline
    return {
        "target": _pass_data(roofline.target),
        "drafter": _pass_data(roofline.drafter) if roofline.drafter else None,
        "block": roofline.draft_block_size,
        "memory": _memory_data(layout.memory),
        "kv_cache_tokens": layout.settings.kv_cache_tokens,
        "deepest": [layout.max_depth(batch) for batch in range(1, layout.max_batch + 1)],
        "chosen": chosen,
    }


def _model_data(
    model: PlannedModel, gpus: list[Assumptions], load: SteadyLoad, given_layout: LayoutEstimate | None = None
) -> JsonObject:
    """Describes a model's layouts on each GPU. `given_layout` is preselected on its own GPU."""
    load = load._replace(context=min(load.context, model.max_context))
    layouts_by_gpu = {}
    for gpu in gpus:
        candidates = candidate_layouts(model, gpu, load)
        if given_layout and given_layout.assumptions == gpu:
            chosen = given_layout
        else:
            chosen = recommend_layout(candidates, load)
        by_size = {(layout.settings.pp, layout.settings.tp): layout for layout in (*candidates, chosen)}
        layouts_by_gpu[gpu.name] = [_layout_data(layout, layout is chosen) for _, layout in sorted(by_size.items())]
    return {
        "name": model.settings.model,
        "drafter": describe_drafter(model.settings.drafter),
        "depth": None if model.settings.depth == "auto" else model.settings.depth,
        "longest": model.max_context,
        "layouts": layouts_by_gpu,
    }


def page_data(
    model: PlannedModel,
    assumptions: Assumptions = GPUS["b200"],
    load: SteadyLoad = DEFAULT_LOAD,
    price: float | None = None,
    layout: LayoutEstimate | None = None,
) -> JsonObject:
    """Returns the data of a page that opens on these arguments, and also offers the catalog and the other GPUs."""
    model_assumptions = {name: getattr(assumptions, name) for name in _MODEL_ASSUMPTIONS}
    other_gpus = [replace(gpu, **model_assumptions) for gpu in GPUS.values() if gpu.name != assumptions.name]
    gpus = [assumptions, *other_gpus]
    models = [_model_data(model, gpus, load, layout)]
    for name, spec in CATALOG.items():
        settings = EngineSettings(model=name, drafter=ASSUMED_DRAFTER)
        drafter = assumed_drafter(spec, assumptions.draft_layers, settings.draft_context)
        models.append(_model_data(PlannedModel(settings, spec, drafter), gpus, load))
    return {
        "models": models,
        "gpus": [asdict(gpu) for gpu in gpus],
        "figures": {name: dict(field.metadata) for name, field in ASSUMPTION_FIELDS.items()},
        "load": load._asdict(),
        "price": price,
        "rule_holds": NEAR_IDEAL_FRACTION,
    }


def served_page_data(resolved: ResolvedConfig, name: str) -> JsonObject:
    """Returns the page's data for a running server's model, shown as `name`, with its default drafter."""
    drafter = resolved.model_drafters.get(DEFAULT_DRAFTER)
    shape = DrafterShape.of(drafter.spec, drafter.learned) if drafter else None
    model = PlannedModel(replace(resolved.settings, model=name), resolved.target.spec, shape)
    load = DEFAULT_LOAD._replace(context=min(DEFAULT_LOAD.context, model.max_context))
    return page_data(model, load=load)


def standalone_page(data: JsonObject) -> str:
    """Returns the roofline page as one HTML document, with its style, scripts and data inlined."""
    scripts = "\n".join((_CONSOLE_FOLDER / name).read_text("utf-8") for name in _SCRIPTS)
    replacements = {
        "STYLE": (_CONSOLE_FOLDER / "console.css").read_text("utf-8"),
        "SCRIPTS": re.sub(r"^import .*\n", "", scripts, flags=re.MULTILINE),
        # "<" is escaped, so that a model's name can't close the script element.
        "DATA": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    template = (_CONSOLE_FOLDER / "standalone.html").read_text("utf-8")
    return re.sub(r"/\* (STYLE|SCRIPTS|DATA) \*/", lambda match: replacements[match[1]], template)
