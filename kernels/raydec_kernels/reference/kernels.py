"""torch picks its summation order by shape and alignment, so these work on a copy of one row at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

from raydec_kernels.interface import PAGE_SIZE, KVCache, Ragged, Weight
from raydec_kernels.reference.noise import exponential_noise


def _by_row(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    return torch.stack([function(*(row.clone() for row in rows)) for rows in zip(*tensors, strict=True)])


def _project(x: Tensor, matrix: Tensor, weight: Weight) -> Tensor:
    matrix = matrix.float()

    def one(row: Tensor) -> Tensor:
        y = matrix @ row if weight.bias is None else matrix @ row + weight.bias
        return silu(y[: weight.outputs]) * y[weight.outputs :] if weight.gated else y

    return _by_row(one, x)


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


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


class ReferenceKernels:
    name = "reference"

    def compile(self) -> None:
        pass

    def pack(self, matrix: Tensor, up: Tensor | None = None, bias: Tensor | None = None) -> Weight:
        data = torch.cat([matrix] if up is None else [matrix, up], dim=-2)
        bias = None if bias is None else bias.float().clone()
        return Weight(data, matrix.shape[-2], matrix.shape[-1], up is not None, bias)

    def new_cache(self, pages: int, heads: int, head_dim: int) -> KVCache:
        shape = (pages * PAGE_SIZE, heads, head_dim)
        return KVCache(torch.empty(shape), torch.empty(shape), heads, head_dim)

    def embed(self, tokens: Tensor, table: Weight, scale: float) -> Tensor:
        return table.data[tokens].float() * scale

    def matmul(self, x: Tensor, weight: Weight) -> Tensor:
        return _project(x, weight.data, weight)

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, gain: Tensor, eps: float) -> Tensor:
        if delta is not None:
            residual += delta * scale
        return _by_row(lambda row: _rms_norm(row, gain, eps), residual)

    def rope_store(
        self,
        qkv: Tensor,
        batch: Ragged,
        rotations: Tensor,
        head_gains: Tensor | None,
        eps: float,
        cache: KVCache,
    ) -> Tensor:
        heads = qkv.reshape(len(qkv), -1, cache.head_dim)
        q, k, v = heads.split([heads.shape[1] - 2 * cache.heads, cache.heads, cache.heads], dim=1)
        if head_gains is not None:
            q = _by_row(lambda row: _rms_norm(row, head_gains[0], eps), q)
            k = _by_row(lambda row: _rms_norm(row, head_gains[1], eps), k)
        cos, sin = rotations[batch.positions, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            low, high = x.chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

        cache.keys[batch.slots] = rotate(k)
        cache.values[batch.slots] = v
        return rotate(q).flatten(1)

    def attend(self, queries: Tensor, batch: Ragged, cache: KVCache, scale: float) -> Tensor:
        def one(query: Tensor, position: Tensor, pages: Tensor) -> Tensor:
            seen = torch.arange(int(position) + 1)
            slots = pages[seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
            grouped = query.view(cache.heads, -1, cache.head_dim)
            scores = torch.einsum("hgd,thd->hgt", grouped, cache.keys[slots]) * scale
            return torch.einsum("hgt,thd->hgd", scores.softmax(-1), cache.values[slots]).flatten()

        pages_by_row = batch.page_table.repeat_interleave(batch.starts.diff(), dim=0)
        return _by_row(one, queries, batch.positions, pages_by_row)

    def route(self, x: Tensor, router: Weight, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
        ranked, order = self.matmul(x, router).sort(dim=-1, descending=True, stable=True)
        shares = _by_row(lambda row: row.softmax(0), ranked[:, :top_k] if normalize else ranked)
        return order[:, :top_k], shares[:, :top_k]

    def experts(
        self, x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Weight, down: Weight, touched: Tensor
    ) -> Tensor:
        outputs = x.new_empty(*chosen.shape, down.outputs)
        for expert in chosen.unique():
            rows, places = torch.where(chosen == expert)
            hidden = _project(x[rows], gate_up.data[expert], gate_up)
            outputs[rows, places] = _project(hidden, down.data[expert], down)
            touched += 1
        return _by_row(lambda output, share: share @ output, outputs, shares)

    def probabilities(self, logits: Tensor, filters: Tensor) -> Tensor:
        return _by_row(_distribution, logits, filters)

    def draw(self, weights: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        noise = torch.stack([exponential_noise(key, weights.shape[1]) for key in keys.tolist()])
        best, tokens = (weights.double() / noise).topk(2)
        return tokens[:, 0], (best[:, 0] / best.sum(-1)).float()
