"""Each quantised reader, on bytes that the format's library wrote, against transformers on that library's values."""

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
from tests.models.passes import assert_same_logits, our_logits, their_logits
from tests.models.quantized_checkpoints import CASES, SHORT, SIZES, save_quantized


@pytest.mark.parametrize("case", CASES)
def test_logits_whole_and_with_slices_that_cut_groups(tmp_path, case):
    packed, expected = save_quantized(tmp_path, *CASES[case])
    for settings in ({}, {"kernels": "reference"}, {"tp": 4}, {"tp": 2, "expert_parallel": True}):
        assert_same_logits(our_logits(packed, SHORT, **settings), expected)


def test_modelopt_with_exclusions_in_a_file_of_its_own(tmp_path):
    experts = partial(quantizers.modelopt, algorithm_of=lambda name: "NVFP4" if ".experts." in name else None)
    packed, expected = save_quantized(tmp_path, "kimi_k25", experts)
    excluded = ["language_model.lm_head", "language_model.model.layers.0*", "*.shared_experts*", "*.self_attn*"]
    edit_config(packed, quantization_config=None)
    scheme = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": excluded}}
    (packed / "hf_quant_config.json").write_text(json.dumps(scheme), "utf-8-sig")
    assert_same_logits(our_logits(packed, SHORT), expected)


def test_a_scale_that_is_missing_or_not_in_the_config_is_named(tmp_path):
    packed, _ = save_quantized(tmp_path, *CASES["fp8 by block"])
    tensors = {name: tensor.clone() for name, tensor in load_file(packed / "model.safetensors").items()}
    del tensors["model.layers.2.mlp.experts.7.up_proj.weight_scale_inv"]
    save_file(tensors, packed / "model.safetensors")
    with pytest.raises(SetupError, match=r"experts\.7\.up_proj\.weight_scale_inv is missing"):
        our_logits(packed)
    edit_config(packed, quantization_config=None)
    with pytest.raises(SetupError, match="is F8_E4M3; the config implies BF16"):
        our_logits(packed)


def test_int4_on_loading_is_as_close_as_four_bits_allow():
    matrix = torch.randn(300, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    matrix[0], matrix[1] = 0, torch.arange(-8, 8).repeat(64) / 4
    packed = quantize(matrix)
    assert packed.nbytes < 0.29 * matrix.nbytes
    assert torch.equal(dequantize(packed)[:2], matrix[:2].float())
    assert (dequantize(packed) - matrix).square().mean().sqrt() < 0.088


def test_int4_on_loading_is_the_same_on_any_layout(tmp_path):
    folder = save_model(tmp_path, "qwen3_moe", **SIZES)
    whole = our_logits(folder, SHORT, quantize="int4")
    assert_same_logits(our_logits(folder, SHORT, quantize="int4", tp=2), whole)
    assert 0.8 < torch.cosine_similarity(whole, their_logits(folder, tokens=SHORT)).mean() < 0.999
