"""The Python side of the CPU kernels: it checks arguments, allocates outputs, and passes addresses to compiled code.

`Kernels` documents each method. Compiled kernels are called with positional arguments, because keywords would take
numba's slow path.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, float32, int64

from raydec_kernels import mla, moe
from raydec_kernels.cache_shard import CacheShard
from raydec_kernels.cpu import (
    attention,
    attention_merge,
    embedding,
    experts,
    gates,
    indexer,
    matmul,
    norms,
    packing,
    quantizer,
    rope,
    rounding,
    sampling,
)
from raydec_kernels.cpu import delta as delta_net
from raydec_kernels.cpu.arena import Arena
from raydec_kernels.cpu.isa import ISA
from raydec_kernels.cpu.launcher import Launcher
from raydec_kernels.cpu.memory import F32_BYTES, I64_BYTES
from raydec_kernels.cpu.packing import CpuWeightData
from raydec_kernels.cpu.simd import VEC_SIZE
from raydec_kernels.interface import (
    CACHE_DTYPES,
    GATE_FUNCTIONS,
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
from raydec_kernels.quantized import INT4, ZERO_POINTS, QuantizedMatrix
from raydec_kernels.reference.kernels import copy_pages

_MAX_EXPERTS = 1 << 16  # `experts` reserves one counter for each
_QUANTIZE_CHUNK_ELEMENTS = 1 << 18  # weights that are widened to float32 at a time, which stay in the cores' caches


def _contiguous(tensor: Tensor, dtype: torch.dtype = float32) -> Tensor:
    """Checks the dtype, and returns the tensor or a contiguous copy. Keep it alive while a kernel has its address."""
    if tensor.dtype is not dtype:
        raise TypeError(f"expected a tensor of {dtype}, not {tensor.dtype}")
    return tensor.contiguous()


def _num_rows(x: Tensor, expected_width: int) -> int:
    """Returns the matrix's number of rows, after checking its width."""
    num_rows, width = x.shape
    if width != expected_width:
        raise ValueError(f"expected rows of {expected_width} values, not {width}")
    return num_rows


def _matmul_kernel(data: CpuWeightData) -> Any:
    if data.activation_group_size:
        return matmul.matmul_integer
    return matmul.matmul_quantized if data.quantized else matmul.matmul_float


