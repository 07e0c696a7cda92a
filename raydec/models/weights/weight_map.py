"""Weight maps: for each parameter of a rank, the slices of checkpoint tensors that it is made of.

Checking a checkpoint, counting its memory and loading it all follow these maps. Each kind of layer gives its own. A
parameter's bias, if it has one, is under its key plus "_bias".

The argument `present` is the set of tensor names in the checkpoint. It decides between a tensor's alternative names.
Without it, the names of the published checkpoints are used.
"""

from collections.abc import Container, Iterable
from dataclasses import replace

from raydec.models.layers.base import LayerSite
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec
from raydec.models.weights.tensor_slice import TensorSlice, slice_of, stored_name

# From our key for a parameter to its slices, whose rows are concatenated: "qkv" is made of q_proj, k_proj and v_proj.
WeightMap = dict[str, list[TensorSlice]]


def is_present(name: str, present: Container[str]) -> bool:
    """Whether the checkpoint has the parameter, as floats or under a quantised format's suffix."""
    return any(stored_name(name, suffix) in present for suffix in ("", "_packed", "_blocks", ".qweight"))


def first_present(alternatives: Iterable[str], present: Container[str], suffix: str = "") -> str:
    """The first alternative that names a parameter once `suffix` is added. If none does, the first of all."""
    names = list(alternatives)
    return next((name for name in names if is_present(name + suffix, present)), names[0])


def linear_slice(
    name: str, outputs: int, inputs: int, rows: range | None = None, columns: range | None = None
) -> TensorSlice:
    """A slice of the weight of the linear module `name`. Give `rows` to split its outputs, `columns` its inputs."""
    return slice_of(f"{name}.weight", outputs, inputs, rows=rows, columns=columns, linear=True)


def biases_of(matrices: list[TensorSlice]) -> list[TensorSlice]:
    return [
        slice_of(matrix.name.removesuffix("weight") + "bias", matrix.shape[0], rows=matrix.rows) for matrix in matrices
    ]


def row_parallel(key: str, matrix: TensorSlice, has_bias: bool, shard: Shard) -> WeightMap:
    """A projection whose inputs are split over the TP ranks. Their outputs are summed, so only one adds the bias."""
    weight_map = {key: [matrix]}
    if has_bias and shard.tp_rank == 0:
        weight_map[f"{key}_bias"] = biases_of([matrix])
    return weight_map


def _model_prefix(spec: ModelSpec, present: Container[str]) -> str:
    return first_present(spec.names.prefixes, present, "embed_tokens.weight")


def layer_weight_map(spec: ModelSpec, shard: Shard, index: int, present: Container[str] = ()) -> WeightMap:
    """The weight map of layer `index`, for one rank."""
    prefixes = (f"{_model_prefix(spec, present)}{name}.{index}." for name in spec.names.layer_lists)
    return weight_map_at(spec, shard, index, first_present(prefixes, present, "input_layernorm.weight"), present)


def weight_map_at(spec: ModelSpec, shard: Shard, index: int, prefix: str, present: Container[str]) -> WeightMap:
    """The weight map of layer `index`, whose tensor names start with `prefix`. Drafters have prefixes of their own."""
    layer = spec.layers[index]
    site = LayerSite(prefix, present, spec.hidden_size, shard, has_experts=layer.mlp.num_experts > 0)
    norms = {
        "input_norm": [slice_of(f"{prefix}input_layernorm.weight", spec.hidden_size)],
        "post_attention_norm": [slice_of(f"{prefix}post_attention_layernorm.weight", spec.hidden_size)],
    }
    return norms | layer.attention.weight_map(site) | layer.mlp.weight_map(site)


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
        lm_head_name = first_present(spec.names.lm_heads, present)
        if not spec.tie_word_embeddings or is_present(lm_head_name, present):
            weight_map["head"] = [replace(embedding, name=lm_head_name, linear=True)]
        elif not shard.is_first_stage or spec.quantization.on_load:
            weight_map["head"] = [embedding]
    return weight_map


def all_slices(spec: ModelSpec, shard: Shard, present: Container[str] = ()) -> list[TensorSlice]:
    """Every slice that one rank loads."""
    weight_maps = [outer_weight_map(spec, shard, present)]
    weight_maps += [layer_weight_map(spec, shard, index, present) for index in shard.local_layers(spec)]
    return [tensor for weight_map in weight_maps for slices in weight_map.values() for tensor in slices]
