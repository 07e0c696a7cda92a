"""Checks all that can be known before loading, cheapest first, and sizes the cache."""

from raydec.core.errors import SetupError
from raydec.core.request import Limits
from raydec.core.settings import EngineSettings
from raydec.engine.blueprint import Blueprint, Model
from raydec.engine.machine import available_memory
from raydec.models.checkpoint import Checkpoint
from raydec.models.config import read_config, read_eos_tokens, read_spec
from raydec.models.sharding import Shard, check_tp
from raydec.models.sizes import kv_bytes_per_token, weight_bytes
from raydec.models.source import Source, locate
from raydec.text.tokenizer import Tokenizer, has_tokenizer
from raydec_kernels import PAGE_SIZE

_DEFAULT_CACHE_BYTES = 4e9
_PROCESS_BYTES = 0.6e9  # a rank's, besides its weights and its cache
_LEAST_CACHE_TOKENS = 256


def load_tokenizer(source: Source) -> Tokenizer:
    return Tokenizer(source.small_files(), read_config(source))


def _find(name: str, revision: str | None = None) -> Model:
    source = locate(name, revision)
    return Model(source, read_spec(source))


def _check_vocabulary(target: Model, tokenizer: Tokenizer, drafter: Model) -> None:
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


def _cache_tokens(settings: EngineSettings, target: Model, drafter: Model | None, replicas_here: int) -> int:
    shards = [(target.spec, Shard(rank, settings.tp)) for rank in range(settings.tp)]
    shards += [(drafter.spec, Shard())] if drafter else []
    weights = sum(weight_bytes(*shard) for shard in shards)
    per_token = sum(kv_bytes_per_token(*shard) for shard in shards)
    memory = available_memory() / replicas_here if replicas_here else float("inf")
    spare = memory - weights - _PROCESS_BYTES * len(shards)
    context = settings.max_model_len or target.spec.max_positions
    roomy = min(min(_DEFAULT_CACHE_BYTES, spare / 2) / per_token, context * settings.max_running)
    tokens = settings.kv_cache_tokens or max(int(roomy), settings.max_model_len or min(context, _LEAST_CACHE_TOKENS))
    if tokens * per_token > spare:
        advice = (
            "lower max_model_len or kv_cache_tokens"
            if spare > _LEAST_CACHE_TOKENS * per_token
            else "use a smaller model"
        )
        raise SetupError(
            f"too little memory: a replica needs {weights / 1e9:.1f} GB for weights, {tokens * per_token / 1e9:.1f} GB "
            f"for a KV cache of {tokens} tokens and {_PROCESS_BYTES * len(shards) / 1e9:.1f} GB to run, "
            f"and {memory / 1e9:.1f} GB is available to it; {advice}"
        )
    return tokens


def prepare(settings: EngineSettings, replicas_here: int = 1) -> tuple[Blueprint, Tokenizer]:
    """`replicas_here` share this machine's memory. With 0 they run elsewhere, and fetch their own weights."""
    target = _find(settings.model, settings.revision)
    check_tp(target.spec, settings.tp)
    if (settings.max_model_len or 0) > target.spec.max_positions:
        raise SetupError(f"max_model_len {settings.max_model_len} is past the model's {target.spec.max_positions}")
    drafter = None if settings.drafter in ("ngram", "none") else _find(settings.drafter)
    tokens = _cache_tokens(settings, target, drafter, replicas_here)
    if (settings.max_model_len or 0) > tokens:
        raise SetupError(f"max_model_len {settings.max_model_len} doesn't fit kv_cache_tokens {tokens}")
    tokenizer = load_tokenizer(target.source)
    if drafter:
        _check_vocabulary(target, tokenizer, drafter)
    for model in filter(None, (target, drafter) if replicas_here else ()):
        Checkpoint(model.source.name, model.source.weight_files()).check(model.spec)
    named = read_eos_tokens(target.source.small_files()) | {tokenizer.eos_token}
    eos = tuple(sorted(token for token in named if token is not None and 0 <= token < target.spec.vocab_size))
    limits = Limits(target.spec.vocab_size, settings.max_model_len or min(target.spec.max_positions, tokens), eos)
    return Blueprint(settings, target, drafter, limits, -(-tokens // PAGE_SIZE), tokens), tokenizer
