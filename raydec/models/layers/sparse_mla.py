"""DeepSeek's sparse attention (DSA): MLA over only those earlier tokens that a small indexer scores best.

Every rank has the whole indexer, so the ranks select the same keys without a collective. The indexer caches one more
key per token, in the same slot as the token's latent.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

from raydec.core.errors import SetupError
from raydec.models.layers.base import CacheCost, CacheRead, LayerSite, LoadContext
from raydec.models.layers.kv_cache import PagedCache, new_kv_cache
from raydec.models.layers.linear import Linear, project
from raydec.models.layers.mla import LORA_NORM_EPS, MlaAttention, MlaSpec
from raydec.models.weights.tensor_slice import slice_of
from raydec.models.weights.weight_map import WeightMap, linear_slice

if TYPE_CHECKING:
    from torch import Tensor

    from raydec.core.settings import EngineSettings
    from raydec.models.batch import ForwardBatch
    from raydec.models.cache_config import CacheConfig
    from raydec.models.sharding import Shard
    from raydec_kernels import AttentionMetadata, Kernels, KVCache, MlaWeights, PackedWeight

_SELECTED_KEYS = "selected keys"  # in `ForwardBatch.carried`
_KEY_NORM_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class IndexerSpec:
    num_heads: int
    head_dim: int  # RoPE rotates its first qk_rope_head_dim values
    rope_interleave: bool


@dataclass(frozen=True, kw_only=True)
class SparseMlaSpec(MlaSpec):
    top_k: int  # keys that a token attends to
    indexer: IndexerSpec | None  # None reuses the selection of the latest layer that has one, as in GLM-5.2

    @property
    def needs_previous_layer(self) -> bool:  # type: ignore[override]
        return self.indexer is None

    def check_settings(self, settings: EngineSettings) -> None:
        for name in ("decode_context_parallel", "resident_tokens"):
            if getattr(settings, name):
                raise SetupError(f"{name} can't be used with sparse attention, which selects its own keys")

    def for_mtp(self) -> MlaSpec:
        """A drafter sees only a window of recent tokens, so it attends to all of them and needs no indexer."""
        return MlaSpec(**{field.name: getattr(self, field.name) for field in fields(MlaSpec)})

    def _head_rows(self, indexer: IndexerSpec, head: int) -> list[range]:
        """A head's rows, in the order that puts RoPE's pairs in two halves. Scores don't depend on the order."""
        start = head * indexer.head_dim
        rope_end = start + self.qk_rope_head_dim
        end = start + indexer.head_dim
        if not indexer.rope_interleave:
            return [range(start, end)]
        return list(filter(None, [range(start, rope_end, 2), range(start + 1, rope_end, 2), range(rope_end, end)]))

    def weight_map(self, site: LayerSite) -> WeightMap:
        weight_map = super().weight_map(site)
        indexer = self.indexer
        if indexer is None:
            return weight_map
        assert self.q_lora_rank
        prefix = f"{site.prefix}self_attn.indexer."
        head_dim = indexer.head_dim
        q_size = indexer.num_heads * head_dim
        q_rows = [rows for head in range(indexer.num_heads) for rows in self._head_rows(indexer, head)]
        k_rows = self._head_rows(indexer, 0)
        keys = [linear_slice(f"{prefix}wk", head_dim, site.hidden_size, rows) for rows in k_rows]
        queries = [linear_slice(f"{prefix}wq_b", q_size, self.q_lora_rank, rows) for rows in q_rows]
        return weight_map | {
            "index_queries": [replace(each, needs_8_bits=True) for each in queries],
            "index_keys": [replace(each, dequantized=True) for each in keys],
            "index_norm": [slice_of(f"{prefix}k_norm.weight", head_dim, rows=rows) for rows in k_rows],
            "index_norm_bias": [slice_of(f"{prefix}k_norm.bias", head_dim, rows=rows) for rows in k_rows],
            "index_weights": [slice_of(f"{prefix}weights_proj.weight", indexer.num_heads, site.hidden_size)],
        }

    def load(self, context: LoadContext) -> SparseMlaAttention:
        mla = self._load_mla(context)
        parameters = context.parameters
        indexer = None
        if self.indexer:
            q_proj = parameters.pack_linear("index_queries")
            (k_proj,) = parameters.pack_derived("index_keys", lambda wk: [[wk.float() - wk.float().mean(0)]])
            indexer = Indexer(
                q_proj=q_proj,
                k_proj=k_proj,
                k_norm=parameters.read_vector("index_norm"),
                k_norm_bias=parameters.read_vector("index_norm_bias"),
                weights_proj=parameters.pack_weight("index_weights"),
                top_k=self.top_k,
            )
        return SparseMlaAttention(mla, indexer)

    def cache_cost(self, shard: Shard) -> CacheCost:
        dense = super().cache_cost(shard)
        selected = dense.reads[0]._replace(window=self.top_k)
        if self.indexer is None:
            return replace(dense, reads=(selected,))
        key_size = self.indexer.head_dim
        scoring = CacheRead(window=0, elements=key_size, pair_flops=2 * self.indexer.num_heads * key_size)
        return replace(dense, token_elements=dense.token_elements + key_size, reads=(selected, scoring))

    def kernel_checks(self, cache_dtype: str, context_parallel: bool) -> set[str]:
        sparse = "sparse attention over fp8" if cache_dtype == "fp8" else "sparse attention"
        return super().kernel_checks(cache_dtype, context_parallel) | {sparse}

    @property
    def num_launches(self) -> int:
        return super().num_launches + (8 if self.indexer else 0)


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """The scores' two constant factors are left out, since they don't change which keys are best."""

    q_proj: Linear  # from MLA's compressed query
    k_proj: PackedWeight  # its outputs have a mean of 0, so their RMS norm is the checkpoint's layer norm
    k_norm: Tensor  # [D]
    k_norm_bias: Tensor
    weights_proj: PackedWeight  # to a weight for each head
    top_k: int

    def __call__(
        self,
        kernels: Kernels,
        x: Tensor,
        compressed_query: Tensor,
        mla: MlaWeights,
        metadata: AttentionMetadata,
        cache: KVCache,
    ) -> AttentionMetadata:
        """Caches the rows' keys, and returns the metadata with which each row attends to its selection."""
        import torch

        assert mla.q_a_norm is not None
        q_input = kernels.add_rms_norm(compressed_query, None, 0.0, mla.q_a_norm, LORA_NORM_EPS)
        key = kernels.add_rms_norm(kernels.matmul(x, self.k_proj), None, 0.0, self.k_norm, _KEY_NORM_EPS)
        qk = torch.cat([project(kernels, q_input, self.q_proj), key + self.k_norm_bias], dim=1)
        queries = kernels.rope_store(qk, metadata, mla.cos_sin_cache, None, 0.0, cache)
        head_weights = kernels.matmul(x, self.weights_proj)
        return metadata.over_slots(kernels.select_keys(queries, head_weights, metadata, cache, self.top_k))


