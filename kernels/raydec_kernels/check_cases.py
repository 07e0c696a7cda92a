"""The cases that `checks.check` runs. Together they cover every operation, at sizes that don't fill whole tiles.

A case takes a back end and a list of batch sizes that sum to NUM_ROWS. It makes random inputs, processes them in
batches of those sizes, and returns all its results side by side, as [NUM_ROWS, any width]. Results are scaled to
similar magnitudes, because the tolerance is relative to the largest one.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from raydec_kernels.cache_shard import CacheShard
from raydec_kernels.interface import (
    GATE_FUNCTIONS,
    PAGE_SIZE,
    AttentionMetadata,
    DeltaRule,
    DeltaState,
    ExpertRouter,
    Kernels,
    MlaWeights,
    MoeWeights,
    PackedWeight,
    SharedExpert,
    WeightMatrix,
)
from raydec_kernels.quantized import FP4, FP8, INT4, INT8, Matrix, QuantizedMatrix
from raydec_kernels.reference import ReferenceKernels

Case = Callable[[Kernels, list[int]], Tensor]
NUM_ROWS = 19
UNQUANTIZED = "matmul"  # the name of the bfloat16 weight format, and of the case that checks it


class _QuantFormat(NamedTuple):
    kind: str
    scale_dtype: torch.dtype
    group_size: int  # 0 for one scale per row
    has_zero_points: bool = False
    quantized_inputs: bool = False


_QUANT_FORMATS = {
    "int4": _QuantFormat(INT4, torch.bfloat16, 32),
    "int4 with zeros": _QuantFormat(INT4, torch.float32, 8, has_zero_points=True),
    "int4 with zeros, in wide groups": _QuantFormat(INT4, torch.bfloat16, 0, has_zero_points=True),
    "int8": _QuantFormat(INT8, torch.bfloat16, 32),
    "nvfp4": _QuantFormat(FP4, torch.float8_e4m3fn, 16),
    "mxfp4": _QuantFormat(FP4, torch.uint8, 32),
    "mxfp4 in cut groups": _QuantFormat(FP4, torch.uint8, 16),  # as when sharding splits its groups of 32
    "fp8": _QuantFormat(FP8, torch.float32, 32),
    "fp8 by channel": _QuantFormat(FP8, torch.float32, 0),
    # Only Blackwell treats these differently from the formats above.
    "block-scaled nvfp4": _QuantFormat(FP4, torch.float8_e4m3fn, 16, quantized_inputs=True),
    "block-scaled mxfp4": _QuantFormat(FP4, torch.uint8, 32, quantized_inputs=True),
    "block-scaled fp8": _QuantFormat(FP8, torch.float32, 128, quantized_inputs=True),
    "block-scaled fp8 by channel": _QuantFormat(FP8, torch.float32, 0, quantized_inputs=True),
}
WEIGHT_FORMATS = (UNQUANTIZED, *_QUANT_FORMATS)


def random_matrix(weight_format: str, out_features: int, in_features: int) -> Matrix:
    """Returns a random matrix in the named format, scaled so that its outputs are about as large as its inputs."""
    if weight_format == UNQUANTIZED:
        return (torch.randn(out_features, in_features) / in_features**0.5).bfloat16()
    kind, scale_dtype, group_size, has_zero_points, quantized_inputs = _QUANT_FORMATS[weight_format]
    row_bytes = in_features if kind in (FP8, INT8) else in_features // 2
    codes = torch.randint(256, (out_features, row_bytes), dtype=torch.uint8)
    if kind == FP8:
        codes[codes & 127 == 127] = 0  # these codes are NaN in E4M3
    scales_shape = (out_features, in_features // (group_size or in_features))
    scales = torch.randint(125, 128, scales_shape) if scale_dtype == torch.uint8 else torch.randn(scales_shape)
    zero_points = torch.randint(16, scales_shape, dtype=torch.uint8) if has_zero_points else None
    typical_value = 100 if kind in (FP8, INT8) else 5
    row_scales = (1 + torch.rand(out_features)) / in_features**0.5 / typical_value
    return QuantizedMatrix(kind, codes, scales.to(scale_dtype), row_scales, zero_points, quantized_inputs)


def _randn(kernels: Kernels, *shape: int) -> Tensor:
    """Generates on the CPU, so that every device gets the same values."""
    return torch.randn(shape).to(kernels.device)


def _random_swiglu(weight_format: str, out_features: int, in_features: int) -> WeightMatrix:
    gate = random_matrix(weight_format, out_features, in_features)
    up = random_matrix(weight_format, out_features, in_features)
    return WeightMatrix(gate, up, bias=torch.randn(2 * out_features))


def _batch_ranges(batch_sizes: list[int], offset: int = 0) -> Iterator[range]:
    """Yields each batch's row numbers, counting from `offset`."""
    for start, end in itertools.pairwise(itertools.accumulate(batch_sizes, initial=offset)):
        yield range(start, end)


