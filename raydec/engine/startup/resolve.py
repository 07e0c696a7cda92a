"""Turns settings into a `ResolvedConfig`, checking all that can be checked before weights are loaded.

The cheapest checks come first, so that a mistake is reported before any long download.
"""

from dataclasses import replace

from raydec.core.errors import SetupError
from raydec.core.request import DEFAULT_DRAFTER, RequestLimits
from raydec.core.settings import EngineSettings, ServeSettings
from raydec.engine.startup.checkpoints import check_weights
from raydec.engine.startup.drafter_kinds import has_model, resolve_drafter
from raydec.engine.startup.gpu import check_gpu_count, wants_gpu
from raydec.engine.startup.memory_budget import cache_config_without_pages, size_caches
from raydec.engine.startup.resolved_config import ResolvedConfig, ResolvedModel
from raydec.models.cache_config import Residency
from raydec.models.config import read_eos_tokens, read_sampling_defaults, read_spec, read_tokenizer_config
from raydec.models.learned.config import default_taps, learning_taps
from raydec.models.sharding import check_drafter_layout, check_target_layout
from raydec.models.sizes import model_cost
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import ModelSource, locate_model
from raydec.text.chat_template import read_template
from raydec.text.tokenizer import Tokenizer, has_tokenizer


def resolve_config(settings: EngineSettings, replicas_here: int = 1) -> tuple[ResolvedConfig, Tokenizer]:
    """Returns the resolved config and the target's tokenizer, or raises `SetupError`.

    `replicas_here` is the number of replicas that will share this machine. With 0 they run on other machines, so
    memory is not checked and no weights are downloaded.
    """
    on_gpu = wants_gpu(settings.kernels, runs_here=replicas_here > 0)
    if on_gpu:
        check_gpu_count(settings, replicas_here)
    chat_template = read_template(settings.chat_template) if settings.chat_template else None

    target = _resolve_target(settings, on_gpu)
    check_target_layout(target.spec, settings)
    if settings.max_model_len and settings.max_model_len > target.spec.max_position_embeddings:
        raise SetupError(
            f"max_model_len {settings.max_model_len} is past the model's {target.spec.max_position_embeddings}"
        )
    drafters = {
        name: resolve_drafter(settings, drafter, target)
        for name, drafter in settings.named_drafters.items()
        if has_model(drafter)
    }
    check_drafter_tp(settings, drafters)
    kept_taps, captured_taps = _choose_kept_taps(settings, target, drafters)
    kv_cache_tokens, target, drafters = size_caches(settings, target, drafters, replicas_here, len(kept_taps))
    if settings.max_model_len and settings.max_model_len > kv_cache_tokens:
        raise SetupError(f"max_model_len {settings.max_model_len} doesn't fit kv_cache_tokens {kv_cache_tokens}")

    tokenizer = load_tokenizer(target.source, chat_template)
    for drafter in drafters.values():
        if not drafter.learned:  # a learned drafter has no tokenizer, and its config has been checked
            check_same_vocabulary(target, tokenizer, drafter)
    if replicas_here:
        for model in (target, *drafters.values()):
            check_weights(model, target)

    max_model_len = settings.max_model_len or min(target.spec.max_position_embeddings, kv_cache_tokens)
    defaults = read_sampling_defaults(target.source.small_files()) if settings.generation_config == "auto" else {}
    eos_tokens = _eos_token_ids(target, tokenizer)
    resolved = ResolvedConfig(
        settings=settings,
        target=target,
        model_drafters=drafters,
        limits=RequestLimits(target.spec.vocab_size, max_model_len, eos_tokens, tuple(defaults.items())),
        chat_template=chat_template,
        vocabulary=tokenizer.serialize_for_grammars() if isinstance(settings, ServeSettings) else b"",
        kept_taps=kept_taps,
        captured_taps=captured_taps,
    )
    return resolved, tokenizer


