"""Runs whole models on the Triton kernels, in Triton's interpreter."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.distributed as dist

from raydec import LLM, SamplingParams
from raydec.core.scheduling.step_plan import Segment, StateUpdate
from raydec.core.settings import EngineSettings
from raydec.core.speculation.cost_model import BatchShape, ModelCost, StepCostModel
from raydec.engine.startup.kernel_checks import kernel_checks_for
from raydec.engine.startup.model_runner import build_kernels, build_runner
from raydec.engine.startup.resolve import resolve_config
from raydec.models.sharding import all_shards
from raydec.worker.collectives import join_rendezvous_store, min_across_ranks, open_rendezvous_store
from raydec.worker.gpu_model_runner import GpuModelRunner
from raydec.worker.nccl import NcclGroup
from raydec_kernels import load_kernels
from tests.checkpoints import FAMILIES, save_model
from tests.engine.workload import output_of
from tests.gpu.fake_cuda_graph import FakeCudaGraph
from tests.gpu.marks import slow_except
from tests.models.passes import TOKENS, assert_same_logits, our_logits, their_logits

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, `raydec selftest` checks this in bf16")
# The interpreter runs one program at a time, and most kernels have a program per head, so these models have few heads.
QWEN3_5_OVERRIDES = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
CONFIG_OVERRIDES = {
    "deepseek_v3": {"num_key_value_heads": 2, "num_hidden_layers": 2},
    "laguna": {
        "num_attention_heads_per_layer": [2, 4],
        "num_hidden_layers": 2,
        "sliding_window": 5,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "glm_moe_dsa": {
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "indexer_types": ["full", "shared"],
        "index_n_heads": 10,
        "index_topk": 4,
    },
    "qwen3_5_text": QWEN3_5_OVERRIDES,
    "qwen3_5_moe_text": QWEN3_5_OVERRIDES,
}


@pytest.fixture(scope="module")
def few_heads(tmp_path_factory):
    """Gives the folder of a small random model with few heads, made once for each family."""

    @cache
    def make(family):
        overrides = {"num_attention_heads": 2} | CONFIG_OVERRIDES.get(family, {})
        return str(save_model(tmp_path_factory.mktemp(family), family, **overrides))

    return make


@pytest.mark.parametrize("family", slow_except([*FAMILIES, "glm4_moe", "glm_moe_dsa", "minimax_m2"], ["llama"]))
def test_logits_match_transformers(few_heads, family):
    logits = our_logits(few_heads(family), TOKENS[:7], kernels="gpu")
    assert_same_logits(logits, their_logits(few_heads(family), tokens=TOKENS[:7]))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["laguna", "qwen3_5_text"])
def test_tokens_are_the_same_with_speculation_and_on_the_cpu(few_heads, family):
    sampling = SamplingParams(max_tokens=7, seed=3, logprobs=1, logit_bias={3: 12, 4: 12}, presence_penalty=0.1)
    prompt = [3, 4, 3, 4, 4]
    settings = {"max_running": 2, "state_snapshots": 0, "kv_cache_tokens": 64}
    plain = LLM(few_heads(family), kernels="gpu", drafter="none", **settings).generate(prompt, sampling)
    speculative = LLM(few_heads(family), kernels="gpu", depth=3, **settings).generate(prompt, sampling)
    on_cpu = LLM(few_heads(family), **settings).generate(prompt, sampling)
    assert output_of(speculative) == output_of(plain)
    assert 0 < speculative.speculation.accepted < speculative.speculation.drafted
    assert plain.tokens == on_cpu.tokens


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa", "laguna", "qwen3_5_moe_text"])
@torch.inference_mode()
def test_one_graph_serves_different_batches_and_padding_changes_no_real_row(few_heads, family):
    settings = EngineSettings(model=few_heads(family), kernels="gpu", kv_cache_tokens=96, max_running=3)
    resolved, _ = resolve_config(settings)
    kernels = build_kernels(resolved)
    eager_runner = build_runner(resolved, resolved.target, kernels)
    graph_runner = GpuModelRunner(eager_runner.model, eager_runner.cache_config, 96, FakeCudaGraph(kernels).capture)

    def segment(sequence, start, end):
        pages = [2 * sequence + 1, 2 * sequence]
        state = StateUpdate(state_slot=2 - sequence, num_committed=start, commit_until=end, fresh=start == 0)
        return Segment("", TOKENS[start:end], start, pages, num_sampled=2, state=state)

    # One sequence of 10 tokens, and then two sequences of 9 tokens in all, which are padded to 10.
    for segments in ([segment(0, 0, 10)], [segment(0, 10, 17), segment(2, 0, 2)]):
        for actual, expected in zip(graph_runner.run(segments), eager_runner.run(segments), strict=True):
            assert torch.equal(actual, expected)
    assert list(graph_runner.forward.graphs) == [10]


@pytest.mark.parametrize(
    "operation",
    [float, bool, lambda x: x.tolist(), lambda x: x[x > 0], lambda x: torch.tensor([1])],
    ids=["float", "bool", "tolist", "boolean mask", "upload"],
)
def test_the_fake_graph_refuses_what_a_cuda_graph_cannot_capture(operation):
    x = torch.ones(1)
    with pytest.raises((AssertionError, TypeError)):
        FakeCudaGraph(load_kernels("gpu", 1)).capture(lambda: operation(x))


@pytest.mark.slow
def test_a_resident_token_budget_matches_the_cpu(few_heads):
    settings = {"resident_tokens": 64, "max_batch_tokens": 32}
    logits = our_logits(few_heads("qwen3"), TOKENS[:100], 32, kernels="gpu", **settings)
    assert_same_logits(logits, our_logits(few_heads("qwen3"), TOKENS[:100], 32, **settings))


def test_the_nccl_group_gives_the_same_logits_over_gloo(tiny):
    """torch's NCCL and gloo process groups have the same methods, so NcclGroup's own logic can run without a GPU."""
    resolved, _ = resolve_config(EngineSettings(model=tiny("gpt_oss"), kv_cache_tokens=64, max_running=1, threads=1))
    store_server = open_rendezvous_store("127.0.0.1")
    shards = all_shards(4, 2, False)

    def gloo_group(store, rank, world_size):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return dist.ProcessGroupGloo(store, rank, world_size, options)

    def run_rank(rank, shard):
        store = join_rendezvous_store("127.0.0.1", store_server.port)
        group = NcclGroup(store, shard, torch.device("cpu"), gloo_group)
        runner = build_runner(resolved, resolved.target, build_kernels(resolved), shard, group)
        logits, _ = runner.run([Segment("a", TOKENS[:20], start=0, pages=[0, 1], num_sampled=20)])
        minimum = min_across_ranks(store, rank, len(shards))(10 - rank)
        return logits, minimum, group  # the group must stay alive until every rank has finished

    with ThreadPoolExecutor(len(shards)) as threads:
        logits, minimums, _ = zip(*threads.map(run_rank, range(len(shards)), shards), strict=True)
    assert torch.equal(logits[0], our_logits(tiny("gpt_oss"), TOKENS[:20], tp=4, pp=2))
    assert set(minimums) == {3}


def test_start_up_checks_the_kernels_that_a_model_uses(tiny):
    def extra_cases(family, **settings):
        resolved, _ = resolve_config(EngineSettings(model=tiny(family), **settings))
        return set(kernel_checks_for(resolved.target.spec, resolved.settings.kv_cache_dtype)) - {
            "matmul",
            "norm",
            "sampling",
        }

    assert extra_cases("llama") == {"attention"}
    quantized = extra_cases("deepseek_v3", kv_cache_dtype="fp8", quantize="int4")
    assert quantized == {"mla over fp8", "int4", "int8", "int4 experts, by sigmoid"}
    assert extra_cases("qwen3_5_text") == {"attention", "delta"}
    assert extra_cases("gpt_oss") == {"attention", "attention in a window, with sinks", "experts"}


def test_the_cost_model_prices_a_gpu_step_by_its_padded_size():
    gpu_model = ModelCost(1e9, 1e11, 0, 0, 0, on_gpu=True)
    gpu_seconds = StepCostModel(gpu_model).predict
    cpu_seconds = StepCostModel(replace(gpu_model, on_gpu=False)).predict
    batches = {num_tokens: BatchShape(1, num_tokens, 1, 1, 1) for num_tokens in (17, 20, 21)}
    assert gpu_seconds(batches[17]) == gpu_seconds(batches[20]) < gpu_seconds(batches[21])  # 17 is padded to 20
    assert cpu_seconds(batches[17]) < cpu_seconds(batches[20])
