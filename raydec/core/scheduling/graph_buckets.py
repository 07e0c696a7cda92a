"""The token counts that a GPU's steps are padded to. Each has one CUDA graph, for any mix of streams and depths."""

from bisect import bisect_left

BUCKETS = (*range(1, 9), 10, 12, 14, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 192, 256)


def bucket_of(tokens: int) -> int:
    """A larger step takes long enough to hide its launches, and is left as it is."""
    return BUCKETS[bisect_left(BUCKETS, tokens)] if tokens <= BUCKETS[-1] else tokens
