"""Where a learned drafter's parameters lie in its checkpoint."""

from collections.abc import Container
from dataclasses import replace

from raydec.models.learned.spec import BLOCK, MTP, LearnedDrafterSpec
from raydec.models.sharding import Shard
from raydec.models.spec import AttentionSpec, ModelSpec
from raydec.models.weights.tensor_slice import TensorSlice, part
from raydec.models.weights.weight_map import WeightMap, linear, weight_map_at

# A mask that says what d2t says, and copies of the target's tensors that training leaves behind.
IGNORED = ("t2d", "d2t", "verifier_", "embed_tokens.", "lm_head.")


def _gain(name: str, size: int) -> list[TensorSlice]:
    return [part(f"{name}.weight", size)]


def projection_weight_map(network: ModelSpec, learned: LearnedDrafterSpec, target: ModelSpec) -> WeightMap:
    """What turns the taps into the row that is stored. An MTP layer takes its tap as it is."""
    if learned.kind == MTP:
        return {}
    count = len(learned.taps)
    layout = {"fc": [linear("fc", network.hidden_size, count * target.hidden_size)]}
    if learned.tap_norms:
        layout["tap_gains"] = [_gain(learned.tap_norms.format(tap), target.hidden_size)[0] for tap in range(count)]
    if learned.joint_norm:
        layout["joint_gain"] = _gain("input_norm", count * target.hidden_size)
    return layout | ({"context_gain": _gain("hidden_norm", network.hidden_size)} if learned.kind == BLOCK else {})


def _mtp_names(target: ModelSpec) -> dict[str, str]:
    if target.recurrent:
        names = {"layer": "layers.0.", "embedding_gain": "pre_fc_norm_embedding", "state_gain": "pre_fc_norm_hidden"}
        return {key: f"mtp.{name}" for key, name in (names | {"join": "fc", "final_gain": "norm"}).items()}
    names = {"layer": "", "embedding_gain": "enorm", "state_gain": "hnorm", "join": "eh_proj"}
    prefix = f"{target.names.prefixes[0]}layers.{len(target.layers)}."
    return {key: prefix + name for key, name in (names | {"final_gain": "shared_head.norm"}).items()}


def _block_layer(
    layout: WeightMap, network: ModelSpec, learned: LearnedDrafterSpec, mixer: AttentionSpec, prefix: str
) -> WeightMap:
    if learned.laguna:
        outputs = (mixer.heads + 2 * mixer.kv_heads) * mixer.head_dim
        layout["qkv"] = [linear(f"{prefix}self_attn.qkv_proj", outputs, network.hidden_size)]
    if learned.convolution:
        taps, group = learned.convolution
        for name in ("attention_conv", "mlp_conv"):
            outputs = 2 * taps * (network.hidden_size // group)
            layout[f"{name}_base"] = [part(f"{prefix}{name}.base_kernel", 2, taps, network.hidden_size)]
            layout[name] = [linear(f"{prefix}{name}.kernel_projection", outputs, network.hidden_size)]
    return layout


def layer_weight_maps(
    network: ModelSpec, learned: LearnedDrafterSpec, target: ModelSpec, present: Container[str]
) -> list[WeightMap]:
    if learned.kind == MTP:
        return [weight_map_at(network, Shard(), 0, _mtp_names(target)["layer"], present)]
    layouts = []
    for index, layer in enumerate(network.layers):
        prefix = "midlayer." if "midlayer.hidden_norm.weight" in present else f"layers.{index}."
        layout, wide = weight_map_at(network, Shard(), index, prefix, present), 2 * network.hidden_size
        if learned.kind == BLOCK:
            assert isinstance(layer.attention, AttentionSpec)
            layouts.append(_block_layer(layout, network, learned, layer.attention, prefix))
        else:
            layout["qkv"] = [replace(each, shape=(each.shape[0], wide), columns=range(wide)) for each in layout["qkv"]]
            layouts.append(layout | {"state_gain": _gain(f"{prefix}hidden_norm", network.hidden_size)})
    return layouts


def outer_weight_map(
    network: ModelSpec, learned: LearnedDrafterSpec, target: ModelSpec, present: Container[str]
) -> WeightMap:
    """An embedding or a head that it lacks is the target's."""
    hidden, vocab, own = network.hidden_size, target.vocab_size, network.hidden_size != target.hidden_size
    if learned.kind == MTP:
        names = _mtp_names(target)
        gains = {key: _gain(names[key], hidden) for key in ("embedding_gain", "state_gain", "final_gain")}
        return gains | {"join": [linear(names["join"], hidden, 2 * hidden)]}
    layout = {"final_gain": _gain("norm", hidden)}
    if own or "embed_tokens.weight" in present:
        layout["embedding"] = [part("embed_tokens.weight", vocab, hidden)]
    if own or "lm_head.weight" in present:
        layout["head"] = [linear("lm_head", learned.vocabulary, hidden)]
    if learned.selector:
        rank = learned.selector[0]
        for name in ("predecessor", "successor"):
            spelt = f"candidate_selector.{name}_codebook"
            layout[name] = [part(spelt if spelt in present else f"{spelt}.weight", vocab, rank)]
        layout["selector"] = [linear("candidate_selector.hidden_projection", rank, hidden)]
    if learned.markov_rank:
        layout["markov_in"] = [part("markov_head.markov_w1.weight", vocab, learned.markov_rank)]
        layout["markov_out"] = [linear("markov_head.markov_w2", learned.vocabulary, learned.markov_rank)]
    if learned.confidence_inputs:
        layout["confidence"] = [part("confidence_head.proj.weight", 1, learned.confidence_inputs)]
        layout["confidence_bias"] = [part("confidence_head.proj.bias", 1)]
    return layout
