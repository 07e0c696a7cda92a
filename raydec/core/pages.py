"""The pool of KV cache pages, and the prefix index over it."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field


def extend_digests(digests: list[bytes], tokens: list[int], size: int, count: int) -> None:
    """Grows `digests` to `count`. Digest i stands for all of `tokens[: (i + 1) * size]`."""
    for index in range(len(digests), count):
        content = array("i", tokens[index * size : (index + 1) * size]).tobytes()
        digests.append(hashlib.blake2b((digests[-1] if digests else b"") + content, digest_size=16).digest())


@dataclass
class Holding:
    """One sequence's pages."""

    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    published: int = 0  # leading pages that the index has been offered


class PagePool:
    """A page is held, blank, or idle: unheld, but still findable by its prefix until it is reused."""

    def __init__(self, pages: int, page_size: int, prefix_cache: bool = True) -> None:
        self.size, self.page_size = pages, page_size
        self._prefix_cache = prefix_cache
        self._holders = [0] * pages
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def open(self, holding: Holding, tokens: list[int]) -> int | None:
        """Takes pages for all of `tokens`. Returns how many are cached already, or None if there's no room.

        The last token never counts as cached, since its logits are needed.
        """
        hits: list[int] = []
        for index in range((len(tokens) - 1) // self.page_size):
            extend_digests(holding.digests, tokens, self.page_size, index + 1)
            if (page := self._page_of.get(holding.digests[index])) is None:
                break
            hits.append(page)
        if self._pages_for(len(tokens)) - sum(self._holders[page] > 0 for page in hits) > self.free:
            return None
        for page in hits:
            self._holders[page] += 1
            self._idle.pop(page, None)
        holding.pages, holding.published = hits, len(hits)
        self.grow(holding, len(tokens))
        return holding.published * self.page_size

    def room(self, holding: Holding) -> int:
        """The length that `holding` could grow to."""
        return (len(holding.pages) + self.free) * self.page_size

    def grow(self, holding: Holding, length: int) -> bool:
        if length > self.room(holding):
            return False
        for _ in range(self._pages_for(length) - len(holding.pages)):
            if self._blank:
                page = self._blank.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                del self._page_of[self._digest_of.pop(page)]
            self._holders[page] = 1
            holding.pages.append(page)
        return True

    def shrink(self, holding: Holding, length: int) -> None:
        """Lets go from the end, so that a prefix outlives what followed it."""
        while len(holding.pages) > self._pages_for(length):
            page = holding.pages.pop()
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
        holding.published = min(holding.published, len(holding.pages))

    def publish(self, holding: Holding, tokens: list[int], computed: int) -> None:
        """Offers the index each full page of the first `computed` tokens, which must be final."""
        full = computed // self.page_size
        if not self._prefix_cache or full <= holding.published:
            return
        extend_digests(holding.digests, tokens, self.page_size, full)
        for index in range(holding.published, full):
            digest, page = holding.digests[index], holding.pages[index]
            if self._page_of.setdefault(digest, page) == page:
                self._digest_of[page] = digest
        holding.published = full

    def audit(self, holdings: list[Holding]) -> None:
        """Fails unless every page is accounted for exactly once."""
        holders = [0] * self.size
        for holding in holdings:
            for page in holding.pages:
                holders[page] += 1
        assert holders == self._holders, "holder counts differ from the holdings"
        assert sorted([*self._blank, *self._idle]) == [page for page in range(self.size) if not holders[page]]
        assert {page: digest for digest, page in self._page_of.items()} == self._digest_of
        assert all(page in self._digest_of for page in self._idle)
        assert not any(page in self._digest_of for page in self._blank)