def _matmul_case(weight_format: str, kernels: Kernels, batch_sizes: list[int]) -> Tensor:
    """Checks a fused SwiGLU, and a batched matmul of strided inputs with a stack of two matrices.

    Only the first has a multiple of 16 outputs, as most real matrices do. A GPU may tile the two differently.
    """
    wide, narrow = (1152, 256) if weight_format == "block-scaled fp8" else (1120, 160)  # its groups are whole tiles
    swiglu = kernels.pack([_random_swiglu(weight_format, 40, wide)])
    matrices = [WeightMatrix(random_matrix(weight_format, 21, narrow), bias=torch.randn(21)) for _ in range(2)]
    stack = kernels.pack(matrices, len(matrices))

    def run(x: Tensor) -> Tensor:
        batched = kernels.matmul(x[:, : 2 * narrow].unflatten(1, (2, -1)).transpose(0, 1), stack)
        return torch.cat([kernels.matmul(x, swiglu), *batched], dim=1)

    x = _randn(kernels, NUM_ROWS, wide)
    if weight_format.startswith("block-scaled"):  # an earlier rounding would move some inputs by a whole FP4 step
        x = x.bfloat16().float()
    return torch.cat([run(rows) for rows in x.split(batch_sizes)])


def _experts_case(weight_format: str, kernels: Kernels, batch_sizes: list[int], sigmoid: bool = False) -> Tensor:
    """Checks routing and the MoE layer.

    `sigmoid` turns on every option at once: grouped sigmoid routing, a subset of local experts, the clamped SwiGLU
    and a gated shared expert.
    """
    local_experts = range(2, 5) if sigmoid else range(6)
    clamp = (1.7, 0.8) if sigmoid else None
    # With these weights and integer inputs, the logits are exact in any precision and order of summation, so every
    # back end selects the same experts.
    router_matrix = WeightMatrix((torch.randint(-8, 9, (6, 64)) / 64).bfloat16())
    reference = ReferenceKernels()
    router = ExpertRouter(reference.pack([router_matrix]), top_k=3, normalize=not sigmoid)
    correction_bias = torch.randn(6) / 4 if sigmoid else None
    shared_expert = None
    if sigmoid:
        router = replace(router, correction_bias=correction_bias, num_groups=3, topk_groups=2, scale=2.5, softcap=2.0)
        shared_expert = SharedExpert(
            gate_up=kernels.pack([_random_swiglu(UNQUANTIZED, 40, 64)]),
            down=kernels.pack([WeightMatrix(random_matrix(UNQUANTIZED, 64, 40))]),
            gate=kernels.pack([WeightMatrix(random_matrix(UNQUANTIZED, 1, 64))]),
        )
    device_bias = None if correction_bias is None else correction_bias.to(kernels.device)
    count = len(local_experts)
    weights = MoeWeights(
        router=replace(router, weight=kernels.pack([router_matrix]), correction_bias=device_bias),
        gate_up=kernels.pack([_random_swiglu(weight_format, 32, 64) for _ in local_experts], count, clamp),
        down=kernels.pack([WeightMatrix(random_matrix(weight_format, 64, 32)) for _ in local_experts], count),
        local_experts=local_experts,
        shared_expert=shared_expert,
    )

    def run(x: Tensor) -> Tensor:
        num_active = torch.zeros(1, dtype=torch.int64, device=kernels.device)
        parts = kernels.moe(x.to(kernels.device), weights, num_active).float().view(-1, *x.shape)
        miscount = num_active - len(reference.route(x, router)[0].unique())
        return torch.cat([sum(parts[1:], parts[0]), miscount.expand(len(x), 1)], dim=1)

    return torch.cat([run(x) for x in torch.randn(NUM_ROWS, 64).round().split(batch_sizes)])


