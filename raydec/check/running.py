"""Loads the model, and measures its perplexity and its drafter's acceptance."""

import gc
import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from raydec.check.finding import Finding
from raydec.core.request import DEFAULT_DRAFTER, SpeculationStats
from raydec.core.sampling import SamplingParams
from raydec.core.settings import EngineSettings
from raydec.engine.llm import LLM, Prompt
from raydec.engine.startup.resolved_config import ResolvedConfig

Chat = list[dict[str, Any]]

# Both limits are chosen, not measured. They are meant to catch a misread checkpoint, and not a weak one.
_MAX_PERPLEXITY = 100
_MIN_ACCEPTANCE = 0.3  # of a first draft token
_MAX_PROMPT_TOKENS = 256
_ANSWER_TOKENS = 48
_CONTEXT_TOKENS = 1024


def _load(settings: EngineSettings, resolved: ResolvedConfig, **conventions: Any) -> LLM:
    gc.collect()  # which frees the weights of any earlier try
    context = min(_CONTEXT_TOKENS, resolved.limits.max_model_len)
    small = replace(settings, max_model_len=context, kv_cache_tokens=8 * context, max_running=8, depth=1, **conventions)
    return LLM(**asdict(small))


def _perplexity(llm: LLM, chats: list[Chat]) -> Finding:
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, truncate_prompt_tokens=_MAX_PROMPT_TOKENS)
    completions = llm.generate_batch([chat[-1]["content"] for chat in chats], sampling)
    logprobs = [each.value for completion in completions for each in completion.prompt_logprobs]
    if not logprobs:
        return Finding("perplexity", "skipped", "the prompts are too short")
    perplexity = math.exp(min(-sum(logprobs) / len(logprobs), 700))
    detail = f"{perplexity:.1f} over {len(logprobs)} tokens of the prompts"
    if perplexity <= _MAX_PERPLEXITY:
        return Finding("perplexity", "ok", detail)
    return Finding("perplexity", "failed", f"{detail}, where a model that works scores under {_MAX_PERPLEXITY}")


def _acceptance(llm: LLM, chats: list[Chat]) -> float:
    prompts: list[Prompt] = [chat if llm.has_chat_template else chat[-1]["content"] for chat in chats]
    sampling = SamplingParams(temperature=0, max_tokens=_ANSWER_TOKENS, truncate_prompt_tokens=_MAX_PROMPT_TOKENS)
    completions = llm.generate_batch(prompts, sampling, drafter=DEFAULT_DRAFTER)
    counts = sum((each.speculation for each in completions), SpeculationStats())
    return counts.accepted / max(counts.drafted, 1)


def _other_conventions(resolved: ResolvedConfig) -> list[dict[str, str]]:
    """Returns the fewest settings that give each other way to read the drafter."""
    learned = resolved.model_drafters[DEFAULT_DRAFTER].learned
    if not learned or not learned.is_own_checkpoint:
        return []
    settings_by_spec: dict[Any, dict[str, str]] = {learned: {}}
    for last_tap, first_row in itertools.product(("auto", "before_norm", "after_norm"), ("auto", "anchor", "mask")):
        named = {"draft_last_tap": last_tap, "draft_first_row": first_row}
        spec = learned.with_conventions(resolved.target.spec, last_tap, first_row)
        settings_by_spec.setdefault(spec, {name: value for name, value in named.items() if value != "auto"})
    return list(settings_by_spec.values())[1:]


def check_running(settings: EngineSettings, resolved: ResolvedConfig, chats: list[Chat]) -> Iterator[Finding]:
    settings = replace(settings, drafters=None)
    llm = _load(settings, resolved)
    yield _perplexity(llm, chats)
    if DEFAULT_DRAFTER not in resolved.model_drafters:
        return
    acceptance = _acceptance(llm, chats)
    del llm
    detail = f"{acceptance:.2f} of first draft tokens, greedy"
    if acceptance >= _MIN_ACCEPTANCE:
        yield Finding("acceptance", "ok", detail)
        return
    for conventions in _other_conventions(resolved):
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in conventions.items())
        detail += f"; {_acceptance(_load(settings, resolved, **conventions), chats):.2f} with {flags}"
    yield Finding("acceptance", "failed", detail)