class IndexedCache(PagedCache):
    """The latents, and beside them the indexer's keys."""

    def __init__(self, pages: KVCache, index_pages: KVCache) -> None:
        super().__init__(pages)
        self.index_pages = index_pages

    def page_tensors(self) -> list[Tensor]:
        return [*super().page_tensors(), self.index_pages.keys.flatten(1)]


@dataclass(frozen=True)
class SparseMlaAttention:
    mla: MlaAttention
    indexer: Indexer | None

    def new_cache(self, kernels: Kernels, cache_config: CacheConfig, ring_pages: int) -> PagedCache:
        latents = self.mla.new_cache(kernels, cache_config, ring_pages)
        if self.indexer is None:
            return latents
        index = new_kv_cache(kernels, cache_config, 0, 1, self.indexer.k_proj.out_features, latent=True)
        return IndexedCache(latents.pages, index.pages)

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: PagedCache) -> Tensor:
        """[T, H] to [T, H]."""
        assert batch.carried is not None
        mla = self.mla
        compressed = project(kernels, x, mla.fused_qkv_a_proj)
        queries = kernels.mla_queries(x, compressed, mla.weights, batch.paged, cache.pages)
        if self.indexer:
            assert isinstance(cache, IndexedCache)
            compressed_query = compressed[:, mla.spec.head_dim :]
            selected = self.indexer(kernels, x, compressed_query, mla.weights, batch.paged, cache.index_pages)
            batch.carried[_SELECTED_KEYS] = selected
        values = kernels.mla_attend(queries, mla.weights, batch.carried[_SELECTED_KEYS], cache.pages, mla.spec.scale)
        return project(kernels, values, mla.o_proj)
