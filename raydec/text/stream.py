"""Turns a request's updates into text. However tokens are grouped into steps, the result is the same."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raydec.core.request import Logprob, RequestUpdate, Speculation
from raydec.core.sampling import SamplingParams
from raydec.text.parsers.chat_format import ParserOptions, ParserState
from raydec.text.parsers.parser import OutputParser, ParsedText
from raydec.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"


class Detokenizer:
    """Decodes a short window, since a token's text can depend on the one before it."""

    def __init__(self, tokenizer: Tokenizer, context: list[int]) -> None:
        self._decode = tokenizer.decode
        tails = (context[-count:] for count in (1, 2, 3, 4))
        self._window = next((tail for tail in tails if (text := self._decode(tail)) and _UNFINISHED not in text), [])
        self._settled = len(self._window)  # tokens of the window that end on a whole character
        self._sent = len(self._decode(self._window))  # characters of its text

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        new = text.rstrip(_UNFINISHED)[self._sent :]
        self._sent += len(new)
        if new and not text.endswith(_UNFINISHED):
            del self._window[: self._settled]
            self._settled, self._sent = len(self._window), len(self._decode(self._window))
        return new

    def flush(self) -> str:
        return self._decode(self._window)[self._sent :]


class StopScanner:
    """Holds back text that might be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""

    def push(self, new: str, may_stop: bool) -> tuple[str, bool]:
        """The text that is safe to send, and whether a stop ended it. The first to complete wins."""
        if not self._stops:
            return new, False
        text = self.held + new
        starts = ((text.find(stop, max(len(self.held) - len(stop) + 1, 0)), stop) for stop in self._stops)
        if may_stop and (found := [(start + len(stop), start) for start, stop in starts if start >= 0]):
            self.held = ""
            return text[: min(found)[1]], True
        opens = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = next(opens, len(text))
        self.held = text[safe:]
        return text[:safe], False


class Step(NamedTuple):
    drafted: int
    texts: list[str]  # what each of its tokens let out; all but the last were drafts


@dataclass
class Delta(ParsedText):
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list, compare=False)

    def extend(self, later: "Delta") -> None:
        self.add(later)
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.steps += later.steps
        self.finish_reason = later.finish_reason


class TextStream:
    def __init__(
        self, tokenizer: Tokenizer, sampling: SamplingParams, context: list[int], turn: ParserOptions | None = None
    ) -> None:
        """`context` is the prompt where the answer continues its text. With a `turn`, its markup is read."""
        self._tokenizer, self._detokenizer = tokenizer, Detokenizer(tokenizer, context)
        self._parser = OutputParser(tokenizer.chat_format, turn) if turn else None
        self._marks = tokenizer.chat_format.marks if turn else {}
        marked = map(tokenizer.chat_format.marked, sampling.stop if turn else ())
        self._scanner = StopScanner(list({*sampling.stop, *marked}))
        self._min_tokens = sampling.min_tokens
        self._headers = tokenizer.chat_format.header_edges if turn else {}
        self._in_header = bool(self._headers and turn and turn.opening is ParserState.FRESH)
        self.tokens: list[int] = []
        self.speculation = Speculation()
        self.cached_tokens = self.reasoning_tokens = 0
        self.finish_reason: str | None = None

    def push(self, update: RequestUpdate) -> Delta:
        """Tokens past a stop string are dropped, as if they had never been made."""
        if not self.tokens:
            self.cached_tokens = update.cached_tokens
        delta, texts = Delta(prompt_logprobs=list(update.prompt_logprobs)), list[str]()
        for count, token in enumerate(update.tokens, 1):
            delta.add(parts := self._read(token, update.finish_reason if count == len(update.tokens) else None))
            texts.append(parts.reasoning + parts.text + "".join(call.arguments for call in parts.calls))
            if self.finish_reason:
                break
        delta.tokens, delta.logprobs = update.tokens[: len(texts)], update.logprobs[: len(texts)]
        delta.steps, delta.finish_reason = [Step(update.speculation.drafted, texts)], self.finish_reason
        self.speculation += Speculation(update.speculation.steps, update.speculation.drafted, len(texts) - 1)
        return delta

    def _read(self, token: int, ending: str | None) -> ParsedText:
        self.tokens.append(token)
        if ending == "stop":  # a stop token has no text
            new = ""
        elif token in self._marks:
            new, self._detokenizer = self._detokenizer.flush() + self._marks[token], Detokenizer(self._tokenizer, [])
        else:
            new = self._detokenizer.push(token)
        if ending:
            new += self._detokenizer.flush()
        self._in_header = self._headers.get(token, self._in_header)
        safe, stopped = self._scanner.push(new, len(self.tokens) > self._min_tokens and not self._in_header)
        safe += self._scanner.held if ending else ""
        self.finish_reason = "stop" if stopped else ending
        if self._parser is None:
            return ParsedText(safe)
        parts = self._parser.push(safe, self.finish_reason is not None)
        if parts.reasoning:
            self.reasoning_tokens = len(self.tokens)  # it comes first
        if self._parser.over or (self._parser.called and self.finish_reason == "stop"):
            self.finish_reason = "tool_calls"
        return parts