def _keeps_taps(settings: EngineSettings) -> bool:
    return isinstance(settings, ServeSettings) and bool(settings.learn or settings.swap_drafters)


def _choose_kept_taps(
    settings: EngineSettings, target: ResolvedModel, drafters: dict[str, ResolvedModel]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the kept taps and the captured ones. They are fixed, since the target's recorded passes output them.

    They are those of the starting drafters and, unless the default one has its own, those that raydec trains with.
    """
    if not _keeps_taps(settings):
        return (), ()
    assert isinstance(settings, ServeSettings)
    default = drafters.get(DEFAULT_DRAFTER)
    own_taps = default.learned.taps if default and default.learned else None
    on_gpu = target.cache_config.on_gpu
    kept = {tap for each in drafters.values() if each.learned for tap in each.learned.taps}
    if settings.swap_drafters and not own_taps:
        kept.update(default_taps(target.spec, on_gpu))
    captured = (*(own_taps or learning_taps(target.spec, on_gpu)), len(target.spec.layers)) if settings.learn else ()
    return tuple(sorted(kept.union(captured))), captured


def check_drafter_tp(settings: EngineSettings, drafters: dict[str, ResolvedModel]) -> None:
    learned = [drafter for drafter in drafters.values() if drafter.learned]
    if settings.drafter_tp > 1 and not learned and not _keeps_taps(settings):
        raise SetupError("drafter_tp shards only learned drafters (DFlash, EAGLE-3 or MTP), and none is set")
    for drafter in learned:
        check_drafter_layout(drafter.source.name, drafter.spec, settings.drafter_tp)


def load_tokenizer(source: ModelSource, chat_template: str | None = None) -> Tokenizer:
    return Tokenizer(source.small_files(), read_tokenizer_config(source), chat_template)


def _resolve_target(settings: EngineSettings, on_gpu: bool) -> ResolvedModel:
    source = locate_model(settings.model, settings.revision)
    return describe_target(settings, source, read_spec(source).quantized_on_load(settings.quantize), on_gpu=on_gpu)


def describe_target(settings: EngineSettings, source: ModelSource, spec: ModelSpec, *, on_gpu: bool) -> ResolvedModel:
    """Applies the settings to a target whose config has been read. Its cache has no pages yet."""
    cache_config = replace(
        cache_config_without_pages(settings, spec, settings.max_batch_tokens, on_gpu=on_gpu),
        dtype=settings.kv_cache_dtype,
        residency=Residency.from_tokens(settings.resident_tokens) if settings.resident_tokens else None,
    )
    return ResolvedModel(source, spec, cache_config, model_cost(spec, cache_config))


def _eos_token_ids(target: ResolvedModel, tokenizer: Tokenizer) -> tuple[int, ...]:
    token_ids = tokenizer.stop_tokens(read_eos_tokens(target.source.small_files()))
    return tuple(sorted(token for token in token_ids if 0 <= token < target.spec.vocab_size))


def check_same_vocabulary(target: ResolvedModel, tokenizer: Tokenizer, drafter: ResolvedModel) -> None:
    """The vocabulary sizes may differ only by padding after the last real token, which takes a tokenizer to show."""
    target_size = target.spec.vocab_size
    drafter_size = drafter.spec.vocab_size
    problem = f"{drafter_size} tokens against {target_size}" if drafter_size != target_size else None
    if has_tokenizer(drafter.source.small_files()):
        target_tokens = tokenizer.vocabulary()
        drafter_tokens = load_tokenizer(drafter.source).vocabulary()
        if target_tokens != drafter_tokens:
            first_difference, _ = min(set(target_tokens.items()) ^ set(drafter_tokens.items()))
            problem = problem or f"they differ at {first_difference!r}"
        elif min(target_size, drafter_size) > max(target_tokens.values()):
            problem = None
    if problem:
        raise SetupError(f"drafter {drafter.source.name} has another vocabulary than {target.source.name}: {problem}")
