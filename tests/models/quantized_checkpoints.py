"""Small checkpoints in each quantised format."""

import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_config, save_model
from tests.models import quantizers
from tests.models.passes import TOKENS, their_logits

SHORT_PROMPT = TOKENS[:30]
# Config changes that make the matrices' inputs multiples of the formats' group sizes.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 96, "head_dim": 16}
_SIZES_BY_FAMILY = {
    "qwen3_moe": SIZES,
    "gpt_oss": SIZES,
    "deepseek_v3": {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 96}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16, "qk_nope_head_dim": 16},
    "qwen3_5_moe": SIZES | {"shared_expert_intermediate_size": 32, "head_dim": 24, "linear_value_head_dim": 8},
}
_SIZES_BY_FAMILY["kimi_k25"] = _SIZES_BY_FAMILY["deepseek_v3"]


def _compressed_tensors(preset, ignore=(), **changes):
    """A quantiser that applies one of the library's presets to every Linear that `ignore` doesn't name."""
    return partial(quantizers.compressed_tensors, groups=[(["Linear"], preset, changes)], ignore=ignore)


def _mixed_precision(name):
    """The mix of NVIDIA's Qwen3.6 checkpoints: NVFP4 for experts and the LM head, and FP8 for large projections."""
    if "expert" in name or "lm_head" in name:
        return "NVFP4"
    if name.endswith(("_a.weight", "_b.weight")):
        return None
    return "FP8"


# The arguments of `save_quantized` for each format: a family and a quantiser.
CASES = {
    "int4": (
        "kimi_k25",
        _compressed_tensors("W4A16", ["re:.*self_attn.*", "re:.*shared_experts.*", "re:.*lm_head"], group_size=32),
    ),
    "int4 with zeros": ("qwen3_moe", _compressed_tensors("W4A16_ASYM", ["lm_head"], group_size=32)),
    "int4 by channel": ("qwen3_moe", _compressed_tensors("W4A16", strategy="channel", group_size=None)),
    "fp8 by tensor": ("qwen3_moe", _compressed_tensors("FP8")),
    "fp8 by channel": ("qwen3_moe", _compressed_tensors("FP8_DYNAMIC", ["re:.*k_proj"])),
    "fp8 by block": ("deepseek_v3", partial(quantizers.block_fp8, block=[8, 32])),
    "nvfp4 of compressed-tensors": ("qwen3_moe", _compressed_tensors("NVFP4A16")),
    "mxfp4 of compressed-tensors": ("qwen3_moe", _compressed_tensors("MXFP4A16")),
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
    "nvfp4 and fp8 of modelopt": ("qwen3_5_moe", partial(quantizers.modelopt, algorithm_of=_mixed_precision)),
    "mxfp4": ("gpt_oss", quantizers.mxfp4),
}
# Formats that load into the same matrices as those above, or as `--quantize int8`, so that only the reader is new.
MORE_CASES = {
    "int8, packed": ("qwen3_moe", _compressed_tensors("W8A16", ["lm_head"], strategy="group", group_size=32)),
    "int8, with activations": ("qwen3_moe", _compressed_tensors("W8A8")),
    "gptq": ("qwen3_moe", partial(quantizers.input_major, method="gptq")),
    "gptq by channel": ("qwen3_moe", partial(quantizers.input_major, method="gptq", group_size=-1, symmetric=True)),
    "gptq at 8 bits": ("qwen3_moe", partial(quantizers.input_major, method="gptq", bits=8, symmetric=True)),
    "awq": ("qwen3_moe", partial(quantizers.input_major, method="awq")),
}


def _is_quantizable(name, family):
    """Whether a tensor is one of the language model's projections. Of gpt-oss's, only the stacked experts count."""
    if "vis" in name or "mm_" in name:
        return False
    suffix = "_proj" if family == "gpt_oss" else "weight"
    return ("proj" in name or "lm_head" in name) and name.endswith(suffix)


def save_quantized(folder, family, quantizer):
    """Returns a quantised checkpoint's folder, and transformers' logits for SHORT_PROMPT on its dequantised weights."""
    unquantized = save_model(folder / "plain", family, dtype=torch.float32, **_SIZES_BY_FAMILY[family])
    tensors = {name: tensor.clone() for name, tensor in load_file(unquantized / "model.safetensors").items()}
    matrices = {name: tensor for name, tensor in tensors.items() if _is_quantizable(name, family)}
    stored, values, config = quantizer(matrices)
    packed = shutil.copytree(unquantized, folder / "packed")
    dequantized = {name: value.float().contiguous() for name, value in values.items()}
    save_file(tensors | dequantized, unquantized / "model.safetensors")
    save_file({name: t for name, t in tensors.items() if name not in matrices} | stored, packed / "model.safetensors")
    edit_config(packed, quantization_config=config)
    changed = [name for name, value in values.items() if not torch.equal(value, matrices[name])]
    assert len(changed) > len(matrices) / 2
    return packed, their_logits(unquantized, family, SHORT_PROMPT)
