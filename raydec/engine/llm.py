"""The Python API: runs an engine in the caller's process, without Ray or HTTP."""

import itertools
import os
import random
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from raydec.core.errors import RequestError, SetupError
from raydec.core.request import EngineRequest, Logprob, SpeculationStats
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.routing.drafter_choice import check_drafter, choose_drafter
from raydec.core.sampling import SamplingParams, check_number
from raydec.core.settings import EngineSettings
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolve import resolve_config
from raydec.inputs.processor import InputProcessor
from raydec.inputs.request import ChatInput, CompletionInput, GenerationRequest
from raydec.text.stream import Delta, TextStream

Prompt = str | list[int] | list[dict[str, Any]]  # text to continue, its token ids, or chat messages


@dataclass(frozen=True)
class Completion:
    """The result of one prompt."""

    text: str  # as the model wrote it: reasoning and tool calls are not separated out
    tokens: list[int]
    logprobs: list[Logprob]  # one for each token, or empty unless `SamplingParams.logprobs` is set
    finish_reason: str  # "stop" or "length"
    prompt_tokens: int
    cached_tokens: int  # the prompt tokens that were found in the prefix cache
    speculation: SpeculationStats


@dataclass
class _LocalRequest:
    """One prompt on its way through the engine."""

    engine_request: EngineRequest
    text_stream: TextStream
    # Output that the caller hasn't taken yet. The steps that another open stream drives add to it too.
    pending: deque[Delta] = field(default_factory=deque)

    def completion(self, output: Delta) -> Completion:
        """`output` is all of the request's deltas, merged."""
        assert output.finish_reason
        return Completion(
            text=output.text,
            tokens=output.tokens,
            logprobs=output.logprobs,
            finish_reason=output.finish_reason,
            prompt_tokens=len(self.engine_request.prompt),
            cached_tokens=self.text_stream.cached_tokens,
            speculation=self.text_stream.speculation,
        )


class LLM:
    """A model loaded in this process. It is not thread-safe.

    A prompt is text to continue, a list of token ids, or a list of chat messages. A bad prompt or option raises
    RequestError, and leaves the engine usable.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, progress: Callable[[float], None] | None = None, **settings: Any
    ) -> None:
        """Loads `model`, a hub id or a folder. Raises SetupError if it can't be run with these settings.

        `settings` are the engine's command-line flags, spelled with underscores. `progress` is called with the
        fraction of the weights that has been loaded. With `tp` or `pp`, the other ranks are child processes on this
        machine, which end when this object is garbage collected.
        """
        engine_settings = EngineSettings.from_mapping({"model": os.fspath(model), **settings})
        if engine_settings.drafter_tp > 1 and engine_settings.pp > 1:
            raise SetupError("with pp above 1, a drafter_tp above 1 needs `raydec serve`")
        self._resolved, self._tokenizer = resolve_config(engine_settings)
        # The caller may use any message shape that the chat template accepts, so prompts are not screened.
        self._input_processor = InputProcessor(self._tokenizer, self._resolved.limits, screen_prompts=False)
        self._engine = build_local_engine(self._resolved, progress)
        self._request_ids = itertools.count()
        self._rng = random.Random()
        self._running: dict[str, _LocalRequest] = {}  # by request id

    @property
    def has_chat_template(self) -> bool:
        """Whether a prompt may be a list of chat messages."""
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
        """Generates the answer to one prompt.

        `max_depth` caps the draft depth, and 0 turns speculation off. `on_text` is called with each new piece of
        text. `drafter` picks one of the drafters that the `drafters` setting names.
        """
        request = self._prepare(prompt, sampling, max_depth, drafter)
        return self._complete([request], on_text)[0]

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        sampling: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        max_depth: int | None = None,
        drafter: str | None = None,
    ) -> list[Completion]:
        """Generates for several prompts at once. `sampling` applies to all of them, or has one entry for each."""
        if isinstance(prompts, str):
            raise RequestError("prompts", "must be a list; for one prompt, call generate")
        samplings = sampling if isinstance(sampling, Sequence) else [sampling] * len(prompts)
        if len(samplings) != len(prompts):
            raise RequestError("sampling", f"has {len(samplings)} entries for {len(prompts)} prompts")
        pairs = zip(prompts, samplings, strict=True)
        return self._complete([self._prepare(prompt, params, max_depth, drafter) for prompt, params in pairs])

    def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        *,
        max_depth: int | None = None,
        drafter: str | None = None,
    ) -> Iterator[str]:
        """Yields the answer's text as it is generated. Closing the iterator cancels the request."""
        request = self._prepare(prompt, sampling, max_depth, drafter)
        return (delta.text for _, delta in self._run([request]) if delta.text)

    def _prepare(
        self, prompt: Prompt, sampling: SamplingParams | None, max_depth: int | None, drafter: str | None
    ) -> _LocalRequest:
        """Checks and tokenises one prompt, and picks its drafter and draft depth, as a server's router would."""
        settings = self._resolved.settings
        names = list(settings.named_drafters)
        check_drafter(names, drafter, "drafter")
        if max_depth is not None:
            check_number("max_depth", max_depth, 0, 2**63 - 1, whole=True)
        request = GenerationRequest(
            id=str(next(self._request_ids)),
            input=_as_input(prompt),
            sampling=sampling or SamplingParams(),
            max_depth=max_depth,
            drafter=drafter,
        )
        processed = self._input_processor.process(request)

        tokens, sampling = processed.prompts[0]
        engine_request = EngineRequest(
            processed.id,
            tokens,
            sampling,
            max_depth=depth_cap(settings, processed.max_depth),
            drafter=choose_drafter(settings, names, processed.drafter, self._engine.gate.speedups.read(), self._rng),
        )
        context = processed.detokenizer_context(tokens)
        return _LocalRequest(engine_request, TextStream(self._tokenizer, sampling, context, processed.parser_options))

    def _complete(
        self, requests: list[_LocalRequest], on_text: Callable[[str], None] | None = None
    ) -> list[Completion]:
        outputs = [Delta() for _ in requests]
        with closing(self._run(requests)) as deltas:
            for index, delta in deltas:
                outputs[index].extend(delta)
                if on_text and delta.text:
                    on_text(delta.text)
        return [request.completion(output) for request, output in zip(requests, outputs, strict=True)]

    def _run(self, requests: list[_LocalRequest]) -> Generator[tuple[int, Delta], None, None]:
        """Steps the engine until the requests finish, and yields each delta with the index of its request.

        Closing the generator cancels any request that is still running.
        """
        try:
            for request in requests:
                self._engine.add(request.engine_request)
                self._running[request.engine_request.id] = request
            while any(request.pending or request.text_stream.finish_reason is None for request in requests):
                if not any(request.pending for request in requests):
                    self._step()
                for index, request in enumerate(requests):
                    while request.pending:
                        yield index, request.pending.popleft()
        finally:
            for request in requests:
                self._engine.cancel(request.engine_request.id)
                self._running.pop(request.engine_request.id, None)

    def _step(self) -> None:
        for update in self._engine.step():
            request = self._running[update.request_id]
            request.pending.append(request.text_stream.push(update))
            if request.text_stream.finish_reason:  # the engine doesn't see stop strings, so it may still be running
                self._engine.cancel(update.request_id)


def _as_input(prompt: Any) -> ChatInput | CompletionInput:
    if isinstance(prompt, str):
        return CompletionInput([prompt])
    if prompt and isinstance(prompt[0], dict):
        return ChatInput(prompt, parse_output=False)
    return CompletionInput([list(prompt)])
