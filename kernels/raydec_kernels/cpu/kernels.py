"""The tensor side of the CPU kernels: checks arguments, allocates results and passes addresses."""

import torch
from torch import Tensor, empty, float32, int64

from raydec_kernels.cpu import attention, embedding, matmul, norms, packing, sampling
from raydec_kernels.cpu.jit import ENTRY_POINTS, compile_entry
from raydec_kernels.cpu.packing import PRECISIONS, Arena
from raydec_kernels.cpu.simd import WIDTH
from raydec_kernels.cpu.target import ISA
from raydec_kernels.cpu.threads import ThreadPool
from raydec_kernels.interface import PAGE_SIZE, KVCache, Ragged, Weight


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
    name = f"cpu ({ISA})"

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPool(threads)
        self._pool = self._threads.address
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

    def pack(self, matrix: Tensor, up: Tensor | None = None, bias: Tensor | None = None) -> Weight:
        return packing.pack(self._pool, self._weights, matrix, up, bias)

    def new_cache(self, pages: int, heads: int, head_dim: int) -> KVCache:
        if head_dim > attention.MAX_HEAD_DIM:
            raise ValueError(f"the cpu kernels take heads of up to {attention.MAX_HEAD_DIM} values, not {head_dim}")
        padded, arena = head_dim + -head_dim % WIDTH, Arena()
        keys = arena.zeros((pages, heads, padded, PAGE_SIZE), float32)
        return KVCache(keys, arena.zeros((pages, heads, PAGE_SIZE, padded), float32), heads, head_dim)

    def embed(self, tokens: Tensor, table: Weight, scale: float) -> Tensor:
        tokens = _dense(tokens, int64)
        out = empty(len(tokens), table.inputs, dtype=float32)
        if not embedding.embed(
            tokens.data_ptr(), table.data.data_ptr(), out.data_ptr(),
            len(tokens), table.outputs, table.inputs, PRECISIONS[table.data.dtype], float(scale),
        ):  # fmt: skip
            raise IndexError(f"a token is outside the vocabulary of {table.outputs}")
        return out

    def matmul(self, x: Tensor, weight: Weight) -> Tensor:
        x, tokens, data = _dense(x), _rows(x, weight.inputs), weight.data
        out = x.new_empty(tokens, weight.outputs)
        matmul.matmul(
            self._pool, self._scratch(32 * tokens), x.data_ptr(), data.data_ptr(),
            0 if weight.bias is None else weight.bias.data_ptr(), out.data_ptr(),
            tokens, weight.outputs, weight.inputs, PRECISIONS[data.dtype], weight.gated,
        )  # fmt: skip
        return out

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, gain: Tensor, eps: float) -> Tensor:
        stream, gain = _dense(residual), _dense(gain)
        tokens, size = stream.shape
        delta = None if delta is None else _dense(delta)
        out = torch.empty_like(stream)
        norms.add_norm(
            self._pool, stream.data_ptr(), 0 if delta is None else delta.data_ptr(), gain.data_ptr(),
            out.data_ptr(), tokens, size, float(scale), eps,
        )  # fmt: skip
        if stream is not residual:
            residual.copy_(stream)
        return out

    def rope_store(
        self, qkv: Tensor, batch: Ragged, rotations: Tensor, head_gains: Tensor | None, eps: float, cache: KVCache
    ) -> Tensor:
        qkv, size = _dense(qkv), cache.head_dim
        tokens, width = qkv.shape
        heads = width // size - 2 * cache.heads
        out = qkv.new_empty(tokens, heads * size)
        norms.rope_store(
            self._pool, qkv.data_ptr(), batch.positions.data_ptr(), batch.slots.data_ptr(), rotations.data_ptr(),
            0 if head_gains is None else head_gains.data_ptr(), cache.keys.data_ptr(), cache.values.data_ptr(),
            out.data_ptr(), tokens, heads, cache.heads, size, size + -size % WIDTH, eps,
        )  # fmt: skip
        return out

    def attend(self, queries: Tensor, batch: Ragged, cache: KVCache, scale: float) -> Tensor:
        queries, size = _dense(queries), cache.head_dim
        tokens, width = queries.shape
        sequences, table_width = batch.page_table.shape
        out = torch.empty_like(queries)
        attention.attend(
            self._pool, self._scratch(24 * tokens * width // size), queries.data_ptr(), batch.positions.data_ptr(),
            batch.starts.data_ptr(), batch.page_table.data_ptr(), cache.keys.data_ptr(), cache.values.data_ptr(),
            out.data_ptr(), sequences, table_width, width // size, cache.heads, size, size + -size % WIDTH,
            float(scale),
        )  # fmt: skip
        return out

    def route(self, x: Tensor, router: Weight, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
        logits = self.matmul(x, router)
        tokens, experts = logits.shape
        chosen, shares = empty(tokens, top_k, dtype=int64), logits.new_empty(tokens, top_k)
        matmul.choose_experts(
            logits.data_ptr(), chosen.data_ptr(), shares.data_ptr(), tokens, experts, top_k, normalize
        )
        return chosen, shares

    def experts(
        self, x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Weight, down: Weight, touched: Tensor
    ) -> Tensor:
        x, chosen, shares = _dense(x), _dense(chosen, int64), _dense(shares)
        tokens, top_k, count = _rows(x, gate_up.inputs), chosen.shape[1], down.data.shape[0]
        scratch = self._scratch(matmul.experts_scratch_bytes(tokens * top_k, count, down.outputs, down.inputs))
        out = torch.empty_like(x)
        matmul.run_experts(
            self._pool, scratch, x.data_ptr(), chosen.data_ptr(), shares.data_ptr(), gate_up.data.data_ptr(),
            down.data.data_ptr(), out.data_ptr(), touched.data_ptr(), tokens, top_k, count, down.outputs, down.inputs,
            PRECISIONS[gate_up.data.dtype], PRECISIONS[down.data.dtype],
        )  # fmt: skip
        return out

    def probabilities(self, logits: Tensor, filters: Tensor) -> Tensor:
        logits, filters = _dense(logits), _dense(filters)
        out = torch.empty_like(logits)
        sampling.probabilities(self._pool, logits.data_ptr(), filters.data_ptr(), out.data_ptr(), *logits.shape)
        return out

    def draw(self, weights: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        weights, keys = _dense(weights), _dense(keys, int64)
        rows, size = weights.shape
        tokens, leads = torch.empty_like(keys), weights.new_empty(rows)
        sampling.draw(self._pool, weights.data_ptr(), keys.data_ptr(), tokens.data_ptr(), leads.data_ptr(), rows, size)
        return tokens, leads
