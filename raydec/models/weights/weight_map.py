"""Weight maps: for each parameter of a rank, the slices of checkpoint tensors that it is made of.

Checking a checkpoint, counting its memory and loading it all follow these maps. A parameter's bias, if it has one, is
under its key plus "_bias".

The argument `present` is the set of tensor names in the checkpoint. It decides between a tensor's alternative names.
Without it, the names of the published checkpoints are used.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

from raydec.models.sharding import Shard, element_range
from raydec.models.spec import AttentionSpec, DeltaNetSpec, ExpertNames, MlaSpec, MlpSpec, ModelSpec, MoeSpec
from raydec.models.weights.tensor_slice import TensorSlice, slice_of, stored_name

# From our key for a parameter to its slices, whose rows are concatenated: "qkv" is made of q_proj, k_proj and v_proj.
WeightMap = dict[str, list[TensorSlice]]
_MAX_8_BIT_QKV_WIDTH = 2  # in hidden sizes; `--quantize int4` gives a wider QKV projection 4 bits


def _is_present(name: str, present: Container[str]) -> bool:
    """Whether the checkpoint has the parameter, as floats or under a quantised format's suffix."""
    return any(stored_name(name, suffix) in present for suffix in ("", "_packed", "_blocks", ".qweight"))


def _first_present(alternatives: Iterable[str], present: Container[str], suffix: str = "") -> str:
    """The first alternative that names a parameter once `suffix` is added. If none does, the first of all."""
    names = list(alternatives)
    return next((name for name in names if _is_present(name + suffix, present)), names[0])


def linear_slice(
    name: str, outputs: int, inputs: int, rows: range | None = None, columns: range | None = None
) -> TensorSlice:
    """A slice of the weight of the linear module `name`. Give `rows` to split its outputs, `columns` its inputs."""
    return slice_of(f"{name}.weight", outputs, inputs, rows=rows, columns=columns, linear=True)


def _biases(matrices: list[TensorSlice]) -> list[TensorSlice]:
    return [
        slice_of(matrix.name.removesuffix("weight") + "bias", matrix.shape[0], rows=matrix.rows) for matrix in matrices
    ]


def _row_parallel(key: str, matrix: TensorSlice, has_bias: bool, shard: Shard) -> WeightMap:
    """A projection whose inputs are split over the TP ranks. Their outputs are summed, so only one adds the bias."""
    weight_map = {key: [matrix]}
    if has_bias and shard.tp_rank == 0:
        weight_map[f"{key}_bias"] = _biases([matrix])
    return weight_map


def _attention_map(spec: AttentionSpec, hidden_size: int, shard: Shard, prefix: str) -> WeightMap:
    heads = shard.local_range(spec.num_heads)
    head_dim = spec.head_dim
    q_size = spec.num_heads * head_dim
    q_rows = element_range(heads, head_dim)
    weight_map: WeightMap = {}
    queries = [linear_slice(f"{prefix}q_proj", q_size, hidden_size, rows=q_rows)]
    if spec.gate == "sigmoid":  # q_proj alternates between a head's query and that head's gate logits
        halves = [range(half * head_dim, (half + 1) * head_dim) for half in element_range(heads, 2)]
        alternating = [linear_slice(f"{prefix}q_proj", 2 * q_size, hidden_size, rows=rows) for rows in halves]
        queries = alternating[0::2]
        weight_map["output_gate"] = alternating[1::2]
        if spec.qkv_bias:
            weight_map["output_gate_bias"] = _biases(weight_map["output_gate"])
    elif spec.gate:
        gate_size = spec.num_heads * spec.gate_width
        gate_rows = element_range(heads, spec.gate_width)
        weight_map["output_gate"] = [linear_slice(f"{prefix}g_proj", gate_size, hidden_size, rows=gate_rows)]

    kv_size = spec.num_kv_heads * head_dim
    kv_rows = element_range(shard.local_kv_heads(spec), head_dim)
    weight_map["qkv"] = [
        *queries,
        linear_slice(f"{prefix}k_proj", kv_size, hidden_size, rows=kv_rows),
        linear_slice(f"{prefix}v_proj", kv_size, hidden_size, rows=kv_rows),
    ]
    if spec.qkv_bias:
        weight_map["qkv_bias"] = _biases(weight_map["qkv"])
    if spec.qk_norm:
        weight_map["qk_norm"] = [
            slice_of(f"{prefix}q_norm.weight", head_dim),
            slice_of(f"{prefix}k_norm.weight", head_dim),
        ]
    if spec.sinks:
        weight_map["sinks"] = [slice_of(f"{prefix}sinks", spec.num_heads, rows=heads)]
    o_proj = linear_slice(f"{prefix}o_proj", hidden_size, q_size, columns=q_rows)
    return weight_map | _row_parallel("output", o_proj, spec.output_bias, shard)


