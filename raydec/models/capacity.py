"""How much a rank's caches hold."""

from dataclasses import dataclass

PAGE_SIZE = 16  # the kernels' own, which can't be imported without torch


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Residency:
    """The pages that a full-attention layer keeps on the device for each sequence, besides one step's."""

    recent: int
    chosen: int  # the first, and the best-scoring

    @classmethod
    def of(cls, tokens: int) -> "Residency":
        pages = pages_for(tokens)
        return cls(pages // 4, pages - pages // 4)


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    pages: int
    streams: int = 1  # slots for the rings and the recurrent state of running sequences
    snapshots: int = 0  # further slots, for the prefix cache
    step_tokens: int = 512  # the most that one step writes for a sequence
    depth: int = 16  # the deepest draft
    fp8: bool = False
    on_gpu: bool = False
    residency: Residency | None = None

    @property
    def element_bytes(self) -> int:
        return 1 if self.fp8 else 2 if self.on_gpu else 4

    @property
    def slots(self) -> int:
        return self.streams + self.snapshots

    def ring_pages(self, window: int) -> int:
        return pages_for(window - 1 + self.step_tokens)

    def log_rows(self, taps: int) -> int:
        """A snapshot holds the state back by up to a page, drafts come after, and the convolution looks before."""
        return PAGE_SIZE + self.depth + taps

    @property
    def resident_pages(self) -> int:
        return self.residency.chosen + self.residency.recent + pages_for(self.step_tokens) if self.residency else 0
