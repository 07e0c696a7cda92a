"""Configs of large published models, for tests that count sizes and load no weights.

`save_config` writes a short config that states a model's published sizes and quantisation, and leaves all else to
transformers' defaults. It works in any clone. The publishers' own files are not part of the project: tests that read
them from `CONFIGS` are marked `needs_configs`, and skip where that folder is absent.
"""

import json
from pathlib import Path

import pytest
import transformers

CONFIGS = Path(__file__).parents[3] / "shared" / "data" / "model-configs"
needs_configs = pytest.mark.skipif(not CONFIGS.is_dir(), reason="the publishers' configs are not part of the project")

_BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_QWEN3_235B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "num_hidden_layers": 94,
    "max_position_embeddings": 40960,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
}
# Kimi K2 has DeepSeek-V3's sizes, which are transformers' defaults, except for these.
_KIMI_K2 = {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
}
_KIMI_K25 = {"model_type": "kimi_k25", "text_config": _KIMI_K2 | {"max_position_embeddings": 262144}}
_ALL_BUT_KIMIS_ROUTED_EXPERTS = ["lm_head", "self_attn", "shared_experts", "layers.0"]
_KIMI_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"experts": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}},
    "ignore": _ALL_BUT_KIMIS_ROUTED_EXPERTS,
}
_KIMI_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": _ALL_BUT_KIMIS_ROUTED_EXPERTS}
_QWEN3_6_MIXED_PRECISION = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        **{name: {"quant_algo": "FP8"} for name in ("self_attn", "in_proj_qkv", "in_proj_z", "out_proj")},
        **{name: {"quant_algo": "W4A16_NVFP4"} for name in ("experts", "shared_expert", "lm_head")},
    },
}
_GPT_OSS_MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["self_attn", "lm_head"]}


def _qwen3_5(*, hidden_size, num_layers, num_heads, num_linear_heads, expert_size):
    """The sizes that differ within the Qwen3.5 and Qwen3.6 series. transformers' defaults give the rest."""
    text_config = {
        "hidden_size": hidden_size,
        "num_hidden_layers": num_layers,
        "max_position_embeddings": 262144,
        "num_attention_heads": num_heads,
        "linear_num_value_heads": num_linear_heads,
        "moe_intermediate_size": expert_size,
        "shared_expert_intermediate_size": expert_size,
        "mtp_num_hidden_layers": 1,
    }
    return {"model_type": "qwen3_5_moe", "text_config": text_config}


# By hub id, with "--" in place of the slash, as the files in `CONFIGS` are named.
_STATED_CONFIGS = {
    "Qwen--Qwen3-235B-A22B": _QWEN3_235B,
    "Qwen--Qwen3-235B-A22B-FP8": _QWEN3_235B | {"quantization_config": _BLOCK_FP8},
    "Qwen--Qwen3.5-122B-A10B": _qwen3_5(
        hidden_size=3072, num_layers=48, num_heads=32, num_linear_heads=64, expert_size=1024
    ),
    "moonshotai--Kimi-K2-Instruct": _KIMI_K2 | {"quantization_config": _BLOCK_FP8},
    "moonshotai--Kimi-K2.5": _KIMI_K25 | {"quantization_config": _KIMI_INT4},
    "nvidia--Kimi-K2.6-NVFP4": _KIMI_K25 | {"quantization_config": _KIMI_NVFP4},
    "nvidia--Qwen3.6-35B-A3B-NVFP4": {
        **_qwen3_5(hidden_size=2048, num_layers=40, num_heads=16, num_linear_heads=32, expert_size=512),
        "quantization_config": _QWEN3_6_MIXED_PRECISION,
    },
    "openai--gpt-oss-120b": {"model_type": "gpt_oss", "quantization_config": _GPT_OSS_MXFP4},  # the defaults' model
}


def save_config(name, folder):
    """Writes the model's config.json into `folder` and returns its path. `name` is a hub id, with "/" or "--"."""
    path = Path(folder, "config.json")
    path.write_text(json.dumps(_STATED_CONFIGS[name.replace("/", "--")]))
    return path


def save_laguna_config(folder):
    """Writes the config.json of Laguna's published 33B model, whose other sizes are transformers' defaults."""
    yarn = {"rope_type": "yarn", "rope_theta": 5e5, "partial_rotary_factor": 0.5, "factor": 32.0, "beta_fast": 64.0}
    transformers.LagunaConfig(
        layer_types=["full_attention", *["sliding_attention"] * 3] * 10,
        num_attention_heads_per_layer=[48, 64, 64, 64] * 10,
        max_position_embeddings=262144,
        rope_parameters={
            "full_attention": yarn | {"original_max_position_embeddings": 8192, "attention_factor": 1.34657},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    ).save_pretrained(folder)
