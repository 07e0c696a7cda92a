"""Loads checkpoints that each format's own library wrote, and compares with transformers on the same weights."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from raydec import SetupError
from raydec.models.decoder import packed_weights
from raydec.models.sharding import Shard
from raydec.models.sizes import parameter_count, weight_bytes
from raydec.models.weights.quantization_config import read_quantization
from tests.checkpoints import edit_config
from tests.models import quantizers
from tests.models.marks import slow_except
from tests.models.passes import assert_same_logits, our_logits, our_pass, their_logits
from tests.models.quantized_checkpoints import CASES, MORE_CASES, SHORT_PROMPT, SIZES, save_quantized

EVERYDAY_CASES = ["fp8 by block", "awq"]  # most of the others import a large library


def similarity(ours, theirs):
    return torch.cosine_similarity(ours, theirs).mean()


@pytest.mark.parametrize("case", slow_except(CASES | MORE_CASES, EVERYDAY_CASES))
def test_logits_match_unsharded_and_with_shards_that_cut_quantization_groups(tmp_path, case):
    packed, expected = save_quantized(tmp_path, *(CASES | MORE_CASES)[case])
    for settings in ({}, {"kernels": "reference"}, {"tp": 4}, {"tp": 2, "expert_parallel": True}):
        assert_same_logits(our_logits(packed, SHORT_PROMPT, activation_dtype="float32", **settings), expected)
    # By default activations may be integers, which beside INT8 weights have a bit less, as with `--quantize int8`.
    assert similarity(our_logits(packed, SHORT_PROMPT), expected) > (
        0.98 if "int8" in case or "8 bits" in case else 0.99
    )


@pytest.mark.slow
def test_modelopt_exclusions_are_read_from_hf_quant_config(tmp_path):
    quantize_experts = partial(quantizers.modelopt, algorithm_of=lambda name: "NVFP4" if ".experts." in name else None)
    packed, expected = save_quantized(tmp_path, "kimi_k25", quantize_experts)
    excluded = ["language_model.lm_head", "language_model.model.layers.0*", "*.shared_experts*", "*.self_attn*"]
    edit_config(packed, quantization_config=None)
    scheme = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": excluded}}
    (packed / "hf_quant_config.json").write_text(json.dumps(scheme), "utf-8-sig")
    assert_same_logits(our_logits(packed, SHORT_PROMPT, activation_dtype="float32"), expected)


def test_a_transform_is_accepted_only_where_it_is_already_in_the_weights():
    def read(*locations):
        transforms = {"config_groups": {"R1": {"apply": [{"location": each} for each in locations]}}}
        config = {"quant_method": "compressed-tensors", "config_groups": {}, "transform_config": transforms}
        return read_quantization(config)

    assert read("weight_input", "weight_output").schemes == []
    with pytest.raises(SetupError, match="at the location 'input'"):
        read("weight_input", "input")


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"desc_act": True}, "desc_act"), ({"bits": 3}, "3 bits"), ({"quant_method": "awq", "version": "gemv"}, "gemv")],
)
def test_a_kind_of_gptq_or_awq_that_would_be_misread_is_refused(changes, words):
    with pytest.raises(SetupError, match=words):
        read_quantization({"quant_method": "gptq", "bits": 4, "group_size": 128} | changes)


def test_errors_name_a_missing_scale_and_a_tensor_that_the_config_does_not_quantize(tmp_path):
    packed, _ = save_quantized(tmp_path, *CASES["fp8 by block"])
    tensors = {name: tensor.clone() for name, tensor in load_file(packed / "model.safetensors").items()}
    del tensors["model.layers.2.mlp.experts.7.up_proj.weight_scale_inv"]
    save_file(tensors, packed / "model.safetensors")
    with pytest.raises(SetupError, match=r"experts\.7\.up_proj\.weight_scale_inv is missing"):
        our_logits(packed)
    edit_config(packed, quantization_config=None)
    with pytest.raises(SetupError, match="is F8_E4M3; the config implies BF16"):
        our_logits(packed)


@pytest.mark.parametrize(("method", "least", "most"), [("int4", 0.8, 0.999), ("int8", 0.98, 0.99999)])
def test_quantizing_at_load_gives_the_same_logits_with_and_without_tp(tiny, method, least, most):
    folder = tiny("qwen3_moe", **SIZES)
    settings = {"quantize": method, "activation_dtype": "float32"}
    unsharded = our_logits(folder, SHORT_PROMPT, **settings)
    assert_same_logits(our_logits(folder, SHORT_PROMPT, tp=2, **settings), unsharded)
    with_integers = our_logits(folder, SHORT_PROMPT, quantize=method)
    assert not torch.equal(with_integers, unsharded)
    for logits in (unsharded, with_integers):
        assert least < similarity(logits, their_logits(folder, tokens=SHORT_PROMPT)) < most


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("method", ["int4", "int8"])
def test_the_head_gets_8_bits_and_the_memory_count_follows_the_loader(tiny, method, tied):
    folder = tiny("llama", tie_word_embeddings=tied)
    model = our_pass(folder, SHORT_PROMPT, quantize=method, kernels="reference")[1].model
    head_weights = model.lm_head.out_features * model.lm_head.in_features
    assert head_weights < model.lm_head.nbytes < 1.5 * head_weights  # codes, and a scale for every 8
    norm_bytes = 4 * model.spec.hidden_size * (2 * len(model.layers) + 1)
    assert sum(weight.nbytes for weight in packed_weights(model)) + norm_bytes == weight_bytes(model.spec, Shard())
    assert parameter_count(model.spec) == parameter_count(model.spec.quantized_on_load("none"))


@pytest.mark.parametrize(
    ("family", "head_dim", "kind"), [("qwen3_moe", 16, "int8"), ("qwen3_moe", 64, "int4"), ("qwen3", 16, "int4")]
)
def test_int4_gives_8_bits_only_to_a_narrow_qkv_projection_beside_experts(tiny, family, head_dim, kind):
    folder = tiny(family, hidden_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=head_dim)
    model = our_pass(folder, SHORT_PROMPT, quantize="int4", kernels="reference")[1].model
    (qkv,) = model.layers[-1].attention.qkv_proj
    assert qkv.data[0][0].matrix.kind == kind
