"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention."""

from typing import Any

from raydec.core.errors import SetupError
from raydec.models.families import deepseek
from raydec.models.families.common import layer_types, require_values
from raydec.models.layers.sparse_mla import IndexerSpec, SparseMlaSpec
from raydec.models.spec import ModelSpec


def _build_spec(config: Any, indexer_types: list[str] | None, rope_interleave: bool) -> ModelSpec:
    require_values(config, rope_interleave=(True,), indexer_rope_interleave=(rope_interleave,), mlp_bias=(False,))
    num_layers = len(layer_types(config, "indexed_attention"))
    types = indexer_types or ["full"] * num_layers
    if len(types) != num_layers or types[:1] != ["full"] or set(types) - {"full", "shared"}:
        raise SetupError("indexer_types must be 'full' or 'shared' for each layer, and 'full' for the first")
    if not config.q_lora_rank or config.index_topk < 1 or config.index_head_dim < config.qk_rope_head_dim:
        raise SetupError("an indexer needs a q_lora_rank, an index_topk, and heads of at least qk_rope_head_dim")
    indexer = IndexerSpec(
        num_heads=config.index_n_heads, head_dim=config.index_head_dim, rope_interleave=rope_interleave
    )
    mla = deepseek.mla_fields(config)
    by_type = {
        "full": SparseMlaSpec(**mla, top_k=config.index_topk, indexer=indexer),
        "shared": SparseMlaSpec(**mla, top_k=config.index_topk, indexer=None),
    }
    return deepseek.build_spec_with(config, [by_type[each] for each in types])


def build_spec(config: Any) -> ModelSpec:
    require_values(config, indexer_types=(), index_topk_freq=(1,), index_topk_pattern=())
    return _build_spec(config, None, rope_interleave=False)


def build_glm_spec(config: Any) -> ModelSpec:
    return _build_spec(config, config.indexer_types, rope_interleave=True)
