"""Checks our counts of parameters and bytes for large models against their published sizes, without any weights."""

import math

import pytest
import torch
import transformers

from loadtests.full_size import load_on_meta_device, read_spec_from_config
from raydec.models.config import read_config
from raydec.models.sharding import Shard, check_layout
from raydec.models.sizes import kv_bytes_per_token, model_cost, parameter_count, rank_work, weight_bytes
from raydec.models.weights.source import locate_model
from tests.models.marks import slow_except
from tests.models.published_configs import CONFIGS, needs_configs, save_config, save_laguna_config

# The language model's published number of parameters, and the precision that it is stated to, both in billions.
PUBLISHED_BILLIONS = {
    "Qwen--Qwen3-235B-A22B": (235, 1),
    "Qwen--Qwen3-235B-A22B-FP8": (235, 1),
    "Qwen--Qwen3.5-122B-A10B": (122, 1),
    "moonshotai--Kimi-K2-Instruct": (1026, 1),
    "moonshotai--Kimi-K2.5": (1026, 1),
    "nvidia--Kimi-K2.6-NVFP4": (1026, 1),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": (35, 1),
    "openai--gpt-oss-120b": (116.83, 0.01),
}


def link_publishers_config(name, folder):
    path = folder / "config.json"
    path.symlink_to(CONFIGS / f"{name}_config.json")
    return path


both_configs = pytest.mark.parametrize(
    "make_config",
    [pytest.param(save_config, id="stated"), pytest.param(link_publishers_config, id="real", marks=needs_configs)],
)


def assert_same_parameter_count_as_transformers(folder, spec):
    config = read_config(locate_model(str(folder)))
    config.quantization_config = None
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert parameter_count(spec) == sum(tensor.numel() for tensor in model.state_dict().values())


@both_configs
@pytest.mark.parametrize("name", PUBLISHED_BILLIONS)
def test_the_parameter_count_is_the_published_one(name, make_config, tmp_path):
    spec = read_spec_from_config(make_config(name, tmp_path))
    billions, precision = PUBLISHED_BILLIONS[name]
    assert abs(parameter_count(spec) / 1e9 - billions) <= precision / 2
    for tp in (4, 8):
        check_layout(spec, tp, pp=2, expert_parallel=False)


@pytest.mark.slow
@both_configs
@pytest.mark.parametrize("name", PUBLISHED_BILLIONS)
def test_the_counts_agree_with_transformers_and_with_the_loader(name, make_config, tmp_path):
    spec = read_spec_from_config(make_config(name, tmp_path))
    assert_same_parameter_count_as_transformers(tmp_path, spec)
    shard = Shard(tp_rank=1, tp_size=4, pp_rank=8, pp_size=9)  # few layers, for speed; `loadtests.full_size` loads all
    loaded_bytes, largest_read_bytes = load_on_meta_device(spec, shard)
    assert math.isclose(loaded_bytes, weight_bytes(spec, shard), rel_tol=0.01)
    lm_head_bytes = math.ceil(spec.vocab_size / 4) * spec.hidden_size * 2
    assert largest_read_bytes <= lm_head_bytes


@needs_configs
@pytest.mark.parametrize("name", slow_except(PUBLISHED_BILLIONS, ["moonshotai--Kimi-K2.5"]))
def test_a_stated_config_has_the_sizes_of_the_publishers_file(name, tmp_path):
    stated = read_spec_from_config(save_config(name, tmp_path))
    real = read_spec_from_config(CONFIGS / f"{name}_config.json")
    shard = Shard(tp_size=4)
    assert weight_bytes(stated, shard) == weight_bytes(real, shard)
    assert rank_work(stated, (shard,), 2) == rank_work(real, (shard,), 2)
    assert stated.max_position_embeddings == real.max_position_embeddings


@both_configs
def test_kimis_memory_on_four_ranks_and_the_bytes_that_a_token_reads(make_config, tmp_path):
    spec = read_spec_from_config(make_config("moonshotai--Kimi-K2.5", tmp_path))
    assert all(145e9 < weight_bytes(spec, Shard(tp_rank=rank, tp_size=4)) < 155e9 for rank in range(4))
    assert kv_bytes_per_token(spec, Shard(tp_size=4), element_bytes=1) == 61 * (512 + 64)
    cost = model_cost(spec)
    assert round(cost.dense_bytes / 1e9) == 21
    assert round(cost.top_k * cost.expert_bytes / 1e9) == 12


@pytest.mark.slow
def test_lagunas_counts_agree_with_its_published_size_transformers_and_the_loader(tmp_path):
    save_laguna_config(tmp_path)
    spec = read_spec_from_config(tmp_path / "config.json")
    assert round(parameter_count(spec) / 1e9) == 33
    assert_same_parameter_count_as_transformers(tmp_path, spec)
    shard = Shard(tp_size=8)
    loaded_bytes, _ = load_on_meta_device(spec, shard)
    assert math.isclose(loaded_bytes, weight_bytes(spec, shard), rel_tol=0.01)
