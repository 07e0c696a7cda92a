"""Multi-head latent attention (MLA), as in DeepSeek-V3 and Kimi K2."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raydec.models.batch import ForwardBatch
from raydec.models.cache_config import CacheConfig
from raydec.models.layers.attention import new_kv_cache
from raydec.models.layers.kv_cache import PagedCache
from raydec.models.layers.linear import Linear, project
from raydec.models.spec import MlaSpec
from raydec_kernels import Kernels, PackedWeight

# The epsilon of kv_a_layernorm and q_a_layernorm. DeepSeek's code fixes it, whatever the config's rms_norm_eps is.
_LORA_NORM_EPS = 1e-6


def _matmul_per_head(kernels: Kernels, x: Tensor, weight: PackedWeight) -> Tensor:
    """Multiplies each head by its own matrix: [T, heads, inputs] to [T, heads, outputs]."""
    return kernels.matmul(x.transpose(0, 1), weight).transpose(0, 1)


@dataclass(frozen=True, kw_only=True)
class MlaAttention:
    """One rank's heads of an MLA layer, in the weight-absorbed form.

    The cache holds one entry per token, [rotated key, latent], which all heads share. No head's keys or values are
    ever computed: `w_uk` maps its query into the latent's space, and `w_uv` maps its attention output back out.
    Prefill uses this form too. That is more arithmetic than expanding the keys, but batch invariance needs prefill
    and decode to give the same bits.
    """

    spec: MlaSpec
    cos_sin_cache: Tensor  # [positions, qk_rope_head_dim] RoPE's cosines, then its sines
    fused_qkv_a_proj: Linear  # to the latent, the key's RoPE part, and the compressed query if there is a q_lora_rank
    kv_a_norm: Tensor
    q_a_norm: Tensor | None
    q_proj: Linear  # the checkpoint's q_b_proj if there is a q_lora_rank
    w_uk: PackedWeight  # the key half of kv_b_proj, per head: qk_nope_head_dim to kv_lora_rank
    w_uv: PackedWeight  # its value half, per head: kv_lora_rank to v_head_dim
    o_proj: Linear

    def new_cache(self, kernels: Kernels, cache_config: CacheConfig, ring_pages: int) -> PagedCache:
        return new_kv_cache(kernels, cache_config, ring_pages, num_kv_heads=1, spec=self.spec)

    def project_and_store_kv(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: PagedCache) -> Tensor:
        """Writes the rows' cache entries, and returns their queries in the same form: [T, heads * spec.head_dim]."""
        spec = self.spec
        compressed = project(kernels, x, self.fused_qkv_a_proj)
        latent, k_rope, q_compressed = compressed.tensor_split([spec.kv_lora_rank, spec.head_dim], dim=1)
        latent = kernels.add_rms_norm(latent, None, 0.0, self.kv_a_norm, _LORA_NORM_EPS)
        q_input = x
        if self.q_a_norm is not None:
            q_input = kernels.add_rms_norm(q_compressed, None, 0.0, self.q_a_norm, _LORA_NORM_EPS)
        num_heads = self.w_uk.num_matrices
        q = project(kernels, q_input, self.q_proj).view(len(x), num_heads, -1)

        # `rope_store` takes the query heads followed by the key, so both parts are [T, heads + 1, ...].
        rope_parts = torch.cat([q[..., spec.qk_nope_head_dim :], k_rope[:, None]], dim=1)
        if spec.rope_interleave:  # the kernel pairs the two halves, so reorder a0 b0 a1 b1 into a0 a1 b0 b1
            rope_parts = rope_parts.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        q_latent = _matmul_per_head(kernels, q[..., : spec.qk_nope_head_dim], self.w_uk)
        latent_parts = torch.cat([q_latent, latent[:, None]], dim=1)
        qk = torch.cat([rope_parts, latent_parts], dim=-1).flatten(1)
        return kernels.rope_store(qk, cache.attention_metadata(batch), self.cos_sin_cache, None, 0.0, cache.pages)

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, cache: PagedCache) -> Tensor:
        """[T, H] to [T, H]."""
        spec = self.spec
        queries = self.project_and_store_kv(kernels, x, batch, cache)
        metadata, pages = cache.prepare_attention(batch, queries, spec.scale)
        output = kernels.attend(queries, metadata, pages, spec.scale, spec.sliding_window)
        # The kernel used whole cache entries as values. Only their latent part is one.
        latent_output = output.view(len(x), -1, spec.head_dim)[..., spec.qk_rope_head_dim :]
        values = _matmul_per_head(kernels, latent_output, self.w_uv)
        return project(kernels, values.flatten(1), self.o_proj)
