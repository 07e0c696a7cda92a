"""Compiles grammars with llguidance, whose matchers then say which tokens a grammar allows next."""

import json
import re
import threading
import time
import zlib
from concurrent.futures import Future, wait
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from raydec.core.errors import RequestError
from raydec.core.request import RequestLimits

if TYPE_CHECKING:
    from llguidance import LLMatcher

# A request is refused if its grammar takes longer than this to compile.
MAX_COMPILE_SECONDS = 20
_COMPILE_POLL_SECONDS = 0.2
# Compiled grammars are cached, because a client that uses tools sends the same ones with every turn.
_MAX_CACHED_GRAMMARS = 32
# The stack of a compiling thread. llguidance recurses through a schema, and an overflow would kill the process.
_COMPILE_STACK_BYTES = 256 << 20
# How much of llguidance's error message reaches the client.
_MAX_ERROR_CHARS = 400
# Plain words for those of llguidance's messages that speak of its own workings, by a pattern that finds each.
_PLAIN_MESSAGES = {
    r"NoExtension|circular": "no output can match it, as when a $ref leads only back to itself",
    r"Pointer '(.*)' does not exist": r"the $ref to #\1 names nothing in the schema",
    r"Resource '(?:json-schema:///)?(.*)' is not present": r"the $ref to \1 is outside the schema, and none is fetched",
    r"oneOf constraints are not supported": "oneOf needs choices that can't overlap; use anyOf",
    r"Current row has|lexer.* too (big|large|expensive)|Too many items|[Ff]uel|too many states|too big \(limit": (
        "it allows too many alternatives at one place; use fewer optional properties, enum values or repetitions"
    ),
}


def _without_unicode_normalization(normalizer: Any) -> Any:
    """Removes NFC, NFD, NFKC and NFKD from the `normalizer` of a tokenizer.json."""
    if not normalizer:
        return None
    stages = normalizer.get("normalizers", [normalizer])
    kept = [stage for stage in stages if not stage["type"].startswith("NF")]
    return {"type": "Sequence", "normalizers": kept} if kept else None


def serialize_vocabulary(tokenizer_json: str, vocab_size: int, control_tokens: dict[str, int]) -> bytes:
    """Returns the compressed copy of a tokenizer that `GrammarCompiler` takes.

    llguidance uses it to tokenise the text that a grammar forces. That text must not be altered or become a control
    token, so the copy has no Unicode normalisation or post-processor, and its control tokens have other spellings.
    """
    tokenizer = json.loads(tokenizer_json)
    respelled = {spelling: f"<\0{token}>" for spelling, token in control_tokens.items()}
    for added in tokenizer["added_tokens"]:
        added["content"] = respelled.get(added["content"], added["content"])
    model = tokenizer["model"]
    pieces = model["vocab"]
    if isinstance(pieces, dict):
        model["vocab"] = {respelled.get(piece, piece): token for piece, token in pieces.items()}
        model["unk_token"] = respelled.get(model.get("unk_token"), model.get("unk_token"))
        model["merges"] = [pair for pair in model.get("merges", ()) if not respelled.keys() & {*pair, "".join(pair)}]
    else:  # a Unigram model lists its pieces with their scores
        model["vocab"] = [[respelled.get(piece, piece), score] for piece, score in pieces]
    tokenizer["normalizer"] = _without_unicode_normalization(tokenizer["normalizer"])
    tokenizer["post_processor"] = None
    return zlib.compress(f"{vocab_size} {json.dumps(tokenizer)}".encode(), level=1)


def describe_failure(matcher: "LLMatcher") -> str:
    """Returns a matcher's error as one line for the client, without llguidance's excerpt of the generated grammar."""
    message = re.split(r"\n\s*\d+ \||\n<state>", matcher.get_error())[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    message = " ".join(message.split())
    for pattern, plain in _PLAIN_MESSAGES.items():
        if found := re.search(pattern, message):
            return found.expand(plain)[:_MAX_ERROR_CHARS]
    return message[:_MAX_ERROR_CHARS]


class GrammarCompiler:
    """Compiles grammars for one model in background threads, and caches the most recent. It is thread-safe.

    llguidance releases the GIL while it compiles or computes a mask, so the engine keeps stepping meanwhile.
    """

    def __init__(self, vocabulary: bytes, limits: RequestLimits) -> None:
        """`vocabulary` is the result of `serialize_vocabulary`."""
        from llguidance import LLTokenizer

        # Why this model can take no grammar, or "" if it can. It still serves requests that have none.
        self._unsupported_reason = "" if limits.eos_tokens else "it has no end-of-sequence token"
        tokenizer_size, tokenizer_json = zlib.decompress(vocabulary).decode().split(" ", 1)
        try:
            vocab_size = max(int(tokenizer_size), limits.vocab_size)
            self._tokenizer = LLTokenizer(tokenizer_json, vocab_size, list(limits.eos_tokens) or None)
        except ValueError as error:
            self._unsupported_reason = self._unsupported_reason or f"llguidance can't read its tokenizer: {error}"
        self._start_cached = lru_cache(_MAX_CACHED_GRAMMARS)(self._start)
        self._lock = threading.Lock()

    def compile(self, grammar: str) -> "Future[LLMatcher]":
        """Starts to compile a grammar, unless it is cached. Callers share the matcher, so each must use a copy."""
        with self._lock:
            return self._start_cached(grammar)

    def check(self, grammar: str, field: str) -> None:
        """Waits for a grammar to compile, and raises a RequestError that names `field` if it can't be enforced."""
        if self._unsupported_reason:
            raise RequestError(field, f"this model's output can't be constrained, since {self._unsupported_reason}")
        future = self.compile(grammar)
        # A process of low priority may get little of the time that passes, so its CPU time must run out too.
        cpu_deadline = time.process_time() + MAX_COMPILE_SECONDS
        wait([future], MAX_COMPILE_SECONDS)
        while not future.done() and time.process_time() < cpu_deadline:
            wait([future], _COMPILE_POLL_SECONDS)
        if not future.done():
            raise RequestError(field, f"takes over {MAX_COMPILE_SECONDS} s to compile")
        matcher = future.result()
        if matcher.is_error():
            raise RequestError(field, f"can't be enforced: {describe_failure(matcher)}")

    def _start(self, grammar: str) -> "Future[LLMatcher]":
        future: Future[LLMatcher] = Future()
        previous_stack_bytes = threading.stack_size(_COMPILE_STACK_BYTES)
        threading.Thread(target=lambda: future.set_result(self._compile(grammar)), daemon=True).start()
        threading.stack_size(previous_stack_bytes)
        return future

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)  # a matcher stores its error, and never raises
        matcher.compute_bitmask()  # the first mask reveals a grammar that allows no output
        return matcher
