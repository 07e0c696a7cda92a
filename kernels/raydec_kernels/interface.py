"""The operations that every back end provides, and the types that they take.

Letters in shapes: T tokens in the batch, S sequences, R rows to sample, H hidden size, D head size, E experts and
V vocabulary size. Activations are float32 and indices are int64. On a GPU, an activation that only tensor cores will
read has their type.

Every operation is batch-invariant: the bits of an output row don't depend on which other rows are in the batch.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from raydec_kernels.cache_shard import CacheShard
from raydec_kernels.quantized import Matrix, QuantizedMatrix

PAGE_SIZE = 16  # tokens per page of the KV cache (vLLM's block size)
# The types that a KV cache can be given, besides "auto", which is the back end's own `dtype`.
CACHE_DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
GATE_FUNCTIONS = ("sigmoid", "softplus", "silu")
# (alpha, limit) of gpt-oss's clamped SwiGLU, which is
# (clip(up, -limit, limit) + 1) * g * sigmoid(alpha * g), where g = min(gate, limit).
SwigluClamp = tuple[float, float]


class WeightMatrix(NamedTuple):
    """One linear layer's weights, [out_features, in_features], before a back end packs them.

    If `up` is given, the layer is a fused SwiGLU: `matrix` is the gate projection, `up` is the up projection, and
    `bias` holds the gate's biases followed by up's.
    """

    matrix: Matrix
    up: Matrix | None = None
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """One matrix, or a stack of equally shaped ones such as a layer's experts, as `Kernels.pack` returns it."""

    data: Any  # private to the back end that packed it
    num_matrices: int  # matrices in the stack
    out_features: int  # for a fused SwiGLU, the width after the activation
    in_features: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class ExpertRouter:
    """A mixture-of-experts router: its projection, and the rule that picks each token's top-k experts.

    Scores are the softmax of the logits. With a correction bias they are sigmoids instead, as in DeepSeek-V3.
    """

    weight: PackedWeight  # [E, H]
    top_k: int
    normalize: bool  # whether a token's top-k weights are rescaled to sum to 1, before `scale` is applied
    correction_bias: Tensor | None = None  # [E] e_score_correction_bias: affects the selection, not the top-k weights
    num_groups: int = 1  # grouped top-k: the experts form this many equal groups
    topk_groups: int = 1  # and only this many groups are eligible, ranked by the sum of their two best scores
    scale: float = 1.0  # routed_scaling_factor
    softcap: float = 0.0  # if not 0, the logits become softcap * tanh(logits / softcap)


@dataclass(frozen=True, slots=True)
class SharedExpert:
    """An MLP that every token of an MoE layer goes through."""

    gate_up: PackedWeight
    down: PackedWeight
    gate: PackedWeight | None  # [1, H] gives the logit of a sigmoid gate on its output


