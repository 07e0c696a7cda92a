"""Turns a request's output tokens into text: incremental detokenisation, stop strings and the output parser.

Tokens are processed one at a time, so the text is the same however speculation groups them into steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from raydec.core.request import Logprob, RequestUpdate, SpeculationStats
from raydec.core.sampling import SamplingParams
from raydec.text.parsers.chat_format import ParserOptions, ParserState
from raydec.text.parsers.parser import OutputParser, ParsedText
from raydec.text.tokenizer import Tokenizer

_REPLACEMENT_CHARACTER = "\ufffd"  # what the bytes of an incomplete UTF-8 character decode to
_MAX_CONTEXT_TOKENS = 4  # enough to hold one whole character, which has at most four bytes
_HIDDEN_MARKERS = range(0xD900, 0xE000)  # lone surrogates, past those that mark a chat format's tags


class Detokenizer:
    """Decodes incrementally, and holds back an incomplete character.

    A token's text can depend on the token before it, so each is decoded at the end of a short window of tokens.
    """

    def __init__(self, tokenizer: Tokenizer, context: list[int], skip_special_tokens: bool = True) -> None:
        """`context` holds the tokens whose text the output continues, if any."""
        self._decode = partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        self._window = self._shortest_whole_suffix(context)
        self._num_prefix_tokens = len(self._window)  # the window's first tokens, which end on a whole character
        self._num_sent_chars = len(self._decode(self._window))  # of the window's text

    def _shortest_whole_suffix(self, context: list[int]) -> list[int]:
        """Returns the fewest last tokens of `context` that decode to whole characters."""
        for num_tokens in range(1, _MAX_CONTEXT_TOKENS + 1):
            suffix = context[-num_tokens:]
            text = self._decode(suffix)
            if text and _REPLACEMENT_CHARACTER not in text:
                return suffix
        return []

    def push(self, token: int) -> str:
        """Returns the characters that this token completes."""
        self._window.append(token)
        text = self._decode(self._window)
        new_text = text.rstrip(_REPLACEMENT_CHARACTER)[self._num_sent_chars :]
        self._num_sent_chars += len(new_text)
        if new_text and not text.endswith(_REPLACEMENT_CHARACTER):
            del self._window[: self._num_prefix_tokens]
            self._num_prefix_tokens = len(self._window)
            self._num_sent_chars = len(self._decode(self._window))
        return new_text

    def flush(self) -> str:
        """Returns what is held back, with replacement characters for any incomplete one."""
        return self._decode(self._window)[self._num_sent_chars :]


class StopScanner:
    """Finds stop strings in streamed text, and holds back any text that could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.pending = ""  # the text that is held back
        self.matched = ""  # the stop string that was found

    def push(self, new_text: str, may_stop: bool) -> tuple[str, bool]:
        """Returns the text that is safe to send, and whether a stop string follows it.

        If several stop strings match, the one that ends first wins. With `may_stop` false, matches are ignored.
        """
        if not self._stops:
            return new_text, False
        text = self.pending + new_text
        if may_stop:
            matches = []  # (end, start)
            for stop in self._stops:
                start = text.find(stop, max(len(self.pending) - len(stop) + 1, 0))  # it must end in the new text
                if start >= 0:
                    matches.append((start + len(stop), start))
            if matches:
                self.pending = ""
                end, start = min(matches)
                self.matched = text[start:end]
                return text[:start], True
        num_safe = len(text)
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                num_safe = start
                break
        self.pending = text[num_safe:]
        return text[:num_safe], False


class _HiddenTokens:
    """Lets stop strings name special tokens, such as `<|endoftext|>`, which are left out of the text.

    The scanner sees a one-character marker for each, which is then removed.
    """

    def __init__(self, spellings: dict[int, str], stops: Sequence[str]) -> None:
        unclosed = tuple(stop for stop in stops if len(stop) > 1)  # such as `<|im_`
        joined = "\0".join(stops)
        named = [token for token, spelling in spellings.items() if spelling in joined or spelling.startswith(unclosed)]
        self.markers = dict(zip(named, map(chr, _HIDDEN_MARKERS), strict=False))
        self.removal = dict.fromkeys(map(ord, self.markers.values()))  # for `str.translate`
        self._spellings = {marker: spellings[token] for token, marker in self.markers.items()}

    def marked_forms(self, stop: str) -> list[str]:
        forms = [marker for marker, spelling in self._spellings.items() if len(stop) > 1 and spelling.startswith(stop)]
        for marker, spelling in self._spellings.items():
            stop = stop.replace(spelling, marker)
        return [*forms, stop]


class StepDetail(NamedTuple):
    """What one engine step gave one request, for clients that ask for `speculation.detail`."""

    num_drafted: int
    depth_reason: str | None  # why no more were verified
    token_texts: list[str]  # the text that each token released; every token but the last was an accepted draft


