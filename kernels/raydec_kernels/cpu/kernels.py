"""The Python side of the CPU kernels: it checks arguments, allocates outputs, and passes addresses to compiled code.

`Kernels` documents each method. Compiled kernels are called with positional arguments, because keywords would take
numba's slow path.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, empty, float32, int64

from raydec_kernels.cpu import attention, embedding, experts, gates, matmul, norms, packing, rope, sampling
from raydec_kernels.cpu import delta as delta_net
from raydec_kernels.cpu.arena import Arena
from raydec_kernels.cpu.isa import ISA
from raydec_kernels.cpu.jit import ENTRY_POINTS, compile_entry_point
from raydec_kernels.cpu.memory import F32_BYTES, I64_BYTES
from raydec_kernels.cpu.simd import VEC_SIZE
from raydec_kernels.cpu.threads import ThreadPool
from raydec_kernels.interface import (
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
from raydec_kernels.reference.kernels import copy_pages

_MAX_EXPERTS = 1 << 16  # `experts` reserves one counter for each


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


class CpuKernels:
    """Implements `Kernels` with compiled code on a thread pool. Only one thread at a time may use an instance."""

    name = f"cpu ({ISA})"
    device = torch.device("cpu")
    dtype = float32
    copy_pages = staticmethod(copy_pages)

    def __init__(self, num_threads: int) -> None:
        self._pool = ThreadPool(num_threads)
        self._pool_ptr = self._pool.address
        self._num_threads = num_threads
        self._weight_arena = Arena()
        self._scratch_bytes = 0
        self._scratch_ptr = 0

    def _scratch(self, nbytes: int) -> int:
        """Returns the address of at least `nbytes` of uninitialised memory, which is valid until the next call."""
        if nbytes > self._scratch_bytes:
            self._scratch_memory = empty(nbytes, dtype=torch.uint8)
            self._scratch_bytes = nbytes
            self._scratch_ptr = self._scratch_memory.data_ptr()
        return self._scratch_ptr

    def compile(self) -> None:
        for entry_point in ENTRY_POINTS:
            compile_entry_point(entry_point)

    def pack(
        self, matrices: Iterable[WeightMatrix], num_matrices: int = 1, clamp: SwigluClamp | None = None
    ) -> PackedWeight:
        return packing.pack(self._pool_ptr, self._weight_arena, matrices, num_matrices, clamp)

    def new_cache(
        self,
        num_pages: int,
        num_kv_heads: int,
        head_dim: int,
        fp8: bool = False,
        latent: bool = False,
        on_host: bool = False,
    ) -> KVCache:
        if head_dim > attention.MAX_HEAD_DIM:
            raise ValueError(f"the cpu kernels take heads of up to {attention.MAX_HEAD_DIM} values, not {head_dim}")
        padded_dim = head_dim + -head_dim % VEC_SIZE
        dtype = torch.float8_e4m3fn if fp8 else float32
        arena = Arena()
        values = arena.zeros((num_pages, num_kv_heads, PAGE_SIZE, padded_dim), dtype)
        keys = values if latent else arena.zeros((num_pages, num_kv_heads, padded_dim, PAGE_SIZE), dtype)
        return KVCache(keys, values, num_kv_heads, head_dim)

    def page_keys(self, cache: KVCache, pages: Tensor) -> Tensor:
        keys = cache.keys[pages].float()
        if cache.keys is not cache.values:
            keys = keys.transpose(2, 3)
        return keys[..., : cache.head_dim]

    def embed(self, tokens: Tensor, table: PackedWeight, scale: float) -> Tensor:
        if table.data.quantized:
            raise TypeError("an embedding table can't be quantised")
        tokens = _contiguous(tokens, int64)
        out = empty(len(tokens), table.in_features, dtype=float32)
        all_in_range = embedding.embed(
            tokens.data_ptr(),
            table.data.strips.data_ptr(),
            out.data_ptr(),
            len(tokens),
            table.out_features,
            table.in_features,
            table.data.encoding,
            float(scale),
        )
        if not all_in_range:
            raise IndexError(f"a token is outside the vocabulary of {table.out_features}")
        return out

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        if x.dim() == 3:
            return self.matmul(x.flatten(0, 1), weight).unflatten(0, x.shape[:2])
        x = _contiguous(x)
        num_rows = _num_rows(x, weight.in_features)
        data = weight.data
        out = x.new_empty(num_rows, weight.out_features)
        job_ptr = self._scratch(matmul.job_bytes(num_rows))
        run = matmul.matmul_quantized if data.quantized else matmul.matmul_float
        run(self._pool_ptr, data.header_ptr, job_ptr, x.data_ptr(), num_rows, out.data_ptr())
        return out

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, scale: float, norm_weight: Tensor, eps: float
    ) -> Tensor:
        contiguous_residual = _contiguous(residual)
        norm_weight = _contiguous(norm_weight)
        num_tokens, hidden_size = contiguous_residual.shape
        delta = None if delta is None else _contiguous(delta)
        out = torch.empty_like(contiguous_residual)
        norms.add_rms_norm(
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
        out = torch.empty_like(x)
        gates.gate(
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
        fp8 = keys.dtype is not float32
        out = qkv.new_empty(num_tokens, num_heads * head_dim)
        rope.rope_store(
            self._pool_ptr,
            qkv.data_ptr(),
            metadata.positions.data_ptr(),
            metadata.slot_mapping.data_ptr(),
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
            fp8,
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
    ) -> Tensor:
        queries = _contiguous(queries)
        num_tokens, width = queries.shape
        num_sequences, page_table_width = metadata.page_table.shape
        head_dim = cache.head_dim
        num_heads = width // head_dim
        padded_dim = head_dim + -head_dim % VEC_SIZE
        fp8 = cache.keys.dtype is not float32
        out = torch.empty_like(queries)
        attention.attend(
            self._pool_ptr,
            self._scratch(attention.ROW_RANGE_BYTES * num_tokens * num_heads),
            queries.data_ptr(),
            metadata.cache_positions.data_ptr(),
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
            fp8,
            float(scale),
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
        out = x.new_empty(_num_rows(x, width), num_v_heads * head_v_dim)
        delta_net.gated_delta(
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
        topk_ids = empty(num_tokens, top_k, dtype=int64)
        topk_weights = logits.new_empty(num_tokens, top_k)
        experts.select_experts(
            self._scratch(2 * F32_BYTES * num_experts),
            logits.data_ptr(),
            0 if router.correction_bias is None else router.correction_bias.data_ptr(),
            topk_ids.data_ptr(),
            topk_weights.data_ptr(),
            num_tokens,
            num_experts,
            top_k,
            router.num_groups,
            router.topk_groups,
            router.normalize,
            router.scale,
            router.softcap,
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
        pool_ptr = self._pool_ptr
        out = torch.empty_like(x)

        # The scratch memory holds, in order: the experts' outputs [pairs, hidden_size], the intermediate activations
        # [pairs, intermediate_size], the two matmuls' jobs, each pair's sorted row, and a counter per expert.
        float_bytes = F32_BYTES * num_pairs * (hidden_size + intermediate_size)
        float_bytes += -float_bytes % I64_BYTES
        job_bytes = matmul.job_bytes(num_pairs)
        outputs_ptr = self._scratch(float_bytes + 2 * job_bytes + I64_BYTES * (num_pairs + _MAX_EXPERTS))
        intermediate_ptr = outputs_ptr + F32_BYTES * num_pairs * hidden_size
        gate_up_job_ptr = outputs_ptr + float_bytes
        down_job_ptr = gate_up_job_ptr + job_bytes
        sorted_rows_ptr = down_job_ptr + job_bytes

        experts.sort_pairs(
            gate_up_job_ptr,
            down_job_ptr,
            sorted_rows_ptr,
            x.data_ptr(),
            intermediate_ptr,
            topk_ids.data_ptr(),
            num_active_experts.data_ptr(),
            num_pairs,
            top_k,
            local_experts.start,
            down.num_matrices,
            hidden_size,
            intermediate_size,
        )
        matmuls = (gate_up.data, gate_up_job_ptr, intermediate_ptr), (down.data, down_job_ptr, outputs_ptr)
        for data, job_ptr, result_ptr in matmuls:
            run = matmul.matmul_quantized if data.quantized else matmul.matmul_float
            run(
                pool_ptr, data.header_ptr, job_ptr, matmul.JOB_IS_WRITTEN, 0, result_ptr
            )  # no input is given, since the job lists the rows
        weights_ptr = topk_weights.data_ptr()
        experts.combine(
            pool_ptr, outputs_ptr, sorted_rows_ptr, weights_ptr, out.data_ptr(), num_tokens, top_k, hidden_size
        )
        return out if shared_output is None else out.add_(shared_output)

    def probabilities(self, logits: Tensor, filters: Tensor) -> Tensor:
        logits = _contiguous(logits)
        filters = _contiguous(filters)
        out = torch.empty_like(logits)
        sampling.probabilities(self._pool_ptr, logits.data_ptr(), filters.data_ptr(), out.data_ptr(), *logits.shape)
        return out

    def sample(self, weights: Tensor, noise_keys: Tensor) -> tuple[Tensor, Tensor]:
        weights = _contiguous(weights)
        noise_keys = _contiguous(noise_keys, int64)
        num_rows, vocab_size = weights.shape
        tokens = torch.empty_like(noise_keys)
        margins = weights.new_empty(num_rows)
        sampling.sample(
            self._pool_ptr,
            weights.data_ptr(),
            noise_keys.data_ptr(),
            tokens.data_ptr(),
            margins.data_ptr(),
            num_rows,
            vocab_size,
        )
        return tokens, margins
