"""The forward pass of one rank, over a flat batch."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from raydec.models.spec import Experts, ModelSpec
from raydec_kernels import Kernels, KVCache, Ragged, Weight


class Group(Protocol):
    """The tensor-parallel ranks."""

    def sum(self, partial: Tensor) -> Tensor:
        """Added in rank order, so that a row's bits don't depend on its batch."""


@dataclass(frozen=True)
class Attention:
    spec: ModelSpec
    qkv: Weight
    output: Weight
    head_gains: Tensor | None
    kv_heads: int

    def new_cache(self, kernels: Kernels, pages: int) -> KVCache:
        return kernels.new_cache(pages, self.kv_heads, self.spec.head_dim)

    def __call__(self, kernels: Kernels, x: Tensor, batch: Ragged, rotations: Tensor, cache: KVCache) -> Tensor:
        qkv = kernels.matmul(x, self.qkv)
        queries = kernels.rope_store(qkv, batch, rotations, self.head_gains, self.spec.norm_eps, cache)
        return kernels.matmul(kernels.attend(queries, batch, cache, self.spec.attention_scale), self.output)


@dataclass(frozen=True)
class Mlp:
    gate_up: Weight
    down: Weight

    def __call__(self, kernels: Kernels, x: Tensor, touched: Tensor) -> Tensor:
        return kernels.matmul(kernels.matmul(x, self.gate_up), self.down)


@dataclass(frozen=True)
class ExpertMlp:
    spec: Experts
    router: Weight
    gate_up: Weight
    down: Weight

    def __call__(self, kernels: Kernels, x: Tensor, touched: Tensor) -> Tensor:
        chosen, shares = kernels.route(x, self.router, self.spec.top_k, self.spec.normalize)
        return kernels.experts(x, chosen, shares, self.gate_up, self.down, touched)


@dataclass(frozen=True)
class Layer:
    attention_gain: Tensor
    attention: Attention
    mlp_gain: Tensor
    mlp: Mlp | ExpertMlp


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    kernels: Kernels
    group: Group | None
    embedding: Weight
    rotations: Tensor  # [positions, D]
    layers: list[Layer]
    final_gain: Tensor  # with the logit scale folded in
    head: Weight

    def forward(self, tokens: Tensor, batch: Ragged, caches: list[KVCache], touched: Tensor) -> Tensor:
        """The final hidden states [T, H]. Adds each layer's count of distinct experts to `touched`."""
        kernels, group, scale, eps = self.kernels, self.group, self.spec.residual_scale, self.spec.norm_eps
        residual = kernels.embed(tokens, self.embedding, self.spec.embedding_scale)
        delta = None
        for layer, cache in zip(self.layers, caches, strict=True):
            x = kernels.add_norm(residual, delta, scale, layer.attention_gain, eps)
            delta = layer.attention(kernels, x, batch, self.rotations, cache)
            x = kernels.add_norm(residual, group.sum(delta) if group else delta, scale, layer.mlp_gain, eps)
            delta = layer.mlp(kernels, x, touched)
            delta = group.sum(delta) if group else delta
        return kernels.add_norm(residual, delta, scale, self.final_gain, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.matmul(hidden, self.head)