def _norm_case(kernels: Kernels, batch_sizes: list[int]) -> Tensor:
    """Checks the embedding, the RMS norm with and without a residual add, and every gate function."""
    table = kernels.pack([WeightMatrix(random_matrix(UNQUANTIZED, 77, 70))])
    norm_weight = _randn(kernels, 70)

    def run(tokens: Tensor, x: Tensor) -> Tensor:
        residual = kernels.embed(tokens, table, 8.0)
        normed = kernels.add_rms_norm(x[:, 3:73], None, 0.0, norm_weight, 1e-5)
        added_and_normed = kernels.add_rms_norm(residual, x[:, :70], 0.3, norm_weight, 1e-5)
        gated = [kernels.gate(residual, 3 * x[:, :7], function) / 8 for function in GATE_FUNCTIONS]
        return torch.cat([normed, added_and_normed, residual, *gated], dim=1)

    tokens = torch.randint(77, (NUM_ROWS,)).to(kernels.device)
    x = _randn(kernels, NUM_ROWS, 80)
    return torch.cat(list(map(run, tokens.split(batch_sizes), x.split(batch_sizes))))


def _metadata(kernels: Kernels, page_table: Tensor, *sequences: range) -> AttentionMetadata:
    """Describes a batch in which sequence i has the positions `sequences[i]` and the pages `page_table[i]`."""
    positions = torch.tensor([position for sequence in sequences for position in sequence])
    sequence_ids = torch.tensor([index for index, sequence in enumerate(sequences) for _ in sequence])
    pages = page_table[sequence_ids, positions // PAGE_SIZE % page_table.shape[1]]
    return AttentionMetadata(
        positions=positions.to(kernels.device),
        cache_positions=positions.to(kernels.device),
        slot_mapping=(pages * PAGE_SIZE + positions % PAGE_SIZE).to(kernels.device),
        query_start_loc=torch.tensor([0, *itertools.accumulate(map(len, sequences))]).to(kernels.device),
        page_table=page_table.to(kernels.device),
    )


def _cos_sin_cache(kernels: Kernels) -> Tensor:
    angles = torch.arange(270)[:, None] * 0.7 ** torch.arange(4)
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device)


