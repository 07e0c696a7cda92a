"""torch picks its summation order by shape and alignment, so these work on a copy of one row at a time."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from raydec_kernels.interface import (
    PAGE_SIZE,
    AttentionMetadata,
    Clamp,
    DeltaRule,
    DeltaState,
    ExpertRouter,
    KVCache,
    PackedWeight,
    WeightMatrix,
)
from raydec_kernels.quantized import dequantize, join
from raydec_kernels.reference.delta import gated_delta
from raydec_kernels.reference.noise import exponential_noise

_GATES: dict[str, Callable[[Tensor], Tensor]] = {"sigmoid": torch.sigmoid, "softplus": softplus, "silu": silu}


def _by_row(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    return torch.stack([function(*(row.clone() for row in rows)) for rows in zip(*tensors, strict=True)])


def _activate(gate: Tensor, up: Tensor, clamp: Clamp | None) -> Tensor:
    if clamp is None:
        return silu(gate) * up
    alpha, limit = clamp
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * (alpha * gate).sigmoid()


def _project(x: Tensor, weight: PackedWeight, index: int) -> Tensor:
    pieces, clamp = weight.data
    first, up, bias = pieces[index]
    matrix = dequantize(join([first] if up is None else [first, up]))

    def one(row: Tensor) -> Tensor:
        y = matrix @ row if bias is None else matrix @ row + bias
        return y if up is None else _activate(y[: weight.outputs], y[weight.outputs :], clamp)

    return _by_row(one, x)


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.sort(descending=True, stable=True).indices[:count]


def _choose(logits: Tensor, router: ExpertRouter) -> tuple[Tensor, Tensor]:
    if router.softcap:
        logits = (logits / router.softcap).tanh() * router.softcap
    scores = logits.softmax(0) if router.corrections is None else logits.sigmoid()
    ranks = logits if router.corrections is None else scores + router.corrections
    if router.top_groups < router.groups:
        grouped = ranks.view(router.groups, -1)
        grouped[_best(grouped.topk(2).values.sum(1), router.groups)[router.top_groups :]] = -torch.inf
    chosen = _best(ranks, router.top_k)
    shares = scores[chosen]
    return chosen, (shares / (shares.sum() + 1e-20) if router.normalize else shares) * router.scale


def _distribution(logits: Tensor, filters: Tensor) -> Tensor:
    temperature, top_k, top_p, min_p = filters.tolist()
    if temperature == 0:
        return (torch.arange(len(logits)) == logits.argmax()).float()
    weights = ((logits - logits.max()) / temperature).exp()
    if 0 < top_k < len(weights):
        weights[weights < weights.topk(int(top_k)).values[-1]] = 0
    if top_p < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.double().cumsum(0)
        weights[weights < ranked[int((mass < top_p * mass[-1]).sum())]] = 0
    weights[weights < min_p] = 0
    return weights / weights.sum()


def copy_pages(source: KVCache, target: KVCache, reads: Tensor, writes: Tensor) -> None:
    target.keys.flatten(0, 1)[writes] = source.keys.flatten(0, 1)[reads]
    if source.values is not source.keys:
        target.values.flatten(0, 1)[writes] = source.values.flatten(0, 1)[reads]


class ReferenceKernels:
    name, device, dtype = "reference", torch.device("cpu"), torch.float32
    copy_pages = staticmethod(copy_pages)

    def compile(self) -> None:
        pass

    def pack(self, pieces: Iterable[WeightMatrix], count: int = 1, clamp: Clamp | None = None) -> PackedWeight:
        kept = list(pieces)
        outputs, inputs = kept[0].matrix.shape
        nbytes = sum(part.nbytes for piece in kept for part in piece if part is not None)
        return PackedWeight((kept, clamp), count, outputs, inputs, nbytes)

    def new_cache(
        self, pages: int, heads: int, head_dim: int, fp8: bool = False, latent: bool = False, on_host: bool = False
    ) -> KVCache:
        keys = torch.empty(pages, heads, PAGE_SIZE, head_dim, dtype=torch.float8_e4m3fn if fp8 else torch.float32)
        return KVCache(keys, keys if latent else torch.empty_like(keys), heads, head_dim)

    def page_keys(self, cache: KVCache, pages: Tensor) -> Tensor:
        return cache.keys[pages].float()

    def embed(self, tokens: Tensor, table: PackedWeight, scale: float) -> Tensor:
        return table.data[0][0].matrix[tokens].float() * scale

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        if x.dim() == 2:
            return _project(x, weight, 0)
        return torch.stack([_project(rows.contiguous(), weight, index) for index, rows in enumerate(x)])

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, scale: float, gain: Tensor, eps: float) -> Tensor:
        if delta is not None:
            residual += delta * scale
        return _by_row(lambda row: _rms_norm(row, gain, eps), residual)

    def gate(self, x: Tensor, logits: Tensor, function: str) -> Tensor:
        return x * _by_row(_GATES[function], logits.contiguous()).repeat_interleave(x.shape[1] // logits.shape[1], 1)

    def rope_store(
        self,
        qkv: Tensor,
        batch: AttentionMetadata,
        rotations: Tensor,
        qk_norm_weights: Tensor | None,
        eps: float,
        cache: KVCache,
    ) -> Tensor:
        heads = qkv.reshape(len(qkv), -1, cache.head_dim)
        values = 0 if cache.keys is cache.values else cache.heads
        q, k, v = heads.split([heads.shape[1] - cache.heads - values, cache.heads, values], dim=1)
        if qk_norm_weights is not None:
            q = _by_row(lambda row: _rms_norm(row, qk_norm_weights[0], eps), q)
            k = _by_row(lambda row: _rms_norm(row, qk_norm_weights[1], eps), k)
        cos, sin = rotations[batch.positions, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            low, high, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

        def store(pages: Tensor, x: Tensor) -> None:
            rounded = x if pages.dtype == torch.float32 else x.clamp(-448, 448).to(pages.dtype)
            pages[batch.slot_mapping // PAGE_SIZE, :, batch.slot_mapping % PAGE_SIZE] = rounded

        store(cache.keys, rotate(k))
        if values:
            store(cache.values, v)
        return rotate(q).flatten(1)

    def attend(
        self,
        queries: Tensor,
        batch: AttentionMetadata,
        cache: KVCache,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        def one(query: Tensor, place: Tensor, pages: Tensor) -> Tensor:
            seen = torch.arange(int(place) + 1)[-window:]
            at = pages[seen // PAGE_SIZE % len(pages)], slice(None), seen % PAGE_SIZE
            grouped = query.view(cache.heads, -1, cache.head_dim)
            scores = torch.einsum("hgd,thd->hgt", grouped, cache.keys[at].float()) * scale
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(cache.heads, -1, 1)], dim=-1)
            weights = scores.softmax(-1)[..., : len(seen)]
            return torch.einsum("hgt,thd->hgd", weights, cache.values[at].float()).flatten()

        pages_by_row = batch.page_table.repeat_interleave(batch.query_start_loc.diff(), dim=0)
        return _by_row(one, queries, batch.cache_positions, pages_by_row)

    def gated_delta(
        self, x: Tensor, batch: AttentionMetadata, spans: Tensor, rule: DeltaRule, state: DeltaState
    ) -> Tensor:
        firsts, rows = (
            batch.positions[batch.query_start_loc[:-1]].tolist(),
            x.split(batch.query_start_loc.diff().tolist()),
        )
        return torch.cat([gated_delta(rule, state, *each) for each in zip(rows, firsts, spans.tolist(), strict=True)])

    def route(self, x: Tensor, router: ExpertRouter) -> tuple[Tensor, Tensor]:
        chosen, shares = zip(*(_choose(row.clone(), router) for row in self.matmul(x, router.weight)), strict=True)
        return torch.stack(chosen), torch.stack(shares)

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
        outputs = x.new_zeros(*chosen.shape, down.outputs)
        for expert in chosen.unique().tolist():
            touched += 1
            if expert in held:
                rows, places = torch.where(chosen == expert)
                outputs[rows, places] = _project(
                    _project(x[rows], gate_up, held.index(expert)), down, held.index(expert)
                )
        routed = _by_row(lambda output, share: share @ output, outputs, shares)
        return routed if shared is None else routed + shared

    def probabilities(self, logits: Tensor, filters: Tensor) -> Tensor:
        return _by_row(_distribution, logits, filters)

    def sample(self, weights: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        noise = torch.stack([exponential_noise(key, weights.shape[1]) for key in keys.tolist()])
        best, tokens = (weights.double() / noise).topk(2)
        return tokens[:, 0], (best[:, 0] / best.sum(-1)).float()