class CpuKernels(Launcher):
    """Implements `Kernels` with compiled code on a thread pool. Only one thread at a time may use an instance."""

    name = f"cpu ({ISA})"
    device = torch.device("cpu")
    dtype = float32
    copy_pages = staticmethod(copy_pages)
    mla_queries = mla.mla_queries
    mla_attend = mla.mla_attend
    moe = moe.moe
    to_parts = staticmethod(packing.to_parts)
    from_parts = staticmethod(packing.from_parts)

    def __init__(self, num_threads: int, activation_dtype: str = "float32") -> None:
        super().__init__(num_threads)
        self.activation_dtype = activation_dtype
        self._weight_arena = Arena()

    def quantize(self, matrix: Tensor, kind: str, group_size: int) -> QuantizedMatrix:
        out_features, in_features = matrix.shape
        if group_size > quantizer.MAX_GROUP_SIZE or group_size % 2 or in_features % group_size:
            raise ValueError(f"rows of {in_features} weights can't be quantised in groups of {group_size}")
        codes = torch.empty(out_features, in_features // 2 if kind == INT4 else in_features, dtype=torch.uint8)
        scales = torch.empty(out_features, in_features // group_size, dtype=torch.bfloat16)
        rows_per_chunk = max(_QUANTIZE_CHUNK_ELEMENTS // in_features, 1)
        for first_row in range(0, out_features, rows_per_chunk):
            rows = matrix[first_row : first_row + rows_per_chunk].float().contiguous()
            pointers = (rows.data_ptr(), codes[first_row].data_ptr(), scales[first_row].data_ptr())
            quantizer.quantize(self._pool_ptr, *pointers, rows.numel() // group_size, group_size, ZERO_POINTS[kind])
        return QuantizedMatrix(kind, codes, scales, torch.ones(out_features))

    def pack(
        self, matrices: Iterable[WeightMatrix], num_matrices: int = 1, clamp: SwigluClamp | None = None
    ) -> PackedWeight:
        return packing.pack(self._pool_ptr, self._weight_arena, self.activation_dtype, matrices, num_matrices, clamp)

    @property
    def packing_name(self) -> str:
        return f"cpu-{ISA}-{self.activation_dtype}"

    def empty_weight(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._weight_arena.zeros(shape, dtype)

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
        if head_dim > attention.MAX_HEAD_DIM:
            raise ValueError(f"the cpu kernels take heads of up to {attention.MAX_HEAD_DIM} values, not {head_dim}")
        padded_dim = head_dim + -head_dim % VEC_SIZE
        storage_dtype = CACHE_DTYPES.get(dtype, float32)
        num_pages = shard.local_pages(num_pages) if shard else num_pages
        arena = Arena(whole_pages=True)
        values = arena.zeros((num_pages, num_kv_heads, PAGE_SIZE, padded_dim), storage_dtype)
        keys = values if latent else arena.zeros((num_pages, num_kv_heads, padded_dim, PAGE_SIZE), storage_dtype)
        return KVCache(keys, values, num_kv_heads, head_dim, shard)

    def page_keys(self, cache: KVCache, pages: Tensor) -> Tensor:
        keys = cache.keys[pages].float()
        if cache.keys is not cache.values:
            keys = keys.transpose(2, 3)
        return keys[..., : cache.head_dim]

    def embed(self, tokens: Tensor, table: PackedWeight, scale: float) -> Tensor:
        if table.data.quantized:
            raise TypeError("an embedding table can't be quantised")
        tokens = _contiguous(tokens, int64)
        out = self._empty(len(tokens), table.in_features, dtype=float32)
        self._call(
            embedding.embed,
            tokens.data_ptr(),
            table.data.strips.data_ptr(),
            out.data_ptr(),
            len(tokens),
            table.out_features,
            table.in_features,
            table.data.encoding,
            float(scale),
        )
        return out

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        if x.dim() == 3:
            return self.matmul(x.flatten(0, 1), weight).unflatten(0, x.shape[:2])
        x = _contiguous(x)
        num_rows = _num_rows(x, weight.in_features)
        data = weight.data
        out = self._empty(num_rows, weight.out_features, dtype=float32)
        job_ptr, rounded_ptr = self._scratch(matmul.job_bytes(num_rows), num_rows * data.rounded_row_bytes)
        self._round_input(data, x.data_ptr(), rounded_ptr, num_rows * weight.in_features)
        input_ptr = rounded_ptr if data.rounded_row_bytes else x.data_ptr()
        self._call(_matmul_kernel(data), self._pool_ptr, data.header_ptr, job_ptr, input_ptr, num_rows, out.data_ptr())
        return out

    def _round_input(self, data: CpuWeightData, x_ptr: int, out_ptr: int, num_inputs: int) -> None:
        """Writes a matmul's input to `out_ptr` in the format that its weights take, unless that is float32."""
        if data.activation_group_size:
            integer_format = (data.activation_group_size, data.encoding)
            self._call(rounding.round_to_integers, self._pool_ptr, x_ptr, out_ptr, num_inputs, *integer_format)
        elif data.rounded_row_bytes:
            self._call(rounding.round_to_bfloat16, self._pool_ptr, x_ptr, out_ptr, num_inputs)

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, scale: float, norm_weight: Tensor, eps: float
    ) -> Tensor:
        contiguous_residual = _contiguous(residual)
        norm_weight = _contiguous(norm_weight)
        num_tokens, hidden_size = contiguous_residual.shape
        delta = None if delta is None else _contiguous(delta)
        out = self._empty(*contiguous_residual.shape, dtype=float32)
        self._call(
            norms.add_rms_norm,
            self._pool_ptr,
            contiguous_residual.data_ptr(),
            0 if delta is None else delta.data_ptr(),
            norm_weight.data_ptr(),
            out.data_ptr(),
            num_tokens,
            hidden_size,
            float(scale),
            eps,
        )
        if contiguous_residual is not residual:
            residual.copy_(contiguous_residual)
        return out

    def gate(self, x: Tensor, logits: Tensor, function: str) -> Tensor:
        x = _contiguous(x)
        logits = _contiguous(logits)
        num_tokens, num_gates = logits.shape
        out = self._empty(*x.shape, dtype=float32)
        self._call(
            gates.gate,
            self._pool_ptr,
            x.data_ptr(),
            logits.data_ptr(),
            out.data_ptr(),
            num_tokens,
            num_gates,
            x.shape[1] // num_gates,
            GATE_FUNCTIONS.index(function),
        )
        return out

    def rope_store(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        cos_sin_cache: Tensor,
        qk_norm_weights: Tensor | None,
        eps: float,
        cache: KVCache,
    ) -> Tensor:
        qkv = _contiguous(qkv)
        num_tokens, width = qkv.shape
        head_dim = cache.head_dim
        keys = cache.keys
        values = cache.values
        num_heads = width // head_dim - (1 if keys is values else 2) * cache.num_kv_heads
        padded_dim = head_dim + -head_dim % VEC_SIZE
        rotary_dim = cos_sin_cache.shape[1]
        slots = cache.shard.local_slots(metadata.slot_mapping) if cache.shard else metadata.slot_mapping
        out = self._empty(num_tokens, num_heads * head_dim, dtype=float32)
        self._call(
            rope.rope_store,
            self._pool_ptr,
            qkv.data_ptr(),
            metadata.positions.data_ptr(),
            slots.data_ptr(),
            cos_sin_cache.data_ptr(),
            0 if qk_norm_weights is None else qk_norm_weights.data_ptr(),
            keys.data_ptr(),
            values.data_ptr(),
            out.data_ptr(),
            num_tokens,
            num_heads,
            cache.num_kv_heads,
            head_dim,
            padded_dim,
            rotary_dim,
            cache.keys.itemsize,
            eps,
        )
        return out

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
        def attend_locally(queries: Tensor) -> Tensor:
            return self._attend_locally(queries, metadata, cache, scale, window, sinks, value_offset)

        if cache.shard is None:
            return attend_locally(queries)
        width = cache.head_dim - value_offset
        parts = cache.shard.exchange(queries, lambda every: attend_locally(every).view(len(every), -1, width + 1))
        num_ranks, num_tokens, num_heads, _ = parts.shape
        out = self._empty(num_tokens, num_heads * width, dtype=float32)
        sizes = (num_ranks, num_tokens * num_heads, width)
        self._call(attention_merge.merge_parts, self._pool_ptr, parts.data_ptr(), out.data_ptr(), *sizes)
        return out

    def _attend_locally(
        self,
        queries: Tensor,
        metadata: AttentionMetadata,
        cache: KVCache,
        scale: float,
        window: int,
        sinks: Tensor | None,
        value_offset: int,
    ) -> Tensor:
        """Attends over this rank's keys. If the cache is split, each head's output ends in its log-sum-exp."""
        shard = cache.shard
        num_ranks = shard.num_ranks if shard else 1
        last_keys = shard.last_local_keys(metadata.cache_positions) if shard else metadata.cache_positions
        queries = _contiguous(queries)
        num_tokens, width = queries.shape
        num_sequences, page_table_width = metadata.page_table.shape
        head_dim = cache.head_dim
        num_heads = width // head_dim
        padded_dim = head_dim + -head_dim % VEC_SIZE
        out = self._empty(num_tokens, num_heads * (head_dim - value_offset + bool(shard)), dtype=float32)
        self._call(
            attention.attend,
            self._pool_ptr,
            *self._scratch(attention.ROW_RANGE_BYTES * num_tokens * num_heads),
            queries.data_ptr(),
            last_keys.data_ptr(),
            metadata.query_start_loc.data_ptr(),
            metadata.page_table.data_ptr(),
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            0 if sinks is None else sinks.data_ptr(),
            out.data_ptr(),
            self._num_threads,
            num_sequences,
            page_table_width,
            num_heads,
            cache.num_kv_heads,
            head_dim,
            padded_dim,
            window,
            value_offset,
            num_ranks,
            metadata.page_size // num_ranks,
            cache.keys.itemsize,
            float(scale),
        )
        return out

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, metadata: AttentionMetadata, cache: KVCache, top_k: int
    ) -> Tensor:
        queries = _contiguous(queries)
        head_weights = _contiguous(head_weights)
        num_heads = head_weights.shape[1]
        num_tokens = _num_rows(queries, num_heads * cache.head_dim)
        page_table_width = metadata.page_table.shape[1]
        row_bytes = indexer.score_row_bytes(page_table_width)
        out = self._empty(num_tokens, top_k, dtype=int64)
        self._call(
            indexer.select_keys,
            self._pool_ptr,
            *self._scratch(min(num_tokens, indexer.MAX_SLICE_TOKENS) * row_bytes),
            row_bytes,
            queries.data_ptr(),
            head_weights.data_ptr(),
            metadata.cache_positions.data_ptr(),
            metadata.query_start_loc.data_ptr(),
            metadata.page_table.data_ptr(),
            cache.keys.data_ptr(),
            out.data_ptr(),
            self._num_threads,
            num_tokens,
            page_table_width,
            num_heads,
            cache.head_dim,
            cache.keys.shape[-1],
            top_k,
            cache.keys.itemsize,
        )
        return out

    def gated_delta(
        self, x: Tensor, metadata: AttentionMetadata, state_updates: Tensor, rule: DeltaRule, state: DeltaState
    ) -> Tensor:
        _, num_v_heads, head_k_dim, head_v_dim = state.recurrent.shape
        _, log_rows, width = state.input_log.shape
        conv_kernel_size = len(rule.conv_weight)
        if max(head_k_dim, head_v_dim) > delta_net.MAX_HEAD_DIM or conv_kernel_size > delta_net.MAX_CONV_KERNEL_SIZE:
            raise ValueError(
                f"the cpu kernels take DeltaNet heads of up to {delta_net.MAX_HEAD_DIM} values, "
                f"and a convolution kernel size of up to {delta_net.MAX_CONV_KERNEL_SIZE}"
            )
        x = _contiguous(x)
        state_updates = _contiguous(state_updates, int64)
        conv_weight = _contiguous(rule.conv_weight)
        out = self._empty(_num_rows(x, width), num_v_heads * head_v_dim, dtype=float32)
        self._call(
            delta_net.gated_delta,
            self._pool_ptr,
            x.data_ptr(),
            metadata.positions.data_ptr(),
            metadata.query_start_loc.data_ptr(),
            state_updates.data_ptr(),
            conv_weight.data_ptr(),
            rule.decay_rates.data_ptr(),
            rule.dt_bias.data_ptr(),
            state.recurrent.data_ptr(),
            state.input_log.data_ptr(),
            out.data_ptr(),
            len(state_updates),
            rule.num_key_heads,
            num_v_heads,
            head_k_dim,
            head_v_dim,
            conv_kernel_size,
            log_rows,
        )
        return out

    def route(self, x: Tensor, router: ExpertRouter) -> tuple[Tensor, Tensor]:
        logits = self.matmul(x, router.weight)
        num_tokens, num_experts = logits.shape
        if num_experts > _MAX_EXPERTS:
            raise ValueError(f"the cpu kernels take up to {_MAX_EXPERTS} experts, not {num_experts}")
        top_k = router.top_k
        topk_ids = self._empty(num_tokens, top_k, dtype=int64)
        topk_weights = self._empty(num_tokens, top_k, dtype=float32)
        self._call(
            experts.select_experts,
            *self._scratch(2 * F32_BYTES * num_experts),
            logits.data_ptr(),
            0 if router.correction_bias is None else router.correction_bias.data_ptr(),
            topk_ids.data_ptr(),
            topk_weights.data_ptr(),
            num_tokens,
            num_experts,
            top_k,
            router.num_groups,
            router.topk_groups,
            int(router.normalize),
            float(router.scale),
            float(router.softcap),
        )
        return topk_ids, topk_weights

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
        x = _contiguous(x)
        topk_ids = _contiguous(topk_ids, int64)
        topk_weights = _contiguous(topk_weights)
        num_tokens = _num_rows(x, gate_up.in_features)
        top_k = topk_ids.shape[1]
        num_pairs = num_tokens * top_k
        hidden_size = down.out_features
        intermediate_size = down.in_features
        shared_output = None if shared_output is None else _contiguous(shared_output)
        out = self._empty(*x.shape, dtype=float32)

        job_bytes = matmul.job_bytes(num_pairs)
        scratch = self._scratch(
            F32_BYTES * num_pairs * hidden_size,
            F32_BYTES * num_pairs * intermediate_size,
            num_tokens * gate_up.data.rounded_row_bytes,
            num_pairs * down.data.rounded_row_bytes,
            job_bytes,
            job_bytes,
            I64_BYTES * (num_pairs + _MAX_EXPERTS),  # each pair's sorted row, and then a counter per expert
        )
        outputs_ptr, intermediate_ptr, rounded_x_ptr, rounded_intermediate_ptr, *job_ptrs, sorted_rows_ptr = scratch
        self._call(
            experts.sort_pairs,
            *job_ptrs,
            sorted_rows_ptr,
            rounded_x_ptr if gate_up.data.rounded_row_bytes else x.data_ptr(),
            rounded_intermediate_ptr if down.data.rounded_row_bytes else intermediate_ptr,
            topk_ids.data_ptr(),
            num_active_experts.data_ptr(),
            num_pairs,
            top_k,
            local_experts.start,
            down.num_matrices,
            gate_up.data.input_row_bytes,
            down.data.input_row_bytes,
        )
        self._round_input(gate_up.data, x.data_ptr(), rounded_x_ptr, num_tokens * hidden_size)
        self._run_job(gate_up.data, job_ptrs[0], intermediate_ptr)
        self._round_input(down.data, intermediate_ptr, rounded_intermediate_ptr, num_pairs * intermediate_size)
        self._run_job(down.data, job_ptrs[1], outputs_ptr)
        self._call(
            experts.combine,
            self._pool_ptr,
            outputs_ptr,
            sorted_rows_ptr,
            topk_weights.data_ptr(),
            0 if shared_output is None else shared_output.data_ptr(),
            out.data_ptr(),
            num_tokens,
            top_k,
            hidden_size,
        )
        return out

    def _run_job(self, data: CpuWeightData, job_ptr: int, out_ptr: int) -> None:
        """Runs a matmul whose job is already written, and so lists the input rows."""
        self._call(_matmul_kernel(data), self._pool_ptr, data.header_ptr, job_ptr, matmul.JOB_IS_WRITTEN, 0, out_ptr)

    def probabilities(self, logits: Tensor, filters: Tensor) -> Tensor:
        logits = _contiguous(logits)
        filters = _contiguous(filters)
        out = self._empty(*logits.shape, dtype=float32)
        pointers = (logits.data_ptr(), filters.data_ptr(), out.data_ptr())
        self._call(sampling.probabilities, self._pool_ptr, *pointers, *logits.shape)
        return out

    def sample(self, weights: Tensor, noise_keys: Tensor) -> tuple[Tensor, Tensor]:
        weights = _contiguous(weights)
        noise_keys = _contiguous(noise_keys, int64)
        num_rows, vocab_size = weights.shape
        tokens = self._empty(num_rows, dtype=int64)
        margins = self._empty(num_rows, dtype=float32)
        self._call(
            sampling.sample,
            self._pool_ptr,
            weights.data_ptr(),
            noise_keys.data_ptr(),
            tokens.data_ptr(),
            margins.data_ptr(),
            num_rows,
            vocab_size,
        )
        return tokens, margins
