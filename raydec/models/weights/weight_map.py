"""Where each of a rank's parameters lies in a checkpoint. Checking, counting and loading all follow this.

`present` is the checkpoint's tensor names, which settle its spellings. Without them, the published ones are taken.
"""

from collections.abc import Container, Iterable
from dataclasses import replace

from raydec.models.sharding import Shard, spread
from raydec.models.spec import AttentionSpec, DeltaNetSpec, MlaSpec, MlpSpec, ModelSpec, MoeSpec
from raydec.models.weights.tensor_slice import TensorSlice, part

WeightMap = dict[str, list[TensorSlice]]  # a parameter is its parts, one above another


def _is_present(name: str, present: Container[str]) -> bool:
    return any(name + suffix in present for suffix in ("", "_packed", "_blocks"))


def _spelling(names: Iterable[str], present: Container[str], suffix: str = "") -> str:
    names = list(names)
    return next((name for name in names if _is_present(name + suffix, present)), names[0])


def linear(
    name: str, outputs: int, inputs: int, rows: range | None = None, columns: range | None = None
) -> TensorSlice:
    return part(f"{name}.weight", outputs, inputs, rows=rows, columns=columns, linear=True)


def _biases(matrices: list[TensorSlice]) -> list[TensorSlice]:
    return [part(matrix.name.removesuffix("weight") + "bias", matrix.shape[0], rows=matrix.rows) for matrix in matrices]


def _output(matrix: TensorSlice, bias: bool, shard: Shard, key: str = "output") -> WeightMap:
    """The ranks' outputs are summed, so only one adds the bias."""
    return {key: [matrix]} | ({f"{key}_bias": _biases([matrix])} if bias and shard.tp_rank == 0 else {})


def _attention(spec: AttentionSpec, hidden: int, shard: Shard, prefix: str) -> WeightMap:
    heads, size, wide = shard.part(spec.heads), spec.head_dim, spec.heads * spec.head_dim
    queries, layout = [linear(f"{prefix}q_proj", wide, hidden, spread(heads, size))], {}
    if spec.gate == "sigmoid":
        halves = [range(half * size, (half + 1) * size) for half in spread(heads, 2)]
        both = [linear(f"{prefix}q_proj", 2 * wide, hidden, rows) for rows in halves]
        queries, layout["output_gate"] = both[::2], both[1::2]
        layout |= {"output_gate_bias": _biases(both[1::2])} if spec.qkv_bias else {}
    elif spec.gate:
        rows = spread(heads, spec.gate_width)
        layout["output_gate"] = [linear(f"{prefix}g_proj", spec.heads * spec.gate_width, hidden, rows)]
    keys = spread(shard.kv_heads(spec), size)
    layout["qkv"] = [*queries, *(linear(f"{prefix}{x}_proj", spec.kv_heads * size, hidden, keys) for x in "kv")]
    if spec.qkv_bias:
        layout["qkv_bias"] = _biases(layout["qkv"])
    if spec.qk_norm:
        layout["head_gains"] = [part(f"{prefix}{x}_norm.weight", size) for x in "qk"]
    if spec.sinks:
        layout["sinks"] = [part(f"{prefix}sinks", spec.heads, rows=heads)]
    return layout | _output(linear(f"{prefix}o_proj", hidden, wide, None, spread(heads, size)), spec.output_bias, shard)


