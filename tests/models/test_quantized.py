"""Each quantised reader, on bytes that the format's library wrote, against transformers on that library's values."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from raydec import SetupError
from raydec.models.int4 import quantize
from raydec_kernels.quantized import dequantize
from tests.checkpoints import edit_config, save_model
from tests.models import quantizers
from tests.models.passes import TOKENS, assert_same_logits, our_logits, their_logits

SHORT = TOKENS[:30]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 96, "head_dim": 16}
SHAPES = {
    "qwen3_moe": SIZES,
    "gpt_oss": SIZES,
    "deepseek_v3": {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 96}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16, "qk_nope_head_dim": 16},
    "qwen3_5_moe": SIZES | {"shared_expert_intermediate_size": 32, "head_dim": 24, "linear_value_head_dim": 8},
}
SHAPES["kimi_k25"] = SHAPES["deepseek_v3"]


def compressed(preset, ignore=(), **changes):
    return partial(quantizers.compressed_tensors, groups=[(["Linear"], preset, changes)], ignore=ignore)


def mixed(name):
    return (
        "NVFP4"
        if "expert" in name or "lm_head" in name
        else None
        if name.endswith(("_a.weight", "_b.weight"))
        else "FP8"
    )


CASES = {
    "int4": (
        "kimi_k25",
        compressed("W4A16", ["re:.*self_attn.*", "re:.*shared_experts.*", "re:.*lm_head"], group_size=32),
    ),
    "int4 with zeros": ("qwen3_moe", compressed("W4A16_ASYM", ["lm_head"], group_size=32)),
    "int4 by channel": ("qwen3_moe", compressed("W4A16", strategy="channel", group_size=None)),
    "fp8 by tensor": ("qwen3_moe", compressed("FP8")),
    "fp8 by channel": ("qwen3_moe", compressed("FP8_DYNAMIC", ["re:.*k_proj"])),
    "fp8 by block": ("deepseek_v3", partial(quantizers.block_fp8, block=[8, 32])),
    "nvfp4 of compressed-tensors": ("qwen3_moe", compressed("NVFP4A16")),
    "mxfp4 of compressed-tensors": ("qwen3_moe", compressed("MXFP4A16")),
    "two schemes of compressed-tensors": (
        "qwen3_moe",
        partial(
            quantizers.compressed_tensors,
            groups=[
                (["re:.*[qo]_proj"], "FP8_DYNAMIC", {}),
                (["re:.*mlp.*", "re:.*v_proj"], "W4A16", {"group_size": 32}),
            ],
        ),
    ),
    "nvfp4 and fp8 of modelopt": ("qwen3_5_moe", partial(quantizers.modelopt, algorithm_of=mixed)),
    "mxfp4": ("gpt_oss", quantizers.mxfp4),
}


def save_quantized(folder, family, quantizer):
    """Returns the quantised checkpoint's folder, and the logits that its values give in transformers."""
    plain = save_model(folder / "plain", family, dtype=torch.float32, **SHAPES[family])
    tensors = {name: tensor.clone() for name, tensor in load_file(plain / "model.safetensors").items()}
    ends = ("_proj",) if family == "gpt_oss" else ("weight",)
    chosen = {
        name: tensor
        for name, tensor in tensors.items()
        if ("proj" in name or "lm_head" in name) and name.endswith(ends) and "vis" not in name and "mm_" not in name
    }
    stored, values, config = quantizer(chosen)
    packed = shutil.copytree(plain, folder / "packed")
    save_file(
        tensors | {name: value.float().contiguous() for name, value in values.items()}, plain / "model.safetensors"
    )
    save_file({name: t for name, t in tensors.items() if name not in chosen} | stored, packed / "model.safetensors")
    edit_config(packed, quantization_config=config)
    assert sum(not torch.equal(value, chosen[name]) for name, value in values.items()) > len(chosen) / 2
    return packed, their_logits(plain, family, SHORT)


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
