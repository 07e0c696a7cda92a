"""Multi-head latent attention (MLA), as in DeepSeek-V3 and Kimi K2."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from raydec.models.layers.base import (
    FLOPS_PER_HEAD_ELEMENT,
    AnyAttentionSpec,
    AttentionLayer,
    CacheCost,
    CacheRead,
    LayerSite,
    LoadContext,
)
from raydec.models.layers.kv_cache import PagedCache, new_kv_cache
from raydec.models.layers.linear import Linear, project
from raydec.models.sharding import Shard, element_range
from raydec.models.spec import RopeSpec
from raydec.models.weights.tensor_slice import slice_of
from raydec.models.weights.weight_map import WeightMap, biases_of, linear_slice, row_parallel

if TYPE_CHECKING:
    from torch import Tensor

    from raydec.models.batch import ForwardBatch
    from raydec.models.cache_config import CacheConfig
    from raydec_kernels import CacheShard, Kernels, MlaWeights

# The epsilon of kv_a_layernorm and q_a_layernorm. DeepSeek's code fixes it, whatever the config's rms_norm_eps is.
LORA_NORM_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class MlaSpec(AnyAttentionSpec):
    """Multi-head latent attention (MLA): all heads share one compressed latent per token, as both key and value."""

    num_heads: int
    q_lora_rank: int | None  # None if queries are projected straight from the hidden state
    kv_lora_rank: int  # the size of the latent
    qk_nope_head_dim: int  # the part of a query or key head that RoPE leaves alone
    qk_rope_head_dim: int
    v_head_dim: int
    rope: RopeSpec
    scale: float  # multiplies the scores before the softmax
    rope_interleave: bool  # RoPE pairs neighbouring values, and not the two halves of a head
    bias: bool  # on kv_a_proj_with_mqa, q_a_proj and o_proj
    sliding_window: int = 0  # keys that a token sees, its own included; 0 means full attention

    can_split_cache = True

    @property
    def head_dim(self) -> int:
        """The size of one token's cache entry: the rotated key, then the latent."""
        return self.qk_rope_head_dim + self.kv_lora_rank

    def can_split(self, tp: int, expert_parallel: bool) -> bool:
        return self.num_heads % tp == 0

    def _cache_splits(self, shard: Shard) -> int:
        """The number of ranks among which the cached positions are divided."""
        return shard.tp_size if shard.context_parallel and not self.sliding_window else 1

    def weight_map(self, site: LayerSite) -> WeightMap:
        """The heads are split over the TP ranks. The projections down to the latent and compressed query are not."""
        prefix = f"{site.prefix}self_attn."
        hidden_size = site.hidden_size
        heads = site.shard.local_range(self.num_heads)
        q_head_dim = self.qk_nope_head_dim + self.qk_rope_head_dim
        kv_head_dim = self.qk_nope_head_dim + self.v_head_dim
        q_name = prefix + ("q_b_proj" if self.q_lora_rank else "q_proj")
        q_inputs = self.q_lora_rank or hidden_size
        kv_rows = element_range(heads, kv_head_dim)
        kv_b_proj = linear_slice(f"{prefix}kv_b_proj", self.num_heads * kv_head_dim, self.kv_lora_rank, kv_rows)
        weight_map = {
            "qkv_a_proj": [linear_slice(f"{prefix}kv_a_proj_with_mqa", self.head_dim, hidden_size)],
            "kv_a_norm": [slice_of(f"{prefix}kv_a_layernorm.weight", self.kv_lora_rank)],
            "q_proj": [linear_slice(q_name, self.num_heads * q_head_dim, q_inputs, element_range(heads, q_head_dim))],
            "kv_b_proj": [replace(kv_b_proj, dequantized=True)],  # it is transposed, which its scales don't allow
        }
        if self.q_lora_rank:
            weight_map["qkv_a_proj"].append(linear_slice(f"{prefix}q_a_proj", self.q_lora_rank, hidden_size))
            weight_map["q_a_norm"] = [slice_of(f"{prefix}q_a_layernorm.weight", self.q_lora_rank)]
        if self.bias:
            weight_map["qkv_a_proj_bias"] = biases_of(weight_map["qkv_a_proj"])
        value_columns = element_range(heads, self.v_head_dim)
        o_proj = linear_slice(f"{prefix}o_proj", hidden_size, self.num_heads * self.v_head_dim, columns=value_columns)
        return weight_map | row_parallel("output", o_proj, self.bias, site.shard)

    def _split_kv_b_proj(self, matrix: Tensor) -> list[list[Tensor]]:
        """Returns w_uk and w_uv by head. Each head has the rows that make its key, and then those for its value."""
        num_key_rows = self.qk_nope_head_dim
        heads = matrix.split(num_key_rows + self.v_head_dim)
        return [[head[:num_key_rows].T for head in heads], [head[num_key_rows:] for head in heads]]

    def load(self, context: LoadContext) -> AttentionLayer:
        return self._load_mla(context)

    def _load_mla(self, context: LoadContext) -> MlaAttention:
        from raydec_kernels import CacheShard, MlaWeights

        parameters = context.parameters
        fused_qkv_a_proj = parameters.pack_linear("qkv_a_proj")
        (q_proj,) = parameters.pack_linear("q_proj")
        w_uk, w_uv = parameters.pack_derived("kv_b_proj", self._split_kv_b_proj)
        weights = MlaWeights(
            cos_sin_cache=context.cos_sin_of(self.rope),
            rope_interleave=self.rope_interleave,
            eps=LORA_NORM_EPS,
            kv_a_norm=parameters.read_norm_weight("kv_a_norm"),
            q_a_norm=parameters.read_norm_weight("q_a_norm") if self.q_lora_rank else None,
            q_proj=q_proj,
            w_uk=w_uk,
            w_uv=w_uv,
        )
        cache_shard = None
        if self._cache_splits(context.shard) > 1:
            assert context.group
            cache_shard = CacheShard(context.shard.tp_rank, context.shard.tp_size, context.group)
        return MlaAttention(
            spec=self,
            fused_qkv_a_proj=fused_qkv_a_proj,
            weights=weights,
            o_proj=parameters.pack_linear("output"),
            cache_shard=cache_shard,
        )

    def cache_cost(self, shard: Shard) -> CacheCost:
        """The keys serve as the values too. A rank holds a token's whole latent, so a split cache gives the mean."""
        elements = -(-self.head_dim // self._cache_splits(shard))
        pair_flops = FLOPS_PER_HEAD_ELEMENT * len(shard.local_range(self.num_heads)) * self.head_dim
        read = CacheRead(self.sliding_window, elements, pair_flops)
        return CacheCost(token_elements=elements, key_elements=elements, reads=(read,))

    def kernel_checks(self, cache_dtype: str, context_parallel: bool) -> set[str]:
        names = {"mla over fp8" if cache_dtype == "fp8" else "mla"}
        return names | {"mla over a split cache"} if context_parallel else names

    @property
    def num_launches(self) -> int:
        return 7


@dataclass(frozen=True, kw_only=True)
class MlaAttention:
    """One rank's heads of an MLA layer, in the weight-absorbed form.

    The cache holds one entry per token, [rotated key, latent], which all heads share. No head's keys or values are
    ever computed: `w_uk` maps its query into the latent's space, and `w_uv` maps its attention output back out.
    Prefill uses this form too. That is more arithmetic than expanding the keys, but batch invariance needs prefill
    and decode to give the same bits.
    """

    spec: MlaSpec
    fused_qkv_a_proj: Linear  # to the latent, the key's RoPE part, and the compressed query if there is a q_lora_rank
    weights: MlaWeights
    o_proj: Linear
    cache_shard: CacheShard | None = None  # under decode_context_parallel, the positions that this rank caches

    def new_cache(self, kernels: Kernels, cache_config: CacheConfig, ring_pages: int) -> PagedCache:
        own_ring_pages = ring_pages if self.spec.sliding_window else 0
        head_dim = self.spec.head_dim
        return new_kv_cache(kernels, cache_config, own_ring_pages, 1, head_dim, latent=True, shard=self.cache_shard)

    def project_and_store_kv(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: PagedCache) -> Tensor:
        """Writes the rows' cache entries, and returns their queries in the same form: [T, heads * spec.head_dim]."""
        compressed = project(kernels, x, self.fused_qkv_a_proj)
        return kernels.mla_queries(x, compressed, self.weights, cache.attention_metadata(batch), cache.pages)

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: PagedCache) -> Tensor:
        """[T, H] to [T, H]."""
        spec = self.spec
        queries = self.project_and_store_kv(kernels, x, batch, cache)
        metadata, pages = cache.prepare_attention(batch, queries, spec.scale)
        values = kernels.mla_attend(queries, self.weights, metadata, pages, spec.scale, spec.sliding_window)
        return project(kernels, values, self.o_proj)