def _latent(spec: MlaSpec, hidden: int, shard: Shard, prefix: str) -> WeightMap:
    heads, query, pair = (
        shard.part(spec.heads),
        spec.qk_nope_head_dim + spec.qk_rope_head_dim,
        spec.qk_nope_head_dim + spec.v_head_dim,
    )
    source = ("q_b_proj", spec.q_lora_rank) if spec.q_lora_rank else ("q_proj", hidden)
    layout = {
        "compress": [linear(f"{prefix}kv_a_proj_with_mqa", spec.head_dim, hidden)],
        "latent_gain": [part(f"{prefix}kv_a_layernorm.weight", spec.kv_lora_rank)],
        "queries": [linear(prefix + source[0], spec.heads * query, source[1], spread(heads, query))],
        "expand": [linear(f"{prefix}kv_b_proj", spec.heads * pair, spec.kv_lora_rank, spread(heads, pair))],
    }
    if spec.q_lora_rank:
        layout["compress"].append(linear(f"{prefix}q_a_proj", spec.q_lora_rank, hidden))
        layout["query_gain"] = [part(f"{prefix}q_a_layernorm.weight", spec.q_lora_rank)]
    if spec.bias:
        layout["compress_bias"] = _biases(layout["compress"])
    output = linear(f"{prefix}o_proj", hidden, spec.heads * spec.v_head_dim, None, spread(heads, spec.v_head_dim))
    return layout | _output(output, spec.bias, shard)


def _delta_net(spec: DeltaNetSpec, hidden: int, shard: Shard, prefix: str) -> WeightMap:
    keys, values = spec.key_heads * spec.key_dim, spec.heads * spec.value_dim
    key_heads, heads, channels = shard.part(spec.key_heads), shard.part(spec.heads), 2 * keys + values
    spans = [spread(key_heads, spec.key_dim, at) for at in (0, keys)] + [spread(heads, spec.value_dim, 2 * keys)]
    return {
        "inputs": [
            *(linear(f"{prefix}in_proj_qkv", channels, hidden, rows) for rows in spans),
            *(linear(f"{prefix}in_proj_{x}", spec.heads, hidden, heads) for x in "ba"),
        ],
        "output_gate": [linear(f"{prefix}in_proj_z", values, hidden, spread(heads, spec.value_dim))],
        "convolution": [
            part(f"{prefix}conv1d.weight", channels, 1, spec.conv_kernel_size, rows=rows) for rows in spans
        ],
        "log_rates": [part(f"{prefix}A_log", spec.heads, rows=heads)],
        "step_biases": [part(f"{prefix}dt_bias", spec.heads, rows=heads)],
        "output_gain": [part(f"{prefix}norm.weight", spec.value_dim)],
        "output": [linear(f"{prefix}out_proj", hidden, values, None, spread(heads, spec.value_dim))],
    }


def _mlp(spec: MlpSpec, hidden: int, shard: Shard, prefix: str) -> WeightMap:
    span = shard.columns(spec.width)
    layout = {x: [linear(f"{prefix}{x}_proj", spec.width, hidden, span)] for x in ("gate", "up")}
    if spec.bias:
        layout["gate_bias"] = _biases(layout["gate"] + layout["up"])
    return layout | _output(linear(f"{prefix}down_proj", hidden, spec.width, None, span), spec.bias, shard, "down")