def _mla_map(spec: MlaSpec, hidden_size: int, shard: Shard, prefix: str) -> WeightMap:
    """The heads are split over the TP ranks. The projections down to the latent and the compressed query are not."""
    heads = shard.local_range(spec.num_heads)
    q_head_dim = spec.qk_nope_head_dim + spec.qk_rope_head_dim
    kv_head_dim = spec.qk_nope_head_dim + spec.v_head_dim
    q_name = "q_b_proj" if spec.q_lora_rank else "q_proj"
    q_inputs = spec.q_lora_rank or hidden_size
    q_proj = linear_slice(prefix + q_name, spec.num_heads * q_head_dim, q_inputs, rows=element_range(heads, q_head_dim))
    kv_rows = element_range(heads, kv_head_dim)
    weight_map = {
        "qkv_a_proj": [linear_slice(f"{prefix}kv_a_proj_with_mqa", spec.head_dim, hidden_size)],
        "kv_a_norm": [slice_of(f"{prefix}kv_a_layernorm.weight", spec.kv_lora_rank)],
        "q_proj": [q_proj],
        "kv_b_proj": [
            linear_slice(f"{prefix}kv_b_proj", spec.num_heads * kv_head_dim, spec.kv_lora_rank, rows=kv_rows)
        ],
    }
    if spec.q_lora_rank:
        weight_map["qkv_a_proj"].append(linear_slice(f"{prefix}q_a_proj", spec.q_lora_rank, hidden_size))
        weight_map["q_a_norm"] = [slice_of(f"{prefix}q_a_layernorm.weight", spec.q_lora_rank)]
    if spec.bias:
        weight_map["qkv_a_proj_bias"] = _biases(weight_map["qkv_a_proj"])
    value_columns = element_range(heads, spec.v_head_dim)
    o_proj = linear_slice(f"{prefix}o_proj", hidden_size, spec.num_heads * spec.v_head_dim, columns=value_columns)
    return weight_map | _row_parallel("output", o_proj, spec.bias, shard)


def _split_by_head(name: str, sizes: list[int], num_heads: int, heads: range, inputs: int) -> list[list[TensorSlice]]:
    """For a matrix in which each head has parts of these `sizes`, returns each part's slices for the given heads."""
    parts = []
    for index, size in enumerate(sizes):
        starts = (head * sum(sizes) + sum(sizes[:index]) for head in heads)
        parts.append([linear_slice(name, num_heads * sum(sizes), inputs, range(it, it + size)) for it in starts])
    return parts


def _gated_delta_net_map(spec: DeltaNetSpec, hidden_size: int, shard: Shard, prefix: str) -> WeightMap:
    key_heads = shard.local_range(spec.num_key_heads)
    value_heads = shard.local_range(spec.num_heads)
    key_size = spec.num_key_heads * spec.key_head_dim
    value_size = spec.num_heads * spec.value_head_dim
    value_rows = element_range(value_heads, spec.value_head_dim)
    # in_proj_qkv and conv1d have the channels of all queries, then all keys, then all values.
    num_channels = 2 * key_size + value_size
    qkv_rows = [
        element_range(key_heads, spec.key_head_dim),
        element_range(key_heads, spec.key_head_dim, offset=key_size),
        element_range(value_heads, spec.value_head_dim, offset=2 * key_size),
    ]
    if spec.fused_by_key_head:
        group = spec.num_heads // spec.num_key_heads  # value heads for each key head
        sizes = [spec.key_head_dim] * 2 + [group * spec.value_head_dim] * 2
        *qkv, z = _split_by_head(f"{prefix}in_proj_qkvz", sizes, spec.num_key_heads, key_heads, hidden_size)
        b, a = _split_by_head(f"{prefix}in_proj_ba", [group] * 2, spec.num_key_heads, key_heads, hidden_size)
    else:
        qkv = [[linear_slice(f"{prefix}in_proj_qkv", num_channels, hidden_size, rows=rows)] for rows in qkv_rows]
        z = [linear_slice(f"{prefix}in_proj_z", value_size, hidden_size, rows=value_rows)]
        b, a = ([linear_slice(f"{prefix}in_proj_{it}", spec.num_heads, hidden_size, rows=value_heads)] for it in "ba")
    return {
        "in_proj": [part for parts in (*qkv, b, a) for part in parts],
        "output_gate": z,
        "conv1d": [
            slice_of(f"{prefix}conv1d.weight", num_channels, 1, spec.conv_kernel_size, rows=rows) for rows in qkv_rows
        ],
        "A_log": [slice_of(f"{prefix}A_log", spec.num_heads, rows=value_heads)],
        "dt_bias": [slice_of(f"{prefix}dt_bias", spec.num_heads, rows=value_heads)],
        "output_norm": [slice_of(f"{prefix}norm.weight", spec.value_head_dim)],
        "output": [linear_slice(f"{prefix}out_proj", hidden_size, value_size, columns=value_rows)],
    }


