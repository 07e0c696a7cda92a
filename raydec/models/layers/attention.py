"""The layers that look along a sequence: attention, latent attention and Gated DeltaNet. Each makes its own cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raydec.models import spec
from raydec.models.batch import ForwardBatch
from raydec.models.capacity import CacheConfig
from raydec.models.layers.kv_cache import PagedCache, RingCache
from raydec.models.layers.resident_cache import ResidentCache
from raydec_kernels import DeltaRule, DeltaState, Kernels, PackedWeight

Linear = list[PackedWeight]  # side by side: several where a checkpoint's schemes differ
_LATENT_EPS = 1e-6  # DeepSeek's inner norms don't follow the config's


def project(kernels: Kernels, x: Tensor, linear: Linear) -> Tensor:
    if len(linear) == 1:
        return kernels.matmul(x, linear[0])
    return torch.cat([kernels.matmul(x, weight) for weight in linear], dim=1)


def _cache(
    kernels: Kernels, cache_config: CacheConfig, ring_pages: int, heads: int, sizes: spec.AttentionSpec | spec.MlaSpec
) -> PagedCache:
    head_dim, latent = sizes.head_dim, isinstance(sizes, spec.MlaSpec)
    if sizes.window:
        pages = kernels.new_cache(cache_config.slots * ring_pages, heads, head_dim, cache_config.fp8, latent)
        return RingCache(pages, cache_config.slots)
    pages = kernels.new_cache(
        cache_config.pages, heads, head_dim, cache_config.fp8, latent, on_host=bool(cache_config.residency)
    )
    return ResidentCache(kernels, pages, cache_config) if cache_config.residency else PagedCache(pages)


@dataclass(frozen=True, kw_only=True)
class Attention:
    spec: spec.AttentionSpec
    eps: float
    kv_heads: int
    rotations: Tensor
    qkv: Linear
    output: Linear
    output_gate: Linear
    qk_norm_weights: Tensor | None
    sinks: Tensor | None

    def new_cache(self, kernels: Kernels, cache_config: CacheConfig, ring_pages: int) -> PagedCache:
        return _cache(kernels, cache_config, ring_pages, self.kv_heads, self.spec)

    def store(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: PagedCache) -> Tensor:
        """Caches the rows' keys and values, and returns their queries."""
        qkv = project(kernels, x, self.qkv)
        return kernels.rope_store(
            qkv, cache.attention_metadata(batch), self.rotations, self.qk_norm_weights, self.eps, cache.pages
        )

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: PagedCache) -> Tensor:
        queries, scale = self.store(kernels, x, batch, cache), self.spec.scale
        mixed = kernels.attend(queries, *cache.visible(batch, queries, scale), scale, self.spec.window, self.sinks)
        if self.spec.gate:
            mixed = kernels.gate(mixed, project(kernels, x, self.output_gate), self.spec.gate)
        return project(kernels, mixed, self.output)


@dataclass(frozen=True, kw_only=True)
class MlaAttention:
    """Queries are carried into the latent's space and results out of it, so no head's keys are ever made."""

    spec: spec.MlaSpec
    rotations: Tensor
    compress: Linear  # to the latent, the rotated key, and the compressed query if there is one
    latent_gain: Tensor
    query_gain: Tensor | None
    queries: Linear
    into_latent: PackedWeight  # for each head
    out_of_latent: PackedWeight
    output: Linear

    def new_cache(self, kernels: Kernels, cache_config: CacheConfig, ring_pages: int) -> PagedCache:
        return _cache(kernels, cache_config, ring_pages, 1, self.spec)

    def _by_head(self, kernels: Kernels, x: Tensor, weight: PackedWeight) -> Tensor:
        """[T, heads, inputs] to [T, heads, outputs]."""
        return kernels.matmul(x.transpose(0, 1), weight).transpose(0, 1)

    def store(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: PagedCache) -> Tensor:
        sizes, tokens = self.spec, len(x)
        latent, key, query = project(kernels, x, self.compress).tensor_split(
            [sizes.kv_lora_rank, sizes.head_dim], dim=1
        )
        latent = kernels.add_rms_norm(latent, None, 0.0, self.latent_gain, _LATENT_EPS)
        query = x if self.query_gain is None else kernels.add_rms_norm(query, None, 0.0, self.query_gain, _LATENT_EPS)
        heads = project(kernels, query, self.queries).view(tokens, self.into_latent.count, -1)
        rotated = torch.cat([heads[..., sizes.qk_nope_head_dim :], key[:, None]], dim=1)
        if sizes.interleaved:
            rotated = rotated.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        plain = torch.cat(
            [self._by_head(kernels, heads[..., : sizes.qk_nope_head_dim], self.into_latent), latent[:, None]], 1
        )
        both = torch.cat([rotated, plain], dim=-1).flatten(1)  # each head's query, then the key
        return kernels.rope_store(both, cache.attention_metadata(batch), self.rotations, None, 0.0, cache.pages)

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: PagedCache) -> Tensor:
        sizes, tokens, queries = self.spec, len(x), self.store(kernels, x, batch, cache)
        mixed = kernels.attend(queries, *cache.visible(batch, queries, sizes.scale), sizes.scale, sizes.window)
        values = self._by_head(
            kernels, mixed.view(tokens, -1, sizes.head_dim)[..., sizes.qk_rope_head_dim :], self.out_of_latent
        )
        return project(kernels, values.flatten(1), self.output)


@dataclass(frozen=True)
class RecurrentCache:
    state: DeltaState

    def copy_slot(self, source: int, target: int) -> None:
        for tensor in (self.state.matrices, self.state.log):
            tensor[target] = tensor[source]


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    spec: spec.DeltaNetSpec
    eps: float
    inputs: Linear
    rule: DeltaRule
    output_gate: Linear
    output_gain: Tensor
    output: Linear

    def new_cache(self, kernels: Kernels, cache_config: CacheConfig, ring_pages: int) -> RecurrentCache:
        matrices = len(self.rule.decay_rates), self.spec.key_dim, self.spec.value_dim
        log = cache_config.log_rows(self.spec.conv_kernel_size), sum(weight.outputs for weight in self.inputs)
        return RecurrentCache(
            DeltaState(*(torch.empty(cache_config.slots, *shape, device=kernels.device) for shape in (matrices, log)))
        )

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: RecurrentCache) -> Tensor:
        assert batch.spans is not None
        mixed = kernels.gated_delta(project(kernels, x, self.inputs), batch.paged, batch.spans, self.rule, cache.state)
        normed = kernels.add_rms_norm(mixed.view(-1, self.spec.value_dim), None, 0.0, self.output_gain, self.eps)
        gated = kernels.gate(normed.view(len(x), -1), project(kernels, x, self.output_gate), "silu")
        return project(kernels, gated, self.output)
