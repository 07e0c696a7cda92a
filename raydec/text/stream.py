"""Turns a request's updates into text. However tokens are grouped into steps, the result is the same."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from raydec.core.request import Logprob, Speculation, Update
from raydec.core.sampling import SamplingParams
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


@dataclass
class Delta:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason


class TextStream:
    def __init__(self, tokenizer: Tokenizer, sampling: SamplingParams, context: list[int]) -> None:
        """`context` is the prompt where the answer continues its text, and empty for a chat."""
        self._detokenizer = Detokenizer(tokenizer, context)
        self._scanner = StopScanner(sampling.stop)
        self._min_tokens = sampling.min_tokens
        self.tokens: list[int] = []
        self.speculation = Speculation()
        self.cached_tokens = 0
        self.finish_reason: str | None = None

    def push(self, update: Update) -> Delta:
        """Tokens past a stop string are dropped, as if they had never been made."""
        if not self.tokens:
            self.cached_tokens = update.cached_tokens
        text, kept = "", 0
        while kept < len(update.tokens) and self.finish_reason is None:
            self.tokens.append(token := update.tokens[kept])
            kept += 1
            ending = update.finish_reason if kept == len(update.tokens) else None
            new = "" if ending == "stop" else self._detokenizer.push(token)  # a stop token has no text
            if ending:
                new += self._detokenizer.flush()
            safe, stopped = self._scanner.push(new, len(self.tokens) > self._min_tokens)
            text += safe + (self._scanner.held if ending else "")
            self.finish_reason = "stop" if stopped else ending
        self.speculation += Speculation(update.speculation.steps, update.speculation.drafted, kept - 1)
        return Delta(text, update.tokens[:kept], update.logprobs[:kept], self.finish_reason)
