"""The real configs, against their published sizes."""

import math
from pathlib import Path

import pytest
import torch
import transformers

from loadtests.full_size import build, spec_of
from raydec.models.config import read_config
from raydec.models.sharding import Shard, check_layout
from raydec.models.sizes import kv_bytes_per_token, model_cost, parameter_count, weight_bytes
from raydec.models.weights.source import locate

CONFIGS = Path(__file__).parents[3] / "shared" / "data" / "model-configs"
PUBLISHED = {  # billions of parameters in the language model, to the precision that they are stated in
    "Qwen--Qwen3-235B-A22B": (235, 1),
    "Qwen--Qwen3-235B-A22B-FP8": (235, 1),
    "Qwen--Qwen3.5-122B-A10B": (122, 1),
    "moonshotai--Kimi-K2-Instruct": (1026, 1),
    "moonshotai--Kimi-K2.5": (1026, 1),
    "nvidia--Kimi-K2.6-NVFP4": (1026, 1),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": (35, 1),
    "openai--gpt-oss-120b": (116.83, 0.01),
}
needs_configs = pytest.mark.skipif(not CONFIGS.is_dir(), reason="the real configs are not part of the project")


def assert_counts_as_transformers(folder, spec):
    config = read_config(locate(str(folder)))
    config.quantization_config = None
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert parameter_count(spec) == sum(tensor.numel() for tensor in model.state_dict().values())


@needs_configs
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_real_config(name, tmp_path):
    (tmp_path / "config.json").symlink_to(CONFIGS / f"{name}_config.json")
    spec, (billions, precision) = spec_of(tmp_path / "config.json"), PUBLISHED[name]
    assert abs(parameter_count(spec) / 1e9 - billions) <= precision / 2
    assert_counts_as_transformers(tmp_path, spec)
    for tp in (4, 8):
        check_layout(spec, tp, 2, False)
    shard = Shard(1, 4, pp_rank=8, pp_size=9)  # `loadtests.full_size` builds all of the layers
    built, largest = build(spec, shard)
    assert math.isclose(built, weight_bytes(spec, shard), rel_tol=0.01)
    assert largest <= math.ceil(spec.vocab_size / 4) * spec.hidden_size * 2


@needs_configs
def test_kimi_on_four_ranks():
    spec = spec_of(CONFIGS / "moonshotai--Kimi-K2.5_config.json")
    assert all(145e9 < weight_bytes(spec, Shard(rank, 4)) < 155e9 for rank in range(4))
    assert kv_bytes_per_token(spec, Shard(0, 4), element_bytes=1) == 61 * (512 + 64)
    work = model_cost(spec)
    assert (round(work.dense_bytes / 1e9), round(work.top_k * work.expert_bytes / 1e9)) == (21, 12)


def save_laguna_config(folder):
    full = {"rope_type": "yarn", "rope_theta": 5e5, "partial_rotary_factor": 0.5, "factor": 32.0, "beta_fast": 64.0}
    transformers.LagunaConfig(
        layer_types=["full_attention", *["sliding_attention"] * 3] * 10,
        num_attention_heads_per_layer=[48, 64, 64, 64] * 10,
        max_position_embeddings=262144,
        rope_parameters={
            "full_attention": full | {"original_max_position_embeddings": 8192, "attention_factor": 1.34657},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    ).save_pretrained(folder)


def test_laguna_at_its_published_shape(tmp_path):
    save_laguna_config(tmp_path)
    spec = spec_of(tmp_path / "config.json")
    assert round(parameter_count(spec) / 1e9) == 33
    assert_counts_as_transformers(tmp_path, spec)
    assert math.isclose(build(spec, Shard(0, 8))[0], weight_bytes(spec, Shard(0, 8)), rel_tol=0.01)