def _mlp_map(spec: MlpSpec, hidden_size: int, shard: Shard, prefix: str) -> WeightMap:
    local = shard.local_mlp_columns(spec.intermediate_size)
    weight_map = {
        "gate": [linear_slice(f"{prefix}gate_proj", spec.intermediate_size, hidden_size, rows=local)],
        "up": [linear_slice(f"{prefix}up_proj", spec.intermediate_size, hidden_size, rows=local)],
    }
    if spec.bias:  # a SwiGLU pair has one bias: the gate's, followed by up's
        weight_map["gate_bias"] = _biases(weight_map["gate"] + weight_map["up"])
    down_proj = linear_slice(f"{prefix}down_proj", hidden_size, spec.intermediate_size, columns=local)
    return weight_map | _row_parallel("down", down_proj, spec.bias, shard)


def _routed_experts_map(spec: MoeSpec, names: ExpertNames, hidden_size: int, shard: Shard, prefix: str) -> WeightMap:
    """The router, which every rank holds whole, and this rank's experts or slices of experts."""

    def per_expert(
        name: str | None, *shape: int, rows: range | None = None, columns: range | None = None
    ) -> TensorSlice:
        is_matrix = len(shape) == 2
        return replace(
            slice_of(f"{prefix}{name}", *shape, rows=rows, columns=columns, linear=is_matrix),
            experts=shard.local_experts(spec),
            num_stacked=spec.num_experts if names.gate_up else 0,
            transposed=is_matrix and names.transposed,
        )

    local = range(spec.intermediate_size) if shard.expert_parallel else shard.local_mlp_columns(spec.intermediate_size)
    gate_rows = up_rows = local
    if names.interleaved:
        gate_rows = range(2 * local.start, 2 * local.stop, 2)
        up_rows = range(2 * local.start + 1, 2 * local.stop, 2)
    elif names.gate_up:
        up_rows = range(spec.intermediate_size + local.start, spec.intermediate_size + local.stop)
    num_rows = 2 * spec.intermediate_size if names.gate_up else spec.intermediate_size
    weight_map = {
        "router": [slice_of(prefix + names.router, spec.num_experts, hidden_size)],
        "expert_gate": [per_expert(names.gate_up or names.gate, num_rows, hidden_size, rows=gate_rows)],
        "expert_up": [per_expert(names.gate_up or names.up, num_rows, hidden_size, rows=up_rows)],
        "expert_down": [per_expert(names.down, hidden_size, spec.intermediate_size, columns=local)],
    }
    if spec.bias:
        weight_map["router_bias"] = _biases(weight_map["router"])
        weight_map["expert_gate_bias"] = [
            per_expert(f"{names.gate_up}_bias", num_rows, rows=gate_rows),
            per_expert(f"{names.gate_up}_bias", num_rows, rows=up_rows),
        ]
        if shard.expert_parallel or shard.tp_rank == 0:  # of the ranks that share an expert, only one adds its bias
            weight_map["expert_down_bias"] = [per_expert(f"{names.down}_bias", hidden_size)]
    return weight_map


def _moe_map(spec: MoeSpec, hidden_size: int, shard: Shard, prefix: str, present: Container[str]) -> WeightMap:
    def matches(names: ExpertNames) -> bool:
        """Qwen3-VL's checkpoints and transformers give one name to matrices that are each other's transpose."""
        down = prefix + names.down.format(0)
        entry = present.get(down) if isinstance(present, Mapping) else None
        is_transposed = entry is None or entry.shape[-2:] == (spec.intermediate_size, hidden_size)
        return _is_present(down, present) and (is_transposed or not names.transposed)

    matching = filter(matches, spec.names)
    weight_map = _routed_experts_map(spec, next(matching, spec.names[0]), hidden_size, shard, prefix)
    if spec.correction_bias_names:
        bias_name = _first_present((prefix + name for name in spec.correction_bias_names), present)
        weight_map["correction_bias"] = [slice_of(bias_name, spec.num_experts)]
    if spec.shared_intermediate_size:  # the shared expert takes the keys of a dense MLP
        shared_prefixes = (f"{prefix}mlp.{name}." for name in spec.shared_names)
        shared_prefix = _first_present(shared_prefixes, present, "down_proj.weight")
        weight_map |= _mlp_map(MlpSpec(spec.shared_intermediate_size), hidden_size, shard, shared_prefix)
    if spec.shared_gate:
        weight_map["shared_expert_gate"] = [slice_of(f"{prefix}mlp.shared_expert_gate.weight", 1, hidden_size)]
    return weight_map