def _attention_case(kernels: Kernels, batch_sizes: list[int], window: int = 0, dtype: str = "auto") -> Tensor:
    """Checks RoPE, the cache write, page copies and attention.

    The rows continue a sequence whose context was written to a host cache and copied over. Each batch also holds a
    two-token sequence. The pages are scattered, and their unused slots hold NaN.
    """
    context_len = 250
    num_heads = 4
    num_kv_heads = 2
    head_dim = 24
    pages_per_sequence = 4 if window else 17  # with a window, the page table is a ring buffer
    num_pages = 2 * pages_per_sequence
    host_cache = kernels.new_cache(num_pages, num_kv_heads, head_dim, dtype, on_host=True)
    cache = kernels.new_cache(num_pages, num_kv_heads, head_dim, dtype)
    for tensor in (host_cache.keys, host_cache.values):
        tensor.copy_(torch.full(tensor.shape, math.nan))
    page_table = torch.randperm(num_pages).view(2, -1)
    cos_sin_cache = _cos_sin_cache(kernels)
    qk_norm_weights = None if dtype != "auto" else 1 + _randn(kernels, 2, head_dim) / 4
    sinks = _randn(kernels, num_heads) if window else None
    qkv = _randn(kernels, context_len + NUM_ROWS, (num_heads + 2 * num_kv_heads) * head_dim)

    context = range(context_len - window if window else 0, context_len)
    context_qkv = qkv[context.start : context.stop, (num_heads - 1) * head_dim :].clone()  # one query head is enough
    context_metadata = _metadata(kernels, page_table, context)
    kernels.rope_store(context_qkv, context_metadata, cos_sin_cache, qk_norm_weights, 1e-6, host_cache)
    every_index = torch.arange(num_pages * num_kv_heads)
    kernels.copy_pages(host_cache, cache, every_index, every_index)

    outputs = []
    for positions in _batch_ranges(batch_sizes, context_len):
        metadata = _metadata(kernels, page_table.flip(0), range(2), positions)
        batch_qkv = torch.cat([qkv[:2], qkv[positions.start : positions.stop]])
        queries = kernels.rope_store(batch_qkv, metadata, cos_sin_cache, qk_norm_weights, 1e-6, cache)
        outputs.append(kernels.attend(queries, metadata, cache, 0.4, window, sinks)[2:])
    page = page_table[0, context_len // PAGE_SIZE % pages_per_sequence, None]
    first_new_key = kernels.page_keys(cache, page)[0, 0, context_len % PAGE_SIZE]
    return torch.cat([torch.cat(outputs), first_new_key.expand(NUM_ROWS, -1) / 4], dim=1)


class _EchoGroup:
    """Stands in for a second rank. Its queries are half of this rank's, and what is sent to it comes back."""

    def all_gather(self, local: Tensor) -> Tensor:
        return torch.stack([local / 2, local])

    def all_to_all(self, parts: Tensor) -> Tensor:
        return parts


def _mla_case(kernels: Kernels, batch_sizes: list[int], dtype: str = "auto", split: bool = False) -> Tensor:
    """Checks an MLA layer from its qkv_a projection's output to o_proj's input, on batches like `_attention_case`'s."""
    context_len = 250
    num_heads = 4
    q_lora_rank = 24
    latent_dim = 264  # wide enough for a GPU to take it in blocks, as it does a real one
    rope_dim = 8
    nope_dim = 12
    v_dim = 20
    num_pages = 34

    def stack(out_features: int, in_features: int, count: int) -> PackedWeight:
        matrices = [WeightMatrix(random_matrix(UNQUANTIZED, out_features, in_features)) for _ in range(count)]
        return kernels.pack(matrices, count)

    weights = MlaWeights(
        cos_sin_cache=_cos_sin_cache(kernels),
        rope_interleave=not split,
        eps=1e-6,
        kv_a_norm=1 + _randn(kernels, latent_dim) / 4,
        q_a_norm=1 + _randn(kernels, q_lora_rank) / 4,
        q_proj=stack(num_heads * (nope_dim + rope_dim), q_lora_rank, 1),
        w_uk=stack(latent_dim, nope_dim, num_heads),
        w_uv=stack(v_dim, latent_dim, num_heads),
    )
    shard = CacheShard(rank=1, num_ranks=2, group=_EchoGroup()) if split else None
    cache = kernels.new_cache(num_pages, 1, rope_dim + latent_dim, dtype, latent=True, shard=shard)
    cache.keys.copy_(torch.full(cache.keys.shape, math.nan))
    page_table = torch.randperm(num_pages).view(2, -1)
    compressed = 2 * _randn(kernels, context_len + NUM_ROWS, latent_dim + rope_dim + q_lora_rank)
    context = torch.cat([compressed[:context_len, latent_dim:][:, :rope_dim], compressed[:context_len, :latent_dim]], 1)
    context_metadata = _metadata(kernels, page_table, range(context_len))
    kernels.rope_store(context.repeat(1, 2) / 2, context_metadata, weights.cos_sin_cache, None, 0.0, cache)

    outputs = []
    for positions in _batch_ranges(batch_sizes, context_len):
        metadata = _metadata(kernels, page_table.flip(0), range(2), positions)
        rows = torch.cat([compressed[:2], compressed[positions.start : positions.stop]])
        queries = kernels.mla_queries(rows, rows, weights, metadata, cache)  # with a q_lora_rank, `x` isn't read
        outputs.append(kernels.mla_attend(queries, weights, metadata, cache, 0.4)[2:])
    return torch.cat(outputs).float()


def _sparse_case(kernels: Kernels, batch_sizes: list[int], dtype: str = "auto") -> Tensor:
    """Checks the indexer, and attention over the keys that it selects, on batches like `_attention_case`'s.

    The inputs are small integers and aren't rotated, so the scores are exact in any precision, and many tie.
    """
    context_len = 250
    num_heads = 7
    head_dim = 24
    top_k = 133  # more than one of a GPU's chunks
    cache = kernels.new_cache(34, 1, head_dim, dtype, latent=True)
    cache.keys.copy_(torch.full(cache.keys.shape, math.nan))
    page_table = torch.randperm(34).view(2, -1)
    no_rotation = torch.tensor([1.0, 0.0]).repeat(context_len + NUM_ROWS, 1).to(kernels.device)
    qk = (_randn(kernels, context_len + NUM_ROWS, (num_heads + 1) * head_dim) / 2).round()
    head_weights = _randn(kernels, context_len + NUM_ROWS, num_heads).round()
    context = _metadata(kernels, page_table, range(context_len))
    kernels.rope_store(qk[:context_len, -2 * head_dim :].clone(), context, no_rotation, None, 0.0, cache)

    outputs = []
    for positions in _batch_ranges(batch_sizes, context_len):
        metadata = _metadata(kernels, page_table.flip(0), range(2), positions)
        queries = kernels.rope_store(qk[metadata.positions], metadata, no_rotation, None, 0.0, cache)
        slots = kernels.select_keys(queries, head_weights[metadata.positions], metadata, cache, top_k)
        values = kernels.attend(queries, metadata.over_slots(slots), cache, 0.4, value_offset=8).float()
        outputs.append(torch.cat([values[2:], values[1].expand(len(positions), -1), slots[2:] % 5 / 4], dim=1))
    return torch.cat(outputs)


def _delta_case(kernels: Kernels, batch_sizes: list[int]) -> Tensor:
    """Checks the gated delta rule as speculation uses it.

    Each batch ends in a rejected draft, and leaves its last real token uncommitted for the next batch to replay.
    """
    # One key head of size 6, and two value heads of size 19: 50 columns are convolved, of 54 in all.
    rule = DeltaRule(
        num_key_heads=1,
        conv_weight=_randn(kernels, 4, 50),
        decay_rates=_randn(kernels, 2).abs() / 4,
        dt_bias=_randn(kernels, 2),
    )
    state = DeltaState(
        recurrent=torch.full((2, 2, 6, 19), math.nan, device=kernels.device),
        input_log=torch.full((2, 7, 54), math.nan, device=kernels.device),
    )
    x = _randn(kernels, NUM_ROWS, 54)
    rejected_draft = -x[:1]
    unused_page_table = torch.zeros(1, 1, dtype=torch.int64)
    state_slot = 1
    num_committed = 0
    outputs = []
    for positions in _batch_ranges(batch_sizes):
        metadata = _metadata(kernels, unused_page_table, range(positions.start, positions.stop + 1))
        commit_until = positions.stop - 1
        state_updates = torch.tensor([[state_slot, num_committed, commit_until]], device=kernels.device)
        rows = torch.cat([x[positions.start : positions.stop], rejected_draft])
        outputs.append(kernels.gated_delta(rows, metadata, state_updates, rule, state)[:-1])
        num_committed = commit_until
    return torch.cat(outputs)


def _sampling_case(kernels: Kernels, batch_sizes: list[int]) -> Tensor:
    """Checks each sampling filter alone and all of them together, and the seeded sampling that follows."""
    settings = [  # temperature, top-k, top-p, min-p
        (0.0, 0, 1.0, 0.0),
        (1.0, 0, 1.0, 0.0),
        (0.7, 5, 1.0, 0.0),
        (1.3, 0, 0.8, 0.0),
        (1.0, 0, 1.0, 0.1),
        (2.0, 40, 0.9, 0.05),
    ]
    filters = torch.tensor(settings + settings[:2] * NUM_ROWS, device=kernels.device)[:NUM_ROWS]
    logits = 3 * _randn(kernels, NUM_ROWS, 9001)
    logits[:, 2] = -math.inf
    noise_keys = torch.randint(-(2**63), 2**63 - 1, (NUM_ROWS,)).to(kernels.device)

    def run(logits: Tensor, filters: Tensor, noise_keys: Tensor) -> Tensor:
        probabilities = kernels.probabilities(logits, filters)
        tokens, margins = kernels.sample(probabilities, noise_keys.clone())
        one_hot = torch.zeros_like(probabilities).scatter_(1, tokens[:, None], 1.0)
        return torch.cat([probabilities, one_hot, margins[:, None]], dim=1)

    batches = (tensor.split(batch_sizes) for tensor in (logits, filters, noise_keys))
    return torch.cat(list(map(run, *batches)))


# These names are public: they appear in `raydec selftest` reports.
CASES: dict[str, Case] = {
    **{weight_format: partial(_matmul_case, weight_format) for weight_format in WEIGHT_FORMATS},
    "experts": partial(_experts_case, UNQUANTIZED),
    "int4 experts, by sigmoid": partial(_experts_case, "int4", sigmoid=True),
    "norm": _norm_case,
    "attention": _attention_case,
    "attention in a window, with sinks": partial(_attention_case, window=37),
    "attention over fp8": partial(_attention_case, dtype="fp8"),
    "mla": _mla_case,
    "mla over fp8": partial(_mla_case, dtype="fp8"),
    "mla over a split cache": partial(_mla_case, split=True),
    "sparse attention": _sparse_case,
    "sparse attention over fp8": partial(_sparse_case, dtype="fp8"),
    "delta": _delta_case,
    "sampling": _sampling_case,
}
