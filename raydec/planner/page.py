"""The interactive roofline: its data, and the page as one file that needs no server."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raydec.core.settings import EngineSettings
from raydec.planner.assumptions import FIGURES, GPUS, Assumptions
from raydec.planner.catalog import CATALOG
from raydec.planner.prediction import Load, Prediction, compare_layouts, recommend
from raydec.planner.report import RULE_HOLDS
from raydec.planner.subject import ASSUMED_DRAFTER, Subject, assumed_drafter

PAGE_VERSION = 1
CONSOLE = Path(__file__).parents[1] / "console"
DEFAULT_LOAD = Load(batch=1, context=4096, acceptance=0.8)
_SCRIPTS = ("dom.js", "roofline.js", "roofline-chart.js", "roofline-view.js")  # each after those that it imports


def _layout(layout: Prediction, load: Load, chosen: bool) -> dict[str, Any]:
    settings, roofline = layout.settings, asdict(layout.roofline)
    del roofline["assumed"]
    return roofline | {
        "rooms": [asdict(room) for room in layout.memory.rooms],
        "kv_cache_tokens": settings.kv_cache_tokens,
        "deepest": [layout.deepest(batch) for batch in range(1, max(layout.most_running, load.batch) + 1)],
        "chosen": chosen,
    }


def _model(subject: Subject, gpus: list[Assumptions], load: Load, given: Prediction | None = None) -> dict[str, Any]:
    longest = subject.settings.max_model_len or subject.spec.max_positions
    load, layouts = load._replace(context=min(load.context, longest)), {}
    for gpu in gpus:
        compared = compare_layouts(subject, gpu, load)
        chosen = given if given and given.assumed == gpu else recommend(compared, load) or compared[-1]
        by_size = {(each.settings.pp, each.settings.tp): each for each in (*compared, chosen)}
        layouts[gpu.name] = [_layout(each, load, each is chosen) for _, each in sorted(by_size.items())]
    settings = subject.settings
    drafter = "an assumed block drafter" if settings.drafter == ASSUMED_DRAFTER else f"drafter {settings.drafter}"
    depth = None if settings.depth == "auto" else settings.depth
    return {"name": settings.model, "drafter": drafter, "depth": depth, "longest": longest, "layouts": layouts}


def page_data(
    planned: Prediction | None = None,
    load: Load = DEFAULT_LOAD,
    gpus: list[Assumptions] | None = None,
    price: float | None = None,
) -> dict[str, Any]:
    """`planned` comes first, then the catalog. The page opens on the first model and the first GPU."""
    gpus = gpus or list(GPUS.values())
    models = [_model(planned.subject, gpus, load, planned)] if planned else []
    for name, spec in CATALOG.items():
        settings = EngineSettings(model=name, drafter=ASSUMED_DRAFTER)
        drafter = assumed_drafter(spec, gpus[0].draft_layers, settings.draft_context)
        models.append(_model(Subject(settings, spec, drafter), gpus, load))
    return {
        "version": PAGE_VERSION,
        "models": models,
        "gpus": [asdict(gpu) for gpu in gpus],
        "figures": {name: figure.metadata["help"] for name, figure in FIGURES.items()},
        "load": load._asdict(),
        "price": price,
        "rule_holds": RULE_HOLDS,
    }


def standalone_page(data: dict[str, Any]) -> str:
    scripts = "\n".join((CONSOLE / name).read_text("utf-8") for name in _SCRIPTS)
    pieces = {
        "STYLE": (CONSOLE / "console.css").read_text("utf-8"),
        "SCRIPTS": re.sub(r"^import .*\n", "", scripts, flags=re.MULTILINE),
        "DATA": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # so that no name can end the script
    }
    template = (CONSOLE / "standalone.html").read_text("utf-8")
    return re.sub(r"/\* (STYLE|SCRIPTS|DATA) \*/", lambda match: pieces[match[1]], template)
