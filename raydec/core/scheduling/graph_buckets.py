"""The token counts that steps on a GPU are padded to, which vLLM calls CUDA graph capture sizes.

Each bucket has one CUDA graph, which serves any mix of sequences and draft depths.
"""

from bisect import bisect_left

GRAPH_BUCKETS = (*range(1, 9), 10, 12, 14, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 192, 256)


def round_up_to_bucket(num_tokens: int) -> int:
    """Rounds a step's token count up to its bucket.

    A step beyond the largest bucket is not padded. It runs long enough to hide its kernel launches without a graph.
    """
    return GRAPH_BUCKETS[bisect_left(GRAPH_BUCKETS, num_tokens)] if num_tokens <= GRAPH_BUCKETS[-1] else num_tokens