@dataclass
class Delta(ParsedText):
    """The new output of one choice, from one step or from several that have been merged."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    stop_string: str | None = None  # the one that ended the output
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    steps: list[StepDetail] = field(default_factory=list, compare=False)
    pieces: list[ParsedText] = field(default_factory=list, compare=False)  # what each token released

    def extend(self, later: "Delta") -> None:
        """Merges in the delta that follows this one."""
        self.append_text(later)
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.steps += later.steps
        self.pieces += later.pieces
        self.finish_reason = later.finish_reason
        self.stop_string = later.stop_string

    def section(self, start: int, stop: int) -> "Delta":
        """Returns the delta of `self.tokens[start:stop]` alone, which must not be empty."""
        part = Delta(tokens=self.tokens[start:stop], logprobs=self.logprobs[start:stop], pieces=self.pieces[start:stop])
        for piece in part.pieces:
            part.append_text(piece)
        first = 0
        for step in self.steps:
            if texts := step.token_texts[max(start - first, 0) : max(stop - first, 0)]:
                part.steps.append(step._replace(token_texts=texts))
            first += len(step.token_texts)
        if start == 0:
            part.prompt_logprobs = self.prompt_logprobs
        if stop == len(self.tokens):
            part.finish_reason = self.finish_reason
            part.stop_string = self.stop_string
        return part


class TextStream:
    """The output state of one choice: turns the engine's updates into deltas, and keeps the totals for its usage.

    It can finish before the engine does, at a stop string or after a single permitted tool call. The caller must
    then cancel the engine's request.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        sampling: SamplingParams,
        context: list[int],
        parser_options: ParserOptions | None = None,
    ) -> None:
        """`context` is the prompt if the output continues its text, and is otherwise empty.

        With `parser_options`, reasoning and tool calls are separated from the content.
        """
        self._new_detokenizer = partial(Detokenizer, tokenizer, skip_special_tokens=sampling.skip_special_tokens)
        self._detokenizer = self._new_detokenizer(context)
        self._includes_stop = sampling.include_stop_str_in_output
        self._min_tokens = sampling.min_tokens
        self._parser: OutputParser | None = None
        self._marker_by_token: dict[int, str] = {}
        self._header_boundaries: dict[int, bool] = {}
        self._in_header = False
        self._stops = {stop: stop for stop in sampling.stop}  # by each form in which the scanner may find one
        if parser_options:
            chat_format = tokenizer.chat_format
            self._parser = OutputParser(chat_format, parser_options)
            self._marker_by_token = chat_format.marker_by_token
            self._header_boundaries = chat_format.header_boundaries
            self._in_header = bool(self._header_boundaries) and parser_options.initial_state is ParserState.UNDECIDED
            self._stops |= {chat_format.to_marked(stop): stop for stop in sampling.stop}  # one may contain a tag
        skipped = tokenizer.special_spellings if sampling.stop and sampling.skip_special_tokens else {}
        hidden = {token: spelling for token, spelling in skipped.items() if token not in self._marker_by_token}
        self._hidden = _HiddenTokens(hidden, sampling.stop)
        self._stops |= {form: stop for each, stop in self._stops.items() for form in self._hidden.marked_forms(each)}
        self._stop_scanner = StopScanner(list(self._stops))

        self.tokens: list[int] = []  # all output tokens so far
        self.speculation = SpeculationStats()
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.finish_reason: str | None = None

    def push(self, update: RequestUpdate) -> Delta:
        """Processes one step's tokens. Any that follow a stop string are dropped, and are not counted."""
        if not self.tokens:
            self.cached_tokens = update.cached_tokens
        delta = Delta(prompt_logprobs=list(update.prompt_logprobs))
        token_texts: list[str] = []
        for count, token in enumerate(update.tokens, 1):
            is_last = count == len(update.tokens)
            parsed = self._push_token(token, update.finish_reason if is_last else None)
            delta.append_text(parsed)
            delta.pieces.append(parsed)
            token_texts.append(parsed.reasoning + parsed.text + "".join(call.arguments for call in parsed.tool_calls))
            if self.finish_reason:
                break
        num_kept = len(token_texts)
        delta.tokens = update.tokens[:num_kept]
        delta.logprobs = update.logprobs[:num_kept]
        delta.steps = [StepDetail(update.speculation.drafted, update.depth_reason, token_texts)]
        delta.finish_reason = self.finish_reason
        delta.stop_string = self._stops.get(self._stop_scanner.matched)
        self.speculation += SpeculationStats(
            update.speculation.steps, update.speculation.drafted, accepted=num_kept - 1
        )
        return delta

    def _push_token(self, token: int, engine_finish_reason: str | None) -> ParsedText:
        self.tokens.append(token)
        text = self._detokenize(token, engine_finish_reason)

        self._in_header = self._header_boundaries.get(token, self._in_header)
        may_stop = len(self.tokens) > self._min_tokens and not self._in_header
        text, stopped = self._stop_scanner.push(text, may_stop)
        if engine_finish_reason:
            text += self._stop_scanner.pending
        if stopped and self._includes_stop:
            text += self._stop_scanner.matched
        if self._hidden.markers:
            text = text.translate(self._hidden.removal)
        self.finish_reason = "stop" if stopped else engine_finish_reason
        if self._parser is None:
            return ParsedText(text)

        parsed = self._parser.push(text, ended=self.finish_reason is not None)
        if parsed.reasoning:
            self.reasoning_tokens = len(self.tokens)  # reasoning comes first, so every token so far belongs to it
        if self._parser.finished or (self._parser.has_complete_calls and self.finish_reason == "stop"):
            self.finish_reason = "tool_calls"
        return parsed

    def _detokenize(self, token: int, engine_finish_reason: str | None) -> str:
        """Returns the token's text. For the parser, a tag's token becomes its marker (see `chat_format.py`)."""
        if engine_finish_reason == "stop" and not self._includes_stop:  # a stop token contributes no text
            text = ""
        elif token in self._marker_by_token:
            text = self._detokenizer.flush() + self._marker_by_token[token]
            self._detokenizer = self._new_detokenizer([])
        elif token in self._hidden.markers:
            text = self._hidden.markers[token]
        else:
            text = self._detokenizer.push(token)
        if engine_finish_reason:
            text += self._detokenizer.flush()
        return text
