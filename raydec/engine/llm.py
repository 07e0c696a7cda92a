"""The Python API: an engine in this process."""

import itertools
import os
import random
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from raydec.core.errors import RequestError, SetupError
from raydec.core.request import EngineRequest, Logprob, Speculation
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.routing.drafter_choice import check_drafter, choose_drafter
from raydec.core.sampling import SamplingParams, check_number
from raydec.core.settings import EngineSettings
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolve import resolve_config
from raydec.text.stream import Delta, TextStream

Prompt = str | list[int] | list[dict[str, Any]]  # text to continue, its token ids, or chat messages


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]
    logprobs: list[Logprob]  # empty unless asked for
    finish_reason: str  # "stop" or "length"
    prompt_tokens: int
    cached_tokens: int
    speculation: Speculation


class LLM:
    """`settings` are the engine's flags, with underscores. One thread at a time may use it."""

    def __init__(
        self, model: str | os.PathLike[str], *, progress: Callable[[float], None] | None = None, **settings: Any
    ) -> None:
        """`progress` is told the share of the weights that is loaded."""
        chosen = EngineSettings.from_mapping({"model": os.fspath(model), **settings})
        if chosen.ranks != 1:
            raise SetupError("an in-process engine has one rank; use `raydec serve` for tp or pp above 1")
        self._resolved, self._tokenizer = resolve_config(chosen)
        self._engine = build_local_engine(self._resolved, progress)
        self._ids, self._chance = itertools.count(), random.Random()
        self._open: dict[str, tuple[TextStream, list[Delta]]] = {}

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer.has_chat_template

    def generate(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        *,
        max_depth: int | None = None,
        on_text: Callable[[str], None] | None = None,
        drafter: str | None = None,
    ) -> Completion:
        """`max_depth` caps the draft depth, and 0 turns speculation off. `on_text` gets the text as it comes.

        `drafter` names one of `drafters`.
        """
        return self._complete([self._job(prompt, sampling, max_depth, drafter)], on_text)[0]

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        sampling: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        max_depth: int | None = None,
        drafter: str | None = None,
    ) -> list[Completion]:
        """Runs the prompts together, under one set of options or one each."""
        if isinstance(prompts, str):
            raise RequestError("prompts", "must be a list; for one prompt, call generate")
        options = sampling if isinstance(sampling, Sequence) else [sampling] * len(prompts)
        if len(options) != len(prompts):
            raise RequestError("sampling", f"has {len(options)} entries for {len(prompts)} prompts")
        return self._complete([self._job(*pair, max_depth, drafter) for pair in zip(prompts, options, strict=True)])

    def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        *,
        max_depth: int | None = None,
        drafter: str | None = None,
    ) -> Iterator[str]:
        """Yields the text as it comes. Closing the iterator cancels the request."""
        return (delta.text for _, delta in self._run([self._job(prompt, sampling, max_depth, drafter)]) if delta.text)

    def _complete(
        self, jobs: list[tuple[EngineRequest, TextStream]], on_text: Callable[[str], None] | None = None
    ) -> list[Completion]:
        wholes = [Delta() for _ in jobs]
        with closing(self._run(jobs)) as deltas:
            for index, delta in deltas:
                wholes[index].extend(delta)
                if on_text and delta.text:
                    on_text(delta.text)
        return [_completion(*job, whole) for job, whole in zip(jobs, wholes, strict=True)]

    def _job(
        self, prompt: Any, sampling: SamplingParams | None, max_depth: int | None, drafter: str | None = None
    ) -> tuple[EngineRequest, TextStream]:
        settings, gate = self._resolved.settings, self._engine.gate
        check_drafter(settings, drafter, "drafter")
        if max_depth is not None:
            check_number("max_depth", max_depth, 0, 2**63 - 1, whole=True)
        if isinstance(prompt, str):
            context = tokens = self._tokenizer.encode(prompt) if prompt else []
        elif prompt and isinstance(prompt[0], dict):
            context, tokens = [], self._tokenizer.encode_chat(prompt)
        else:
            context = tokens = list(prompt)
        settled = self._resolved.limits.resolve_sampling(tokens, sampling or SamplingParams())
        drafter = choose_drafter(settings, drafter, gate.speedups.read(), self._chance)
        request = EngineRequest(
            str(next(self._ids)), tokens, settled, depth_cap(settings, max_depth, 1), drafter=drafter
        )
        return request, TextStream(self._tokenizer, settled, context)

    def _run(self, jobs: list[tuple[EngineRequest, TextStream]]) -> Generator[tuple[int, Delta], None, None]:
        inboxes: list[list[Delta]] = [[] for _ in jobs]  # another open stream's steps may fill them too
        try:
            for (request, text), inbox in zip(jobs, inboxes, strict=True):
                self._engine.add(request)
                self._open[request.id] = text, inbox
            while any(inboxes) or any(text.finish_reason is None for _, text in jobs):
                if not any(inboxes):
                    self._step()
                for index, inbox in enumerate(inboxes):
                    while inbox:
                        yield index, inbox.pop(0)
        finally:
            for request, _ in jobs:
                self._engine.cancel(request.id)
                self._open.pop(request.id, None)

    def _step(self) -> None:
        for update in self._engine.step():
            text, inbox = self._open[update.request_id]
            inbox.append(text.push(update))
            if text.finish_reason:
                self._engine.cancel(update.request_id)


def _completion(request: EngineRequest, text: TextStream, whole: Delta) -> Completion:
    assert whole.finish_reason
    return Completion(
        whole.text,
        whole.tokens,
        whole.logprobs,
        whole.finish_reason,
        len(request.prompt),
        text.cached_tokens,
        text.speculation,
    )
