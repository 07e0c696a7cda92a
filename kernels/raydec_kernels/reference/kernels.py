"""The reference implementation of `Kernels`, which documents each method.

torch chooses its order of summation by a tensor's shape and alignment. To stay batch-invariant, these functions
therefore work on a fresh copy of one row at a time.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from raydec_kernels import mla, moe
from raydec_kernels.activations import round_activations
from raydec_kernels.cache_shard import CacheShard
from raydec_kernels.interface import (
    CACHE_DTYPES,
    PAGE_SIZE,
    AttentionMetadata,
    DeltaRule,
    DeltaState,
    ExpertRouter,
    KVCache,
    PackedWeight,
    SwigluClamp,
    WeightMatrix,
)
from raydec_kernels.quantized import FP8_MAX, concat_rows, dequantize
from raydec_kernels.reference.delta import gated_delta
from raydec_kernels.reference.noise import exponential_noise
from raydec_kernels.reference.quantizer import quantize

TOPK_SUM_EPS = 1e-20  # added to the sum of a token's top-k weights, so that normalising never divides by zero
_GATES: dict[str, Callable[[Tensor], Tensor]] = {"sigmoid": torch.sigmoid, "softplus": softplus, "silu": silu}


def _map_rows(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Calls `function` on copies of the tensors' first rows, then their second rows, and so on. Stacks the results."""
    return torch.stack([function(*(row.clone() for row in rows)) for rows in zip(*tensors, strict=True)])


def _swiglu(gate: Tensor, up: Tensor, clamp: SwigluClamp | None) -> Tensor:
    if clamp is None:
        return silu(gate) * up
    alpha, limit = clamp
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * (alpha * gate).sigmoid()


def _linear(x: Tensor, weight: PackedWeight, index: int) -> Tensor:
    """Applies matrix `index` of the stack `weight`, with its bias and any fused SwiGLU."""
    matrices, clamp, activation_dtype = weight.data
    matrix, up, bias = matrices[index]
    dense = dequantize(concat_rows([matrix] if up is None else [matrix, up]))

    def apply(row: Tensor) -> Tensor:
        y = dense @ row if bias is None else dense @ row + bias
        return y if up is None else _swiglu(y[: weight.out_features], y[weight.out_features :], clamp)

    return _map_rows(apply, round_activations(x, matrix, activation_dtype))


