"""The tensor side of the CPU kernels: checks arguments, allocates results and passes addresses."""

from collections.abc import Iterable

import torch
from torch import Tensor, empty, float32, int64

from raydec_kernels.cpu import attention, delta, embedding, experts, gates, matmul, norms, packing, sampling
from raydec_kernels.cpu.arena import Arena
from raydec_kernels.cpu.isa import ISA
from raydec_kernels.cpu.jit import ENTRY_POINTS, compile_entry
from raydec_kernels.cpu.simd import WIDTH
from raydec_kernels.cpu.threads import ThreadPool
from raydec_kernels.interface import (
    GATES,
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
from raydec_kernels.reference.kernels import copy_pages

_MOST_EXPERTS = 1 << 16


def _dense(tensor: Tensor, dtype: torch.dtype = float32) -> Tensor:
    """The caller keeps the result in a variable for as long as a kernel has its address."""
    if tensor.dtype is not dtype:
        raise TypeError(f"expected a tensor of {dtype}, not {tensor.dtype}")
    return tensor.contiguous()


def _rows(x: Tensor, width: int) -> int:
    rows, columns = x.shape
    if columns != width:
        raise ValueError(f"expected rows of {width} values, not {columns}")
    return rows


class CpuKernels:
    name, device, dtype = f"cpu ({ISA})", torch.device("cpu"), float32
    copy_pages = staticmethod(copy_pages)

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPool(threads)
        self._pool, self._thread_count = self._threads.address, threads
        self._weights = Arena()
        self._scratch_bytes = self._scratch_address = 0

    def _scratch(self, size: int) -> int:
        if size > self._scratch_bytes:
            self._scratch_memory = empty(size, dtype=torch.uint8)
            self._scratch_bytes, self._scratch_address = size, self._scratch_memory.data_ptr()
        return self._scratch_address

    def compile(self) -> None:
        for entry in ENTRY_POINTS:
            compile_entry(entry)

    def pack(self, pieces: Iterable[WeightMatrix], count: int = 1, clamp: Clamp | None = None) -> PackedWeight:
        return packing.pack(self._pool, self._weights, pieces, count, clamp)

    def new_cache(
        self, pages: int, heads: int, head_dim: int, fp8: bool = False, latent: bool = False, on_host: bool = False
    ) -> KVCache:
        if head_dim > attention.MAX_HEAD_DIM:
            raise ValueError(f"the cpu kernels take heads of up to {attention.MAX_HEAD_DIM} values, not {head_dim}")
        padded, arena, dtype = head_dim + -head_dim % WIDTH, Arena(), torch.float8_e4m3fn if fp8 else float32
        values = arena.zeros((pages, heads, PAGE_SIZE, padded), dtype)
        keys = values if latent else arena.zeros((pages, heads, padded, PAGE_SIZE), dtype)
        return KVCache(keys, values, heads, head_dim)

    def page_keys(self, cache: KVCache, pages: Tensor) -> Tensor:
        keys = cache.keys[pages].float()
        return (keys if cache.keys is cache.values else keys.transpose(2, 3))[..., : cache.head_dim]

    def embed(self, tokens: Tensor, table: PackedWeight, scale: float) -> Tensor:
        if table.data.quantized:
            raise TypeError("an embedding table can't be quantised")
        tokens = _dense(tokens, int64)
        out = empty(len(tokens), table.inputs, dtype=float32)
        if not embedding.embed(
            tokens.data_ptr(), table.data.strips.data_ptr(), out.data_ptr(),
            len(tokens), table.outputs, table.inputs, table.data.precision, float(scale),
        ):  # fmt: skip
            raise IndexError(f"a token is outside the vocabulary of {table.outputs}")
        return out

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        if x.dim() == 3:
            return self.matmul(x.flatten(0, 1), weight).unflatten(0, x.shape[:2])
        x, rows, packed = _dense(x), _rows(x, weight.inputs), weight.data
        out = x.new_empty(rows, weight.outputs)
        multiply = matmul.multiply_quantized if packed.quantized else matmul.multiply_floats
        multiply(self._pool, packed.header, self._scratch(matmul.job_bytes(rows)), x.data_ptr(), rows, out.data_ptr())
        return out

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, scale: float, gain: Tensor, eps: float) -> Tensor:
        stream, gain = _dense(residual), _dense(gain)
        tokens, size = stream.shape
        delta = None if delta is None else _dense(delta)
        out = torch.empty_like(stream)
        norms.add_rms_norm(
            self._pool, stream.data_ptr(), 0 if delta is None else delta.data_ptr(), gain.data_ptr(),
            out.data_ptr(), tokens, size, float(scale), eps,
        )  # fmt: skip
        if stream is not residual:
            residual.copy_(stream)
        return out

    def gate(self, x: Tensor, logits: Tensor, function: str) -> Tensor:
        x, logits = _dense(x), _dense(logits)
        tokens, count = logits.shape
        out, width = torch.empty_like(x), x.shape[1] // count
        gates.gate(
            self._pool, x.data_ptr(), logits.data_ptr(), out.data_ptr(), tokens, count, width, GATES.index(function)
        )
        return out

    def rope_store(
        self,
        qkv: Tensor,
        batch: AttentionMetadata,
        rotations: Tensor,
        qk_norm_weights: Tensor | None,
        eps: float,
        cache: KVCache,
    ) -> Tensor:
        qkv, size, keys, values = _dense(qkv), cache.head_dim, cache.keys, cache.values
        tokens, width = qkv.shape
        heads = width // size - (1 if keys is values else 2) * cache.heads
        out = qkv.new_empty(tokens, heads * size)
        norms.rope_store(
            self._pool,
            qkv.data_ptr(),
            batch.positions.data_ptr(),
            batch.slot_mapping.data_ptr(),
            rotations.data_ptr(),
            0 if qk_norm_weights is None else qk_norm_weights.data_ptr(),
            keys.data_ptr(),
            values.data_ptr(),
            out.data_ptr(),
            tokens,
            heads,
            cache.heads,
            size,
            size + -size % WIDTH,
            rotations.shape[1],
            keys.dtype is not float32,
            eps,
        )
        return out

    def attend(
        self,
        queries: Tensor,
        batch: AttentionMetadata,
        cache: KVCache,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        queries, size, keys = _dense(queries), cache.head_dim, cache.keys
        tokens, width = queries.shape
        sequences, table_width = batch.page_table.shape
        out = torch.empty_like(queries)
        attention.attend(
            self._pool, self._scratch(24 * tokens * width // size),
            queries.data_ptr(), batch.cache_positions.data_ptr(),
            batch.query_start_loc.data_ptr(), batch.page_table.data_ptr(), keys.data_ptr(), cache.values.data_ptr(),
            0 if sinks is None else sinks.data_ptr(), out.data_ptr(), self._thread_count, sequences, table_width,
            width // size, cache.heads, size, size + -size % WIDTH, window, keys.dtype is not float32, float(scale),
        )  # fmt: skip
        return out

    def gated_delta(
        self, x: Tensor, batch: AttentionMetadata, spans: Tensor, rule: DeltaRule, state: DeltaState
    ) -> Tensor:
        (_, heads, key_size, size), (_, log_rows, width), taps = (
            state.matrices.shape,
            state.log.shape,
            len(rule.convolution),
        )
        if max(key_size, size) > delta.MAX_HEAD_DIM or taps > delta.MAX_TAPS:
            raise ValueError(
                f"the cpu kernels take DeltaNet heads of up to {delta.MAX_HEAD_DIM}, and {delta.MAX_TAPS} taps"
            )
        x, spans, filters = _dense(x), _dense(spans, int64), _dense(rule.convolution)
        out = x.new_empty(_rows(x, width), heads * size)
        delta.gated_delta(
            self._pool, x.data_ptr(), batch.positions.data_ptr(), batch.query_start_loc.data_ptr(), spans.data_ptr(),
            filters.data_ptr(), rule.decay_rates.data_ptr(), rule.step_biases.data_ptr(), state.matrices.data_ptr(),
            state.log.data_ptr(), out.data_ptr(), len(spans), rule.key_heads, heads, key_size, size, taps, log_rows,
        )  # fmt: skip
        return out

    def route(self, x: Tensor, router: ExpertRouter) -> tuple[Tensor, Tensor]:
        logits, top_k, corrections = self.matmul(x, router.weight), router.top_k, router.corrections
        tokens, count = logits.shape
        if count > _MOST_EXPERTS:
            raise ValueError(f"the cpu kernels take up to {_MOST_EXPERTS} experts, not {count}")
        chosen, shares = empty(tokens, top_k, dtype=int64), logits.new_empty(tokens, top_k)
        experts.choose(
            self._scratch(8 * count), logits.data_ptr(), 0 if corrections is None else corrections.data_ptr(),
            chosen.data_ptr(), shares.data_ptr(), tokens, count, top_k, router.groups, router.top_groups,
            router.normalize, router.scale, router.softcap,
        )  # fmt: skip
        return chosen, shares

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
        x, chosen, shares = _dense(x), _dense(chosen, int64), _dense(shares)
        tokens, top_k, hidden, width = _rows(x, gate_up.inputs), chosen.shape[1], down.outputs, down.inputs
        pairs, pool, out = tokens * top_k, self._pool, torch.empty_like(x)
        job, activations = matmul.job_bytes(pairs), 8 * -(-pairs * (hidden + width) // 2)
        results = self._scratch(activations + 2 * job + 8 * (pairs + _MOST_EXPERTS))  # [pairs, hidden]
        inner, first_job = results + 4 * pairs * hidden, results + activations  # inner is [pairs, width]
        second_job, places = first_job + job, first_job + 2 * job
        experts.sort_pairs(
            first_job, second_job, places, x.data_ptr(), inner, chosen.data_ptr(), touched.data_ptr(),
            pairs, top_k, held.start, down.count, hidden, width,
        )  # fmt: skip
        for packed, rows, target in ((gate_up.data, first_job, inner), (down.data, second_job, results)):
            multiply = matmul.multiply_quantized if packed.quantized else matmul.multiply_floats
            multiply(pool, packed.header, rows, 0, 0, target)
        experts.combine(pool, results, places, shares.data_ptr(), out.data_ptr(), tokens, top_k, hidden)
        return out if shared is None else out.add_(shared)

    def probabilities(self, logits: Tensor, filters: Tensor) -> Tensor:
        logits, filters = _dense(logits), _dense(filters)
        out = torch.empty_like(logits)
        sampling.probabilities(self._pool, logits.data_ptr(), filters.data_ptr(), out.data_ptr(), *logits.shape)
        return out

    def sample(self, weights: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        weights, keys = _dense(weights), _dense(keys, int64)
        rows, size = weights.shape
        tokens, leads = torch.empty_like(keys), weights.new_empty(rows)
        sampling.draw(self._pool, weights.data_ptr(), keys.data_ptr(), tokens.data_ptr(), leads.data_ptr(), rows, size)
        return tokens, leads