def _model_prefix(spec: ModelSpec, present: Container[str]) -> str:
    return _first_present(spec.names.prefixes, present, "embed_tokens.weight")


def layer_weight_map(spec: ModelSpec, shard: Shard, index: int, present: Container[str] = ()) -> WeightMap:
    """The weight map of layer `index`, for one rank."""
    prefixes = (f"{_model_prefix(spec, present)}{name}.{index}." for name in spec.names.layer_lists)
    return weight_map_at(spec, shard, index, _first_present(prefixes, present, "input_layernorm.weight"), present)


def weight_map_at(spec: ModelSpec, shard: Shard, index: int, prefix: str, present: Container[str]) -> WeightMap:
    """The weight map of layer `index`, whose tensor names start with `prefix`. Drafters have prefixes of their own."""
    hidden_size = spec.hidden_size
    attention = spec.layers[index].attention
    mlp = spec.layers[index].mlp
    weight_map = {
        "input_norm": [slice_of(f"{prefix}input_layernorm.weight", hidden_size)],
        "post_attention_norm": [slice_of(f"{prefix}post_attention_layernorm.weight", hidden_size)],
    }
    if isinstance(attention, AttentionSpec):
        weight_map |= _attention_map(attention, hidden_size, shard, f"{prefix}self_attn.")
        # The QKV projection loses the most accuracy at 4 bits. Beside experts, a narrow one takes little memory at 8.
        qkv_size = (attention.num_heads + 2 * attention.num_kv_heads) * attention.head_dim
        if isinstance(mlp, MoeSpec) and qkv_size <= _MAX_8_BIT_QKV_WIDTH * hidden_size:
            weight_map["qkv"] = [replace(matrix, needs_8_bits=True) for matrix in weight_map["qkv"]]
    elif isinstance(attention, MlaSpec):
        weight_map |= _mla_map(attention, hidden_size, shard, f"{prefix}self_attn.")
    else:
        weight_map |= _gated_delta_net_map(attention, hidden_size, shard, f"{prefix}linear_attn.")
    if isinstance(mlp, MoeSpec):
        return weight_map | _moe_map(mlp, hidden_size, shard, prefix, present)
    return weight_map | _mlp_map(mlp, hidden_size, shard, f"{prefix}mlp.")


def outer_weight_map(spec: ModelSpec, shard: Shard, present: Container[str] = ()) -> WeightMap:
    """The parameters outside the layers: the first stage's embedding, and the last stage's final norm and LM head.

    The vocabulary is split over the TP ranks. A tied LM head is left out on a rank that holds the embedding, unless
    it is quantised on load, which the embedding never is.
    """
    prefix = _model_prefix(spec, present)
    vocab_rows = shard.local_range(spec.vocab_size)
    embedding = slice_of(f"{prefix}embed_tokens.weight", spec.vocab_size, spec.hidden_size, rows=vocab_rows)
    weight_map: WeightMap = {}
    if shard.is_first_stage:
        weight_map["embedding"] = [embedding]
    if shard.is_last_stage:
        weight_map["final_norm"] = [slice_of(f"{prefix}norm.weight", spec.hidden_size)]
        lm_head_name = _first_present(spec.names.lm_heads, present)
        if not spec.tie_word_embeddings or _is_present(lm_head_name, present):
            weight_map["head"] = [replace(embedding, name=lm_head_name, linear=True)]
        elif not shard.is_first_stage or spec.quantization.on_load:
            weight_map["head"] = [embedding]
    return weight_map


def all_slices(spec: ModelSpec, shard: Shard, present: Container[str] = ()) -> list[TensorSlice]:
    """Every slice that one rank loads."""
    weight_maps = [outer_weight_map(spec, shard, present)]
    weight_maps += [layer_weight_map(spec, shard, index, present) for index in shard.local_layers(spec)]
    return [tensor for weight_map in weight_maps for slices in weight_map.values() for tensor in slices]
