"""The tensor side of the Triton kernels. Nothing here reads a tensor's value, so any of it can be captured."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from raydec_kernels.gpu import attention, delta, experts, matmul, packing, rows, sampling
from raydec_kernels.gpu.tiles import MOST_SPLITS, NARROW, Tile, TileTable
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

Launch = Callable[[str, Any, tuple[int, ...], tuple[Any, ...], dict[str, Any]], None]
_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_MOST_EXPERTS = 1024
_REGISTERS = 1 << 16  # of a processor
_MOST_SPLIT_TILES = 2048  # more fill the device without their sums being split


class _Pairs(NamedTuple):
    """How a matmul finds each expert's rows."""

    sharers: int = 1
    top_k: int = 1
    first_held: int = 0
    chosen: Tensor | None = None
    order: Tensor | None = None
    tiles: Tensor | None = None


_DENSE = _Pairs()


def launch_now(operation: str, kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: Any) -> None:
    kernel[grid](*arguments, **options)


def _bits(pages: Tensor) -> Tensor:
    return pages.view(torch.uint8) if pages.dtype == torch.float8_e4m3fn else pages


def _block(size: int) -> int:
    return max(next_power_of_2(size), 16)


def _unspilled(warps: int) -> dict[str, int]:
    """Unless it is told how many registers it may use, the assembler spills a few to fit more programs at once."""
    return {"num_warps": warps, "maxnreg": min(_REGISTERS // (32 * warps), 255)}


class GpuKernels:
    def __init__(self, device: torch.device, dtype: torch.dtype, tiles: TileTable, launch: Launch = launch_now) -> None:
        """`dtype` is the tensor cores' and the KV cache's. Activations between kernels are float32."""
        self.name = f"gpu (sm_{tiles.architecture}{', interpreted' * (device.type == 'cpu')})"
        self.device, self.dtype, self.tiles, self.launch = device, dtype, tiles, launch
        self.overlap = tiles.architecture >= 90 and device.type != "cpu"
        self._arrivals = torch.zeros(_MOST_SPLIT_TILES, dtype=torch.int32, device=device)

    def _run(self, operation: str, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        # Whether a multiply and an add are fused could differ between the tiles of one sum.
        always = {"enable_fp_fusion": operation == "delta", "OVERLAP": self.overlap, "launch_pdl": self.overlap}
        self.launch(operation, kernel, grid, arguments, options | always)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def compile(self) -> None:
        pass  # each depends on the model's shapes

    def pack(self, pieces: Iterable[WeightMatrix], count: int = 1, clamp: Clamp | None = None) -> PackedWeight:
        return packing.pack(pieces, count, clamp, self.device, self.dtype)

    def new_cache(
        self, pages: int, heads: int, head_dim: int, fp8: bool = False, latent: bool = False, on_host: bool = False
    ) -> KVCache:
        shape, dtype = (pages, heads, PAGE_SIZE, head_dim), torch.float8_e4m3fn if fp8 else self.dtype
        pinned = on_host and self.device.type == "cuda"  # kernels reach it over the bus
        tensors = [
            torch.empty(shape, dtype=dtype, device="cpu" if pinned else self.device, pin_memory=pinned)
            for _ in range(1 if latent else 2)
        ]
        return KVCache(tensors[0], tensors[-1], heads, head_dim)

    def _copy(self, source: Tensor, target: Tensor, reads: Tensor, writes: Tensor) -> None:
        size = PAGE_SIZE * source.shape[-1]
        if len(reads):
            arguments = _bits(source), _bits(target), reads.to(self.device), writes.to(self.device), size
            self._run("paging", rows.copy_rows, (len(reads), cdiv(size, 2048)), *arguments, BLOCK=2048)

    def copy_pages(self, source: KVCache, target: KVCache, reads: Tensor, writes: Tensor) -> None:
        self._copy(source.keys, target.keys, reads, writes)
        if source.values is not source.keys:
            self._copy(source.values, target.values, reads, writes)

    def page_keys(self, cache: KVCache, pages: Tensor) -> Tensor:
        keys = self._empty(len(pages), *cache.keys.shape[1:], dtype=cache.keys.dtype)
        reads = (pages[:, None] * cache.heads + torch.arange(cache.heads, device=pages.device)).flatten()
        self._copy(cache.keys, keys, reads, torch.arange(len(reads)))
        return keys.float()

    def embed(self, tokens: Tensor, table: PackedWeight, scale: float) -> Tensor:
        out, packed = self._empty(len(tokens), table.inputs), table.data
        arguments = tokens.contiguous(), packed.codes, out, table.outputs, table.inputs, float(scale)
        grid = len(tokens), cdiv(table.inputs, 1024)
        self._run("embed", rows.embed, grid, *arguments, WIDTH=packed.codes.shape[-1], BLOCK=1024)
        return out

    def _multiply(
        self, x: Tensor, weight: PackedWeight, out: Tensor, tile: Tile, count: int, pairs: _Pairs = _DENSE
    ) -> None:
        """x is [pieces or 1, rows, inputs], and is taken in `count` tiles of rows."""
        packed, splits, outputs = weight.data, self.tiles.splits(weight), weight.data.codes.shape[2]
        # Rounding x afresh for each tile is free only while the tile waits for its weights.
        if tile.tokens != NARROW or x.stride(2) != 1 or (packed.kind in ("int4", "fp4") and pairs is not _DENSE):
            x = x.to(packed.dot).contiguous()
        columns = cdiv(outputs, tile.outputs)
        apart = splits > 1 and tile.tokens == NARROW and count * columns <= _MOST_SPLIT_TILES
        names = {"float": "matmul", "fp4": "mxfp4" if packed.group == 32 else "nvfp4"}
        operation = names.get(packed.kind, packed.kind) + " experts" * (pairs is not _DENSE)
        self._run(
            operation, matmul.multiply, (count, columns, splits if apart else 1),
            x, packed.codes, packed.scales, packed.zeros, packed.factors, packed.biases,
            pairs.chosen, pairs.order, pairs.tiles, self._empty(splits, len(out), outputs) if apart else None,
            self._arrivals, out, pairs.first_held, weight.count, splits, x.shape[1], pairs.sharers, len(out),
            outputs, weight.inputs, x.stride(1), x.stride(0) * (len(x) > 1), *packed.clamp,
            KIND=packed.kind, GROUP=packed.group, DOT=_TYPES[packed.dot], ACTIVATION=packed.activation,
            TOKENS=tile.tokens, OUTPUTS=tile.outputs, MOST_SPLITS=MOST_SPLITS if splits > 1 else 1, TOP_K=pairs.top_k,
            num_stages=tile.stages, **_unspilled(tile.warps),
        )  # fmt: skip

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        if x.shape[-1] != weight.inputs:
            raise ValueError(f"expected rows of {weight.inputs} values, not {x.shape[-1]}")
        tokens, count = x.shape[-2], weight.count
        out, tile = self._empty(tokens * count, weight.outputs), self.tiles.tile(weight, tokens)
        self._multiply(x if x.dim() == 3 else x[None], weight, out, tile, count * cdiv(tokens, tile.tokens))
        return out if x.dim() == 2 else out.view(tokens, count, -1).transpose(0, 1)

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, scale: float, gain: Tensor, eps: float) -> Tensor:
        stream = residual if residual.stride(1) == 1 else residual.contiguous()
        (tokens, size), out = stream.shape, self._empty(*stream.shape)
        self._run(
            "norm", rows.add_rms_norm, (tokens,), stream, None if delta is None else delta.contiguous(), gain, out,
            stream.stride(0), size, float(scale), eps, BLOCK=_block(size), num_warps=8 if size > 1024 else 2,
        )  # fmt: skip
        if stream is not residual:
            residual.copy_(stream)
        return out

    def gate(self, x: Tensor, logits: Tensor, function: str) -> Tensor:
        out, shape = (
            self._empty(*x.shape),
            {"WIDTH": x.shape[1] // logits.shape[1], "FUNCTION": function, "BLOCK": 1024},
        )
        self._run(
            "gate", rows.gate, (cdiv(x.numel(), 1024),), x.contiguous(), logits.contiguous(), out, x.numel(), **shape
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
        (tokens, width), size, latent = qkv.shape, cache.head_dim, cache.keys is cache.values
        heads = width // size - (1 if latent else 2) * cache.heads
        out = self._empty(tokens, heads * size)
        self._run(
            "rope",
            rows.rope_store,
            (tokens, heads + cache.heads),
            qkv.contiguous(),
            batch.positions,
            batch.slot_mapping,
            rotations,
            qk_norm_weights,
            _bits(cache.keys),
            None if latent else _bits(cache.values),
            out,
            width,
            eps,
            HEADS=heads,
            KV_HEADS=cache.heads,
            SIZE=size,
            HALF=rotations.shape[1] // 2,
            BLOCK=_block(size),
            num_warps=2,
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
        size, latent, table = cache.head_dim, cache.keys is cache.values, batch.page_table
        tokens, heads = len(queries), queries.shape[1] // size
        lead = size - (1 << size.bit_length() - 1) if latent else 0
        lanes = next_power_of_2(min(max(self.tiles.limits.processors // 2 // cache.heads, 8), 64))
        lanes = min(lanes, next_power_of_2(cdiv(window, attention.CHUNK.value))) if window else lanes
        lanes = min(lanes, 2) if self.device.type == "cpu" else lanes  # the interpreter runs programs in turn
        tile, group = self.tiles.attention(size), heads // cache.heads
        sums, out = self._empty(tokens * heads, lanes, size), self._empty(tokens, heads * size)
        peaks, totals = self._empty(tokens * heads, lanes), self._empty(tokens * heads, lanes)
        grid = tokens * group // tile.tokens + len(table), cache.heads, lanes
        self._run(
            "mla" if latent else "attention", attention.attend_lane, grid,
            queries.contiguous(), batch.cache_positions, batch.query_start_loc, table, _bits(cache.keys),
            None if latent else _bits(cache.values), sums, peaks, totals, *table.shape, *table.stride(), float(scale),
            GROUP=group, KV_HEADS=cache.heads, SIZE=size, WINDOW=window, LANES=lanes, LEAD=lead, ROWS=tile.tokens,
            LEAD_BLOCK=_block(lead), MAIN_BLOCK=_block(size - lead), KEYS=tile.outputs, DOT=_TYPES[self.dtype],
            num_stages=tile.stages, **_unspilled(tile.warps),
        )  # fmt: skip
        shape = {"HEADS": heads, "SIZE": size, "LANES": lanes, "BLOCK": 128}
        self._run(
            "merge", attention.merge_lanes, (tokens * heads, cdiv(size, 128)), sums, peaks, totals, sinks, out, **shape
        )
        return out

    def gated_delta(
        self, x: Tensor, batch: AttentionMetadata, spans: Tensor, rule: DeltaRule, state: DeltaState
    ) -> Tensor:
        (_, heads, key_size, size), (_, log_rows, width) = state.matrices.shape, state.log.shape
        out, convolved = self._empty(len(x), heads * size), self._empty(len(x) + len(spans) * log_rows, width)
        inputs = x.contiguous(), batch.positions, batch.query_start_loc, spans
        shape = {"KEY_HEADS": rule.key_heads, "HEADS": heads, "KEY_SIZE": key_size, "SIZE": size, "LOG_ROWS": log_rows}
        self._run(
            "delta", delta.convolve, (len(spans), 2 * rule.key_heads + heads, min(cdiv(len(x), 16), 32)), *inputs,
            rule.convolution, rule.decay_rates, rule.step_biases, state.log, convolved, **shape,
            TAPS=len(rule.convolution), ROWS=8, BLOCK=_block(max(key_size, size)), num_warps=8,
        )  # fmt: skip
        columns = 8 if self.device.type != "cpu" else 16  # the interpreter runs programs in turn
        self._run(
            "delta", delta.recur, (cdiv(size, columns), heads, len(spans)), *inputs, convolved, state.matrices,
            state.log, out, **shape, LOG_BLOCK=_block(cdiv(width, cdiv(size, columns) * heads)),
            KEY_BLOCK=_block(key_size), BLOCK=columns, num_warps=1,
        )  # fmt: skip
        return out

    def route(self, x: Tensor, router: ExpertRouter) -> tuple[Tensor, Tensor]:
        logits, top_k, count = self.matmul(x, router.weight), router.top_k, router.weight.outputs
        if count > _MOST_EXPERTS:
            raise ValueError(f"the gpu kernels take up to {_MOST_EXPERTS} experts, not {count}")
        chosen, shares = self._empty(len(x), top_k, dtype=torch.int64), self._empty(len(x), top_k)
        self._run(
            "route", experts.choose, (len(x),), logits, router.corrections, chosen, shares, router.scale,
            EXPERTS=count, TOP_K=top_k, GROUPS=router.groups, TOP_GROUPS=router.top_groups,
            NORMALIZE=router.normalize, SOFTCAP=router.softcap, BLOCK=_block(count), num_warps=1,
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
        chosen, count, top_k, few = chosen.contiguous(), chosen.numel(), chosen.shape[1], len(x) <= NARROW
        rows_each = 1 if few else count // len(held)
        first, second = (self.tiles.tile(weight, rows_each, grouped=True) for weight in (gate_up, down))
        if few:
            most, pairs = count, _Pairs(top_k, top_k, held.start, chosen)
        else:
            most = min(count, len(held)) + count // first.tokens
            order, tiles = self._empty(count, dtype=torch.int32), self._empty(1 + 3 * most, dtype=torch.int32)
            self._run(
                "route", experts.group_pairs, (len(held),), chosen, order, tiles, touched, count, held.start, len(held),
                TOKENS=first.tokens, BINS=_MOST_EXPERTS, BLOCK=1024, num_warps=8,
            )  # fmt: skip
            pairs = _Pairs(top_k, order=order, tiles=tiles)
        inner, results = self._empty(count, down.inputs, dtype=down.data.dot), self._empty(count, down.outputs)
        self._multiply(x[None], gate_up, inner, first, most, pairs)
        self._multiply(inner[None], down, results, second, most, pairs._replace(sharers=1))
        out = self._empty(*x.shape)
        self._run(
            "combine", experts.combine, (len(x), cdiv(down.outputs, 512)), results, chosen, shares.contiguous(),
            None if shared is None else shared.contiguous(), out, touched if few else None, down.outputs, held.start,
            len(held), TOP_K=top_k, TOKENS=NARROW, BLOCK=512,
        )  # fmt: skip
        return out

    def probabilities(self, logits: Tensor, filters: Tensor) -> Tensor:
        (count, size), out = logits.shape, self._empty(*logits.shape)
        arguments = logits.contiguous(), filters.contiguous(), out, size
        self._run("sampling", sampling.probabilities, (count,), *arguments, BLOCK=8192, **_unspilled(16))
        return out

    def sample(self, weights: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        (count, size), heats = weights.shape, cdiv(weights.shape[1], 1024)
        results = self._empty(count, heats, 3, dtype=torch.float64)
        tokens, leads = self._empty(count, dtype=torch.int64), self._empty(count)
        self._run(
            "sampling",
            sampling.heat,
            (count, heats),
            weights.contiguous(),
            keys,
            results,
            size,
            BLOCK=1024,
            num_warps=8,
        )
        self._run("sampling", sampling.final, (count,), results, tokens, leads, heats, BLOCK=_block(heats))
        return tokens, leads
