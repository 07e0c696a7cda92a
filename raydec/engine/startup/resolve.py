"""Checks all that can be known before loading, cheapest first."""

from dataclasses import replace

from raydec.core.errors import SetupError
from raydec.core.request import Limits
from raydec.core.settings import EngineSettings, ServeSettings
from raydec.core.speculation.proposal import MAX_DRAFTER_PREFILL_TOKENS
from raydec.engine.startup.checkpoints import check_weights
from raydec.engine.startup.gpu import check_gpu_count, wants_gpu
from raydec.engine.startup.memory_budget import size_caches
from raydec.engine.startup.resolved_config import ResolvedConfig, ResolvedModel
from raydec.models.capacity import CacheConfig, Residency
from raydec.models.config import read_config, read_eos_tokens, read_spec
from raydec.models.learned.config import read_learned, read_mtp, within
from raydec.models.sharding import check_layout
from raydec.models.sizes import model_cost
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import Source, locate
from raydec.text.chat_template import read_template
from raydec.text.tokenizer import Tokenizer, has_tokenizer


def load_tokenizer(source: Source, chat_template: str | None = None) -> Tokenizer:
    return Tokenizer(source.small_files(), read_config(source), chat_template)


def _cache_config(settings: EngineSettings, spec: ModelSpec, step_tokens: int, on_gpu: bool) -> CacheConfig:
    """With no pages yet."""
    return CacheConfig(
        pages=0,
        streams=min(settings.max_running, settings.max_batch_tokens),
        snapshots=settings.state_snapshots if spec.stateful and settings.prefix_cache else 0,
        step_tokens=step_tokens,
        depth=settings.depth if isinstance(settings.depth, int) else settings.max_depth,
        on_gpu=on_gpu,
    )


def _find_target(settings: EngineSettings, on_gpu: bool) -> ResolvedModel:
    spec = read_spec(source := locate(settings.model, settings.revision))
    spec = replace(spec, quantization=replace(spec.quantization, on_load=settings.quantize == "int4"))
    residency = Residency.of(settings.resident_tokens) if settings.resident_tokens else None
    cache_config = _cache_config(settings, spec, settings.max_batch_tokens, on_gpu)
    cache_config = replace(cache_config, fp8=settings.kv_cache_dtype == "fp8", residency=residency)
    return ResolvedModel(source, spec, cache_config, model_cost(spec, cache_config))


def _find_drafter(settings: EngineSettings, name: str, target: ResolvedModel) -> ResolvedModel:
    """It is left exact and whole."""
    source, depth, on_gpu = (
        target.source if name == "mtp" else locate(name),
        target.cache_config.depth,
        target.cache_config.on_gpu,
    )
    if (described := (read_mtp if name == "mtp" else read_learned)(source, target.spec)) is None:
        cache_config = _cache_config(
            settings, spec := read_spec(source), MAX_DRAFTER_PREFILL_TOKENS + 2 + depth, on_gpu
        )
        return ResolvedModel(source, spec, cache_config, model_cost(spec, cache_config))
    spec, learned = described
    reach = learned.block + (settings.max_model_len or target.spec.max_positions)
    spec = within(spec, min(max(settings.draft_context, 2 * learned.block), reach))
    cache_config = replace(_cache_config(settings, spec, max(learned.block, depth) + 1, on_gpu), snapshots=0)
    work = model_cost(replace(spec, vocab_size=learned.vocabulary), cache_config)
    return ResolvedModel(source, spec, cache_config, replace(work, block=learned.block), learned)


def _check_vocabulary(target: ResolvedModel, tokenizer: Tokenizer, drafter: ResolvedModel) -> None:
    """Sizes may differ only by padding past the last real token."""
    sizes = target.spec.vocab_size, drafter.spec.vocab_size
    problem = f"{sizes[1]} tokens against {sizes[0]}" if sizes[0] != sizes[1] else None
    if has_tokenizer(drafter.source.small_files()):
        ours, theirs = tokenizer.vocabulary(), load_tokenizer(drafter.source).vocabulary()
        if ours != theirs:
            problem = problem or f"they differ at {min(set(ours.items()) ^ set(theirs.items()))[0]!r}"
        elif min(sizes) > max(ours.values()):
            problem = None
    if problem:
        raise SetupError(f"drafter {drafter.source.name} has another vocabulary than {target.source.name}: {problem}")


def resolve_config(settings: EngineSettings, replicas_here: int = 1) -> tuple[ResolvedConfig, Tokenizer]:
    """`replicas_here` share this machine's memory. With 0 they run elsewhere, and fetch their own weights."""
    if on_gpu := wants_gpu(settings.kernels, here=replicas_here > 0):
        check_gpu_count(settings, replicas_here)
    template = read_template(settings.chat_template) if settings.chat_template else None
    target = _find_target(settings, on_gpu)
    check_layout(target.spec, settings.tp, settings.pp, settings.expert_parallel)
    if (settings.max_model_len or 0) > target.spec.max_positions:
        raise SetupError(f"max_model_len {settings.max_model_len} is past the model's {target.spec.max_positions}")
    drafters = {
        name: _find_drafter(settings, drafter, target)
        for name, drafter in settings.named_drafters.items()
        if drafter != "ngram"
    }
    tokens, target, drafters = size_caches(settings, target, drafters, replicas_here)
    if (settings.max_model_len or 0) > tokens:
        raise SetupError(f"max_model_len {settings.max_model_len} doesn't fit kv_cache_tokens {tokens}")
    tokenizer = load_tokenizer(target.source, template)
    for drafter in drafters.values():
        if not drafter.learned:
            _check_vocabulary(target, tokenizer, drafter)
    for model in (target, *drafters.values()) if replicas_here else ():
        check_weights(model, target)
    named = tokenizer.stop_tokens(read_eos_tokens(target.source.small_files()))
    eos = tuple(sorted(token for token in named if 0 <= token < target.spec.vocab_size))
    limits = Limits(target.spec.vocab_size, settings.max_model_len or min(target.spec.max_positions, tokens), eos)
    vocabulary = tokenizer.packed() if isinstance(settings, ServeSettings) else b""
    return ResolvedConfig(settings, target, drafters, limits, template, vocabulary), tokenizer
