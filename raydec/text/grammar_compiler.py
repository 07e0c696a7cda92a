"""llguidance: which tokens a grammar allows next."""

import json
import re
import threading
import zlib
from concurrent.futures import Future
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from raydec.core.errors import RequestError
from raydec.core.request import Limits

if TYPE_CHECKING:
    from llguidance import LLMatcher

_KEPT_GRAMMARS = 32  # an agent sends the same tools with every turn
_STACK_BYTES = 256 << 20  # llguidance recurses through a schema, and an overflow would end the process
MAX_COMPILE_SECONDS = 20


def _without_unicode_forms(normalizer: Any) -> Any:
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    kept = [step for step in steps if not step["type"].startswith("NF")]
    return {"type": "Sequence", "normalizers": kept} if kept else None


def pack_vocabulary(tokenizer_json: str, size: int, controls: dict[str, int]) -> bytes:
    """llguidance tokenises the text that it forces. That must stay as it is, and never become a control token."""
    described, hidden = json.loads(tokenizer_json), {name: f"<\0{token}>" for name, token in controls.items()}
    for token in described["added_tokens"]:
        token["content"] = hidden.get(token["content"], token["content"])
    model = described["model"]
    if isinstance(pieces := model["vocab"], dict):
        model["vocab"] = {hidden.get(piece, piece): token for piece, token in pieces.items()}
        model["unk_token"] = hidden.get(model.get("unk_token"), model.get("unk_token"))
        model["merges"] = [pair for pair in model.get("merges", ()) if not hidden.keys() & {*pair, "".join(pair)}]
    else:
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in pieces]
    described |= {"normalizer": _without_unicode_forms(described["normalizer"]), "post_processor": None}
    return zlib.compress(f"{size} {json.dumps(described)}".encode(), 1)


def describe_failure(matcher: "LLMatcher") -> str:
    """Without the lines of our grammar that llguidance quotes."""
    lines = re.split(r"\n\s*\d+ \||\n<state>", matcher.get_error())[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", lines).split())[:400]


class GrammarCompiler:
    """Compiling and masking let go of the GIL, so threads may call these while steps go on."""

    def __init__(self, vocabulary: bytes, limits: Limits) -> None:
        """`vocabulary` is as `pack_vocabulary` gives it."""
        from llguidance import LLTokenizer

        self._problem = "" if limits.eos_tokens else "it has no end-of-sequence token"
        size, described = zlib.decompress(vocabulary).decode().split(" ", 1)
        try:
            self._tokenizer = LLTokenizer(described, max(int(size), limits.vocab_size), list(limits.eos_tokens) or None)
        except ValueError as error:
            self._problem = self._problem or f"llguidance can't read its tokenizer: {error}"
        self._started, self._lock = lru_cache(_KEPT_GRAMMARS)(self._start), threading.Lock()

    def compile(self, grammar: str) -> "Future[LLMatcher]":
        """All who ask for one grammar share its thread and its matcher, so they must copy that."""
        with self._lock:
            return self._started(grammar)

    def _start(self, grammar: str) -> "Future[LLMatcher]":
        future: Future[LLMatcher] = Future()
        usual = threading.stack_size(_STACK_BYTES)
        threading.Thread(target=lambda: future.set_result(self._compile(grammar)), daemon=True).start()
        threading.stack_size(usual)
        return future

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)  # it keeps its errors, and raises none
        matcher.compute_bitmask()  # which finds a grammar that allows nothing
        return matcher

    def check(self, grammar: str, field: str) -> None:
        if self._problem:
            raise RequestError(field, f"this model's output can't be constrained, since {self._problem}")
        try:
            matcher = self.compile(grammar).result(MAX_COMPILE_SECONDS)
        except TimeoutError:
            raise RequestError(field, f"takes over {MAX_COMPILE_SECONDS} s to compile") from None
        if matcher.is_error():
            raise RequestError(field, f"can't be enforced: {describe_failure(matcher)}")
