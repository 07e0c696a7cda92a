"""The Python API: runs an engine in the caller's process, without Ray or HTTP."""

import itertools
import os
import random
import secrets
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from raydec.core.errors import RequestError, SetupError
from raydec.core.request import EngineRequest, Logprob, SpeculationStats
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.routing.drafter_choice import check_drafter, choose_drafter
from raydec.core.sampling import MODEL_DEFAULTED, SamplingParams, check_number
from raydec.core.settings import EngineSettings
from raydec.engine.llm_options import read_output_format, read_tools, with_decoded_arguments
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolve import resolve_config
from raydec.inputs.processor import InputProcessor
from raydec.inputs.request import MAX_CHOICES, ChatInput, CompletionInput, GenerationRequest
from raydec.text.grammar_compiler import GrammarCompiler
from raydec.text.stream import Delta, TextStream

Prompt = str | list[int] | list[dict[str, Any]]  # text to continue, its token ids, or chat messages


@dataclass(frozen=True)
class Completion:
    """One answer to one prompt."""

    text: str  # only `chat` separates the reasoning and the tool calls from it
    tokens: list[int]
    logprobs: list[Logprob]  # one for each token, or empty unless `SamplingParams.logprobs` is set
    finish_reason: str  # "stop", "length" or "tool_calls"
    prompt_tokens: int
    cached_tokens: int  # the prompt tokens that were found in the prefix cache
    speculation: SpeculationStats
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in the shape of OpenAI's chat API
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # from the prompt's second token on
    warnings: tuple[str, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a message, for the next turn of its conversation."""
        optional = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in optional.items() if value}


@dataclass
class _LocalRequest:
    """One choice on its way through the engine."""

    engine_request: EngineRequest
    text_stream: TextStream
    warnings: tuple[str, ...]
    error: str | None = None  # why its grammar failed
    # Output that the caller hasn't taken yet. The steps that another open stream drives add to it too.
    pending: deque[Delta] = field(default_factory=deque)

    def completion(self, output: Delta) -> Completion:
        """`output` is all of the request's deltas, merged."""
        assert output.finish_reason
        functions = [{"name": call.name, "arguments": call.arguments} for call in output.tool_calls]
        return Completion(
            text=output.text,
            tokens=output.tokens,
            logprobs=output.logprobs,
            finish_reason=output.finish_reason,
            prompt_tokens=len(self.engine_request.prompt),
            cached_tokens=self.text_stream.cached_tokens,
            speculation=self.text_stream.speculation,
            reasoning=output.reasoning,
            tool_calls=[
                {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": it} for it in functions
            ],
            prompt_logprobs=output.prompt_logprobs,
            warnings=self.warnings,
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
        return self._complete(self._prepare(_as_input(prompt), sampling, max_depth, drafter), on_text)[0]

    def chat(
        self,
        messages: Sequence[dict[str, Any]],
        sampling: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        documents: Sequence[dict[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        n: int = 1,
        json_schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        grammar: str | None = None,
        prediction: str | None = None,
        max_depth: int | None = None,
        drafter: str | None = None,
    ) -> list[Completion]:
        """Returns `n` answers as /v1/chat/completions would, with the reasoning and the tool calls apart from the text.

        One of `json_schema` (a dictionary or a pydantic model), `regex`, `choices` and `grammar` may constrain the
        text. `prediction` is the text that you expect, which serves as a draft.
        """
        chat = ChatInput(
            list(map(with_decoded_arguments, messages)),
            *read_tools(tools or (), tool_choice, parallel_tool_calls),
            reasoning_effort=reasoning_effort,
            template_variables=dict(chat_template_kwargs or {}),
            documents=list(documents),
            continue_final_message=continue_final_message,
        )
        formats = {"json_schema": json_schema, "regex": regex, "choices": choices, "grammar": grammar}
        return self._complete(self._prepare(chat, sampling, max_depth, drafter, n, prediction, **formats))

    def complete(
        self,
        prompt: str | list[int],
        sampling: SamplingParams | None = None,
        *,
        suffix: str = "",
        n: int = 1,
        json_schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        grammar: str | None = None,
        prediction: str | None = None,
        max_depth: int | None = None,
        drafter: str | None = None,
    ) -> list[Completion]:
        """Returns `n` continuations as /v1/completions would. With a `suffix`, each fills in the text before that."""
        formats = {"json_schema": json_schema, "regex": regex, "choices": choices, "grammar": grammar}
        completion = CompletionInput([prompt if isinstance(prompt, str) else list(prompt)], suffix)
        return self._complete(self._prepare(completion, sampling, max_depth, drafter, n, prediction, **formats))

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
        prepared = [self._prepare(_as_input(prompt), params, max_depth, drafter) for prompt, params in pairs]
        return self._complete([request for (request,) in prepared])

    def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        *,
        max_depth: int | None = None,
        drafter: str | None = None,
    ) -> Iterator[str]:
        """Yields the answer's text as it is generated. Closing the iterator cancels the request."""
        requests = self._prepare(_as_input(prompt), sampling, max_depth, drafter)
        return (delta.text for _, delta in self._run(requests) if delta.text)

    @cached_property
    def _grammar_processor(self) -> InputProcessor:
        """It is made on first use, since a grammar compiler takes time and memory."""
        grammars = GrammarCompiler(self._tokenizer.serialize_for_grammars(), self._resolved.limits)
        self._engine.structured_output.grammars = grammars
        return InputProcessor(self._tokenizer, self._resolved.limits, grammars, screen_prompts=False)

    def _prepare(
        self,
        model_input: ChatInput | CompletionInput,
        sampling: SamplingParams | None,
        max_depth: int | None,
        drafter: str | None,
        n: int = 1,
        prediction: str | None = None,
        **formats: Any,
    ) -> list[_LocalRequest]:
        """Checks and tokenises one prompt, and picks each choice's drafter and draft depth, as a router would."""
        settings = self._resolved.settings
        names = list(settings.named_drafters)
        check_drafter(names, drafter, "drafter")
        check_number("n", n, 1, MAX_CHOICES, whole=True)
        if max_depth is not None:
            check_number("max_depth", max_depth, 0, 2**63 - 1, whole=True)
        output_format, output_format_field = read_output_format(**formats)
        request = GenerationRequest(
            id=str(next(self._request_ids)),
            input=model_input,
            sampling=sampling or SamplingParams(),
            unset_sampling=() if sampling else MODEL_DEFAULTED,
            n=n,
            output_format=output_format,
            output_format_field=output_format_field,
            prediction=prediction,
        )
        processed = (self._grammar_processor if request.needs_grammar else self._input_processor).process(request)

        choices = []
        for each in processed.engine_requests():
            engine_request = replace(
                each,
                id=f"{each.id}.{each.choice}" if each.choice else each.id,
                max_depth=depth_cap(settings, max_depth),
                drafter=choose_drafter(settings, names, drafter, self._engine.gate.speedups.read(), self._rng),
            )
            context = processed.detokenizer_context(each.prompt)
            text_stream = TextStream(self._tokenizer, each.sampling, context, processed.parser_options)
            choices.append(_LocalRequest(engine_request, text_stream, processed.warnings))
        return choices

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
                    if request.error:
                        raise RequestError("output_format", f"can't be enforced: {request.error}")
                    while request.pending:
                        yield index, request.pending.popleft()
        finally:
            for request in requests:
                self._engine.cancel(request.engine_request.id)
                self._running.pop(request.engine_request.id, None)

    def _step(self) -> None:
        for update in self._engine.step():
            request = self._running[update.request_id]
            if update.error:
                request.error = update.error
                continue
            request.pending.append(request.text_stream.push(update))
            if request.text_stream.finish_reason:  # the engine doesn't see stop strings, so it may still be running
                self._engine.cancel(update.request_id)


def _as_input(prompt: Any) -> ChatInput | CompletionInput:
    if isinstance(prompt, str):
        return CompletionInput([prompt])
    if prompt and isinstance(prompt[0], dict):
        return ChatInput(prompt, parse_output=False)
    return CompletionInput([list(prompt)])
