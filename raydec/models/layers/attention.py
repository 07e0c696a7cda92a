"""Multi-head and grouped-query attention, full or with a sliding window."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from raydec.models.layers.base import (
    FLOPS_PER_HEAD_ELEMENT,
    AnyAttentionSpec,
    CacheCost,
    CacheRead,
    LayerSite,
    LoadContext,
)
from raydec.models.layers.kv_cache import PagedCache, new_kv_cache
from raydec.models.layers.linear import Linear, project
from raydec.models.sharding import Shard, element_range
from raydec.models.spec import RopeSpec
from raydec.models.weights.tensor_slice import TensorSlice, slice_of
from raydec.models.weights.weight_map import WeightMap, biases_of, linear_slice, row_parallel

if TYPE_CHECKING:
    from torch import Tensor

    from raydec.models.batch import ForwardBatch
    from raydec.models.cache_config import CacheConfig
    from raydec.models.layers.projection_norm import ProjectionNorm
    from raydec_kernels import Kernels

_MAX_8_BIT_QKV_WIDTH = 2  # in hidden sizes; `--quantize int4` gives a wider QKV projection 4 bits
_UNSPLIT_WINDOW_TOKENS = 128  # on a GPU, attention in so short a window has no partial results to merge


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(AnyAttentionSpec):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec
    scale: float  # multiplies the scores before the softmax
    sliding_window: int = 0  # keys that a token sees, its own included; 0 means full attention
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # an RMS norm on each query and key head, before RoPE
    norms_all_heads_together: bool = False  # as in MiniMax-M2: that norm is over a whole projection, not each head
    sinks: bool = False  # a learned logit per head that joins the softmax and has no value
    # The activation of a gate on the attention output, if there is one. The logits of a "sigmoid" gate follow each
    # head's query in q_proj. Those of a "softplus" gate come from g_proj.
    gate: str | None = None
    gate_width: int = 1  # gate logits per head: 1 or head_dim

    def can_split(self, tp: int, expert_parallel: bool) -> bool:
        return self.num_heads % tp == 0 and (self.num_kv_heads % tp == 0 or tp % self.num_kv_heads == 0)

    def local_kv_heads(self, shard: Shard) -> range:
        """The KV heads that a rank's query heads use.

        Where ranks outnumber KV heads, these are replicated: 4 ranks hold the KV heads 0, 0, 1 and 1 of 2.
        """
        query_heads = shard.local_range(self.num_heads)
        queries_per_kv_head = self.num_heads // self.num_kv_heads
        return range(query_heads[0] // queries_per_kv_head, query_heads[-1] // queries_per_kv_head + 1)

    def _queries_and_gate(self, site: LayerSite, prefix: str) -> tuple[list[TensorSlice], list[TensorSlice]]:
        heads = site.shard.local_range(self.num_heads)
        q_size = self.num_heads * self.head_dim
        if self.gate == "sigmoid":  # q_proj alternates between a head's query and that head's gate logits
            halves = [range(half * self.head_dim, (half + 1) * self.head_dim) for half in element_range(heads, 2)]
            alternating = [linear_slice(f"{prefix}q_proj", 2 * q_size, site.hidden_size, rows) for rows in halves]
            return alternating[0::2], alternating[1::2]
        queries = [linear_slice(f"{prefix}q_proj", q_size, site.hidden_size, element_range(heads, self.head_dim))]
        if not self.gate:
            return queries, []
        gate_rows = element_range(heads, self.gate_width)
        return queries, [linear_slice(f"{prefix}g_proj", self.num_heads * self.gate_width, site.hidden_size, gate_rows)]

    def weight_map(self, site: LayerSite) -> WeightMap:
        prefix = f"{site.prefix}self_attn."
        heads = site.shard.local_range(self.num_heads)
        q_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        kv_rows = element_range(self.local_kv_heads(site.shard), self.head_dim)
        queries, gate = self._queries_and_gate(site, prefix)
        qkv = queries + [linear_slice(f"{prefix}{it}_proj", kv_size, site.hidden_size, kv_rows) for it in "kv"]
        # The QKV projection loses the most accuracy at 4 bits. Beside experts, a narrow one takes little memory at 8.
        if site.has_experts and q_size + 2 * kv_size <= _MAX_8_BIT_QKV_WIDTH * site.hidden_size:
            qkv = [replace(matrix, needs_8_bits=True) for matrix in qkv]
        weight_map = {"qkv": qkv}
        if self.qkv_bias:
            weight_map["qkv_bias"] = biases_of(qkv)
        if gate:
            weight_map["output_gate"] = gate
        if self.qkv_bias and self.gate == "sigmoid":
            weight_map["output_gate_bias"] = biases_of(gate)
        if self.qk_norm:
            sizes = (q_size, kv_size) if self.norms_all_heads_together else (self.head_dim, self.head_dim)
            weight_map["qk_norm"] = [
                slice_of(f"{prefix}{it}_norm.weight", size) for it, size in zip("qk", sizes, strict=True)
            ]
        if self.sinks:
            weight_map["sinks"] = [slice_of(f"{prefix}sinks", self.num_heads, rows=heads)]
        o_proj = linear_slice(f"{prefix}o_proj", site.hidden_size, q_size, columns=element_range(heads, self.head_dim))
        return weight_map | row_parallel("output", o_proj, self.output_bias, site.shard)

    def load(self, context: LoadContext) -> Attention:
        from raydec.models.layers.projection_norm import ProjectionNorm

        parameters = context.parameters
        qk_norm_weights = None
        projection_norm = None
        if self.qk_norm and self.norms_all_heads_together:
            projection_norm = ProjectionNorm.load(self, context)
        elif self.qk_norm:
            qk_norm_weights = parameters.read_norm_weight("qk_norm").view(2, -1)
        return Attention(
            spec=self,
            eps=context.eps,
            num_local_kv_heads=len(self.local_kv_heads(context.shard)),
            cos_sin_cache=context.cos_sin_of(self.rope),
            qkv_proj=parameters.pack_linear("qkv"),
            o_proj=parameters.pack_linear("output"),
            output_gate=parameters.pack_linear("output_gate"),
            qk_norm_weights=qk_norm_weights,
            projection_norm=projection_norm,
            sinks=parameters.read_optional_vector("sinks"),
        )

    def cache_cost(self, shard: Shard) -> CacheCost:
        key_elements = len(self.local_kv_heads(shard)) * self.head_dim
        pair_flops = FLOPS_PER_HEAD_ELEMENT * len(shard.local_range(self.num_heads)) * self.head_dim
        read = CacheRead(self.sliding_window, 2 * key_elements, pair_flops)
        return CacheCost(token_elements=read.elements, key_elements=key_elements, reads=(read,))

    def kernel_checks(self, cache_dtype: str, context_parallel: bool) -> set[str]:
        names = {"attention over fp8" if cache_dtype == "fp8" else "attention"}
        return names | {"attention in a window, with sinks"} if self.sliding_window or self.sinks else names

    @property
    def num_launches(self) -> int:
        num_merges = 0 if 0 < self.sliding_window <= _UNSPLIT_WINDOW_TOKENS else 1
        return 5 + num_merges + 2 * bool(self.gate) + 2 * self.norms_all_heads_together


@dataclass(frozen=True, kw_only=True)
class Attention:
    """One rank's heads of an attention layer. Prefill, decode and draft verification all take this one path."""

    spec: AttentionSpec
    eps: float  # of the query and key norms
    num_local_kv_heads: int
    cos_sin_cache: Tensor  # [positions, rotary size] RoPE's cosines, then its sines
    qkv_proj: Linear
    o_proj: Linear
    output_gate: Linear  # empty if the spec has no gate
    qk_norm_weights: Tensor | None  # [2, head_dim] for each query head, then each key head
    projection_norm: ProjectionNorm | None
    sinks: Tensor | None  # [heads]

    def new_cache(self, kernels: Kernels, cache_config: CacheConfig, ring_pages: int) -> PagedCache:
        own_ring_pages = ring_pages if self.spec.sliding_window else 0
        return new_kv_cache(kernels, cache_config, own_ring_pages, self.num_local_kv_heads, self.spec.head_dim)

    def project_and_store_kv(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: PagedCache) -> Tensor:
        """Applies the QKV projection and RoPE, caches the keys and values, and returns the queries [T, heads * D]."""
        qkv = project(kernels, x, self.qkv_proj)
        if self.projection_norm:
            qkv = self.projection_norm(kernels, qkv)
        metadata = cache.attention_metadata(batch)
        return kernels.rope_store(qkv, metadata, self.cos_sin_cache, self.qk_norm_weights, self.eps, cache.pages)

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: PagedCache) -> Tensor:
        """[T, H] to [T, H]."""
        spec = self.spec
        queries = self.project_and_store_kv(kernels, x, batch, cache)
        metadata, pages = cache.prepare_attention(batch, queries, spec.scale)
        output = kernels.attend(queries, metadata, pages, spec.scale, spec.sliding_window, self.sinks)
        if spec.gate:
            output = kernels.gate(output, project(kernels, x, self.output_gate), spec.gate)
        return project(kernels, output, self.o_proj)
