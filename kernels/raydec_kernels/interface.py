"""The operations that every back end provides.

Shapes: T tokens, S sequences, R sampled rows, H hidden size, D head size, E experts, V vocabulary.
Activations are float32 and indices int64. Every operation is batch-invariant: the bits of an output
row don't depend on which other rows are in the call.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from raydec_kernels.quantized import Matrix

PAGE_SIZE = 16
GATES = ("sigmoid", "softplus", "silu")
Clamp = tuple[float, float]  # alpha and limit: (clip(up) + 1) * g * sigmoid(alpha * g), where g = min(gate, limit)


class WeightMatrix(NamedTuple):
    """One matrix [outputs, inputs] to pack.

    With `up`, `matrix` is the gate of a SwiGLU pair, and `bias` is the gate's followed by up's.
    """

    matrix: Matrix
    up: Matrix | None = None
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """`count` pieces, in their back end's own layout."""

    data: Any
    count: int
    outputs: int
    inputs: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class ExpertRouter:
    """How rows choose experts. Shares come from a softmax, unless there are `corrections`."""

    weight: PackedWeight
    top_k: int
    normalize: bool  # the chosen experts' shares sum to 1, before `scale`
    corrections: Tensor | None = None  # [E] added to sigmoid scores, for the choice only
    groups: int = 1
    top_groups: int = 1  # experts come from the groups whose two best add up to most
    scale: float = 1.0
    softcap: float = 0.0


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's pages, as [pages, heads, ...] and then its back end's own layout. A latent's keys are its values."""

    keys: Tensor
    values: Tensor
    heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Where the rows of a flat batch belong.

    A decode at position 40 beside a 3-token prompt has positions [40, 0, 1, 2] and starts [0, 1, 4].
    The tensors are contiguous. On a GPU the table need not be, and rows and sequences may be padded.
    """

    positions: Tensor  # [T]
    cache_positions: Tensor  # [T] the position, less the tokens whose pages the table leaves out
    slot_mapping: Tensor  # [T] page * PAGE_SIZE + offset, where the row's key and value go
    query_start_loc: Tensor  # [S + 1] each sequence's first row
    page_table: Tensor  # [S, most pages]; a place past its end wraps around, which makes a ring


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """A Gated DeltaNet layer's small parameters. Its input rows are queries, keys, values, b and a: C in all."""

    key_heads: int
    convolution: Tensor  # [taps, channels of the queries, keys and values]
    decay_rates: Tensor  # [value heads] exp(A_log)
    step_biases: Tensor  # [value heads]


@dataclass(frozen=True, slots=True)
class DeltaState:
    """`matrices` take in only rows that are sure to stay. Later rows wait in `log`, so undoing them is free."""

    matrices: Tensor  # [slots, value heads, key size, value size]
    log: Tensor  # [slots, rows, C] the latest input rows, at position % rows


class Kernels(Protocol):
    name: str
    device: torch.device  # of every tensor that it is given, but for pieces and lists of pages
    dtype: torch.dtype  # of its products' factors, and of its caches

    def compile(self) -> None:
        """Compiles the kernels that every model uses, or loads them from the cache. The rest wait for a warm-up."""

    def pack(self, pieces: Iterable[WeightMatrix], count: int = 1, clamp: Clamp | None = None) -> PackedWeight:
        """Lays out `count` pieces of one form, a piece at a time, keeping their precision."""

    def new_cache(
        self, pages: int, heads: int, head_dim: int, fp8: bool = False, latent: bool = False, on_host: bool = False
    ) -> KVCache:
        """With `fp8`, elements are rounded to E4M3, and held within its range of 448."""

    def copy_pages(self, source: KVCache, target: KVCache, reads: Tensor, writes: Tensor) -> None:
        """Copies single heads of pages, each named by page * heads + head."""

    def page_keys(self, cache: KVCache, pages: Tensor) -> Tensor:
        """[len(pages), heads, PAGE_SIZE, D]."""

    def embed(self, tokens: Tensor, table: PackedWeight, scale: float) -> Tensor:
        """Rows of the unquantised table [V, H], scaled: [T, H]."""

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """[T, inputs] to [T, outputs]. Several pieces have rows of their own, [count, T, ...], with any strides."""

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, scale: float, gain: Tensor, eps: float) -> Tensor:
        """Adds `scale * delta` to `residual` [T, H] in place, and returns its RMS norm."""

    def gate(self, x: Tensor, logits: Tensor, function: str) -> Tensor:
        """x [T, N] times one of GATES of `logits` [T, G], each of which covers N / G neighbours."""

    def rope_store(
        self,
        qkv: Tensor,
        batch: AttentionMetadata,
        rotations: Tensor,
        qk_norm_weights: Tensor | None,
        eps: float,
        cache: KVCache,
    ) -> Tensor:
        """Rotates queries and keys, caches keys and values, and returns the queries [T, heads * D].

        `qkv` is [T, (heads + 2 * KV heads) * D], without the values for a latent. It may be overwritten.
        `rotations` is [positions, N]: cosines, then sines, for the first N values of a head.
        `head_gains` [2, D] asks for an RMS norm of each query and key head first.
        """

    def attend(
        self,
        queries: Tensor,
        batch: AttentionMetadata,
        cache: KVCache,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of each row over its own sequence's pages: [T, heads * D].

        With a `window`, a row sees that many keys, its own included. `sinks` [heads] are logits that have no value.
        """

    def gated_delta(
        self, x: Tensor, batch: AttentionMetadata, spans: Tensor, rule: DeltaRule, state: DeltaState
    ) -> Tensor:
        """The convolution and the gated delta rule: [T, C] to [T, value heads * value size].

        `spans` is [S, 3]: a sequence's slot, the tokens that its matrices have taken in, and the tokens that they
        are to have taken in afterwards. Those before its first row come from the log.
        """

    def route(self, x: Tensor, router: ExpertRouter) -> tuple[Tensor, Tensor]:
        """Each row's best experts [T, top_k], lowest id first among ties, and their shares."""

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        shares: Tensor,
        gate_up: PackedWeight,
        down: PackedWeight,
        held: range,
        touched: Tensor,
        shared: Tensor | None = None,
    ) -> Tensor:
        """Sums the outputs [T, H] of the chosen experts among the `held` ones, whose weights are given, and `shared`.

        Adds the number of distinct experts chosen, held or not, to `touched`.
        """

    def probabilities(self, logits: Tensor, filters: Tensor) -> Tensor:
        """The distribution to sample from [R, V].

        `filters` is [R, 4]: temperature, top-k (0 for all), top-p and min-p, applied in that order.
        Tokens that tie at a cut all stay. Temperature 0 puts all mass on the first largest logit.
        """

    def sample(self, weights: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Samples a token [R] from each row of `weights` [R, V], with the noise of its key [R].

        The winner has the largest weight / exponential noise, which is the Gumbel-max rule.
        Also returns its lead [R]: best / (best + runner-up).
        """
