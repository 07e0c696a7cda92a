"""The interactive roofline: its data, and the page as one file that needs no server."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from raydec.core.request import DEFAULT_DRAFTER
from raydec.core.settings import EngineSettings
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.planner.assumptions import FIGURES, GPUS, Assumptions
from raydec.planner.catalog import CATALOG
from raydec.planner.estimate import DEFAULT_LOAD, LayoutEstimate, Load, compare_layouts, recommend
from raydec.planner.planned_model import ASSUMED_DRAFTER, DrafterShape, PlannedModel, assumed_drafter, describe_drafter
from raydec.planner.report import RULE_HOLDS

_CONSOLE = Path(__file__).parents[1] / "console"
_SCRIPTS = ("dom.js", "roofline.js", "charts.js", "roofline-view.js")  # each after those that it imports
_OF_THE_MODEL = ("depth_exponent", "width_exponent", "draft_layers")  # a change to these holds on every device


def _layout(layout: LayoutEstimate, chosen: bool) -> dict[str, Any]:
    roofline = asdict(layout.roofline)
    del roofline["assumed"]
    return roofline | {
        "memory": asdict(layout.memory),
        "kv_cache_tokens": layout.settings.kv_cache_tokens,
        "deepest": [layout.deepest(batch) for batch in range(1, layout.most_running + 1)],
        "chosen": chosen,
    }


def _model(
    subject: PlannedModel, gpus: list[Assumptions], load: Load, given: LayoutEstimate | None = None
) -> dict[str, Any]:
    load, layouts, settings = load._replace(context=min(load.context, subject.longest)), {}, subject.settings
    for gpu in gpus:
        compared = compare_layouts(subject, gpu, load)
        chosen = given if given and given.assumed == gpu else recommend(compared, load) or compared[-1]
        by_size = {(each.settings.pp, each.settings.tp): each for each in (*compared, chosen)}
        layouts[gpu.name] = [_layout(each, each is chosen) for _, each in sorted(by_size.items())]
    return {
        "name": settings.model,
        "drafter": describe_drafter(settings.drafter),
        "depth": None if settings.depth == "auto" else settings.depth,
        "longest": subject.longest,
        "layouts": layouts,
    }


def page_data(
    subject: PlannedModel,
    assumed: Assumptions = GPUS["b200"],
    load: Load = DEFAULT_LOAD,
    price: float | None = None,
    layout: LayoutEstimate | None = None,
) -> dict[str, Any]:
    """The page opens on these. The catalog's models and the other GPUs follow."""
    shared = {name: getattr(assumed, name) for name in _OF_THE_MODEL}
    gpus = [assumed, *(replace(gpu, **shared) for gpu in GPUS.values() if gpu.name != assumed.name)]
    models = [_model(subject, gpus, load, layout)]
    for name, spec in CATALOG.items():
        settings = EngineSettings(model=name, drafter=ASSUMED_DRAFTER)
        drafter = assumed_drafter(spec, assumed.draft_layers, settings.draft_context)
        models.append(_model(PlannedModel(settings, spec, drafter), gpus, load))
    return {
        "models": models,
        "gpus": [asdict(gpu) for gpu in gpus],
        "figures": {name: dict(figure.metadata) for name, figure in FIGURES.items()},
        "load": load._asdict(),
        "price": price,
        "rule_holds": RULE_HOLDS,
    }


def served_page_data(resolved: ResolvedConfig, name: str) -> dict[str, Any]:
    """For a running server's model, and its default drafter."""
    drafter = resolved.draft_models.get(DEFAULT_DRAFTER)
    shape = DrafterShape.of(drafter.spec, drafter.learned) if drafter else None
    subject = PlannedModel(replace(resolved.settings, model=name), resolved.target.spec, shape)
    return page_data(subject, load=DEFAULT_LOAD._replace(context=min(DEFAULT_LOAD.context, subject.longest)))


def standalone_page(data: dict[str, Any]) -> str:
    scripts = "\n".join((_CONSOLE / name).read_text("utf-8") for name in _SCRIPTS)
    pieces = {
        "STYLE": (_CONSOLE / "console.css").read_text("utf-8"),
        "SCRIPTS": re.sub(r"^import .*\n", "", scripts, flags=re.MULTILINE),
        "DATA": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # so that no name can end the script
    }
    template = (_CONSOLE / "standalone.html").read_text("utf-8")
    return re.sub(r"/\* (STYLE|SCRIPTS|DATA) \*/", lambda match: pieces[match[1]], template)
