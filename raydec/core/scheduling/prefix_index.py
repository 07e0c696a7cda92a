"""The prefix cache's hashes, and its index from a hash to the page that holds those tokens."""

import hashlib
from array import array
from collections.abc import Container

_HASH_BYTES = 16


def salt_digest(cache_salt: str) -> bytes:
    """Returns the start of a salted chain of hashes. It is personalised, so no salt can equal the hash of a prefix."""
    if not cache_salt:
        return b""
    return hashlib.blake2b(cache_salt.encode(), digest_size=_HASH_BYTES, person=b"cache_salt").digest()


def extend_prefix_hashes(
    prefix_hashes: list[bytes], tokens: list[int], page_size: int, num_pages: int, cache_salt: bytes
) -> None:
    """Appends to `prefix_hashes` until it covers the first `num_pages` pages of `tokens`.

    Like vLLM's block hashes, each is chained to the one before, so hash i identifies `tokens[: (i + 1) * page_size]`.
    The chain starts at `cache_salt`, so requests with different salts share no hash.
    """
    for index in range(len(prefix_hashes), num_pages):
        parent_hash = prefix_hashes[-1] if prefix_hashes else cache_salt
        page_tokens = array("i", tokens[index * page_size : (index + 1) * page_size]).tobytes()
        prefix_hashes.append(hashlib.blake2b(parent_hash + page_tokens, digest_size=_HASH_BYTES).digest())


class PrefixIndex:
    """A one-to-one map between prefix hashes and the full pages that hold their keys and values."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._hash_by_page

    def longest_match(
        self,
        prefix_hashes: list[bytes],
        tokens: list[int],
        max_pages: int,
        cache_salt: bytes,
        on_host: Container[bytes],
    ) -> list[int | None]:
        """Returns the cached pages that `tokens` starts with, and None for each one that is only `on_host`.

        It extends `prefix_hashes` as far as it looks.
        """
        pages = []
        for index in range(max_pages):
            extend_prefix_hashes(prefix_hashes, tokens, self._page_size, index + 1, cache_salt)
            page = self._page_by_hash.get(prefix_hashes[index])
            if page is None and prefix_hashes[index] not in on_host:
                break
            pages.append(page)
        return pages

    def add(self, prefix_hash: bytes, page: int) -> None:
        """Indexes a page, unless another page already holds the same prefix."""
        if self._page_by_hash.setdefault(prefix_hash, page) == page:
            self._hash_by_page[page] = prefix_hash

    def hash_of(self, page: int) -> bytes:
        return self._hash_by_page[page]

    def remove(self, page: int) -> None:
        del self._page_by_hash[self._hash_by_page.pop(page)]

    def audit(self) -> None:
        """Asserts that the two directions of the map agree."""
        assert {page: prefix_hash for prefix_hash, page in self._page_by_hash.items()} == self._hash_by_page