def _experts(spec: MoeSpec, hidden: int, shard: Shard, prefix: str, present: Container[str]) -> WeightMap:
    names = next((n for n in spec.names if _is_present(prefix + n.down.format(0), present)), spec.names[0])
    width, span = spec.width, range(spec.width) if shard.expert_parallel else shard.columns(spec.width)

    def each(
        name: str | None, *shape: int, rows: range | None = None, columns: range | None = None
    ) -> list[TensorSlice]:
        one, stacked = part(f"{prefix}{name}", *shape, rows=rows, columns=columns), spec.count if names.gate_up else 0
        matrix = len(shape) == 2
        return [
            replace(
                one,
                linear=matrix,
                experts=shard.experts(spec),
                stacked=stacked,
                transposed=matrix and names.interleaved,
            )
        ]

    gate = up = span
    if names.interleaved:
        gate, up = (range(2 * span.start + half, 2 * span.stop, 2) for half in (0, 1))
    elif names.gate_up:
        up = spread(span, 1, width)
    outputs = 2 * width if names.gate_up else width
    layout = {
        "router": [part(prefix + names.router, spec.count, hidden)],
        "expert_gate": each(names.gate_up or names.gate, outputs, hidden, rows=gate),
        "expert_up": each(names.gate_up or names.up, outputs, hidden, rows=up),
        "expert_down": each(names.down, hidden, width, columns=span),
    }
    if spec.bias:
        layout["router_bias"] = _biases(layout["router"])
        layout["expert_gate_bias"] = [
            p for rows in (gate, up) for p in each(f"{names.gate_up}_bias", outputs, rows=rows)
        ]
        layout |= (
            {"expert_down_bias": each(f"{names.down}_bias", hidden)}
            if shard.expert_parallel or not shard.tp_rank
            else {}
        )
    if spec.corrections:
        layout["corrections"] = [part(_spelling((prefix + name for name in spec.corrections), present), spec.count)]
    if spec.shared_width:
        spellings = (f"{prefix}mlp.{name}." for name in spec.shared_names)
        layout |= _mlp(MlpSpec(spec.shared_width), hidden, shard, _spelling(spellings, present, "down_proj.weight"))
    if spec.shared_gate:
        layout["shared_gate"] = [part(f"{prefix}mlp.shared_expert_gate.weight", 1, hidden)]
    return layout


def _prefix(spec: ModelSpec, present: Container[str]) -> str:
    return _spelling(spec.names.prefixes, present, "embed_tokens.weight")


def layer_weight_map(spec: ModelSpec, shard: Shard, index: int, present: Container[str] = ()) -> WeightMap:
    spellings = (f"{_prefix(spec, present)}{name}.{index}." for name in spec.names.layers)
    return weight_map_at(spec, shard, index, _spelling(spellings, present, "input_layernorm.weight"), present)


def weight_map_at(spec: ModelSpec, shard: Shard, index: int, prefix: str, present: Container[str]) -> WeightMap:
    hidden, mixer, mlp = spec.hidden_size, spec.layers[index].attention, spec.layers[index].mlp
    layout = {
        "mixer_gain": [part(f"{prefix}input_layernorm.weight", hidden)],
        "mlp_gain": [part(f"{prefix}post_attention_layernorm.weight", hidden)],
    }
    if isinstance(mixer, AttentionSpec):
        layout |= _attention(mixer, hidden, shard, f"{prefix}self_attn.")
    elif isinstance(mixer, MlaSpec):
        layout |= _latent(mixer, hidden, shard, f"{prefix}self_attn.")
    else:
        layout |= _delta_net(mixer, hidden, shard, f"{prefix}linear_attn.")
    if isinstance(mlp, MoeSpec):
        return layout | _experts(mlp, hidden, shard, prefix, present)
    return layout | _mlp(mlp, hidden, shard, f"{prefix}mlp.")


def outer_weight_map(spec: ModelSpec, shard: Shard, present: Container[str] = ()) -> WeightMap:
    """Each rank has a share of the vocabulary. A tied head is left out where the embedding is at hand."""
    prefix, head = _prefix(spec, present), _spelling(spec.names.heads, present)
    table = part(f"{prefix}embed_tokens.weight", spec.vocab_size, spec.hidden_size, rows=shard.part(spec.vocab_size))
    layout = {"embedding": [table]} if shard.is_first_stage else {}
    if shard.is_last_stage:
        layout["final_gain"] = [part(f"{prefix}norm.weight", spec.hidden_size)]
        if not spec.tied_head or _is_present(head, present):
            layout["head"] = [replace(table, name=head, linear=True)]
        elif not shard.is_first_stage:
            layout["head"] = [table]
    return layout


def all_slices(spec: ModelSpec, shard: Shard, present: Container[str] = ()) -> list[TensorSlice]:
    layouts = [outer_weight_map(spec, shard, present)]
    layouts += [layer_weight_map(spec, shard, index, present) for index in shard.layers(spec)]
    return [part for layout in layouts for parts in layout.values() for part in parts]
