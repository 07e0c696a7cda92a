"""Small checkpoints in each quantised format."""

import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_config, save_model
from tests.models import quantizers
from tests.models.passes import TOKENS, their_logits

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
