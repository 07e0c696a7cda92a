"""Fixtures for the planner's tests: a full-size config, and the command line."""

import json

import pytest
from typer.testing import CliRunner

from raydec.cli.main import app

# The published sizes of Kimi-K2.5's language model, with INT4 experts.
KIMI = {
    "model_type": "deepseek_v3", "dtype": "bfloat16", "vocab_size": 163840, "hidden_size": 7168,
    "num_hidden_layers": 61, "first_k_dense_replace": 1, "intermediate_size": 18432, "moe_intermediate_size": 2048,
    "n_routed_experts": 384, "num_experts_per_tok": 8, "n_shared_experts": 1, "n_group": 1, "topk_group": 1,
    "num_attention_heads": 64, "num_key_value_heads": 64, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "max_position_embeddings": 262144,
    "quantization_config": {
        "quant_method": "compressed-tensors", "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
    },
}  # fmt: skip


@pytest.fixture(scope="session")
def kimi(tmp_path_factory):
    """A model folder with Kimi's config.json, and no weights."""
    folder = tmp_path_factory.mktemp("kimi")
    (folder / "config.json").write_text(json.dumps(KIMI))
    return folder


@pytest.fixture(scope="session")
def run_command():
    """Runs a raydec command in this process, and returns its stdout. Keywords become flags; a list repeats a flag."""

    def run(*words, **flags):
        for name, value in flags.items():
            values = value if isinstance(value, list) else [value]
            words += tuple(f"--{name.replace('_', '-')}={each}" for each in values)
        result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.fixture(scope="session")
def plan(run_command):
    """Runs `raydec plan --json`, and returns its report."""
    return lambda model, *words, **flags: json.loads(run_command("plan", model, "--json", *words, **flags))
