"""Reads a `PlannedModel` from config files, with the same readers that serving uses. It opens no weights."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.engine.startup.drafter_kinds import find_model_kind, has_model, is_built_in
from raydec.models.config import read_spec
from raydec.models.learned.config import with_sliding_window
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import ModelSource, locate_model
from raydec.planner.planned_model import ASSUMED_DRAFTER, DrafterShape, PlannedModel, assumed_drafter
from raydec.text.files import read_text

_QUANT_CONFIG_FILE = "hf_quant_config.json"  # ModelOpt describes its quantisation beside config.json


@contextmanager
def _locate_config(name: str, revision: str | None = None) -> Iterator[ModelSource]:
    """Like `locate_model`, which takes a hub id or a folder, but also takes a config.json file under any file name."""
    path = Path(name).expanduser()
    if not path.is_file():
        yield locate_model(name, revision)
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "config.json")
        copy.write_text(read_text(path), "utf-8")
        quant_config = path.with_name(_QUANT_CONFIG_FILE)
        if path.name == "config.json" and quant_config.exists():
            Path(folder, _QUANT_CONFIG_FILE).symlink_to(quant_config.absolute())
        try:
            yield replace(locate_model(folder), name=name)
        except SetupError as error:  # the message should name the user's file, and not the copy
            raise SetupError(str(error).replace(str(copy), name)) from error


def _read_drafter(settings: EngineSettings, target: ModelSpec, assumed_layers: int) -> DrafterShape | None:
    drafter = settings.drafter
    if drafter == ASSUMED_DRAFTER:
        return assumed_drafter(target, assumed_layers, settings.draft_context)
    if drafter == "none" or not has_model(drafter):
        return None
    location = _locate_config(settings.model, settings.revision) if is_built_in(drafter) else _locate_config(drafter)
    with location as source:
        _, kind = find_model_kind(drafter, source)
        spec, learned = kind.read_config(source, target)
    if learned:
        spec = with_sliding_window(spec, settings.draft_context)
    return DrafterShape.of(spec, learned)


def read_planned_model(settings: EngineSettings, assumed_drafter_layers: int) -> PlannedModel:
    """Describes the model and the drafter that `settings` name, or raises `SetupError` as serving would."""
    if settings.drafters:
        raise SetupError("a plan is for one drafter: leave drafters out, and name each in turn with --drafter")
    with _locate_config(settings.model, settings.revision) as source:
        spec = read_spec(source)
    spec = spec.quantized_on_load(settings.quantize)
    if max_model_len := settings.max_model_len:
        if max_model_len > spec.max_position_embeddings:
            raise SetupError(f"max_model_len {max_model_len} is past the model's {spec.max_position_embeddings}")
        if settings.kv_cache_tokens and max_model_len > settings.kv_cache_tokens:
            raise SetupError(f"max_model_len {max_model_len} doesn't fit kv_cache_tokens {settings.kv_cache_tokens}")
    return PlannedModel(settings, spec, _read_drafter(settings, spec, assumed_drafter_layers))
