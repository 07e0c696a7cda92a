"""llguidance: which tokens a grammar allows next."""

import re
import zlib
from functools import lru_cache
from typing import TYPE_CHECKING

from raydec.core.errors import RequestError
from raydec.core.request import Limits

if TYPE_CHECKING:
    from llguidance import LLMatcher

_KEPT_GRAMMARS = 32  # an agent sends the same tools with every turn


def describe_failure(matcher: "LLMatcher") -> str:
    """Without the lines of our grammar that llguidance quotes."""
    lines = re.split(r"\n\s*\d+ \||\n<state>", matcher.get_error())[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", lines).split())[:400]


class Grammars:
    """Compiling and masking let go of the GIL, so threads may call these while steps go on."""

    def __init__(self, vocabulary: bytes, limits: Limits) -> None:
        """`vocabulary` is as `Tokenizer.packed` gives it."""
        from llguidance import LLTokenizer

        self._problem = "" if limits.eos_tokens else "it has no end-of-sequence token"
        size, described = zlib.decompress(vocabulary).decode().split(" ", 1)
        try:
            self._tokenizer = LLTokenizer(described, max(int(size), limits.vocab_size), list(limits.eos_tokens) or None)
        except ValueError as error:
            self._problem = self._problem or f"llguidance can't read its tokenizer: {error}"
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # which finds a grammar that allows nothing
        return matcher

    def start(self, grammar: str) -> "LLMatcher":
        return self._compiled(grammar).deep_copy()

    def check(self, grammar: str, field: str) -> None:
        if self._problem:
            raise RequestError(field, f"this model's output can't be constrained, since {self._problem}")
        if (matcher := self._compiled(grammar)).is_error():
            raise RequestError(field, f"can't be enforced: {describe_failure(matcher)}")
