"""Loads checkpoints that each format's own library wrote, and compares with transformers on the same weights."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from raydec import SetupError
from raydec.models.weights.int4 import quantize
from raydec_kernels.quantized import dequantize
from tests.checkpoints import edit_config, save_model
from tests.models import quantizers
from tests.models.marks import slow_except
from tests.models.passes import assert_same_logits, our_logits, their_logits
from tests.models.quantized_checkpoints import CASES, SHORT_PROMPT, SIZES, save_quantized

EVERYDAY_CASES = ["fp8 by block"]  # most of the others import a large library


@pytest.mark.parametrize("case", slow_except(CASES, EVERYDAY_CASES))
def test_logits_match_unsharded_and_with_shards_that_cut_quantization_groups(tmp_path, case):
    packed, expected = save_quantized(tmp_path, *CASES[case])
    for settings in ({}, {"kernels": "reference"}, {"tp": 4}, {"tp": 2, "expert_parallel": True}):
        assert_same_logits(our_logits(packed, SHORT_PROMPT, **settings), expected)


@pytest.mark.slow
def test_modelopt_exclusions_are_read_from_hf_quant_config(tmp_path):
    quantize_experts = partial(quantizers.modelopt, algorithm_of=lambda name: "NVFP4" if ".experts." in name else None)
    packed, expected = save_quantized(tmp_path, "kimi_k25", quantize_experts)
    excluded = ["language_model.lm_head", "language_model.model.layers.0*", "*.shared_experts*", "*.self_attn*"]
    edit_config(packed, quantization_config=None)
    scheme = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": excluded}}
    (packed / "hf_quant_config.json").write_text(json.dumps(scheme), "utf-8-sig")
    assert_same_logits(our_logits(packed, SHORT_PROMPT), expected)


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


def test_int4_at_load_is_as_accurate_as_four_bits_allow():
    matrix = torch.randn(300, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    matrix[0] = 0  # INT4 can represent these two rows exactly
    matrix[1] = torch.arange(-8, 8).repeat(64) / 4
    packed = quantize(matrix)
    assert packed.nbytes < 0.29 * matrix.nbytes
    assert torch.equal(dequantize(packed)[:2], matrix[:2].float())
    assert (dequantize(packed) - matrix).square().mean().sqrt() < 0.088


def test_int4_at_load_gives_the_same_logits_with_and_without_tp(tmp_path):
    folder = save_model(tmp_path, "qwen3_moe", **SIZES)
    unsharded = our_logits(folder, SHORT_PROMPT, quantize="int4")
    assert_same_logits(our_logits(folder, SHORT_PROMPT, quantize="int4", tp=2), unsharded)
    assert 0.8 < torch.cosine_similarity(unsharded, their_logits(folder, tokens=SHORT_PROMPT)).mean() < 0.999