def _rms_norm(x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * norm_weight


def _argsort_descending(scores: Tensor) -> Tensor:
    """Unlike `topk`, always puts the lower index first in a tie."""
    return scores.sort(descending=True, stable=True).indices


def _select_experts(logits: Tensor, router: ExpertRouter) -> tuple[Tensor, Tensor]:
    """Returns one token's topk_ids and topk_weights, given its router logits [E]."""
    if router.softcap:
        logits = (logits / router.softcap).tanh() * router.softcap
    if router.correction_bias is None:
        scores = logits.softmax(0)
        selection_scores = logits
    else:
        scores = logits.sigmoid()
        selection_scores = scores + router.correction_bias
    if router.topk_groups < router.num_groups:
        grouped = selection_scores.view(router.num_groups, -1)
        group_scores = grouped.topk(2).values.sum(1)
        grouped[_argsort_descending(group_scores)[router.topk_groups :]] = -torch.inf
    topk_ids = _argsort_descending(selection_scores)[: router.top_k]
    topk_weights = scores[topk_ids]
    if router.normalize:
        topk_weights = topk_weights / (topk_weights.sum() + TOPK_SUM_EPS)
    return topk_ids, topk_weights * router.scale


def _filtered_softmax(logits: Tensor, filters: Tensor) -> Tensor:
    temperature, top_k, top_p, min_p = filters.tolist()
    if temperature == 0:
        return (torch.arange(len(logits)) == logits.argmax()).float()
    weights = ((logits - logits.max()) / temperature).exp()  # the largest is 1, so min-p is a plain threshold
    if 0 < top_k < len(weights):
        weights[weights < weights.topk(int(top_k)).values[-1]] = 0
    if top_p < 1:
        descending = weights.sort(descending=True).values
        cumulative = descending.double().cumsum(0)
        last_kept = int((cumulative < top_p * cumulative[-1]).sum())
        weights[weights < descending[last_kept]] = 0
    weights[weights < min_p] = 0
    return weights / weights.sum()


def copy_pages(src: KVCache, dst: KVCache, src_indices: Tensor, dst_indices: Tensor) -> None:
    """Implements `Kernels.copy_pages` for any cache in host memory, so the CPU back end uses it too."""
    dst.keys.flatten(0, 1)[dst_indices] = src.keys.flatten(0, 1)[src_indices]
    if src.values is not src.keys:
        dst.values.flatten(0, 1)[dst_indices] = src.values.flatten(0, 1)[src_indices]


def _pages_by_token(metadata: AttentionMetadata) -> Tensor:
    page_table = metadata.page_table[:, : int(metadata.cache_positions.max()) // metadata.page_size + 1]
    return page_table.repeat_interleave(metadata.query_start_loc.diff(), dim=0)


def _slots_of(cache_positions: Tensor, pages: Tensor, page_size: int = PAGE_SIZE) -> Tensor:
    return pages[cache_positions // page_size % len(pages)] * page_size + cache_positions % page_size


def _attend_over_ranks(
    queries: Tensor, positions: Tensor, pages_by_token: Tensor, cache: KVCache, scale: float, value_offset: int
) -> Tensor:
    """`Kernels.attend` for a split cache. Each rank's output is weighted by its share of the softmax's denominator."""
    shard = cache.shard
    assert shard

    def attend_one_token(query: Tensor, position: Tensor, pages: Tensor) -> Tensor:
        visible = torch.arange(int(position) + 1)
        slots = shard.local_slots(_slots_of(visible, pages))
        keys = cache.keys.view(-1, cache.head_dim)[slots[slots >= 0]].float()
        scores = query.view(-1, cache.head_dim) @ keys.T * scale
        return torch.cat([scores.softmax(-1) @ keys[:, value_offset:], scores.logsumexp(-1, keepdim=True)], dim=-1)

    def merge_one_token(parts: Tensor) -> Tensor:
        return (parts[..., -1:].softmax(0) * parts[..., :-1]).sum(0).flatten()

    parts = shard.exchange(queries, lambda every: _map_rows(attend_one_token, every, positions, pages_by_token))
    return _map_rows(merge_one_token, parts.transpose(0, 1).contiguous())


class ReferenceKernels:
    """Implements `Kernels` in plain torch, on the CPU. It is written to be read, and is slow."""

    name = "reference"
    device = torch.device("cpu")
    dtype = torch.float32
    copy_pages = staticmethod(copy_pages)
    quantize = staticmethod(quantize)
    mla_queries = mla.mla_queries
    mla_attend = mla.mla_attend
    moe = moe.moe

    def __init__(self, activation_dtype: str = "float32") -> None:
        self.activation_dtype = activation_dtype

    def compile(self) -> None:
        pass

    def pack(
        self, matrices: Iterable[WeightMatrix], num_matrices: int = 1, clamp: SwigluClamp | None = None
    ) -> PackedWeight:
        stack = list(matrices)
        out_features, in_features = stack[0].matrix.shape
        nbytes = sum(part.nbytes for matrix in stack for part in matrix if part is not None)
        return PackedWeight((stack, clamp, self.activation_dtype), num_matrices, out_features, in_features, nbytes)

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
        num_pages = shard.local_pages(num_pages) if shard else num_pages
        keys = torch.empty(num_pages, num_kv_heads, PAGE_SIZE, head_dim, dtype=CACHE_DTYPES.get(dtype, self.dtype))
        values = keys if latent else torch.empty_like(keys)
        return KVCache(keys, values, num_kv_heads, head_dim, shard)

    def page_keys(self, cache: KVCache, pages: Tensor) -> Tensor:
        return cache.keys[pages].float()

    def embed(self, tokens: Tensor, table: PackedWeight, scale: float) -> Tensor:
        matrices, *_ = table.data
        return matrices[0].matrix[tokens].float() * scale

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        if x.dim() == 2:
            return _linear(x, weight, 0)
        return torch.stack([_linear(rows.contiguous(), weight, index) for index, rows in enumerate(x)])

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, scale: float, norm_weight: Tensor, eps: float
    ) -> Tensor:
        if delta is not None:
            residual += delta * scale
        return _map_rows(lambda row: _rms_norm(row, norm_weight, eps), residual)

    def gate(self, x: Tensor, logits: Tensor, function: str) -> Tensor:
        gates = _map_rows(_GATES[function], logits.contiguous())
        return x * gates.repeat_interleave(x.shape[1] // logits.shape[1], 1)

    def rope_store(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        cos_sin_cache: Tensor,
        qk_norm_weights: Tensor | None,
        eps: float,
        cache: KVCache,
    ) -> Tensor:
        all_heads = qkv.reshape(len(qkv), -1, cache.head_dim)
        num_v_heads = 0 if cache.keys is cache.values else cache.num_kv_heads
        num_q_heads = all_heads.shape[1] - cache.num_kv_heads - num_v_heads
        q, k, v = all_heads.split([num_q_heads, cache.num_kv_heads, num_v_heads], dim=1)
        if qk_norm_weights is not None:
            q = _map_rows(lambda row: _rms_norm(row, qk_norm_weights[0], eps), q)
            k = _map_rows(lambda row: _rms_norm(row, qk_norm_weights[1], eps), k)
        cos, sin = cos_sin_cache[metadata.positions, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            x1, x2, unrotated = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
            return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, unrotated], dim=-1)

        def store(pages: Tensor, x: Tensor) -> None:
            rounded = (x.clamp(-FP8_MAX, FP8_MAX) if pages.dtype == torch.float8_e4m3fn else x).to(pages.dtype)
            slots = cache.shard.local_slots(metadata.slot_mapping) if cache.shard else metadata.slot_mapping
            is_cached = slots >= 0
            pages[slots[is_cached] // PAGE_SIZE, :, slots[is_cached] % PAGE_SIZE] = rounded[is_cached]

        store(cache.keys, rotate(k))
        if num_v_heads:
            store(cache.values, v)
        return rotate(q).flatten(1)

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
        pages_by_token = _pages_by_token(metadata)
        if cache.shard:
            return _attend_over_ranks(queries, metadata.cache_positions, pages_by_token, cache, scale, value_offset)

        def attend_one_token(query: Tensor, cache_position: Tensor, pages: Tensor) -> Tensor:
            visible = torch.arange(int(cache_position) + 1)[-window:]  # a window of 0 keeps them all
            slots = _slots_of(visible, pages, metadata.page_size)
            index = slots // PAGE_SIZE, slice(None), slots % PAGE_SIZE
            grouped = query.view(cache.num_kv_heads, -1, cache.head_dim)  # [KV heads, queries per KV head, D]
            scores = torch.einsum("hgd,thd->hgt", grouped, cache.keys[index].float()) * scale
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(cache.num_kv_heads, -1, 1)], dim=-1)
            weights = scores.softmax(-1)[..., : len(visible)]
            return torch.einsum("hgt,thd->hgd", weights, cache.values[index].float())[..., value_offset:].flatten()

        return _map_rows(attend_one_token, queries, metadata.cache_positions, pages_by_token)

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, metadata: AttentionMetadata, cache: KVCache, top_k: int
    ) -> Tensor:
        def select(query: Tensor, weights: Tensor, cache_position: Tensor, pages: Tensor) -> Tensor:
            slots = _slots_of(torch.arange(int(cache_position) + 1), pages)
            keys = cache.keys.view(-1, cache.head_dim)[slots].float()
            scores = weights @ (query.view(-1, cache.head_dim) @ keys.T).relu()
            best = _argsort_descending(scores)[:top_k].sort().values
            return pad(slots[best], (0, top_k - len(best)))

        return _map_rows(select, queries, head_weights, metadata.cache_positions, _pages_by_token(metadata))

    def gated_delta(
        self, x: Tensor, metadata: AttentionMetadata, state_updates: Tensor, rule: DeltaRule, state: DeltaState
    ) -> Tensor:
        inputs = x.split(metadata.query_start_loc.diff().tolist())
        start_positions = metadata.positions[metadata.query_start_loc[:-1]].tolist()
        sequences = zip(inputs, start_positions, state_updates.tolist(), strict=True)
        return torch.cat([gated_delta(rule, state, rows, start, update) for rows, start, update in sequences])

    def route(self, x: Tensor, router: ExpertRouter) -> tuple[Tensor, Tensor]:
        selections = [_select_experts(logits.clone(), router) for logits in self.matmul(x, router.weight)]
        topk_ids, topk_weights = zip(*selections, strict=True)
        return torch.stack(topk_ids), torch.stack(topk_weights)

    def experts(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: PackedWeight,
        down: PackedWeight,
        local_experts: range,
        num_active_experts: Tensor,
        shared_output: Tensor | None = None,
    ) -> Tensor:
        expert_outputs = x.new_zeros(*topk_ids.shape, down.out_features)  # [T, top_k, H]
        for expert in topk_ids.unique().tolist():
            num_active_experts += 1
            if expert in local_experts:
                index = local_experts.index(expert)
                tokens, choices = torch.where(topk_ids == expert)
                expert_outputs[tokens, choices] = _linear(_linear(x[tokens], gate_up, index), down, index)
        routed = _map_rows(lambda outputs, weights: weights @ outputs, expert_outputs, topk_weights)
        return routed if shared_output is None else routed + shared_output

    def probabilities(self, logits: Tensor, filters: Tensor) -> Tensor:
        return _map_rows(_filtered_softmax, logits, filters)

    def sample(self, weights: Tensor, noise_keys: Tensor) -> tuple[Tensor, Tensor]:
        noise = torch.stack([exponential_noise(key, weights.shape[1]) for key in noise_keys.tolist()])
        top_scores, top_tokens = (weights.double() / noise).topk(2)
        margins = top_scores[:, 0] / top_scores.sum(-1)
        return top_tokens[:, 0], margins.float()