@dataclass(frozen=True, slots=True, kw_only=True)
class MoeWeights:
    """One rank's parameters of an MoE layer."""

    router: ExpertRouter
    gate_up: PackedWeight  # one SwiGLU pair per local expert
    down: PackedWeight
    local_experts: range
    shared_expert: SharedExpert | None = None


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's paged KV cache. Both tensors are [pages, KV heads, ...], and the back end chooses the rest.

    An MLA cache stores one latent vector per token, which serves as both key and value. There, `keys is values`.
    """

    keys: Tensor
    values: Tensor
    num_kv_heads: int
    head_dim: int
    shard: CacheShard | None = None  # set if an MLA cache is split over ranks by position


@dataclass(frozen=True, slots=True, kw_only=True)
class MlaWeights:
    """One rank's parameters of an MLA layer, between its qkv_a and o_proj projections."""

    cos_sin_cache: Tensor  # [positions, qk_rope_head_dim] RoPE's cosines, then its sines
    rope_interleave: bool  # RoPE pairs neighbouring values, and not the two halves of a head
    eps: float  # of both norms
    kv_a_norm: Tensor
    q_a_norm: Tensor | None  # None if there is no q_lora_rank, and queries are projected from the hidden state
    q_proj: PackedWeight  # without a bias; the checkpoint's q_b_proj if there is a q_lora_rank
    w_uk: PackedWeight  # the key half of kv_b_proj, unquantised, per head: qk_nope_head_dim to kv_lora_rank
    w_uv: PackedWeight  # its value half, per head: kv_lora_rank to v_head_dim

    @property
    def rope_dim(self) -> int:
        return self.cos_sin_cache.shape[1]


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Says which sequence, position and KV cache slot each token of a flattened batch belongs to.

    For example, a decode at position 40 followed by a 3-token prompt has positions [40, 0, 1, 2] and query_start_loc
    [0, 1, 4]. If their page tables are [7, 2, 5] and [9], slot_mapping is [5 * 16 + 8, 144, 145, 146].

    All tensors are contiguous, and sequences may be padding, with no tokens. On a GPU the page table may be strided,
    and tokens may be padding too.
    """

    positions: Tensor  # [T] each token's position in its sequence, for RoPE
    cache_positions: Tensor  # [T] the position, minus any earlier tokens whose pages are not in the page table
    slot_mapping: Tensor  # [T] page * PAGE_SIZE + offset: where the token's key and value are stored
    query_start_loc: Tensor  # [S + 1] the index of each sequence's first token, and then T
    page_table: Tensor  # [S, max pages]; an index past the end wraps around, which gives sliding windows a ring buffer
    page_size: int = PAGE_SIZE  # or 1 in a table from `over_slots`

    def over_slots(self, slots: Tensor) -> "AttentionMetadata":
        """Returns metadata with which each token attends only to its row of `slots`, as `select_keys` gives them.

        Each token becomes a sequence of its own, with pages of one key. It suits only an MLA cache that isn't split.
        """
        num_tokens, top_k = slots.shape
        last_keys = self.cache_positions.clamp(max=top_k - 1)
        query_start_loc = torch.arange(num_tokens + 1, device=slots.device)
        return AttentionMetadata(self.positions, last_keys, self.slot_mapping, query_start_loc, slots, page_size=1)


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """A Gated DeltaNet layer's parameters, other than its projections.

    The layer's input has C columns: queries, keys and values, then `b` and `a` with one column per value head.
    The write strength is beta = sigmoid(b), and the state decays by exp(-exp(A_log) * softplus(a + dt_bias)).
    """

    num_key_heads: int
    conv_weight: Tensor  # [conv kernel size, columns of the queries, keys and values] the causal conv1d's weights
    decay_rates: Tensor  # [value heads] exp(A_log)
    dt_bias: Tensor  # [value heads] dt_bias


@dataclass(frozen=True, slots=True)
class DeltaState:
    """A Gated DeltaNet layer's state, for every state slot.

    A recurrent update can't be undone, so the recurrent state includes only committed tokens: those that can no
    longer be rejected. The inputs of the latest tokens are kept in the input log, and the next step replays the
    uncommitted ones that were accepted. Rejecting a draft therefore costs nothing. The log is also the conv1d's state.
    """

    recurrent: Tensor  # [state slots, value heads, key head size, value head size]
    input_log: Tensor  # [state slots, log rows, C] a ring buffer: a token's input is in row position % log rows


class Kernels(Protocol):
    """The operations of a model's forward pass and of sampling, as one back end implements them."""

    name: str
    device: torch.device  # where tensor arguments must be, except weights to pack and page indices
    dtype: torch.dtype  # of the matmuls' operands and of the KV cache

    @property
    def activation_dtype(self) -> str:
        """Any further rounding of a matmul's input: see `activations.py`."""

    def compile(self) -> None:
        """Compiles the kernels that every model uses, or loads them from disk. The others compile on first use."""

    def quantize(self, matrix: Tensor, kind: str, group_size: int) -> QuantizedMatrix:
        """Rounds a float matrix to symmetric INT4 or INT8, with a bfloat16 scale for each group of up to 32 inputs.

        An INT4 group's scale is the one of several candidates that gives the least squared error.
        """

    def pack(
        self, matrices: Iterable[WeightMatrix], num_matrices: int = 1, clamp: SwigluClamp | None = None
    ) -> PackedWeight:
        """Repacks matrices of one shape and format into the order that this back end's matmul reads.

        Quantised matrices stay quantised. `matrices` is consumed one at a time, so a generator saves memory.
        """

    def new_cache(
        self,
        num_pages: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: str = "auto",
        latent: bool = False,
        on_host: bool = False,
        shard: CacheShard | None = None,
    ) -> KVCache:
        """Allocates one layer's KV cache.

        `dtype` is "auto" or one of CACHE_DTYPES, where FP8 is E4M3 and saturates at +-448. `latent` makes an MLA cache.
        `on_host` keeps it in host memory. With a `shard`, an MLA cache holds only this rank's slots of each page.
        """

    def copy_pages(self, src: KVCache, dst: KVCache, src_indices: Tensor, dst_indices: Tensor) -> None:
        """Copies pages between caches, one KV head at a time. An index is page * num_kv_heads + head."""

    def page_keys(self, cache: KVCache, pages: Tensor) -> Tensor:
        """Returns the keys stored in `pages`, as float32 [len(pages), KV heads, PAGE_SIZE, D]."""

    def embed(self, tokens: Tensor, table: PackedWeight, scale: float) -> Tensor:
        """Looks up `tokens` [T] in the unquantised `table` [V, H], and returns the rows times `scale`: [T, H]."""

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Applies a linear layer, with its bias and any fused SwiGLU: [T, in_features] to [T, out_features].

        For a stack of matrices this is a batched matmul: `x` is [num_matrices, T, in_features], with any strides.
        """

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, scale: float, norm_weight: Tensor, eps: float
    ) -> Tensor:
        """Adds `scale * delta` to `residual` [T, H] in place, and returns the RMS norm of the sum."""

    def gate(self, x: Tensor, logits: Tensor, function: str) -> Tensor:
        """Returns `x` [T, N] times `function(logits)` [T, G], where each gate covers N / G adjacent columns.

        `function` is one of GATE_FUNCTIONS.
        """

    def rope_store(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        cos_sin_cache: Tensor,
        qk_norm_weights: Tensor | None,
        eps: float,
        cache: KVCache,
    ) -> Tensor:
        """Applies RoPE to queries and keys, writes keys and values to the cache, and returns queries [T, heads * D].

        `qkv` is [T, (heads + 2 * KV heads) * D], or has no values for an MLA cache. It may be overwritten.
        `cos_sin_cache` is [positions, rotary_dim]: cosines, then sines. The first rotary_dim elements of each head are
        rotated, in NeoX style. With `qk_norm_weights` [2, D], each query and key head is RMS-normalised first.
        """

    def attend(
        self,
        queries: Tensor,
        metadata: AttentionMetadata,
        cache: KVCache,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        value_offset: int = 0,
    ) -> Tensor:
        """Computes causal paged attention of each token over its own sequence, and returns [T, heads * D].

        With a sliding `window`, a token sees that many keys, including its own. `sinks` [heads] are attention sinks:
        one extra logit per head, which counts in the softmax's denominator but has no value vector.

        An MLA cache's values are its keys from element `value_offset` on, and the output's heads are that much
        narrower. A split cache takes no window or sinks, and all its ranks must make the call together.
        """

    def mla_queries(
        self, x: Tensor, compressed: Tensor, weights: MlaWeights, metadata: AttentionMetadata, cache: KVCache
    ) -> Tensor:
        """Caches each token's [rotated key, normalised latent], and returns queries of that form: [T, heads * D].

        `compressed` is the qkv_a projection of `x`: the latent, the key's RoPE part, and any compressed query.
        """

    def mla_attend(
        self,
        queries: Tensor,
        weights: MlaWeights,
        metadata: AttentionMetadata,
        cache: KVCache,
        scale: float,
        window: int = 0,
    ) -> Tensor:
        """Attends over the latents as `attend` does, and applies w_uv: [T, heads * v_head_dim]."""

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, metadata: AttentionMetadata, cache: KVCache, top_k: int
    ) -> Tensor:
        """The indexer of DeepSeek's sparse attention. Returns the slots [T, top_k] of each token's best keys.

        `cache` has one key per token, as an MLA cache does. A key's score is the sum over the heads of `head_weights`
        [T, heads] times relu(query . key), with `queries` [T, heads * D]. The earlier key wins a tie. A row lists its
        slots in the order of their positions. If a token sees fewer than `top_k` keys, the rest of it is undefined.
        """

    def gated_delta(
        self, x: Tensor, metadata: AttentionMetadata, state_updates: Tensor, rule: DeltaRule, state: DeltaState
    ) -> Tensor:
        """Applies the causal conv1d and the gated delta rule: [T, C] to [T, value heads * value head size].

        `state_updates` is [S, 3]. For each sequence it gives the state slot, `num_committed` (how many tokens the
        recurrent state includes) and `commit_until` (how many it must include afterwards). Tokens from `num_committed`
        up to the sequence's first token in `x` are replayed from the input log.
        """

    def moe(
        self, x: Tensor, weights: MoeWeights, num_active_experts: Tensor, routing_source_rows: Tensor | None = None
    ) -> Tensor:
        """Routes `x` [T, H], and returns the weighted sum of the local and the shared experts' outputs, [T, H].

        A GPU returns the sum's terms instead, as [parts, T, H]. The number of distinct experts that were selected,
        local or not, is added to the counter `num_active_experts` [1]. In a padded batch, each row is routed as its
        entry in `routing_source_rows` [T] is.
        """

    def probabilities(self, logits: Tensor, filters: Tensor) -> Tensor:
        """Turns `logits` [R, V] into the distributions to sample from, [R, V].

        `filters` is [R, 4]: temperature, top-k (0 for no limit), top-p and min-p, applied in that order. Tokens that
        tie at a cutoff are all kept. Temperature 0 puts all the probability on the first of the largest logits.
        """

    def sample(self, weights: Tensor, noise_keys: Tensor) -> tuple[Tensor, Tensor]:
        """Samples one token from each row of `weights` [R, V], which need not be normalised.

        This is the Gumbel-max trick: the token with the largest score, weight / exponential noise, wins. A row's noise
        is a pure function of its entry in `noise_keys` [R]. Returns the tokens [R] and their margins [R]. A margin is
        best score / (best + second best), so it runs from 0.5 for a tie to 1.
        """
