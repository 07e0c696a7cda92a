"""The operations that every back end provides.

Shapes: T tokens, S sequences, R sampled rows, H hidden size, D head size, E experts, V vocabulary.
Activations are float32 and indices int64. Every operation is batch-invariant: the bits of an output
row don't depend on which other rows are in the call.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

PAGE_SIZE = 16


@dataclass(frozen=True, slots=True)
class Weight:
    """A matrix [outputs, inputs], or a stack of E of them, in its back end's own layout."""

    data: Tensor
    outputs: int
    inputs: int
    gated: bool = False  # holds a gate and an up matrix, and yields silu(gate x) * (up x)
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's pages, in its back end's own layout."""

    keys: Tensor
    values: Tensor
    heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class Ragged:
    """Where the rows of a flat batch belong.

    A decode at position 40 beside a 3-token prompt has positions [40, 0, 1, 2] and starts [0, 1, 4].
    The tensors are contiguous.
    """

    positions: Tensor  # [T]
    slots: Tensor  # [T] page * PAGE_SIZE + offset, where the row's key and value go
    starts: Tensor  # [S + 1] each sequence's first row
    page_table: Tensor  # [S, most pages]


class Kernels(Protocol):
    name: str

    def compile(self) -> None:
        """Compiles every kernel, or loads it from the cache, so that no request waits for one."""

    def pack(self, matrix: Tensor, up: Tensor | None = None, bias: Tensor | None = None) -> Weight:
        """Lays out [outputs, inputs] or [E, outputs, inputs], keeping its precision.

        With `up`, `matrix` is the gate of a SwiGLU pair, and `bias` is the gate's followed by up's.
        """

    def new_cache(self, pages: int, heads: int, head_dim: int) -> KVCache: ...

    def embed(self, tokens: Tensor, table: Weight, scale: float) -> Tensor:
        """Rows of the table [V, H], scaled: [T, H]."""

    def matmul(self, x: Tensor, weight: Weight) -> Tensor:
        """[T, inputs] to [T, outputs]."""

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, gain: Tensor, eps: float) -> Tensor:
        """Adds `scale * delta` to `residual` [T, H] in place, and returns its RMS norm."""

    def rope_store(
        self,
        qkv: Tensor,
        batch: Ragged,
        rotations: Tensor,
        head_gains: Tensor | None,
        eps: float,
        cache: KVCache,
    ) -> Tensor:
        """Rotates queries and keys, caches keys and values, and returns the queries [T, heads * D].

        `qkv` is [T, (heads + 2 * KV heads) * D]. `rotations` is [positions, D]: cosines, then sines.
        `head_gains` [2, D] asks for an RMS norm of each query and key head first. `qkv` may be overwritten.
        """

    def attend(self, queries: Tensor, batch: Ragged, cache: KVCache, scale: float) -> Tensor:
        """Causal attention of each row over its own sequence's pages: [T, heads * D]."""

    def route(self, x: Tensor, router: Weight, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
        """Each row's best experts [T, top_k], lowest id first among ties, and their softmax shares."""

    def experts(
        self, x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Weight, down: Weight, touched: Tensor
    ) -> Tensor:
        """Sums the chosen experts' outputs [T, H]. Adds the number of distinct experts to `touched`."""

    def probabilities(self, logits: Tensor, filters: Tensor) -> Tensor:
        """The distribution to sample from [R, V].

        `filters` is [R, 4]: temperature, top-k (0 for all), top-p and min-p, applied in that order.
        Tokens that tie at a cut all stay. Temperature 0 puts all mass on the first largest logit.
        """

    def draw(self, weights: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Samples a token [R] from each row of `weights` [R, V], with the noise of its key [R].

        The winner has the largest weight / exponential noise, which is the Gumbel-max rule.
        Also returns its lead [R]: best / (best + runner-up).
        """
