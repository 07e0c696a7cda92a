"""Reads a subject from config files, with the readers that serve. No weights or tokenizer are opened."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.models.config import read_spec
from raydec.models.learned.config import read_learned, read_mtp, within
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import Source, locate
from raydec.planner.planned_model import ASSUMED_DRAFTER, DrafterShape, PlannedModel, assumed_drafter
from raydec.text.files import read_text

_QUANT_CONFIG = "hf_quant_config.json"


@contextmanager
def _located(name: str, revision: str | None = None) -> Iterator[Source]:
    """A hub id or a folder, or a copy of config.json under any name."""
    path = Path(name).expanduser()
    if not path.is_file():
        yield locate(name, revision)
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(read_text(path), "utf-8")
        if path.name == "config.json" and path.with_name(_QUANT_CONFIG).exists():
            Path(folder, _QUANT_CONFIG).symlink_to(path.with_name(_QUANT_CONFIG).absolute())
        try:
            yield replace(locate(folder), name=name)
        except SetupError as error:
            raise SetupError(str(error).replace(str(Path(folder, "config.json")), name)) from error


def _read_drafter(settings: EngineSettings, target: ModelSpec) -> DrafterShape:
    mtp = settings.drafter == "mtp"
    with _located(settings.model, settings.revision) if mtp else _located(settings.drafter) as source:
        if (described := (read_mtp if mtp else read_learned)(source, target)) is None:
            return DrafterShape(read_spec(source))
    spec, learned = described
    return DrafterShape.of(within(spec, settings.draft_context), learned)


def read_subject(settings: EngineSettings, draft_layers: int) -> PlannedModel:
    if settings.drafters:
        raise SetupError("a plan is for one drafter: leave drafters out, and name each in turn with --drafter")
    with _located(settings.model, settings.revision) as source:
        spec = read_spec(source)
    spec = replace(spec, quantization=replace(spec.quantization, on_load=settings.quantize == "int4"))
    if (settings.max_model_len or 0) > spec.max_positions:
        raise SetupError(f"max_model_len {settings.max_model_len} is past the model's {spec.max_positions}")
    if (settings.max_model_len or 0) > (settings.kv_cache_tokens or spec.max_positions):
        raise SetupError(
            f"max_model_len {settings.max_model_len} doesn't fit kv_cache_tokens {settings.kv_cache_tokens}"
        )
    if settings.drafter in ("ngram", "none"):
        return PlannedModel(settings, spec, None)
    if settings.drafter == ASSUMED_DRAFTER:
        return PlannedModel(settings, spec, assumed_drafter(spec, draft_layers, settings.draft_context))
    return PlannedModel(settings, spec, _read_drafter(settings, spec))
