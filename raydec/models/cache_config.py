"""The sizes of one rank's caches: KV pages, state slots and resident pages."""

from dataclasses import dataclass

# Tokens per page. It repeats `raydec_kernels.PAGE_SIZE`, which can't be imported without torch. A test compares them.
PAGE_SIZE = 16
# One in this many of a sequence's resident pages is kept for its most recent tokens.
_RESIDENT_PAGES_PER_RECENT_PAGE = 4


def pages_for(tokens: int) -> int:
    """The number of pages that hold this many tokens."""
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Residency:
    """Under `resident_tokens`, the pages that a full-attention layer keeps on the device for each sequence.

    The pages that the current step writes come on top of these. See `layers/resident_cache.py`.
    """

    recent_pages: int  # the latest pages
    selected_pages: int  # the sequence's first page, and the older pages that score best

    @classmethod
    def from_tokens(cls, tokens: int) -> "Residency":
        """Splits a budget of tokens per sequence into recent and selected pages."""
        num_pages = pages_for(tokens)
        num_recent = num_pages // _RESIDENT_PAGES_PER_RECENT_PAGE
        return cls(recent_pages=num_recent, selected_pages=num_pages - num_recent)


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    """What each layer allocates its cache from.

    A state slot holds what a sequence keeps outside its pages: a ring of keys and values in each sliding-window layer,
    and the recurrent state of each Gated DeltaNet layer.
    """

    num_pages: int  # in each full-attention layer
    max_running: int = 1  # sequences that may run at once, each with a state slot
    num_snapshots: int = 0  # further state slots, which hold snapshots for the prefix cache
    num_host_pages: int = 0  # that the prefix cache keeps in host memory, once it has evicted them
    num_host_snapshots: int = 0
    max_step_tokens: int = 512  # the most tokens that one step writes for one sequence
    max_depth: int = 16  # the most draft tokens that one step verifies for one sequence
    dtype: str = "auto"  # of the keys and values: the `kv_cache_dtype` setting
    on_gpu: bool = False
    residency: Residency | None = None  # None keeps all pages on the device, which is exact attention

    @property
    def element_bytes(self) -> int:
        """The size of one cached value. By default it is 16 bits on a GPU, and float32 on a CPU."""
        if self.dtype == "fp8":
            return 1
        return 2 if self.on_gpu or self.dtype == "bf16" else 4

    @property
    def num_state_slots(self) -> int:
        return self.max_running + self.num_snapshots

    def ring_pages(self, window: int) -> int:
        """The pages in a sliding-window ring: enough for one step's tokens and the window before the first of them."""
        return pages_for(window - 1 + self.max_step_tokens)

    def log_rows(self, conv_kernel_size: int) -> int:
        """The input rows that a Gated DeltaNet layer keeps in each state slot's log.

        The recurrent state may wait up to a page behind the sequence, at a snapshot boundary. The draft tokens come
        after the sequence's end, and the convolution reads the rows before the first uncommitted one.
        """
        return PAGE_SIZE + self.max_depth + conv_kernel_size

    @property
    def resident_pages(self) -> int:
        """The device pages of one sequence in one full-attention layer, or 0 without a resident budget."""
        if self.residency is None:
            return 0
        return self.residency.selected_pages + self.residency.recent_pages + pages_for(self.max_step_tokens)
